"""Plans for the Gluon forward kernel."""

import functools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from heedful._backends.base import ForwardPlan
from heedful._backends.common import segments
from heedful._backends.common.layouts import FLAGS
from heedful._backends.common.records import Segment, Strides
from heedful._backends.common.tiling import (
    COMMON_OPERANDS,
    Tiling,
    count_heads,
    count_row_tiles,
    tiles_are_equal,
)
from heedful._runtime.choosing import plan_tuned
from heedful._runtime.descriptors import VECTOR, Descriptor, is_describable
from heedful._runtime.gpu import gpu_of
from heedful._runtime.launcher import Kernel, Launch, Operand
from heedful._runtime.semaphores import counter_source
from heedful._runtime.shapes import axis_strides, power_of_two_from
from heedful._runtime.tuning.keys import describe_attention
from heedful._runtime.tuning.space import Space
from heedful._runtime.wide import Wide
from heedful._spec.call import Tensors
from heedful._spec.kv_source import Store
from heedful._spec.problem import Problem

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
    processors, estimate = gpu_of(problem).processors, functools.partial(_estimate_time, problem)
    active = config.active or min(range(2, config.warpgroups + 1), key=estimate)
    tiling = Tiling(problem, active * WARPGROUP_ROWS, config.block_n, training, segment=segment)
    counting = tiling.order.tiles > processors and not tiles_are_equal(problem)
    out_strides = axis_strides(tiling.out_shape, tiling.out_strides)
    q, k, v = problem.tensors[:3]
    cache = None
    if problem.cache is not None:
        cache = CacheRows(_row_distance(k), problem.cache[1].added)
        k, v = _as_packed(k), _as_packed(v)
    launch = Launch(
        _kernel(),
        problem.device,
        min(tiling.order.tiles, processors),
        {
            "tiling": tiling.scalars,
            "out_strides": Strides(*(Wide(x // VECTOR) for x in out_strides)),
            "counting": int(counting),
            "cache": cache,
            "CONFIG": replace(config, active=0),
        },
        {"num_warps": 4, "maxnreg": 168 if config.warpgroups == 2 else 128, "launch_pdl": True},
        [
            Descriptor(q, WARPGROUP_ROWS, config.block_d),
            Descriptor(k, config.block_n, config.block_d),
            Descriptor(v, config.block_n, config.block_v),
        ],
    )

    get_counter = counter_source(problem)

    def run(tensors: Tensors, extra: Store | Tensor | None = None) -> tuple[Tensor | None, ...]:
        """`extra` is a cache's store, or dropout's seed."""
        q = tensors.q
        out, lse, remainder = tiling.allocate(q)
        counter = get_counter(q) if counting else out  # unused then, so any pointer will do
        overflowed = None
        if isinstance(extra, Store):
            overflowed = extra.overflowed
            extras = (*tiling.extras(tensors)[:-1], extra.lengths)  # as the keys' boundaries
        else:
            extras = tiling.extras(tensors, extra)
        launch(q, tensors.k, tensors.v, out, counter, overflowed, lse, remainder, extras)
        return (out, lse, remainder) if training else (out, lse)

    return run


def suits_cache(problem: Problem) -> bool:
    """Whether a call on a cache has the queries to keep this kernel busy, and keys it can read."""
    if problem.cache is None:
        return False
    (store, reading), (q, k, v) = problem.cache, problem.tensors[:3]
    rows = 2 * WARPGROUP_ROWS
    # It is twice as fast as the split-K kernel, so half of the SMs are enough.
    tiles = count_heads(problem) * count_row_tiles(problem, rows)
    busy = min(problem.q_len, problem.k_len) >= rows and 2 * tiles >= gpu_of(problem).processors
    others = store._replace(lengths=None, overflowed=None)
    only_lengths = store.lengths is not None and all(x is None for x in others)
    if not (busy and only_lengths) or reading.invariant or reading.splits:
        return False
    distance = _row_distance(k)
    evenly_spaced = len(k) == 1 or all(x.stride(0) == distance * x.stride(2) for x in (k, v))
    return (
        evenly_spaced
        and all(is_describable(x) and x.stride(2) > 0 for x in (q, k, v))
        and problem.batch * distance + problem.k_len < 2**31
    )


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


def _estimate_time(problem: Problem, active: int) -> float:
    """Taller tiles run faster, but fill the last wave worse and overhang a window more."""
    rows = active * WARPGROUP_ROWS
    waves = count_heads(problem) * count_row_tiles(problem, rows) / gpu_of(problem).processors
    # Unequal tiles pack well, until the longest one alone decides.
    waves = math.ceil(waves) if tiles_are_equal(problem) else max(waves, 1.5)
    keys, left, right = problem.k_len, problem.variant.left, problem.variant.right
    if left is not None and right is not None:
        keys = min(keys, left + right + WINDOW_OVERHANG[active])
    return waves * keys * STEP_COST[active]


@functools.cache
def _kernel() -> Kernel:
    from heedful._backends.hopper.kernels.forward import hopper_forward

    operands = dict.fromkeys(("q", "k", "v", "out"), Operand(DTYPES, (3, 4), alignment=16))
    return Kernel(
        hopper_forward, {**operands, "counter": COUNTER, "overflowed": FLAGS, **COMMON_OPERANDS}
    )
