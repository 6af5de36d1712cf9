"""Sort the tiles of a dense mask into empty, full and mixed. `shared.dense_mask` has the format."""

import triton
import triton.language as tl

from heedful._kernels.shared.dense_mask import load_mask


@triton.jit
def summarise_mask(mask, summary, shape, strides, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    heads, row_count, k_len = shape
    row_tiles = tl.cdiv(row_count, BLOCK_M)
    blocks = tl.cdiv(k_len, BLOCK_N)
    program = tl.program_id(0)
    batch = program // row_tiles // heads
    head = program // row_tiles % heads
    rows = tl.minimum(program % row_tiles * BLOCK_M + tl.arange(0, BLOCK_M), row_count - 1)
    columns = tl.arange(0, BLOCK_N)
    pairs = summary + program.to(tl.int64) * 2 * (blocks + 1)

    listed = 0
    for block in range(blocks):
        first_key = block * BLOCK_N
        tile = load_mask(mask, strides, batch, head, rows, first_key, columns, k_len)
        if tile.dtype.is_int():
            visible = tile != 0
            changed = tile == 0
        else:
            visible = tile != float("-inf")
            changed = tile != 0
        # Both counts share one reduction; a tile has fewer than 2 ** 15 entries.
        counts = visible.to(tl.int32) + (changed.to(tl.int32) << 16)
        counts = tl.sum(tl.where((columns < k_len - first_key)[None, :], counts, 0))
        any_visible = (counts & 0xFFFF) != 0
        tl.store(pairs + 2 * block, listed)
        tl.store(pairs + 2 * listed + 1, 2 * block + (counts >> 16 != 0), any_visible)
        listed += any_visible.to(tl.int32)
    tl.store(pairs + 2 * blocks, listed)
