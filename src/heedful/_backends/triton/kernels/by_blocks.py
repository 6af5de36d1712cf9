"""The backward pass for block indices: a program holds keys, and gathers the rows that chose them.

The host sorts all choices into bins, by KV head, run of tokens and block. Programs that run side by
side then add to the same few rows of dQ, which stay in L2.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from heedful._backends.common.kernels.indices import is_seen_by
from heedful._backends.common.kernels.operands import inside, load_tile, point_at
from heedful._backends.common.kernels.softmax import LOG2_E
from heedful._backends.common.kernels.statistics import RowTerms
from heedful._backends.common.kernels.visibility import Mask, visible_keys
from heedful._backends.triton.kernels.by_tokens import sequence_of
from heedful._runtime.records import record

NO_BIN = tl.constexpr(2**31 - 1)


@record
class Bin(NamedTuple):
    """A program's keys, and the rows that chose them."""

    choices: tl.tensor
    rows: tl.tensor
    first_unit: tl.tensor  # of the item and KV head
    item: tl.tensor
    kv_head: tl.tensor
    sequence: tl.tuple
    key_start: tl.tensor
    key_stop: tl.tensor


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
def find_bin(choices, starts, packing, scalars, CONFIG: tl.constexpr):
    """`choices` holds the sorted choices' units, and `starts` where each bin's begin."""
    PARTS: tl.constexpr = (CONFIG.index_block + CONFIG.block_n - 1) // CONFIG.block_n
    number = tl.program_id(0) // PARTS
    first = tl.load(starts + number)
    count = tl.load(starts + number + 1) - first
    unit = tl.load(choices + first, count > 0, other=0)
    item, kv_head, token = _locate(unit, scalars, CONFIG)
    sequence = sequence_of(packing, item, token, scalars)
    block = number % scalars.blocks - _first_block(sequence, packing, CONFIG.index_block)
    start = block * CONFIG.index_block
    return Bin(
        choices + first, count * CONFIG.group, unit - token, item, kv_head, sequence,
        start + tl.program_id(0) % PARTS * CONFIG.block_n,
        tl.minimum(start + CONFIG.index_block, sequence.k_len),
    )  # fmt: skip


@triton.jit
def load_tokens(own, rows, CONFIG: tl.constexpr):
    """Of some of a bin's rows, counted within their item, or below 0 past its end."""
    units = tl.load(own.choices + rows // CONFIG.group, rows < own.rows, other=-1)
    return units - own.first_unit


@triton.jit
def heads_of(own, rows, CONFIG: tl.constexpr):
    return own.kv_head * CONFIG.group + rows % CONFIG.group


@triton.jit
def flat_rows(own, heads, tokens, scalars, CONFIG: tl.constexpr):
    """Their places in `lse`."""
    by_head = own.item.to(tl.int64) * (CONFIG.kv_heads * CONFIG.group) + heads
    return by_head * scalars.q_tokens + tokens


@triton.jit
def load_row_terms(terms, flat, is_real, scalars):
    return RowTerms(
        tl.load(terms + scalars.all_rows + flat, is_real, other=0.0),
        tl.load(terms + 2 * scalars.all_rows + flat, is_real, other=0.0),
        tl.load(terms + flat, is_real, other=0.0),
    )


@triton.jit
def backward_by_blocks(
    q, k, v, d_out, terms, d_q, d_k, d_v, choices, starts, packing, masks, scalars,
    CONFIG: tl.constexpr,
):  # fmt: skip
    M: tl.constexpr = CONFIG.block_m
    N: tl.constexpr = CONFIG.block_n
    D: tl.constexpr = CONFIG.block_d
    V: tl.constexpr = CONFIG.block_v
    ALIGN: tl.constexpr = CONFIG.align
    own = find_bin(choices, starts, packing, scalars, CONFIG)
    if own.rows == 0:
        return

    strides, mask, sequence = scalars.strides, Mask(*masks, *scalars.mask), own.sequence
    slots = own.key_start + tl.arange(0, N)
    live, place = slots < own.key_stop, (own.item, own.kv_head, sequence.k_start + slots)
    keys = load_tile(point_at(k, strides.k, *place, D, ALIGN), live, CONFIG.dim, "ieee")
    values = load_tile(point_at(v, strides.v, *place, V, ALIGN), live, CONFIG.v_dim, "ieee")
    slots = tl.where(live, slots, sequence.k_len)  # which no row sees

    d_keys, d_values = tl.zeros([N, D], tl.float32), tl.zeros([N, V], tl.float32)
    for first in range(0, own.rows, M):
        rows = first + tl.arange(0, M)
        heads, tokens = heads_of(own, rows, CONFIG), load_tokens(own, rows, CONFIG)
        is_real, flat = rows < own.rows, flat_rows(own, heads, tokens, scalars, CONFIG)
        queries = point_at(q, strides.q, own.item, heads, tokens, D, ALIGN)
        queries = load_tile(queries, is_real, CONFIG.dim, "ieee")
        d_outs = point_at(d_out, strides.d_out, own.item, heads, tokens, V, ALIGN)
        d_outs = load_tile(d_outs, is_real, CONFIG.v_dim, "ieee")
        row_max, log_sum, delta = load_row_terms(terms, flat, is_real, scalars)

        is_seen = is_seen_by((tokens - sequence.q_start)[None, :], slots[:, None], sequence, mask)
        is_seen &= is_real[None, :]
        scores = tl.dot(keys, queries.T) - row_max[None, :]
        weights = tl.exp2(scores * (scalars.scale * LOG2_E) - log_sum[None, :])
        weights = tl.where(is_seen, weights, 0.0)
        if d_v is not None:
            d_values = tl.dot(weights.to(keys.dtype), d_outs, d_values)
        d_scores = tl.where(is_seen, weights * (tl.dot(values, d_outs.T) - delta[None, :]), 0.0)
        d_scores = d_scores.to(keys.dtype)
        if d_k is not None:
            d_keys = tl.dot(d_scores, queries, d_keys)
        if d_q is not None:
            share = tl.dot(keys.T, d_scores).T
            targets = d_q + flat[:, None] * D + tl.arange(0, D)[None, :]
            tl.atomic_add(targets, share, is_real[:, None], sem="relaxed")

    if d_k is not None:
        tile = point_at(d_k, strides.d_k, *place, D, ALIGN)
        tl.atomic_add(tile, d_keys * scalars.scale, inside(tile, live, CONFIG.dim), sem="relaxed")
    if d_v is not None:
        v_tile = point_at(d_v, strides.d_v, *place, V, ALIGN)
        tl.atomic_add(v_tile, d_values, inside(v_tile, live, CONFIG.v_dim), sem="relaxed")
