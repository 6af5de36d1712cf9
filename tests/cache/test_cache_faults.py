"""A row that lost a token, or whose numbers are out of range, gives NaN. The others stay right."""

import random

import pytest
import torch
from support import assert_ragged_close, check_cached, filled_cache, inputs

import heedful
from heedful import KVCache
from heedful.compat.fbgemm import gqa_attn_splitk
from heedful.compat.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache

FORMS = [{}, {"page_size": 4, "quant": "int8"}]
GUARD = 7.0


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def unseen(backend, function):
    """So that the host does not read the numbers, as it would those of CPU tensors."""
    return function if backend.device == "cuda" else compiled(function)


def captured(function):
    """It is called with the same tensors every time."""
    graph, results = torch.cuda.CUDAGraph(), []

    def replay(*arguments):
        if not results:
            with torch.cuda.graph(graph):
                results.append(function(*arguments))
        graph.replay()
        return results[0]

    return replay


def nan_rows(*results):
    """Which rows are NaN. Each must be wholly so or not at all, alike in all results."""
    rows = results[0].flatten(1).isnan().all(1)
    for x in results:
        assert torch.equal(x.flatten(1).isnan(), rows[:, None].expand_as(x.flatten(1)))
    return rows.tolist()


@pytest.mark.parametrize("route", ["compiled", "graph", "counts"])
@pytest.mark.parametrize("form", FORMS, ids=["dense", "paged"])
def test_a_row_that_lost_a_token_is_nan_until_it_is_cut(backend, form, route):
    if route != "compiled" and backend.device != "cuda":
        pytest.skip("needs a GPU")
    cache = KVCache(2, 2, 8, 64, dtype=torch.float16, device=backend.device, **form)
    (q, k, v), counts = inputs(backend, 1, 1), backend.tensor([0, 0])

    def step(q, k, v):
        return heedful.cached_attention(q, cache, k, v, counts=counts, return_lse=True)

    step(q, k, v)
    step = {"compiled": compiled, "graph": captured, "counts": lambda x: x}[route](step)
    cache.append(*inputs(backend, 1, 6)[1:], [6, 1])
    counts.fill_(1)
    for length in range(7, 11):
        out, lse = step(q.normal_(), k.normal_(), v.normal_())
        assert nan_rows(out, lse) == cache.overflowed.tolist() == [length > 8, False]
        keys, values = cache.dequantize()
        assert_ragged_close(out[1:], q[1:], keys[1:], values[1:], [length - 5], causal=True)
    cache.truncate(100)
    assert cache.lengths.tolist() == [8, 5] and nan_rows(*step(q, k, v)) == [True, False]
    cache.truncate(8)
    assert not cache.overflowed.any()
    check_cached(q, cache)
    step(q, k, v)
    cache.reset(0)
    assert nan_rows(*step(q, k, v)) == [False, False] and cache.lengths.tolist() == [1, 8]


def test_a_later_token_that_would_fit_does_not_hide_the_loss(backend):
    cache = KVCache(2, 2, 8, 64, dtype=torch.float16, device=backend.device)
    q, k, v = inputs(backend, 5, 5)
    step = unseen(backend, lambda counts: heedful.cached_attention(q, cache, k, v, counts=counts))
    step(backend.tensor([5, 1]))
    assert nan_rows(step(backend.tensor([5, 5]))) == [True, False]
    out = step(backend.tensor([1, 1]))
    assert out[0, :, 0].isnan().all() and not out[0, :, 1:].any() and out[1].isfinite().all()
    assert cache.lengths.tolist() == [5, 7]


def test_a_copied_row_that_finds_no_page_is_nan(backend):
    cache = filled_cache(backend, [6, 0, 3], 16, page_size=4, pages=3)
    unseen(backend, cache.reorder)(backend.tensor([0, 0, 2]))
    assert nan_rows(heedful.cached_attention(backend.randn(3, 4, 2, 64), cache)) == [0, 1, 0]
    cache.reorder([1, 0, 2])
    assert cache.overflowed.tolist() == [True, False, False]


@pytest.mark.parametrize("form", FORMS, ids=["dense", "paged"])
def test_rows_and_limits_out_of_range(backend, form):
    cache = filled_cache(backend, [5, 6, 7, 3], 8, **form)
    q = backend.randn(4, 4, 1, 64)
    before = check_cached(q, cache)

    def change(rows, limits):
        cache.reorder(rows)
        cache.truncate(limits)

    if backend.device == "cpu":
        torch.compiler.reset()
        change = torch.compile(change, backend="aot_eager")  # Vulkan's part breaks the graph
    change(backend.tensor([4, -1, 2, 3]), backend.tensor([8, 8, -1, 2**40]))
    out = heedful.cached_attention(q, cache)
    assert nan_rows(out) == cache.overflowed.tolist() == [True, True, True, False]
    torch.testing.assert_close(out[3], before[3], atol=2e-3, rtol=0)


def guarded(backend, *shape):
    """Random keys and values, with a slice of guards on both sides of every axis but the last."""
    memory = torch.full((2, *(x + 2 for x in shape), 64), GUARD, device=backend.device).half()
    inside = memory[:, 1:-1, 1:-1, 1:-1].normal_()

    def is_intact():
        rest = memory.clone()
        rest[:, 1:-1, 1:-1, 1:-1] = GUARD
        return bool((rest == GUARD).all())

    return *inside, is_intact


def spoil(chance, x, most, share):
    """Put numbers outside 0 to `most` into about that share of the entries."""
    limits = torch.iinfo(x.dtype)
    wrong = [-1, -2, most + 1, most + 1000, limits.min, limits.max, limits.max // 2 + 1]
    entries = [chance.choice(wrong) if chance.random() < share else n for n in x.flatten().tolist()]
    x.copy_(torch.tensor(entries, dtype=x.dtype).view(x.shape))
    return ((x < 0) | (x > most)).cpu()


@pytest.mark.parametrize("index", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("page", [None, 4], ids=["dense", "paged"])
def test_random_bad_numbers_give_nan_and_touch_nothing_else(backend, page, index):
    chance, batch, capacity, tokens = random.Random(f"{page} {index}"), 5, 24, 3
    shape = (batch, 2, capacity) if page is None else (batch * capacity // page, 2, page)
    keys, values, is_intact = guarded(backend, *shape)
    lengths, counts = torch.zeros(2, batch, dtype=index, device=backend.device).unbind()
    lengths, counts = lengths.clone(), counts.clone()
    table = page and lengths.new_zeros(batch, capacity // page)
    cache, (q, k, v) = KVCache.wrap(keys, values, lengths, table), inputs(backend, 3, 3, batch=5)
    step = unseen(backend, lambda: heedful.cached_attention(q, cache, k, v, counts=counts))
    for _ in range(4 if backend.interpreted else 25):
        cache.reset()
        lengths.random_(capacity + 1), counts.random_(1, tokens + 1), k.normal_(), v.normal_()
        if page:
            table.copy_(torch.randperm(table.numel()).view(table.shape))
        rows = torch.stack([keys, values])
        if page:
            rows = rows[:, table.long()].transpose(2, 3).flatten(3, 4)
        stops = (lengths + counts).cpu()
        faulty = spoil(chance, lengths, capacity, 0.15) | spoil(chance, counts, tokens, 0.1)
        faulty |= stops > capacity
        if page:
            is_live = torch.arange(0, capacity, page) < stops[:, None]
            faulty |= (spoil(chance, table, len(keys) - 1, 0.08) & is_live).any(1)
        firsts, before = lengths.tolist(), keys.clone()
        out = step()
        assert nan_rows(out[:, :, 0]) == faulty.tolist() and is_intact()
        for row in (~faulty).nonzero().flatten().tolist():
            first, count, own = firsts[row], int(counts[row]), slice(row, row + 1)
            rows[:, row, :, first : first + count] = torch.stack([k, v])[:, row, :, :count]
            assert_ragged_close(
                out[own], q[own], *rows[:, own], [first + count], [count], causal=True
            )
        taken = (lengths.cpu() - torch.tensor(firsts, dtype=index)).sum()
        assert (keys != before).any(3).sum() == 2 * taken


@pytest.mark.parametrize("form", FORMS, ids=["dense", "paged"])
def test_long_chunks_with_bad_lengths(backend, form):
    if backend.device != "cuda":
        pytest.skip("needs a GPU, where they take the prefill kernel")
    cache = filled_cache(backend, [900, 500, 400, 1000, 700], 1000, 128, **form)
    q, k, v = inputs(backend, 300, 1, 128, heads=(12, 2), batch=5)
    before = check_cached(q, cache)
    cache.append(k, v, backend.tensor([0, 0, 0, 1, 0]))
    cache.lengths[1:3] = backend.tensor([-1, 1001])
    out, lse = heedful.cached_attention(q, cache, return_lse=True)
    assert nan_rows(out, lse) == [False, True, True, True, False]
    assert torch.equal(out[::4], before[::4])


def test_a_long_chunk_over_a_row_that_lost_a_token_or_a_page(backend):
    tokens, heads = (64, 16) if backend.device == "cpu" else (256, 32)
    cache = filled_cache(backend, [tokens] * 3, tokens, 16, 1, quant="int8", page_size=4)
    q, k, v = inputs(backend, tokens, 1, 16, heads=(heads, 1), batch=3)
    before = heedful.cached_attention(q, cache)
    unseen(backend, cache.append)(k, v, backend.tensor([1, 0, 0]))
    cache._calls.contents.store.page_table[1, 0] = -1
    out = unseen(backend, heedful.cached_attention)(q, cache)
    assert nan_rows(out) == [True, True, False] and torch.equal(out[2], before[2])


def test_a_missing_page_anywhere_in_a_long_row(backend):
    width = 40 if backend.interpreted else 3000
    pool, q = backend.randn(2, 8, 2, 4, 64), backend.randn(4, 4, 1, 64)
    table = torch.randint(8, (4, width), device=backend.device)
    cache = KVCache.wrap(*pool, None, table)
    table[0, 0] = table[1, width * 2 // 3] = table[2, -1] = -1
    assert nan_rows(unseen(backend, heedful.cached_attention)(q, cache)) == [1, 1, 1, 0]
    assert nan_rows(*cache.dequantize()) == [1, 1, 1, 0]


@pytest.mark.parametrize(
    ("name", "numbers"),
    [
        ("cache_seqlens", [8, -1, 7]),
        ("cache_batch_idx", [3, -1, 2]),
        ("cache_leftpad", [9, -1, 2]),
        ("block_table", [[0, -1], [6, 3], [4, 5]]),
    ],
)
def test_flash_attn_with_bad_numbers(backend, name, numbers):
    paged = name == "block_table"
    keys, values, is_intact = guarded(backend, *((6, 4, 2) if paged else (3, 8, 2)))
    q, k, v = (x.transpose(1, 2) for x in inputs(backend, 1, 1, batch=3))
    given = {"cache_seqlens": [5, 5, 7], name: numbers}
    given = {key: backend.tensor(x, torch.int32) for key, x in given.items()}
    out = unseen(backend, flash_attn_with_kvcache)(q, keys, values, k, v, **given)
    assert nan_rows(out) == [True, True, False] and is_intact()
    first = 2 if name == "cache_leftpad" else 0
    rows = (x.reshape(3, 8, 2, 64)[2:, first:].transpose(1, 2) for x in (keys, values))
    assert_ragged_close(out[2:].transpose(1, 2), q[2:].transpose(1, 2), *rows, [8 - first])


@pytest.mark.parametrize(
    ("q_bounds", "k_bounds", "faulty"),
    [
        ([0, 2, 4, 6], [0, 9, 14, 22], [1, 1, 0, 0, 0, 0]),
        ([0, 9, 4, 6], [0, 8, 14, 22], [1, 1, 1, 1, 0, 0]),
        ([0, 3, 4, 6], [0, 8, 14, 22], [1, 1, 1, 0, 0, 0]),
        ([0, 2, 4, 6], [0, -5, 3, 11], [1, 1, 1, 1, 0, 0]),
    ],
)
def test_flash_attn_with_pages_and_bad_boundaries(backend, q_bounds, k_bounds, faulty):
    q, (k, v) = backend.randn(6, 4, 64), backend.randn(2, 6, 4, 2, 64)
    *bounds, table = (
        backend.tensor(x, torch.int32) for x in (q_bounds, k_bounds, [[0, 1], [2, 3], [4, 5]])
    )
    out = unseen(backend, flash_attn_varlen_func)(q, k, v, *bounds, 2, 8, block_table=table)
    assert nan_rows(out) == faulty
    last = (
        x.transpose(0, 1)[None] for x in (out[4:], q[4:], *(x[4:].flatten(0, 1) for x in (k, v)))
    )
    assert_ragged_close(*last, [8])


@pytest.mark.parametrize("use_tensor_cores", [True, False])
def test_fbgemm_with_bad_positions(backend, use_tensor_cores):
    q, k, v = (x.transpose(1, 2) for x in inputs(backend, 1, 20, batch=4))
    positions = backend.tensor([20, -2, -1, 19], torch.int32)
    results = unseen(backend, gqa_attn_splitk)(q, k, v, positions, 0.1, 2, 1, use_tensor_cores)
    assert nan_rows(results[0]) == [True, True, False, False] and not results[0][2].any()
    # A split's top score may be finite, since its total is not.
    weights = results[2][:, 1] if use_tensor_cores else results[1]
    assert nan_rows(weights) == [True, True, False, False]
