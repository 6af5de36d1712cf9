"""The contract of `cached_attention`, on every back end."""

import math
import random

import pytest
import torch
from conftest import skip_if_refused
from support import (
    EVERYTHING,
    OPTIONS,
    check,
    check_cached,
    filled_cache,
    inputs,
    make_options,
    ramp,
)

import heedful

QUANTS = [None, "fp8", "int8", "int4"]


@pytest.mark.parametrize("page_size", [None, 16])
@pytest.mark.parametrize("quant", [*QUANTS, ("int8", "int4"), (None, "fp8")], ids=str)
def test_formats(backend, quant, page_size):
    lengths = [1300, 0, 1, 77]
    cache = filled_cache(
        backend, lengths, 1400, 128, 2, backend.half, quant=quant, page_size=page_size
    )
    check_cached(backend.randn(4, 8, 1, 128, dtype=backend.half), cache)


@pytest.mark.parametrize("quant", QUANTS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_dtypes(backend, dtype, quant):
    with skip_if_refused():
        cache = filled_cache(backend, [500, 30], 512, dtype=dtype, quant=quant)
        check_cached(backend.randn(2, 4, 2, 64, dtype=dtype), cache)


@pytest.mark.parametrize(
    ("dim", "value_dim", "quant"),
    [(5, 3, None), (8, 8, "int4"), (24, 40, "fp8"), (72, 72, None), (80, 96, "int4"),
     (192, 128, "int8"), (256, 256, None), (256, 256, "int4"), (512, 512, None)],
)  # fmt: skip
def test_head_dims(backend, dim, value_dim, quant):
    with skip_if_refused():
        cache = filled_cache(backend, [300, 9], 300, dim, 1, quant=quant, value_dim=value_dim)
        check_cached(backend.randn(2, 3, 1, dim), cache)


@pytest.mark.parametrize(
    ("dim", "form"),
    [(64, {"page_size": 16}), (128, {"quant": "int4", "page_size": 4}), (64, {"quant": "fp8"}),
     (80, {"quant": (None, "int8"), "value_dim": 48})],
    ids=str,
)  # fmt: skip
def test_long_chunks_over_pages_and_codes(backend, dim, form):
    on_gpu = backend.device == "cuda"
    lengths, tokens = ([900, 0, 131, 1000], 300) if on_gpu else ([90, 0], 64)
    cache = filled_cache(backend, lengths, max(lengths), dim, 1, **form)
    q = backend.randn(len(lengths), 16, tokens, dim)
    check_cached(q, cache)
    if on_gpu:
        names = ["prefix", "alibi-by-item", "softcap", "sinks"]
        check_cached(q, cache, **make_options(names, backend, 4, 16, tokens, 1000))


@pytest.mark.parametrize("page_size", [1, 4, 256])
def test_page_sizes(backend, page_size):
    cache = filled_cache(backend, [13, 600], 601, page_size=page_size)
    check_cached(backend.randn(2, 4, 1, 64), cache)


@pytest.mark.parametrize("quant", [None, "int4"])
@pytest.mark.parametrize("q_len", [4, 7, 20, 70])
def test_query_lengths(backend, q_len, quant):
    cache = filled_cache(backend, [300, 70, 3], 300, quant=quant, page_size=16)
    q = backend.randn(3, q_len, 6, 64).transpose(1, 2)
    check_cached(q, cache)
    check_cached(q, cache, causal=False)
    check_cached(q, cache, window=(50, 0))
    q[1, :, 2:] = math.nan
    check_cached(q, cache, counts=[q_len, 2, 0])


@pytest.mark.parametrize("names", [*((name,) for name in OPTIONS), EVERYTHING], ids="+".join)
def test_options(backend, names):
    cache = filled_cache(backend, [900, 131], 1000)
    options = {"causal": False} | make_options(names, backend, 2, 4, 3, 1000)
    check_cached(backend.randn(2, 4, 3, 64), cache, **options)


@pytest.mark.parametrize("q_len", [1, 50])
def test_every_option_on_quantized_pages(backend, q_len):
    cache = filled_cache(backend, [900, 131], 1000, quant="int4", page_size=8)
    options = make_options(EVERYTHING, backend, 2, 4, q_len, 1000)
    check_cached(backend.randn(2, 4, q_len, 64), cache, counts=[q_len, q_len // 2], **options)


def test_masks_that_hide_long_stretches(backend):
    cache = filled_cache(backend, [3000] * 4, 3000, heads=1)
    keys = backend.tensor(torch.arange(3000))
    mask = torch.stack([keys >= 2500, keys < 3, keys == 1537, keys < 0])[:, None, None]
    check_cached(backend.randn(4, 2, 1, 64), cache, mask=mask)


@pytest.mark.parametrize("seed", range(6))
def test_random_batches(backend, seed):
    chance = random.Random(seed)
    batch = chance.choice([1, 3, 40] if backend.device == "cpu" else [1, 3, 40, 700])
    longest = 2000 if batch < 10 else 200 if backend.interpreted else 900
    lengths = [int(longest * chance.random() ** chance.choice([0, 1, 6])) for _ in range(batch)]
    cache = filled_cache(backend, lengths, longest, page_size=chance.choice([None, 16]))
    q = backend.randn(batch, 4, chance.choice([1, 2]), 64)
    check_cached(q, cache, window=chance.choice([None, (300, 0)]))


@pytest.mark.parametrize("page_size", [None, 4])
@pytest.mark.parametrize("quant", [None, "int4"])
def test_fused_and_decomposed_give_the_same_bits(backend, quant, page_size):
    form = {"dtype": torch.float16, "quant": quant, "page_size": page_size}
    fused, apart = (backend.cache(2, 2, 128, 64, **form) for _ in range(2))
    for tokens, counts in [(111, [111, 50]), (1, None), (1, [0, 1]), (5, None)]:
        q, k, v = inputs(backend, tokens, tokens)
        out = heedful.cached_attention(q, fused, k, v, counts=counts)
        apart.append(k, v, counts)
        assert torch.equal(out, check_cached(q, apart, counts))
    assert fused.lengths.tolist() == [117, 57]
    assert all(map(torch.equal, fused.dequantize(), apart.dequantize()))


@pytest.mark.parametrize("quant", [None, "int8"])
def test_invariant_bits_do_not_depend_on_batch_or_capacity(backend, quant):
    length, crowd = (700, 3) if backend.device == "cpu" else (4096, 64)
    q, k, v = inputs(backend, 1, length, 128, heads=(8, 2), batch=crowd, dtype=backend.half)
    counts = [length, *torch.randint(length, (crowd - 1,)).tolist()]
    outs = []
    for batch, capacity in [(1, length), (crowd, length), (1, 8 * length)]:
        cache = backend.cache(batch, 2, capacity, 128, dtype=q.dtype, quant=quant)
        cache.append(k[:batch], v[:batch], counts[:batch])
        with skip_if_refused():
            outs.append(check_cached(q[:batch], cache, invariant=True)[0])
    assert torch.equal(outs[0], outs[1]) and torch.equal(outs[0], outs[2])


def test_very_negative_and_huge_scores_across_splits(backend):
    for key in (-64.0, 20000.0):
        q, k, v = ramp(backend, 1, 2000, 128, dtype=torch.float16)
        cache = heedful.KVCache.wrap(k.fill_(key), v, [1100])
        out = heedful.cached_attention(q.fill_(32), cache)
        assert out.unique().tolist() == [549.5]


def test_a_late_peak_outweighs_all_earlier_parts(backend):
    q, k, v = inputs(backend, 1, 3000, batch=1)
    k[:, :, 2900] = 40 * q[:, ::2, 0]
    check_cached(q, heedful.KVCache.wrap(k, v))


@pytest.mark.parametrize("quant", QUANTS)
def test_nan_stays_in_its_own_row(backend, quant):
    q, k, v = inputs(backend, 1, 600, batch=4)
    q[0, :, :, 3] = k[1, :, 400, 9] = math.nan
    v[2, :, 5, 0] = math.inf if quant else math.nan
    cache = backend.cache(4, 2, 600, 64, dtype=q.dtype, quant=quant)
    cache.append(k, v)
    out = heedful.cached_attention(q, cache)
    assert out[:2].isnan().all() and out[2, ..., 0].isnan().all() and out[3].isfinite().all()


@pytest.mark.parametrize("quant", QUANTS[1:])
def test_long_splits_of_off_centre_values(backend, quant):
    length, batch = (2048, 1) if backend.device == "cpu" else (16384, 140)
    q, k, v = inputs(backend, 1, length, 128, heads=(2, 1), batch=batch, dtype=backend.half)
    cache = backend.cache(batch, 1, length, 128, dtype=q.dtype, quant=quant)
    cache.append(k + 2, v + 5)
    check_cached(q, cache)


@pytest.mark.parametrize("q_len", [1, 5, 16])
def test_plain_calls_with_short_queries(backend, q_len):
    q, k, v = inputs(backend, q_len, 1500, heads=(6, 2))
    check(q, k, v, causal=True)
    check(q, k.transpose(1, 2).contiguous().transpose(1, 2), v[:1].expand(2, -1, -1, -1))
    check(q, k, v, **make_options(EVERYTHING, backend, 2, 6, q_len, 1500))


def test_wrapped_tensors_in_any_layout(backend):
    q = backend.randn(2, 4, 1, 64)
    k, v = backend.randn(2, 90, 2, 2, 64).permute(0, 2, 3, 1, 4)
    check_cached(q, heedful.KVCache.wrap(k, v, backend.tensor([90, 7])))
    transposed = backend.randn(2, 2, 64, 90).mT
    check_cached(
        q, heedful.KVCache.wrap(transposed, backend.randn(2, 2, 90, 65)[..., 1:], [33, 90])
    )
    k, v = backend.randn(9, 2, 24, 2, 64).permute(1, 0, 3, 2, 4)
    table = backend.tensor([[8, 0, 3, 99], [2, -1, -1, 99]])[:, :3]
    check_cached(q, heedful.KVCache.wrap(k, v, [70, 24], table))


def test_explain(backend):
    cache = filled_cache(backend, [5], 8)
    assert heedful.explain(backend.randn(1, 2, 1, 64), cache).backend == backend.name


@pytest.mark.parametrize("form", [{"quant": "fp8"}, {"page_size": 1}], ids=str)
def test_a_chunk_of_wide_heads_that_is_too_short_to_copy(backend, form):
    cache = filled_cache(backend, [130, 100], 130, 256, 1, **form)
    check_cached(backend.randn(2, 3, 100, 256), cache)
