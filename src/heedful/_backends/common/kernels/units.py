"""The frame of split-K attention: a program's walk over its share of the units.

A unit is (sequence, KV head, first row), and its row r is token r // group of head r % group.
"""

import triton
import triton.language as tl

from heedful._backends.common.kernels.centres import EXACT_KEYS
from heedful._backends.common.kernels.faults import is_faulty, poison
from heedful._backends.common.kernels.overlap import prefetch, wait_for_previous_kernel
from heedful._backends.common.kernels.parts import merge_if_last, store_part, store_result
from heedful._backends.common.kernels.splits import deal, live_keys, unit_cost
from heedful._backends.common.kernels.stored import find_item


@triton.jit
def serve_units(tensors, scalars, ranges, ATTEND: tl.constexpr, CONFIG: tl.constexpr):
    """`ATTEND` returns each row's accumulator, top score and total weight over a share of keys,
    and whether one of its pages was missing.

    `ranges` count to CONFIG's scan, block_m, merge_rows and out.block, in the caller's layouts.
    """
    M: tl.constexpr = CONFIG.block_m
    q, out, lse, partials, tickets, keys, values, places, extras = tensors
    sizes, dealing, tables, limits, scoring, strides = scalars
    lengths, page_table, _overflowed, centres, items, starts, counts = places
    mask, prefixes, document_starts, document_stops, alibi, sinks = extras
    q_strides, out_strides, key_strides, value_strides, mask_strides = strides
    scan, rows, merge_rows, dims = ranges
    q_len = sizes[1]
    spans = (lengths, starts)
    inputs = ((q, q_strides), (keys, key_strides), (values, value_strides), centres)
    rules = (limits, prefixes, document_starts, document_stops)
    scoring_options = (rules, scoring, alibi, (mask, mask_strides))
    results = (out, out_strides, lse, sinks, scoring[0], q_len, dims)
    row_tiles = (q_len * CONFIG.group + M - 1) // M if CONFIG.many_tiles else 1
    units = row_tiles * CONFIG.kv_heads
    live_rows = tl.minimum(q_len * CONFIG.group, M)

    # Lengths, table and keys are three reads in a row, so the second starts early on a guess. L2
    # never holds a stale value, and may fetch it before the previous kernel has ended.
    if page_table is not None and CONFIG.prefetch:
        entries = _likely_entries(page_table, tables, sizes, units, dealing[1], scan, CONFIG.page)
        prefetch(entries, "L2")
    if CONFIG.prefetch:
        _prefetch_books(places, sizes, dealing[1], scan, row_tiles, CONFIG)
    wait_for_previous_kernel(CONFIG.overlaps)
    if page_table is not None and CONFIG.prefetch:
        prefetch(entries, "L1")
    dealt, batch, begins = deal(spans, sizes, units, dealing, scan)
    splits, quota, steps = dealt
    step = tl.program_id(0) * quota
    stop = tl.minimum(step + quota, steps)
    while step < stop:
        k_start, k_len = live_keys(batch, True, spans, sizes)
        real_q_len = count_queries(batch, counts, q_len)
        cost = tl.where(splits > 0, splits, unit_cost(k_len, dealing[2]))
        index = (step - begins) // cost
        unit_start = begins + index * cost
        # The last rows see the most keys, so they go first.
        first_row = (row_tiles - 1 - index % row_tiles) * M
        unit = ((batch, 0, real_q_len, k_start, k_len), index // row_tiles, first_row)
        share = (step - unit_start, tl.minimum(stop - unit_start, cost), cost)
        paging = (find_item(batch, items, tables), page_table, tables)
        faulty = is_faulty(batch, places, sizes, tables)
        sums = poison(ATTEND(inputs, unit, share, paging, scoring_options, CONFIG), faulty)

        first = unit_start
        parts = cost
        if splits == 0:
            first = unit_start // quota
            parts = (unit_start + cost - 1) // quota - first + 1
        # A program may end one unit and start another, so ragged units take twice the slots.
        slot = tl.where(splits > 0, first, 2 * first)
        slots = partials + slot.to(tl.int64) * live_rows * CONFIG.partial_width
        own = tl.program_id(0) - first
        if (parts > 1) | CONFIG.keeps_partials:
            store_part((slots, own, live_rows), rows, dims, sums, CONFIG)
        if parts == 1:
            store_result(results, unit, rows, sums, CONFIG)
        else:
            merge_if_last(
                results, unit, (slots, own, live_rows), parts, tickets + slot, merge_rows, CONFIG
            )

        step = unit_start + cost
        if index == units - 1:
            batch += 1
            begins = step


@triton.jit
def count_queries(batch, counts, q_len):
    """Without the padding. A count that is out of range makes them all real, and so NaN."""
    if counts is not None:
        count = tl.load(counts + batch)
        q_len = tl.where(count < 0, q_len, tl.minimum(count, q_len)).to(tl.int32)
    return q_len


@triton.jit
def _prefetch_books(places, sizes, even_splits, scan, row_tiles, CONFIG: tl.constexpr):
    """The length, and the centres, that this program reads first if all rows are alike."""
    lengths, _page_table, overflowed, centres, _items, _starts, _counts = places
    head = tl.program_id(0) // (tl.maximum(even_splits, 1) * row_tiles)
    head = tl.minimum(head, sizes[0] * CONFIG.kv_heads - 1)
    if lengths is not None:
        prefetch(lengths + head // CONFIG.kv_heads, "L2")
    if overflowed is not None:
        prefetch(overflowed + head // CONFIG.kv_heads, "L2")
    if centres is not None:
        # One address in each line of 128 bytes, from the centre backwards.
        ENTRIES: tl.constexpr = (EXACT_KEYS + 1) * CONFIG.q.width
        for half in tl.static_range(2):
            lines = tl.maximum(-(scan + half * scan.shape[0]) * 64 + (ENTRIES - 1), 0)
            prefetch(centres + head.to(tl.int64) * ENTRIES + lines, "L2")


@triton.jit
def _likely_entries(page_table, tables, sizes, units, even_splits, scan, PAGE: tl.constexpr):
    """The page numbers that this program reads first if all rows are full."""
    items, _pages, table_stride = tables
    width = tl.cdiv(sizes[2], PAGE)
    splits = tl.maximum(even_splits, 1)
    row = tl.minimum(tl.program_id(0) // (splits * units), items - 1)
    first = tl.program_id(0) % splits * tl.cdiv(width, splits)
    return page_table + row * table_stride + tl.minimum(first + scan % 32, width - 1)
