"""Split-K attention in plain Triton, for caches and short queries."""

from typing import NamedTuple

import triton
import triton.language as tl

from heedful._backends.common.kernels.centres import EXACT_KEYS, load_entries
from heedful._backends.common.kernels.dequantize import join_parts, split_parts
from heedful._backends.common.kernels.faults import PAGE_SCAN, lacks_a_page, scan_pages
from heedful._backends.common.kernels.kv_source import find_block
from heedful._backends.common.kernels.partials import Sums
from heedful._backends.common.kernels.softmax import softmax_advance, softmax_start, softmax_weights
from heedful._backends.common.kernels.split_tiles import Ranges, serve_tiles
from heedful._backends.common.kernels.stored import Place
from heedful._backends.common.kernels.tile_scores import (
    load_mask_block,
    locate_rows,
    row_rules,
    score_block,
    share_of_keys,
)
from heedful._backends.triton.kernels.loading import are_centred, load_keys, load_rows, load_values
from heedful._runtime.records import record

# Sums of float32 products over more dims than this lose bits that results show.
FLOAT32_SLICE = tl.constexpr(32)
TRIM_SCORES = tl.constexpr(4096)


@record
class Running(NamedTuple):
    """The sums over the blocks so far."""

    accumulators: tl.tuple  # in parts, as the values are
    state: tl.tuple
    row_sum: tl.tensor


@triton.jit
def portable_decode(
    q, k, v, store, masks, scores, out, lse, partials, semaphores, scalars, CONFIG: tl.constexpr
):
    ranges = Ranges(
        tl.arange(0, CONFIG.scan),
        tl.arange(0, CONFIG.block_m),
        tl.arange(0, CONFIG.merge_rows),
        tl.arange(0, CONFIG.out.block),
    )
    serve_tiles(
        q, k, v, store, masks, scores, out, lse, partials, semaphores, scalars, ranges,
        attend_tile, CONFIG,
    )  # fmt: skip


@triton.jit
def attend_tile(queries, q_strides, source, mask, scoring, tile, share, CONFIG: tl.constexpr):
    M: tl.constexpr = CONFIG.block_m
    N: tl.constexpr = CONFIG.block_n
    WIDTH: tl.constexpr = CONFIG.out.block
    Q: tl.constexpr = CONFIG.q
    KEYS: tl.constexpr = CONFIG.keys
    VALUES: tl.constexpr = CONFIG.values
    PAGE: tl.constexpr = CONFIG.page
    FAST: tl.constexpr = CONFIG.fast_tanh
    item, kv_head, k_start = tile.item, tile.kv_head, tile.sequence.k_start
    rows, columns = tl.arange(0, M), tl.arange(0, N)

    heads, tokens = locate_rows(tile, rows, CONFIG.group)
    q_place = Place(tile.sequence.batch, heads, 0, tokens, tokens < tile.sequence.q_len)
    whole_q = load_rows(queries, q_strides, q_place, Q)
    q = split_parts(whole_q, KEYS.per_word)
    keys = share_of_keys(tile, share, mask, rows, tl.arange(0, TRIM_SCORES // M), CONFIG)
    low, high = keys.low, keys.high
    scanned = scan_pages(source, item, low, high, tl.arange(0, PAGE_SCAN), PAGE)
    rules = row_rules(tile, mask, scoring, rows, high, CONFIG.group)

    accumulators = split_parts(tl.zeros([M, WIDTH], tl.float32), VALUES.per_word)
    sums = Running(accumulators, softmax_start(rows), tl.zeros([M], tl.float32))
    if source.centres is not None:
        head, dims = item * CONFIG.kv_heads + kv_head, tl.arange(0, Q.block)
        centre = load_entries(source, head, tl.full([1], EXACT_KEYS, tl.int32), None, dims, Q.width)
        lift = tl.sum(whole_q.to(tl.float32) * centre.to(tl.float32), 1, keep_dims=True)
        exact_stop = tl.minimum(-k_start + EXACT_KEYS, high)
        if low < exact_stop:
            few = tl.arange(0, _first_block(M, N))
            mask_block = load_mask_block(tile, mask, rows, low, few, CONFIG.group)
            live = few < exact_stop - low
            entries = load_entries(source, head, k_start + low + few, None, dims, Q.width)
            scores = _products(q, split_parts(entries, KEYS.per_word))
            scores = score_block(scores, low, few, keys, rules, mask, mask_block, scoring, FAST)
            scores = tl.where(live[None, :], scores, float("-inf"))
            place = find_block(source, item, kv_head, k_start + low, few, live, PAGE)
            sums = _add_block(sums, scores, scoring, source, place, whole_q.dtype, VALUES)
            low = exact_stop
    # Without this test, ptxas may serialise the products for the sake of an empty loop.
    if low < high:
        for key in tl.range(low, high, N, num_stages=CONFIG.stages):
            mask_block = load_mask_block(tile, mask, rows, key, columns, CONFIG.group)
            live = columns < high - key
            place = find_block(source, item, kv_head, k_start + key, columns, live, PAGE)
            scores = _products(q, load_keys(source, place, KEYS))
            if source.centres is not None:
                scores += tl.where(are_centred(source, place, KEYS)[None, :], lift, 0.0)
            scores = score_block(scores, key, columns, keys, rules, mask, mask_block, scoring, FAST)
            sums = _add_block(sums, scores, scoring, source, place, whole_q.dtype, VALUES)
    joined = Sums(join_parts(sums.accumulators), sums.state.row_max, sums.row_sum)
    return joined, lacks_a_page(source, item, scanned)


@triton.constexpr_function
def _first_block(rows, keys):
    """Narrow, to spare registers, but with a product that waves of 64 threads can share."""
    return min(max(512 // rows, EXACT_KEYS.value), keys)


@triton.jit
def _add_block(sums, scores, scoring, source, place, DTYPE: tl.constexpr, FORM: tl.constexpr):
    exponent, decay, state = softmax_advance(scores, sums.state, scoring.softmax_scale, False)
    weights = softmax_weights(scores, exponent, False)
    row_sum = sums.row_sum * decay + tl.sum(weights, 1)
    v = load_values(source, place, FORM)
    return Running(_accumulate(sums.accumulators, decay, weights.to(DTYPE), v), state, row_sum)


@triton.jit
def _products(queries, keys):
    M: tl.constexpr = queries[0].shape[0]
    N: tl.constexpr = keys[0].shape[0]
    SLICES: tl.constexpr = queries[0].shape[1] // FLOAT32_SLICE
    products = tl.zeros([M, N], tl.float32)
    for part in tl.static_range(len(keys)):
        q, k = queries[part], keys[part].to(queries[part].dtype)
        if q.dtype == tl.float32 and SLICES > 1:
            q = q.reshape(M, SLICES, FLOAT32_SLICE).permute(1, 0, 2)
            k = k.reshape(N, SLICES, FLOAT32_SLICE).permute(1, 2, 0)
            products += tl.sum(tl.dot(q, k, input_precision="ieee"), 0)
        else:
            products = tl.dot(q, k.T, products, input_precision="ieee")
    return products


@triton.jit
def _accumulate(accumulators, decay, weights, values):
    decays = tl.broadcast(decay[:, None], accumulators[0])[0]
    results = ()
    for part in tl.static_range(len(values)):
        v = values[part].to(weights.dtype)
        if v.dtype == tl.float32:
            # One chain of sums over all keys would lose bits that float32 results show.
            share = tl.dot(weights, v, input_precision="ieee")
            results += (tl.fma(accumulators[part], decays, share),)
        else:
            results += (tl.dot(weights, v, accumulators[part] * decays),)
    return results
