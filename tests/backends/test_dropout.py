"""Dropout: which weights it drops, and that both passes and every back end agree on them."""

import itertools

import pytest
import torch
from conftest import BACKENDS
from support import assert_close, boundaries, compare_gradients, deterministic, inputs, make_options
from torch.utils.checkpoint import checkpoint

import heedful
from heedful._spec.reference import reference


def kept_weights(backend, batch, heads, q_len, k_len, probability, seed=5):
    """What a call that follows `torch.manual_seed(seed)` keeps."""
    torch.manual_seed(seed)
    q, k = (torch.zeros(batch, heads, n, 1, device=backend.device) for n in (q_len, k_len))
    return heedful.attention_weights(q, k, dropout=probability) != 0


def seeded(function, seed=5):
    def call(*arguments, **options):
        torch.manual_seed(seed)
        return function(*arguments, **options)

    return call


@pytest.mark.parametrize(
    ("dim", "names"), [(64, ["causal"]), (128, ["window", "softcap", "sinks", "bias"]), (256, [])]
)
def test_both_passes_drop_the_same_weights(backend, dim, names):
    q_len, k_len = (70, 100) if backend.interpreted else (300, 420)
    tensors = inputs(backend, q_len, k_len, dim, heads=(2, 1))
    options = make_options(names, backend, 2, 2, q_len, k_len)
    kept = kept_weights(backend, 2, 2, q_len, k_len, 0.3)
    identity = torch.eye(k_len, device=backend.device).expand(2, 1, -1, -1)

    @seeded
    def ours(*qkv, **options):
        return heedful.attention(*qkv, dropout=0.3, return_lse=True, **options)

    def truth(q, k, v, dtype, **options):
        weights, lse = reference(q, k, identity, dtype=dtype, **options)
        return weights * kept / 0.7 @ v.to(dtype), lse

    expected = (truth(*tensors, dtype, **options)[0] for dtype in (torch.float64, torch.float16))
    assert_close(ours(*tensors, **options)[0], *expected)
    for exact in (False, True)[: 1 + (backend.name == "hopper")]:
        with deterministic(exact):
            compare_gradients(ours, truth, tensors, options, with_lse=True)


def test_packed_sequences_drop_as_a_batch_does(backend):
    batch = [x.requires_grad_() for x in inputs(backend, 40, 40, heads=(2, 1))]
    packed, cu = [x.transpose(1, 2).flatten(0, 1) for x in batch], boundaries(backend, [40, 40])
    dense = seeded(heedful.attention)(*batch, dropout=0.5).transpose(1, 2).flatten(0, 1)
    out = seeded(heedful.varlen_attention)(*packed, cu, cu, 40, 40, dropout=0.5)
    torch.testing.assert_close(out, dense)
    torch.testing.assert_close(
        *(torch.autograd.grad(x, batch, dense.detach()) for x in (out, dense))
    )


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_it_follows_the_generator(backend, mode):
    q, k, v = inputs(backend, 9, 30, heads=(1, 1), batch=1)
    expected = seeded(heedful.attention)(q, k, v, dropout=0.25)
    with mode():
        again = seeded(heedful.scaled_dot_product_attention)(q.requires_grad_(), k, v, None, 0.25)
        assert torch.equal(again, expected)
        assert not torch.equal(heedful.attention(q, k, v, dropout=0.25), expected)
        assert not heedful.attention(q, k, v, dropout=1.0).any()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_it(backend, reentrant):
    tensors = inputs(backend, 30, 30, heads=(1, 1), batch=1)

    def block(q, k, v):
        return heedful.attention(heedful.attention(q, k, v, dropout=0.5), k, v, dropout=0.5)

    def gradients(call):
        leaves = [x.clone().requires_grad_() for x in tensors]
        # Autograd's own thread would recompute outside `use_backend`, with other roundings.
        with torch.autograd.set_multithreading_enabled(False):
            seeded(call)(*leaves).sum().backward()
        return [x.grad for x in leaves]

    again = gradients(lambda *qkv: checkpoint(block, *qkv, use_reentrant=reentrant))
    assert all(map(torch.equal, again, gradients(block)))


@pytest.mark.parametrize("probability", [0.01, 0.1, 0.5, 0.9])
def test_drops_are_as_likely_as_asked_and_independent(probability):
    kept = [kept_weights(BACKENDS["torch"], 2, 2, 512, 512, probability, x) for x in (1, 2)]
    scaled = (torch.stack(kept).float() - (1 - probability)) / (probability - probability**2) ** 0.5

    def assert_chance(x, axes=None):
        """Each mean is within five standard deviations."""
        means = x.mean(axes)
        assert means.abs().max() * (x.numel() / means.numel()) ** 0.5 < 5

    for axes in (None, (0, 1, 2, 3), (0, 1, 2, 4), (3, 4)):
        assert_chance(scaled, axes)
    for axis in range(3):  # between seeds, items and heads
        assert_chance(scaled.prod(axis))
    for axis, distance in itertools.product((3, 4), (1, 2, 64)):
        assert_chance(scaled * scaled.roll(distance, axis))
    assert_chance((scaled * scaled.mT).triu(1))
    # The corners of a rectangle share two rows' and two keys' hashes.
    pairs = scaled * scaled.roll(1, 3)
    assert_chance(pairs * pairs.roll(1, 4))
