"""Split-K attention in plain Triton, for caches and short queries."""

import triton
import triton.language as tl

from heedful._backends.common.kernels.centres import EXACT_KEYS, load_entries
from heedful._backends.common.kernels.dequantize import (
    dequantize,
    join_parts,
    scale_and_shift,
    split_parts,
)
from heedful._backends.common.kernels.faults import PAGE_SCAN, lacks_a_page, scan_pages
from heedful._backends.common.kernels.parts import locate_rows
from heedful._backends.common.kernels.softmax import softmax_advance, softmax_start, softmax_weights
from heedful._backends.common.kernels.stored import find_slots, row_pointers, row_tile
from heedful._backends.common.kernels.unit_scores import (
    load_mask_block,
    row_rules,
    score_block,
    share_of_keys,
)
from heedful._backends.common.kernels.units import serve_units

# Sums of float32 products over more dims than this lose bits that results show.
FLOAT32_SLICE = tl.constexpr(32)
TRIM_SCORES = tl.constexpr(4096)


@triton.jit
def portable_decode(
    q, out, lse, partials, tickets, keys, values, places, extras, scalars, CONFIG: tl.constexpr
):
    ranges = (
        tl.arange(0, CONFIG.scan),
        tl.arange(0, CONFIG.block_m),
        tl.arange(0, CONFIG.merge_rows),
        tl.arange(0, CONFIG.out.block),
    )
    tensors = (q, out, lse, partials, tickets, keys, values, places, extras)
    serve_units(tensors, scalars, ranges, attend_unit, CONFIG)


@triton.jit
def attend_unit(inputs, unit, share, paging, options, CONFIG: tl.constexpr):
    M: tl.constexpr = CONFIG.block_m
    N: tl.constexpr = CONFIG.block_n
    WIDTH: tl.constexpr = CONFIG.out.block
    Q: tl.constexpr = CONFIG.q
    KEYS: tl.constexpr = CONFIG.keys
    VALUES: tl.constexpr = CONFIG.values
    queries, keys, values, centres = inputs
    sequence, kv_head, _first_row = unit
    batch, _q_start, q_len, k_start, _k_len = sequence
    rows, columns = tl.arange(0, M), tl.arange(0, N)

    heads, tokens = locate_rows(unit, rows, CONFIG.group)
    whole_q = _load(*queries, (batch, heads, (0, tokens)), tokens < q_len, Q)
    q = split_parts(whole_q, KEYS.per_word)
    span = share_of_keys(unit, share, options, rows, tl.arange(0, TRIM_SCORES // M), CONFIG)
    low, high = span[0], span[1]
    missing = scan_pages(paging, low, high, tl.arange(0, PAGE_SCAN), CONFIG.page)
    by_row = row_rules(unit, options, rows, high, CONFIG.group)

    accumulators = split_parts(tl.zeros([M, WIDTH], tl.float32), VALUES.per_word)
    sums = (accumulators, softmax_start(rows), tl.zeros([M], tl.float32))
    if centres is not None:
        table, dims = (centres, paging[0] * CONFIG.kv_heads + kv_head), tl.arange(0, Q.block)
        centre = load_entries(table, tl.full([1], EXACT_KEYS, tl.int32), None, dims, Q.width)
        lift = tl.sum(whole_q.to(tl.float32) * centre.to(tl.float32), 1, keep_dims=True)
        exact_stop = tl.minimum(-k_start + EXACT_KEYS, high)
        if low < exact_stop:
            few = tl.arange(0, _first_block(M, N))
            mask = load_mask_block(unit, options, rows, low, few, CONFIG.group)
            live = few < exact_stop - low
            entries = load_entries(table, k_start + low + few, None, dims, Q.width)
            scores = _products(q, split_parts(entries, KEYS.per_word))
            scores = score_block(scores, low, few, span, by_row, mask, options, CONFIG.fast_tanh)
            scores = tl.where(live[None, :], scores, float("-inf"))
            place = find_slots(paging, kv_head, k_start + low, few, live, CONFIG.page)
            sums = _add_block(sums, scores, options, values, place, live, q[0].dtype, VALUES)
            low = exact_stop
    # Without this test, ptxas may serialise the products for the sake of an empty loop.
    if low < high:
        for key in tl.range(low, high, N, num_stages=CONFIG.stages):
            mask = load_mask_block(unit, options, rows, key, columns, CONFIG.group)
            live = columns < high - key
            place = find_slots(paging, kv_head, k_start + key, columns, live, CONFIG.page)
            scores = _products(q, _load_rows(*keys, place, live, KEYS))
            if centres is not None:
                scores += tl.where(_are_centred(*keys, place, live, KEYS)[None, :], lift, 0.0)
            scores = score_block(
                scores, key, columns, span, by_row, mask, options, CONFIG.fast_tanh
            )
            sums = _add_block(sums, scores, options, values, place, live, q[0].dtype, VALUES)
    return join_parts(sums[0]), sums[1][0], sums[2], lacks_a_page(paging, missing)


@triton.constexpr_function
def _first_block(rows, keys):
    """Narrow, to spare registers, but with a product that waves of 64 threads can share."""
    return min(max(512 // rows, EXACT_KEYS.value), keys)


@triton.jit
def _add_block(sums, scores, options, values, place, live, DTYPE: tl.constexpr, FORM: tl.constexpr):
    accumulators, state, total = sums
    terms, decay, state = softmax_advance(scores, state, options[1][0], False)
    weights = softmax_weights(scores, terms, False)
    total = total * decay + tl.sum(weights, 1)
    v = _load_rows(*values, place, live, FORM)
    return _accumulate(accumulators, decay, weights.to(DTYPE), v), state, total


@triton.jit
def _are_centred(tensors, strides, place, live, FORM: tl.constexpr):
    SCALES: tl.constexpr = FORM.scales
    pointers = row_pointers(tensors[1], strides[1], place, SCALES)
    return tl.load(pointers, live[:, None], other=0).reshape(live.shape[0]) < 0


@triton.jit
def _load(tensor, strides, place, live, LAYOUT: tl.constexpr):
    pointers, inside = row_tile(tensor, strides, place, live, tl.arange(0, LAYOUT.block), LAYOUT)
    return tl.load(pointers, inside, other=0)


@triton.jit
def _load_rows(tensors, strides, place, live, FORM: tl.constexpr):
    """Keys or values in parts, with zeros for the rows that are not live."""
    DATA: tl.constexpr = FORM.data
    SCALES: tl.constexpr = FORM.scales
    OFFSETS: tl.constexpr = FORM.offsets
    data, scales, offsets = tensors
    rows = _load(data, strides[0], place, live, DATA)
    if scales is None:
        return (rows,)
    else:
        loaded = (_load(scales, strides[1], place, live, SCALES),)
        if offsets is not None:
            loaded += (_load(offsets, strides[2], place, live, OFFSETS),)
        scale, shift = scale_and_shift(loaded, FORM)
        return dequantize(rows, _spread(scale, rows), _spread(shift, rows), FORM)


@triton.jit
def _spread(by_group, words):
    ROWS: tl.constexpr = words.shape[0]
    GROUPS: tl.constexpr = by_group.shape[1]
    if GROUPS > 1:
        repeated = by_group[:, :, None].broadcast_to(ROWS, GROUPS, words.shape[1] // GROUPS)
        by_group = repeated.reshape(ROWS, words.shape[1])
    return by_group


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
