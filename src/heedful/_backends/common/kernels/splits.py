"""Dealing the keys of a batch out to programs, on the device.

A tile is some query rows over one KV head. In an even batch each tile is cut into the same number
of splits, one for each program. In a ragged one a tile costs a step for each GRAIN keys, all tiles
lie end to end, and each program takes a quota of steps: long tiles are split among programs, and
short ones share one. An even batch is the case where a split is one step, and the quota is 1.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from heedful._backends.common.kernels.kv_source import live_keys
from heedful._runtime.records import record

GRAIN = tl.constexpr(16)
# Starting a tile takes as long as about this many steps.
LEAST_COST = tl.constexpr(8)
# A batch counts as even if its mean cost is this near its highest.
EVEN = tl.constexpr(0.9)


@record
class Deal(NamedTuple):
    splits: tl.tensor  # of each tile, or 0 if the batch is ragged
    quota: tl.tensor
    steps: tl.tensor  # of all programs
    batch: tl.tensor  # the sequence in which this program starts
    begins: tl.tensor  # the step at which that sequence does


@record
class Share(NamedTuple):
    """The steps of one tile that a program takes."""

    start: tl.tensor
    stop: tl.tensor
    cost: tl.tensor  # of the whole tile


@triton.jit
def tile_cost(k_len, reach):
    return tl.maximum((tl.minimum(k_len, reach) + GRAIN - 1) // GRAIN, LEAST_COST)


@triton.jit
def deal(source, batch_size, tiles, dealing, scan, TEAM: tl.constexpr = 1):
    """Each sequence has so many `tiles`. A `TEAM` of adjacent programs takes the same steps."""
    SCAN: tl.constexpr = scan.shape[0]
    team, teams = tl.program_id(0) // TEAM, tl.num_programs(0) // TEAM
    splits, even_splits, reach = dealing.splits, dealing.even_splits, dealing.reach
    steps = 0
    quota = 1
    if splits == 0:
        _k_start, k_len = live_keys(source, 0, True)
        longest = tile_cost(k_len, reach)
        steps = longest * batch_size
        if source.lengths is not None or source.starts is not None:
            if batch_size > 1:
                steps = 0
                for first in range(0, batch_size, SCAN):
                    costs = _scan_costs(source, first + scan, batch_size, reach)
                    steps += tl.sum(costs)
                    longest = tl.maximum(longest, tl.max(costs))
        # More splits read a tile sooner but take longer to merge. The sum is least at this size.
        least = tl.maximum(tl.sqrt(longest * dealing.merge_cost), LEAST_COST)
        is_even = (even_splits > 0) & (steps >= longest * EVEN * batch_size)
        if is_even & _fills_enough(steps, even_splits * batch_size, tiles, teams):
            splits = tl.minimum(tl.maximum(((longest + 0.5) / least).to(tl.int32), 1), even_splits)
        else:
            quota = tl.maximum(tl.cdiv(steps * tiles, teams), least.to(tl.int32))

    start = team * quota
    batch = 0
    begins = 0
    if splits > 0:
        steps = splits * batch_size
        batch = start // (splits * tiles)
        begins = batch * splits * tiles
    else:
        for first in range(0, batch_size, SCAN):
            if batch == first:
                costs = _scan_costs(source, first + scan, batch_size, reach) * tiles
                passed = begins + tl.cumsum(costs, 0) <= start
                batch += tl.sum(passed.to(tl.int32))
                begins += tl.sum(tl.where(passed, costs, 0))
    return Deal(splits, quota, steps * tiles, batch, begins)


@triton.jit
def _scan_costs(source, batches, batch_size, reach):
    inside = batches < batch_size
    _k_starts, k_lens = live_keys(source, batches, inside)
    return tl.where(inside, tile_cost(k_lens, reach), 0)


@triton.jit
def deal_step(source, batch_size, dealing, scan, CONFIG: tl.constexpr, TEAM: tl.constexpr = 1):
    """`deal` for a packed step, where each sequence has its own number of tiles."""
    SCAN: tl.constexpr = scan.shape[0]
    team, teams = tl.program_id(0) // TEAM, tl.num_programs(0) // TEAM
    steps = 0
    longest = 0
    for first in range(0, batch_size, SCAN):
        costs, tiles = _scan_step(source, first + scan, batch_size, dealing, CONFIG)
        steps += tl.sum(costs * tiles)
        longest = tl.maximum(longest, tl.max(costs))
    least = tl.maximum(tl.sqrt(longest * dealing.merge_cost), LEAST_COST).to(tl.int32)
    quota = tl.where(dealing.splits > 0, 1, tl.maximum(tl.cdiv(steps, teams), least))
    batch = 0
    begins = 0
    for first in range(0, batch_size, SCAN):
        if batch == first:
            costs, tiles = _scan_step(source, first + scan, batch_size, dealing, CONFIG)
            passed = begins + tl.cumsum(costs * tiles, 0) <= team * quota
            batch += tl.sum(passed.to(tl.int32))
            begins += tl.sum(tl.where(passed, costs * tiles, 0))
    return Deal(dealing.splits, quota, steps, batch, begins)


@triton.jit
def count_row_tiles(source, batch, inside, CONFIG: tl.constexpr):
    """Of one or many sequences of a packed step."""
    tokens = tl.load(source.counts + batch, inside, other=0).to(tl.int32)
    return (tokens * CONFIG.group + CONFIG.block_m - 1) // CONFIG.block_m


@triton.jit
def _scan_step(source, batches, batch_size, dealing, CONFIG: tl.constexpr):
    """The cost of each sequence's tiles, and how many it has."""
    costs = _scan_costs(source, batches, batch_size, dealing.reach)
    tiles = count_row_tiles(source, batches, batches < batch_size, CONFIG) * CONFIG.kv_heads
    return tl.where(dealing.splits > 0, dealing.splits, costs), tiles


@triton.jit
def _fills_enough(steps, all_splits, tiles, teams):
    """Whether equal splits take four fifths of the teams, or lose less than a tile's start."""
    lacking = 4 * teams - 5 * all_splits * tiles
    return steps * lacking.to(tl.float32) <= (teams * all_splits * 5 * LEAST_COST).to(tl.float32)
