"""Attention forward in plain Triton: one program for each tile of query rows."""

import triton
import triton.language as tl

from heedful._kernels.shared.dense_mask import apply_mask, load_mask, summary_offset
from heedful._kernels.shared.scores import change_scores, load_slope
from heedful._kernels.shared.softmax import (
    normalise,
    softmax_advance,
    softmax_finish,
    softmax_start,
    softmax_weights,
)
from heedful._kernels.shared.tiles import locate_tile, row_offsets
from heedful._kernels.shared.visibility import (
    hide_invisible,
    plan_walk,
    row_positions,
    visible_keys,
    walk_step,
)


@triton.jit
def portable_forward(
    q, k, v, out, lse, extras, tiling, strides,
    DIM: tl.constexpr, V_DIM: tl.constexpr, ALIGN: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_V: tl.constexpr,
    PRECISION: tl.constexpr, FAST_TANH: tl.constexpr,
):  # fmt: skip
    mask, summary, prefixes, document_starts, document_stops, alibi, sinks, cu_q, cu_k = extras
    sizes, order, limits, scoring, mask_strides, summary_strides, lse_strides = tiling
    q_strides, k_strides, v_strides, out_strides = strides
    sequence, head, first_row = locate_tile(tl.program_id(0), sizes, order, cu_q, cu_k)
    batch, q_start, q_len, k_start, k_len = sequence
    if first_row >= q_len:
        return
    rules = (limits, prefixes, document_starts, document_stops)
    if summary is not None:
        summary += summary_offset(summary_strides, sequence, head, first_row // BLOCK_M)
    walk = plan_walk(first_row, first_row + BLOCK_M - 1, sequence, rules, summary, BLOCK_N)

    rows = first_row + tl.arange(0, BLOCK_M)
    columns = tl.arange(0, BLOCK_N)
    positions = row_positions(rows, sequence, rules)
    intervals = visible_keys(rows, sequence, rules)
    slope = load_slope(alibi, scoring, batch, head)
    unit = scoring[0]

    kv_head = head // sizes[2]
    q_tile = _tile(q, q_strides, batch, head, q_start + rows, BLOCK_D, ALIGN)
    k_tile = _tile(k, k_strides, batch, kv_head, k_start + columns, BLOCK_D, ALIGN)
    v_tile = _tile(v, v_strides, batch, kv_head, k_start + columns, BLOCK_V, ALIGN)
    queries = _load_slices(q_tile, q_strides, rows < q_len, DIM, PRECISION)

    HALF: tl.constexpr = q.dtype.element_ty != tl.float32
    state = softmax_start(rows)
    total = tl.zeros([BLOCK_M], tl.float32)
    accumulator = tl.zeros([BLOCK_M, BLOCK_V], tl.float32)
    # Without this test, ptxas may serialise the products for the sake of an empty loop.
    if walk[0] > 0:
        for step in range(walk[0]):
            block = walk_step(step, walk, rules, summary, BLOCK_N)
            key, _cut_below, _cut_above, reads_mask = block
            if mask is not None:
                # Loaded before the product, or Triton lays the softmax out like this load.
                tile = tl.zeros([BLOCK_M, BLOCK_N], mask.dtype.element_ty)
                if reads_mask:
                    shape = (q_len, k_len)
                    tile = load_mask(mask, mask_strides, shape, batch, head, rows, key, columns)
            in_range = columns < k_len - key
            k_block = _advance(k_tile, k_strides, key, ALIGN)
            keys = _load_slices(k_block, k_strides, in_range, DIM, PRECISION)
            scores = tl.dot(queries[0], keys[0].T, input_precision=PRECISION)
            for index in tl.static_range(1, len(queries)):
                scores += tl.dot(queries[index], keys[index].T, input_precision=PRECISION)
            scores = change_scores(scores, scoring, slope, positions - key, columns, FAST_TANH)
            if mask is not None:
                if reads_mask:
                    scores = apply_mask(scores, tile)
            scores = hide_invisible(scores, block, columns, intervals)
            terms, decay, state = softmax_advance(scores, state, unit, HALF)
            weights = softmax_weights(scores, terms, HALF)
            total = total * decay + tl.sum(weights, 1)
            values = _load(_advance(v_tile, v_strides, key, ALIGN), in_range, V_DIM, PRECISION)
            weights = _round(weights.to(values.dtype), PRECISION)
            decays = tl.broadcast(decay[:, None], accumulator)[0]
            if HALF:
                accumulator = tl.dot(weights, values, accumulator * decays)
            else:
                # One chain of sums over all keys would lose bits that float32 results show.
                share = tl.dot(weights, values, input_precision=PRECISION)
                accumulator = tl.fma(accumulator, decays, share)

    factor, row_lse = softmax_finish(state, total, unit, sinks, head)
    out_tile = _tile(out, out_strides, batch, head, q_start + rows, BLOCK_V, ALIGN)
    result = normalise(accumulator, factor[:, None])
    tl.store(out_tile, result, _inside(out_tile, rows < q_len, V_DIM))
    if lse is not None:
        tl.store(lse + row_offsets(lse_strides, sequence, head, rows), row_lse, rows < q_len)


@triton.jit
def _tile(tensor, strides, batch, head, tokens, WIDTH: tl.constexpr, ALIGN: tl.constexpr):
    """Pointers to [tokens, WIDTH]. Strides count in ALIGN elements, which allows vector loads."""
    batch_stride, head_stride, token_stride, dim_stride = strides
    starts = batch.to(tl.int64) * batch_stride + head.to(tl.int64) * head_stride
    starts += tokens.to(tl.int64) * token_stride
    dims = tl.arange(0, WIDTH)
    if dim_stride is not None:
        dims = dims.to(tl.int64) * dim_stride
    return tensor + (starts * ALIGN)[:, None] + dims[None, :]


@triton.jit
def _advance(tile, strides, tokens, ALIGN: tl.constexpr):
    return tile + tokens.to(tl.int64) * strides[2] * ALIGN


@triton.jit
def _inside(tile, token_in_range, DIM: tl.constexpr):
    inside = token_in_range[:, None]
    if tile.shape[1] > DIM:
        inside &= (tl.arange(0, tile.shape[1]) < DIM)[None, :]
    return inside


@triton.jit
def _load(tile, token_in_range, DIM: tl.constexpr, PRECISION: tl.constexpr):
    return _round(tl.load(tile, _inside(tile, token_in_range, DIM), other=0.0), PRECISION)


@triton.jit
def _load_slices(tile, strides, token_in_range, DIM: tl.constexpr, PRECISION: tl.constexpr):
    """The whole head dim, as a tuple of slices that are each as wide as `tile`."""
    WIDTH: tl.constexpr = tile.shape[1]
    slices = ()
    for first in tl.static_range(0, DIM, WIDTH):
        offset = first if strides[3] is None else first * strides[3]
        slices += (_load(tile + offset, token_in_range, DIM - first, PRECISION),)
    return slices


@triton.jit
def _round(x, PRECISION: tl.constexpr):
    if PRECISION == "tf32":
        # Tensor cores cut the extra bits off, and that bias would add up over the keys.
        x = tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,f", [x], tl.float32, True, 1)
    return x
