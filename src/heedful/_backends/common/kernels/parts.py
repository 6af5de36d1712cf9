"""A unit's results: stored at once, or in parts that are merged within the same launch.

A program that holds only a part of a unit's keys stores its sums. The last part to finish merges
them all, in their own order, so the result does not depend on which one that is.
"""

import triton
import triton.language as tl

from heedful._backends.common.kernels.softmax import (
    LOG2_E,
    anchor_of,
    normalise,
    softmax_finish,
    softmax_start,
)
from heedful._backends.common.kernels.stored import row_tile

PAST_L1 = tl.constexpr(".cg")  # which may hold stale lines of what other programs wrote
NO_PART = tl.constexpr(0xFF800000)  # the bits of a top score of -inf and a total of 0
MOST_PARTS = tl.constexpr(48)
TEAM = tl.constexpr(16)


@triton.jit
def locate_rows(unit, rows, GROUP: tl.constexpr):
    """Each row's query head and token."""
    _sequence, kv_head, first_row = unit
    rows = (first_row + rows).to(tl.uint32)
    return kv_head * GROUP + (rows % GROUP).to(tl.int32), (rows // GROUP).to(tl.int32)


@triton.jit
def store_result(results, unit, rows, sums, CONFIG: tl.constexpr):
    OUT: tl.constexpr = CONFIG.out
    out, out_strides, lse, sinks, scale, q_len, dims = results
    batch, _q_start, real_q_len, _k_start, _k_len = unit[0]
    accumulator, top, total = sums
    heads, tokens = locate_rows(unit, rows, CONFIG.group)
    total = tl.where(tokens < real_q_len, total, 0.0)  # padding rows see no key
    top = tl.where(tokens < real_q_len, top, float("-inf"))
    factor, row_lse = softmax_finish((top, 0.0), total, scale, sinks, heads)
    place = (batch, heads, (0, tokens))
    pointers, inside = row_tile(out, out_strides, place, tokens < q_len, dims, OUT)
    tl.store(pointers, normalise(accumulator, factor[:, None]), inside)
    if lse is not None:
        by_head = batch.to(tl.int64) * (CONFIG.kv_heads * CONFIG.group) + heads
        tl.store(lse + by_head * q_len + tokens, row_lse, tokens < q_len)


@triton.jit
def store_part(place, rows, dims, sums, CONFIG: tl.constexpr):
    """A row of a part holds the accumulator, the top score and the total."""
    slots, number, live_rows = place
    accumulator, top, total = sums
    pointers = slots + (number * live_rows + rows) * CONFIG.partial_width
    live = rows < live_rows
    tl.store(pointers[:, None] + dims[None, :], accumulator, live[:, None])
    tl.store(pointers + dims.shape[0], top, live)
    tl.store(pointers + dims.shape[0] + 1, total, live)


@triton.jit
def load_part(pointers, exists, dims):
    pairs = (pointers + dims.shape[0]).to(tl.pointer_type(tl.int64))
    pair = tl.load(pairs, exists, NO_PART, cache_modifier=PAST_L1)
    return (
        tl.load(pointers[:, None] + dims[None, :], exists[:, None], 0.0, cache_modifier=PAST_L1),
        pair.to(tl.int32).to(tl.float32, bitcast=True),
        (pair >> 32).to(tl.int32).to(tl.float32, bitcast=True),
    )


@triton.jit
def merge_if_last(results, unit, place, parts, tickets, some_rows, CONFIG: tl.constexpr):
    """One program would merge very many parts too slowly, so they are first merged in teams."""
    slots, own, live_rows = place
    dims = results[6]
    # Teams overwrite parts. A constant False here would crash Triton 3.6.
    in_teams = parts > (2**30 if CONFIG.keeps_partials else MOST_PARTS)
    first = tl.where(in_teams, own // TEAM * TEAM, 0)
    count = tl.where(in_teams, tl.minimum(parts - first, TEAM), parts)
    spacing = 1
    while count > 0:
        # A team counts on its first part's ticket, which leaves the second for the teams' results.
        ticket = tickets + first + tl.where(spacing > 1, 1, 0)
        tl.debug_barrier()  # every thread's sums are stored before the ticket says so
        is_last = tl.atomic_add(ticket, 1) == count - 1
        if is_last:
            tl.store(ticket, 0)
            for first_row in range(0, live_rows, some_rows.shape[0]):
                rows = first_row + some_rows
                sums = _merge((slots, first, live_rows), count, spacing, rows, results, CONFIG)
                if in_teams:
                    tl.debug_barrier()  # every thread has read what this overwrites
                    store_part((slots, first, live_rows), rows, dims, sums, CONFIG)
                else:
                    store_result(results, unit, rows, sums, CONFIG)
        count = tl.where(is_last & in_teams, tl.cdiv(parts, TEAM), 0)
        in_teams = count < 0
        first = count * 0
        spacing = first + TEAM


@triton.jit
def _merge(place, count, spacing, rows, results, CONFIG: tl.constexpr):
    """Each load waits for L2, so those of many parts are issued together."""
    PARTS: tl.constexpr = CONFIG.merge_parts
    slots, number, live_rows = place
    gain = results[4] * LOG2_E
    dims = results[6]
    pointers = slots + (number * live_rows + rows) * CONFIG.partial_width
    pitch = spacing * live_rows * CONFIG.partial_width
    top, total = softmax_start(rows)
    accumulator = total[:, None] + (dims * 0).to(tl.float32)[None, :]
    for first in range(0, count, PARTS):
        loaded = ()
        old_top = top
        for index in tl.static_range(PARTS):
            exists = first + index < tl.where(rows < live_rows, count, 0)
            part = load_part(pointers + (first + index) * pitch, exists, dims)
            top = tl.maximum(top, part[1])
            loaded += (part,)
        anchor = anchor_of(top)
        decay = tl.exp2((old_top - anchor) * gain)
        total *= decay
        accumulator *= decay[:, None]
        for index in tl.static_range(PARTS):
            weight = tl.exp2((loaded[index][1] - anchor) * gain)
            total += loaded[index][2] * weight
            accumulator += loaded[index][0] * weight[:, None]
    return accumulator, top, total
