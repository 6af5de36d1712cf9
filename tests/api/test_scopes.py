"""Whom `use_backend` and `patch_sdpa` reach: tasks, compiled code and recomputed blocks."""

import asyncio
import contextlib
import functools
import itertools
import threading

import pytest
import torch
import torch.nn.functional as F
from support import run_python
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint

import heedful
import heedful.vulkan
from heedful._backends.vulkan.adapters import chosen
from heedful._dispatch.patch import state
from heedful._dispatch.scope import current

DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]
Q = torch.ones(1, 1, 4, 8)


def is_forced():
    try:
        heedful.attention(Q, Q, Q)
    except heedful.UnsupportedError:
        return True
    return False


@pytest.mark.parametrize(
    ("block", "holds"),
    [
        (lambda: heedful.use_backend("hopper"), is_forced),
        (lambda: heedful.vulkan.use(storage="texture"), lambda: chosen.storage == "texture"),
    ],
    ids=["use_backend", "vulkan.use"],
)
def test_a_block_holds_only_for_its_task(block, holds):
    async def main():
        opened, looked = asyncio.Event(), asyncio.Event()

        async def inside():
            with block():
                opened.set()
                await looked.wait()
                return holds()

        async def outside():
            await opened.wait()
            looked.set()
            return holds()

        return await asyncio.gather(inside(), outside())

    assert asyncio.run(main()) == [True, False]
    assert not holds()


def test_compiled_code_follows_the_forced_back_end():
    torch.compiler.reset()
    seen = []

    def compiler(graph, _):
        (node,) = graph.graph.find_nodes(
            op="call_function", target=torch.ops.heedful.attention.default
        )
        return lambda *x: seen.append(node.args[-2]) or (Q,)

    compiled = torch.compile(lambda: heedful.attention(Q, Q, Q), backend=compiler, fullgraph=True)
    names = [None, "torch", "hopper", None, *["torch", "hopper"] * 10]  # past the recompile limit
    for name in names:
        with heedful.use_backend(name) if name else contextlib.nullcontext():
            compiled()
    assert seen == names


def test_compiled_code_follows_the_patch():
    torch.compiler.reset()
    compiled = torch.compile(
        lambda: F.scaled_dot_product_attention(Q, Q, Q, dropout_p=0.1),
        backend="eager",
        fullgraph=True,
    )
    with heedful.use_backend("hopper"):
        compiled()
        with heedful.patch_sdpa(), pytest.raises(heedful.UnsupportedError):
            compiled()
        compiled()


class Recomputing(torch.autograd.Function):
    """Checkpointing as other libraries write it."""

    @staticmethod
    def forward(ctx, function, x):
        ctx.function, ctx.x = function, x.detach().requires_grad_()
        torch.manual_seed(5)
        return function(x)

    @staticmethod
    def backward(ctx, d_out):
        torch.manual_seed(5)
        with torch.enable_grad():
            ctx.function(ctx.x).backward(d_out)
        return None, ctx.x.grad


def reentrant(function, x):
    return checkpoint(function, x, use_reentrant=True)


def by_hooks(function, x):
    return checkpoint(function, x, use_reentrant=False)


def with_foreign_hooks(function, x):
    with torch.autograd.graph.saved_tensors_hooks(lambda y: y.detach(), lambda y: y):
        return function(x)


def recomputing_by_hooks(function, x):
    """As other libraries write the other kind of checkpointing."""
    saved, places = [], itertools.count()

    def run(pack, unpack):
        torch.manual_seed(5)
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            return function(x)

    def recompute(place):
        if not saved:
            run(lambda y: saved.append(y.detach()), lambda y: y)
        return saved[place]

    return run(lambda _: next(places), recompute)


def nested(outer, inner):
    return lambda function, x: outer(lambda y: inner(function, y) * 1, x)


CHECKPOINTS = {
    "reentrant": reentrant,
    "by hooks": by_hooks,
    "foreign": Recomputing.apply,
    "foreign by hooks": recomputing_by_hooks,
    "reentrant, offloaded": nested(with_foreign_hooks, reentrant),
    "by hooks, offloaded": nested(with_foreign_hooks, by_hooks),
    "reentrant in hooks": nested(by_hooks, reentrant),
    "hooks in reentrant": nested(reentrant, by_hooks),
    "foreign in reentrant": nested(reentrant, Recomputing.apply),
    "hooks in foreign": nested(Recomputing.apply, by_hooks),
}


def run_block(how, device, around_forward, around_backward, attend):
    """With the identity as `v` the output is the weights, which say what dV must be."""
    q, k, d_out = torch.randn(3, 1, 2, 16, 16, device=device)
    v = torch.eye(16, device=device).repeat(1, 2, 1, 1).requires_grad_()
    with around_forward():
        weights = how(lambda v: attend(q, k, v), v)
    with around_backward():
        weights.backward(d_out)
    assert (weights == 0).any()
    torch.testing.assert_close(v.grad, weights.mT @ d_out)
    return weights


def drop(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, dropout_p=0.3)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("how", CHECKPOINTS)
@pytest.mark.parametrize("patched", ["forward", "backward", "forward and backward"])
def test_a_recomputed_block_drops_the_same_weights(patched, how, device):
    blocks = (
        heedful.patch_sdpa if x in patched else contextlib.nullcontext
        for x in ("forward", "backward")
    )
    run_block(CHECKPOINTS[how], device, *blocks, drop)
    assert state.users == 0


@pytest.mark.parametrize("how", ["reentrant", "foreign"])
@pytest.mark.parametrize("patched", ["forward", "backward", "forward and backward"])
def test_compiled_code_in_a_recomputed_block(patched, how):
    torch.compiler.reset()
    blocks = (
        heedful.patch_sdpa if x in patched else contextlib.nullcontext
        for x in ("forward", "backward")
    )
    run_block(
        CHECKPOINTS[how], "cpu", *blocks, torch.compile(drop, backend="eager", fullgraph=True)
    )


@pytest.mark.parametrize("how", [reentrant, by_hooks])
def test_pytorchs_checkpoints_stay_ours(how):
    found = []
    for wrapper in (how, lambda function, x: function(x)):
        torch.manual_seed(0)
        found.append(run_block(wrapper, "cpu", heedful.patch_sdpa, contextlib.nullcontext, drop))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("how", [reentrant, by_hooks])
def test_a_recomputed_causal_bias(how):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q[:, :, 4:], k, v, causal_lower_right(12, 16), 0.3)

    def padded(*tensors):
        return F.pad(attend(*tensors), (0, 0, 0, 4))

    run_block(how, "cpu", contextlib.nullcontext, heedful.patch_sdpa, padded)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("how", [reentrant, by_hooks])
@pytest.mark.parametrize("forced", ["forward", "backward"])
def test_a_recomputed_block_keeps_its_back_end(forced, how, device):
    seen = []

    def attend(*tensors):
        seen.append(current().backend)
        return heedful.attention(*tensors, dropout=0.3)

    blocks = [lambda: heedful.use_backend("torch"), contextlib.nullcontext]
    run_block(how, device, *blocks[:: 1 if forced == "forward" else -1], attend)
    assert seen == ["torch" if forced == "forward" else None] * 2


def test_a_recomputation_patches_no_other_thread():
    failures = []

    def elsewhere():
        with heedful.use_backend("hopper"):
            try:
                F.scaled_dot_product_attention(Q, Q, Q)
                failures.append(False)
            except heedful.UnsupportedError:
                failures.append(True)

    def attend(*tensors):
        (thread := threading.Thread(target=elsewhere)).start()
        thread.join()
        return drop(*tensors)

    run_block(reentrant, "cpu", heedful.patch_sdpa, contextlib.nullcontext, attend)
    assert failures == [True, False]


@pytest.mark.integration
def test_a_forward_pass_from_before_the_first_block():
    result = run_python(
        "import torch, heedful, torch.nn.functional as F\n"
        "from torch.utils.checkpoint import checkpoint\n"
        "q = torch.randn(1, 1, 8, 8)\n"
        "vs = [torch.eye(8)[None, None].requires_grad_() for _ in 'ab']\n"
        "drop = lambda v: F.scaled_dot_product_attention(q, q, v, dropout_p=0.3)\n"
        "outs = [checkpoint(drop, v, use_reentrant=x) for v, x in zip(vs, (True, False))]\n"
        "with heedful.patch_sdpa():\n"
        "    for out, v in zip(outs, vs):\n"
        "        out.backward(q)\n"
        "        torch.testing.assert_close(v.grad, out.mT @ q)"
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.integration
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
@pytest.mark.parametrize(
    ("budget", "checkpointed"), [(0.0, False), (0.0, True), (0.05, False), (1.0, True)]
)
def test_compiled_dropout_has_one_seed(budget, checkpointed, compiler, device):
    def twice(q, k, v):
        return torch.stack([heedful.attention(q, k, v, dropout=0.3) for _ in range(2)])

    def block(*tensors):
        return checkpoint(twice, *tensors, use_reentrant=False) if checkpointed else twice(*tensors)

    torch.compiler.reset()
    compiled, found = torch.compile(block, backend=compiler, fullgraph=True), []
    q, k, d_out = torch.randn(3, 1, 2, 16, 16, device=device)
    v = torch.eye(16, device=device).repeat(1, 2, 1, 1).requires_grad_()
    with torch._functorch.config.patch(activation_memory_budget=budget):
        for _ in range(2):
            weights = compiled(q, k, v)
            (d_v,) = torch.autograd.grad(weights, v, d_out.expand_as(weights).contiguous())
            torch.testing.assert_close(d_v, (weights.mT @ d_out).sum(0))
            found += weights.detach() == 0
    assert len(torch.stack(found).unique(dim=0)) == 4


def test_compiled_dropout_under_vmap():
    q, d_out = torch.randn(1, 2, 16, 16), torch.randn(3, 1, 2, 16, 16)
    v = torch.eye(16).repeat(3, 1, 2, 1, 1).requires_grad_()
    attend = functools.partial(heedful.attention, q, q, dropout=0.3)
    torch.compiler.reset()
    compiled = torch.compile(torch.vmap(attend, randomness="different"), backend="aot_eager")
    with torch._functorch.config.patch(activation_memory_budget=0.0):
        weights = compiled(v)
    torch.testing.assert_close(torch.autograd.grad(weights, v, d_out)[0], weights.mT @ d_out)


@pytest.mark.integration
def test_compiled_dropout_with_no_budget_and_no_gradients():
    torch.compiler.reset()
    compiled = torch.compile(lambda: heedful.attention(Q, Q, Q, dropout=0.5), fullgraph=True)
    with torch._functorch.config.patch(activation_memory_budget=0.0):
        assert not torch.equal(compiled(), compiled())


def test_compiled_dropout_in_a_region_with_its_own_budget():
    if not hasattr(torch.autograd.graph, "region_activation_memory_budget"):
        pytest.skip("this PyTorch has no budgets for regions")

    def attend(*tensors):
        with torch.autograd.graph.region_activation_memory_budget(0.0):
            return heedful.attention(*tensors, dropout=0.3)

    torch.compiler.reset()
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    nothing = contextlib.nullcontext
    run_block(lambda function, x: function(x), "cpu", nothing, nothing, compiled)
