"""`varlen_cached_attention`, on every back end."""

import itertools
import math
import random

import pytest
import torch
from conftest import skip_if_refused
from support import (
    EVERYTHING,
    assert_ragged_close,
    assert_step_close,
    boundaries,
    filled_cache,
    make_options,
    padded,
)

import heedful
from heedful._api.functions import split_cached
from heedful._ops import cache_ops
from heedful._spec.steps import screen_step


def step(backend, counts, dim=64, heads=(4, 2), spare=0, dtype=torch.float16):
    shapes = ((sum(counts) + spare, n, dim) for n in (heads[0], heads[1], heads[1]))
    return [backend.randn(*shape, dtype=dtype) for shape in shapes]


@pytest.mark.parametrize(
    "form", [{}, {"page_size": 16}, {"quant": "int8", "page_size": 4}, {"quant": "int4"}], ids=str
)
def test_prompts_chunks_and_tokens_in_one_step(backend, form):
    lengths, counts, rows = [300, 0, 7, 90, 20], [1, 70, 0, 20, 3], [0, 1, -1, 2, 4]
    cache = filled_cache(backend, lengths, 320, **form)
    alone = filled_cache(backend, [0] * 4 + [1], 320, **form)
    before = cache.dequantize()
    q, k, v = step(backend, counts, spare=5)
    with skip_if_refused():
        out, lse = heedful.varlen_cached_attention(
            q, cache, boundaries(backend, counts), 70, k, v, rows=rows, return_lse=True
        )
    assert cache.lengths.tolist() == [301, 70, 27, 90, 23]
    assert_step_close(out, lse, q, cache, counts, rows)
    assert not out[-5:].any() and (lse[:, -5:] == -math.inf).all()
    # What is stored is what `append` stores, and the other rows are as they were.
    alone.append(*(padded(x, counts) for x in (k, v)), [0, 70, 0, 0, 0])
    for now, then, appended in zip(cache.dequantize(), before, alone.dequantize(), strict=True):
        assert torch.equal(now[3], then[3]) and torch.equal(now[2, :, :7], then[2, :, :7])
        assert torch.equal(now[1], appended[1])
    if "quant" not in form:
        assert torch.equal(cache.dequantize()[1][2, :, 7:27], v[71:91].transpose(0, 1))


def test_every_option_goes_by_sequence(backend):
    counts, rows = [5, 1, 40], [2, 0, 1]
    cache = filled_cache(backend, [200, 30, 100], 256, page_size=16)
    options = make_options(EVERYTHING, backend, 3, 4, 40, 256)
    q, k, v = step(backend, counts)
    with skip_if_refused():
        out, lse = heedful.varlen_cached_attention(
            q, cache, [0, 5, 6, 46], 40, k, v, rows=rows, return_lse=True, **options
        )
    assert_step_close(out, lse, q, cache, counts, rows, **options)


def test_random_steps(backend):
    draw = random.Random(0)
    cache = backend.cache(40, 1, 200, 16, dtype=torch.float16, page_size=8)
    for _ in range(3):
        rows = draw.sample(range(40), draw.choice([3, 36]))
        counts = [draw.choice([0, 0, 0, 1, 1, 2, 33]) for _ in rows[1:]] + [1]
        q, k, v = step(backend, counts, 16, (3, 1))
        with skip_if_refused():
            out, lse = heedful.varlen_cached_attention(
                q, cache, boundaries(backend, counts), 33, k, v, rows=rows, return_lse=True
            )
        assert_step_close(out, lse, q, cache, counts, rows)


BAD = {
    "a row named twice": ([0, 2, 3, 6], [1, 1, 2], "rows: .* twice", [0, 1]),
    "a row out of range": ([0, 2, 3, 6], [0, 4, 2], "rows: .* found 4", [1]),
    "falling boundaries": ([0, 3, 2, 6, 8], [0, 1, 2, 3], "cu_seqlens_q: .* rise", [0, 1, 2]),
    "a long sequence": ([0, 1, 6, 8], [0, 1, 2], "max_seqlen_q: .* at least 5", [1]),
    "a full row": ([0, 1, 3, 6], [0, 1, 3], "the cache is full", [2]),
}


@pytest.mark.parametrize("name", BAD)
def test_what_the_host_knows_raises_and_writes_nothing(backend, name):
    edges, rows, message, _ = BAD[name]
    cache, (q, k, v) = filled_cache(backend, [5, 6, 7, 14], 16), step(backend, [8])
    with skip_if_refused(), pytest.raises(ValueError, match=message):
        heedful.varlen_cached_attention(q, cache, edges, 4, k, v, rows=rows)
    assert cache.lengths.tolist() == [5, 6, 7, 14] and not cache.overflowed.any()


@pytest.mark.parametrize("name", BAD)
def test_what_only_the_device_knows_is_nan_in_those_sequences_alone(backend, name):
    edges, rows, _, faulty = BAD[name]
    cache, (q, k, v) = filled_cache(backend, [5, 6, 7, 14], 16), step(backend, [8])
    serve = heedful.varlen_cached_attention
    if not q.is_cuda:  # where the host would read the numbers
        torch.compiler.reset()
        serve = torch.compile(serve, backend="aot_eager", fullgraph=True)
    given, named = (backend.tensor(x, torch.int32) for x in (edges, rows))
    out = serve(q, cache, given, 4, k, v, rows=named)
    keys, values = cache.dequantize()
    for sequence, (start, stop) in enumerate(itertools.pairwise(edges)):
        row = slice(rows[sequence], rows[sequence] + 1)
        if sequence in faulty:
            assert out[start:stop].isnan().all() and cache.overflowed[row].all()
        else:
            own = (x[start:stop].transpose(0, 1)[None] for x in (out, q))
            lengths = cache.lengths[row].tolist()
            assert_ragged_close(*own, keys[row], values[row], lengths, causal=True)


@pytest.mark.parametrize(("tokens", "edges"), [(0, [0]), (0, [0, 0]), (3, [0]), (3, [1, 1])])
def test_steps_without_work(backend, tokens, edges):
    cache, (q, k, v) = filled_cache(backend, [5, 6], 16), step(backend, [tokens])
    with skip_if_refused():
        out = heedful.varlen_cached_attention(q, cache, edges, 4, k, v)
    assert out.shape == q.shape and not out.any() and cache.lengths.tolist() == [5, 6]


def test_a_refused_step_is_undone(backend):
    cache, (q, k, v) = filled_cache(backend, [5, 6], 16, page_size=4), step(backend, [4])
    free = int(cache.free_pages)
    with pytest.raises(ValueError, match="sinks"):
        heedful.varlen_cached_attention(q, cache, [0, 4], 4, k, v, sinks=backend.randn(3))
    assert cache.lengths.tolist() == [5, 6] and cache.free_pages == free


@pytest.mark.parametrize("by_head", [False, True])
def test_an_engines_fp8_pool(backend, by_head):
    # As vLLM lays it out: keys and values, pages, tokens, heads, dim.
    pool = backend.tensor(torch.zeros(2, 9, 16, 2, 64)).to(torch.float8_e4m3fn)
    k_scale = backend.tensor([0.011, 0.023] if by_head else 0.0137, torch.float32)
    table, lengths = backend.tensor([[7, 2, 0], [4, 5, -1]]), backend.tensor([0, 0])
    cache = heedful.KVCache.wrap(
        *pool.transpose(2, 3), lengths, table, k_scale=k_scale, v_scale=0.004, dtype=torch.float16
    )
    k_scale *= 2  # the cache follows it
    q, k, v = step(backend, [40, 20])
    out, lse = heedful.varlen_cached_attention(q, cache, [0, 40, 60], 40, k, v, return_lse=True)
    assert_step_close(out, lse, q, cache, [40, 20], [0, 1])
    for side, x, scale in ((0, k, k_scale.view(-1, 1)), (1, v, backend.tensor(0.004))):
        codes = (x[16:32].float() / scale).clamp(-448, 448).to(pool.dtype)
        assert torch.equal(pool[side, 2].float(), codes.float())
    cache.append(k[:2, :, None] * math.nan, v[:2, :, None], [1, 0])
    out = heedful.cached_attention(q[:2, :, None], cache)
    assert out[0].isnan().all() and not out[1].isnan().any()


@pytest.mark.parametrize("backend", ["triton", "hopper"], indirect=True)
@pytest.mark.parametrize("index", [torch.int32, torch.int64], ids=str)
def test_kernels_screen_random_bad_steps_as_pytorch_does(backend, index):
    """On the CPU the host would raise first, so no public call takes these to the interpreter."""
    draw, limits = random.Random(str(index)), torch.iinfo(index)
    for batch, row_count in [(1, 1), (1100, 1200), *[(7, 9)] * 12]:
        cache = filled_cache(backend, [draw.randint(1, 3) for _ in range(row_count)], 4, 16, 1)
        cache.overflowed[-1] = True
        edges = list(itertools.accumulate(draw.choices([0, 1, 1, 2, 4], k=batch + 1)))
        tokens, rows = edges[-1] + 2, draw.sample(range(row_count), batch)
        for numbers in draw.choices([edges, rows, []] if batch < 10 else [rows], k=3):
            if numbers:
                wrong = [-1, limits.min, limits.max, tokens + 1, row_count, *numbers[:5]]
                numbers[draw.randrange(len(numbers))] = draw.choice(wrong)
        given = backend.tensor(edges, index), backend.tensor(rows, index)
        (store, _), longest = cache._calls.cache, draw.choice([3, 4, 4, 2**40])
        q = backend.randn(1, 1, tokens, 16)
        tensors, settings = split_cached("step", q, cache, False, {"causal": True})
        ours = cache_ops.screen(tensors, cache._calls.cache, (*settings, longest), *given)
        rule = screen_step(*given, tokens, longest, row_count)
        assert type(ours) is not type(rule)
        for name in ("counts", "token_starts", "owners"):
            assert getattr(ours.for_append(store), name).equal(
                getattr(rule.for_append(store), name)
            )
        found, expected = ours.for_attention(store), rule.for_attention(store)
        assert found.token_starts.equal(expected.token_starts)
        assert found.lengths.equal(expected.lengths) and found.counts.equal(expected.counts)
        busy = expected.counts > 0
        assert found.overflowed[busy].equal(expected.overflowed[busy])
        assert found.items[expected.lengths > 0].equal(expected.items[expected.lengths > 0])
