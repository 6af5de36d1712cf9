"""Dealing the keys of a batch out to programs, on the device.

A unit is one tile of query rows over one KV head. In an even batch each unit is cut into the same
number of parts, one for each program. In a ragged one a unit costs a step for each GRAIN keys, all
units lie end to end, and each program takes a quota of steps: long units are split among programs,
and short ones share one. An even batch is the case where a part is one step, and the quota is 1.
"""

import triton
import triton.language as tl

GRAIN = tl.constexpr(16)
# Starting a unit takes as long as about this many steps.
LEAST_COST = tl.constexpr(8)
# A batch counts as even if its mean cost is this near its highest.
EVEN = tl.constexpr(0.9)


@triton.jit
def live_keys(batch, inside, spans, sizes):
    """The first slot of one or many sequences, and how many keys they hold from there.

    Both are in range, even for a faulty sequence.
    """
    lengths, starts = spans
    _batch_size, _q_len, capacity, added, _least_length = sizes
    stop = batch * 0 + capacity
    if lengths is not None:
        length = tl.minimum(tl.load(lengths + batch, inside, other=0), capacity).to(tl.int32)
        stop = tl.minimum(tl.maximum(length + added, 0), capacity)
    start = batch * 0
    if starts is not None:
        start = tl.minimum(tl.maximum(tl.load(starts + batch, inside, other=0), 0), stop)
    return start.to(tl.int32), stop - start.to(tl.int32)


@triton.jit
def unit_cost(k_len, reach):
    return tl.maximum((tl.minimum(k_len, reach) + GRAIN - 1) // GRAIN, LEAST_COST)


@triton.jit
def deal(spans, sizes, units, dealing, scan):
    """Return (parts of a unit, or 0 if ragged; quota; all steps), and where this program starts.

    That is a sequence, and the step at which the sequence begins.
    """
    splits, even_splits, reach, merge_cost = dealing
    SCAN: tl.constexpr = scan.shape[0]
    batch_size = sizes[0]
    steps = 0
    quota = 1
    if splits == 0:
        longest = unit_cost(live_keys(0, True, spans, sizes)[1], reach)
        steps = longest * batch_size
        if spans[0] is not None or spans[1] is not None:
            if batch_size > 1:
                steps = 0
                for first in range(0, batch_size, SCAN):
                    costs = _scan_costs(first + scan, spans, sizes, reach)
                    steps += tl.sum(costs)
                    longest = tl.maximum(longest, tl.max(costs))
        # More parts read a unit sooner but take longer to merge. The sum is least at this size.
        least = tl.maximum(tl.sqrt(longest * merge_cost), LEAST_COST)
        if (even_splits > 0) & (steps >= longest * EVEN * batch_size):
            splits = tl.minimum(tl.maximum(((longest + 0.5) / least).to(tl.int32), 1), even_splits)
        else:
            quota = tl.maximum(tl.cdiv(steps * units, tl.num_programs(0)), least.to(tl.int32))

    start = tl.program_id(0) * quota
    batch = 0
    begins = 0
    if splits > 0:
        steps = splits * batch_size
        batch = start // (splits * units)
        begins = batch * splits * units
    else:
        for first in range(0, batch_size, SCAN):
            if batch == first:
                costs = _scan_costs(first + scan, spans, sizes, reach) * units
                passed = begins + tl.cumsum(costs, 0) <= start
                batch += tl.sum(passed.to(tl.int32))
                begins += tl.sum(tl.where(passed, costs, 0))
    return (splits, quota, steps * units), batch, begins


@triton.jit
def _scan_costs(batches, spans, sizes, reach):
    inside = batches < sizes[0]
    return tl.where(inside, unit_cost(live_keys(batches, inside, spans, sizes)[1], reach), 0)
