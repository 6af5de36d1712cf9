"""`KVCache`: what it stores, its changes, and what it refuses."""

import math
import random

import pytest
import torch
from support import check_cached, filled_cache, inputs

import heedful
from heedful import CacheFullError, KVCache

# Of the error's size over the values', on normally distributed rows.
NOISE = {None: 0.0, "fp8": 0.03, "int8": 0.007, "int4": 0.11}


def new_cache(backend, batch=2, capacity=16, dim=64, **form):
    return backend.cache(batch, 2, capacity, dim, dtype=torch.float16, **form)


def tokens(backend, count, batch=2):
    return inputs(backend, 1, count, batch=batch)[1:]


def state(cache):
    return [x.clone() for x in (*cache.dequantize(), cache.lengths, cache.overflowed)]


def hide_from_the_host(patch):
    """As in a graph."""
    for name in ("admit", "admit_evenly"):
        patch.setattr(f"heedful._cache.ledger.Room.{name}", lambda *_: None)
    patch.setattr("heedful._ops.value_checks.is_readable", lambda x: False)


def assert_unchanged(cache, before):
    assert all(map(torch.equal, state(cache), before))


@pytest.mark.parametrize("dim", [24, 128])
@pytest.mark.parametrize("quant", NOISE)
def test_stores_what_it_was_given(backend, quant, dim):
    _, k, v = inputs(backend, 1, 50, dim, dtype=backend.half)
    cache = KVCache(2, 2, 60, dim, dtype=k.dtype, device=k.device, quant=quant, page_size=8)
    for part in (slice(0, 9), slice(9, 10), slice(10, 50)):
        cache.append(k[:, :, part], v[:, :, part])
    for stored, given in zip(cache.dequantize(), (k, v), strict=True):
        assert stored.shape == (2, 2, 60, dim) and stored.dtype == k.dtype
        assert (stored[:, :, :50].float() - given).norm() <= NOISE[quant] * given.float().norm()
        assert not stored[:, :, 50:].any()


@pytest.mark.parametrize("quant", ["fp8", "int8", "int4"])
def test_quantizes_extreme_rows(backend, quant):
    limits = torch.finfo(backend.half)
    rows = torch.randn(8, 64).clamp(-1, 1)
    rows *= torch.tensor([0, 1000, limits.max, 1e-4, 0, 0, 1e-3, 1])[:, None]
    rows += torch.tensor([0, 0, 0, 0, 5, -limits.max, 100, 0])[:, None]
    rows[7, 3] = 1000
    x = backend.tensor(rows, backend.half)[None, None]
    cache = backend.cache(1, 1, 8, 64, dtype=x.dtype, quant=quant)
    cache.append(x, x)
    for stored in cache.dequantize():
        assert stored.isfinite().all() and not stored[0, 0, 0].any()
        errors = (stored.double() - x).abs().amax(3) / x.abs().amax(3).clamp(min=1e-9).double()
        assert errors.nan_to_num().max() < {"fp8": 0.07, "int8": 0.04, "int4": 0.22}[quant]


@pytest.mark.parametrize("quant", ["fp8", "int8", "int4"])
def test_back_ends_write_nearly_the_same_codes(backend, quant):
    k, v = tokens(backend, 40)
    own = new_cache(backend, capacity=40, quant=quant)
    plain = KVCache(2, 2, 40, 64, dtype=k.dtype, device=k.device, quant=quant)
    own.append(k, v)
    with heedful.use_backend("torch"):
        plain.append(k, v)
    for ours, theirs in zip(own.dequantize(), plain.dequantize(), strict=True):
        assert (ours == theirs).float().mean() > 0.98  # the rest are ties in rounding


def test_sizes():
    def nbytes(quant):
        return KVCache(2, 4, 64, 128, dtype=torch.bfloat16, quant=quant).nbytes / (2 * 4)

    assert nbytes(None) == 64 * 512
    centres = 17 * 256
    assert [(nbytes(x) - centres) / 64 for x in ("fp8", "int8", "int4")] == [264, 264, 156]


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("page_size", [None, 1, 4])
def test_random_changes_match_lists_of_tokens(backend, page_size, on_device):
    chance, rows = random.Random(page_size), [[] for _ in range(4)]
    cache = new_cache(backend, 4, 30, 8, page_size=page_size)
    given = backend.tensor if on_device else list
    for step in range(60):
        change = chance.choice(["append"] * 4 + ["truncate", "reorder", "fork", "reset"])
        if change == "append":
            counts = [chance.randint(0, min(6, 30 - len(row))) for row in rows]
            new = backend.tensor(torch.arange(24).view(4, 1, 6, 1) + 24 * step, torch.float16)
            cache.append(new.expand(4, 2, 6, 8), -new.expand(4, 2, 6, 8), given(counts))
            rows = [
                row + x.flatten()[:n].tolist() for row, x, n in zip(rows, new, counts, strict=True)
            ]
        elif change == "truncate":
            limits = [chance.randint(0, 30) for _ in rows]
            cache.truncate(given(limits))
            rows = [row[:n] for row, n in zip(rows, limits, strict=True)]
        elif change == "reorder":
            order = chance.choices(range(4), k=4)
            cache.reorder(given(order))
            rows = [rows[x] for x in order]
        elif change == "fork":
            source, target = chance.choices(range(4), k=2)
            cache.fork(source, target)
            rows[target] = rows[source]
        else:
            cache.reset(row := chance.randrange(4))
            rows[row] = []
        k, v = cache.dequantize()
        assert cache.lengths.tolist() == list(map(len, rows))
        assert k[:, 1, :, 7].tolist() == [row + [0] * (30 - len(row)) for row in rows]
        assert torch.equal(v, -k)
    assert not cache.overflowed.any()
    cache.reset()
    assert page_size is None or cache.free_pages == 4 * math.ceil(30 / page_size)


def test_forks_share_pages_and_freed_pages_are_reused(backend):
    cache = new_cache(backend, 3, 64, page_size=4, pages=8, quant="int8")
    cache.append(*tokens(backend, 18, 3), [18, 0, 0])
    cache.fork(0, 1)
    cache.reorder([0, 1, 1])
    assert cache.free_pages == 1  # four shared, and a partly filled one for each row
    cache.append(*tokens(backend, 2, 3))
    check_cached(backend.randn(3, 2, 1, 64), cache)
    before = state(cache)
    with pytest.raises(CacheFullError, match="need 10 pages, and has 8"):
        cache.append(*tokens(backend, 1, 3))
    with pytest.raises(CacheFullError, match="pages"):
        cache.append(*tokens(backend, 1, 3), [1, 1, 0])
    assert_unchanged(cache, before)
    cache.reset(0)
    cache.truncate([0, 0, 5])
    assert cache.free_pages == 6
    cache.append(*tokens(backend, 24, 3), [24, 0, 3])
    assert cache.free_pages == 0 and not cache.overflowed.any()
    assert torch.equal(cache.dequantize()[0][2, :, :5], before[0][2, :, :5])


def test_a_fork_with_no_page_left_is_refused(backend):
    cache = new_cache(backend, page_size=4, pages=2)
    cache.append(*tokens(backend, 6), [6, 0])
    before = state(cache)
    with pytest.raises(CacheFullError):
        cache.fork(0, 1)
    assert_unchanged(cache, before)


@pytest.mark.parametrize("page_size", [None, 4])
def test_a_full_cache_raises_before_any_write(backend, page_size, monkeypatch):
    cache = new_cache(backend, capacity=15, page_size=page_size)
    cache.append(*tokens(backend, 9), [2, 9])
    for _ in range(6):
        cache.append(*tokens(backend, 1))
    before = state(cache)
    with pytest.raises(CacheFullError, match="row 1 would hold 16 tokens"):
        heedful.cached_attention(backend.randn(2, 2, 1, 64), cache, *tokens(backend, 1))
    assert_unchanged(cache, before)
    with monkeypatch.context() as patch:
        hide_from_the_host(patch)
        cache.truncate(8)
    cache.append(*tokens(backend, 7))
    assert not cache.overflowed.any()


@pytest.mark.parametrize("page_size", [None, 4])
def test_where_the_host_cannot_know_a_full_row_is_flagged(backend, page_size, monkeypatch):
    hide_from_the_host(monkeypatch)
    pool = {"page_size": 4, "pages": 6} if page_size else {}
    cache = KVCache(
        3, 2, 16 if page_size else 14, 64, dtype=torch.float16, device=backend.device, **pool
    )
    cache.append(*tokens(backend, 13, 3), [1, 13, 3])
    before = state(cache)
    cache.append(*tokens(backend, 4, 3), [3, 4, 2 * bool(page_size)])
    assert cache.lengths.tolist() == [4, 13, 3]
    assert cache.overflowed.tolist() == [False, True, bool(page_size)]
    assert torch.equal(cache.dequantize()[0][1:], before[0][1:])
    if page_size:
        cache.reorder([1, 1, 1])  # three pages are left for their partly filled ones
        cache.reset(0)
        assert cache.overflowed.tolist() == [False, True, True]
    cache.reset()
    assert not cache.overflowed.any()


def test_wrapped_tensors_are_written_in_place_and_within_bounds(backend, monkeypatch):
    memory = backend.randn(2, 2, 18, 2, 64)
    guards = memory[:, :, ::17].clone()
    lengths = backend.tensor([15, 3])
    cache = KVCache.wrap(*memory[:, :, 1:17].transpose(2, 3), lengths)
    k, v = tokens(backend, 1)
    cache.append(k, v)
    assert lengths.tolist() == [16, 4] and cache.lengths is lengths
    assert torch.equal(memory[1, 0, 16], v[0, :, 0])
    hide_from_the_host(monkeypatch)
    cache.append(k, v)
    assert lengths.tolist() == [16, 5] and cache.overflowed.tolist() == [True, False]
    assert torch.equal(memory[:, :, ::17], guards)


def test_a_wrapped_page_table_is_only_read(backend):
    pool, table = backend.randn(2, 5, 2, 4, 64), backend.tensor([[3, 1], [0, -1]], torch.int32)
    cache = KVCache.wrap(*pool, [3, 3], table)
    k, v = tokens(backend, 2)
    cache.append(k, v, [2, 1])
    assert torch.equal(pool[0, 1, :, 0], k[0, :, 1])
    before = pool.clone()
    if backend.device == "cpu":
        with pytest.raises(ValueError, match=r"page table: .* found -1"):
            cache.append(k, v, [0, 1])
    else:
        cache.append(k, v, [0, 1])
        assert cache.overflowed.tolist() == [False, True]
    assert torch.equal(pool, before) and cache.lengths.tolist() == [5, 4]
    cache.reset()
    assert table.tolist() == [[3, 1], [0, -1]]
    with pytest.raises(ValueError, match="caller's"):
        cache.fork(0, 1)


def test_a_refused_fused_call_writes_nothing(backend):
    cache = filled_cache(backend, [3, 5], 16)
    before, (q, k, v) = state(cache), inputs(backend, 1, 1)
    for arguments, options, message in [
        ((q[:, :3], cache, k, v), {}, "q: expected a multiple of the cache's 2 heads"),
        ((q[..., :8], cache, k, v), {}, "q: .* head dim, 64"),
        ((q.float(), cache, k, v), {}, "q: expected the cache's dtype"),
        ((q, cache, k), {}, "v: expected a tensor"),
        ((q, cache, k, v.float()), {}, "v: expected torch.float16"),
        ((q, cache, k[:1], v), {}, "k: .* batch size, 2"),
        ((q, cache, k, v[:, :1]), {}, "v: expected shape"),
        ((q, (k, v)), {}, "cache: expected a KVCache"),
        ((q, cache, k, v), {"window": (-1, 0)}, "window"),
        ((q, cache, k, v), {"mask": q.new_ones(1, 6)}, r"mask: .* \[2, 4, 1, 16\]"),
        ((q, cache, k, v), {"counts": [1]}, "counts: expected 2 values"),
        ((q, cache, k, v), {"counts": [1, 2]}, "counts: expected at most 1"),
        ((q, cache, k, v), {"counts": q.new_ones(2)}, "counts: expected torch.int32"),
        ((q, cache, k, v), {"invariant": 1}, "invariant"),
        ((q, cache, k, v), {"casual": True}, "casual"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            heedful.cached_attention(*arguments, **options)
    for needy in (
        (q.clone().requires_grad_(), cache, k, v),
        (q, cache, k, v.clone().requires_grad_()),
    ):
        with pytest.raises(heedful.UnsupportedError, match="no_grad"):
            heedful.cached_attention(*needy)
    assert_unchanged(cache, before)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: KVCache(0, 1, 8, 8), "batch: expected an integer of 1 or more"),
        (lambda: KVCache(1, 1, 2**30, 8), "capacity: expected at most"),
        (lambda: KVCache(1, 1, 8.0, 8), "capacity: expected an integer"),
        (lambda: KVCache(1, 1, 8, 8, quant="int2"), "quant: expected"),
        (lambda: KVCache(1, 1, 8, 8, quant=("fp8",)), "quant: expected"),
        (lambda: KVCache(1, 1, 8, 8, dtype=torch.int8), "dtype: expected"),
        (lambda: KVCache(1, 1, 8, 8, page_size=3), "page_size: expected a power of two"),
        (lambda: KVCache(1, 1, 8, 8, pages=3), "pages: expected a page_size"),
        (lambda: KVCache(2, 1, 8, 8).truncate(-1), "lengths: expected an integer of 0"),
        (lambda: KVCache(2, 1, 8, 8).reorder(torch.tensor([0, 2])), "rows: expected at most 1"),
        (lambda: KVCache(2, 1, 8, 8).reorder([0]), "rows: expected 2 values"),
        (lambda: KVCache(2, 1, 8, 8).fork(0, 2), "target: expected at most 1"),
        (lambda: KVCache.wrap(torch.ones(1, 1, 4, 8), torch.ones(1, 1, 5, 8)), "v: expected"),
        (lambda: KVCache.wrap(*torch.ones(2, 1, 1, 4, 8), torch.tensor([5])), "lengths: .* most 4"),
        (lambda: KVCache.wrap(*torch.ones(2, 1, 1, 4, 8), [1], torch.ones(1, 1)), "page_table"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_inference_mode_and_autocast(backend):
    with torch.inference_mode():
        cache = new_cache(backend, page_size=4)
        cache.append(*tokens(backend, 3))
    q, k, v = inputs(backend, 1, 1, dtype=torch.float32)
    with torch.autocast(backend.device):
        out = heedful.cached_attention(q, cache, k, v)
    assert torch.equal(out, check_cached(q.half(), cache))
    cache.truncate(1)
    assert cache.lengths.tolist() == [1, 1]


def test_empty_calls(backend):
    cache, (q, k, v) = new_cache(backend, page_size=4), inputs(backend, 0, 0)
    assert heedful.cached_attention(q, cache, k, v).shape == q.shape
    assert not check_cached(backend.randn(2, 2, 3, 64), cache).any()


@pytest.mark.integration
@pytest.mark.parametrize("form", [{}, {"quant": "int4", "page_size": 4}], ids=str)
def test_compiles_whole_and_follows_the_lengths(backend, form):
    def step(q, cache, k, v):
        return heedful.cached_attention(q * 2, cache, k, v, window=(6, 0)) + 1

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    caches = [
        KVCache(2, 2, 16, 64, dtype=torch.float16, device=backend.device, **form) for _ in range(2)
    ]
    with torch._dynamo.config.patch(error_on_recompile=True):
        for _ in range(9):
            q, k, v = inputs(backend, 1, 1)
            assert torch.equal(compiled(q, caches[0], k, v), step(q, caches[1], k, v))
    assert caches[0].lengths.tolist() == [9, 9]
