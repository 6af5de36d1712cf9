"""Which query rows a tile number stands for, and where they lie."""

from typing import NamedTuple

import triton
import triton.language as tl

from heedful._runtime.records import record


@record
class Sequence(NamedTuple):
    """Where one batch item's queries and keys lie among the tokens."""

    batch: tl.tensor
    q_start: tl.tensor
    q_len: tl.tensor
    k_start: tl.tensor
    k_len: tl.tensor


@triton.jit
def transposed(sequence):
    """With keys and queries in each other's places."""
    return Sequence(
        sequence.batch, sequence.k_start, sequence.k_len, sequence.q_start, sequence.q_len
    )


@triton.jit
def locate_tile(tile, sizes, order, cu_seqlens_q, cu_seqlens_k):
    """Return (sequence, head, first row, whether the sequence is faulty).

    A faulty sequence has no keys, and its results must be NaN.

    Heads go in bands whose keys fit in L2. Within a band the last rows, which see the most keys
    under a causal mask, go first, so that short tiles fill the end of the launch.
    """
    heads, row_tiles, band = sizes.heads, order.row_tiles, order.band
    all_heads = sizes.batch * heads if cu_seqlens_q is None else heads
    band_start = tile // (row_tiles * band) * band
    within = tile - band_start * row_tiles
    width = tl.minimum(band, all_heads - band_start)
    head = band_start + within % width
    row_tile = row_tiles - 1 - within // width
    if cu_seqlens_q is None:
        sequence = Sequence(head // heads, 0, sizes.q_len, 0, sizes.k_len)
        head = head % heads
        faulty = False
    else:
        sequence, row_tile, faulty = _find_sequence(
            row_tile, order.tile_rows, sizes, cu_seqlens_q, cu_seqlens_k
        )
    return sequence, head, row_tile * order.tile_rows, faulty


@triton.jit
def _find_sequence(slot, tile_rows, sizes, cu_seqlens_q, cu_seqlens_k):
    """Map a slot to a packed sequence and a tile of it, which may lie past the sequence's end.

    Segment s owns the slots from start(s) // tile_rows + s, which always leaves it enough and
    needs no prefix sum. The tokens before the first boundary and after the last are two more
    segments, with no keys, so that their outputs are written too.
    """
    segment = 0
    beyond = sizes.batch + 2
    while beyond - segment > 1:
        middle = (segment + beyond) // 2
        reached = tl.load(cu_seqlens_q + middle - 1) // tile_rows + middle <= slot
        segment = tl.where(reached, middle, segment)
        beyond = tl.where(reached, beyond, middle)
    before = tl.maximum(segment - 1, 0)
    after = tl.minimum(segment, sizes.batch)
    q_start = tl.where(segment == 0, 0, tl.load(cu_seqlens_q + before))
    q_stop = tl.where(segment > sizes.batch, sizes.q_len, tl.load(cu_seqlens_q + after))
    k_start, k_len, faulty = _keys_between(cu_seqlens_k, before, after)
    batch = tl.minimum(before, sizes.batch - 1)
    sequence = Sequence(batch, q_start, q_stop - q_start, k_start, k_len)
    return sequence, slot - (q_start // tile_rows + segment), faulty


@triton.jit
def sequence_at(batch, sizes, cu_seqlens_q, cu_seqlens_k):
    """Return (sequence, whether it is faulty)."""
    q_len, k_len = sizes.q_len, sizes.k_len
    q_start, k_start, faulty = 0, 0, False
    if cu_seqlens_q is not None:
        q_start = tl.load(cu_seqlens_q + batch)
        k_start, k_len, faulty = _keys_between(cu_seqlens_k, batch, batch + 1)
        q_len = tl.where(faulty, 0, tl.load(cu_seqlens_q + batch + 1) - q_start)
    return Sequence(batch, q_start, q_len, k_start, k_len), faulty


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
    first = sequence.batch.to(tl.int64) * strides.batch + head.to(tl.int64) * strides.head
    return first + (sequence.q_start + rows).to(tl.int64) * strides.token


@triton.jit
def split_columns(columns):
    """Two rows that add up to `columns`.

    In NVIDIA's tensor-core layouts the first is one value per thread and the second is the same
    for all threads. Kept apart, the second becomes constants in the code and takes no registers.
    """
    return (columns & 6)[None, :], (columns & -7)[None, :]
