"""Adding tokens to a cache: one program finds them room, then many quantize and store them.

`grants` holds two int32 for each sequence: the slot of its first new token, or REFUSED, and the
place in the stack of free pages of its first new page.
"""

import triton
import triton.language as tl

from heedful._kernels.portable.quantize import quantize
from heedful._kernels.shared.overlap import wait_for_previous_kernel
from heedful._kernels.shared.stored import row_tile

REFUSED = tl.constexpr(-(2**30))


@triton.jit
def reserve_slots(
    grants, lengths, page_table, counts, overflowed, free_count, sizes, tables,
    PAGE: tl.constexpr, BLOCK: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    """Advance the lengths of the sequences that have room, and flag the others."""
    batch_size, _heads, tokens, capacity = sizes
    _items, pages, table_stride = tables
    wait_for_previous_kernel(OVERLAPS)
    available = 0
    if free_count is not None:
        available = tl.load(free_count)
    asked = 0
    given = 0
    for first in range(0, batch_size, BLOCK):
        batch = first + tl.arange(0, BLOCK)
        inside = batch < batch_size
        length = tl.load(lengths + batch, inside, other=0)
        count = tl.full([BLOCK], tokens, tl.int32)  # 3.9's interpreter mistypes a scalar's tests
        if counts is not None:
            count = tl.load(counts + batch, inside, other=0)
        fits = (
            inside & (length >= 0) & (count >= 0) & (count <= tokens) & (count <= capacity - length)
        )
        if free_count is not None:
            wants = tl.where(fits, tl.cdiv(length + count, PAGE) - tl.cdiv(length, PAGE), 0).to(
                tl.int32
            )
            ends = asked + tl.cumsum(wants, 0)
            fits &= (wants == 0) | (ends <= available)
            tl.store(grants + 2 * batch + 1, available - 1 - (ends - wants), inside)
            asked += tl.sum(wants)
            given += tl.sum(tl.where(fits, wants, 0))
        elif page_table is not None:
            entries = page_table + batch.to(tl.int64) * table_stride + (length + count - 1) // PAGE
            last = tl.load(entries, fits & (count > 0), other=0)
            fits &= (last >= 0) & (last < pages)
        tl.debug_barrier()  # several threads may hold a sequence, and all must have read its length
        tl.store(grants + 2 * batch, tl.where(fits, length, REFUSED), inside)
        tl.store(lengths + batch, length + count, fits)
        tl.store(overflowed + batch, True, inside & ~fits)
    if free_count is not None:
        tl.store(free_count, available - given)


@triton.jit
def write_rows(
    new_keys, new_values, keys, values, places, grants, overflowed, free, sizes, tables, strides,
    CONFIG: tl.constexpr,
):  # fmt: skip
    """Without `grants` the tokens go after the lengths, and those that find no slot are dropped."""
    KEYS: tl.constexpr = CONFIG.keys
    VALUES: tl.constexpr = CONFIG.values
    lengths, page_table, items, _starts, counts = places
    batch_size, heads, tokens, capacity = sizes
    item_count, pages, table_stride = tables
    rows = tl.program_id(0) * CONFIG.rows + tl.arange(0, CONFIG.rows)
    token = rows % tokens
    head = rows // tokens % heads
    batch = rows // tokens // heads
    real = batch < batch_size

    wait_for_previous_kernel(CONFIG.overlaps)
    source = (batch, head, (0, token))
    k = _load(new_keys, strides[0], source, real, KEYS)
    v = _load(new_values, strides[1], source, real, VALUES)
    if grants is None:
        first = tl.load(lengths + batch, real, other=0)
    else:
        first = tl.load(grants + 2 * batch, real, other=0)
    live = real & (first + token >= 0) & (first < capacity - token)
    if counts is not None:
        live &= token < tl.load(counts + batch, real, other=0)
    outer = batch
    if items is not None:
        outer = tl.load(items + batch, real, other=0)
        live &= (outer >= 0) & (outer < item_count)
    slot = (first + token).to(tl.int32)
    if page_table is not None:
        entries = page_table + outer.to(tl.int64) * table_stride + slot // CONFIG.page
        if free is None:
            outer = tl.load(entries, live, other=0)
        else:
            turn = slot // CONFIG.page - tl.cdiv(first, CONFIG.page)
            fresh = live & (turn >= 0)
            popped = tl.load(
                free + tl.load(grants + 2 * batch + 1, fresh, other=0) - turn, fresh, other=0
            )
            outer = tl.where(fresh, popped, tl.load(entries, live & ~fresh, other=0))
            tl.store(entries, popped, fresh & (head == 0) & (slot % CONFIG.page == 0))
        exists = (outer >= 0) & (outer < pages)
        if overflowed is not None:
            tl.store(overflowed + batch, True, live & ~exists)
        live &= exists
        slot %= CONFIG.page
    _store(keys, strides[2], (outer, head, (0, slot)), live, k, KEYS)
    _store(values, strides[3], (outer, head, (0, slot)), live, v, VALUES)


@triton.jit
def _load(tensor, strides, place, live, SIDE: tl.constexpr):
    """Each thread gets `vectors` neighbouring ones of a row, and so does most of its reductions."""
    SOURCE: tl.constexpr = SIDE.source
    VECTORS: tl.constexpr = SIDE.vectors
    VECTOR: tl.constexpr = SOURCE.align
    columns = tl.arange(0, SOURCE.block // VECTORS)
    if VECTORS > 1:
        columns = columns // VECTOR * (VECTORS * VECTOR) + columns % VECTOR
    # One load would deal a row's vectors to different threads. Joins keep them in one.
    tiles = ()
    for n in tl.static_range(VECTORS):
        pointers, inside = row_tile(tensor, strides, place, live, columns + n * VECTOR, SOURCE)
        tiles += (tl.load(pointers, inside, other=0.0),)
    if VECTORS == 1:
        return tiles[0]  # type: ignore[misc]
    else:
        LANES: tl.constexpr = SOURCE.block // VECTORS // VECTOR
        for n in tl.static_range(VECTORS - 1):
            tiles += (_interleave(tiles[2 * n], tiles[2 * n + 1], LANES),)
        return tiles[2 * VECTORS - 2]


@triton.jit
def _interleave(first, second, LANES: tl.constexpr):
    """Each lane's share of the first, then its share of the second."""
    ROWS: tl.constexpr = first.shape[0]
    WIDTH: tl.constexpr = first.shape[1]
    both = tl.join(first, second).reshape(ROWS, LANES, WIDTH // LANES, 2)
    return both.permute(0, 1, 3, 2).reshape(ROWS, 2 * WIDTH)


@triton.jit
def _store(tensors, strides, place, live, rows, SIDE: tl.constexpr):
    FORM: tl.constexpr = SIDE.form
    RANGE: tl.constexpr = SIDE.range
    DATA: tl.constexpr = FORM.data
    SCALES: tl.constexpr = FORM.scales
    OFFSETS: tl.constexpr = FORM.offsets
    if tensors[1] is None:
        _store_tile(tensors[0], strides[0], place, live, rows, DATA)
    else:
        tiles = quantize(rows, FORM, RANGE, SIDE.converts_fp8)
        _store_tile(tensors[0], strides[0], place, live, tiles[0], DATA)
        _store_tile(tensors[1], strides[1], place, live, tiles[1], SCALES)
        if tensors[2] is not None:
            _store_tile(tensors[2], strides[2], place, live, tiles[2], OFFSETS)


@triton.jit
def _store_tile(tensor, strides, place, live, tile, LAYOUT: tl.constexpr):
    pointers, inside = row_tile(tensor, strides, place, live, tl.arange(0, LAYOUT.block), LAYOUT)
    tl.store(pointers, tile, inside)
