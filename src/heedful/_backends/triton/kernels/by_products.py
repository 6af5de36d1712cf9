"""The backward pass for `indices` and many heads, as plain matrix products.

The sums of a token's wide heads do not fit in one program beside their scores. So the weights and
the scores' gradients go through memory, a chunk of tokens at a time, and each gradient is then a
product of its own. A *unit* is one token's heads over one KV head.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from heedful._backends.common.kernels.indices import find_chosen, is_seen_by
from heedful._backends.common.kernels.operands import point_at
from heedful._backends.common.kernels.softmax import LOG2_E
from heedful._backends.common.kernels.tiles import nan_if
from heedful._backends.common.kernels.visibility import Mask
from heedful._backends.triton.kernels.by_tokens import sequence_of
from heedful._runtime.records import record

# Beside a weight of this size, the rounding of the output would show in its score's gradient.
HEAVY = tl.constexpr(0.25)
SCAN = tl.constexpr(256)


@record
class Unit(NamedTuple):
    number: tl.tensor  # within the chunk
    item: tl.tensor
    token: tl.tensor  # within the item
    kv_head: tl.tensor
    heads: tl.tensor
    is_own: tl.tensor  # which of those there are
    rows: tl.tensor  # their places in `lse`


@triton.jit
def _find_unit(number, first, scalars, CONFIG: tl.constexpr):
    kv_head, token = (first + number) % CONFIG.kv_heads, (first + number) // CONFIG.kv_heads
    item, token = token // scalars.q_tokens, token % scalars.q_tokens
    own = tl.arange(0, CONFIG.block_m)
    heads = kv_head * CONFIG.group + own
    rows = (item.to(tl.int64) * (CONFIG.kv_heads * CONFIG.group) + heads) * scalars.q_tokens + token
    return Unit(number.to(tl.int64), item, token, kv_head, heads, own < CONFIG.group, rows)


@triton.jit
def _by_head(tensor, strides, unit, WIDTH: tl.constexpr, CONFIG: tl.constexpr):
    return point_at(tensor, strides, unit.item, unit.heads, unit.token, WIDTH, CONFIG.align)


@triton.jit
def _slice(tile, strides, first, live, DIM: tl.constexpr):
    """Pointers to the dims from `first` on, and which of them may be used."""
    inside = live[:, None]
    if DIM // tile.shape[1] * tile.shape[1] < DIM:
        inside &= (first + tl.arange(0, tile.shape[1]) < DIM)[None, :]
    return tile + (first if strides.dim is None else first * strides.dim), inside


@triton.jit
def _load(tile, strides, first, live, DIM: tl.constexpr):
    pointers, inside = _slice(tile, strides, first, live, DIM)
    return tl.load(pointers, inside, other=0.0)


@triton.jit
def _by_key(matrix, unit, first, scalars, KEYS: tl.constexpr, CONFIG: tl.constexpr):
    """Pointers to some keys of a unit's weights or gradients, which lie block by block."""
    N: tl.constexpr = CONFIG.block_n
    first, heads = tl.cast(first, tl.int32), tl.arange(0, CONFIG.block_m)
    start = matrix + (unit.number * scalars.blocks + first // N) * (CONFIG.block_m * N)
    return start + first % N // KEYS * KEYS + (heads * N)[:, None] + tl.arange(0, KEYS)[None, :]


@triton.jit
def _load_slots(slots, unit, first, scalars, KEYS: tl.constexpr, CONFIG: tl.constexpr):
    return tl.load(
        slots + unit.number * scalars.blocks * CONFIG.block_n + first + tl.arange(0, KEYS)
    )


@triton.jit
def list_keys(out, d_out, deltas, slots, packing, masks, first, scalars, CONFIG: tl.constexpr):
    """Each unit's keys as slots, or -1, and each row's `delta` as far as `out` tells it."""
    unit, mask = _find_unit(tl.program_id(0), first, scalars, CONFIG), Mask(*masks, *scalars.mask)
    sequence, strides = sequence_of(packing, unit.item, unit.token, scalars), scalars.strides
    token, count = unit.token - sequence.q_start, scalars.blocks * CONFIG.block_n
    stop = tl.where(token < sequence.q_len, mask.chosen * CONFIG.index_block, 0)
    for start in range(0, count, SCAN):
        places = start + tl.arange(0, SCAN)
        chosen = find_chosen(mask, sequence, unit.kv_head, token, places, stop, CONFIG.index_block)
        live = chosen.live & is_seen_by(token, chosen.slots, sequence, mask)
        found = tl.where(live, sequence.k_start + chosen.slots, -1)
        tl.store(slots + unit.number * count + places, found, places < count)

    outs = _by_head(out, strides.out, unit, CONFIG.step, CONFIG)
    d_outs = _by_head(d_out, strides.d_out, unit, CONFIG.step, CONFIG)
    products = tl.zeros(outs.shape, tl.float32)
    for dim in range(0, CONFIG.v_dim, CONFIG.step):
        x = _load(outs, strides.out, dim, unit.is_own, CONFIG.v_dim).to(tl.float32)
        products += x * _load(d_outs, strides.d_out, dim, unit.is_own, CONFIG.v_dim)
    tl.store(deltas + unit.rows, tl.sum(products, 1), unit.is_own)


@triton.jit
def score_keys(
    q, k, v, d_out, lse, d_lse, deltas, slots, weights, d_scores, notes, first, scalars,
    CONFIG: tl.constexpr,
):  # fmt: skip
    """A block's weights and gradients. Its notes are each row's share of `delta` and top weight."""
    M: tl.constexpr = CONFIG.block_m
    N: tl.constexpr = CONFIG.block_n
    W: tl.constexpr = CONFIG.step
    strides = scalars.strides
    unit = _find_unit(tl.program_id(0) // scalars.blocks, first, scalars, CONFIG)
    key = tl.program_id(0) % scalars.blocks * N
    own = _load_slots(slots, unit, key, scalars, N, CONFIG)
    live = own >= 0
    queries = _by_head(q, strides.q, unit, W, CONFIG)
    d_outs = _by_head(d_out, strides.d_out, unit, W, CONFIG)
    keys = point_at(k, strides.k, unit.item, unit.kv_head, own, W, CONFIG.align)
    products, d_weights = tl.zeros([M, N], tl.float32), tl.zeros([M, N], tl.float32)
    SHARED: tl.constexpr = (CONFIG.v_dim + W - 1) // W * W if CONFIG.latent else 0
    for dim in range(0, SHARED, W):
        block = _load(keys, strides.k, dim, live, CONFIG.dim).T
        products = tl.dot(_load(queries, strides.q, dim, unit.is_own, CONFIG.dim), block, products)
        d_own = _load(d_outs, strides.d_out, dim, unit.is_own, CONFIG.v_dim)
        d_weights = tl.dot(d_own, block, d_weights)
    for dim in range(SHARED, CONFIG.dim, W):
        block = _load(keys, strides.k, dim, live, CONFIG.dim).T
        products = tl.dot(_load(queries, strides.q, dim, unit.is_own, CONFIG.dim), block, products)
    if not CONFIG.latent:
        values = point_at(v, strides.v, unit.item, unit.kv_head, own, W, CONFIG.align)
        for dim in range(0, CONFIG.v_dim, W):
            d_own = _load(d_outs, strides.d_out, dim, unit.is_own, CONFIG.v_dim)
            block = _load(values, strides.v, dim, live, CONFIG.v_dim).T
            d_weights = tl.dot(d_own, block, d_weights)

    row_lse = tl.load(lse + unit.rows, unit.is_own, other=0.0)
    delta = tl.load(deltas + unit.rows, unit.is_own, other=0.0)
    if d_lse is not None:
        delta -= tl.load(d_lse + unit.rows, unit.is_own, other=0.0)
    exponents = (products * scalars.scale - row_lse[:, None]) * LOG2_E
    is_seen = live[None, :] & unit.is_own[:, None]
    found = tl.where(is_seen, tl.exp2(tl.where(exponents > 0, 0.0, exponents)), 0.0)
    d_found = found * (d_weights - delta[:, None])
    tl.store(_by_key(weights, unit, key, scalars, N, CONFIG), found)
    tl.store(_by_key(d_scores, unit, key, scalars, N, CONFIG), tl.where(is_seen, d_found, 0.0))
    own_notes = notes + tl.program_id(0).to(tl.int64) * (2 * M) + tl.arange(0, M)
    tl.store(own_notes, tl.sum(found * d_weights, 1))
    tl.store(own_notes + M, tl.max(found, 1))


@triton.jit
def mend_heavy_keys(deltas, weights, d_scores, notes, first, scalars, CONFIG: tl.constexpr):
    """Gives the blocks that hold a heavy key the `delta` that the weights themselves tell."""
    M: tl.constexpr = CONFIG.block_m
    N: tl.constexpr = CONFIG.block_n
    unit = _find_unit(tl.program_id(0), first, scalars, CONFIG)
    own_notes = notes + unit.number * scalars.blocks * (2 * M) + tl.arange(0, M)
    delta, heaviest = tl.zeros([M], tl.float32), tl.zeros([M], tl.float32)
    for block in range(scalars.blocks):
        delta += tl.load(own_notes + block * (2 * M))
        heaviest = tl.maximum(heaviest, tl.load(own_notes + block * (2 * M) + M))
    if tl.max(heaviest, 0) > HEAVY:
        error = delta - tl.load(deltas + unit.rows, unit.is_own, other=0.0)
        for block in range(scalars.blocks):
            is_heavy = (tl.load(own_notes + block * (2 * M) + M) > HEAVY)[:, None]
            found = tl.load(_by_key(weights, unit, block * N, scalars, N, CONFIG), is_heavy)
            targets = _by_key(d_scores, unit, block * N, scalars, N, CONFIG)
            tl.store(targets, tl.load(targets, is_heavy) - found * error[:, None], is_heavy)


@triton.jit
def sum_d_queries(k, d_q, lse, slots, d_scores, first, scalars, CONFIG: tl.constexpr):
    M: tl.constexpr = CONFIG.block_m
    W: tl.constexpr = CONFIG.slice_width
    N: tl.constexpr = CONFIG.step
    SLICES: tl.constexpr = (CONFIG.dim + W - 1) // W
    unit = _find_unit(tl.program_id(0) // SLICES, first, scalars, CONFIG)
    dim, strides = tl.program_id(0) % SLICES * W, scalars.strides
    sums = tl.zeros([M, W], tl.float32)
    for key in range(0, scalars.blocks * CONFIG.block_n, N):
        own = _load_slots(slots, unit, key, scalars, N, CONFIG)
        keys = point_at(k, strides.k, unit.item, unit.kv_head, own, W, CONFIG.align)
        block = _load(keys, strides.k, dim, own >= 0, CONFIG.dim)
        sums = tl.dot(tl.load(_by_key(d_scores, unit, key, scalars, N, CONFIG)), block, sums)
    row_lse = tl.load(lse + unit.rows, unit.is_own, other=0.0)
    tile = _by_head(d_q, strides.d_q, unit, W, CONFIG)
    targets, inside = _slice(tile, strides.d_q, dim, unit.is_own, CONFIG.dim)
    tl.store(targets, nan_if((row_lse != row_lse)[:, None], sums * scalars.scale), inside)


@triton.jit
def add_shares(
    by_dim, by_key, slots, sums, shares, owners, first, scalars, side,
    DIM: tl.constexpr, CONFIG: tl.constexpr,
):  # fmt: skip
    """To dK from Q and the scores' gradients, or to dV from dO and the weights.

    Given room for the `shares`, it only stores them, each with the row of `sums` that owns it.
    """
    W: tl.constexpr = CONFIG.slice_width
    N: tl.constexpr = CONFIG.step
    SLICES: tl.constexpr = (DIM + W - 1) // W
    unit = _find_unit(tl.program_id(0) // SLICES, first, scalars, CONFIG)
    dim, count = tl.program_id(0) % SLICES * W, scalars.blocks * CONFIG.block_n
    held = _load(_by_head(by_dim, side.source, unit, W, CONFIG), side.source, dim, unit.is_own, DIM)
    for key in range(0, count, N):
        own = _load_slots(slots, unit, key, scalars, N, CONFIG)
        block = tl.load(_by_key(by_key, unit, key, scalars, N, CONFIG))
        share = tl.dot(block.T, held) * side.scale
        if shares is None:
            tile = point_at(sums, side.sums, unit.item, unit.kv_head, own, W, CONFIG.align)
            targets, inside = _slice(tile, side.sums, dim, own >= 0, DIM)
            tl.atomic_add(targets, share, inside, sem="relaxed")
        else:
            places, dims = unit.number * count + key + tl.arange(0, N), dim + tl.arange(0, W)
            share = tl.where((own >= 0)[:, None], share, 0.0)
            tl.store(shares + places[:, None] * DIM + dims[None, :], share, (dims < DIM)[None, :])
            # One row would have to add up all the zeros, so they are spread.
            own = tl.where(own >= 0, own, places % scalars.k_tokens)
            start = unit.item * side.sums.batch + unit.kv_head * side.sums.head
            tl.store(
                owners + places, (start + own * side.sums.token) * CONFIG.align // DIM, dim == 0
            )
