"""From the block indices of a tile's tokens to one rising list of the blocks that any has chosen.

A list is of int64. Its first entry holds its length, and the others each a block, in their high
halves. The low halves have a bit for each token: first of those with a wrong index, and then of
those that chose the block. A block that a token names twice is listed twice.
"""

import triton
import triton.language as tl

from heedful._backends.common.kernels.tiles import locate_tile, row_offsets
from heedful._backends.common.kernels.visibility import Mask, visible_keys

NONE = tl.constexpr(2**31 - 1)


@triton.jit
def list_blocks(
    indices, lists, extras, tiling, index_strides, chosen,
    TOKENS: tl.constexpr, CHOSEN: tl.constexpr, INDEX_BLOCK: tl.constexpr,
):  # fmt: skip
    """`TOKENS` and `CHOSEN` are the powers of two from a tile's tokens and from `chosen`."""
    tile, tile_tokens = tl.program_id(0), tiling.order.tile_rows
    sequence, kv_head, first, _faulty = locate_tile(
        tile, tiling.sizes, tiling.order, extras.cu_seqlens_q, extras.cu_seqlens_k
    )
    places = tl.arange(0, TOKENS * CHOSEN)
    own, place = places // CHOSEN, places % CHOSEN
    is_real = (own < tile_tokens) & (first + own < sequence.q_len) & (place < chosen)
    starts = indices + row_offsets(index_strides, sequence, kv_head, first + own)
    index = tl.load(starts + place, is_real & (sequence.k_len > 0), other=-1)
    wrong = (index < -1) | (index >= (sequence.k_len + INDEX_BLOCK - 1) // INDEX_BLOCK)
    block = index.to(tl.int32)
    stop = visible_keys(first + own, sequence, Mask(*extras.mask, *tiling.mask)).stop
    is_live = ~wrong & (block >= 0) & (block * INDEX_BLOCK < stop)
    choices = tl.sort(tl.where(is_live, block * TOKENS + own, NONE))

    before = tl.where(places > 0, tl.gather(choices, tl.maximum(places - 1, 0), 0), NONE)
    is_listed = choices != NONE
    is_first = is_listed & ((choices // TOKENS != before // TOKENS) | (choices == before))
    numbers = tl.cumsum(is_first.to(tl.int32), 0)
    entries = lists + tile.to(tl.int64) * (1 + tile_tokens * chosen)
    tl.store(entries + numbers, (choices // TOKENS).to(tl.int64) << 32, is_first)
    tl.debug_barrier()
    tl.atomic_or(entries + numbers, (1 << choices % TOKENS).to(tl.int64), is_listed, sem="relaxed")
    faults = tl.reduce_or(wrong.to(tl.int32) << own, 0)
    tl.store(entries, (tl.max(numbers, 0).to(tl.int64) << 32) | faults)
