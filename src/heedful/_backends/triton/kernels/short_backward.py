"""The whole backward pass in one launch, for rows whose keys all fit in one block.

A program then sees each of its rows whole. It finds `delta` from the weights and finishes dQ at
once, so nothing but the inputs and the gradients crosses memory.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from heedful._backends.common.kernels.dense_mask import load_mask
from heedful._backends.common.kernels.dropout import boost, drop, keeps, start_dropout
from heedful._backends.common.kernels.operands import (
    load_slices,
    multiply_slices,
    point_at,
)
from heedful._backends.common.kernels.overlap import wait_for_previous_kernel
from heedful._backends.common.kernels.scores import Scoring, load_slope, through_cap
from heedful._backends.common.kernels.statistics import load_terms
from heedful._backends.common.kernels.tiles import Sequence
from heedful._backends.common.kernels.visibility import (
    Block,
    Intervals,
    Mask,
    row_positions,
    visible_keys,
)
from heedful._backends.triton.kernels.backward import (
    Held,
    add_products,
    store_slices,
    weigh,
    zero_slices,
)
from heedful._runtime.records import record


@record
class Call(NamedTuple):
    """What each block of rows needs."""

    q: Any
    d_out: Any
    d_q: Any
    statistics: Any
    lse_strides: Any
    strides: Any
    scale: Any


@triton.jit
def short_backward(
    q, k, v, d_out, d_q, d_k, d_v, d_mask, statistics, extras, tiling, strides, shares, scale,
    CONFIG: tl.constexpr,
):  # fmt: skip
    """A program serves one KV head, of every `shares.runs`-th item or for some of an item's rows.

    In the first case it sums a shared mask's gradient over its items. In the second it leaves its
    own part of dK and dV, as a head of those.
    """
    mask, scoring = Mask(*extras.mask, *tiling.mask), Scoring(*extras.scoring, *tiling.scoring)
    M: tl.constexpr = CONFIG.block_m
    N: tl.constexpr = CONFIG.block_n
    sizes = tiling.sizes
    call = Call(q, d_out, d_q, statistics, tiling.lse_strides, strides, scale)
    lanes = sizes.heads // sizes.group * shares.parts
    run, lane = tl.program_id(0) // lanes, tl.program_id(0) % lanes
    kv_head, zero = lane // shares.parts, run * 0
    sequence = Sequence(run, 0, sizes.q_len, 0, sizes.k_len)
    wait_for_previous_kernel(CONFIG.overlaps)

    if CONFIG.walks_items:
        if CONFIG.shares_mask:
            shared = _load_bias(mask, sequence, kv_head, zero, CONFIG)
            mask_sums = tl.zeros([M, N], tl.float32)
        for earlier in range(0, sizes.batch - run, shares.runs):
            item = run + earlier
            own = Sequence(item, 0, sizes.q_len, 0, sizes.k_len)
            bias = None
            if CONFIG.shares_mask:
                bias = shared
            elif mask.dense is not None:
                bias = _load_bias(mask, own, kv_head, zero, CONFIG)
            keys, values = _load_keys(k, v, strides, own, kv_head, CONFIG)
            sums, v_sums, d_scores = _differentiate(
                call, mask, scoring, own, kv_head, zero, keys, values, bias,
                zero_slices(keys), zero_slices(values), CONFIG,
            )  # fmt: skip
            _store_keys(d_k, d_v, call, scoring, own, lane, sums, v_sums, CONFIG)
            if d_mask is not None:
                if CONFIG.shares_mask:
                    mask_sums += d_scores
                else:
                    _store_scores(d_mask, d_scores, sizes, item, kv_head, zero, CONFIG)
        if d_mask is not None and CONFIG.shares_mask:
            _store_scores(d_mask, mask_sums, sizes, run, kv_head, zero, CONFIG)
    else:
        keys, values = _load_keys(k, v, strides, sequence, kv_head, CONFIG)
        sums, v_sums = zero_slices(keys), zero_slices(values)
        blocks = tl.cdiv(sizes.q_len, CONFIG.block_m)
        for step in range(lane % shares.parts, blocks * sizes.group, shares.parts):
            head, first = kv_head * sizes.group + step // blocks, (zero + step) % blocks * M
            bias = None
            if mask.dense is not None:
                bias = _load_bias(mask, sequence, head, first, CONFIG)
            sums, v_sums, d_scores = _differentiate(
                call, mask, scoring, sequence, head, first, keys, values, bias, sums, v_sums, CONFIG
            )
            if d_mask is not None:
                _store_scores(d_mask, d_scores, sizes, run, head, first, CONFIG)
        _store_keys(d_k, d_v, call, scoring, sequence, lane, sums, v_sums, CONFIG)


@triton.jit
def _differentiate(
    call, mask, scoring, sequence, head, first, keys, values, bias, sums, v_sums,
    CONFIG: tl.constexpr,
):  # fmt: skip
    """Store a block's dQ, and return the sums of dK and dV, and the scores' gradients."""
    PRECISION: tl.constexpr = CONFIG.precision
    ALIGN: tl.constexpr = CONFIG.align
    batch, strides = sequence.batch, call.strides
    rows, columns = first + tl.arange(0, CONFIG.block_m), tl.arange(0, CONFIG.block_n)
    real = rows < sequence.q_len
    tile = point_at(call.q, strides.q, batch, head, rows, CONFIG.block_d, ALIGN)
    queries = load_slices(tile, strides.q, real, CONFIG.dim, PRECISION)
    tile = point_at(call.d_out, strides.d_out, batch, head, rows, CONFIG.block_v, ALIGN)
    d_outs = load_slices(tile, strides.d_out, real, CONFIG.v_dim, PRECISION)

    terms = load_terms(call.statistics, call.lse_strides, sequence, head, rows)
    seen = visible_keys(rows, sequence, mask)
    # Rows past the end have no statistics, so they must see nothing.
    intervals = Intervals(seen.start, tl.where(real, seen.stop, 0), seen.lead_start, seen.lead_stop)
    products = multiply_slices(queries, keys, PRECISION)
    d_weights = multiply_slices(d_outs, values, PRECISION)
    held = Held(row_positions(rows, sequence, mask), intervals, load_slope(scoring, batch, head))
    block = Block(first * 0, CONFIG.cuts_below, True, True)
    weights, capped = weigh(
        products, block, bias, terms, held, None, mask, scoring, CONFIG.fast_tanh, False, None
    )
    kept = keeps(scoring, start_dropout(scoring, batch, head, rows, 0), block.start, columns)
    d_weights = drop(boost(d_weights, scoring), kept, scoring)
    d_scores = weights * (d_weights - tl.sum(weights * d_weights, 1)[:, None])

    DTYPE: tl.constexpr = keys[0].dtype
    d_products = through_cap(d_scores, capped, scoring).to(DTYPE)
    v_sums = add_products(v_sums, drop(weights, kept, scoring).to(DTYPE).T, d_outs, PRECISION)
    sums = add_products(sums, d_products.T, queries, PRECISION)
    d_queries = add_products(zero_slices(queries), d_products, keys, PRECISION)
    tile = point_at(call.d_q, strides.d_q, batch, head, rows, CONFIG.block_d, ALIGN)
    store_slices(tile, d_queries, call.scale, terms.log_sum, real, CONFIG.dim)
    return sums, v_sums, d_scores


@triton.jit
def _load_keys(k, v, strides, sequence, head, CONFIG: tl.constexpr):
    PRECISION: tl.constexpr = CONFIG.precision
    tokens = tl.arange(0, CONFIG.block_n)
    real, batch = tokens < sequence.k_len, sequence.batch
    k_tile = point_at(k, strides.k, batch, head, tokens, CONFIG.block_d, CONFIG.align)
    v_tile = point_at(v, strides.v, batch, head, tokens, CONFIG.block_v, CONFIG.align)
    return (
        load_slices(k_tile, strides.k, real, CONFIG.dim, PRECISION),
        load_slices(v_tile, strides.v, real, CONFIG.v_dim, PRECISION),
    )


@triton.jit
def _store_keys(d_k, d_v, call, scoring, sequence, head, sums, v_sums, CONFIG: tl.constexpr):
    tokens, strides = tl.arange(0, CONFIG.block_n), call.strides
    real, batch = tokens < sequence.k_len, sequence.batch
    tile = point_at(d_k, strides.d_k, batch, head, tokens, CONFIG.block_d, CONFIG.align)
    store_slices(tile, sums, call.scale, None, real, CONFIG.dim)
    tile = point_at(d_v, strides.d_v, batch, head, tokens, CONFIG.block_v, CONFIG.align)
    store_slices(tile, v_sums, boost(1.0, scoring), None, real, CONFIG.v_dim)


@triton.jit
def _load_bias(mask, sequence, head, first, CONFIG: tl.constexpr):
    rows, columns = first + tl.arange(0, CONFIG.block_m), tl.arange(0, CONFIG.block_n)
    return load_mask(mask, sequence, head, rows, first * 0, columns)


@triton.jit
def _store_scores(d_mask, tile, sizes, item, head, first, CONFIG: tl.constexpr):
    """`d_mask` is contiguous."""
    rows = (first + tl.arange(0, CONFIG.block_m))[:, None]
    keys = tl.arange(0, CONFIG.block_n)[None, :]
    plane = d_mask + (item.to(tl.int64) * sizes.heads + head) * sizes.q_len * sizes.k_len
    real = (rows < sizes.q_len) & (keys < sizes.k_len)
    tl.store(plane + rows.to(tl.int64) * sizes.k_len + keys, tile, real)
