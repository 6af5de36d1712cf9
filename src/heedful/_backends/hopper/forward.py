"""Plans for the Gluon forward kernel."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from heedful._backends.base import ForwardPlan
from heedful._backends.common import segments
from heedful._backends.common.layouts import FLAGS
from heedful._backends.common.records import Segment
from heedful._backends.common.resizing import Extent, Launches, extent_of, fitted, resizable
from heedful._backends.common.tiling import (
    COMMON_OPERANDS,
    NO_EXTRAS,
    Tiling,
    allocate_statistics,
    count_heads,
    count_row_tiles,
    strides_in,
)
from heedful._backends.triton import dense_copy
from heedful._runtime.choosing import plan_tuned
from heedful._runtime.descriptors import VECTOR, Descriptor, is_describable
from heedful._runtime.gpu import gpu_of
from heedful._runtime.launcher import Kernel, Operand
from heedful._runtime.memory import empty
from heedful._runtime.semaphores import counter_source
from heedful._runtime.shapes import power_of_two_from
from heedful._runtime.tuning.keys import describe_attention
from heedful._runtime.tuning.space import Space
from heedful._spec.options import Tensors
from heedful._spec.problem import Problem, output_layout

DTYPES = (torch.float16, torch.bfloat16)
COUNTER = Operand(DTYPES, (1, 3, 4), alignment=4)  # read as one int32
WARPGROUP_ROWS = 64
# Measured on an H100 at head dim 64: the time of one block of keys, by active warpgroups.
STEP_COST = {2: 0.74, 3: 1.0}
# The keys beyond its window that a tile walks. One of 192 rows straddles a block more.
WINDOW_OVERHANG = {2: 128, 3: 320}
_VALUES = {
    "warpgroups": (2, 3),
    "active": (0, 2, 3),
    "block_n": (64, 128),
    "stages": (2, 3, 4),
    "scores_during_pv": (0, 1),
    "queries_in_registers": (0, 1),
}


class CacheRows(NamedTuple):
    distance: int  # from one row to the next, in tokens
    added: int  # keys that the stored lengths do not count yet


@dataclass(frozen=True)
class Config:
    """What the kernel is compiled for. Lengths play no part, so a new one compiles nothing."""

    warpgroups: int
    block_n: int
    block_d: int
    block_v: int
    dim: int
    v_dim: int
    stages: int
    scores_during_pv: bool  # whether masking and row maxima overlap the warpgroup's own PV product
    queries_in_registers: bool
    active: int = 0  # warpgroups, or 0 to go by an estimate. This one is not compiled in.


def plan(problem: Problem, training: bool = False) -> ForwardPlan:
    return resizable(problem, functools.partial(_plan, training=training))


def _plan(problem: Problem, training: bool) -> ForwardPlan:
    def allows(config: Config) -> bool:
        # A mask's summary has no tiles of 192 rows.
        fits_mask = config.warpgroups == 2 or problem.tensors.mask is None
        # At these head dims the kernel slices Q, which it can only do in shared memory.
        fits_dim = not (config.queries_in_registers and 128 < problem.dim <= 192)
        return fits_mask and fits_dim and config.active <= config.warpgroups

    def is_promising(config: Config) -> bool:
        sums = (config.block_v + config.block_n) // 2
        if config.warpgroups == 2:
            return config.active == 0 and sums <= 160
        return sums <= 96

    seeds = [{"block_n": 64, "warpgroups": x, "queries_in_registers": 0} for x in (2, 3)]
    return plan_tuned(
        "hopper_forward",
        problem,
        Space([_choose_config(problem)], _VALUES, [*seeds, {"active": 3}], allows, is_promising),
        functools.partial(segments.plan_forward, _plan_with, problem, training),
        lambda: describe_attention(problem),
    )


def _plan_with(
    problem: Problem, training: bool, segment: Segment | None, config: Config
) -> ForwardPlan:
    tensors, processors = problem.tensors, gpu_of(problem).processors
    tiling = Tiling(problem, 2 * WARPGROUP_ROWS, config.block_n, training, segment=segment)
    cache = None
    if problem.cache is not None:
        cache = CacheRows(_row_distance(tensors.k), problem.reading.added)
        tensors = tensors._replace(k=_as_packed(tensors.k), v=_as_packed(tensors.v))
    launches = Launches(
        _kernel(),
        problem.device,
        {"cache": cache, "CONFIG": replace(config, active=0)},
        {"num_warps": 4, "maxnreg": 168 if config.warpgroups == 2 else 128, "launch_pdl": True},
    )
    q_blocks = Descriptor(tensors.q, WARPGROUP_ROWS, config.block_d)
    k_blocks = Descriptor(tensors.k, config.block_n, config.block_d)
    v_blocks = Descriptor(tensors.v, config.block_n, config.block_v)
    left, right = problem.variant.left, problem.variant.right
    window = None if left is None or right is None else left + right
    fixed_active = config.active or (2 if config.warpgroups == 2 else None)
    tokens_first, get_counter = problem.tokens_first, counter_source(problem)

    def estimate_time(extent: Extent, active: int) -> float:
        """Taller tiles run faster, but fill the last wave worse and overhang a window more."""
        row_tiles, heads = tiling.count_tiles(extent, active * WARPGROUP_ROWS)
        waves = heads * row_tiles / processors
        # Unequal tiles pack well, until the longest one alone decides.
        waves = math.ceil(waves) if tiling.are_equal else waves if waves > 1.5 else 1.5
        keys = extent.k_len
        if window is not None:
            keys = min(keys, window + WINDOW_OVERHANG[active])
        return waves * keys * STEP_COST[active]

    def fit(extent: Extent, tensors: Tensors) -> ForwardPlan:
        q, k, v = tensors.q, tensors.k, tensors.v
        active = fixed_active or (3 if estimate_time(extent, 3) < estimate_time(extent, 2) else 2)
        scalars = tiling.scalars(extent, active * WARPGROUP_ROWS)
        tiles = scalars.order.tiles
        counting = tiles > processors and not tiling.are_equal
        layout = output_layout(q, config.v_dim, None, tokens_first)
        k_layout, v_layout = (k.shape, k.stride()), (v.shape, v.stride())
        keys = k_blocks.resized(*k_layout)
        values = keys if k_layout == v_layout else v_blocks.resized(*v_layout)
        descriptors = q_blocks.resized(q.shape, q.stride()), keys, values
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
                lse, remainder = allocate_statistics(out, layout, lse_shape, training)
            counter = get_counter(q) if counting else out  # unused then, so any pointer will do
            extras = NO_EXTRAS if gather is None else gather(tensors, None if cache else extra)
            if cache:  # its lengths stand for the keys' boundaries
                overflowed, extras = extra.overflowed, (*extras[:-1], extra.lengths)
            launch(q, tensors.k, tensors.v, out, counter, overflowed, lse, remainder, extras)
            return (out, lse, remainder) if training else (out, lse)

        return run

    return fitted(fit, extent_of(problem), tensors)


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
    distance = _row_distance(k)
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


def _row_distance(x: Tensor) -> int:
    """From one row of a cache to the next, in tokens."""
    return 0 if len(x) == 1 else x.stride(0) // max(x.stride(2), 1)


def _as_packed(x: Tensor) -> Tensor:
    batch, heads, capacity, dim = x.shape
    tokens = (batch - 1) * _row_distance(x) + capacity
    return x.as_strided((tokens, heads, dim), (x.stride(2), x.stride(1), 1))


def _choose_config(problem: Problem) -> Config:
    block_d, block_v = power_of_two_from(problem.dim, 64), power_of_two_from(problem.v_dim, 64)
    width = max(block_d, block_v)
    # A tile of a dense mask, or dropout, takes the registers that each of these choices would use.
    roomy = problem.tensors.mask is None and problem.variant.dropout == 0
    return Config(
        # At head dim 64 the softmax takes longer than the products, so more warps share it.
        warpgroups=3 if width == 64 and roomy else 2,
        block_n=64 if width == 256 else 128,
        block_d=block_d,
        block_v=block_v,
        dim=problem.dim,
        v_dim=problem.v_dim,
        stages=2,
        scores_during_pv=roomy or width == 64,
        queries_in_registers=width == 128 and roomy,
    )


@functools.cache
def _kernel() -> Kernel:
    from heedful._backends.hopper.kernels.forward import hopper_forward

    operands = dict.fromkeys(("q", "k", "v", "out"), Operand(DTYPES, (3, 4), alignment=16))
    return Kernel(
        hopper_forward, {**operands, "counter": COUNTER, "overflowed": FLAGS, **COMMON_OPERANDS}
    )
