"""`heedful.export`: passes over exported programs."""

import io

import pytest
import torch
from conftest import HAS_GPU
from export_cases import CASES, INVARIANT, SCORE_MOD, Function
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import scaled_dot_product_attention as sdpa

import heedful
from heedful._export.sizes import keeping_sizes_dynamic
from heedful.export import CacheBuffers, decompose, replace_sdpa, standalone

DEVICE = "cuda" if HAS_GPU else "cpu"
DTYPE = torch.bfloat16 if HAS_GPU else torch.float32
LENGTH = Dim("length", min=1)


def export(function, *inputs, axes=None, **options):
    return torch.export.export(
        Function(function), inputs, dynamic_shapes=axes and (axes,), **options
    )


def calls(program, namespace="heedful"):
    graphs = (x.graph for x in program.graph_module.modules())
    names = (str(node.target) for graph in graphs for node in graph.nodes)
    return [name.split(".")[1] for name in names if name.startswith(namespace + ".")]


def randn(*shapes):
    return [torch.randn(shape, device=DEVICE) for shape in shapes]


SDPA_CALLS = {
    "causal": lambda q, k, m: sdpa(q, k, k, is_causal=True, scale=0.3),
    "grouped": lambda q, k, m: sdpa(q, k[:, :2], k[:, 2:], enable_gqa=True),
    "boolean mask": lambda q, k, m: sdpa(q, k, k, m > 0),
    "additive mask": lambda q, k, m: sdpa(query=q, key=k, value=k[..., :4], attn_mask=m),
    "one tensor": lambda q, k, m: sdpa(k, k, k),
    "no batch": lambda q, k, m: sdpa(q[0], k[0], k[1], m),
    "no heads": lambda q, k, m: sdpa(q[0, 0], k[0, 0], k[0, 1]),
    "two batches": lambda q, k, m: sdpa(*(x.unflatten(1, (2, 2)) for x in (q, k, k)), m),
    "broadcast keys": lambda q, k, m: sdpa(q, k[:1, :1], k[:1, :1]),
    "viewed output": lambda q, k, m: sdpa(q.transpose(0, 1), *[k.transpose(0, 1)] * 2).permute(
        1, 0, 2, 3
    ),
    "no_grad": torch.no_grad()(lambda q, k, m: sdpa(q, k, k)),
    "cond": lambda q, k, m: torch.cond(
        m[0, 0] > 9, lambda *x: x[0].clone(), lambda q, k: sdpa(q, k, k).contiguous(), (q, k)
    ),
}


@pytest.mark.parametrize("name", SDPA_CALLS)
def test_sdpa_becomes_one_node_for_every_length(name):
    def inputs(length):
        return randn((2, 4, 5, 8), (2, 4, length, 8), (5, length))

    # On a GPU, SDPA asks questions about the length as it chooses its own kernel.
    options = {"prefer_deferred_runtime_asserts_over_guards": HAS_GPU}
    axes = None, {2: LENGTH}, {1: LENGTH}
    program = export(SDPA_CALLS[name], *inputs(7), axes=axes, **options)
    ours, replaced, left = replace_sdpa(program)
    assert (len(replaced), left) == (1, {})
    assert calls(ours) == ["attention"]
    assert "scaled_dot_product_attention" not in calls(ours, "aten")
    assert calls(program) == [], "the given program must not change"
    for length in (7, 1, 30):
        given = inputs(length)
        found, expected = ours.module()(*given), program.module()(*given)
        torch.testing.assert_close(found, expected)
        assert length == 1 or found.stride() == expected.stride()


@pytest.mark.parametrize("strict", [False, True])
def test_sdpa_under_autocast_keeps_its_dtype(strict):
    def call(q):
        with torch.autocast(DEVICE, torch.bfloat16):
            return sdpa(q, q, q)

    (q,) = randn((1, 2, 5, 8))
    ours = replace_sdpa(export(call, q, strict=strict)).program
    assert calls(ours) == ["attention"]
    torch.testing.assert_close(ours.module()(q), call(q), atol=0.02, rtol=0.02)


def test_kernel_nodes_are_replaced_unless_more_than_their_output_is_used():
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    q = torch.randn(1, 2, 5, 8)
    program = export(lambda q: (kernel(q, q, q, 0.0, True)[0], kernel(q, q, q)[1]), q)
    ours, replaced, left = replace_sdpa(program)
    assert len(replaced) == 1
    assert list(left.values()) == ["the program uses more of its results than the output"]
    torch.testing.assert_close(ours.module()(q), program.module()(q))


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda q: sdpa(q, q, q, dropout_p=0.5), "dropout"),
        (lambda q: sdpa(q, q[:, :1], q[:, :1]), "dynamic batch"),
    ],
)
def test_nodes_that_are_left_have_reasons(call, reason):
    program = export(call, torch.randn(3, 2, 2, 5, 8), axes=({0: Dim.DYNAMIC},))
    ours, replaced, left = replace_sdpa(program)
    assert replaced == calls(ours) == []
    assert reason in left["scaled_dot_product_attention"]
    assert ours.module()(torch.randn(4, 2, 2, 5, 8)).shape == (4, 2, 2, 5, 8)


def test_attention_stays_one_node_through_saving_and_decompositions():
    layer = torch.nn.TransformerEncoderLayer(16, 2, 16, batch_first=True).eval()
    program = torch.export.export(layer, (torch.randn(2, 5, 16),), dynamic_shapes=({1: LENGTH},))
    x = torch.randn(2, 9, 16)
    for change, name in ((lambda x: x, "attention"), (standalone, "standalone_attention")):
        torch.export.save(program, file := io.BytesIO())
        ours = change(replace_sdpa(torch.export.load(file)).program)
        torch.export.save(ours.run_decompositions(), file := io.BytesIO())
        loaded = torch.export.load(file)
        assert calls(loaded) == [name]
        torch.testing.assert_close(loaded.module()(x), layer(x))


@pytest.mark.parametrize("name", CASES)
def test_programs_serve_other_sizes_whole_and_decomposed(name):
    case = CASES[name]
    program = case.export(DEVICE, DTYPE)
    cached = bool(program.graph_signature.buffers)
    append = [] if case.is_functionalized else ["append"]  # which PyTorch then wraps
    expected = [*append, "cached_attention"] if cached else ["attention"]
    assert list(dict.fromkeys(calls(program))) == expected
    decomposed = decompose(program)
    assert calls(decomposed) == []
    for form in (program, standalone(program), decomposed):
        case.check(form.module(), DEVICE, DTYPE)


def test_a_score_mod_is_spelt_out():
    SCORE_MOD.check(decompose(SCORE_MOD.export(DEVICE, DTYPE)).module(), DEVICE, DTYPE)


def test_weights_and_merge_decompose():
    def call(q):
        out, lse = heedful.attention(q, q, q, causal=True, return_lse=True)
        return heedful.attention_weights(q, q, window=(2, 0)), heedful.merge([out, q], [lse, lse])

    program = decompose(export(call, *randn((1, 2, 5, 8)), axes=({2: LENGTH},)))
    assert calls(program) == []
    (q,) = randn((1, 2, 9, 8))
    torch.testing.assert_close(program.module()(q), call(q))


@pytest.mark.parametrize("is_standalone_first", [True, False])
def test_an_append_stands_alone_before_and_after_run_decompositions(is_standalone_first):
    case = CASES["paged-decode"]
    program = case.export(DEVICE, DTYPE)
    program = standalone(program) if is_standalone_first else program
    program = program.run_decompositions()
    program = program if is_standalone_first else standalone(program)
    targets = [str(node.target) for node in program.graph.nodes]
    assert "heedful.standalone_appended.default" in targets
    assert not any("auto_functionalized" in x for x in targets), "Inductor cannot expand those"
    case.check(module := program.module(), DEVICE, DTYPE)
    assert torch.int64 not in {x.dtype for x in module.buffers()}


def test_what_cannot_stand_alone_is_refused():
    (q,) = randn((1, 2, 5, 8))
    with pytest.raises(heedful.UnsupportedError, match="has dropout"):
        standalone(export(lambda q: heedful.attention(q, q, q, dropout=0.5), q))
    with pytest.raises(heedful.UnsupportedError, match="has precision='int8'"):
        standalone(export(lambda q: heedful.attention(q, q, q, precision="int8"), q))
    with pytest.raises(heedful.UnsupportedError, match="invariant bits"):
        decompose(INVARIANT.export(DEVICE, DTYPE))
    with heedful.use_backend("hopper"), pytest.raises(heedful.UnsupportedError, match="hopper"):
        standalone(export(lambda q: heedful.attention(q, q, q), q))

    def append_to_views(q, pool, lengths):
        return heedful.cached_attention(q, heedful.KVCache.wrap(pool[0], pool[1], lengths), q, q)

    lengths = torch.zeros(1, dtype=torch.int32, device=DEVICE)
    viewing = export(append_to_views, q, *randn((2, 1, 2, 9, 8)), lengths)
    with pytest.raises(heedful.UnsupportedError, match="before run_decompositions"):
        standalone(viewing.run_decompositions())
    for change in (replace_sdpa, standalone, decompose):
        with pytest.raises(TypeError, match=r"program: expected the ExportedProgram.*found Linear"):
            change(torch.nn.Linear(1, 1))


def trace_as_expansion(function, length):
    def expansion(x):
        with keeping_sizes_dynamic([x]):
            return function(x)

    return make_fx(expansion, tracing_mode="symbolic")(torch.ones(length))


@pytest.mark.parametrize(
    ("assumption", "served"),
    [(lambda n: n == 9, "9 to 9"), (lambda n: n <= 128, "2 to 128"), (lambda n: n > 4, "5 to")],
)
def test_a_trace_that_assumes_something_of_a_length_is_refused(assumption, served):
    with pytest.raises(heedful.UnsupportedError, match=f"only from {served}"):
        trace_as_expansion(lambda x: x + 1 if assumption(x.shape[0]) else x, 9)


def test_cache_buffers_follow_their_module():
    cache = heedful.KVCache(1, 1, 8, 16, quant="int8")
    held = CacheBuffers(cache)
    assert held.cache is cache
    k = torch.randn(1, 1, 3, 16)
    cache.append(k, k)
    moved = held.to(DEVICE, torch.float64).cache
    assert (moved.dtype, moved.device.type) == (torch.float64, DEVICE)
    moved.append(*[k.to(DEVICE, torch.float64)] * 2)
    assert held.cache.lengths.tolist() == [6]
    assert held.state_dict() == {}
    with pytest.raises(TypeError, match="cache: expected a KVCache, found Tensor"):
        CacheBuffers(k)
