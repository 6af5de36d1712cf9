"""Each shader's speed choices: their values, which of them are valid, and the default."""

import functools
import math
from dataclasses import dataclass, replace
from typing import ClassVar

from heedful._backends.vulkan.device import Device
from heedful._backends.vulkan.shaders import Layouts, all_sources
from heedful._runtime.shapes import cdiv, power_of_two_from
from heedful._runtime.tuning import lookup
from heedful._runtime.tuning.keys import Key, describe_attention, digest
from heedful._runtime.tuning.space import Space, doublings
from heedful._spec.problem import Problem

VECTOR_BYTES = 16
MOST_DECODE_ROWS = 32  # of a KV head; with more, one pass of the prefill shader is quicker
MOST_SUMS = 32  # vectors in one invocation
# Enough to fill a large GPU about twice over, and few enough to run all at once.
WORKGROUPS = {"discrete": 256, "software": 8}
OTHER_WORKGROUPS = 64
FEW_SEQ_HEADS = 8


@dataclass(frozen=True)
class Prefill:
    rows: int  # of a tile
    keys: int  # of a block
    thread_rows: int
    staged_octets: int  # of a row, at a time
    unrolled: int  # vectors in a turn of the first product's loop
    workgroups: int  # keys are cut into parts until there are about so many
    shader: ClassVar[str] = "prefill"

    @property
    def threads(self) -> int:
        return self.rows // self.thread_rows * self.keys // 4

    def block(self, layouts: Layouts) -> int:
        return self.keys

    def thread_vectors(self, layouts: Layouts) -> int:
        return cdiv(layouts.values.vectors, self.keys // 4)

    def staged_values(self, layouts: Layouts) -> int:
        """As many rows as fit where the queries and keys were."""
        fitting = self._staged_operands // self._value_pitch(layouts)
        return min(self.keys, 1 << max(fitting, 4).bit_length() - 1)

    def staged_vectors(self, layouts: Layouts) -> int:
        return max(self._staged_operands, self.staged_values(layouts) * self._value_pitch(layouts))

    def workgroup_bytes(self, layouts: Layouts) -> int:
        vectors = self.staged_vectors(layouts) + self.rows * (self.keys // 4 + 1)
        return VECTOR_BYTES * vectors + 4 * (self.threads + self.rows)

    @property
    def _staged_operands(self) -> int:
        return (self.rows + self.keys) * (2 * self.staged_octets + 1)

    def _value_pitch(self, layouts: Layouts) -> int:
        return self.thread_vectors(layouts) * self.keys // 4


@dataclass(frozen=True)
class Decode:
    rows: int
    threads: int
    quads: int  # of keys, that a team loads at once
    shuffles: int  # steps of a product's sum that subgroups take; any subgroup is wide enough for 2
    workgroups: int
    shader: ClassVar[str] = "decode"

    def lanes(self, layouts: Layouts) -> int:
        return power_of_two_from(max(layouts.keys.octets, layouts.values.octets), 4)

    def block(self, layouts: Layouts) -> int:
        return 4 * self.quads * self.threads // self.lanes(layouts)

    def term_vectors(self, layouts: Layouts) -> int:
        pitch = self.lanes(layouts) >> self.shuffles | 1
        return self.rows * max(self.block(layouts) // 4 * pitch, 2 * self.threads)

    def workgroup_bytes(self, layouts: Layouts) -> int:
        return VECTOR_BYTES * (self.term_vectors(layouts) + self.rows * self.block(layouts) // 4)


@dataclass(frozen=True)
class Weights:
    """It is for debugging, and is not tuned."""

    rows: int = 1
    threads: int = 128
    shader: ClassVar[str] = "weights"


Config = Prefill | Decode
_COUNTS = (8, 16, 32, 64, 128, 256, 384, 512, 1024, 2048)
VALUES = {
    "prefill": {
        "rows": doublings(8, 128),
        "keys": doublings(16, 128),
        "thread_rows": doublings(1, 8),
        "staged_octets": doublings(1, 8),
        "unrolled": (1, 2),
        "workgroups": _COUNTS,
    },
    "decode": {
        "rows": doublings(1, 8),
        "threads": doublings(64, 256),
        "quads": (1, 2),
        "shuffles": (0, 1, 2),
        "workgroups": _COUNTS,
    },
}
KERNELS = tuple(f"vulkan_{shader}" for shader in VALUES)


def choose(problem: Problem, layouts: Layouts, device: Device) -> Config:
    invariant = problem.variant.invariant
    is_lone = problem.batch * problem.kv_heads <= FEW_SEQ_HEADS and not invariant
    group = problem.heads // problem.kv_heads
    # An invariant tile holds heads of one token, so that it is the same in a prompt and in a step.
    rows = math.gcd(group, VALUES["decode"]["rows"][-1]) if invariant else group * problem.q_len
    default = heuristic(rows, layouts, device, is_lone)
    if invariant:
        default = replace(default, rows=min(default.rows, rows))
    kernel = f"vulkan_{default.shader}"
    allows = functools.partial(is_valid, layouts=layouts, device=device)

    def make_key() -> Key | None:
        if invariant:
            return None
        facts = [*describe_attention(problem), f"in {layouts.keys.storage}s"]
        adapter = device.adapter
        return Key(kernel, adapter.name, adapter.driver, source_digest(), ", ".join(facts))

    space: Space[Config] = Space([default], VALUES[default.shader], allows=allows)
    return lookup.choose(kernel, space, make_key)[0]


@functools.cache
def source_digest() -> str:
    return digest(all_sources())


def is_valid(config: Config, layouts: Layouts, device: Device) -> bool:
    """For a config whose fields are among `VALUES`."""
    if isinstance(config, Prefill):
        fits = config.thread_rows <= min(config.rows, config.keys // 4)
        fits &= config.thread_rows * config.thread_vectors(layouts) <= MOST_SUMS
    else:
        fits = config.lanes(layouts) <= config.threads
        fits &= config.shuffles == 0 or device.has_subgroups
    return (
        fits
        and config.threads <= device.limits.threads
        and config.workgroup_bytes(layouts) <= device.limits.workgroup_bytes
    )


def heuristic(rows: int, layouts: Layouts, device: Device, is_lone: bool = False) -> Config:
    """`rows` are a KV head's: its group times the query's tokens. A lone call has few KV heads.

    A discrete GPU's choices were timed on an H100. The others follow from counts of registers.
    """
    workgroups = WORKGROUPS.get(device.adapter.kind, OTHER_WORKGROUPS)
    if rows <= MOST_DECODE_ROWS:
        choices = _decode_choices(rows, layouts, device, workgroups, is_lone)
    else:
        choices = _prefill_choices(rows, layouts, device, workgroups)
    return next(x for x in choices if is_valid(x, layouts, device))


def _decode_choices(
    rows: int, layouts: Layouts, device: Device, workgroups: int, is_lone: bool
) -> list[Config]:
    shuffles = 2 * device.has_subgroups
    if device.adapter.kind == "software":  # where compiling takes longer than running
        return [Decode(4, 64, 1, shuffles, workgroups)]
    height = 1 if rows == 1 else 4 if rows <= 4 else 8
    # Two quads of 16-bit keys and values take 64 registers, beside 16 for each row.
    roomy = device.adapter.kind == "discrete" and height <= 4
    quads = 2 if roomy and layouts.keys.dtype != "float32" else 1
    if roomy and is_lone and height == 4:  # its parts are short, and a small shader starts sooner
        height, quads, workgroups = 2, 1, 2 * workgroups
    shapes = ((height, 128), (height, 64), (4, 64))
    return [Decode(*x, quads, shuffles, workgroups) for x in shapes]


def _prefill_choices(rows: int, layouts: Layouts, device: Device, workgroups: int) -> list[Config]:
    # The vectors of sums that an invocation has registers for. float32 keeps two sets.
    room = 16 if device.adapter.kind == "discrete" else 8
    room //= 2 if layouts.queries.dtype == "float32" else 1
    tiles = [(64, 64, 8), (64, 64, 4), (32, 64, 4), (32, 64, 2), (16, 64, 2), (8, 64, 1)]
    unrolled = 2
    if device.adapter.kind == "software":
        room, tiles, unrolled = 8, [(32, 32, 4), (16, 32, 2), (8, 32, 1), (8, 64, 1)], 1
    choices = [Prefill(*x, octets, unrolled, workgroups) for x in tiles for octets in (4, 2)]
    roomy = (x for x in choices if x.thread_rows * x.thread_vectors(layouts) <= room)
    return [*roomy, choices[-1]]
