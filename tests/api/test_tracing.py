"""torch.compile, torch.export and the operators beneath them."""

import shutil

import pytest
import torch
from conftest import BACKENDS
from support import EVERYTHING, boundaries, inputs, make_options
from torch._dynamo.testing import CompileCounterWithBackend

import heedful
from heedful._spec.options import Tensors, Variant

pytestmark = pytest.mark.integration

CPU = BACKENDS["torch"]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def every_function(q, k, v, cu, options):
    out, lse = heedful.attention(q, k, v, return_lse=True, **options)
    packed = [x.transpose(1, 2).flatten(0, 1) for x in (q, k, v)]
    length = q.shape[2]
    return (
        *heedful.merge([out, out], [lse, lse - 1]),
        heedful.varlen_attention(*packed, cu, cu, length, length, **options),
        heedful.attention_weights(q, k, **options),
        heedful.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True),
        heedful.scaled_dot_product_attention(q[0], k[0, 0], v[0, 0], options["mask"][0]),
    )


def test_every_function_compiles_whole(backend):
    arguments = (
        *inputs(backend, 50, 50, heads=(2, 1)),
        boundaries(backend, [50, 50]),
        make_options(EVERYTHING, backend, 2, 2, 50, 50),
    )
    compiled = torch.compile(every_function, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*arguments), every_function(*arguments))


def test_gradients_compile_whole(backend):
    tensors = inputs(backend, 9, 9, 8, heads=(2, 1), dtype=backend.finest)
    options = make_options(EVERYTHING, backend, 2, 2, 9, 9)
    arguments = *tensors, boundaries(backend, [9, 9]), options
    tensors = [x.requires_grad_() for x in (*tensors, options["mask"], options["sinks"])]
    compiled = torch.compile(every_function, fullgraph=True, backend="aot_eager")
    losses = [
        sum(x.sigmoid().sum() for x in call(*arguments)) for call in (compiled, every_function)
    ]
    found = (torch.autograd.grad(loss, tensors) for loss in losses)
    torch.testing.assert_close(*found, atol=4 * torch.finfo(backend.finest).eps, rtol=1e-3)


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
def test_inductor_keeps_transposed_layouts():
    def block(x):
        q, k, v = (x * 2).transpose(2, 3)
        return heedful.attention(q, k, v, window=(3, 1)).transpose(1, 2) + 1

    x = torch.randn(3, 2, 9, 4, 8)
    torch.testing.assert_close(torch.compile(block, fullgraph=True)(x), block(x))


def test_dynamic_lengths_compile_once():
    def call(q, k, v):
        return heedful.attention(q, k, v, causal=True, window=(q.shape[2] // 2, 0), softcap=3.0)

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend=counter)
    frames = set()
    for length in (11, 30, 200):
        tensors = inputs(CPU, length, length + 6, 8)
        assert torch.equal(compiled(*tensors), call(*tensors))
        frames.add(counter.frame_count)
    assert len(frames) == 1


def test_training_compiles_once_for_all_lengths_and_replays_dropout():
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(heedful.attention, fullgraph=True, dynamic=True, backend=counter)
    frames = set()
    for length in (11, 30, 200):
        q, k, v = inputs(CPU, length, length + 6, 8, dtype=torch.float64)
        out = compiled(q, k, v.requires_grad_(), causal=True, dropout=0.5)
        # The output is linear in v, so this holds only if the same weights are dropped.
        torch.testing.assert_close((torch.autograd.grad(out.sum(), v)[0] * v).sum(), out.sum())
        frames.add(counter.frame_count)
    assert len(frames) == 1


def test_function_transforms_inside_compiled_code():
    q, k, v = inputs(CPU, 5, 5, 8, dtype=torch.float64)
    gradient = torch.func.grad(lambda x: heedful.attention(x, k, v).square().sum())
    compiled = torch.compile(gradient, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(q), gradient(q))


def test_two_dropouts_stay_two_under_compile():
    def twice(q):
        return heedful.attention(q, q, q, dropout=0.5), heedful.attention(q, q, q, dropout=0.5)

    compiled = torch.compile(twice, fullgraph=True, backend="aot_eager")
    assert not torch.equal(*compiled(torch.randn(1, 1, 9, 8)))


def test_a_forced_back_end_holds_in_compiled_code():
    compiled = torch.compile(heedful.attention, fullgraph=True, backend="aot_eager")
    tensors = inputs(CPU, 5, 5)
    compiled(*tensors)
    with heedful.use_backend("hopper"), pytest.raises(heedful.UnsupportedError):
        compiled(*tensors)


def test_use_backend_and_autocast_inside_compiled_code():
    def call(q):
        with heedful.use_backend("torch"), torch.autocast("cpu"):
            return heedful.attention(q, q, q)

    q = torch.randn(1, 1, 5, 8)
    torch.testing.assert_close(torch.compile(call, fullgraph=True, backend="aot_eager")(q), call(q))


def test_export_keeps_one_node():
    class Model(torch.nn.Module):
        def forward(self, q):
            return heedful.attention(q, q, q, causal=True)

    length = {"q": {2: torch.export.Dim("length", min=2)}}
    program = torch.export.export(Model(), (torch.randn(2, 2, 9, 8),), dynamic_shapes=length)
    assert [node.target for node in program.graph.nodes].count(
        torch.ops.heedful.attention.default
    ) == 1
    q = torch.randn(2, 2, 20, 8)
    assert torch.equal(program.module()(q), Model()(q))


@pytest.mark.parametrize("return_lse", [False, True])
def test_opcheck(backend, return_lse):
    q, k, v = inputs(backend, 9, 12, 16, 8)
    tensors = Tensors(q.transpose(1, 2).contiguous().transpose(1, 2), k, v)
    arguments = (*tensors, *Variant(right=0, return_lse=return_lse), backend.name)
    results = torch.library.opcheck(torch.ops.heedful.attention.default, arguments)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", ["attention", "attention_forward", "attention_backward"])
def test_opcheck_of_training(backend, name):
    q, k, v = inputs(backend, 9, 12, 16, 8)
    q = q.transpose(1, 2).contiguous().transpose(1, 2)
    given = {"mask": backend.randn(9, 12), "alibi": backend.randn(4), "sinks": backend.randn(4)}
    tensors, variant = Tensors(q, k, v, **given), Variant(right=0, return_lse=True)
    arguments = (*tensors, *variant, None, backend.name)
    if name == "attention":
        leaves = (None if x is None else x.requires_grad_() for x in tensors)
        arguments = (*leaves, *variant, backend.name)
    elif name == "attention_backward":
        out, statistics, remainder = torch.ops.heedful.attention_forward.default(*arguments)
        flowing = torch.randn_like(out), torch.randn_like(statistics[0])
        results = None, out, statistics, remainder, *flowing
        arguments = (*tensors, *variant, *results, [True] * 6, False, False, backend.name)
    results = torch.library.opcheck(getattr(torch.ops.heedful, name).default, arguments)
    assert set(results.values()) == {"SUCCESS"}


def test_meta_tensors():
    q = torch.empty(2, 4, 9, 8, device="meta")
    assert heedful.attention(q, q, q[..., :3], causal=True).shape == (2, 4, 9, 3)
