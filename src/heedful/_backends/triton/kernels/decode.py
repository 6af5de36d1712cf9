"""Split-K attention in plain Triton, for caches, packed steps, short queries and `indices`."""

import triton
import triton.language as tl

from heedful._backends.common.kernels.centres import EXACT_KEYS, load_entries
from heedful._backends.common.kernels.dequantize import split_parts
from heedful._backends.common.kernels.faults import PAGE_SCAN, lacks_a_page, lacks_pages, scan_pages
from heedful._backends.common.kernels.indices import find_chosen
from heedful._backends.common.kernels.kv_source import find_block
from heedful._backends.common.kernels.partials import poison
from heedful._backends.common.kernels.split_tiles import Ranges, serve_tiles
from heedful._backends.common.kernels.splits import GRAIN
from heedful._backends.common.kernels.tile_scores import (
    load_mask_block,
    locate_rows,
    row_rules,
    score_block,
    score_slots,
    share_of_keys,
)
from heedful._backends.triton.kernels.blocks import (
    add_block,
    finish_sums,
    load_queries,
    multiply,
    multiply_whole,
    start_sums,
)
from heedful._backends.triton.kernels.loading import are_centred, load_keys, load_restored

TRIM_SCORES = tl.constexpr(4096)


@triton.jit
def portable_decode(
    q, k, v, store, masks, scores, out, lse, partials, semaphores, scalars, most_left,
    CONFIG: tl.constexpr,
):  # fmt: skip
    ranges = Ranges(
        tl.arange(0, CONFIG.scan),
        tl.arange(0, CONFIG.block_m),
        tl.arange(0, CONFIG.merge_rows),
        tl.arange(0, CONFIG.out.block),
    )
    serve_tiles(
        q, k, v, store, masks, scores, out, lse, partials, semaphores, scalars, most_left,
        ranges, attend_tile if masks.indices is None else attend_chosen, CONFIG,
    )  # fmt: skip


@triton.jit
def attend_tile(queries, q_strides, source, mask, scoring, tile, share, CONFIG: tl.constexpr):
    M: tl.constexpr = CONFIG.block_m
    N: tl.constexpr = CONFIG.block_n
    Q: tl.constexpr = CONFIG.q
    KEYS: tl.constexpr = CONFIG.keys
    PAGE: tl.constexpr = CONFIG.page
    FAST: tl.constexpr = CONFIG.fast_tanh
    MODS: tl.constexpr = CONFIG.mods
    DTYPE: tl.constexpr = queries.dtype.element_ty
    # Adding the centre to the scores is cheaper than adding it to the keys, where that will do.
    LIFTS: tl.constexpr = (
        source.centres is not None and mask.tree is None and not (CONFIG.latent or CONFIG.invariant)
    )
    item, kv_head, k_start = tile.item, tile.kv_head, tile.sequence.k_start
    rows, columns = tl.arange(0, M), tl.arange(0, N)

    q = load_queries(queries, q_strides, tile, rows, CONFIG)
    keys = share_of_keys(tile, share, mask, rows, tl.arange(0, TRIM_SCORES // M), CONFIG)
    low, high = keys.low, keys.high
    if CONFIG.invariant:  # a key must have the same column in every call
        low = low // N * N
    scanned = scan_pages(source, item, low, high, tl.arange(0, PAGE_SCAN), PAGE)
    rules = row_rules(tile, mask, scoring, rows, high, CONFIG.group)

    sums, head = start_sums(rows, CONFIG), item * CONFIG.kv_heads + kv_head
    if LIFTS:
        dims = tl.arange(0, Q.block)
        centre = load_entries(source, head, tl.full([1], EXACT_KEYS, tl.int32), None, dims, Q.width)
        lift = tl.sum(q.whole.to(tl.float32) * centre.to(tl.float32), 1, keep_dims=True)
        exact_stop = tl.minimum(-k_start + EXACT_KEYS, high)
        if low < exact_stop:
            few = tl.arange(0, _first_block(M, N))
            mask_block = load_mask_block(tile, mask, rows, low, few, CONFIG.group)
            live = few < exact_stop - low
            entries = load_entries(source, head, k_start + low + few, None, dims, Q.width)
            exact = split_parts(entries, KEYS.per_word)
            scores = multiply(q.parts, exact)
            scores = score_block(
                scores, low, few, keys, rules, mask, mask_block, scoring, FAST, MODS
            )
            scores = tl.where(live[None, :], scores, float("-inf"))
            place = find_block(source, item, kv_head, k_start + low, few, live, PAGE)
            sums = add_block(sums, scores, scoring, source, place, exact, DTYPE, CONFIG)
            low = exact_stop
    # Without this test, ptxas may serialise the products for the sake of an empty loop.
    if low < high:
        for key in tl.range(low, high, N, num_stages=CONFIG.stages):
            mask_block = load_mask_block(tile, mask, rows, key, columns, CONFIG.group)
            live = columns < high - key
            place = find_block(source, item, kv_head, k_start + key, columns, live, PAGE)
            if LIFTS:
                block = load_keys(source, place, KEYS)
                scores = multiply(q.parts, block)
                scores += tl.where(are_centred(source, place, KEYS)[None, :], lift, 0.0)
            else:
                block = load_restored(source, head, k_start + key + columns, place, KEYS, Q.width)
                scores = multiply_whole(q, block, source, place, CONFIG)
            if mask.tree is not None:  # in every block: Triton 3.6 cannot pipeline such a branch
                slots = tl.minimum(key + columns, high - 1)
                scores = score_slots(scores, tile, rows, slots, live, rules, mask, scoring, CONFIG)
            else:
                scores = score_block(
                    scores, key, columns, keys, rules, mask, mask_block, scoring, FAST, MODS
                )
            sums = add_block(sums, scores, scoring, source, place, block, DTYPE, CONFIG)
    return finish_sums(sums), lacks_a_page(source, item, scanned)


@triton.jit
def attend_chosen(queries, q_strides, source, mask, scoring, tile, share, CONFIG: tl.constexpr):
    """Each token has keys of its own, so a tile's tokens take turns."""
    N: tl.constexpr = CONFIG.block_n
    Q: tl.constexpr = CONFIG.q
    KEYS: tl.constexpr = CONFIG.keys
    PAGE: tl.constexpr = CONFIG.page
    DTYPE: tl.constexpr = queries.dtype.element_ty
    sequence, item, kv_head = tile.sequence, tile.item, tile.kv_head
    head = item * CONFIG.kv_heads + kv_head
    rows, columns = tl.arange(0, CONFIG.block_m), tl.arange(0, N)
    _heads, tokens = locate_rows(tile, rows, CONFIG.group)

    q = load_queries(queries, q_strides, tile, rows, CONFIG)
    rules = row_rules(tile, mask, scoring, rows, sequence.k_len, CONFIG.group)
    count = mask.chosen * CONFIG.index_block
    step_keys = tl.cdiv(tl.cdiv(count, GRAIN), share.cost) * GRAIN
    low, high = share.start * step_keys, tl.minimum(share.stop * step_keys, count)

    sums = start_sums(rows, CONFIG)
    faulty = rows < 0
    last_token = (tile.first_row + CONFIG.block_m - 1) // CONFIG.group
    for token in range(tile.first_row // CONFIG.group, tl.minimum(last_token + 1, sequence.q_len)):
        wrong = columns < 0
        for first in tl.range(low, high, N, num_stages=CONFIG.stages):
            slots, live, is_wrong = find_chosen(
                mask, sequence, kv_head, token, first + columns, high, CONFIG.index_block
            )
            wrong |= is_wrong | lacks_pages(source, item, slots, live, PAGE)
            place = find_block(source, item, kv_head, sequence.k_start, slots, live, PAGE)
            block = load_restored(source, head, sequence.k_start + slots, place, KEYS, Q.width)
            scores = multiply_whole(q, block, source, place, CONFIG)
            scores = score_slots(scores, tile, rows, slots, live, rules, mask, scoring, CONFIG)
            scores = tl.where((tokens == token)[:, None], scores, float("-inf"))
            sums = add_block(sums, scores, scoring, source, place, block, DTYPE, CONFIG)
        faulty |= (tokens == token) & (tl.max(wrong.to(tl.int32), 0) != 0)
    return poison(finish_sums(sums), faulty), item < 0


@triton.constexpr_function
def _first_block(rows, keys):
    """Narrow, to spare registers, but with a product that waves of 64 threads can share."""
    return min(max(512 // rows, EXACT_KEYS.value), keys)
