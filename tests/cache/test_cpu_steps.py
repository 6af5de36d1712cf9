"""The CPU's short way through a decoding step, with chunks so small that every cut occurs."""

import math
import random

import pytest
import torch
from conftest import BACKENDS
from support import make_options

import heedful
from heedful._backends.torch import cached, steps
from heedful._spec.reference import error_and_limit, reference


@pytest.fixture(autouse=True)
def _on_torch():
    with heedful.use_backend("torch"):
        yield


def filled(lengths, dtype=torch.float32, heads=2, dims=(32, 32), offset=0.0, **form):
    batch, longest = len(lengths), max(lengths)
    cache = heedful.KVCache(batch, heads, 200, dims[0], value_dim=dims[1], dtype=dtype, **form)
    k = torch.randn(batch, heads, longest, dims[0]) + offset * torch.randn(heads, 1, dims[0])
    cache.append(k.to(dtype), torch.randn(batch, heads, longest, dims[1]).to(dtype), lengths)
    return cache


@pytest.mark.parametrize("seed", range(60))
def test_a_step_however_it_is_cut(monkeypatch, seed):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    monkeypatch.setattr(steps, "ENTRIES_PER_THREAD", 2 ** chance.choice([9, 12, 18]))
    monkeypatch.setattr(steps, "FEWEST_TOKENS", 16)
    monkeypatch.setattr(cached, "attend", None)  # the long way must not be needed
    dtype = chance.choice([torch.float32, torch.float32, torch.bfloat16, torch.float16])
    quant = chance.choice([None, "fp8", "int8", "int4", ("int8", "int4"), (None, "fp8")])
    page_size = chance.choice([1, 4, 16] + [None] * 3 * bool(quant))
    lengths = [chance.choice([4, 17, 150, 150]) for _ in range(chance.choice([1, 3]))]
    dims, offset = chance.choice([(32, 32), (40, 24), (16, 64)]), chance.choice([0, 5])
    cache = filled(lengths, dtype, 2, dims, offset, quant=quant, page_size=page_size)
    heads, q_len = chance.choice([2, 6]), chance.choice([1, 1, 3])
    q = torch.randn(len(lengths), q_len, heads, dims[0]).to(dtype).transpose(1, 2)
    names = chance.choice([(), (), ("window",), ("softcap", "sinks")])
    options = make_options(names, BACKENDS["torch"], len(lengths), heads, q_len, 200)
    found = heedful.cached_attention(q, cache, return_lse=True, **options)
    stored = cache.dequantize()

    def expected(precision):
        rows = (
            reference(q[[n]], *(x[[n], :, :length] for x in stored), dtype=precision, **options)
            for n, length in enumerate(lengths)
        )
        return map(torch.cat, zip(*rows, strict=True))

    options = {"causal": True} | options
    for error, limit in map(error_and_limit, found, expected(torch.float64), expected(dtype)):
        assert error <= limit


@pytest.mark.parametrize("pool", ["full", "with holes", "shared", "sparse"])
def test_a_pool_is_read_where_it_lies_if_that_is_safe(monkeypatch, pool):
    table, lengths = torch.randperm(12).view(3, 4).int(), [64, 17, 50]
    k, v = torch.randn(2, 40, 2, 16, 32)
    if pool != "full":
        table[1, 2:] = -1
    if pool == "shared":
        table[2, 0] = table[0, 0]
    table *= 3 if pool == "sparse" else 1
    dense, q = [x[table].transpose(1, 2).flatten(2, 3) for x in (k, v)], torch.randn(3, 6, 1, 32)
    for x in (k, v):
        x[~torch.isin(torch.arange(40), table)] = math.nan
    if pool in ("full", "with holes"):
        monkeypatch.setattr(steps, "Chunks", None)
    found = heedful.cached_attention(q, heedful.KVCache.wrap(k, v, lengths, table), return_lse=True)
    mask = (torch.arange(64) < torch.tensor(lengths)[:, None])[:, None, None]
    torch.testing.assert_close(found, tuple(x.float() for x in reference(q, *dense, mask=mask)))


def test_an_engines_own_pages_are_read_in_their_layout():
    k, v = torch.randn(2, 9, 16, 2, 32).transpose(2, 3)
    table, q = torch.randperm(9).view(3, 3).int(), torch.randn(3, 4, 1, 32)
    cache = heedful.KVCache.wrap(k, v, [40] * 3, table)
    dense = (x[table].transpose(1, 2).flatten(2, 3)[:, :, :40] for x in (k, v))
    torch.testing.assert_close(heedful.cached_attention(q, cache), reference(q, *dense)[0].float())


@pytest.mark.parametrize("form", [{}, {"page_size": 16}, {"quant": "int8"}], ids=str)
def test_a_nan_key_spoils_only_its_own_sequence(form):
    cache, q = filled([30, 30], **form), torch.randn(2, 2, 1, 32)
    k = torch.randn(2, 2, 1, 32).index_fill(0, torch.tensor(0), math.nan)
    out = heedful.cached_attention(q, cache, k, torch.ones_like(k))
    assert out[0].isnan().all() and out[1].isfinite().all()


@pytest.mark.parametrize("quant", [None, "int4"])
def test_packed_single_tokens_take_the_short_way(monkeypatch, quant):
    cache = filled([30, 70, 5, 41], offset=5, page_size=16, quant=quant)
    q, rows = torch.randn(5, 4, 32), [3, -1, 0, 1]
    step = q, cache, [1, 2, 2, 3, 4], 8
    long_way = heedful.varlen_cached_attention(*step, rows=rows, return_lse=True)[0]
    monkeypatch.setattr(cached, "attend", None)
    torch.testing.assert_close(heedful.varlen_cached_attention(*step, rows=rows), long_way)
