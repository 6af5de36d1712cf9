"""Sort the tiles of a dense mask into empty, full and mixed. `dense_mask` has the format."""

import triton
import triton.language as tl

from heedful._backends.common.kernels.overlap import wait_for_previous_kernel

CHUNK = tl.constexpr(256)
STRIPS = tl.constexpr(4)


@triton.jit
def summarise_mask(
    mask, summary, sizes, strides, span, listing,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BY_KEYS: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    """Each program sorts `span` blocks of a row of tiles, and with `listing` then lists that row.

    A small mask takes one launch that does both. A large one is sorted by many programs, and
    listed by a second launch with a span of 0. `BY_KEYS` summarises the mask's transpose.
    """
    heads, height, length = sizes.heads, sizes.height, sizes.length
    row_tiles = tl.cdiv(height, BLOCK_M)
    blocks = tl.cdiv(length, BLOCK_N)
    parts = tl.where(listing != 0, 1, tl.cdiv(blocks, tl.maximum(span, 1)))
    row = tl.program_id(0) // parts
    first_block = tl.program_id(0) % parts * span
    pairs = summary + row.to(tl.int64) * 2 * (blocks + 1)

    batch, head = row // row_tiles // heads, row // row_tiles % heads
    first = row % row_tiles * BLOCK_M
    wait_for_previous_kernel(OVERLAPS)
    for block in tl.range(first_block, tl.minimum(first_block + span, blocks), disable_licm=True):
        if BY_KEYS:
            place = (batch, head, block * BLOCK_N, first)
            counts = _count_tile(mask, strides, length, height, *place, BLOCK_N, BLOCK_M)
        else:
            place = (batch, head, first, block * BLOCK_N)
            counts = _count_tile(mask, strides, height, length, *place, BLOCK_M, BLOCK_N)
        # Bit 1: some key is visible. Bit 0: the mask changes some score.
        kind = 2 * tl.minimum(counts & 0xFFFF, 1) + tl.minimum(counts >> 16, 1)
        tl.store(pairs + 2 * block, kind)
    if listing != 0:
        list_blocks(pairs, blocks)


@triton.jit
def _count_tile(
    mask, strides, q_len, k_len, batch, head, first_row, first_key,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Two counts in one reduction, since a tile has fewer than 2 ** 15 entries."""
    start = batch.to(tl.int64) * strides.batch + head.to(tl.int64) * strides.head
    WIDTH: tl.constexpr = 128 // mask.dtype.element_ty.primitive_bitwidth
    in_vectors = ((strides.batch | strides.head | strides.row) & (WIDTH - 1)) == 0
    in_vectors &= ((mask.to(tl.int64) & 15) == 0) & (first_key + KEYS <= k_len)
    if in_vectors & (strides.key is None):
        rows = tl.minimum(first_row + tl.arange(0, ROWS), q_len - 1).to(tl.int64)
        vectors = ((start + first_key + rows * strides.row) // WIDTH)[:, None]
        if mask.dtype.element_ty.is_int():
            words = mask.to(tl.pointer_type(tl.int32)) + vectors * 4
            counts = tl.sum(_word_flags(tl.load(words + tl.arange(0, KEYS // 4)[None, :])))
        else:
            counts = tl.sum(_flags(tl.load(mask + vectors * WIDTH + tl.arange(0, KEYS)[None, :])))
    else:
        # All at once, these loads' addresses would take the registers of several programs.
        STRIP: tl.constexpr = ROWS // STRIPS
        keys = (first_key + tl.arange(0, KEYS))[None, :]
        entries = keys.to(tl.int64) * (1 if strides.key is None else strides.key)
        by_entry = tl.zeros([STRIP, KEYS], tl.int32)
        for first in range(first_row, tl.minimum(first_row + ROWS, q_len), STRIP):
            strip = (first + tl.arange(0, STRIP))[:, None]
            inside = (strip < q_len) & (keys < k_len)
            tile = tl.load(mask + (start + strip.to(tl.int64) * strides.row) + entries, inside)
            by_entry += tl.where(inside, _flags(tile), 0)
        counts = tl.sum(by_entry)
    return counts


@triton.jit
def _word_flags(words):
    """Of four booleans at a time."""
    has_zero_byte = ((words - 0x01010101) & ~words & -0x7F7F7F80) != 0
    return (words != 0).to(tl.int32) + (has_zero_byte.to(tl.int32) << 16)


@triton.jit
def _flags(tile):
    if tile.dtype.is_int():
        visible, changed = tile != 0, tile == 0
    else:
        visible, changed = tile != float("-inf"), tile != 0
    return visible.to(tl.int32) + (changed.to(tl.int32) << 16)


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
