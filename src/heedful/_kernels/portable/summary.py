"""Sort the tiles of a dense mask into empty, full and mixed. `shared.dense_mask` has the format."""

import triton
import triton.language as tl

from heedful._kernels.shared.dense_mask import load_mask

CHUNK = tl.constexpr(256)


@triton.jit
def summarise_mask(
    mask, summary, sizes, strides, span, listing,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BY_KEYS: tl.constexpr,
):  # fmt: skip
    """Each program sorts `span` blocks of a row of tiles, and with `listing` then lists that row.

    A small mask takes one launch that does both. A large one is sorted by many programs, and
    listed by a second launch with a span of 0. `BY_KEYS` summarises the mask's transpose.
    """
    heads, height, length = sizes
    row_tiles = tl.cdiv(height, BLOCK_M)
    blocks = tl.cdiv(length, BLOCK_N)
    parts = tl.where(listing != 0, 1, tl.cdiv(blocks, tl.maximum(span, 1)))
    row = tl.program_id(0) // parts
    first_block = tl.program_id(0) % parts * span
    pairs = summary + row.to(tl.int64) * 2 * (blocks + 1)

    batch, head = row // row_tiles // heads, row // row_tiles % heads
    first, tokens, columns = row % row_tiles * BLOCK_M, tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
    for block in range(first_block, tl.minimum(first_block + span, blocks)):
        if BY_KEYS:
            shape, rows, key, keys = (length, height), block * BLOCK_N + columns, first, tokens
        else:
            shape, rows, key, keys = (height, length), first + tokens, block * BLOCK_N, columns
        tile = load_mask(mask, strides, shape, batch, head, rows, key, keys)
        tl.store(pairs + 2 * block, _kind(tile, keys < shape[1] - key))
    if listing != 0:
        _list_blocks(pairs, blocks)


@triton.jit
def _kind(tile, in_range):
    """Bit 1: some key is visible. Bit 0: the mask changes some score."""
    if tile.dtype.is_int():
        visible, changed = tile != 0, tile == 0
    else:
        visible, changed = tile != float("-inf"), tile != 0
    # Both counts share one reduction; a tile has fewer than 2 ** 15 entries.
    counts = visible.to(tl.int32) + (changed.to(tl.int32) << 16)
    counts = tl.sum(tl.where(in_range[None, :], counts, 0))
    return 2 * tl.minimum(counts & 0xFFFF, 1) + tl.minimum(counts >> 16, 1)


@triton.jit
def _list_blocks(pairs, blocks):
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
