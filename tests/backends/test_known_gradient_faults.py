"""Inputs that have broken the backward passes of other attention kernels.

`heedful check` holds more. These need options beyond SDPA's, or ask more than it asks of a peer.
"""

import pytest
import torch
from conftest import skip_if_refused
from support import (
    boundaries,
    check_gradients,
    inputs,
)

import heedful
from heedful._spec.reference import reference


def test_row_of_lowest_floats_shares_its_gradient_among_the_keys(backend):
    q, k, v = inputs(backend, 3, 4, 8, heads=(1, 1), batch=1, dtype=backend.finest)
    mask = torch.ones(3, 4, device=backend.device)
    mask[0] = torch.finfo(torch.float32).min
    heedful.attention(q, k, v.requires_grad_(), mask=mask)[:, :, 0].sum().backward()
    torch.testing.assert_close(v.grad, torch.full_like(v, 0.25))


@pytest.mark.parametrize("length", [64, 192, 704])
def test_very_negative_logits_in_a_half_full_tile(backend, length):
    if backend.interpreted and length > 200:
        length = 96
    q, k, v = inputs(backend, length, length, heads=(1, 1), batch=1, dtype=backend.half)
    q, k = q / 10, k / 10
    q[..., 0], k[..., 0] = 1, -960
    mask = backend.tensor(torch.ones(length, length, dtype=torch.bool).tril())
    for options in ({"mask": mask}, {}):
        check_gradients(q, k, v, **options)


def test_float32_does_not_use_tf32(backend):
    tensors = [
        x.requires_grad_() for x in inputs(backend, 128, 128, 32, None, (1, 1), 1, torch.float32)
    ]
    with skip_if_refused():
        out = heedful.attention(*tensors, causal=True)
    truth, d_out = reference(*tensors, causal=True)[0], torch.randn_like(out)
    found = [torch.autograd.grad(x, tensors, d_out.to(x.dtype)) for x in (out, truth)]
    torch.testing.assert_close(*found, atol=1e-5, rtol=0)


def test_sequences_with_keys_but_no_queries(backend):
    shrink = 1 if backend.device == "cuda" else 32
    cu_q = backend.tensor([0, 0, 1208, 2048, 2048]) // shrink
    cu_k = backend.tensor([0, 2538, 4280, 5120, 8192]) // shrink
    q = backend.randn(2048 // shrink, 4, 256, dtype=backend.half)
    k, v = backend.randn(2, 8192 // shrink, 1, 256, dtype=backend.half)
    found = check_gradients(q, k, v, (cu_q, cu_k))
    for x in (found["k"], found["v"]):
        assert not x[: cu_k[1]].any() and not x[cu_k[3] :].any()


def test_tokens_after_the_last_boundary_get_zeros(backend):
    lengths, heads = ([144, 288, 512], 16) if backend.device == "cuda" else ([36, 72, 20], 2)
    tensors, cu = backend.randn(3, sum(lengths) + 2, heads, 64), boundaries(backend, lengths)
    dirt = [torch.full_like(tensors[0], torch.nan) for _ in range(12)]
    del dirt
    assert not any(x[-2:].any() for x in check_gradients(*tensors, (cu, cu)).values())


def test_backward_is_not_causal_unless_asked(backend):
    q, k, v = inputs(backend, 128, 128, heads=(1, 1), batch=1)
    heedful.attention(q.zero_(), k, v.requires_grad_()).sum().backward()
    assert torch.equal(v.grad, torch.ones_like(v))


def test_many_rows_of_a_group_on_few_keys(backend):
    sizes = {"heads": (8, 1), "batch": 1, "dtype": backend.finest}
    for _ in range(1 if backend.interpreted else 20):
        check_gradients(*inputs(backend, 400, 3, 24, 128, **sizes))


@pytest.mark.parametrize("lead", [4, 7, 12, 14, 3000])
@pytest.mark.parametrize("dim", [24, 128])
def test_rows_that_one_key_dominates(backend, dim, lead):
    """The output is nearly that key's value, and the gradients come from the small difference."""
    for dtype in dict.fromkeys([torch.float16, backend.half]):
        q, k, v = inputs(backend, 2, 5, dim, heads=(1, 1), batch=1, dtype=dtype)
        q, k = q / 4, k / 4
        q[..., 0], k[..., 0] = lead, 0
        k[:, :, 3, 0] = 1
        check_gradients(q, k, v, scale=1.0)


@pytest.mark.parametrize("sinks", [None, [-9.0, 1.0]], ids=["alone", "sinks"])
def test_equal_values_and_slopes_far_from_the_keys(backend, sinks):
    """The scores' gradients nearly cancel, and each distance multiplies their rounding."""
    options = {"alibi": backend.tensor([0.01, 0.02]), "sinks": sinks and backend.tensor(sinks)}
    for dtype in dict.fromkeys([backend.finest, torch.float16]):
        for _ in range(3 if backend.interpreted else 20):
            q, k, v = inputs(backend, 13, 300, heads=(2, 2), batch=1, dtype=dtype)
            check_gradients(q, k, v[:, :, :1].expand_as(v), **options)
