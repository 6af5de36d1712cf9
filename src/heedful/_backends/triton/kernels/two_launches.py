"""Split-K attention in two launches: one stores each unit's parts, and the other merges them.

All units have one tile of ROWS rows, and are cut into PARTS parts.
"""

import triton
import triton.language as tl

from heedful._backends.common.kernels.faults import is_faulty, poison
from heedful._backends.common.kernels.parts import load_part, store_part, store_result
from heedful._backends.common.kernels.softmax import LOG2_E, anchor_of
from heedful._backends.common.kernels.splits import live_keys
from heedful._backends.common.kernels.stored import find_item
from heedful._backends.common.kernels.units import count_queries
from heedful._backends.triton.kernels.decode import attend_unit


@triton.jit
def attend_part(
    q, partials, keys, values, places, extras, scalars,
    CONFIG: tl.constexpr, ROWS: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    sizes, _dealing, tables, limits, scoring, strides = scalars
    mask, prefixes, document_starts, document_stops, alibi, _sinks = extras
    lengths, page_table, _overflowed, centres, items, starts, counts = places
    index, part = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS
    batch = index // CONFIG.kv_heads
    k_start, k_len = live_keys(batch, True, (lengths, starts), sizes)
    sequence = (batch, 0, count_queries(batch, counts, sizes[1]), k_start, k_len)
    sums = attend_unit(
        ((q, strides[0]), (keys, strides[2]), (values, strides[3]), centres),
        (sequence, index % CONFIG.kv_heads, 0),
        (part, part + 1, PARTS),
        (find_item(batch, items, tables), page_table, tables),
        ((limits, prefixes, document_starts, document_stops), scoring, alibi, (mask, strides[4])),
        CONFIG,
    )
    sums = poison(sums, is_faulty(batch, places, sizes, tables))
    rows, dims = tl.arange(0, CONFIG.block_m), tl.arange(0, CONFIG.out.block)
    store_part((partials, tl.program_id(0), ROWS), rows, dims, sums, CONFIG)


@triton.jit
def merge_parts(
    partials, out, lse, sinks, counts, scalars,
    CONFIG: tl.constexpr, ROWS: tl.constexpr, PARTS: tl.constexpr, BLOCK_PARTS: tl.constexpr,
):  # fmt: skip
    """One program for each row."""
    q_len, scale, out_strides = scalars
    index, row = tl.program_id(0) // ROWS, tl.program_id(0) % ROWS
    parts, dims = tl.arange(0, BLOCK_PARTS), tl.arange(0, CONFIG.out.block)
    pointers = partials + ((index * PARTS + parts) * ROWS + row) * CONFIG.partial_width
    accumulators, tops, totals = load_part(pointers, parts < PARTS, dims)
    top = tl.max(tops, 0, keep_dims=True)
    weights = tl.exp2((tops - anchor_of(top)) * (scale * LOG2_E))
    accumulator = tl.sum(accumulators * weights[:, None], 0, keep_dims=True)
    sums = (accumulator, top, tl.sum(totals * weights, 0, keep_dims=True))

    batch = index // CONFIG.kv_heads
    unit = ((batch, 0, count_queries(batch, counts, q_len), 0, 0), index % CONFIG.kv_heads, 0)
    results = (out, out_strides, lse, sinks, scale, q_len, dims)
    store_result(results, unit, row + tl.arange(0, 1), sums, CONFIG)
