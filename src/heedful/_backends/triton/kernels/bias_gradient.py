"""The gradient of an additive mask or of ALiBi's slopes: the scores' own, summed along some axes.

A program owns one tile of the result, and visits every tile of scores that adds to it. So there
are no atomics, and the scores' gradient is never held whole.
"""

import triton
import triton.language as tl

from heedful._backends.common.kernels.dense_mask import load_mask
from heedful._backends.common.kernels.dropout import keeps, start_dropout
from heedful._backends.common.kernels.gradients import held_intervals, score_gradients
from heedful._backends.common.kernels.mods import places_of
from heedful._backends.common.kernels.operands import load_slices, multiply_slices, point_at
from heedful._backends.common.kernels.scores import Scoring, load_slope
from heedful._backends.common.kernels.softmax import LOG2_E
from heedful._backends.common.kernels.statistics import load_terms
from heedful._backends.common.kernels.tiles import nan_if, row_offsets, sequence_at
from heedful._backends.common.kernels.visibility import Block, Mask, plan_walk
from heedful._backends.common.records import ScoreAxes
from heedful._backends.triton.kernels.backward import Held, weigh
from heedful._runtime.records import record

Axes = record(ScoreAxes)


@triton.jit
def bias_gradient(
    q, d_out, k, v, gradient, d_lse, terms, extras, tiling, strides, shape, all_tiles,
    DIM: tl.constexpr, V_DIM: tl.constexpr, ALIGN: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_V: tl.constexpr,
    PRECISION: tl.constexpr, FAST_TANH: tl.constexpr, MODS: tl.constexpr,
    SUMS_ROWS: tl.constexpr, SUMS_KEYS: tl.constexpr,
    OF_SLOPES: tl.constexpr, OWN_DELTA: tl.constexpr,
):  # fmt: skip
    """`gradient` is contiguous, of `shape`. Where the scores have more tiles than it does along an
    axis, its own take them in turn.

    `delta` comes from the rounded output, and a slope's gradient multiplies its error by the
    row's mean distance. `OWN_DELTA` takes that out again, since a row's score gradients and its
    sink's must add up to the gradient of `lse`.
    """
    mask, scoring = Mask(*extras.mask, *tiling.mask), Scoring(*extras.scoring, *tiling.scoring)
    sizes, lse_strides = tiling.sizes, tiling.lse_strides
    boundaries = extras.cu_seqlens_q, extras.cu_seqlens_k
    tiles = Axes(shape.batch, shape.head, tl.cdiv(shape.row, BLOCK_M), tl.cdiv(shape.key, BLOCK_N))
    origin = _unravel(tl.program_id(0), tiles)
    repeats = Axes(
        tl.cdiv(all_tiles.batch - origin.batch, tiles.batch),
        tl.cdiv(all_tiles.head - origin.head, tiles.head),
        all_tiles.row // tiles.row,
        all_tiles.key // tiles.key,
    )
    columns = tl.arange(0, BLOCK_N)
    sums = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    reach, surplus = tl.zeros([BLOCK_M], tl.float32), tl.zeros([BLOCK_M], tl.float32)
    for visit in range(repeats.batch * repeats.head * repeats.row * repeats.key):
        shift = _unravel(visit, repeats)
        batch = origin.batch + shift.batch * tiles.batch
        head = origin.head + shift.head * tiles.head
        block = origin.key + shift.key
        first_row, key = (origin.row + shift.row) * BLOCK_M, block * BLOCK_N
        sequence, faulty = sequence_at(batch, sizes, *boundaries)
        sums = nan_if(faulty, sums)
        if _is_walked(block, first_row, sequence, mask, BLOCK_M, BLOCK_N):
            rows, keys = first_row + tl.arange(0, BLOCK_M), key + columns
            kv_head = head // sizes.group
            bias = None
            if mask.dense is not None:
                bias = load_mask(mask, sequence, head, rows, key, columns)
            places = (batch, head, sequence.q_start + rows, rows < sequence.q_len)
            queries = _load(q, strides.q, *places, DIM, BLOCK_D, ALIGN, PRECISION)
            d_outs = _load(d_out, strides.d_out, *places, V_DIM, BLOCK_V, ALIGN, PRECISION)
            places = (batch, kv_head, sequence.k_start + keys, keys < sequence.k_len)
            products = multiply_slices(
                queries, _load(k, strides.k, *places, DIM, BLOCK_D, ALIGN, PRECISION), PRECISION
            )
            d_weights = multiply_slices(
                d_outs, _load(v, strides.v, *places, V_DIM, BLOCK_V, ALIGN, PRECISION), PRECISION
            )
            by_row = load_terms(terms, lse_strides, sequence, head, rows)
            positions, intervals = held_intervals(rows, sequence, mask, False)
            held = Held(positions, intervals, load_slope(scoring, batch, head))
            edge = Block(key, True, True, True)
            at = places_of(sequence, mask, head, rows, keys, False)
            weights, _capped = weigh(
                products, edge, bias, by_row, held, at, mask, scoring, FAST_TANH, False, MODS
            )
            kept = keeps(scoring, start_dropout(scoring, batch, head, rows, 0), key, columns)
            d_scores = score_gradients(weights, d_weights, by_row.delta[:, None], kept, scoring)
            if OF_SLOPES:
                distances = tl.abs(positions[:, None] - keys[None, :]).to(tl.float32)
                surplus += tl.sum(d_scores, 1)
                d_scores *= -distances
                reach += tl.sum(weights * distances, 1)
            sums += tl.where((rows < sequence.q_len)[:, None], d_scores, 0.0)

    if SUMS_ROWS:
        sums = tl.sum(sums, 0, keep_dims=True)
    if SUMS_KEYS:
        sums = tl.sum(sums, 1, keep_dims=True)
    if OWN_DELTA:
        sequence, _faulty = sequence_at(origin.batch, sizes, *boundaries)
        rows = origin.row * BLOCK_M + tl.arange(0, BLOCK_M)
        offsets, real = row_offsets(lse_strides, sequence, origin.head, rows), rows < sequence.q_len
        if scoring.sinks is not None:
            by_row = load_terms(terms, lse_strides, sequence, origin.head, rows)
            sink = tl.load(scoring.sinks + origin.head).to(tl.float32)
            gap = sink - by_row.row_max * scoring.softmax_scale
            surplus -= tl.exp2(gap * LOG2_E - by_row.log_sum) * by_row.delta
        if d_lse is not None:
            surplus -= tl.load(d_lse + offsets, real)
        sums += tl.where(real & (reach > 0), reach * surplus, 0.0)[:, None]
    own_rows = (origin.row * BLOCK_M + tl.arange(0, sums.shape[0]))[:, None]
    own_keys = (origin.key * BLOCK_N + tl.arange(0, sums.shape[1]))[None, :]
    plane = origin.batch.to(tl.int64) * shape.head + origin.head
    starts = (plane * shape.row + own_rows) * shape.key
    tl.store(gradient + starts + own_keys, sums, (own_rows < shape.row) & (own_keys < shape.key))


@triton.jit
def _unravel(index, counts):
    rows = index // counts.key
    plane = rows // counts.row
    return Axes(plane // counts.head, plane % counts.head, rows % counts.row, index % counts.key)


@triton.jit
def _is_walked(block, first_row, sequence, mask, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    walk = plan_walk(first_row, first_row + BLOCK_M - 1, sequence, mask, None, BLOCK_N)
    in_lead = (block >= walk.lead_first_block) & (block < walk.lead_first_block + walk.lead_steps)
    stop = walk.first_block + walk.steps - walk.lead_steps
    in_rest = (block >= walk.first_block) & (block < stop)
    return (first_row < sequence.q_len) & (in_lead | in_rest)


@triton.jit
def _load(
    tensor, strides, batch, head, tokens, in_range,
    DIM: tl.constexpr, WIDTH: tl.constexpr, ALIGN: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    tile = point_at(tensor, strides, batch, head, tokens, WIDTH, ALIGN)
    return load_slices(tile, strides, in_range, DIM, PRECISION)
