"""The gradient of an additive mask or of ALiBi's slopes: the scores' own, summed along some axes.

A program owns one tile of the result, and visits every tile of scores that adds to it. So there
are no atomics, and nothing larger than the result is held.
"""

import triton
import triton.language as tl

from heedful._backends.common.kernels.dense_mask import load_mask
from heedful._backends.common.kernels.dropout import keeps, start_dropout
from heedful._backends.common.kernels.gradients import held_rules, score_gradients
from heedful._backends.common.kernels.operands import load_slices, multiply_slices, point_at
from heedful._backends.common.kernels.scores import load_slope
from heedful._backends.common.kernels.softmax import LOG2_E
from heedful._backends.common.kernels.statistics import load_terms
from heedful._backends.common.kernels.tiles import nan_if, row_offsets, sequence_at
from heedful._backends.common.kernels.visibility import plan_walk
from heedful._backends.triton.kernels.backward import weigh


@triton.jit
def bias_gradient(
    q, d_out, k, v, gradient, d_lse, terms, extras, tiling, strides, shape, repeats,
    DIM: tl.constexpr, V_DIM: tl.constexpr, ALIGN: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_V: tl.constexpr,
    PRECISION: tl.constexpr, FAST_TANH: tl.constexpr,
    SUMS_ROWS: tl.constexpr, SUMS_KEYS: tl.constexpr,
    OF_SLOPES: tl.constexpr, OWN_DELTA: tl.constexpr,
):  # fmt: skip
    """`gradient` is contiguous, of `shape`. `repeats` counts the tiles to sum along each axis.

    `delta` comes from the rounded output, and a slope's gradient multiplies its error by the
    row's mean distance. `OWN_DELTA` takes that out again, since a row's score gradients and its
    sink's must add up to the gradient of `lse`.
    """
    mask, _summary, prefixes, document_starts, document_stops, alibi, sinks, seed = extras[:8]
    sizes, _order, limits, scoring, dropout, mask_strides, _summary_strides, lse_strides = tiling
    rules = (limits, prefixes, document_starts, document_stops)
    tiles = (shape[0], shape[1], tl.cdiv(shape[2], BLOCK_M), tl.cdiv(shape[3], BLOCK_N))
    own = _unravel(tl.program_id(0), tiles)
    columns = tl.arange(0, BLOCK_N)
    sums = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    reach, surplus = tl.zeros([BLOCK_M], tl.float32), tl.zeros([BLOCK_M], tl.float32)
    for visit in range(repeats[0] * repeats[1] * repeats[2] * repeats[3]):
        shift = _unravel(visit, repeats)
        batch, head, block = own[0] + shift[0], own[1] + shift[1], own[3] + shift[3]
        first_row, key = (own[2] + shift[2]) * BLOCK_M, block * BLOCK_N
        sequence, faulty = sequence_at(batch, sizes, extras[8], extras[9])
        sums = nan_if(faulty, sums)
        _batch, q_start, q_len, k_start, k_len = sequence
        if _is_walked(block, first_row, sequence, rules, BLOCK_M, BLOCK_N):
            rows, keys, kv_head = first_row + tl.arange(0, BLOCK_M), key + columns, head // sizes[2]
            bias = ()
            if mask is not None:
                lengths = (q_len, k_len)
                bias = (load_mask(mask, mask_strides, lengths, batch, head, rows, key, columns),)
            places = (batch, head, q_start + rows, rows < q_len)
            queries = _load(q, strides[0], places, DIM, BLOCK_D, ALIGN, PRECISION)
            d_outs = _load(d_out, strides[1], places, V_DIM, BLOCK_V, ALIGN, PRECISION)
            places = (batch, kv_head, k_start + keys, keys < k_len)
            products = multiply_slices(
                queries, _load(k, strides[2], places, DIM, BLOCK_D, ALIGN, PRECISION), PRECISION
            )
            d_weights = multiply_slices(
                d_outs, _load(v, strides[3], places, V_DIM, BLOCK_V, ALIGN, PRECISION), PRECISION
            )
            by_row = load_terms((terms, lse_strides), sequence, head, rows)
            positions, intervals = held_rules(rows, sequence, rules, False)
            setting = (scoring, load_slope(alibi, scoring, batch, head), positions, intervals)
            edge = (key, True, True, True)
            weights = weigh(products, edge, bias, by_row, setting, FAST_TANH, False)[0]
            hashes = start_dropout(seed, batch, head, rows, 0)
            kept = True if seed is None else keeps(hashes, dropout, key, columns)
            d_scores = score_gradients(weights, d_weights, by_row[2][:, None], kept, dropout)
            if OF_SLOPES:
                distances = tl.abs(positions[:, None] - keys[None, :]).to(tl.float32)
                surplus += tl.sum(d_scores, 1)
                d_scores *= -distances
                reach += tl.sum(weights * distances, 1)
            sums += tl.where((rows < q_len)[:, None], d_scores, 0.0)

    if SUMS_ROWS:
        sums = tl.sum(sums, 0, keep_dims=True)
    if SUMS_KEYS:
        sums = tl.sum(sums, 1, keep_dims=True)
    if OWN_DELTA:
        sequence = sequence_at(own[0], sizes, extras[8], extras[9])[0]
        rows = own[2] * BLOCK_M + tl.arange(0, BLOCK_M)
        offsets, real = row_offsets(lse_strides, sequence, own[1], rows), rows < sequence[2]
        if sinks is not None:
            top, log_total, delta = load_terms((terms, lse_strides), sequence, own[1], rows)
            sink = tl.load(sinks + own[1]).to(tl.float32)
            surplus -= tl.exp2((sink - top * scoring[0]) * LOG2_E - log_total) * delta
        if d_lse is not None:
            surplus -= tl.load(d_lse + offsets, real)
        sums += tl.where(real & (reach > 0), reach * surplus, 0.0)[:, None]
    own_rows = (own[2] * BLOCK_M + tl.arange(0, sums.shape[0]))[:, None]
    own_keys = (own[3] * BLOCK_N + tl.arange(0, sums.shape[1]))[None, :]
    starts = ((own[0].to(tl.int64) * shape[1] + own[1]) * shape[2] + own_rows) * shape[3]
    tl.store(gradient + starts + own_keys, sums, (own_rows < shape[2]) & (own_keys < shape[3]))


@triton.jit
def _unravel(index, counts):
    plane = index // counts[3] // counts[2]
    return plane // counts[1], plane % counts[1], index // counts[3] % counts[2], index % counts[3]


@triton.jit
def _is_walked(block, first_row, sequence, rules, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    walk = plan_walk(first_row, first_row + BLOCK_M - 1, sequence, rules, None, BLOCK_N)
    steps, lead_steps, lead_first, first, _full_start, _full_stop = walk
    in_lead = (block >= lead_first) & (block < lead_first + lead_steps)
    in_rest = (block >= first) & (block < first + steps - lead_steps)
    return (first_row < sequence[2]) & (in_lead | in_rest)


@triton.jit
def _load(
    tensor, strides, places,
    DIM: tl.constexpr, WIDTH: tl.constexpr, ALIGN: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    batch, head, tokens, in_range = places
    tile = point_at(tensor, strides, batch, head, tokens, WIDTH, ALIGN)
    return load_slices(tile, strides, in_range, DIM, PRECISION)
