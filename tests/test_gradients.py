"""Calls that need gradients or dropout, which the torch back end serves."""

import pytest
import torch
from conftest import BACKENDS, HAS_GPU
from support import EVERYTHING, OPTIONS, boundaries, inputs, make_options, packed_reference, ramp

import heedful
from heedful._core.reference import reference

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")
HERE = BACKENDS["torch-gpu" if HAS_GPU else "torch"]


def assert_same_gradients(ours, truth, tensors, options):
    leaves = [
        *tensors,
        *(x for x in options.values() if torch.is_tensor(x) and x.is_floating_point()),
    ]
    for x in leaves:
        x.requires_grad_()
    results = ours(), truth()
    torch.testing.assert_close(*results)
    seeds = [torch.randn_like(x) for x in results[0]]
    torch.testing.assert_close(*(torch.autograd.grad(x, leaves, seeds) for x in results))


def in_float64(options):
    return {
        n: x.double() if torch.is_tensor(x) and x.is_floating_point() else x
        for n, x in options.items()
    }


@pytest.mark.parametrize("names", [*([name] for name in OPTIONS), EVERYTHING], ids="+".join)
def test_gradients(names):
    tensors = inputs(HERE, 160, 150, 8, 4, dtype=torch.float64)
    options = in_float64(make_options(names, HERE, 2, 4, 160, 150))
    assert_same_gradients(
        lambda: heedful.attention(*tensors, return_lse=True, **options),
        lambda: reference(*tensors, **options),
        tensors,
        options,
    )


@pytest.mark.parametrize("names", [["causal"], EVERYTHING], ids=len)
def test_packed_gradients(names):
    tensors = [HERE.randn(n, h, 8, dtype=torch.float64) for n, h in ((50, 4), (70, 2), (70, 2))]
    cu = boundaries(HERE, [0, 30, 10, 5], 2), boundaries(HERE, [9, 40, 0, 15])
    options = in_float64(make_options(names, HERE, 4, 4, 30, 40))
    assert_same_gradients(
        lambda: heedful.varlen_attention(*tensors, *cu, 30, 40, return_lse=True, **options),
        lambda: packed_reference(*tensors, *cu, **options),
        tensors,
        options,
    )


def test_long_rows_are_recomputed_and_not_stored():
    q, k, v = (
        x.requires_grad_() for x in inputs(HERE, 2500, 2500, 8, None, (1, 1), 1, torch.float64)
    )
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: saved.append(x.numel()) or x, lambda x: x
    ):
        out = heedful.attention(q, k, v, causal=True)
    assert sum(saved) < 2500**2 / 10
    truth = reference(q, k, v, causal=True)[0]
    torch.testing.assert_close(
        *(torch.autograd.grad(x.square().sum(), (q, k, v)) for x in (out, truth))
    )


def test_padding_row_gets_zero_gradients():
    q, k, v = (x.requires_grad_() for x in ramp(HERE, 6, 10, heads=2))
    mask = torch.ones(6, 10, dtype=torch.bool, device=q.device).tril()
    mask[5] = False
    heedful.scaled_dot_product_attention(q, k, v, mask).sum().backward()
    assert all(x.grad.isfinite().all() for x in (q, k, v))
    assert not q.grad[:, :, 5].any()


def test_gradients_without_keys_are_zero():
    q, k, v = (x.requires_grad_() for x in inputs(HERE, 3, 0))
    heedful.attention(q, k, v).sum().backward()
    assert torch.equal(q.grad, torch.zeros_like(q))


def test_forward_mode_and_second_derivatives():
    tensors = [x.requires_grad_() for x in inputs(HERE, 3, 4, 2, None, (2, 1), 1, torch.float64)]

    def call(*qkv):
        return heedful.attention(*qkv, causal=True)

    assert torch.autograd.gradcheck(call, tensors, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(call, tensors)


def test_function_transforms():
    q, k, v = inputs(HERE, 5, 5, 8, dtype=torch.float64)
    gradient = torch.func.grad(lambda x: heedful.attention(x, k, v).square().sum())(q)
    torch.testing.assert_close(
        gradient, torch.func.grad(lambda x: reference(x, k, v)[0].square().sum())(q)
    )
    mapped = torch.vmap(lambda x: heedful.attention(x, k, v))(torch.stack([q, -q]))
    torch.testing.assert_close(mapped[1], heedful.attention(-q, k, v))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_dropout_drops_and_rescales_weights(mode):
    q, k, _ = inputs(HERE, 64, 64, 8, dtype=torch.float32)
    identity = torch.eye(64, device=q.device).expand(2, 2, -1, -1)
    with mode():
        kept = heedful.attention(q, k, identity, dropout=0.25)
        assert not torch.equal(kept, heedful.attention(q, k, identity, dropout=0.25))
        assert not heedful.attention(q, k, identity, dropout=1.0).any()
    assert (kept == 0).float().mean().item() == pytest.approx(0.25, abs=0.01)
    torch.testing.assert_close(kept, heedful.attention_weights(q, k) * (kept != 0) / 0.75)


def test_backward_sees_the_same_dropout():
    q, k, v = inputs(HERE, 2100, 40, 8, heads=(1, 1), batch=1, dtype=torch.float64)
    out = heedful.attention(q, k, v.requires_grad_(), dropout=0.5)
    # The output is linear in v, so this holds only if the same weights are dropped.
    torch.testing.assert_close((torch.autograd.grad(out.sum(), v)[0] * v).sum(), out.sum())
