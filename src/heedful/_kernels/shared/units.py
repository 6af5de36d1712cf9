"""The frame of split-K attention: a program's walk over units, and the merge of their parts.

A unit is (sequence, KV head, first row), and its row r is token r // group of head r % group.
A program that holds only a part of a unit's keys stores its sums. The last part to finish merges
them all, in their own order, so the result does not depend on which one that is.
"""

import triton
import triton.language as tl

from heedful._kernels.shared.overlap import wait_for_previous_kernel
from heedful._kernels.shared.softmax import (
    LOG2_E,
    anchor_of,
    normalise,
    softmax_finish,
    softmax_start,
)
from heedful._kernels.shared.splits import deal, live_keys, unit_cost
from heedful._kernels.shared.stored import find_item, row_tile


@triton.jit
def serve_units(tensors, scalars, ranges, ATTEND: tl.constexpr, CONFIG: tl.constexpr):
    """`ATTEND` returns each row's accumulator, top score and total weight over a share of keys.

    `ranges` count to CONFIG's scan, block_m, merge_rows and out.block, in the caller's layouts.
    """
    M: tl.constexpr = CONFIG.block_m
    q, out, lse, partials, tickets, keys, values, places, extras = tensors
    sizes, dealing, tables, limits, scoring, strides = scalars
    lengths, page_table, items, starts, counts = places
    mask, prefixes, document_starts, document_stops, alibi, sinks = extras
    q_strides, out_strides, key_strides, value_strides, mask_strides = strides
    scan, rows, merge_rows, dims = ranges
    q_len = sizes[1]
    spans = (lengths, starts)
    inputs = ((q, q_strides), (keys, key_strides), (values, value_strides))
    rules = (limits, prefixes, document_starts, document_stops)
    scoring_options = (rules, scoring, alibi, (mask, mask_strides))
    results = (out, out_strides, lse, sinks, scoring[0], q_len, dims)
    row_tiles = (q_len * CONFIG.group + M - 1) // M if CONFIG.many_tiles else 1
    units = row_tiles * CONFIG.kv_heads
    live_rows = tl.minimum(q_len * CONFIG.group, M)

    wait_for_previous_kernel(CONFIG.overlaps)
    if page_table is not None and CONFIG.prefetch:
        _prefetch_pages(page_table, tables, sizes[0] * units, units, dealing[1])
    dealt, batch, begins = deal(spans, sizes, units, dealing, scan)
    splits, quota, steps = dealt
    step = tl.program_id(0) * quota
    stop = tl.minimum(step + quota, steps)
    while step < stop:
        k_start, k_len = live_keys(batch, True, spans, sizes)
        real_q_len = q_len
        if counts is not None:
            real_q_len = tl.minimum(tl.maximum(tl.load(counts + batch), 0), q_len).to(tl.int32)
        cost = tl.where(splits > 0, splits, unit_cost(k_len, dealing[2]))
        index = (step - begins) // cost
        unit_start = begins + index * cost
        # The last rows see the most keys, so they go first.
        first_row = (row_tiles - 1 - index % row_tiles) * M
        unit = ((batch, 0, real_q_len, k_start, k_len), index // row_tiles, first_row)
        share = (step - unit_start, tl.minimum(stop - unit_start, cost), cost)
        paging = (find_item(batch, items, tables), page_table, tables)
        sums = ATTEND(inputs, unit, share, paging, scoring_options, CONFIG)

        first = unit_start
        parts = cost
        if splits == 0:
            first = unit_start // quota
            parts = (unit_start + cost - 1) // quota - first + 1
        # A program may end one unit and start another, so ragged units take twice the slots.
        slot = tl.where(splits > 0, first, 2 * first)
        slots = partials + slot.to(tl.int64) * live_rows * CONFIG.partial_width
        if (parts > 1) | CONFIG.keeps_partials:
            own_rows = (tl.program_id(0) - first) * live_rows + rows
            _store_part(slots + own_rows * CONFIG.partial_width, rows < live_rows, dims, sums)
        if parts == 1:
            _store_result(results, unit, rows, sums, CONFIG)
        else:
            ticket = tickets + tl.where(splits > 0, batch * units + index, first)
            tl.debug_barrier()  # every thread's sums are stored before the ticket says so
            if tl.atomic_add(ticket, 1) == parts - 1:
                tl.store(ticket, 0)
                _merge(results, unit, (slots, parts, live_rows), merge_rows, CONFIG)

        step = unit_start + cost
        if index == units - 1:
            batch += 1
            begins = step


@triton.jit
def _prefetch_pages(page_table, tables, all_units, units, even_splits):
    """Fetch the entries that this program needs if all rows are full, while the lengths load."""
    _items, _pages, table_stride = tables
    unit = tl.program_id(0) // tl.maximum(even_splits, 1)
    part = tl.program_id(0) - unit * even_splits
    if (even_splits > 0) & (unit < all_units):
        entry = (
            page_table
            + unit // units * table_stride
            + part * table_stride.to(tl.int32) // even_splits
        )
        tl.inline_asm_elementwise("prefetch.global.L1 [$1];", "=r,l", [entry], tl.int32, False, 1)


@triton.jit
def locate_rows(unit, rows, GROUP: tl.constexpr):
    """Each row's query head and token."""
    _sequence, kv_head, first_row = unit
    rows = (first_row + rows).to(tl.uint32)
    return kv_head * GROUP + (rows % GROUP).to(tl.int32), (rows // GROUP).to(tl.int32)


@triton.jit
def _store_result(results, unit, rows, sums, CONFIG: tl.constexpr):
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
def _store_part(pointers, live, dims, sums):
    """A row of a part holds the accumulator, the top score and the total."""
    accumulator, top, total = sums
    tl.store(pointers[:, None] + dims[None, :], accumulator, live[:, None])
    tl.store(pointers + dims.shape[0], top, live)
    tl.store(pointers + dims.shape[0] + 1, total, live)


@triton.jit
def _load_part(pointers, exists, dims):
    # Past L1, which may hold stale lines of what other programs wrote.
    return (
        tl.load(pointers[:, None] + dims[None, :], exists[:, None], 0.0, cache_modifier=".cg"),
        tl.load(pointers + dims.shape[0], exists, float("-inf"), cache_modifier=".cg"),
        tl.load(pointers + dims.shape[0] + 1, exists, 0.0, cache_modifier=".cg"),
    )


@triton.jit
def _merge(results, unit, stored, some_rows, CONFIG: tl.constexpr):
    """A few rows and parts at a time. Each load waits for L2, so many are issued together."""
    PARTS: tl.constexpr = CONFIG.merge_parts
    slots, parts, live_rows = stored
    gain = results[4] * LOG2_E
    dims = results[6]
    pitch = live_rows * CONFIG.partial_width
    for first_row in range(0, live_rows, some_rows.shape[0]):
        rows = first_row + some_rows
        pointers = slots + rows * CONFIG.partial_width
        top, total = softmax_start(rows)
        accumulator = total[:, None] + (dims * 0).to(tl.float32)[None, :]
        for first in range(0, parts, PARTS):
            loaded = ()
            old_top = top
            for index in tl.static_range(PARTS):
                exists = first + index < tl.where(rows < live_rows, parts, 0)
                part = _load_part(pointers + (first + index) * pitch, exists, dims)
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
        _store_result(results, unit, rows, (accumulator, top, total), CONFIG)
