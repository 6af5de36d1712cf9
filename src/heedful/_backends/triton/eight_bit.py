"""What 8-bit products add to the forward kernel's plan: launches that find frames and round."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from heedful._backends.common import layouts
from heedful._backends.common.boundaries import plan_screen
from heedful._backends.common.records import Order, Sizes, TilingScalars
from heedful._backends.common.resizing import Extent, Launches
from heedful._backends.common.tiling import EXTRAS, OPTION_INDEX, score_scalars
from heedful._backends.triton.tiles import Config, space_around
from heedful._runtime.gpu import gpu_of
from heedful._runtime.launcher import Kernel, Operand
from heedful._runtime.shapes import cdiv, is_traced
from heedful._runtime.tuning.space import Space
from heedful._spec import eight_bit
from heedful._spec.eight_bit import BLOCK
from heedful._spec.options import Tensors
from heedful._spec.problem import Problem

DTYPES = (torch.float16, torch.bfloat16)
MAX_DIM = 256
KNOBS = {}
# With "int8" one sum runs over all keys. Tensor cores round it towards zero, here by under 0.5%.
MOST_KEYS = 2**22


class Codes(NamedTuple):
    """What the rounding leaves. The last three are None unless values are rounded too."""

    frames: Any
    q: Any
    q_scales: Any
    q_offsets: Any  # each row's product with the centre
    folded: Any  # `q_scales` again, if nothing needs true scores and the softmax can take them
    k: Any
    k_scales: Any
    v: Any = None
    v_exponents: Any = None  # of the scales, which are powers of two
    shared_exponents: Any = None  # of each block of values, or `UNEVEN`


class Boundaries(NamedTuple):
    held: Any
    walked: Any


class Tiles(NamedTuple):
    sizes: Sizes
    order: Order


def _flat(*dtypes: torch.dtype, optional: bool = False) -> Operand:
    return Operand(dtypes, (1,), alignment=16, contiguous=True, optional=optional)


_INT8, _FLOATS, _MAYBE = (
    _flat(torch.int8),
    _flat(torch.float32),
    _flat(torch.float32, optional=True),
)
CODES = Codes(
    _FLOATS, _INT8, _FLOATS, _FLOATS, _MAYBE, _INT8, _FLOATS,
    _flat(torch.float8_e4m3fn, torch.float16, optional=True), _MAYBE, _MAYBE,
)  # fmt: skip


def why_not(problem: Problem) -> str | None:
    """Beside the reasons that hold for any call."""
    gpu, what = gpu_of(problem), f"precision={problem.variant.precision!r}"
    if reason := eight_bit.why_not(problem):
        return reason
    if gpu.vendor == "amd" or not gpu.has_matrix_units:
        return f"needs an NVIDIA GPU of compute capability 8.0 or later for {what}"
    if problem.dtype not in DTYPES:
        return f"takes float16 and bfloat16 with {what}, not {problem.dtype}"
    if max(problem.dim, problem.v_dim) > MAX_DIM:
        return f"takes head dims up to {MAX_DIM} with {what}"
    if problem.k_len > MOST_KEYS:
        return f"takes at most {MOST_KEYS:,} keys with {what}"
    if is_traced(problem.tensors.q):
        return f"cannot stand alone with {what}"
    return None


def resizing_choices(extent: Extent) -> tuple[()] | None:
    """A resized plan does not ask `why_not`."""
    return () if extent.k_len <= MOST_KEYS else None


def space(problem: Problem) -> Space[Config]:
    """The defaults were chosen by their registers and spills. None has been timed."""
    width = eight_bit.width_of(max(problem.dim, problem.v_dim))
    keys = BLOCK if problem.variant.precision == "fp8" else BLOCK // 2
    if width <= 64:
        best = Config(128, keys, 4, 3)
    elif width <= 128:
        # Before Hopper, Triton gives each warp whole rows only if the tile is as tall as wide.
        on_hopper = gpu_of(problem).capability == (9, 0)
        best = Config(64, keys, 4, 3) if on_hopper else Config(128, keys, 8, 3)
    else:
        best = Config(64, keys, 8, 2)
    # `space_around` counts in 16-bit entries, and two codes take the room of one.
    around = space_around(problem, best, width // 2, width * 3 // 2, width)
    if problem.variant.precision == "int8":
        return around
    defaults = [best, Config(64, keys, 4, 1), Config(32, keys, 4, 1)]
    values = {name: x for name, x in around.values.items() if name != "block_n"}
    return replace(around, defaults=defaults, values=values, seeds=[{"block_m": 128, "warps": 8}])


class Rounding:
    """The two launches that turn a family's inputs into `Codes`."""

    def __init__(self, problem: Problem, constants: dict[str, Any]) -> None:
        """`constants` are the forward kernel's for 16-bit products."""
        self._heads, self._kv_heads, self._packed = problem.heads, problem.kv_heads, problem.packed
        self._width, self._v_width = eight_bit.width_of(problem.dim), constants["BLOCK_V"]
        self.constants = constants | {
            "BLOCK_D": self._width,
            "PRECISION": problem.variant.precision,
        }
        self._v_dtype = None
        if problem.variant.precision == "fp8":
            has_fp8 = gpu_of(problem).capability >= (8, 9)
            self._v_dtype = torch.float8_e4m3fn if has_fp8 else torch.float16
        scoring, tensors = score_scalars(problem), problem.tensors
        changes = scoring.tanh_scale, scoring.rescale, tensors.alibi, tensors.sinks
        self._folds = all(x is None for x in changes)
        fixed = self.constants | {"OVERLAPS": layouts.overlaps_launches(problem)}
        find, round_all = _kernels()
        self._find = Launches(find, problem.device, fixed, layouts.launch_options(problem, KNOBS.get("find", 8)))
        self._round = Launches(round_all, problem.device, fixed, layouts.launch_options(problem, KNOBS.get("round", 8)) | KNOBS.get("options", {}))
        self._screen = plan_screen(problem, True, False) if problem.packed else None

    def fit(
        self, extent: Extent, tiling: TilingScalars, strides: Any
    ) -> Callable[[Tensors, Any], Codes]:
        """The function takes the forward kernel's `extras` too."""
        batch, _, _, q_tokens, k_tokens = extent
        by_rows = self._tiles(batch, self._heads, q_tokens, k_tokens)
        by_keys = self._tiles(batch, self._kv_heads, k_tokens, q_tokens)
        tiles = by_rows.order.tiles + by_keys.order.tiles * (1 if self._v_dtype is None else 2)
        find = self._find.sized(batch * self._kv_heads, (), tiling=tiling, strides=strides)
        round_all = self._round.sized(tiles, (), by_rows=by_rows, by_keys=by_keys, strides=strides)
        screen = None if self._screen is None else self._screen(extent)
        rows, blocks = self.count(extent)

        def run(tensors: Tensors, extras: Any) -> Codes:
            q, k, v = tensors.qkv
            frames = q.new_empty(batch * self._kv_heads * 2 * self._width, dtype=torch.float32)
            keys_first = (None, None) if screen is None else screen(tensors)
            find(k, frames, extras)
            codes = self._allocate(frames, rows, blocks * BLOCK)
            round_all(q, k, v, codes, extras[-2:], keys_first)
            return codes

        return run

    def count(self, extent: Extent) -> tuple[int, int]:
        """The rows of queries and the blocks of keys, in all heads."""
        batch, _, _, q_tokens, k_tokens = extent
        items, blocks = 1 if self._packed else batch, cdiv(k_tokens, BLOCK) + batch * self._packed
        return items * self._heads * q_tokens, items * self._kv_heads * blocks

    def _tiles(self, batch: int, heads: int, held: int, others: int) -> Tiles:
        each = held // BLOCK + batch + 2 if self._packed else cdiv(held, BLOCK)
        count = each * heads * (1 if self._packed else batch)
        sizes = Sizes(batch, heads, heads // self._kv_heads, held, others)
        return Tiles(sizes, Order(BLOCK, each, 1, count, None))

    def _allocate(self, frames: Tensor, rows: int, keys: int) -> Codes:
        new = frames.new_empty
        q, k = (new(x * self._width, dtype=torch.int8) for x in (rows, keys))
        scales = new(rows)
        codes = Codes(frames, q, scales, new(rows), scales if self._folds else None, k, new(keys))
        if self._v_dtype is None:
            return codes
        v = new(keys * self._v_width, dtype=self._v_dtype)
        return codes._replace(v=v, v_exponents=new(keys), shared_exponents=new(keys // BLOCK))


@functools.cache
def _kernels() -> tuple[Kernel, Kernel]:
    from heedful._backends.triton.kernels.eight_bit_codes import round_tokens
    from heedful._backends.triton.kernels.eight_bit_frames import find_frames

    tensor = Operand(DTYPES, (3, 4))
    sides = dict.fromkeys(("rows_first", "keys_first"), Boundaries(OPTION_INDEX, OPTION_INDEX))
    return (
        Kernel(find_frames, {"k": tensor, "frames": _FLOATS, "extras": EXTRAS}),
        Kernel(round_tokens, {**dict.fromkeys("qkv", tensor), "codes": CODES, **sides}),
    )
