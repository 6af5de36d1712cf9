"""Exact gradients in float64, and attention among the other features of autograd."""

import functools
import gc
import weakref

import pytest
import torch
from conftest import BACKENDS, HAS_GPU
from support import EVERYTHING, OPTIONS, boundaries, inputs, make_options, packed_reference
from torch.utils.flop_counter import FlopCounterMode

import heedful
from heedful._spec.reference import reference

CPU = BACKENDS["torch"]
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


@pytest.mark.parametrize("dropout", [0.0, 0.4])
def test_gradcheck_in_both_modes_and_to_second_order(dropout):
    tensors = inputs(HERE, 3, 4, 2, None, (2, 1), 1, torch.float64)
    options = (HERE.randn(*shape, dtype=torch.float64) for shape in ((3, 4), (2,), (2,)))
    leaves = [x.requires_grad_() for x in (*tensors, *options)]

    def call(q, k, v, mask, alibi, sinks):
        torch.manual_seed(0)
        given = {"mask": mask, "alibi": alibi, "sinks": sinks, "dropout": dropout}
        return heedful.attention(q, k, v, causal=True, softcap=2.0, return_lse=True, **given)

    assert torch.autograd.gradcheck(call, leaves, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(call, leaves, fast_mode=True)


def test_gradcheck_of_the_drop_in_and_of_packed_sequences():
    tensors = [x.requires_grad_() for x in inputs(HERE, 4, 5, 2, None, (2, 1), 1, torch.float64)]
    cu_q, cu_k = boundaries(HERE, [1, 3]), boundaries(HERE, [2, 2])

    def calls(*qkv):
        packed = (x[0].transpose(0, 1) for x in qkv)
        return (
            heedful.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True),
            heedful.varlen_attention(*packed, cu_q, cu_k, 3, 2, causal=True),
        )

    assert torch.autograd.gradcheck(calls, tensors)
    assert torch.autograd.gradgradcheck(calls, tensors, fast_mode=True)


def assert_near(found, expected):
    """For results that differ by a few roundings in 16 bits."""
    torch.testing.assert_close(found, expected, atol=1e-2, rtol=1e-2, check_dtype=False)


def by_reference(q, k, v, **options):
    return reference(q, k, v, **options)[0]


def test_double_backward(backend):
    def gradient_of_penalty(attention):
        leaves = [x.clone().requires_grad_() for x in tensors]
        loss = attention(*leaves, causal=True).square().sum()
        gradients = torch.autograd.grad(loss, leaves, create_graph=True)
        return torch.autograd.grad(sum(x.square().sum() for x in gradients) / 20, leaves)

    tensors = inputs(backend, 9, 12, 8, heads=(2, 1), dtype=backend.finest)
    assert_near(gradient_of_penalty(heedful.attention), gradient_of_penalty(by_reference))


@pytest.mark.parametrize("names", [["causal"], ["alibi", "bias"]], ids="+".join)
def test_grad_and_vmap_in_either_order(backend, names):
    q, k, v = inputs(backend, 5, 7, 8, heads=(2, 1), dtype=backend.finest)
    samples, options = torch.stack([q, -q, q / 2], 1), make_options(names, backend, 2, 2, 5, 7)

    def transformed(attention):
        def loss(q, k):
            return attention(q, k, v, **options).square().sum()

        def summed(q, k):
            return torch.vmap(loss, (1, None))(q, k).sum()

        per_sample = torch.vmap(torch.func.grad(loss, (0, 1)), (1, None))(samples, k)
        leaf = samples.clone().requires_grad_()
        by_autograd = torch.autograd.grad(summed(leaf, k), leaf)
        return per_sample, torch.func.grad(summed, (0, 1))(samples, k), by_autograd

    assert_near(transformed(heedful.attention), transformed(by_reference))


def test_jacobians_hessians_and_functionalize():
    q, k, v = inputs(HERE, 2, 3, 2, None, (1, 1), 1, torch.float64)
    func = torch.func
    twice = lambda f: func.jacrev(func.jacrev(f))  # noqa: E731
    for transform in (func.jacrev, func.jacfwd, func.hessian, twice, func.functionalize):
        ours, truth = (
            transform(functools.partial(x, k=k, v=v))(q) for x in (heedful.attention, by_reference)
        )
        torch.testing.assert_close(ours, truth)


def test_vmap_decides_whether_samples_share_their_dropout():
    q, k, v = inputs(HERE, 9, 9, 8, dtype=torch.float32)
    gradient = torch.func.grad(lambda x: heedful.attention(x, k, v, dropout=0.5).sum())
    for randomness in ("same", "different"):
        found = torch.vmap(gradient, randomness=randomness)(torch.stack([q, q]))
        assert torch.equal(*found) == (randomness == "same")


def test_the_output_may_be_changed_in_place(backend):
    tensors = [x.requires_grad_() for x in inputs(backend, 9, 12, heads=(1, 1))]
    changed, fresh = (
        heedful.attention(*tensors).mul_(2).relu_(),
        (heedful.attention(*tensors) * 2).relu(),
    )
    assert all(map(torch.equal, *(torch.autograd.grad(x.sum(), tensors) for x in (changed, fresh))))


def test_so_it_may_under_transforms_and_modes():
    def loss(q):
        return heedful.attention(q, q, q).mul_(2).square().sum()

    q = inputs(CPU, 5, 5, 8, dtype=torch.float64)[0].requires_grad_()
    (expected,) = torch.autograd.grad((2 * by_reference(q, q, q)).square().sum(), q)
    torch.testing.assert_close(torch.func.grad(loss)(q), expected)
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(torch.autograd.grad(compiled(q), q)[0], expected)
    for mode in (torch.device("cpu"), FlopCounterMode(display=False)):
        with mode:
            torch.testing.assert_close(torch.autograd.grad(loss(q), q)[0], expected)


def test_nothing_outlives_a_step(backend):
    q, k, v = (x.requires_grad_() for x in inputs(backend, 11, 13, 24, heads=(1, 1), batch=1))
    mask, d_out = backend.randn(11, 13).requires_grad_(), torch.randn_like(q)
    out = heedful.attention(q, k, v, mask=mask)
    out.backward(d_out)
    alive = [weakref.ref(x.untyped_storage()) for x in (q, k, v, mask, d_out, out)]
    del q, k, v, mask, d_out, out
    gc.collect()
    assert not any(x() is not None for x in alive)


def test_an_input_may_not_be_changed_in_place():
    q, k, v = inputs(HERE, 9, 9, 8)
    out = heedful.attention(q.requires_grad_(), k, v)
    k.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_autocast(backend):
    tensors = [x.requires_grad_() for x in inputs(backend, 20, 20, dtype=torch.float32)]
    with torch.autocast(backend.device, torch.float16):
        found = torch.autograd.grad(heedful.attention(*tensors).sum(), tensors)
    expected = torch.autograd.grad(heedful.attention(*(x.half() for x in tensors)).sum(), tensors)
    assert all(map(torch.equal, found, expected))
