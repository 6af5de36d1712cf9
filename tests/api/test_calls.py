"""Arguments and surroundings that are unusual, but valid."""

import functools
import math
import os

import pytest
import torch
import torch.nn.functional as F
from conftest import HAS_GPU, require_module, skip_if_refused
from support import assert_close, boundaries, check_scale_gradient, filled_cache, inputs, run_python
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

import heedful
from heedful import scaled_dot_product_attention as sdpa
from heedful._spec.reference import reference
from heedful.compat import executorch, fbgemm, flash_attn

Q = torch.randn(1, 2, 6, 8)


def packed(function, q, k, v, **options):
    bounds = torch.arange(len(q) + 1, device=q.device, dtype=torch.int32)
    lengths = q.shape[2], k.shape[2]
    tokens = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
    out = function(*tokens, bounds * lengths[0], bounds * lengths[1], *lengths, **options)
    return out.unflatten(0, (len(q), q.shape[2])).transpose(1, 2)


def flash(q, k, v, scale=None):
    tokens_first = (x.transpose(1, 2) for x in (q, k, v))
    return flash_attn.flash_attn_func(*tokens_first, softmax_scale=scale).transpose(1, 2)


def flash_packed(q, k, v, scale=None):
    return packed(flash_attn.flash_attn_varlen_func, q, k, v, softmax_scale=scale)


ROUTES = {
    "attention": heedful.attention,
    "packed": functools.partial(packed, heedful.varlen_attention),
    "drop-in": functools.partial(sdpa, enable_gqa=True),
    "flash": flash,
    "flash-packed": flash_packed,
}


@pytest.mark.parametrize("route", ROUTES)
def test_gradient_of_a_learnt_scale(backend, route):
    check_scale_gradient(ROUTES[route], *inputs(backend, 20, 30, 16, dtype=backend.half), 0.3)


@pytest.mark.parametrize("value", [0.3, 0.0, -0.2])
def test_gradient_of_a_learnt_scale_beside_options(backend, value):
    q, k, v = inputs(backend, 20, 30, 16, dtype=backend.finest)
    options = {"softcap": 2.0, "alibi": backend.tensor(torch.rand(4)), "causal": True}
    check_scale_gradient(heedful.attention, q, k, v, value, **options)


@pytest.mark.integration
@pytest.mark.parametrize("compiler", [None, "inductor"])
def test_a_learnt_scale_costs_no_precision(compiler):
    """Large scores would show any rounding of the scaled queries."""
    device = "cuda" if HAS_GPU else "cpu"
    q, k, v = torch.randn(3, 1, 50, 2, 64, device=device).bfloat16().transpose(2, 3)
    scale = torch.tensor(1.37, device=device, requires_grad=True)
    attend = torch.compile(sdpa, backend=compiler, fullgraph=True) if compiler else sdpa
    for _ in range(2):
        out, fixed = attend(q, k, v, scale=scale), sdpa(q, k, v, scale=scale.item())
        truth = reference(q, k, v, scale=scale.item())[0]
        assert (out - truth).norm() <= 1.05 * (fixed - truth).norm()
        assert out.stride() == fixed.stride()
        assert torch.autograd.grad(out.sum(), scale)[0] != 0
        scale.data += 0.2


def test_a_scale_in_a_tensor_elsewhere():
    scale = torch.tensor([0.3], requires_grad=True)
    weights = heedful.attention_weights(Q, Q, scale=scale)
    torch.testing.assert_close(weights, heedful.attention_weights(Q, Q, scale=0.3))
    assert weights.requires_grad
    assert torch.equal(sdpa(Q, Q, Q, scale=torch.tensor(0.25)), sdpa(Q, Q, Q, scale=0.25))

    class Model(torch.nn.Module):
        def forward(self, q, scale):
            return heedful.attention(q, q, q, scale=scale)

    program = torch.export.export(Model(), (Q, torch.tensor(0.1))).module()
    torch.testing.assert_close(program(Q, torch.tensor(0.7)), sdpa(Q, Q, Q, scale=0.7))
    with torch.no_grad(), pytest.raises(TypeError, match="scale: expected a number"):
        heedful.cached_attention(Q, heedful.KVCache.wrap(Q, Q.clone()), scale=scale)


@pytest.mark.skipif(not HAS_GPU, reason="it needs a GPU")
@pytest.mark.parametrize("route", ["attention", "drop-in"])
def test_a_cuda_graph_reads_its_scale_anew(route):
    q, k, v = torch.randn(3, 1, 2, 50, 64, device="cuda").half()
    scale = torch.tensor(0.1, device="cuda")
    heedful.attention(q, k, v, scale=scale)
    sdpa(q, k, v, scale=scale.clone().requires_grad_())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = ROUTES[route](q, k, v, scale=scale)
    scale.fill_(0.25)
    graph.replay()
    assert_close(
        out, *(reference(q, k, v, dtype=x, scale=0.25)[0] for x in (torch.double, q.dtype))
    )


def test_a_causal_bias_of_other_lengths():
    q, (k, v) = torch.randn(1, 2, 4, 8), torch.randn(2, 1, 2, 7, 8)
    for bias in (causal_lower_right(3, 3), causal_upper_left(3, 5)):
        torch.testing.assert_close(
            sdpa(q, k, v, bias), F.scaled_dot_product_attention(q, k, v, bias)
        )
    with pytest.raises(ValueError, match=r"attn_mask: expected causal_lower_right\(4, 7\)"):
        sdpa(q, k, v, causal_lower_right(3, 5))


@pytest.mark.parametrize("compiled", [False, True])
def test_compatibility_layers_ignore_autocast(compiled):
    x, positions = torch.randn(2, 5, 2, 8), torch.tensor([4, 2], dtype=torch.int32)

    def calls():
        caches = torch.zeros(2, 2, 9, 2, 8)
        return (
            flash(x, x, x),
            flash_packed(x, x, x),
            flash_attn.flash_attn_with_kvcache(x, x, x),
            executorch.custom_sdpa(x, x, x, 0),
            executorch.sdpa_with_kv_cache(x, x, x, caches[0].clone(), caches[1].clone(), 0, 5),
            *fbgemm.gqa_attn_splitk(x[:, :1], x, x, positions, 0.3, 2),
            *(
                ()
                if compiled
                else fbgemm.gqa_attn_splitk(x[:, :1], x, x, positions, 0.3, 2, 1, False)
            ),
        )

    expected = calls()
    with torch.autocast("cpu"):
        found = torch.compile(calls, backend="aot_eager", fullgraph=True)() if compiled else calls()
    torch.testing.assert_close(found, expected)


def lowest_mask(backend, q_len, k_len):
    mask = backend.randn(k_len, q_len, dtype=torch.float64).T
    mask[0] = mask[1:, 2] = torch.finfo(torch.float64).min
    mask[:, 1] = -math.inf
    return mask


@pytest.mark.parametrize("q_len", [2, 150])
@pytest.mark.parametrize("options", [{}, {"window": (200, 140)}], ids=["whole", "window"])
def test_a_float64_mask_with_a_row_of_finfo_min(backend, q_len, options):
    q, k, v = inputs(backend, q_len, 160, 16, batch=1, dtype=backend.finest)
    mask = lowest_mask(backend, q_len, 160)
    truth = reference(q, k, v, mask=mask, **options)[0]
    plain = reference(q, k, v, dtype=q.dtype, mask=mask, **options)[0]
    assert truth[:, :, 0].any()
    assert_close(heedful.attention(q, k, v, mask=mask, **options), truth, plain)
    assert_close(ROUTES["packed"](q, k, v, mask=mask, **options), truth, plain)
    cache = backend.cache(1, 2, 160, 16, dtype=q.dtype)
    out = heedful.cached_attention(q, cache, k, v, mask=mask, causal=False, **options)
    assert_close(out, truth, plain)


def test_gradients_beside_a_float64_mask_of_finfo_min(backend):
    q, k, v = inputs(backend, 20, 30, 16, dtype=backend.finest)
    d_out, found = torch.randn_like(q), []
    for attend in (heedful.attention, lambda *x, mask: reference(*x, mask=mask)[0]):
        leaves = [x.clone().requires_grad_() for x in (q, k, v)]
        torch.manual_seed(1)
        leaves.append(lowest_mask(backend, 20, 30).requires_grad_())
        found.append(torch.autograd.grad(attend(*leaves[:3], mask=leaves[3]), leaves, d_out))
    for ours, truth in zip(*found, strict=True):
        assert (ours - truth).abs().max() <= 8 * torch.finfo(q.dtype).eps * truth.abs().max()


def count_flops(function):
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


@pytest.mark.parametrize("route", ROUTES)
def test_flops_are_counted_as_for_sdpa(route):
    shapes = (2, 4, 5, 8), (2, 4, 7, 8), (2, 4, 7, 16)
    q, k, v = (torch.randn(shape) for shape in shapes)
    attend = functools.partial(ROUTES[route], q, k[:, :2], v[:, :2])
    assert count_flops(attend) == sdpa_flop_count(*shapes)
    q.requires_grad_()
    both = sdpa_flop_count(*shapes) + sdpa_backward_flop_count((2, 4, 5, 16), *shapes)
    assert count_flops(lambda: attend().sum().backward()) == both


def test_flops_follow_the_real_lengths(backend):
    q, bounds = backend.randn(9, 2, 16), boundaries(backend, [2, 7])
    found = count_flops(lambda: heedful.varlen_attention(q, q, q, bounds, bounds, 8, 8))
    assert found == (2 * 2 + 7 * 7) * 2 * 4 * 16
    if backend.name != "vulkan":  # a cache on that device is outside PyTorch's sight
        cache, q = filled_cache(backend, [3, 10], 32, 16), backend.randn(2, 4, 1, 16)
        assert count_flops(lambda: heedful.cached_attention(q, cache)) == (3 + 10) * 4 * 4 * 16


@pytest.mark.integration
@pytest.mark.parametrize(
    "order", ["heedful, torch.utils.flop_counter", "torch.utils.flop_counter, heedful"]
)
def test_flops_in_either_order_of_imports(order):
    result = run_python(
        f"import torch, {order}\n"
        "q = torch.ones(1, 1, 3, 4)\n"
        "with torch.utils.flop_counter.FlopCounterMode(display=False) as counter:\n"
        "    heedful.attention(q, q, q)\n"
        "print(counter.get_total_flops())"
    )
    assert result.stdout.strip() == "144", result.stderr


@pytest.mark.parametrize(
    ("valid", "equal"),
    [
        ({"causal": True}, {"causal": 1}),
        ({"causal": False}, {"causal": 0.0}),
        ({"return_lse": True}, {"return_lse": 1}),
        ({"scale": 1.0}, {"scale": True}),
        ({"softcap": 1}, {"softcap": True}),
        ({"dropout": 0.0}, {"dropout": False}),
        ({"window": (1, 0)}, {"window": (True, 0)}),
        ({"window": (1, 0)}, {"window": [1, 0.0]}),
        ({"causal": True, "prefix": 1}, {"causal": True, "prefix": 1.0}),
    ],
    ids=str,
)
def test_an_equal_value_of_another_type_is_refused_when_warm(valid, equal):
    cache = heedful.KVCache.wrap(Q.clone(), Q.clone())
    for call in (
        functools.partial(heedful.attention, Q, Q, Q),
        functools.partial(heedful.cached_attention, Q, cache),
    ):
        call(**valid)
        with pytest.raises(TypeError, match=list(equal)[-1]):
            call(**equal)


@pytest.mark.parametrize(
    ("name", "valid", "equal"),
    [("is_causal", True, 1), ("enable_gqa", True, 1), ("scale", 1, True), ("dropout_p", 0, False)],
)
def test_the_drop_in_has_one_answer_too(name, valid, equal):
    sdpa(Q, Q, Q, **{name: valid})
    with pytest.raises(TypeError, match=name):
        sdpa(Q, Q, Q, **{name: equal})


def test_the_flash_layer_takes_an_integer_for_causal():
    assert torch.equal(*(flash_attn.flash_attn_func(Q, Q, Q, causal=x) for x in (1, True)))


@pytest.mark.parametrize("route", ["drop-in", "flash", "flash-packed", "compiled", "cache"])
def test_stand_ins_ignore_the_tf32_switch_in_outputs_and_gradients(backend, route, monkeypatch):
    if backend.device != "cuda" or backend.name == "hopper":
        pytest.skip("only triton and torch on a GPU use TF32")
    q, k, v = inputs(backend, 300, 300, dtype=torch.float32)
    d_out = torch.randn_like(q)

    def cached(*tensors):
        tokens_first = (x.transpose(1, 2) for x in tensors)
        return flash_attn.flash_attn_with_kvcache(*tokens_first).transpose(1, 2)

    def results(attend):
        leaves = [x.clone().requires_grad_(route != "cache") for x in (q, k, v)]
        out = attend(*leaves)
        return out, *(torch.autograd.grad(out, leaves, d_out) if out.requires_grad else ())

    truth = results(lambda *x: reference(*x)[0].float())
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    results(heedful.attention)  # whose plans must not be taken
    compiled = torch.compile(lambda *x: ROUTES["drop-in"](*x), backend="aot_eager", fullgraph=True)
    attend = (ROUTES | {"compiled": compiled, "cache": cached})[route]
    for found, exact in zip(results(attend), truth, strict=True):
        assert (found - exact).norm() < 1e-5 * exact.norm()  # TF32 is off by 40 times that


EMPTY_AXES = {
    "batch": {"batch": 0},
    "heads": {"heads": (0, 0)},
    "query-heads": {"heads": (0, 2)},
    "queries": {"q_len": 0},
    "keys": {"k_len": 0},
    "dim": {"dim": 0},
    "v_dim": {"v_dim": 0},
}


@pytest.mark.parametrize("axis", EMPTY_AXES)
@pytest.mark.parametrize("route", [*ROUTES, "options", "packed-options", "compiled"])
def test_gradients_with_an_empty_axis(backend, axis, route):
    sizes = {"batch": 2, "heads": (4, 2), "q_len": 3, "k_len": 5, "dim": 8, "v_dim": 8}
    batch, (heads, kv_heads), q_len, k_len, dim, v_dim = (sizes | EMPTY_AXES[axis]).values()
    shapes = {
        "q": (batch, heads, q_len, dim),
        "k": (batch, kv_heads, k_len, dim),
        "v": (batch, kv_heads, k_len, v_dim),
    }
    attend, fixed = ROUTES.get(route), {}
    if "options" in route:
        shapes |= {"mask": (heads, q_len, k_len), "alibi": (heads,), "sinks": (heads,)}
        attend = ROUTES["packed" if "packed" in route else "attention"]
        fixed = {"causal": True, "softcap": 2.0, "dropout": 0.1}
    elif route == "compiled":
        torch.compiler.reset()
        attend = torch.compile(heedful.attention, backend="aot_eager", fullgraph=True)
    leaves = {name: backend.randn(*shape).requires_grad_() for name, shape in shapes.items()}
    q, k, v, *options = leaves.values()
    with skip_if_refused():
        out = attend(q, k, v, **dict(zip(list(shapes)[3:], options, strict=True)), **fixed)
    assert out.shape == (batch, heads, q_len, v_dim)
    out.sum().backward()
    for name, x in leaves.items():
        assert x.grad.shape == x.shape and x.grad.isfinite().all(), name
        assert axis == "dim" or not x.grad.any(), name
    if axis == "dim" and not fixed:  # all scores are zero
        torch.testing.assert_close(v.grad, torch.full_like(v, 2 * q_len / k_len))


@pytest.mark.integration
@pytest.mark.skipif(not HAS_GPU, reason="it needs a GPU")
def test_graph_capture_with_the_asynchronous_allocator():
    result = run_python(
        """
import torch, heedful
from heedful._spec.reference import reference
for dtype, q_len in ((torch.float16, 300), (torch.float16, 1), (torch.float32, 300)):
    q, k, v = (torch.randn(2, 4, n, 64, device="cuda").to(dtype) for n in (q_len, 900, 900))
    mask = torch.rand(q_len, 900, device="cuda") < 0.5
    step = lambda: heedful.attention(q + 0, k + 0, v + 0, mask=mask, causal=True)
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = step()
    q.normal_()
    graph.replay()
    error = (out - reference(q, k, v, mask=mask, causal=True)[0]).abs().max()
    assert error < 2e-3, (dtype, q_len, error)
    del out, graph
""",
        PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync",
    )
    assert result.returncode == 0, result.stderr[-3000:]


def run_offline(code):
    """Plans and compiles for an H100, with tensors on the CPU."""
    require_module("triton")
    result = run_python(
        f"import sys; sys.path.insert(0, {os.path.dirname(os.path.dirname(__file__))!r})\n{code}",
        TRITON_INTERPRET="0",
    )
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


@pytest.mark.integration
def test_tritons_compilation_hooks():
    printed = run_offline(
        """
import json, torch, triton, heedful
from compile_offline import pretend
from heedful._runtime import launcher
pretend("sm90")
hook = lambda compile, **_: print(json.loads(compile["specialization_data"])["name"])
triton.knobs.runtime.jit_cache_hook = triton.knobs.runtime.jit_post_compile_hook = hook
x = torch.zeros(1, 2, 256, 64).half()
with launcher.watching(run=False) as launches:
    heedful.attention(x, x, x)
    heedful.attention(x[:, :, :1], x, x)
for launch, tensors in launches:
    launch.compile(tensors)
"""
    )
    assert printed.count("hopper_forward") == printed.count("hopper_decode") == 2


@pytest.mark.integration
def test_without_gluon_the_next_back_end_serves():
    printed = run_offline(
        """
import torch, heedful
from compile_offline import pretend
from heedful._runtime import launcher
import triton.experimental.gluon.language.nvidia.hopper as gluon_hopper
del gluon_hopper.warpgroup_mma
pretend("sm90")
x = torch.zeros(1, 2, 256, 64).half()
print(heedful.explain(x, x, x))
with launcher.watching(run=False) as launches:
    heedful.attention(x, x, x)
for launch, tensors in launches:
    print(launch.compile(tensors).name)
"""
    )
    assert printed.startswith("back end: triton\n  not hopper: cannot import Gluon")
    assert "warpgroup_mma" in printed


def test_vulkan_with_four_storage_buffers(vulkan):
    vulkan.limits = vulkan.limits._replace(storage_buffers=4)
    for call in (
        lambda: heedful.explain(Q, Q, Q),
        lambda: heedful.attention(Q, Q, Q),
        lambda: packed(heedful.varlen_attention, Q, Q, Q),
        lambda: heedful.KVCache(1, 2, 6, 8, device="vulkan"),
    ):
        with pytest.raises(heedful.UnsupportedError, match="allows 4: use storage='texture'"):
            call()
    with heedful.vulkan.use(storage="texture"):
        torch.testing.assert_close(heedful.attention(Q, Q, Q), reference(Q, Q, Q)[0].float())
