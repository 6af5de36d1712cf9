"""Quantized keys with a large constant part, as many models have."""

import pytest
import torch
from support import assert_close, inputs, ragged_reference

import heedful

# Of the error's size over that of the keys' varying part.
NOISE = {"fp8": 0.035, "int8": 0.015, "int4": 0.12}


def offset_inputs(backend, q_len, k_len, dim=64, batch=2, dtype=torch.float16):
    """Each row and head has its own constant, which is large in a few channels."""
    q, k, v = inputs(backend, q_len, k_len, dim, batch=batch, dtype=dtype)
    constant = backend.randn(batch, 2, 1, dim, dtype=dtype)
    constant *= torch.where(torch.arange(dim, device=k.device) % 5 == 0, 30, 1)
    return q, k + constant, v, k


def new_cache(backend, k, quant, capacity=None, **form):
    batch, heads, tokens, dim = k.shape
    return backend.cache(batch, heads, capacity or tokens, dim, dtype=k.dtype, quant=quant, **form)


@pytest.mark.parametrize("dim", [24, 128])
@pytest.mark.parametrize("quant", NOISE)
def test_the_constant_part_costs_no_precision(backend, quant, dim):
    _, k, v, varying = offset_inputs(backend, 1, 48, dim)
    k[:, :, 0] = 300  # a first token is often unlike the others
    cache = new_cache(backend, k, quant)
    cache.append(k, v)
    stored = cache.dequantize()[0]
    assert torch.equal(stored[:, :, :16], k[:, :, :16])
    assert (stored - k).float().norm() <= NOISE[quant] * varying[:, :, 16:].float().norm()


@pytest.mark.parametrize("quant", NOISE)
def test_keys_far_from_the_centre_lose_nothing_by_it(backend, quant):
    _, k, v, varying = offset_inputs(backend, 1, 48)
    k[:, :, 16:] = varying[:, :, 16:] / 100
    k[0, 0, 3, 7] = torch.nan
    cache = new_cache(backend, k, quant)
    cache.append(k, v)
    stored = cache.dequantize()[0]
    assert stored.isnan().sum() == 1
    assert (stored - k)[:, :, 16:].float().norm() <= NOISE[quant] * k[:, :, 16:].float().norm()


@pytest.mark.parametrize("page_size", [None, 4])
@pytest.mark.parametrize("quant", ["int8", "int4"])
def test_what_is_stored_depends_on_a_rows_own_tokens_alone(backend, quant, page_size):
    _, k, v, _ = offset_inputs(backend, 1, 22, batch=3)
    whole, cache = (new_cache(backend, k, quant, page_size=page_size) for _ in range(2))
    whole.append(k, v)
    cache.append(k.roll(1, 0), v)
    cache.reset(1)
    cache.reorder([1, 2, 1])
    cache.fork(1, 2)
    cache.truncate([0, 13, 0])  # row 1 holds its own keys, by way of row 2
    cache.reorder([0, 1, 2])
    cache.append(k, v, [13, 0, 13])
    for token in range(13, 18):
        cache.append(k[:, :, token : token + 1], v[:, :, token : token + 1])
    cache.append(k[:, :, 18:], v[:, :, 18:])
    assert torch.equal(cache.dequantize()[0], whole.dequantize()[0])
    cache.fork(2, 0)
    assert torch.equal(cache.dequantize()[0], whole.dequantize()[0][[2, 1, 2]])


@pytest.mark.parametrize(
    ("quant", "dim", "q_len"), [("fp8", 72, 1), ("int4", 128, 2), ("int8", 64, 19)]
)
def test_options_that_see_the_constant_come_out_right(backend, quant, dim, q_len):
    lengths = [90, 19] if backend.interpreted else [1500, 19]
    q, k, v, varying = offset_inputs(backend, q_len, lengths[0], dim)
    k[:, :, 5::7] = varying[:, :, 5::7]  # these are stored whole
    cache = new_cache(backend, k, quant, page_size=8 if q_len == 2 else None)
    cache.append(k, v, lengths)
    stored, sinks = cache.dequantize(), backend.randn(4, dtype=torch.float32)
    for options in ({"softcap": 20.0, "sinks": sinks}, {"window": (12, 0)}):
        out, lse = heedful.cached_attention(q, cache, return_lse=True, **options)
        truth, true_lse = ragged_reference(q, *stored, lengths, causal=True, **options)
        plain, _ = ragged_reference(q, *stored, lengths, dtype=q.dtype, causal=True, **options)
        assert_close(out, truth, plain)
        # Kernels add the centre in float32, and `dequantize` rounds the sum to float16.
        rounding = (q.double().abs().sum(3).max() * k.abs().max() * 2**-11 / dim).item()
        torch.testing.assert_close(lse.double(), true_lse, atol=rounding, rtol=0)
