"""The backward pass for block indices: a program holds some keys, and gathers the rows that chose them.

The host sorts all choices into bins, by KV head, run of tokens and block. Programs that run side by
side then add to the same few rows of dQ, which stay in L2.
"""

import triton
import triton.language as tl

from heedful._backends.common.kernels.indices import is_seen_by
from heedful._backends.common.kernels.operands import inside, load_tile, point_at
from heedful._backends.common.kernels.softmax import LOG2_E
from heedful._backends.common.kernels.visibility import Mask, visible_keys
from heedful._backends.triton.kernels.by_tokens import sequence_of

NO_BIN = tl.constexpr(2**31 - 1)


@triton.jit
def _first_block(sequence, packing, INDEX_BLOCK: tl.constexpr):
    """Packed sequences number their blocks from here, which always leaves each enough."""
    return 0 if packing.owners is None else sequence.k_start // INDEX_BLOCK + sequence.batch


@triton.jit
def _locate(unit, scalars, CONFIG: tl.constexpr):
    """A unit is one token's heads over one KV head. Return its item, KV head and token."""
    plane, token = unit // scalars.q_tokens, unit % scalars.q_tokens
    return plane // CONFIG.kv_heads, plane % CONFIG.kv_heads, token


@triton.jit
def bin_choices(bins, packing, masks, scalars, CONFIG: tl.constexpr):
    SIZE: tl.constexpr = CONFIG.index_block
    unit, mask = tl.program_id(0), Mask(*masks, *scalars.mask)
    item, kv_head, token = _locate(unit, scalars, CONFIG)
    sequence, strides = sequence_of(packing, item, token, scalars), mask.index_strides
    own = mask.indices + item.to(tl.int64) * strides.batch + kv_head.to(tl.int64) * strides.head
    own += token.to(tl.int64) * strides.row
    run = unit // scalars.q_tokens * scalars.runs + token // scalars.run_tokens
    first = run * scalars.blocks + _first_block(sequence, packing, SIZE)
    token -= sequence.q_start
    stop = tl.where(token < sequence.q_len, visible_keys(token, sequence, mask).stop, 0)
    for start in range(0, mask.chosen, 64):
        places = start + tl.arange(0, 64)
        index = tl.load(own + places, places < mask.chosen, other=-1)
        is_live = (index >= 0) & (index < (stop + SIZE - 1) // SIZE)
        found = tl.where(is_live, first + index.to(tl.int32), NO_BIN)
        tl.store(bins + unit * mask.chosen + places, found, places < mask.chosen)


@triton.jit
def backward_by_blocks(
    q, k, v, d_out, terms, d_q, d_k, d_v, choices, starts, packing, masks, scalars,
    CONFIG: tl.constexpr,
):  # fmt: skip
    """`choices` holds the sorted choices' units, and `starts` where each bin's begin."""
    M: tl.constexpr = CONFIG.block_m
    N: tl.constexpr = CONFIG.block_n
    D: tl.constexpr = CONFIG.block_d
    V: tl.constexpr = CONFIG.block_v
    ALIGN: tl.constexpr = CONFIG.align
    PARTS: tl.constexpr = (CONFIG.index_block + N - 1) // N
    number, strides, mask = tl.program_id(0) // PARTS, scalars.strides, Mask(*masks, *scalars.mask)
    first_choice = tl.load(starts + number)
    all_rows = (tl.load(starts + number + 1) - first_choice) * CONFIG.group
    if all_rows == 0:
        return

    first_unit = tl.load(choices + first_choice)
    item, kv_head, first_token = _locate(first_unit, scalars, CONFIG)
    sequence = sequence_of(packing, item, first_token, scalars)
    block = number % scalars.blocks - _first_block(sequence, packing, CONFIG.index_block)
    within = tl.program_id(0) % PARTS * N + tl.arange(0, N)
    slots = block * CONFIG.index_block + within
    live = (within < CONFIG.index_block) & (slots < sequence.k_len)
    places = sequence.k_start + slots
    keys = load_tile(point_at(k, strides.k, item, kv_head, places, D, ALIGN), live, CONFIG.dim, "ieee")
    values = load_tile(point_at(v, strides.v, item, kv_head, places, V, ALIGN), live, CONFIG.v_dim, "ieee")
    visible = tl.where(live, slots, sequence.k_len)[:, None]

    d_keys, d_values = tl.zeros([N, D], tl.float32), tl.zeros([N, V], tl.float32)
    for first in range(0, all_rows, M):
        rows = first + tl.arange(0, M)
        is_real = rows < all_rows
        units = tl.load(choices + first_choice + rows // CONFIG.group, is_real, other=first_unit)
        tokens, heads = units - (first_unit - first_token), kv_head * CONFIG.group + rows % CONFIG.group
        flat = (item.to(tl.int64) * (CONFIG.kv_heads * CONFIG.group) + heads) * scalars.q_tokens + tokens
        queries = load_tile(point_at(q, strides.q, item, heads, tokens, D, ALIGN), is_real, CONFIG.dim, "ieee")
        d_outs = load_tile(point_at(d_out, strides.d_out, item, heads, tokens, V, ALIGN), is_real, CONFIG.v_dim, "ieee")
        delta = tl.load(terms + flat, is_real, other=0.0)
        row_max = tl.load(terms + scalars.all_rows + flat, is_real, other=0.0)
        log_sum = tl.load(terms + 2 * scalars.all_rows + flat, is_real, other=0.0)

        scores = tl.dot(keys, queries.T)
        is_seen = is_seen_by((tokens - sequence.q_start)[None, :], visible, sequence, mask)
        is_seen &= is_real[None, :]
        exponents = (scores - row_max[None, :]) * (scalars.scale * LOG2_E) - log_sum[None, :]
        weights = tl.where(is_seen, tl.exp2(exponents), 0.0)
        if d_v is not None:
            d_values = tl.dot(weights.to(keys.dtype), d_outs, d_values)
        d_scores = tl.where(is_seen, weights * (tl.dot(values, d_outs.T) - delta[None, :]), 0.0)
        d_scores = d_scores.to(keys.dtype)
        if d_k is not None:
            d_keys = tl.dot(d_scores, queries, d_keys)
        if d_q is not None:
            share = tl.dot(keys.T, d_scores).T * scalars.scale
            targets = d_q + flat[:, None] * D + tl.arange(0, D)[None, :]
            tl.atomic_add(targets, share, is_real[:, None], sem="relaxed")

    if d_k is not None:
        tile = point_at(d_k, strides.d_k, item, kv_head, places, D, ALIGN)
        tl.atomic_add(tile, d_keys * scalars.scale, inside(tile, live, CONFIG.dim), sem="relaxed")
    if d_v is not None:
        v_tile = point_at(d_v, strides.d_v, item, kv_head, places, V, ALIGN)
        tl.atomic_add(v_tile, d_values, inside(v_tile, live, CONFIG.v_dim), sem="relaxed")
