"""Plans for the Gluon forward kernel."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from heedful._backends.base import ForwardPlan
from heedful._backends.common import segments
from heedful._backends.common.device_functions import DeviceFunctions, device_functions
from heedful._backends.common.layouts import FLAGS
from heedful._backends.common.mask_summary import is_key_mask, is_worth_summarising
from heedful._backends.common.records import Segment
from heedful._backends.common.resizing import Extent, Launches, extent_of, fitted, resizable
from heedful._backends.common.tiling import (
    COMMON_OPERANDS,
    NO_EXTRAS,
    SHORT_WALK,
    Tiling,
    allocate_statistics,
    count_heads,
    count_row_tiles,
    score_scalars,
    strides_in,
)
from heedful._backends.hopper import bias_tiles
from heedful._backends.hopper.bias_tiles import BiasTiles
from heedful._backends.triton import decode, dense_copy, short_rows
from heedful._backends.triton import forward as portable
from heedful._mods.program import KEYS, axes_of, from_text
from heedful._runtime.choosing import plan_tuned
from heedful._runtime.descriptors import VECTOR, Descriptor, as_packed, is_describable, row_distance
from heedful._runtime.gpu import gpu_of
from heedful._runtime.launcher import Kernel, Operand
from heedful._runtime.memory import empty
from heedful._runtime.semaphores import counter_source
from heedful._runtime.shapes import cdiv, power_of_two_from
from heedful._runtime.tuning.keys import bucket, describe_attention
from heedful._runtime.tuning.space import Space
from heedful._spec.masks import compact_mask
from heedful._spec.options import Tensors
from heedful._spec.problem import Problem, output_layout

DTYPES = (torch.float16, torch.bfloat16)
COUNTER = Operand(DTYPES, (1, 3, 4), alignment=4)  # read as one int32
WARPGROUP_ROWS = 64
LEAST_SPLIT_KEYS = 2048
LEAST_SPLIT_HEADS = 16  # a smaller call keeps to the kernel that serves every length
LEAST_KEYS_OF_FEW_ROWS = 512
LONGEST_SHORT_WALK = 512
MOST_DIM = 512
MOST_SUMMED = 256  # dims of the output. A launch serves half of wider values.
# Measured at head dim 64: the time of a block of keys for two warpgroups, over that for three.
# Where tiles are unequal, the taller ones also hide more of their scores.
EQUAL_STEP_COST, UNEQUAL_STEP_COST = 0.78, 0.74
# The keys beyond its window that a tile walks. One of 192 rows straddles a block more.
WINDOW_OVERHANG = {2: 128, 3: 320}
MOST_FUNCTION_COST = 100  # in instructions, roughly
_COSTS = dict.fromkeys(("floor_divide", "remainder", "tanh", "log", "log2", "sqrt", "div"), 12)
_COSTS |= dict.fromkeys(("pow", "fmod", "sin", "cos", "erf"), 50)
_VALUES = {
    "warpgroups": (1, 2, 3),
    "active": (0, 2, 3),
    "block_n": (32, 64, 128),
    "stages": (2, 3, 4),
    "query_stages": (1, 2),
    "scores_during_pv": (0, 1),
    "queries_in_registers": (0, 1),
    "stores_by_tma": (0, 1),
}


class CacheRows(NamedTuple):
    distance: int  # from one row to the next, in tokens
    added: int  # keys that the stored lengths do not count yet


@dataclass(frozen=True)
class Config:
    """What the kernel is compiled for. Lengths play a part only for few rows or short walks."""

    warpgroups: int
    block_n: int
    block_d: int
    block_v: int
    dim: int
    v_dim: int
    stages: int
    scores_during_pv: bool  # whether masking and row maxima overlap the warpgroup's own PV product
    queries_in_registers: bool
    query_stages: int = 1  # with two, short walks do not wait for their queries
    bias_stages: int = 0  # or 0 if TMA does not bring the mask
    stores_by_tma: bool = False  # which takes a buffer as large as the queries'
    mods: DeviceFunctions | None = None
    active: int = 0  # warpgroups, or 0 to go by an estimate. This one is not compiled in.


def plan(problem: Problem, training: bool = False) -> ForwardPlan:
    heads = problem.heads

    def choices(extent: Extent) -> bool:
        batch, q_len, k_len, *_ = extent
        return _ends_in_half_a_block(k_len) and short_rows.fills_gpu(batch, heads, q_len)

    return resizable(problem, functools.partial(_plan, training=training), choices=choices)


def _plan(problem: Problem, training: bool) -> ForwardPlan:
    if short_rows.suits_forward(problem):
        return portable.plan_one(problem, training)
    if _splits_keys(problem) and not training:
        return decode.plan(problem)

    def allows(config: Config) -> bool:
        fits_mask = config.warpgroups < 3 or _allows_tall_tiles(problem)
        if config.warpgroups == 1 and problem.variant.mods is not None:
            return False  # a function's summary has tiles of 128 rows
        fits_dim = config.block_n > 32 or config.block_d > 256
        return fits_mask and fits_dim and config.active <= config.warpgroups

    def is_promising(config: Config) -> bool:
        sums = (config.block_v + config.block_n) // 2
        if config.warpgroups < 3:
            return config.active == 0 and sums <= 160
        return sums <= 96

    seeds = [{"block_n": 64, "warpgroups": x, "queries_in_registers": 0} for x in (2, 3)]
    values = _VALUES | ({"bias_stages": (0, 1, 2)} if bias_tiles.suits(problem) else {})
    return plan_tuned(
        "hopper_forward",
        problem,
        Space(
            [_choose_config(problem, training)],
            values,
            [*seeds, {"active": 3}],
            allows,
            is_promising,
        ),
        functools.partial(segments.plan_forward, _plan_with, problem, training),
        lambda: describe_attention(problem),
    )


def _plan_with(
    problem: Problem, training: bool, segment: Segment | None, config: Config
) -> ForwardPlan:
    tensors, processors = problem.tensors, gpu_of(problem).processors
    summarises = config.warpgroups > 1 or is_key_mask(problem)
    tile = 2 * WARPGROUP_ROWS, config.block_n
    tiling = Tiling(
        problem, *tile, training, segment=segment, summarises=summarises, mask_bits=True
    )
    registers = 168 if config.warpgroups == 2 else 128
    processors *= 2 if config.warpgroups == 1 else 1  # such programs share an SM
    cache = None
    if problem.cache is not None:
        cache = CacheRows(row_distance(tensors.k), problem.reading.added)
        tensors = tensors._replace(k=as_packed(tensors.k), v=as_packed(tensors.v))
    launches = Launches(
        _kernel(),
        problem.device,
        {"cache": cache, "CONFIG": replace(config, active=0)},
        {"num_warps": 4, "maxnreg": registers, "launch_pdl": True},
    )
    q_blocks = Descriptor(tensors.q, WARPGROUP_ROWS, config.block_d)
    k_blocks = Descriptor(tensors.k, config.block_n, config.block_d)
    v_blocks = Descriptor(tensors.v, config.block_n, config.block_v)
    bias = BiasTiles(problem, WARPGROUP_ROWS, config.block_n) if config.bias_stages else None
    # Of the tensor that it is made from, a resized descriptor keeps only the rank and the dtype.
    by_tma = config.stores_by_tma and config.v_dim == problem.v_dim
    out_blocks = Descriptor(tensors.q, WARPGROUP_ROWS, config.block_v) if by_tma else None
    left, right = problem.variant.left, problem.variant.right
    window = None if left is None or right is None else left + right
    fixed_active = config.active or (config.warpgroups if config.warpgroups < 3 else None)
    keeps_remainder = training and short_rows.needs_remainder(problem)
    v_dim, rest = problem.v_dim, problem.v_dim - config.v_dim
    tokens_first, get_counter = problem.tokens_first, counter_source(problem)
    low_step_cost = EQUAL_STEP_COST if tiling.are_equal else UNEQUAL_STEP_COST

    def estimate_time(extent: Extent, active: int) -> float:
        """Taller tiles run faster, but fill the last wave worse and overhang a window more."""
        row_tiles, heads = tiling.count_tiles(extent, active * WARPGROUP_ROWS)
        waves = heads * row_tiles / processors
        # Unequal tiles pack well, until the longest one alone decides.
        waves = math.ceil(waves) if tiling.are_equal else waves if waves > 1.5 else 1.5
        keys = extent.k_len
        if window is not None:
            keys = min(keys, window + WINDOW_OVERHANG[active])
        return waves * keys * (1.0 if active == 3 else low_step_cost)

    def fit(extent: Extent, tensors: Tensors) -> ForwardPlan:
        q, k, v = tensors.q, tensors.k, tensors.v
        active = fixed_active or (3 if estimate_time(extent, 3) < estimate_time(extent, 2) else 2)
        scalars = tiling.scalars(extent, active * WARPGROUP_ROWS)
        tiles = scalars.order.tiles
        counting = tiling.needs_counter(extent, tiles)
        layout = output_layout(q, v_dim, None, tokens_first)
        k_layout, v_layout = (k.shape, k.stride()), ((*v.shape[:-1], config.v_dim), v.stride())
        keys = k_blocks.resized(*k_layout)
        values = keys if k_layout == v_layout else v_blocks.resized(*v_layout)
        descriptors: list[Descriptor | None] = [q_blocks.resized(q.shape, q.stride()), keys, values]
        descriptors.append(bias.descriptor if bias else None)
        descriptors.append(out_blocks.resized(*layout) if out_blocks else None)
        launch = launches.sized(
            min(tiles, processors), descriptors,
            tiling=scalars, out_strides=strides_in(VECTOR, layout), counting=int(counting),
        )  # fmt: skip
        lse_shape, gather = tiling.lse_shape(extent), tiling.gatherer(extent)

        def run(tensors: Tensors, extra: Any = None) -> tuple[Tensor | None, ...]:
            """`extra` is a cache's store, or dropout's seed."""
            q = tensors.q
            out = empty(q, q.dtype, *layout)
            lse = remainder = overflowed = None
            if lse_shape is not None:
                lse, remainder = allocate_statistics(out, layout, lse_shape, keeps_remainder)
            counter = get_counter(q) if counting else out  # unused then, so any pointer will do
            biases = bias and bias.of(tensors)
            extras = NO_EXTRAS if gather is None else gather(tensors, None if cache else extra)
            if cache:  # its lengths stand for the keys' boundaries
                overflowed, extras = extra.overflowed, (*extras[:-1], extra.lengths)
            results = out if by_tma else None, out, counter, overflowed, lse, remainder
            launch(q, tensors.k, tensors.v, biases, *results, extras)
            if rest:
                other = None if remainder is None else remainder[..., rest:]
                results = None, out[..., rest:], counter, overflowed, lse, other
                launch(q, tensors.k, tensors.v[..., rest:], biases, *results, extras)
            return (out, lse, remainder) if training else (out, lse)

        return run

    return fitted(fit, extent_of(problem), tensors)


def suits_functions(problem: Problem) -> bool:
    """A score function is compiled for 256 scores, which for a long one takes minutes."""
    if problem.variant.mods is None or problem.cache is not None:
        return False
    program = from_text(problem.variant.mods)
    axes = axes_of(program.steps)
    steps = (program.steps[x] for x in program.needed_for(program.score) if axes[x] & KEYS)
    return sum(_COSTS.get(x.operation, 1) for x in steps if x.operands) <= MOST_FUNCTION_COST


def kernel_for(problem: Problem) -> str:
    if short_rows.suits_forward(problem):
        return "portable_forward"
    return "portable_decode" if _splits_keys(problem) and not problem.trains else "hopper_forward"


def _splits_keys(problem: Problem) -> bool:
    """Few queries on many keys, whose tiles would leave processors idle."""
    variant, q_len, k_len = problem.variant, bucket(problem.q_len), bucket(problem.k_len)
    if problem.packed or problem.cache is not None or variant.left is not None:
        return False
    sees_only_first_keys = variant.top_left and variant.right is not None
    if q_len > 2 * WARPGROUP_ROWS or k_len < LEAST_SPLIT_KEYS or sees_only_first_keys:
        return False
    heads, processors = bucket(problem.batch) * problem.heads, gpu_of(problem).processors
    return heads >= LEAST_SPLIT_HEADS and heads * cdiv(q_len, WARPGROUP_ROWS) <= processors * 3 // 4


def suits_wide(problem: Problem) -> bool:
    """Whether it serves a call with a head dim past 256, whose buffers fill the shared memory."""
    has_tile = problem.tensors.mask is not None and not is_key_mask(problem)
    return problem.cache is None and not has_tile and max(problem.dim, problem.v_dim) <= MOST_DIM


def suits_cache(problem: Problem) -> bool:
    """Whether a call on a cache has the queries to keep this kernel busy, and keys it can read."""
    if problem.cache is None:
        return False
    store, reading = problem.cache
    q, k, v = problem.tensors.q, problem.tensors.k, problem.tensors.v
    others = store._replace(lengths=None, overflowed=None)
    only_lengths = store.lengths is not None and all(x is None for x in others)
    if not (_is_kept_busy(problem) and only_lengths) or reading.splits:
        return False
    distance = row_distance(k)
    evenly_spaced = len(k) == 1 or all(x.stride(0) == distance * x.stride(2) for x in (k, v))
    return (
        evenly_spaced
        and all(map(_is_readable, (q, k, v)))
        and problem.batch * distance + problem.k_len < 2**31
    )


def suits_copy(problem: Problem) -> bool:
    """`suits_cache`, for a dense copy of the cache."""
    return dense_copy.suits(problem) and _is_kept_busy(problem) and _is_readable(problem.tensors.q)


def _is_kept_busy(problem: Problem) -> bool:
    rows = 2 * WARPGROUP_ROWS
    # It is twice as fast as the split-K kernel, so half of the SMs are enough.
    tiles = count_heads(problem) * count_row_tiles(problem, rows)
    return min(problem.q_len, problem.k_len) >= rows and 2 * tiles >= gpu_of(problem).processors


def _is_readable(x: Tensor) -> bool:
    return is_describable(x) and x.stride(2) > 0


def _allows_tall_tiles(problem: Problem) -> bool:
    """A mask's summary has no tiles of 192 rows."""
    if problem.variant.mods is not None:
        return False
    return problem.tensors.mask is None or is_key_mask(problem) or not is_worth_summarising(problem)


def _choose_config(problem: Problem, training: bool) -> Config:
    v_dim = problem.v_dim
    if v_dim > MOST_SUMMED:  # the halves may overlap
        v_dim = cdiv(v_dim, 2 * VECTOR) * VECTOR
    block_d, block_v = power_of_two_from(problem.dim, 32), power_of_two_from(v_dim, 32)
    width = max(block_d, block_v, 64)
    has_bias = bias_tiles.suits(problem)
    # A tile that the warpgroups load takes the registers that each of these choices would use.
    has_tile = not (problem.tensors.mask is None or is_key_mask(problem) or has_bias)
    roomy = not has_tile
    config = Config(
        # At head dim 64 the softmax takes longer than the products, so more warps share it.
        warpgroups=3 if width == 64 and roomy and _allows_tall_tiles(problem) else 2,
        block_n=min(2**14 // width, 128),
        block_d=block_d,
        block_v=block_v,
        dim=problem.dim,
        v_dim=v_dim,
        stages=2,
        scores_during_pv=roomy or width == 64,
        queries_in_registers=width == 128 and roomy,
        query_stages=2 if width == 64 else 1,
        bias_stages=(2 if width == 64 else 1) if has_bias else 0,
        stores_by_tma=width <= 128 and roomy and not has_bias,
        mods=device_functions(problem),
    )
    if width <= 128 and training and _has_few_rows(problem):
        stages = 3 if problem.tensors.mask is None else 2
        return replace(config, warpgroups=1, stages=stages, stores_by_tma=False)
    if _has_short_walks(problem, width, training):
        is_ragged = _ends_in_half_a_block(problem.k_len) or problem.variant.right is not None
        is_plain = problem.tensors.mask is None and problem.k_len <= SHORT_WALK
        block_n = 64 if width > 64 or (is_plain and is_ragged) else 128
        return replace(config, warpgroups=1, block_n=block_n, bias_stages=int(has_bias))
    if width == 64 and (problem.variant.dropout > 0 or score_scalars(problem).rescale is not None):
        return replace(config, warpgroups=2)  # three would spill
    return config


def _has_few_rows(problem: Problem) -> bool:
    q_len, k_len = bucket(problem.q_len), bucket(problem.k_len)
    is_plain = not (problem.packed or problem.rare_options) and problem.cache is None
    return is_plain and q_len <= WARPGROUP_ROWS and k_len >= LEAST_KEYS_OF_FEW_ROWS


def _has_short_walks(problem: Problem, width: int, training: bool) -> bool:
    """Then a tile's start and end count, and two programs on an SM hide each other's.

    Measured on an H200.
    """
    mask, variant, keys = problem.tensors.mask, problem.variant, problem.k_len
    if width > 128 or not short_rows.is_many(problem):
        return False
    if mask is not None:
        if width > 64:
            return bias_tiles.suits(problem) and keys <= SHORT_WALK
        # Such a program has no summary, which a bias hardly misses.
        is_pattern = not is_key_mask(problem) and compact_mask(mask).shape[1] == 1
        return keys <= (SHORT_WALK if is_pattern else LONGEST_SHORT_WALK)
    is_causal = variant.right is not None
    if variant.dropout > 0 or (width > 64 and training and is_causal):
        return keys <= LONGEST_SHORT_WALK
    if 64 < keys <= 128 and not (training or is_causal):
        return width == 64 and problem.v_dim % 16 == 0  # two warpgroups win the rest
    return keys <= SHORT_WALK


def _ends_in_half_a_block(k_len: int) -> bool:
    return k_len <= SHORT_WALK and cdiv(k_len, 64) % 2 == 1


@functools.cache
def _kernel() -> Kernel:
    from heedful._backends.hopper.kernels.forward import hopper_forward

    tensor = Operand(DTYPES, (3, 4), alignment=16)
    operands = {"q": tensor, "k": tensor, "v": tensor, "bias": bias_tiles.OPERAND}
    operands |= {"out_tiles": replace(tensor, optional=True), "out": tensor}
    return Kernel(
        hopper_forward, {**operands, "counter": COUNTER, "overflowed": FLAGS, **COMMON_OPERANDS}
    )
