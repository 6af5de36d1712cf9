"""Adding tokens to a cache: finding them room, then quantizing and storing them.

A long append finds room in a launch of its own, which tells `write_rows` through the receipt. The
last two numbers of a sequence's row there are the slot of its first new token, or REFUSED, and the
place in the stack of free pages of its first new page.

In a decoding step each program of `write_rows` works those two out for itself. The books change
only when every program that reads them has done so: the last of these enters the change.
"""

import triton
import triton.language as tl

from heedful._backends.common.kernels.overlap import wait_for_previous_kernel
from heedful._backends.common.kernels.semaphores import arrives_last
from heedful._backends.common.kernels.stored import row_tile
from heedful._backends.triton.kernels.centres import centre_keys
from heedful._backends.triton.kernels.quantize import quantize

REFUSED = tl.constexpr(-1)
RECEIPT_COLUMNS = tl.constexpr(4)
VOID = tl.constexpr(0)
WAS_SOUND = tl.constexpr(1)
PAGES_AT_ONCE = tl.constexpr(16)


@triton.jit
def reserve_slots(
    receipt, next_receipt, lengths, page_table, counts, overflowed, free_count, sizes, tables,
    PAGE: tl.constexpr, BLOCK: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    """Advance the lengths of the sequences that have room, and flag the others."""
    books = (lengths, page_table, counts, overflowed)
    wait_for_previous_kernel(OVERLAPS)
    available = None if free_count is None else tl.load(free_count)
    asked = 0
    given = 0
    for first in range(0, sizes[0], BLOCK):
        batch = first + tl.arange(0, BLOCK)
        room, pages = _find_room(batch, books, available, asked, sizes, tables, PAGE)
        asked += pages[0]
        given += pages[1]
        tl.debug_barrier()  # several threads may hold a sequence, and all must have read its length
        _enter(room, batch, books, receipt, next_receipt, sizes)
    if free_count is not None:
        tl.store(free_count, available - given)


@triton.jit
def _reserve_own(
    sequence, programs, books, receipts, free_count, semaphores, sizes, tables,
    CONFIG: tl.constexpr,
):  # fmt: skip
    """The last two numbers of this sequence's receipt. It has so many `programs`."""
    batch = tl.arange(0, CONFIG.booked)
    if free_count is None:
        available = None
        batch += sequence
        semaphores += sequence
    else:  # its pages depend on what all earlier sequences take
        available = tl.load(free_count)
        programs = tl.num_programs(0)
    room, pages = _find_room(batch, books, available, 0, sizes, tables, CONFIG.page)
    if arrives_last(semaphores, programs):
        _enter(room, batch, books, *receipts, sizes)
        if free_count is not None:
            tl.store(free_count, available - pages[1])
    is_own = batch == sequence
    return tl.sum(tl.where(is_own, room[3], 0)), tl.sum(tl.where(is_own, room[4], 0))


@triton.jit
def _find_room(batch, books, available, asked, sizes, tables, PAGE: tl.constexpr):
    """This only reads. Earlier sequences have `asked` for so many of the `available` pages."""
    lengths, page_table, counts, overflowed = books
    batch_size, _heads, tokens, _capacity = sizes
    _items, pages, table_stride = tables
    inside = batch < batch_size
    length = tl.load(lengths + batch, inside, other=0)
    count = tl.full(batch.shape, tokens, tl.int32)  # 3.9's interpreter mistypes a scalar's tests
    if counts is not None:
        count = tl.load(counts + batch, inside, other=0)
    had_overflowed = tl.load(overflowed + batch, inside, other=0) != 0
    fits = inside & ~had_overflowed & _has_room(length, count, sizes)
    wants = batch * 0
    first_page = wants
    if available is not None:
        wants = tl.where(fits, tl.cdiv(length + count, PAGE) - tl.cdiv(length, PAGE), 0)
        wants = wants.to(tl.int32)
        ends = asked + tl.cumsum(wants, 0)
        fits &= (wants == 0) | (ends <= available)
        first_page = available - 1 - (ends - wants)
    elif page_table is not None:
        entries = page_table + batch.to(tl.int64) * table_stride
        stop = tl.where(fits & (count > 0), tl.cdiv(length + count, PAGE), 0)
        for turn in range(0, tl.cdiv(tokens, PAGE) + 1, PAGES_AT_ONCE):
            places = (length // PAGE + turn)[:, None] + tl.arange(0, PAGES_AT_ONCE)[None, :]
            wanted = fits[:, None] & (places < stop[:, None])
            page = tl.load(entries[:, None] + places, wanted, other=0)
            fits &= tl.max(((page < 0) | (page >= pages)).to(tl.int32), 1) == 0
    room = (length, count, had_overflowed, tl.where(fits, length, REFUSED), first_page)
    return room, (tl.sum(wants), tl.sum(tl.where(fits, wants, 0)))


@triton.jit
def _enter(room, batch, books, receipt, next_receipt, sizes):
    lengths, _page_table, _counts, overflowed = books
    length, count, had_overflowed, first_slot, first_page = room
    inside, entry = batch < sizes[0], receipt + RECEIPT_COLUMNS * batch
    tl.store(next_receipt + RECEIPT_COLUMNS * batch, VOID, inside)
    tl.store(entry, had_overflowed.to(tl.int32) + WAS_SOUND, inside)
    tl.store(entry + 1, length, inside)
    tl.store(entry + 2, first_slot, inside)
    tl.store(entry + 3, first_page, inside)
    tl.store(lengths + batch, length + count, first_slot != REFUSED)
    tl.store(overflowed + batch, True, inside & (first_slot == REFUSED))


@triton.jit
def _has_room(length, count, sizes):
    _batch_size, _heads, tokens, capacity = sizes
    return (length >= 0) & (count >= 0) & (count <= tokens) & (count <= capacity - length)


@triton.jit
def write_rows(
    new_keys, new_values, keys, values, places, receipt, next_receipt, free, free_count, semaphores,
    sizes, tables, strides, CONFIG: tl.constexpr,
):  # fmt: skip
    """Without a receipt the tokens go after the lengths, in the sequences that have room."""
    KEYS: tl.constexpr = CONFIG.keys
    VALUES: tl.constexpr = CONFIG.values
    lengths, page_table, overflowed, centres, items, _starts, counts = places
    batch_size, heads, tokens, _capacity = sizes
    item_count, pages, table_stride = tables
    if semaphores is None:
        rows = tl.program_id(0) * CONFIG.rows + tl.arange(0, CONFIG.rows)
        batch = rows // tokens // heads
        real = batch < batch_size
    else:  # no program straddles two sequences
        programs = tl.cdiv(heads * tokens, CONFIG.rows)
        sequence = tl.program_id(0) // programs
        rows = tl.program_id(0) % programs * CONFIG.rows + tl.arange(0, CONFIG.rows)
        batch = tl.full([CONFIG.rows], sequence, tl.int32)
        real = rows < heads * tokens
    head, token = rows // tokens % heads, rows % tokens

    wait_for_previous_kernel(CONFIG.overlaps)
    source = (batch, head, (0, token))
    k = _load(new_keys, strides[0], source, real, KEYS)
    v = _load(new_values, strides[1], source, real, VALUES)
    count = tl.full([CONFIG.rows], tokens, tl.int32)
    if counts is not None:
        count = tl.load(counts + batch, real, other=0)
    if semaphores is not None:
        books, receipts = (lengths, page_table, counts, overflowed), (receipt, next_receipt)
        first, first_page = _reserve_own(
            sequence, programs, books, receipts, free_count, semaphores, sizes, tables, CONFIG
        )
        first = tl.broadcast(first, rows)[0]
    elif receipt is not None:
        first = tl.load(receipt + RECEIPT_COLUMNS * batch + 2, real, other=0)
        if free is not None:
            first_page = tl.load(receipt + RECEIPT_COLUMNS * batch + 3, real, other=0)
    else:
        first = tl.load(lengths + batch, real, other=0)
    live = real & _has_room(first, count, sizes) & (token < count)
    first = first.to(tl.int32)
    outer = batch
    if items is not None:
        outer = tl.load(items + batch, real, other=0)
        live &= (outer >= 0) & (outer < item_count)
    centring = ()
    if centres is not None:
        table = (centres, outer * heads + head)
        centred = centre_keys(k, table, (new_keys, strides[0], source), first, live, KEYS)
        k, centring = centred[0], centred[1:]
    slot = first + token
    if page_table is not None:
        entries = page_table + outer.to(tl.int64) * table_stride + slot // CONFIG.page
        if free is None:
            outer = tl.load(entries, live, other=0)
        else:
            turn = slot // CONFIG.page - tl.cdiv(first, CONFIG.page)
            fresh = live & (turn >= 0)
            popped = tl.load(free + first_page - turn, fresh, other=0)
            outer = tl.where(fresh, popped, tl.load(entries, live & ~fresh, other=0))
            tl.store(entries, popped, fresh & (head == 0) & (slot % CONFIG.page == 0))
        live &= (outer >= 0) & (outer < pages)
        slot %= CONFIG.page
    _store(keys, strides[2], (outer, head, (0, slot)), live, k, centring, KEYS)
    _store(values, strides[3], (outer, head, (0, slot)), live, v, (), VALUES)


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
def _store(tensors, strides, place, live, rows, centring, SIDE: tl.constexpr):
    FORM: tl.constexpr = SIDE.form
    DATA: tl.constexpr = FORM.data
    SCALES: tl.constexpr = FORM.scales
    OFFSETS: tl.constexpr = FORM.offsets
    if tensors[1] is None:
        _store_tile(tensors[0], strides[0], place, live, rows, DATA)
    else:
        tiles = quantize(rows, centring, tensors[1].dtype.element_ty, SIDE)
        _store_tile(tensors[0], strides[0], place, live, tiles[0], DATA)
        _store_tile(tensors[1], strides[1], place, live, tiles[1], SCALES)
        if tensors[2] is not None:
            _store_tile(tensors[2], strides[2], place, live, tiles[2], OFFSETS)


@triton.jit
def _store_tile(tensor, strides, place, live, tile, LAYOUT: tl.constexpr):
    pointers, inside = row_tile(tensor, strides, place, live, tl.arange(0, LAYOUT.block), LAYOUT)
    tl.store(pointers, tile, inside)
