"""Reading a dense mask and its summary.

The summary has a row of int32 pairs for each tile of query rows. Pair i holds how many of the
key blocks before block i are not empty, and the i-th such block: twice its number, plus one if
its mask must be read.
"""

import triton
import triton.language as tl


@triton.jit
def summary_offset(mask, sequence, head, row_tile):
    """Where a tile's row of the summary starts."""
    offset = 0
    if mask.summary is not None:
        strides = mask.summary_strides
        # Packed tokens outside every sequence have no keys, and may outnumber the mask's rows.
        row_tile = tl.where(sequence.k_len > 0, row_tile, 0)
        offset = sequence.batch.to(tl.int64) * strides.batch + head.to(tl.int64) * strides.head
        offset += row_tile.to(tl.int64) * strides.row
    return offset


@triton.jit
def load_mask(mask, sequence, head, rows, first_key, columns):
    """Load one tile. Rows past the end repeat the last one, and keys past the end read as zero.

    A key mask's tile has one row.
    """
    if mask.dense_strides.row is None:
        return load_key_mask(mask, sequence, head, first_key, columns)[None, :]
    else:
        return _load_rows(mask, sequence, head, rows, first_key, columns)


@triton.jit
def blank_mask(mask, ROWS: tl.constexpr, KEYS: tl.constexpr):
    """In place of a tile that is not read."""
    HEIGHT: tl.constexpr = 1 if mask.dense_strides.row is None else ROWS
    return tl.zeros([HEIGHT, KEYS], mask.dense.dtype.element_ty)


@triton.jit
def load_key_mask(mask, sequence, head, first_key, columns):
    places = key_mask_at(mask, sequence, head, first_key, columns)
    return tl.load(places, columns < sequence.k_len - first_key, other=0)


@triton.jit
def key_mask_at(mask, sequence, head, first_key, columns):
    strides = mask.dense_strides
    start = sequence.batch.to(tl.int64) * strides.batch + head.to(tl.int64) * strides.head
    if strides.key is None:
        return mask.dense + (start + first_key) + columns
    else:
        return mask.dense + start + (first_key + columns).to(tl.int64) * strides.key


@triton.jit
def _load_rows(mask, sequence, head, rows, first_key, columns):
    dense, strides = mask.dense, mask.dense_strides
    starts = sequence.batch.to(tl.int64) * strides.batch + head.to(tl.int64) * strides.head
    starts += tl.minimum(rows, sequence.q_len - 1).to(tl.int64) * strides.row
    in_range = (columns < sequence.k_len - first_key)[None, :]
    if strides.key is not None:
        keys = (first_key + columns).to(tl.int64) * strides.key
        tile = tl.load(dense + starts[:, None] + keys[None, :], in_range, other=0)
    else:
        # Alignment depends on the length, so it is a branch here and not another compilation.
        WIDTH: tl.constexpr = 128 // dense.dtype.element_ty.primitive_bitwidth
        starts += first_key
        aligned = ((strides.batch | strides.head | strides.row) & (WIDTH - 1)) == 0
        if aligned & (first_key + columns.shape[0] <= sequence.k_len):
            tile = tl.load(dense + (starts // WIDTH * WIDTH)[:, None] + columns[None, :])
        else:
            tile = tl.load(dense + starts[:, None] + columns[None, :], in_range, other=0)
    return tile


@triton.jit
def trim_hidden(mask, sequence, head, rows, columns, low, high):
    """Narrow a range of keys by the blocks at its ends that no row sees, such as padding."""
    STEP: tl.constexpr = columns.shape[0]
    hidden = low < high
    while hidden:
        hidden = _hides_all(load_mask(mask, sequence, head, rows, low, columns))
        low += tl.where(hidden, STEP, 0)
        hidden &= low < high
    hidden = high - low > STEP
    while hidden:
        last = low + (high - low - 1) // STEP * STEP
        hidden = _hides_all(load_mask(mask, sequence, head, rows, last, columns))
        high = tl.where(hidden, last, high)
        hidden &= high - low > STEP
    return low, high


@triton.jit
def _hides_all(tile):
    if tile.dtype.is_int():
        return tl.max((tile != 0).to(tl.int32)) == 0
    else:
        return tl.max((tile != float("-inf")).to(tl.int32)) == 0


@triton.jit
def apply_mask(scores, tile):
    if tile.dtype.is_int():
        return tl.where(tile != 0, scores, float("-inf"))
    else:
        # Minus infinity hides a NaN key too, as it does when its whole block is skipped.
        bias = tile.to(tl.float32)
        return tl.where(bias == float("-inf"), bias, scores + bias)
