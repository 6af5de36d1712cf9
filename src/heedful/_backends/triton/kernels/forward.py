"""Attention forward in plain Triton: one program for each tile of query rows."""

import triton
import triton.language as tl

from heedful._backends.common.kernels.dense_mask import apply_mask, load_mask, summary_offset
from heedful._backends.common.kernels.dropout import keeps, start_dropout
from heedful._backends.common.kernels.operands import (
    advance,
    inside,
    load_slices,
    load_tile,
    multiply_slices,
    point_at,
    round_for,
)
from heedful._backends.common.kernels.remainder import remainder_of, undo_top_rounding
from heedful._backends.common.kernels.scores import change_scores, load_slope
from heedful._backends.common.kernels.softmax import (
    normalise,
    softmax_advance,
    softmax_finish,
    softmax_start,
    softmax_weights,
)
from heedful._backends.common.kernels.statistics import store_statistics
from heedful._backends.common.kernels.tiles import locate_tile, nan_if
from heedful._backends.common.kernels.visibility import (
    hide_invisible,
    plan_walk,
    row_positions,
    segment_of,
    visible_keys,
    walk_step,
)


@triton.jit
def portable_forward(
    q, k, v, out, lse, remainder, extras, tiling, strides,
    DIM: tl.constexpr, V_DIM: tl.constexpr, ALIGN: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_V: tl.constexpr,
    PRECISION: tl.constexpr, FAST_TANH: tl.constexpr,
):  # fmt: skip
    mask, summary, prefixes, document_starts, document_stops, alibi, sinks, seed = extras[:8]
    sizes, order, limits, scoring, dropout, mask_strides, summary_strides, lse_strides = tiling
    q_strides, k_strides, v_strides, out_strides = strides
    number = tl.program_id(0)
    sequence, head, first_row, faulty = locate_tile(number, sizes, order, extras[8], extras[9])
    batch, q_start, q_len, k_start, k_len = sequence
    if first_row >= q_len:
        return
    rules = (limits, prefixes, document_starts, document_stops)
    if summary is not None:
        summary += summary_offset(summary_strides, sequence, head, first_row // BLOCK_M)
    walk = plan_walk(first_row, first_row + BLOCK_M - 1, sequence, rules, summary, BLOCK_N)
    walk = segment_of(walk, order)

    rows = first_row + tl.arange(0, BLOCK_M)
    columns = tl.arange(0, BLOCK_N)
    positions = row_positions(rows, sequence, rules)
    intervals = visible_keys(rows, sequence, rules)
    slope = load_slope(alibi, scoring, batch, head)
    hashes = start_dropout(seed, batch, head, rows, 0)
    unit = scoring[0]

    kv_head = head // sizes[2]
    q_tile = point_at(q, q_strides, batch, head, q_start + rows, BLOCK_D, ALIGN)
    k_tile = point_at(k, k_strides, batch, kv_head, k_start + columns, BLOCK_D, ALIGN)
    v_tile = point_at(v, v_strides, batch, kv_head, k_start + columns, BLOCK_V, ALIGN)
    queries = load_slices(q_tile, q_strides, rows < q_len, DIM, PRECISION)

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
            k_block = advance(k_tile, k_strides, key, ALIGN)
            keys = load_slices(k_block, k_strides, in_range, DIM, PRECISION)
            scores = multiply_slices(queries, keys, PRECISION)
            scores = change_scores(scores, scoring, slope, positions - key, columns, FAST_TANH)
            if mask is not None:
                if reads_mask:
                    scores = apply_mask(scores, tile)
            scores = hide_invisible(scores, block, columns, intervals)
            terms, decay, state = softmax_advance(scores, state, unit, HALF)
            weights = softmax_weights(scores, terms, HALF)
            total = total * decay + tl.sum(weights, 1)
            if seed is not None:
                weights = tl.where(keeps(hashes, dropout, key, columns), weights, 0.0)
            values = load_tile(advance(v_tile, v_strides, key, ALIGN), in_range, V_DIM, PRECISION)
            weights = round_for(weights.to(values.dtype), PRECISION)
            decays = tl.broadcast(decay[:, None], accumulator)[0]
            if HALF:
                accumulator = tl.dot(weights, values, accumulator * decays)
            else:
                # One chain of sums over all keys would lose bits that float32 results show.
                share = tl.dot(weights, values, input_precision=PRECISION)
                accumulator = tl.fma(accumulator, decays, share)

    factor, row_lse = softmax_finish(state, nan_if(faulty, total), unit, sinks, head)
    out_tile = point_at(out, out_strides, batch, head, q_start + rows, BLOCK_V, ALIGN)
    boosted = factor if seed is None else factor * dropout[1]
    if HALF:
        boosted = undo_top_rounding(boosted, state, out.dtype.element_ty)
    result, real = normalise(accumulator, boosted[:, None]), inside(out_tile, rows < q_len, V_DIM)
    tl.store(out_tile, result, real)
    if remainder is not None:
        places = point_at(remainder, out_strides, batch, head, q_start + rows, BLOCK_V, ALIGN)
        tl.store(places, remainder_of(result, result.to(out.dtype.element_ty)), real)
    if lse is not None:
        store_statistics(lse, lse_strides, sequence, head, rows, row_lse, state, factor)
