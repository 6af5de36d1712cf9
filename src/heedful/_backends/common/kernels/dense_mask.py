"""Reading a dense mask and its summary.

The summary has a row of int32 pairs for each tile of query rows. Pair i holds how many of the
key blocks before block i are not empty, and the i-th such block: twice its number, plus one if
its mask must be read.
"""

import triton
import triton.language as tl


@triton.jit
def summary_offset(strides, sequence, head, row_tile):
    batch, _q_start, _q_len, _k_start, k_len = sequence
    batch_stride, head_stride, row_stride = strides
    # Packed tokens outside every sequence have no keys, and may outnumber the mask's rows.
    row_tile = tl.where(k_len > 0, row_tile, 0)
    offset = batch.to(tl.int64) * batch_stride + head.to(tl.int64) * head_stride
    return offset + row_tile.to(tl.int64) * row_stride


@triton.jit
def load_mask(mask, strides, shape, batch, head, rows, first_key, columns):
    """Load one tile. Rows past the end repeat the last one, and keys past the end read as zero."""
    q_len, k_len = shape
    batch_stride, head_stride, row_stride, key_stride = strides
    starts = batch.to(tl.int64) * batch_stride + head.to(tl.int64) * head_stride
    starts += tl.minimum(rows, q_len - 1).to(tl.int64) * row_stride
    in_range = (columns < k_len - first_key)[None, :]
    if key_stride is not None:
        keys = (first_key + columns).to(tl.int64) * key_stride
        tile = tl.load(mask + starts[:, None] + keys[None, :], in_range, other=0)
    else:
        # Alignment depends on the length, so it is a branch here and not another compilation.
        WIDTH: tl.constexpr = 128 // mask.dtype.element_ty.primitive_bitwidth
        starts += first_key
        aligned = ((batch_stride | head_stride | row_stride) & (WIDTH - 1)) == 0
        if aligned & (first_key + columns.shape[0] <= k_len):
            tile = tl.load(mask + (starts // WIDTH * WIDTH)[:, None] + columns[None, :])
        else:
            tile = tl.load(mask + starts[:, None] + columns[None, :], in_range, other=0)
    return tile


@triton.jit
def trim_hidden(mask, strides, shape, batch, head, rows, columns, low, high):
    """Narrow a range of keys by the blocks at its ends that no row sees, such as padding."""
    STEP: tl.constexpr = columns.shape[0]
    hidden = low < high
    while hidden:
        hidden = _hides_all(load_mask(mask, strides, shape, batch, head, rows, low, columns))
        low += tl.where(hidden, STEP, 0)
        hidden &= low < high
    hidden = high - low > STEP
    while hidden:
        last = low + (high - low - 1) // STEP * STEP
        hidden = _hides_all(load_mask(mask, strides, shape, batch, head, rows, last, columns))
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
