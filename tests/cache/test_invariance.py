"""With `invariant=True`, a token has the same bits however it arrives."""

import itertools

import numpy as np
import pytest
import torch
from conftest import skip_if_refused
from support import boundaries, check, check_gradients, inputs

import heedful

LENGTH = 300


@pytest.fixture(autouse=True)
def _products_in_one_order(monkeypatch):
    """For Triton's interpreter. On some CPUs, NumPy's BLAS sums a row by its place in the tile."""

    def matmul(a, b, dtype):
        return np.multiply(a[..., None], b[..., None, :, :], dtype=dtype, order="C").sum(-2)

    monkeypatch.setattr(np, "matmul", matmul)


def options_named(backend, name):
    if name == "plain":
        return {"invariant": True, "causal": True}
    tensors = {"sinks": backend.randn(4), "alibi": backend.tensor(torch.rand(4) / 8)}
    return {"invariant": True, "causal": True, "window": (100, 0), "softcap": 3.0, **tensors}


def in_pieces(backend, q, k, v, cuts, capacity, options, **form):
    """Row 1 of a cache takes the tokens, in packed steps beside another sequence."""
    cache, found = backend.cache(3, 2, capacity, 32, dtype=q.dtype, **form), []
    for start, stop in itertools.pairwise(cuts):
        own = [x[0, :, start:stop].transpose(0, 1) for x in (q, k, v)]
        step = [torch.cat([x[:1].expand(3, -1, -1), x]) for x in own]
        edges = boundaries(backend, [3, stop - start])
        out, lse = heedful.varlen_cached_attention(
            step[0], cache, edges, LENGTH, *step[1:], rows=[2, 1], return_lse=True, **options
        )
        found.append(torch.cat([out[3:].transpose(0, 1), lse[:, 3:, None]], 2))
    return torch.cat(found, 1)


@pytest.mark.parametrize("name", ["plain", "others"])
def test_prompts_chunks_and_steps_agree_with_training(backend, name):
    q, k, v = inputs(backend, LENGTH, LENGTH, 32, batch=1, dtype=backend.finest)
    options = options_named(backend, name)
    with skip_if_refused():
        out = check(q, k, v, **options)
    trained, lse = heedful.attention(q.clone().requires_grad_(), k, v, return_lse=True, **options)
    assert torch.equal(trained, out)
    pieces = in_pieces(backend, q, k, v, [0, 7, 8, 270, 271, LENGTH], 400, options, page_size=4)
    assert torch.equal(pieces, torch.cat([out, lse[..., None]], 3)[0])

    cache = backend.cache(1, 2, LENGTH, 32, dtype=q.dtype)
    cache.append(k, v)
    assert torch.equal(heedful.cached_attention(q[:, :, -1:], cache, **options), out[:, :, -1:])
    packed = [torch.cat([x[0, :, :5], x[0, :, :40]], 1).transpose(0, 1) for x in (q, k, v)]
    edges = boundaries(backend, [5, 40])
    found = heedful.varlen_attention(*packed, edges, edges, 40, 40, **options)
    assert torch.equal(found[5:].transpose(0, 1), out[0, :, :40])


def test_a_quantized_cache(backend):
    q, k, v = inputs(backend, 90, 90, 32, batch=1)
    options = options_named(backend, "plain")
    with skip_if_refused():
        whole = in_pieces(backend, q, k + 3, v, [0, 90], 90, options, quant="int8")
    pieces = in_pieces(
        backend, q, k + 3, v, [0, 9, 20, 21, 90], 128, options, quant="int8", page_size=16
    )
    assert torch.equal(whole, pieces)


def test_gradients(backend):
    with skip_if_refused():
        check_gradients(
            *inputs(backend, 70, 70, 32), with_lse=True, **options_named(backend, "others")
        )


@pytest.mark.parametrize("other", [{"dropout": 0.1}, {"indices": torch.zeros(1, 1, 2, 1).int()}])
def test_what_cannot_be_invariant_is_refused(other):
    with pytest.raises(
        heedful.UnsupportedError, match=f"invariant=True takes no {next(iter(other))}"
    ):
        heedful.attention(*torch.randn(3, 1, 1, 2, 8), invariant=True, **other)


@pytest.mark.parametrize("heads", [(4, 2), (6, 2)])
def test_a_prompt_and_its_decoding_steps(backend, heads):
    q, k, v = inputs(backend, 40, 700, 32, heads=heads, batch=1)
    options = {"invariant": True, "causal": True, "window": (500, 0)}
    with skip_if_refused():
        whole = check(q, k, v, **options)
    cache = backend.cache(1, 2, 1000, 32, dtype=q.dtype)
    cache.append(k[:, :, :660], v[:, :, :660])
    for start, stop in itertools.pairwise([0, 1, 2, 39, 40]):
        new = (x[:, :, 660 + start : 660 + stop] for x in (k, v))
        out = heedful.cached_attention(q[:, :, start:stop], cache, *new, **options)
        assert torch.equal(out, whole[:, :, start:stop])
