"""What 8-bit products add to the forward kernel's plan: launches that find frames and round."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from heedful._backends.common import layouts
from heedful._backends.common.boundaries import plan_screen
from heedful._backends.common.records import Order, Sizes, Strides, TilingScalars
from heedful._backends.common.resizing import Extent, Launches
from heedful._backends.common.tiling import EXTRAS, OPTION_INDEX, score_scalars
from heedful._backends.triton.tiles import Config, space_around
from heedful._runtime.gpu import gpu_of
from heedful._runtime.launcher import Kernel, Operand
from heedful._runtime.memory import empty
from heedful._runtime.shapes import cdiv, is_traced
from heedful._runtime.tuning.space import Space
from heedful._runtime.wide import Wide
from heedful._spec import eight_bit
from heedful._spec.eight_bit import BLOCK
from heedful._spec.eight_bit_stored import TERMS, usable_codes
from heedful._spec.options import Tensors
from heedful._spec.problem import Problem

DTYPES = (torch.float16, torch.bfloat16)
MAX_DIM = 256
WARPS = 8
LONGEST_RUN = 8  # of the blocks that one program rounds
MORE_QUERIES = 1  # blocks in a run of those, which are quicker than keys
# With "int8" one sum runs over all keys. Tensor cores round it towards zero, here by under 0.5%.
MOST_KEYS = 2**22


class Codes(NamedTuple):
    """What the rounding leaves."""

    frames: Any
    q: Any
    q_scales: Any
    q_offsets: Any  # each row's product with the centre
    folded: Any  # `q_scales` again, if nothing needs true scores and the softmax can take them
    k: Any
    k_scales: Any
    shared_scales: Any  # of each block of keys, or 0 if each has its own
    v: Any = None  # codes, or else a copy of a cache's values
    v_exponents: Any = None  # of the scales, which are powers of two
    shared_exponents: Any = None  # of each block of values, or `UNEVEN`
    lengths: Any = None  # of a cache's sequences; negative if faulty
    # These two go with a cache's own key codes, which have no frames or shared scales.
    k_shifts: Any = None
    q_terms: Any = None


class Boundaries(NamedTuple):
    held: Any
    walked: Any


class Tiles(NamedTuple):
    sizes: Sizes
    order: Order


def _flat(*dtypes: torch.dtype, optional: bool = False) -> Operand:
    return Operand(dtypes, (1,), alignment=16, contiguous=True, optional=optional)


_BYTES = _flat(torch.int8, torch.float8_e4m3fn)
_FLOATS, _MAYBE = _flat(torch.float32), _flat(torch.float32, optional=True)
CODES = Codes(
    _MAYBE, _BYTES, _FLOATS, _FLOATS, _MAYBE, _BYTES, _FLOATS, _MAYBE,
    _flat(torch.float8_e4m3fn, *DTYPES, optional=True), _MAYBE, _MAYBE,
    _flat(torch.int32, optional=True), _MAYBE, _MAYBE,
)  # fmt: skip


def why_not(problem: Problem) -> str | None:
    """Beside the reasons that hold for any call."""
    if problem.cache is not None:
        return f"reads no KVCache with precision={problem.variant.precision!r}"
    return why_not_rounded(problem)


def why_not_rounded(problem: Problem) -> str | None:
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
        best = Config(128, keys, 4 * keys // 64, 3)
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


class Shapes:
    """How a family's codes are stored, and cut into the tiles of the pass that writes them."""

    def __init__(self, problem: Problem, v_width: int) -> None:
        self._heads, self._kv_heads, self._packed = problem.heads, problem.kv_heads, problem.packed
        self.width, self._v_width = eight_bit.width_of(problem.dim), v_width
        self.rounds_values = problem.variant.precision == "fp8"
        self._is_cache = problem.cache is not None
        # A thread for each channel. Launched early, beside the end of an attention kernel, these
        # few programs take three times as long.
        self.finding_options = {"num_warps": self.width // 32}
        self.stored_keys, self.stored_values = usable_codes(
            problem.cache, problem.tensors, problem.variant.precision
        )
        self.code = torch.float8_e4m3fn if self.stored_keys == "fp8" else torch.int8
        self.query_codes = 2 if self.stored_keys == "fp8" else 1  # that add up to each query
        self._v_dtype = problem.dtype if self._is_cache else None
        if self.rounds_values:
            has_fp8 = gpu_of(problem).capability >= (8, 9)
            self._v_dtype = torch.float8_e4m3fn if has_fp8 else torch.float16
        scoring, tensors = score_scalars(problem), problem.tensors
        changes = scoring.tanh_scale, scoring.rescale, tensors.alibi, tensors.sinks
        self._folds = all(x is None for x in changes)

    def count(self, extent: Extent) -> tuple[int, int]:
        """The rows of queries and the blocks of keys, in all heads."""
        batch, _, _, q_tokens, k_tokens = extent
        items, blocks = 1 if self._packed else batch, cdiv(k_tokens, BLOCK) + batch * self._packed
        return items * self._heads * q_tokens, items * self._kv_heads * blocks

    def by_rows(self, extent: Extent, run: int = 1) -> Tiles:
        return self._tiles(extent.batch, self._heads, extent.q_tokens, extent.k_tokens, run)

    def by_keys(self, extent: Extent, run: int = 1) -> Tiles:
        return self._tiles(extent.batch, self._kv_heads, extent.k_tokens, extent.q_tokens, run)

    def allocator(self, extent: Extent) -> Callable[[Tensor], Codes]:
        """The function takes any tensor on the device."""
        (rows, blocks), floats = self.count(extent), torch.float32
        keys = blocks * BLOCK
        sizes = {
            "q": (self.query_codes * rows * self.width, self.code),
            "q_scales": (rows, floats),
            "q_offsets": (rows, floats),
            "k": (keys * self.width, self.code),
            "k_scales": (keys, floats),
        }
        if self.stored_keys is None:
            frames = extent.batch * self._kv_heads * 2 * self.width
            sizes |= {"frames": (frames, floats), "shared_scales": (blocks, floats)}
        else:
            sizes |= {"k_shifts": (keys, floats), "q_terms": (rows * TERMS, floats)}
        if self._v_dtype is not None:
            sizes["v"] = keys * self._v_width, self._v_dtype
        if self.rounds_values:
            sizes |= {"v_exponents": (keys, floats), "shared_exponents": (blocks, floats)}
        if self._is_cache:
            sizes["lengths"] = extent.batch, torch.int32

        def allocate(like: Tensor) -> Codes:
            new = {name: empty(like, dtype, (size,), (1,)) for name, (size, dtype) in sizes.items()}
            folded = new["q_scales"] if self._folds else None
            return Codes(**{"frames": None, "shared_scales": None, **new}, folded=folded)

        return allocate

    def _tiles(self, batch: int, heads: int, held: int, others: int, run: int) -> Tiles:
        tokens = run * BLOCK
        each = held // tokens + batch + 2 if self._packed else cdiv(held, tokens)
        count = each * heads * (1 if self._packed else batch)
        sizes = Sizes(batch, heads, heads // self._kv_heads, held, others)
        return Tiles(sizes, Order(tokens, each, 1, count, None))


class Rounding:
    """The two launches that turn a family's inputs into `Codes`."""

    def __init__(self, problem: Problem, constants: dict[str, Any]) -> None:
        """`constants` are the portable forward kernel's for 16-bit products."""
        self._shapes, self._kv_heads = Shapes(problem, constants["BLOCK_V"]), problem.kv_heads
        self.constants = constants | {
            "BLOCK_D": self._shapes.width,
            "PRECISION": problem.variant.precision,
        }
        fixed = self.constants | {"OVERLAPS": layouts.overlaps_launches(problem)}
        (find, round_all), gpu = _kernels(), gpu_of(problem)
        self._find = Launches(find, problem.device, fixed, self._shapes.finding_options)
        # Elsewhere, or with wider heads, two programs' buffers do not fit on a processor.
        self._takes_runs = gpu.capability == (9, 0) and max(problem.dim, problem.v_dim) <= 128
        self._at_once, options = 2 * gpu.processors, layouts.launch_options(problem, WARPS)
        options |= {"maxnreg": 128} if self._takes_runs else {}
        fixed = fixed | {"RUNS": self._takes_runs}
        self._round = Launches(round_all, problem.device, fixed, options)
        self._screen = plan_screen(problem, True, False) if problem.packed else None

    def fit(
        self, extent: Extent, tiling: TilingScalars, strides: Any
    ) -> Callable[[Tensors, Any], Codes]:
        """The function takes the forward kernel's `extras` too."""
        shapes = self._shapes
        (by_rows, by_keys), by_blocks = self._cut_into_runs(extent), shapes.by_keys(extent)
        tiles = by_rows.order.tiles + by_keys.order.tiles
        tiles += by_blocks.order.tiles * shapes.rounds_values
        in_entries = Strides(*[Wide(x * self.constants["ALIGN"]) for x in strides.k[:3]])
        find = self._find.sized(
            extent.batch * self._kv_heads, (),
            tiling=tiling, k_strides=in_entries._replace(dim=strides.k.dim),
        )  # fmt: skip
        round_all = self._round.sized(
            tiles, (), by_rows=by_rows, by_keys=by_keys, by_blocks=by_blocks, strides=strides,
            mask_scalars=tiling.mask,
        )  # fmt: skip
        screen = None if self._screen is None else self._screen(extent)
        allocate = shapes.allocator(extent)

        def run(tensors: Tensors, extras: Any) -> Codes:
            q, k, v = tensors.qkv
            codes = allocate(q)
            keys_first = (None, None) if screen is None else screen(tensors)
            find(k, codes.frames, extras)
            round_all(q, k, v, codes, extras[0], extras[-2:], keys_first)
            return codes

        return run

    def _cut_into_runs(self, extent: Extent) -> tuple[Tiles, Tiles]:
        """Of queries and of keys: the shortest that let all their programs start at once."""
        for run in range(1, LONGEST_RUN + 1 if self._takes_runs else 2):
            by_rows = self._shapes.by_rows(extent, run + MORE_QUERIES * (run > 2))
            by_keys = self._shapes.by_keys(extent, run)
            if by_rows.order.tiles + by_keys.order.tiles <= self._at_once:
                break
        return by_rows, by_keys


@functools.cache
def _kernels() -> tuple[Kernel, Kernel]:
    from heedful._backends.triton.kernels.eight_bit_frames import find_frames
    from heedful._backends.triton.kernels.eight_bit_pass import round_tokens

    tensor = Operand(DTYPES, (3, 4))
    sides = dict.fromkeys(("rows_first", "keys_first"), Boundaries(OPTION_INDEX, OPTION_INDEX))
    return (
        Kernel(find_frames, {"k": tensor, "frames": _FLOATS, "extras": EXTRAS}),
        Kernel(
            round_tokens,
            {**dict.fromkeys("qkv", tensor), "codes": CODES, "mask_tensors": EXTRAS.mask, **sides},
        ),
    )
