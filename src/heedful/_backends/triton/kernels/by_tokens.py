"""The backward pass for `indices` and for very wide heads: one program for a token's heads.

Tokens share no keys, so dK and dV are added up by atomics. A first walk finds each row's softmax
and `delta` anew, so the pass needs nothing of the forward one, and no rounding of that.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from heedful._backends.common.kernels.indices import Chosen, find_chosen
from heedful._backends.common.kernels.operands import inside, load_slices, multiply_slices, point_at
from heedful._backends.common.kernels.scores import Scoring, cap_scores, through_cap
from heedful._backends.common.kernels.softmax import (
    LOG2_E,
    anchor_of,
    softmax_advance,
    softmax_finish,
    softmax_start,
    softmax_weights,
)
from heedful._backends.common.kernels.tile_scores import Tile, locate_rows, row_rules, score_slots
from heedful._backends.common.kernels.tiles import Sequence, nan_if
from heedful._backends.common.kernels.visibility import Mask, visible_keys
from heedful._runtime.records import record


@record
class Held(NamedTuple):
    """What a program keeps through both walks."""

    tile: tl.tuple
    token: tl.tensor
    is_own: tl.tensor  # by row; the others are the next token's
    rules: tl.tuple
    q: tl.tuple  # in slices
    d_out: tl.tuple
    stop: tl.tensor  # of the walk


@record
class Block(NamedTuple):
    chosen: tl.tuple
    keys: tl.tuple
    products: tl.tensor
    scores: tl.tensor
    d_weights: tl.tensor


@triton.jit
def backward_by_tokens(
    q, k, v, d_out, d_q, d_k, d_v, deltas, packing, masks, scores, scalars, CONFIG: tl.constexpr
):
    """`deltas` comes holding minus the gradient of `lse`."""
    M: tl.constexpr = CONFIG.block_m
    N: tl.constexpr = CONFIG.block_n
    W: tl.constexpr = CONFIG.slice_width
    ALIGN: tl.constexpr = CONFIG.align
    EXACT: tl.constexpr = CONFIG.precision
    HEAD_BLOCKS: tl.constexpr = (CONFIG.group + M - 1) // M
    mask, scoring = Mask(*masks, *scalars.mask), Scoring(*scores, *scalars.scoring)
    strides, program = scalars.strides, tl.program_id(0)
    kv_head = program // HEAD_BLOCKS % CONFIG.kv_heads
    place = program // (HEAD_BLOCKS * CONFIG.kv_heads)
    item, place = place // scalars.q_tokens, place % scalars.q_tokens
    sequence = sequence_of(packing, item, place, scalars)
    token = place - sequence.q_start
    if token >= sequence.q_len:
        return

    tile = Tile(sequence, item, kv_head, token * CONFIG.group + program % HEAD_BLOCKS * M)
    rows, columns = tl.arange(0, M), tl.arange(0, N)
    heads, tokens = locate_rows(tile, rows, CONFIG.group)
    is_own = tokens == token
    q_tile = point_at(q, strides.q, item, heads, place, W, ALIGN)
    d_out_tile = point_at(d_out, strides.d_out, item, heads, place, W, ALIGN)
    if mask.indices is None:
        seen = visible_keys(token, sequence, mask)
        start, stop = (
            tl.where(seen.lead_stop > seen.lead_start, seen.lead_start, seen.start),
            seen.stop,
        )
    else:
        start, stop = token * 0, mask.chosen * CONFIG.index_block
    held = Held(
        tile, token, is_own, row_rules(tile, mask, scoring, rows, sequence.k_len, CONFIG.group),
        load_slices(q_tile, strides.q, is_own, CONFIG.dim, EXACT),
        load_slices(d_out_tile, strides.d_out, is_own, CONFIG.v_dim, EXACT), stop,
    )  # fmt: skip

    state, wrong = softmax_start(rows), columns < 0
    row_sum, delta = tl.zeros([M], tl.float32), tl.zeros([M], tl.float32)
    for first in range(start, stop, N):
        block = _score(k, v, strides, held, first, mask, scoring, CONFIG)
        wrong |= block.chosen.wrong
        exponent, decay, state = softmax_advance(block.scores, state, scoring.softmax_scale, False)
        weights = softmax_weights(block.scores, exponent, False)
        row_sum = row_sum * decay + tl.sum(weights, 1)
        delta = delta * decay + tl.sum(tl.where(weights == 0, 0.0, weights * block.d_weights), 1)
    faulty = tl.max(wrong.to(tl.int32), 0) != 0
    row_sum = nan_if(faulty, row_sum)
    factor, _lse = softmax_finish(state, row_sum, scoring.softmax_scale, scoring.sinks, heads)
    by_head = item.to(tl.int64) * (CONFIG.kv_heads * CONFIG.group) + heads
    own_deltas = deltas + by_head * scalars.q_tokens + place
    delta = delta * factor + tl.load(own_deltas, is_own, other=0.0)
    tl.debug_barrier()  # several threads may hold a row, and all must have read its entry
    tl.store(own_deltas, delta, is_own)

    sums = ()
    for _ in tl.static_range(len(held.q)):
        sums += (tl.zeros([M, W], tl.float32),)
    for first in range(start, stop, N):
        block = _score(k, v, strides, held, first, mask, scoring, CONFIG)
        exponents = (block.scores - anchor_of(state.row_max)[:, None]) * (
            scoring.softmax_scale * LOG2_E
        )
        is_seen = block.scores != float("-inf")
        weights = tl.where(is_seen, tl.exp2(exponents) * factor[:, None], 0.0)
        d_scores = weights * (block.d_weights - delta[:, None])
        d_scores = through_cap(
            d_scores, cap_scores(block.products, scoring, CONFIG.fast_tanh), scoring
        )
        d_scores = tl.where(is_seen, d_scores, 0.0).to(q.dtype.element_ty)
        weights = weights.to(q.dtype.element_ty)
        slots, live = sequence.k_start + block.chosen.slots, block.chosen.live
        if d_v is not None:
            targets = point_at(d_v, strides.d_v, item, kv_head, slots, W, ALIGN)
            _add_shares(targets, live, weights, held.d_out, 1.0, CONFIG.v_dim, EXACT)
        if d_k is not None:
            targets = point_at(d_k, strides.d_k, item, kv_head, slots, W, ALIGN)
            _add_shares(targets, live, d_scores, held.q, scalars.scale, CONFIG.dim, EXACT)
        added = ()
        for index in tl.static_range(len(sums)):
            added += (sums[index] + tl.dot(d_scores, block.keys[index], input_precision=EXACT),)
        sums = added

    d_q_tile = point_at(d_q, strides.d_q, item, heads, place, W, ALIGN)
    for index in tl.static_range(len(sums)):
        found = nan_if(faulty, tl.where(factor[:, None] == 0, 0.0, sums[index] * scalars.scale))
        tl.store(d_q_tile + index * W, found, inside(d_q_tile, is_own, CONFIG.dim - index * W))


@triton.jit
def sequence_of(packing, item, place, scalars):
    """A packed token that belongs to no sound sequence gets one without queries."""
    if packing.owners is None:
        return Sequence(item, item * 0, scalars.q_tokens, item * 0, scalars.k_tokens)
    else:
        owner = tl.load(packing.owners + place).to(tl.int32)
        batch = tl.maximum(owner, 0)
        q_start, q_stop = _bounds_of(packing.cu_seqlens_q, batch)
        k_start, k_stop = _bounds_of(packing.cu_seqlens_k, batch)
        q_start, q_len = tl.where(owner < 0, 0, q_start), tl.where(owner < 0, 0, q_stop - q_start)
        return Sequence(batch, q_start, q_len, k_start, k_stop - k_start)


@triton.jit
def _bounds_of(boundaries, batch):
    return tl.load(boundaries + batch).to(tl.int32), tl.load(boundaries + batch + 1).to(tl.int32)


@triton.jit
def _score(k, v, strides, held, first, mask, scoring, CONFIG: tl.constexpr):
    W: tl.constexpr = CONFIG.slice_width
    EXACT: tl.constexpr = CONFIG.precision
    tile, rows = held.tile, tl.arange(0, CONFIG.block_m)
    places = first + tl.arange(0, CONFIG.block_n)
    if mask.indices is None:
        chosen = Chosen(tl.minimum(places, held.stop - 1), places < held.stop, places < 0)
    else:
        chosen = find_chosen(
            mask, tile.sequence, tile.kv_head, held.token, places, held.stop, CONFIG.index_block
        )
    slots, live = tile.sequence.k_start + chosen.slots, chosen.live
    k_tile = point_at(k, strides.k, tile.item, tile.kv_head, slots, W, CONFIG.align)
    v_tile = point_at(v, strides.v, tile.item, tile.kv_head, slots, W, CONFIG.align)
    keys = load_slices(k_tile, strides.k, live, CONFIG.dim, EXACT)
    values = load_slices(v_tile, strides.v, live, CONFIG.v_dim, EXACT)
    products = multiply_slices(held.q, keys, EXACT)
    scores = score_slots(
        products, tile, rows, chosen.slots, live, held.rules, mask, scoring, CONFIG
    )
    scores = tl.where(held.is_own[:, None], scores, float("-inf"))
    return Block(chosen, keys, products, scores, multiply_slices(held.d_out, values, EXACT))


@triton.jit
def _add_shares(targets, live, by_key, by_dim, scale, DIM: tl.constexpr, EXACT: tl.constexpr):
    W: tl.constexpr = targets.shape[1]
    for index in tl.static_range(len(by_dim)):
        share = tl.dot(by_key.T, by_dim[index], input_precision=EXACT) * scale
        wanted = inside(targets, live, DIM - index * W)
        tl.atomic_add(targets + index * W, share, wanted, sem="relaxed")
