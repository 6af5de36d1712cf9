import math

import pytest
import torch
from conftest import BACKENDS
from support import EVERYTHING, OPTIONS, assert_lse_close, boundaries, inputs, make_options

import heedful
from heedful._spec.reference import reference

CPU = BACKENDS["torch"]


@pytest.mark.parametrize("names", [*([name] for name in OPTIONS), EVERYTHING], ids="+".join)
def test_weights(names):
    q, k, _ = inputs(CPU, 150, 170, dtype=torch.float32)
    options = make_options(names, CPU, 2, 4, 150, 170)
    weights, lse = heedful.attention_weights(q, k, return_lse=True, **options)
    truth, true_lse = reference(q, k, torch.eye(170).expand(2, 2, -1, -1), **options)
    torch.testing.assert_close(weights, truth.float())
    assert_lse_close(lse, true_lse)


def test_weights_have_the_dtype_of_the_query():
    q, k, _ = inputs(CPU, 3, 0)
    weights = heedful.attention_weights(q, k)
    assert (weights.shape, weights.dtype) == ((2, 4, 3, 0), q.dtype)


def test_merging_parts_gives_the_whole(backend):
    q, k, v = inputs(backend, 20, 90, dtype=backend.finest)
    sinks = backend.randn(4)
    parts = [
        heedful.attention(q, k[:, :, keys], v[:, :, keys], return_lse=True, sinks=own_sinks)
        for keys, own_sinks in ((slice(0, 0), sinks), (slice(0, 7), None), (slice(7, 90), None))
    ]
    outputs, lses = zip(*parts, strict=True)
    out, lse = heedful.merge(outputs, lses)
    truth, true_lse = reference(q, k, v, sinks=sinks)
    torch.testing.assert_close(out.double(), truth, atol=8 * torch.finfo(q.dtype).eps, rtol=0)
    assert_lse_close(lse, true_lse)
    assert torch.equal(heedful.merge(torch.stack(outputs), torch.stack(lses))[0], out)


def test_merging_packed_results():
    q, k, v = torch.randn(3, 4, 4, 8)  # as many tokens as heads, so a mix-up has a valid shape
    cu = boundaries(CPU, [4])
    parts = [
        heedful.varlen_attention(q, k, v, cu, torch.tensor(keys), 4, 4, return_lse=True)
        for keys in ([0, 1], [1, 4])
    ]
    whole = heedful.varlen_attention(q, k, v, cu, cu, 4, 4, return_lse=True)
    torch.testing.assert_close(heedful.merge(*zip(*parts, strict=True)), whole)


def test_merging_only_empty_parts():
    junk, empty = torch.full((1, 1, 2, 3), math.nan), torch.full((1, 1, 2), -math.inf)
    out, lse = heedful.merge([junk, junk], [empty, empty])
    assert not out.any()
    assert torch.equal(lse, empty)
