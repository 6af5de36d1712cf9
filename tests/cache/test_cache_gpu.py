"""The promises about caches that only a GPU can break."""

import pytest
import torch
from conftest import HAS_GPU
from support import EVERYTHING, check, check_cached, filled_cache, inputs, make_options, ramp

import heedful
from heedful import KVCache
from heedful._runtime import semaphores

pytestmark = [
    pytest.mark.skipif(not HAS_GPU, reason="needs a GPU"),
    pytest.mark.parametrize("backend", ["triton", "hopper"], indirect=True),
]


def captured(call):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        return graph, call()


def test_warming_up_in_the_pool_of_an_earlier_graph(backend, monkeypatch):
    """As transformers does. That graph's replays overwrite whatever is kept from the warm-up."""
    pool, stream, earlier = torch.cuda.MemPool(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(earlier, pool.id, stream):
        scratch = [torch.full((2**18,), 7, dtype=torch.int32, device="cuda") for _ in range(16)]
    del scratch
    q, k, v = ramp(backend, 1, 4096, 64, dtype=torch.float16)
    prompts = inputs(backend, 300, 300, heads=(24, 24), batch=4)
    cache = KVCache.wrap(k, v, backend.tensor([4001]))
    stream.wait_stream(torch.cuda.current_stream())
    for name in ("_by_stream", "_workspaces", "_reserves", "_stocked", "_taken"):  # as at the start
        monkeypatch.setattr(semaphores, name, type(getattr(semaphores, name))())

    def stripes(b, h, q_idx, kv_idx):
        return kv_idx // 128 % 2 == 0

    with torch.cuda.stream(stream):
        with torch.cuda.use_mem_pool(pool):
            heedful.cached_attention(q, cache)
            heedful.attention(*prompts, mask_mod=stripes)
        earlier.replay()
        check(*prompts, mask_mod=stripes)
        assert heedful.cached_attention(q, cache).unique().tolist() == [2000]
        graph, out = captured(lambda: heedful.cached_attention(q, cache))
        graph.replay()
        assert out.unique().tolist() == [2000]


def test_a_graph_follows_the_lengths(backend):
    q, k, v = ramp(backend, 1, 4096, 64, dtype=torch.float16)
    cache = KVCache.wrap(k, v, backend.tensor([16]))
    heedful.cached_attention(q, cache)
    graph, out = captured(lambda: heedful.cached_attention(q, cache))
    for length in (2001, 1, 501):
        cache.lengths.fill_(length)
        graph.replay()
        assert out.unique().tolist() == [(length - 1) / 2]


@pytest.mark.parametrize("form", [{}, {"quant": "int4", "page_size": 4, "pages": 120}], ids=len)
def test_a_graph_appends_until_the_cache_is_full(backend, form):
    cache = filled_cache(backend, [290, 130], 300, **form)
    q, k, v = inputs(backend, 1, 1)
    heedful.cached_attention(q, cache, k, v)
    graph, out = captured(lambda: heedful.cached_attention(q, cache, k, v))
    for step in range(60):
        k.normal_()
        graph.replay()
        eager = heedful.cached_attention(q, cache)
        torch.testing.assert_close(out, eager, atol=0, rtol=0, equal_nan=True)
        assert out.isnan().flatten(1).all(1).tolist() == [step >= 9, bool(form) and step >= 49]
        if step < 9:
            assert torch.allclose(cache.dequantize()[0][0, :, 291 + step], k[0, :, 0], atol=0.5)
    assert cache.lengths.tolist() == [300, 180 if form else 191]
    assert cache.overflowed.tolist() == [True, bool(form)]
    cache.truncate(cache.lengths)
    check_cached(q, cache)


def test_beam_search_in_a_graph(backend):
    caches = [filled_cache(backend, [9, 20, 3], 64, page_size=4) for _ in range(2)]
    for cache in caches:
        cache.reset()
    (q, k, v), order = inputs(backend, 1, 1, batch=3), backend.tensor([0, 1, 2])

    def step(cache):
        cache.reorder(order)
        return heedful.cached_attention(q, cache, k, v)

    for cache in caches:
        step(cache)
    graph, out = captured(lambda: step(caches[0]))
    for _ in range(30):
        order.random_(3), k.normal_(), v.normal_()
        graph.replay()
        assert torch.equal(out, step(caches[1]))


@pytest.mark.parametrize("dim", [64, 128])
def test_long_chunks_over_a_dense_cache(backend, dim):
    cache = filled_cache(backend, [900, 0, 131, 1000], 1000, dim)
    q = backend.randn(4, 12, 300, dim)
    check_cached(q, cache)
    check_cached(q, cache, causal=False)
    check_cached(q, cache, **make_options(EVERYTHING, backend, 4, 12, 300, 1000))
    # Tokens before heads, within a wider buffer; then rows that overlap.
    k, v = backend.randn(2, 5, 1000, 3, dim)[:, :4, 7:, 1:].transpose(2, 3)
    check_cached(q, KVCache.wrap(k, v, [993, 1, 500, 300]))
    check_cached(q, KVCache.wrap(*(x[:1].expand_as(x) for x in (k, v)), [993, 1, 500, 300]))
    check_cached(q, KVCache.wrap(k, v.contiguous(), [993, 1, 500, 300]))


@pytest.mark.parametrize("lengths", [[100000], [70000, 40, 30000]], ids=len)
def test_one_head_in_very_many_parts(backend, lengths):
    cache = filled_cache(backend, lengths, lengths[0], 128, heads=1)
    for tokens in (1, 3):
        q = backend.randn(len(lengths), 5, tokens, 128)
        first = check_cached(q, cache)
        assert all(torch.equal(heedful.cached_attention(q, cache), first) for _ in range(200))


def test_never_waits_for_the_device(backend):
    q, k, v = inputs(backend, 5, 5)
    counts, rows = backend.tensor([2, 5]), backend.tensor([1, 1])
    torch.cuda.set_sync_debug_mode("error")
    try:
        cache = KVCache(2, 2, 64, 64, dtype=q.dtype, device="cuda", page_size=4, pages=20)
        for given, order in (([2, 5], [0, 0]), (counts, rows)):
            heedful.cached_attention(q, cache, k, v)
            heedful.cached_attention(q, cache, k, v, counts=given)
            cache.reorder(order)
            cache.truncate(given)
            cache.fork(1, 0)
            cache.reset(1)
        cache.dequantize(), cache.free_pages
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert cache.lengths.tolist() == [5, 0]


@pytest.mark.parametrize("quant", [None, "int4"])
def test_same_bits_on_streams_side_by_side(backend, quant):
    cache = filled_cache(backend, [20000, 300, 5000], 20000, 128, quant=quant)
    q = backend.randn(3, 8, 1, 128)
    expected = check_cached(q, cache)
    torch.cuda.synchronize()
    outs = []
    for stream in [torch.cuda.Stream() for _ in range(3)] * 100:
        with torch.cuda.stream(stream):
            outs.append(heedful.cached_attention(q, cache))
    torch.cuda.synchronize()
    assert all(torch.equal(out, expected) for out in outs)


def test_parts_of_an_earlier_call_are_never_merged(backend):
    cache = filled_cache(backend, [9000], 9000, 128)
    queries = backend.randn(200, 1, 8, 1, 128)
    expected = [heedful.cached_attention(q, cache).cpu() for q in queries]
    graph, outs = captured(lambda: [heedful.cached_attention(q, cache) for q in queries])
    for _ in range(20):
        graph.replay()
        assert torch.equal(torch.stack(outs).cpu(), torch.stack(expected))


def test_new_lengths_compile_nothing(backend, monkeypatch):
    from triton import knobs

    cache = KVCache(2, 2, 9000, 64, dtype=torch.float16, device="cuda", quant="int8")

    def calls(q_len, k_len):
        q, k, v = inputs(backend, q_len, q_len)
        heedful.cached_attention(q, cache, k, v)
        heedful.attention(*inputs(backend, q_len, k_len))

    for q_len in (2, 7, 12, 50):  # one of each height of tile
        calls(q_len, 100)
    compiled = []
    monkeypatch.setattr(knobs.runtime, "jit_cache_hook", lambda **x: compiled.append(x["repr"]))
    for length in range(1, 100):
        calls(length, 37 * length)
    assert compiled == []


def test_pool_past_32_bits(backend):
    if torch.cuda.mem_get_info()[0] < 8 * 2**30:
        pytest.skip("needs 8 GiB of free GPU memory")
    pool = torch.zeros(65537, 2, 16, 8, 128, dtype=torch.bfloat16, device="cuda")
    cache = KVCache.wrap(*pool.permute(1, 0, 3, 2, 4), [0], backend.tensor([[65536]]))
    q, k, v = inputs(backend, 1, 9, 128, heads=(8, 8), batch=1, dtype=pool.dtype)
    assert heedful.cached_attention(q, cache, k, v.fill_(0.75)).unique().tolist() == [0.75]
    assert not pool[:-1].any() and torch.equal(pool[-1, 0, :9], k[0].transpose(0, 1))


def test_more_than_65535_rows(backend):
    q, k, v = inputs(backend, 1, 3, heads=(2, 1), batch=70000)
    cache = KVCache(70000, 1, 4, 64, dtype=q.dtype, device="cuda", page_size=2)
    assert torch.equal(heedful.cached_attention(q, cache, k, v), check(q, k, v))


def test_a_quantized_cache_is_not_expanded(backend):
    cache = filled_cache(backend, [32768] * 8, 32768, 128, 8, quant="int4")
    q = backend.randn(8, 32, 1, 128)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    heedful.cached_attention(q, cache)
    assert torch.cuda.max_memory_allocated() - before < 0.02 * cache.nbytes


def test_inductor_with_cuda_graphs(backend):
    def step(q, cache, k, v):
        return heedful.cached_attention(q * 2, cache, k, v) + 1

    compiled = torch.compile(step, fullgraph=True, mode="reduce-overhead")
    caches = [KVCache(2, 2, 900, 64, dtype=torch.float16, device="cuda", quant="fp8") for _ in "ab"]
    _, k, v = inputs(backend, 1, 800)
    for cache in caches:
        cache.append(k, v)
    for _ in range(5):
        q, k, v = inputs(backend, 1, 1)
        assert torch.equal(compiled(q, caches[0], k, v), step(q, caches[1], k, v))
    assert caches[0].lengths.tolist() == [805, 805]
