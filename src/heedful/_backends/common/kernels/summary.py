"""Sort the tiles of a dense mask into empty, full and mixed. `dense_mask` has the format.

Models often hide keys with `finfo.min`. Such a key is *faint*: its weight is exactly zero if its
row also has a *clear* key, and otherwise it counts. So where the mask alone decides what a row
sees (`SKIPS_FAINT`), a tile of faint keys is empty if one other tile has a clear key for each row.
"""

import triton
import triton.language as tl

from heedful._backends.common.kernels.overlap import wait_for_previous_kernel

CHUNK = tl.constexpr(256)
STRIPS = tl.constexpr(4)
AT_ONCE = tl.constexpr(16)  # tiles, or blocks of a key mask
# No score under 1e37 bridges the gap between these two.
MOST_FAINT = tl.constexpr(-(2.0**127))
LEAST_CLEAR = tl.constexpr(-(2.0**126))
# A tile's kind. `list_blocks` takes the first two bits.
CHANGES = tl.constexpr(1)  # some score
VISIBLE = tl.constexpr(2)  # some key is
NOT_FAINT = tl.constexpr(4)  # some key is
ANCHORS = tl.constexpr(8)  # every row has a clear key


@triton.jit
def summarise_mask(
    mask, summary, sizes, strides, span, listing,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BY_KEYS: tl.constexpr,
    SKIPS_FAINT: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    """Each program sorts `span` blocks of a row of tiles, and with `listing` then lists that row.

    A small mask takes one launch that does both. A large one is sorted by many programs, and
    listed by a second launch with a span of 0. `BY_KEYS` summarises the mask's transpose. With
    `SKIPS_FAINT` the kinds lie after a row's pairs, where other rows' programs can read them.
    """
    heads, height, length = sizes.heads, sizes.height, sizes.length
    row_tiles = tl.cdiv(height, BLOCK_M)
    blocks = tl.cdiv(length, BLOCK_N)
    parts = tl.where(listing != 0, 1, tl.cdiv(blocks, tl.maximum(span, 1)))
    row = tl.program_id(0) // parts
    first_block = tl.program_id(0) % parts * span
    pairs = summary + row.to(tl.int64) * (3 if SKIPS_FAINT else 2) * (blocks + 1)

    batch, head = row // row_tiles // heads, row // row_tiles % heads
    first = row % row_tiles * BLOCK_M
    wait_for_previous_kernel(OVERLAPS)
    for block in tl.range(first_block, tl.minimum(first_block + span, blocks), disable_licm=True):
        if BY_KEYS:
            place = (batch, head, block * BLOCK_N, first)
            kind = _sort_tile(mask, strides, length, height, *place, BLOCK_N, BLOCK_M, SKIPS_FAINT)
        else:
            place = (batch, head, first, block * BLOCK_N)
            kind = _sort_tile(mask, strides, height, length, *place, BLOCK_M, BLOCK_N, SKIPS_FAINT)
        tl.store(pairs + (2 * (blocks + 1) + block if SKIPS_FAINT else 2 * block), kind)
    if listing != 0:
        if SKIPS_FAINT:
            _empty_faint_tiles(pairs, row % row_tiles, row_tiles, blocks, BY_KEYS)
        list_blocks(pairs, blocks)


@triton.jit
def summarise_keys(
    mask, summary, sizes, strides,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BY_KEYS: tl.constexpr,
    SKIPS_FAINT: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    """The same for a mask that all rows share, with a program for each row of the summary."""
    KEYS: tl.constexpr = BLOCK_M if BY_KEYS else BLOCK_N
    k_len = sizes.height if BY_KEYS else sizes.length
    row, row_tiles = tl.program_id(0), tl.cdiv(sizes.height, BLOCK_M)
    blocks = tl.cdiv(sizes.length, BLOCK_N)
    pairs = summary + row.to(tl.int64) * 2 * (blocks + 1)
    batch, head = row // row_tiles // sizes.heads, row // row_tiles % sizes.heads
    mask += batch.to(tl.int64) * strides.batch + head.to(tl.int64) * strides.head
    some = tl.arange(0, AT_ONCE)
    wait_for_previous_kernel(OVERLAPS)

    needed = VISIBLE + row * 0
    if SKIPS_FAINT:
        first = row * 0
        while (first * KEYS < k_len) & (needed == VISIBLE):
            if tl.max(_sort_keys(mask, strides, k_len, first + some, KEYS)) >= ANCHORS:
                needed = NOT_FAINT + row * 0
            first += AT_ONCE
    for first in range(0, blocks, AT_ONCE):
        own = some * 0 + row % row_tiles if BY_KEYS else first + some
        kinds = _sort_keys(mask, strides, k_len, own, KEYS)
        tl.store(pairs + 2 * (first + some), _as_listed(kinds, needed), first + some < blocks)
    list_blocks(pairs, blocks)


@triton.jit
def _sort_keys(mask, strides, k_len, blocks, KEYS: tl.constexpr):
    keys = blocks[:, None] * KEYS + tl.arange(0, KEYS)[None, :]
    inside = keys < k_len
    tile = tl.load(mask + keys.to(tl.int64) * (1 if strides.key is None else strides.key), inside)
    changes = tl.max((inside & _changes(tile)).to(tl.int32), 1)
    peaks = tl.max(tl.where(inside, _as_bias(tile), float("-inf")), 1)
    return _kind_of(changes, peaks)


@triton.jit
def _sort_tile(
    mask, strides, q_len, k_len, batch, head, first_row, first_key,
    ROWS: tl.constexpr, KEYS: tl.constexpr, SKIPS_FAINT: tl.constexpr,
):  # fmt: skip
    """Rows and keys past the end repeat the last one."""
    start = batch.to(tl.int64) * strides.batch + head.to(tl.int64) * strides.head
    WIDTH: tl.constexpr = 128 // mask.dtype.element_ty.primitive_bitwidth
    in_vectors = ((strides.batch | strides.head | strides.row) & (WIDTH - 1)) == 0
    in_vectors &= ((mask.to(tl.int64) & 15) == 0) & (first_key + KEYS <= k_len)
    if in_vectors & (strides.key is None):
        rows = tl.minimum(first_row + tl.arange(0, ROWS), q_len - 1).to(tl.int64)
        vectors = ((start + first_key + rows * strides.row) // WIDTH)[:, None]
        if mask.dtype.element_ty.is_int():
            words = mask.to(tl.pointer_type(tl.int32)) + vectors * 4
            counts = tl.sum(_count_words(tl.load(words + tl.arange(0, KEYS // 4)[None, :])))
        else:
            tile = tl.load(mask + vectors * WIDTH + tl.arange(0, KEYS)[None, :])
            counts = tl.sum(_count(tile, SKIPS_FAINT))
    else:
        # All at once, these loads' addresses would take the registers of several programs.
        STRIP: tl.constexpr = ROWS // STRIPS
        keys = tl.minimum(first_key + tl.arange(0, KEYS), k_len - 1)[None, :]
        entries = keys.to(tl.int64) * (1 if strides.key is None else strides.key)
        counts = first_row * 0
        for first in range(first_row, tl.minimum(first_row + ROWS, q_len), STRIP):
            strip = tl.minimum(first + tl.arange(0, STRIP), q_len - 1)[:, None]
            part = tl.load(mask + (start + strip.to(tl.int64) * strides.row) + entries)
            counts += tl.sum(_count(part, SKIPS_FAINT))
    if SKIPS_FAINT:
        kind = CHANGES * ((counts & 0xFF) != 0) + VISIBLE * ((counts & 0xFF00) != 0)
        return kind + NOT_FAINT * ((counts & 0xFF0000) != 0) + ANCHORS * ((counts >> 24) == 0)
    else:
        return VISIBLE * ((counts & 0xFFFF) != 0) + CHANGES * ((counts >> 16) != 0)


@triton.jit
def _count(tile, SKIPS_FAINT: tl.constexpr):
    """Several counts for one sum: two of under 2 ** 15 entries, or four of under 2 ** 8 rows."""
    if SKIPS_FAINT:
        peaks = tl.max(_as_bias(tile), 1)
        counts = tl.max(_changes(tile).to(tl.int32), 1)
        counts += (peaks > float("-inf")).to(tl.int32) << 8
        counts += (peaks > MOST_FAINT).to(tl.int32) << 16
        return counts + ((peaks < LEAST_CLEAR).to(tl.int32) << 24)
    else:
        visible = tile != (0 if tile.dtype.is_int() else float("-inf"))
        return visible.to(tl.int32) + (_changes(tile).to(tl.int32) << 16)


@triton.jit
def _count_words(words):
    """Of four booleans at a time."""
    has_zero_byte = ((words - 0x01010101) & ~words & -0x7F7F7F80) != 0
    return (words != 0).to(tl.int32) + (has_zero_byte.to(tl.int32) << 16)


@triton.jit
def _changes(tile):
    return tile == 0 if tile.dtype.is_int() else tile != 0


@triton.jit
def _as_bias(tile):
    """NaN becomes a clear key, since it must reach its row."""
    if tile.dtype.is_int():
        return tl.where(tile != 0, 0.0, float("-inf"))
    else:
        bias = tile.to(tl.float32)
        return tl.where(bias == bias, bias, 0.0)


@triton.jit
def _kind_of(changes, peaks):
    kinds = changes + VISIBLE * (peaks > float("-inf")) + NOT_FAINT * (peaks > MOST_FAINT)
    return kinds + ANCHORS * (peaks >= LEAST_CLEAR)


@triton.jit
def _as_listed(kinds, needed):
    return tl.where((kinds & needed) != 0, kinds & (VISIBLE + CHANGES), 0)


@triton.jit
def _empty_faint_tiles(pairs, row_tile, row_tiles, blocks, BY_KEYS: tl.constexpr):
    """Move the kinds to where `list_blocks` expects them."""
    STEP: tl.constexpr = 64 if BY_KEYS else CHUNK
    kinds, some = pairs + 2 * (blocks + 1), tl.arange(0, STEP)
    tl.debug_barrier()  # one thread wrote the kinds, and all read them
    if not BY_KEYS:
        best = blocks * 0
        for first in range(0, blocks, STEP):
            best = tl.maximum(best, tl.max(tl.load(kinds + first + some, first + some < blocks, 0)))
    for first in range(0, blocks, STEP):
        block = first + some
        if BY_KEYS:  # a block's rows meet their other keys in the other rows of the summary
            best = some * 0
            for first_tile in range(0, row_tiles, AT_ONCE):
                tiles = (first_tile + tl.arange(0, AT_ONCE))[:, None]
                others = kinds + (tiles - row_tile).to(tl.int64) * 3 * (blocks + 1) + block[None, :]
                inside = (tiles < row_tiles) & (block < blocks)[None, :]
                best = tl.maximum(best, tl.max(tl.load(others, inside, 0), 0))
        needed = tl.where(best >= ANCHORS, NOT_FAINT, VISIBLE)
        own = tl.load(kinds + block, block < blocks, 0)
        tl.store(pairs + 2 * block, _as_listed(own, needed), block < blocks)


@triton.jit
def list_blocks(pairs, blocks):
    """Replace the kinds, which wait in the first place of each pair, by the summary."""
    listed = 0
    for first in range(0, blocks + 1, CHUNK):
        block = first + tl.arange(0, CHUNK)
        tl.debug_barrier()  # one thread wrote the kinds, and all read them
        kinds = tl.load(pairs + 2 * block, block < blocks, other=0)
        visible = kinds >> 1
        before = listed + tl.cumsum(visible, 0) - visible
        listed += tl.sum(visible)
        tl.store(pairs + 2 * block, before, block <= blocks)
        tl.store(pairs + 2 * before + 1, 2 * block + (kinds & 1), visible != 0)
