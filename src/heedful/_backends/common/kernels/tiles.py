"""Which query rows a tile number stands for, and where they lie."""

import triton
import triton.language as tl


@triton.jit
def locate_tile(tile, sizes, order, cu_seqlens_q, cu_seqlens_k):
    """Return (sequence, head, first row, whether the sequence is faulty).

    A sequence is (batch, q_start, q_len, k_start, k_len). A faulty one has no keys, and its
    results must be NaN.

    Heads go in bands whose keys fit in L2. Within a band the last rows, which see the most keys
    under a causal mask, go first, so that short tiles fill the end of the launch.
    """
    batch_size, heads, _group, q_len, k_len = sizes
    tile_rows, row_tiles, band = order[:3]
    all_heads = batch_size * heads if cu_seqlens_q is None else heads
    band_start = tile // (row_tiles * band) * band
    within = tile - band_start * row_tiles
    width = tl.minimum(band, all_heads - band_start)
    head = band_start + within % width
    row_tile = row_tiles - 1 - within // width
    if cu_seqlens_q is None:
        sequence = (head // heads, 0, q_len, 0, k_len)
        head = head % heads
        faulty = False
    else:
        sequence, row_tile, faulty = _find_sequence(
            row_tile, tile_rows, sizes, cu_seqlens_q, cu_seqlens_k
        )
    return sequence, head, row_tile * tile_rows, faulty


@triton.jit
def _find_sequence(slot, tile_rows, sizes, cu_seqlens_q, cu_seqlens_k):
    """Map a slot to a packed sequence and a tile of it, which may lie past the sequence's end.

    Segment s owns the slots from start(s) // tile_rows + s, which always leaves it enough and
    needs no prefix sum. The tokens before the first boundary and after the last are two more
    segments, with no keys, so that their outputs are written too.
    """
    batch_size, _heads, _group, q_tokens, _k_tokens = sizes
    segment = 0
    beyond = batch_size + 2
    while beyond - segment > 1:
        middle = (segment + beyond) // 2
        reached = tl.load(cu_seqlens_q + middle - 1) // tile_rows + middle <= slot
        segment = tl.where(reached, middle, segment)
        beyond = tl.where(reached, beyond, middle)
    before = tl.maximum(segment - 1, 0)
    after = tl.minimum(segment, batch_size)
    q_start = tl.where(segment == 0, 0, tl.load(cu_seqlens_q + before))
    q_stop = tl.where(segment > batch_size, q_tokens, tl.load(cu_seqlens_q + after))
    k_start, k_len, faulty = _keys_between(cu_seqlens_k, before, after)
    sequence = (tl.minimum(before, batch_size - 1), q_start, q_stop - q_start, k_start, k_len)
    return sequence, slot - (q_start // tile_rows + segment), faulty


@triton.jit
def sequence_at(batch, sizes, cu_seqlens_q, cu_seqlens_k):
    """Return (sequence, whether it is faulty)."""
    _batch_size, _heads, _group, q_len, k_len = sizes
    q_start, k_start, faulty = 0, 0, False
    if cu_seqlens_q is not None:
        q_start = tl.load(cu_seqlens_q + batch)
        k_start, k_len, faulty = _keys_between(cu_seqlens_k, batch, batch + 1)
        q_len = tl.where(faulty, 0, tl.load(cu_seqlens_q + batch + 1) - q_start)
    return (batch, q_start, q_len, k_start, k_len), faulty


@triton.jit
def _keys_between(cu_seqlens_k, before, after):
    """Return (start, length, faulty), from boundaries as `kernels.boundaries` leaves them."""
    start, stop = tl.load(cu_seqlens_k + before), tl.load(cu_seqlens_k + after)
    faulty = (start < 0) & (before < after)
    start, stop = tl.maximum(start, -1 - start), tl.maximum(stop, -1 - stop)
    return start, tl.where(faulty, 0, stop - start), faulty


@triton.jit
def nan_if(faulty, x):
    return tl.where(faulty, float("nan"), x)


@triton.jit
def row_offsets(strides, sequence, head, rows):
    """Where a tile's rows lie in a tensor that is laid out by query token."""
    batch, q_start, _q_len, _k_start, _k_len = sequence
    first = batch.to(tl.int64) * strides[0] + head.to(tl.int64) * strides[1]
    return first + (q_start + rows).to(tl.int64) * strides[2]


@triton.jit
def split_columns(columns):
    """Two rows that add up to `columns`.

    In NVIDIA's tensor-core layouts the first is one value per thread and the second is the same
    for all threads. Kept apart, the second becomes constants in the code and takes no registers.
    """
    return (columns & 6)[None, :], (columns & -7)[None, :]
