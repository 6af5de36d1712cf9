"""Adding tokens to a cache: quantizing them, and storing them where `room` has found place."""

import triton
import triton.language as tl

from heedful._backends.common.kernels.kv_source import KVSource, pages_of
from heedful._backends.common.kernels.overlap import wait_for_previous_kernel
from heedful._backends.common.kernels.stored import Place, row_pointers, row_tile
from heedful._backends.triton.kernels.centres import centre_keys
from heedful._backends.triton.kernels.quantize import quantize, quantize_static
from heedful._backends.triton.kernels.room import (
    FIRST_PAGE,
    FIRST_SLOT,
    RECEIPT_COLUMNS,
    count_tokens,
    has_room,
    reserve_own,
)


@triton.jit
def write_rows(k, v, store, new, semaphores, scalars, CONFIG: tl.constexpr):
    """Without a receipt the tokens go after the lengths, in the sequences that have room."""
    KEYS: tl.constexpr = CONFIG.keys
    VALUES: tl.constexpr = CONFIG.values
    source = KVSource(k, v, *store, *scalars.source)
    heads, tokens = scalars.heads, scalars.tokens
    if CONFIG.booked:  # no program straddles two sequences
        programs = tl.cdiv(heads * tokens, CONFIG.rows)
        sequence = tl.program_id(0) // programs
        rows = tl.program_id(0) % programs * CONFIG.rows + tl.arange(0, CONFIG.rows)
        batch = tl.full([CONFIG.rows], sequence, tl.int32)
        real = rows < heads * tokens
    elif source.owners is not None:
        rows = tl.program_id(0) * CONFIG.rows + tl.arange(0, CONFIG.rows)
    else:
        rows = tl.program_id(0) * CONFIG.rows + tl.arange(0, CONFIG.rows)
        batch = rows // tokens // heads
        real = batch < scalars.batch
    head, token = rows // tokens % heads, rows % tokens

    wait_for_previous_kernel(CONFIG.overlaps)
    if source.owners is None:
        origin = Place(batch, head, 0, token, real)
    else:  # a packed step, whose one item has a stride of 0
        batch = tl.load(source.owners + token, rows < heads * tokens, other=-1).to(tl.int32)
        real = batch >= 0
        start = tl.load(source.token_starts + batch, real, other=0).to(tl.int32)
        token -= start
        origin = Place(batch, head, start, token, real)
    keys = _load(new.k, scalars.k_strides, origin, KEYS)
    values = _load(new.v, scalars.v_strides, origin, VALUES)
    count = count_tokens(source, batch, real, tokens)
    if CONFIG.booked:
        first, first_page = reserve_own(
            source, new, semaphores, sequence, programs, scalars, CONFIG
        )
        first = tl.broadcast(first, rows)[0]
    elif new.receipt is not None:
        first = tl.load(new.receipt + RECEIPT_COLUMNS * batch + FIRST_SLOT, real, other=0)
        if new.free is not None:
            first_page = tl.load(new.receipt + RECEIPT_COLUMNS * batch + FIRST_PAGE, real, other=0)
    else:
        first = tl.load(source.lengths + batch, real, other=0)
    live = real & has_room(source, first, count, tokens) & (token < count)
    first = first.to(tl.int32)
    item = batch
    if source.items is not None:
        item = tl.load(source.items + batch, real, other=0)
        live &= (item >= 0) & (item < source.item_count)
    centring = None
    if source.centres is not None:
        keys, centring = centre_keys(
            source, item * heads + head, keys, new.k, scalars.k_strides, origin, first, live, KEYS
        )
    slot = first + token
    if source.page_table is not None:
        entries = pages_of(source, item) + slot // CONFIG.page
        if new.free is None:
            item = tl.load(entries, live, other=0)
        else:
            turn = slot // CONFIG.page - tl.cdiv(first, CONFIG.page)
            fresh = live & (turn >= 0)
            popped = tl.load(new.free + first_page - turn, fresh, other=0)
            item = tl.where(fresh, popped, tl.load(entries, live & ~fresh, other=0))
            tl.store(entries, popped, fresh & (head == 0) & (slot % CONFIG.page == 0))
        live &= (item >= 0) & (item < source.page_count)
        slot %= CONFIG.page
    place = Place(item, head, 0, slot, live)
    _store(k, source.k_scales, source.k_offsets, source.k_strides, place, keys, centring, KEYS)
    _store(v, source.v_scales, source.v_offsets, source.v_strides, place, values, None, VALUES)


@triton.jit
def _load(tensor, strides, place, SIDE: tl.constexpr):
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
        pointers, inside = row_tile(tensor, strides, place, columns + n * VECTOR, SOURCE)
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
def _store(data, scales, offsets, strides, place, rows, centring, SIDE: tl.constexpr):
    FORM: tl.constexpr = SIDE.form
    DATA: tl.constexpr = FORM.data
    SCALES: tl.constexpr = FORM.scales
    OFFSETS: tl.constexpr = FORM.offsets
    if scales is None:
        _store_tile(data, strides.data, place, rows, DATA)
    elif FORM.is_static:
        scale = tl.load(
            row_pointers(scales, strides.scales, place, SCALES), place.live[:, None], 1.0
        )
        _store_tile(data, strides.data, place, quantize_static(rows, scale, FORM), DATA)
    else:
        words, scale, offset = quantize(rows, centring, scales.dtype.element_ty, SIDE)
        _store_tile(data, strides.data, place, words, DATA)
        _store_tile(scales, strides.scales, place, scale, SCALES)
        if offsets is not None:
            _store_tile(offsets, strides.offsets, place, offset, OFFSETS)


@triton.jit
def _store_tile(tensor, strides, place, tile, LAYOUT: tl.constexpr):
    pointers, inside = row_tile(tensor, strides, place, tl.arange(0, LAYOUT.block), LAYOUT)
    tl.store(pointers, tile, inside)
