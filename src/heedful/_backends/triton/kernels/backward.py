"""A backward pass in plain Triton: one program for each held tile.

`shared.gradients` explains the passes. Each writes only its own tile, so its bits never vary.
"""

import triton
import triton.language as tl

from heedful._backends.common.kernels.dense_mask import apply_mask, load_mask, summary_offset
from heedful._backends.common.kernels.dropout import keeps, start_dropout
from heedful._backends.common.kernels.gradients import (
    along_rows,
    held_rules,
    rows_first,
    score_gradients,
    through_cap,
    zero_unseeing,
)
from heedful._backends.common.kernels.operands import (
    advance,
    inside,
    load_slices,
    multiply_slices,
    point_at,
    round_for,
)
from heedful._backends.common.kernels.scores import bias_scores, cap_scores, load_slope
from heedful._backends.common.kernels.softmax import LOG2_E
from heedful._backends.common.kernels.statistics import load_terms
from heedful._backends.common.kernels.tiles import locate_tile, nan_if, row_offsets
from heedful._backends.common.kernels.visibility import (
    hide_invisible,
    plan_key_walk,
    plan_walk,
    segment_of,
    walk_step,
)


@triton.jit
def portable_backward(
    held, held_v, walked, walked_v, d_held, d_held_v, terms, extras,
    tiling, strides, span, scale,
    DIM: tl.constexpr, V_DIM: tl.constexpr, ALIGN: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_V: tl.constexpr,
    PRECISION: tl.constexpr, FAST_TANH: tl.constexpr, BY_KEYS: tl.constexpr,
):  # fmt: skip
    """By keys, a tile serves `span` query heads in turn."""
    mask, summary, prefixes, document_starts, document_stops, alibi, _sinks, seed = extras[:8]
    sizes, order, limits, scoring, dropout, mask_strides, summary_strides, lse_strides = tiling
    tile = order[3] - 1 - tl.program_id(0) if BY_KEYS else tl.program_id(0)
    sequence, unit, first, faulty = locate_tile(tile, sizes, order, extras[8], extras[9])
    batch, held_start, held_len, walked_start, walked_len = sequence
    if first >= held_len:
        return
    rules = (limits, prefixes, document_starts, document_stops)
    tokens, columns = first + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
    if summary is not None:
        summary += summary_offset(summary_strides, sequence, unit, first // BLOCK_M)
    if BY_KEYS:
        walk = plan_key_walk(tokens, sequence, rules, summary, BLOCK_N)
    else:
        walk = plan_walk(first, first + BLOCK_M - 1, sequence, rules, summary, BLOCK_N)
    walk = segment_of(walk, order)
    positions, intervals = held_rules(tokens, sequence, rules, BY_KEYS)
    by_row, natural = (terms, lse_strides), rows_first(sequence, BY_KEYS)

    held_head = unit // sizes[2] if BY_KEYS else unit
    at, real = held_start + tokens, tokens < held_len
    own = point_at(held, strides[0], batch, held_head, at, BLOCK_D, ALIGN)
    own = load_slices(own, strides[0], real, DIM, PRECISION)
    own_v = point_at(held_v, strides[1], batch, held_head, at, BLOCK_V, ALIGN)
    own_v = load_slices(own_v, strides[1], real, V_DIM, PRECISION)
    sums, v_sums = _zeros_like(own), _zeros_like(own_v)

    for member in range(span if BY_KEYS else 1):
        head = unit * span + member
        walked_head = head if BY_KEYS else head // sizes[2]
        others = walked_start + columns
        other_tile = point_at(walked, strides[2], batch, walked_head, others, BLOCK_D, ALIGN)
        v_tile = point_at(walked_v, strides[3], batch, walked_head, others, BLOCK_V, ALIGN)
        setting = (scoring, load_slope(alibi, scoring, batch, head), positions, intervals)
        hashes = start_dropout(seed, batch, head, tokens, BY_KEYS)
        if not BY_KEYS:
            rows = load_terms(by_row, natural, head, tokens)
        # Without this test, ptxas may serialise the products for the sake of an empty loop.
        if walk[0] > 0:
            for step in range(walk[0]):
                block = walk_step(step, walk, rules, summary, BLOCK_N)
                start = block[0]
                dense = (mask, mask_strides, natural, head)
                bias = _load_bias(dense, first, block, BLOCK_M, BLOCK_N, BY_KEYS)
                in_range = columns < walked_len - start
                other = advance(other_tile, strides[2], start, ALIGN)
                other = load_slices(other, strides[2], in_range, DIM, PRECISION)
                other_v = advance(v_tile, strides[3], start, ALIGN)
                other_v = load_slices(other_v, strides[3], in_range, V_DIM, PRECISION)
                if BY_KEYS:
                    rows = _load_by_column(by_row, natural, head, start, columns)
                products = multiply_slices(own, other, PRECISION)
                weights, capped = weigh(products, block, bias, rows, setting, FAST_TANH, BY_KEYS)
                kept = True if seed is None else keeps(hashes, dropout, start, columns)
                if d_held_v is not None:
                    shares = weights if seed is None else tl.where(kept, weights, 0.0)
                    v_sums = _add_products(v_sums, shares, other_v, PRECISION)
                if d_held is not None:
                    d_weights = multiply_slices(own_v, other_v, PRECISION)
                    deltas = along_rows(rows[2], BY_KEYS)
                    d_scores = score_gradients(weights, d_weights, deltas, kept, dropout)
                    sums = _add_products(
                        sums, through_cap(d_scores, capped, scoring), other, PRECISION
                    )

    if d_held is not None:
        results = point_at(d_held, strides[4], batch, unit, at, BLOCK_D, ALIGN)
        log_total = None if BY_KEYS else load_terms(by_row, natural, unit, tokens)[1]
        _store_slices(results, sums, nan_if(faulty, scale), log_total, real, DIM)
    if d_held_v is not None:
        results = point_at(d_held_v, strides[5], batch, unit, at, BLOCK_V, ALIGN)
        boost = nan_if(faulty, 1.0 if seed is None else dropout[1])
        _store_slices(results, v_sums, boost, None, real, V_DIM)


@triton.jit
def weigh(products, block, bias, rows, setting, FAST_TANH: tl.constexpr, BY_KEYS: tl.constexpr):
    """A block's weights as the forward pass had them, and what `through_cap` takes."""
    scoring, slope, positions, intervals = setting
    top, log_total, _delta = rows
    columns = tl.arange(0, products.shape[1])
    capped = cap_scores(products, scoring, FAST_TANH)
    scores = bias_scores(capped, scoring, slope, positions - block[0], columns)
    if len(bias) > 0:
        if block[3]:
            scores = apply_mask(scores, bias[0])
    scores = hide_invisible(scores, block, columns, intervals) - along_rows(top, BY_KEYS)
    return tl.exp2(scores * (scoring[0] * LOG2_E) - along_rows(log_total, BY_KEYS)), capped


@triton.jit
def _load_by_column(by_row, sequence, head, first, rows):
    """`load_terms` as one tile. As vectors, every thread would copy all that it reads."""
    terms, strides = by_row
    starts = terms + tl.minimum(tl.arange(0, 4), 2)[None, :] * strides[3]
    starts += row_offsets(strides, sequence, head, first)
    tile = tl.load(starts + rows[:, None], (rows < sequence[2] - first)[:, None], other=0.0)
    even, odd = tl.split(tile.reshape([rows.shape[0], 2, 2]))
    delta, log_total = tl.split(even)
    return tl.split(odd)[0], log_total, delta


@triton.jit
def _load_bias(
    dense, first, block, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BY_KEYS: tl.constexpr
):
    """The mask's tile, in a tuple that is empty without a mask."""
    mask, strides, sequence, head = dense
    bias = ()
    if mask is not None:
        batch, shape = sequence[0], (sequence[2], sequence[4])
        tokens, columns = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
        # Loaded before the product, or Triton lays the softmax out like this load.
        tile = tl.zeros([BLOCK_M, BLOCK_N], mask.dtype.element_ty)
        if block[3]:
            if BY_KEYS:
                rows = block[0] + columns
                tile = load_mask(mask, strides, shape, batch, head, rows, first, tokens).T
            else:
                rows = first + tokens
                tile = load_mask(mask, strides, shape, batch, head, rows, block[0], columns)
        bias = (tile,)
    return bias


@triton.jit
def _zeros_like(slices):
    zeros = ()
    for index in tl.static_range(len(slices)):
        zeros += (tl.zeros(slices[index].shape, tl.float32),)
    return zeros


@triton.jit
def _add_products(sums, left, slices, PRECISION: tl.constexpr):
    left = round_for(left.to(slices[0].dtype), PRECISION)
    results = ()
    for index in tl.static_range(len(slices)):
        if left.dtype != tl.float32:
            results += (tl.dot(left, slices[index], sums[index]),)
        else:
            # One chain of sums would lose bits, and Triton makes one of a plain addition.
            share = tl.dot(left, slices[index], input_precision=PRECISION)
            results += (tl.fma(share, tl.full(share.shape, 1.0, tl.float32), sums[index]),)
    return results


@triton.jit
def _store_slices(tile, sums, factor, log_total, token_in_range, DIM: tl.constexpr):
    WIDTH: tl.constexpr = tile.shape[1]
    for index in tl.static_range(len(sums)):
        real = inside(tile, token_in_range, DIM - index * WIDTH)
        result = sums[index] if log_total is None else zero_unseeing(sums[index], log_total)
        tl.store(tile + index * WIDTH, result * factor, real)
