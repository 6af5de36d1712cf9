"""A backward pass in plain Triton: one program for each held tile.

`common.kernels.gradients` explains the passes. Each writes only its own tile, so its bits never
vary, unless a pass by keys also adds its shares to the sums of dQ.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from heedful._backends.common.kernels.dense_mask import (
    apply_mask,
    blank_mask,
    load_mask,
    summary_offset,
)
from heedful._backends.common.kernels.dropout import boost, drop, keeps, start_dropout
from heedful._backends.common.kernels.gradients import (
    along_rows,
    held_intervals,
    rows_first,
    score_gradients,
    zero_unseeing,
)
from heedful._backends.common.kernels.mods import (
    apply_mask_mod,
    apply_score_mod,
    places_of,
    through_score_mod,
)
from heedful._backends.common.kernels.operands import (
    advance,
    inside,
    load_slices,
    multiply_slices,
    point_at,
    round_for,
)
from heedful._backends.common.kernels.scores import (
    Scoring,
    bias_scores,
    cap_scores,
    load_slope,
    through_cap,
)
from heedful._backends.common.kernels.softmax import LOG2_E
from heedful._backends.common.kernels.statistics import RowTerms, load_terms
from heedful._backends.common.kernels.tiles import locate_tile, nan_if, row_offsets
from heedful._backends.common.kernels.visibility import (
    Mask,
    hide_invisible,
    plan_key_walk,
    plan_walk,
    segment_of,
    walk_step,
)
from heedful._runtime.records import record


@record
class Held(NamedTuple):
    """What a tile's tokens keep for the walk of one head."""

    positions: tl.tensor
    intervals: Any
    slope: tl.tensor


@triton.jit
def portable_backward(
    held, held_v, walked, walked_v, d_held, d_held_v, d_tables, d_q_sums, terms, extras,
    tiling, strides, group_heads, scale,
    DIM: tl.constexpr, V_DIM: tl.constexpr, ALIGN: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_V: tl.constexpr,
    PRECISION: tl.constexpr, FAST_TANH: tl.constexpr, BY_KEYS: tl.constexpr, MODS: tl.constexpr,
    SUMS_WIDTH: tl.constexpr,
):  # fmt: skip
    """By keys, a tile serves the `group_heads` query heads of its head group in turn."""
    mask, scoring = Mask(*extras.mask, *tiling.mask), Scoring(*extras.scoring, *tiling.scoring)
    tile = tiling.order.tiles - 1 - tl.program_id(0) if BY_KEYS else tl.program_id(0)
    sequence, head_group, first, faulty = locate_tile(
        tile, tiling.sizes, tiling.order, extras.cu_seqlens_q, extras.cu_seqlens_k
    )
    if first >= sequence.q_len:
        return
    batch, natural, lse_strides = sequence.batch, rows_first(sequence, BY_KEYS), tiling.lse_strides
    tokens, columns = first + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
    summary_at = summary_offset(mask, sequence, head_group, first // BLOCK_M)
    if BY_KEYS:
        walk = plan_key_walk(tokens, natural, mask, summary_at, BLOCK_N)
    else:
        walk = plan_walk(first, first + BLOCK_M - 1, natural, mask, summary_at, BLOCK_N)
    walk = segment_of(walk, tiling.order.segment)
    positions, intervals = held_intervals(tokens, sequence, mask, BY_KEYS)

    held_head = head_group // tiling.sizes.group if BY_KEYS else head_group
    at, real = sequence.q_start + tokens, tokens < sequence.q_len
    own_tile = point_at(held, strides.held, batch, held_head, at, BLOCK_D, ALIGN)
    own = load_slices(own_tile, strides.held, real, DIM, PRECISION)
    own_tile = point_at(held_v, strides.held_v, batch, held_head, at, BLOCK_V, ALIGN)
    own_v = load_slices(own_tile, strides.held_v, real, V_DIM, PRECISION)
    sums, v_sums = zero_slices(own), zero_slices(own_v)
    table_sums = None
    if d_tables is not None:
        table_sums = d_tables + 1
        if faulty:
            tl.store(d_tables, float("nan"))

    for member in range(group_heads if BY_KEYS else 1):
        head = head_group * group_heads + member
        walked_head = head if BY_KEYS else head // tiling.sizes.group
        others = sequence.k_start + columns
        other_tile = point_at(walked, strides.walked, batch, walked_head, others, BLOCK_D, ALIGN)
        v_tile = point_at(walked_v, strides.walked_v, batch, walked_head, others, BLOCK_V, ALIGN)
        setting = Held(positions, intervals, load_slope(scoring, batch, head))
        hashes = start_dropout(scoring, batch, head, tokens, BY_KEYS)
        if not BY_KEYS:
            rows = load_terms(terms, lse_strides, natural, head, tokens)
        # Without this test, ptxas may serialise the products for the sake of an empty loop.
        if walk.steps > 0:
            for step in range(walk.steps):
                block = walk_step(step, walk, mask, summary_at, BLOCK_N)
                start = block.start
                bias = None
                if mask.dense is not None:
                    bias = _load_bias(mask, natural, head, first, block, BLOCK_M, BLOCK_N, BY_KEYS)
                in_range = columns < sequence.k_len - start
                other = advance(other_tile, strides.walked, start, ALIGN)
                other = load_slices(other, strides.walked, in_range, DIM, PRECISION)
                other_v = advance(v_tile, strides.walked_v, start, ALIGN)
                other_v = load_slices(other_v, strides.walked_v, in_range, V_DIM, PRECISION)
                if BY_KEYS:
                    rows = _load_by_column(terms, lse_strides, natural, head, start, columns)
                products = multiply_slices(own, other, PRECISION)
                places = places_of(natural, mask, head, tokens, start + columns, BY_KEYS)
                weights, capped = weigh(
                    products, block, bias, rows, setting, places, mask, scoring,
                    FAST_TANH, BY_KEYS, MODS,
                )  # fmt: skip
                kept = keeps(scoring, hashes, start, columns)
                if d_held_v is not None:
                    v_sums = add_products(v_sums, drop(weights, kept, scoring), other_v, PRECISION)
                if d_held is not None:
                    d_weights = multiply_slices(own_v, other_v, PRECISION)
                    deltas = along_rows(rows.delta, BY_KEYS)
                    d_scores = score_gradients(weights, d_weights, deltas, kept, scoring)
                    d_scores = through_score_mod(
                        d_scores, capped, scoring, places, table_sums, real, MODS
                    )
                    d_scores = through_cap(d_scores, capped, scoring)
                    sums = add_products(sums, d_scores, other, PRECISION)
                    if d_q_sums is not None:
                        flat = row_offsets(lse_strides, natural, head, start + columns)
                        starts = d_q_sums + flat * SUMS_WIDTH
                        _add_d_queries(starts, in_range, d_scores, own, DIM, PRECISION)

    if d_held is not None:
        results = point_at(d_held, strides.d_held, batch, head_group, at, BLOCK_D, ALIGN)
        log_sum = None
        if not BY_KEYS:
            log_sum = load_terms(terms, lse_strides, natural, head_group, tokens).log_sum
        store_slices(results, sums, nan_if(faulty, scale), log_sum, real, DIM)
    if d_held_v is not None:
        results = point_at(d_held_v, strides.d_held_v, batch, head_group, at, BLOCK_V, ALIGN)
        store_slices(results, v_sums, nan_if(faulty, boost(1.0, scoring)), None, real, V_DIM)


@triton.jit
def weigh(
    products, block, bias, rows, held, places, mask, scoring,
    FAST_TANH: tl.constexpr, BY_KEYS: tl.constexpr, MODS: tl.constexpr,
):  # fmt: skip
    """A block's weights as the forward pass had them, and what `through_cap` takes."""
    columns = tl.arange(0, products.shape[1])
    capped = cap_scores(products, scoring, FAST_TANH)
    scores = apply_score_mod(capped, scoring, places, MODS)
    scores = bias_scores(scores, scoring, held.slope, held.positions - block.start, columns)
    if bias is not None:
        if block.reads_mask:
            scores = apply_mask(scores, bias)
    scores = apply_mask_mod(scores, scoring, places, mask, block.reads_mask, MODS)
    scores = hide_invisible(scores, block, columns, held.intervals)
    scores -= along_rows(rows.row_max, BY_KEYS)
    gain = scoring.softmax_scale * LOG2_E
    return tl.exp2(scores * gain - along_rows(rows.log_sum, BY_KEYS)), capped


@triton.jit
def _add_d_queries(starts, real, d_scores, keys, DIM: tl.constexpr, PRECISION: tl.constexpr):
    SLICE: tl.constexpr = keys[0].shape[1]
    left = round_for(d_scores.to(keys[0].dtype), PRECISION).T
    tile = starts[:, None] + tl.arange(0, SLICE)[None, :]
    for index in tl.static_range(len(keys)):
        share = tl.dot(left, keys[index], input_precision=PRECISION)
        wanted = inside(tile, real, DIM - index * SLICE)
        tl.atomic_add(tile + index * SLICE, share, wanted, sem="relaxed")


@triton.jit
def _load_by_column(terms, strides, sequence, head, first, rows):
    """`load_terms` as one tile. As vectors, every thread would copy all that it reads."""
    starts = terms + tl.minimum(tl.arange(0, 4), 2)[None, :] * strides.plane
    starts += row_offsets(strides, sequence, head, first)
    tile = tl.load(starts + rows[:, None], (rows < sequence.q_len - first)[:, None], other=0.0)
    even, odd = tl.split(tile.reshape([rows.shape[0], 2, 2]))
    delta, log_sum = tl.split(even)
    row_max, _again = tl.split(odd)
    return RowTerms(row_max, log_sum, delta)


@triton.jit
def _load_bias(
    mask, sequence, head, first, block,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BY_KEYS: tl.constexpr,
):  # fmt: skip
    """Call it before the product, or Triton lays the softmax out like this load."""
    tokens, columns = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
    tile = blank_mask(mask, BLOCK_N, BLOCK_M).T if BY_KEYS else blank_mask(mask, BLOCK_M, BLOCK_N)
    if block.reads_mask:
        if BY_KEYS:
            tile = load_mask(mask, sequence, head, block.start + columns, first, tokens).T
        else:
            tile = load_mask(mask, sequence, head, first + tokens, block.start, columns)
    return tile


@triton.jit
def zero_slices(slices):
    zeros = ()
    for index in tl.static_range(len(slices)):
        zeros += (tl.zeros(slices[index].shape, tl.float32),)
    return zeros


@triton.jit
def add_products(sums, left, slices, PRECISION: tl.constexpr):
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
def store_slices(tile, sums, factor, log_sum, token_in_range, DIM: tl.constexpr):
    WIDTH: tl.constexpr = tile.shape[1]
    for index in tl.static_range(len(sums)):
        real = inside(tile, token_in_range, DIM - index * WIDTH)
        result = sums[index] if log_sum is None else zero_unseeing(sums[index], log_sum)
        tl.store(tile + index * WIDTH, result * factor, real)
