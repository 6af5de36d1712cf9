"""The frames and codes of a cache's live tokens, straight from its pages and in any format."""

import triton
import triton.language as tl

from heedful._backends.common.kernels.dequantize import join_parts
from heedful._backends.common.kernels.faults import PAGE_SCAN, is_faulty, lacks_a_page, scan_pages
from heedful._backends.common.kernels.kv_source import KVSource, find_block, find_item, live_keys
from heedful._backends.common.kernels.operands import load_tile, point_at
from heedful._backends.common.kernels.overlap import wait_for_previous_kernel
from heedful._backends.common.kernels.tiles import Sequence, locate_tile
from heedful._backends.common.kernels.visibility import Mask
from heedful._backends.triton.kernels.dense_copy import FAULTY
from heedful._backends.triton.kernels.eight_bit_codes import (
    BLOCK,
    codes_at,
    first_block,
    load_frame,
    round_keys,
    round_values,
    row_places,
)
from heedful._backends.triton.kernels.eight_bit_frames import (
    WIDEST_ROTATION,
    are_seen,
    frame_at,
    pick_sample,
    store_frame,
)
from heedful._backends.triton.kernels.eight_bit_pass import round_query_tile
from heedful._backends.triton.kernels.eight_bit_stored import (
    count_rows,
    lay_keys,
    lay_values,
    load_rests,
    load_stored,
    round_plain_queries,
)
from heedful._backends.triton.kernels.loading import load_restored, load_values


@triton.jit
def find_cache_frames(
    q, k, v, store, codes, extras, scalars, tiling,
    FORMS: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    """One program for each sequence and KV head. It also leaves the sequences' lengths.

    The sample passes through the room of the head's first codes, which it just fills.
    """
    PAGE: tl.constexpr = FORMS.page
    source, mask = KVSource(k, v, *store, *scalars), Mask(*extras.mask, *tiling.mask)
    sizes = tiling.sizes
    kv_heads = sizes.heads // sizes.group
    batch, kv_head = tl.program_id(0) // kv_heads, tl.program_id(0) % kv_heads

    wait_for_previous_kernel(OVERLAPS)
    k_start, k_len = live_keys(source, batch, True)
    item = find_item(source, batch)
    if kv_head == 0:
        _store_length(source, batch, codes, PAGE)
    sequence = Sequence(batch, 0, sizes.q_len, 0, k_len)
    picks, real = pick_sample(sequence, mask, kv_head * sizes.group)
    keys = _load_keys(source, item, kv_head, kv_heads, k_start, picks, real, FORMS, DIM)
    frame = frame_at(codes.frames, batch, kv_head, kv_heads, BLOCK_D)
    block = first_block(batch, 0, kv_head, sizes, False).to(tl.int64)
    sample = _widen(keys.to(q.dtype.element_ty), BLOCK_D)
    store_frame(frame, _by_channel(sample, codes.k + block * (BLOCK * BLOCK_D), k_len), real, DIM)


@triton.jit
def _by_channel(sample, scratch, length):
    """The same, with a whole channel in each thread. An unknown address rules out vector loads."""
    tokens = tl.arange(0, sample.shape[0])
    scratch = scratch.to(tl.pointer_type(sample.dtype))
    tl.store(codes_at(scratch, tokens, sample.shape[1]), sample)
    tl.debug_barrier()
    return tl.load(codes_at(scratch + (length < 0).to(tl.int32), tokens, sample.shape[1]))


@triton.jit
def round_cache(
    q, k, v, store, codes, extras, scalars, tiling, by_rows, key_tiles, q_strides,
    FORMS: tl.constexpr, DIM: tl.constexpr, ALIGN: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK_V: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    """A program takes a block of keys and values, or one of queries.

    The keys' own codes need no frames, so then this is the first kernel, and leaves the lengths.
    """
    PAGE: tl.constexpr = FORMS.page
    DTYPE: tl.constexpr = q.dtype.element_ty
    STORED_KEYS: tl.constexpr = codes.frames is None
    source, tile, sizes = KVSource(k, v, *store, *scalars), tl.program_id(0), by_rows.sizes
    if STORED_KEYS:
        wait_for_previous_kernel(OVERLAPS)
    if tile < key_tiles:
        blocks, kv_heads = tl.cdiv(sizes.k_len, BLOCK), sizes.heads // sizes.group
        batch, kv_head = tile // blocks // kv_heads, tile // blocks % kv_heads
        first, columns = tile % blocks * BLOCK, tl.arange(0, BLOCK)
        k_start, k_len = live_keys(source, batch, True)
        if STORED_KEYS:
            if (first == 0) & (kv_head == 0):
                _store_length(source, batch, codes, PAGE)
        if first < k_len:
            item, live, start = find_item(source, batch), columns < k_len - first, k_start + first
            block = (first_block(batch, 0, kv_head, sizes, False) + first // BLOCK).to(tl.int64)
            place = find_block(source, item, kv_head, start, columns, live, PAGE)
            _take_values(source, place, codes, block, FORMS, DTYPE, BLOCK_V)
            if STORED_KEYS:
                KEYS: tl.constexpr = FORMS.keys
                lay_keys(
                    *load_stored(k, source.k_scales, source.k_strides, place, KEYS), codes, block
                )
            else:
                keys = _load_keys(source, item, kv_head, kv_heads, start, columns, live, FORMS, DIM)
                slices = _slices_of(_widen(keys.to(DTYPE), BLOCK_D))
                sequence = Sequence(batch, 0, sizes.q_len, 0, k_len)
                mask = Mask(*extras.mask, *tiling.mask)
                seen = are_seen(first + columns, sequence, mask, kv_head * sizes.group)
                wait_for_previous_kernel(OVERLAPS)
                frame = frame_at(codes.frames, batch, kv_head, kv_heads, BLOCK_D)
                matrices, centres = load_frame(frame, DTYPE, BLOCK_D, True)
                round_keys(slices, seen, matrices, centres, codes, block)
    elif STORED_KEYS:
        _take_plain_queries(
            tile - key_tiles, q, q_strides, source, codes, by_rows, DIM, ALIGN, BLOCK_D
        )
    else:
        round_query_tile(
            tile - key_tiles, q, q_strides, codes, by_rows, None, None,
            DIM, ALIGN, BLOCK_D, False, OVERLAPS,
        )  # fmt: skip


@triton.jit
def _store_length(source, batch, codes, PAGE: tl.constexpr):
    k_start, k_len = live_keys(source, batch, True)
    item = find_item(source, batch)
    scanned = scan_pages(source, item, 0, k_start + k_len, tl.arange(0, PAGE_SCAN), PAGE)
    faulty = is_faulty(source, batch, 0) | lacks_a_page(source, item, scanned)
    tl.store(codes.lengths + batch, tl.where(faulty, FAULTY, k_len))


@triton.jit
def _take_values(
    source, place, codes, block, FORMS: tl.constexpr, DTYPE: tl.constexpr, BLOCK_V: tl.constexpr
):
    """Those for a 16-bit product are copied, with zeros up to the end of a block."""
    VALUES: tl.constexpr = FORMS.values
    if FORMS.stored_values:
        rows, scales, _ = load_stored(source.v, source.v_scales, source.v_strides, place, VALUES)
        lay_values(_widen(rows, BLOCK_V), scales, codes, block)
    else:
        values = _widen(join_parts(load_values(source, place, VALUES)).to(DTYPE), BLOCK_V)
        values = tl.where(place.live[:, None], values, 0.0)
        if codes.v_exponents is None:
            tl.store(codes_at(codes.v, block * BLOCK + tl.arange(0, BLOCK), BLOCK_V), values)
        else:
            round_values(values, codes, block)


@triton.jit
def _take_plain_queries(
    tile, q, strides, source, codes, tiles,
    DIM: tl.constexpr, ALIGN: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    sizes = tiles.sizes
    sequence, head, first, _faulty = locate_tile(tile, sizes, tiles.order, None, None)
    batch, rows = sequence.batch, first + tl.arange(0, BLOCK)
    inside = rows < sequence.q_len
    queries = load_tile(
        point_at(q, strides, batch, head, rows, BLOCK_D, ALIGN), inside, DIM, "ieee"
    )
    table = (find_item(source, batch) * sizes.heads + head) // sizes.group
    k_start, _k_len = live_keys(source, batch, True)
    rests = load_rests(source, table, k_start, q.dtype.element_ty, DIM, BLOCK_D)
    places = row_places(sequence, head, rows, sizes, False)
    round_plain_queries(queries, rests, codes, places, inside, count_rows(sizes))


@triton.jit
def _load_keys(
    source, item, kv_head, kv_heads, first, columns, live, FORMS: tl.constexpr, DIM: tl.constexpr
):
    KEYS: tl.constexpr = FORMS.keys
    PAGE: tl.constexpr = FORMS.page
    place = find_block(source, item, kv_head, first, columns, live, PAGE)
    head = item * kv_heads + kv_head
    keys = join_parts(load_restored(source, head, first + columns, place, KEYS, DIM))
    return tl.where((tl.arange(0, keys.shape[1]) < DIM)[None, :], keys, 0.0)


@triton.jit
def _widen(tile, WIDTH: tl.constexpr):
    """With zeros, or else narrow it, which drops only padding."""
    if tile.shape[1] > WIDTH:
        tile = _halves_of(tile)[0]
    for _ in tl.static_range(2):
        if tile.shape[1] < WIDTH:
            halves = tl.join(tile, tl.zeros_like(tile)).permute(0, 2, 1)
            tile = halves.reshape(tile.shape[0], 2 * tile.shape[1])
    tl.static_assert(tile.shape[1] == WIDTH)
    return tile


@triton.jit
def _slices_of(keys):
    if keys.shape[1] > WIDEST_ROTATION:
        return _halves_of(keys)
    else:
        return (keys,)


@triton.jit
def _halves_of(tile):
    return tl.split(tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1))
