"""Attention forward in plain Triton: one program for each tile of query rows."""

import triton
import triton.language as tl

from heedful._backends.common.kernels.dense_mask import (
    apply_mask,
    blank_mask,
    load_mask,
    summary_offset,
)
from heedful._backends.common.kernels.dropout import boost, drop, keeps, start_dropout
from heedful._backends.common.kernels.mods import apply_mask_mod, places_of
from heedful._backends.common.kernels.operands import (
    advance,
    inside,
    load_slices,
    load_tile,
    multiply_slices,
    point_at,
    round_for,
)
from heedful._backends.common.kernels.remainder import remainder_of, undo_max_rounding
from heedful._backends.common.kernels.scores import Scoring, change_scores, load_slope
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
    Mask,
    hide_invisible,
    plan_walk,
    row_positions,
    segment_of,
    visible_keys,
    walk_step,
)
from heedful._backends.triton.kernels.eight_bit_products import (
    keep_finite,
    lacking_products,
    load_coded_tile,
    multiply_codes,
    weigh_coded_values,
)


@triton.jit
def portable_forward(
    q, k, v, out, lse, remainder, extras, codes, tiling, strides,
    DIM: tl.constexpr, V_DIM: tl.constexpr, ALIGN: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_V: tl.constexpr,
    PRECISION: tl.constexpr, FAST_TANH: tl.constexpr, MODS: tl.constexpr,
):  # fmt: skip
    mask, scoring = Mask(*extras.mask, *tiling.mask), Scoring(*extras.scoring, *tiling.scoring)
    sequence, head, first_row, faulty = locate_tile(
        tl.program_id(0), tiling.sizes, tiling.order, extras.cu_seqlens_q, extras.cu_seqlens_k
    )
    if first_row >= sequence.q_len:
        return
    summary_at = summary_offset(mask, sequence, head, first_row // BLOCK_M)
    walk = plan_walk(first_row, first_row + BLOCK_M - 1, sequence, mask, summary_at, BLOCK_N)
    walk = segment_of(walk, tiling.order.segment)

    batch, q_start, k_start = sequence.batch, sequence.q_start, sequence.k_start
    rows = first_row + tl.arange(0, BLOCK_M)
    columns = tl.arange(0, BLOCK_N)
    positions = row_positions(rows, sequence, mask)
    intervals = visible_keys(rows, sequence, mask)
    slope = load_slope(scoring, batch, head)
    hashes = start_dropout(scoring, batch, head, rows, 0)

    kv_head = head // tiling.sizes.group
    q_tile = point_at(q, strides.q, batch, head, q_start + rows, BLOCK_D, ALIGN)
    k_tile = point_at(k, strides.k, batch, kv_head, k_start + columns, BLOCK_D, ALIGN)
    v_tile = point_at(v, strides.v, batch, kv_head, k_start + columns, BLOCK_V, ALIGN)
    CODED_VALUES: tl.constexpr = PRECISION == "fp8"
    CODED: tl.constexpr = CODED_VALUES or PRECISION == "int8"
    if not CODED:
        queries = load_slices(q_tile, strides.q, rows < sequence.q_len, DIM, PRECISION)
        softmax_scale = scoring.softmax_scale
    else:  # 8-bit products
        coded = load_coded_tile(codes, extras, tiling.sizes, scoring, sequence, head, rows, BLOCK_D)
        softmax_scale = coded.softmax_scale

    HALF: tl.constexpr = q.dtype.element_ty != tl.float32
    state = softmax_start(rows)
    row_sum = tl.zeros([BLOCK_M], tl.float32)
    accumulator = tl.zeros([BLOCK_M, BLOCK_V], tl.float32)
    # Without this test, ptxas may serialise the products for the sake of an empty loop.
    if walk.steps > 0:
        for step in range(walk.steps):
            block = walk_step(step, walk, mask, summary_at, BLOCK_N)
            key = block.start
            if mask.dense is not None:
                # Loaded before the product, or Triton lays the softmax out like this load.
                tile = blank_mask(mask, BLOCK_M, BLOCK_N)
                if block.reads_mask:
                    tile = load_mask(mask, sequence, head, rows, key, columns)
            in_range = columns < sequence.k_len - key
            if not CODED:
                k_block = advance(k_tile, strides.k, key, ALIGN)
                keys = load_slices(k_block, strides.k, in_range, DIM, PRECISION)
                scores = multiply_slices(queries, keys, PRECISION)
            else:
                scores = multiply_codes(codes, coded, key, columns)
            at = places_of(sequence, mask, head, rows, key + columns, False)
            scores = change_scores(
                scores, scoring, slope, positions - key, columns, FAST_TANH, at, MODS
            )
            if mask.dense is not None:
                if block.reads_mask:
                    scores = apply_mask(scores, tile)
            scores = apply_mask_mod(scores, scoring, at, mask, block.reads_mask, MODS)
            scores = hide_invisible(scores, block, columns, intervals)
            exponent, decay, state = softmax_advance(scores, state, softmax_scale, HALF)
            weights = softmax_weights(scores, exponent, HALF)
            row_sum = row_sum * decay + tl.sum(weights, 1)
            weights = drop(weights, keeps(scoring, hashes, key, columns), scoring)
            if not CODED_VALUES:
                v_block = advance(v_tile, strides.v, key, ALIGN)
                values = load_tile(v_block, in_range, V_DIM, PRECISION)
                weights = round_for(weights.to(values.dtype), PRECISION)
            decays = tl.broadcast(decay[:, None], accumulator)[0]
            if CODED_VALUES:
                accumulator = accumulator * decays + weigh_coded_values(
                    codes, coded, key, columns, scores, exponent, weights, BLOCK_V
                )
            elif HALF:
                accumulator = tl.dot(weights, values, accumulator * decays)
            else:
                # One chain of sums over all keys would lose bits that float32 results show.
                share = tl.dot(weights, values, input_precision=PRECISION)
                accumulator = tl.fma(accumulator, decays, share)

    row_sum = nan_if(faulty, row_sum)
    factor, row_lse = softmax_finish(state, row_sum, softmax_scale, scoring.sinks, head)
    if CODED:
        lacking = lacking_products(codes, coded, row_sum)
        factor, row_lse = factor + lacking * 0, row_lse + lacking * scoring.softmax_scale
    out_tile = point_at(out, strides.out, batch, head, q_start + rows, BLOCK_V, ALIGN)
    boosted = boost(factor, scoring)
    if HALF and not CODED_VALUES:
        boosted = undo_max_rounding(boosted, state, out.dtype.element_ty)
    result = normalise(accumulator, boosted[:, None])
    if CODED_VALUES:
        result = keep_finite(result, out.dtype.element_ty)
    real = inside(out_tile, rows < sequence.q_len, V_DIM)
    tl.store(out_tile, result, real)
    if remainder is not None:
        places = point_at(remainder, strides.out, batch, head, q_start + rows, BLOCK_V, ALIGN)
        tl.store(places, remainder_of(result, result.to(out.dtype.element_ty)), real)
    if lse is not None:
        store_statistics(lse, tiling.lse_strides, sequence, head, rows, row_lse, state, factor)
