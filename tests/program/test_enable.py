"""Every way to PyTorch's attention under `enable()`, against the same program without it."""

import contextlib
import functools
import itertools
import threading

import pytest
import torch
import torch.nn.functional as F
from support import run_python
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as imported_early
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import heedful

pytestmark = pytest.mark.filterwarnings(
    "ignore:The PyTorch API of nested tensors", "ignore:`torch.jit"
)
Q, K, V = torch.randn(3, 2, 4, 10, 8, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def _disabled_afterwards():
    yield
    heedful.disable()


def is_ours(program):
    """`hopper` refuses tensors on the CPU, so forcing it shows whether a call reaches us."""
    try:
        with heedful.use_backend("hopper"):
            program()
    except RuntimeError as error:  # TorchScript changes the class
        assert "back end hopper" in str(error)
        return True
    return False


def assert_same(program, ours=True):
    expected = program()
    heedful.enable()
    torch.testing.assert_close(program(), expected)
    assert is_ours(program) == ours
    heedful.disable()
    assert not is_ours(program)


class Attend(nn.Module):
    def forward(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def in_thread(program):
    outcome = []

    def run():
        try:
            with heedful.use_backend(backend) if backend else contextlib.nullcontext():
                outcome.append(program())
        except RuntimeError as error:
            outcome.append(error)

    backend = heedful._dispatch.scope.forced.backend
    (thread := threading.Thread(target=run)).start()
    thread.join()
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0]


def gradients():
    inputs = [x.clone().requires_grad_() for x in (Q, K, V)]
    return torch.autograd.grad(Attend()(*inputs), inputs, V)


def with_default_device():
    with torch.device("cpu"):
        return Attend()(Q, K, V)


WAYS = {
    "attribute": lambda: Attend()(Q, K, V),
    "name imported early": lambda: imported_early(Q, K, V, scale=0.3),
    "keywords": lambda: imported_early(query=Q, key=K[:, :2], value=V[:, :2], enable_gqa=True),
    "operator": lambda: torch.ops.aten.scaled_dot_product_attention(Q, K, V),
    "inference mode": torch.inference_mode()(lambda: Attend()(Q, K, V)),
    "gradients": gradients,
    "thread": lambda: in_thread(gradients),
    "default device": with_default_device,
    "parameter": lambda: Attend()(nn.Parameter(Q), K, V),
    "torch.fx": lambda: torch.fx.symbolic_trace(Attend())(Q, K, V),
    "torch.jit.script": lambda: torch.jit.script(Attend())(Q, K, V),
    "torch.jit.trace": lambda: torch.jit.trace(Attend(), (Q, K, V))(Q, V, K),
    "lower right": lambda: imported_early(Q[:, :, :3], K, V, causal_lower_right(3, 10)),
    "upper left": lambda: imported_early(Q[:, :, :3], K, V, causal_upper_left(3, 10)),
}


@pytest.mark.parametrize("way", WAYS)
def test_every_way_reaches_us(way):
    assert_same(WAYS[way])


def test_autocast():
    with torch.autocast("cpu"):
        expected = Attend()(Q, K, V)
        heedful.enable()
        torch.testing.assert_close(Attend()(Q, K, V), expected, atol=2e-2, rtol=0)


def test_switching_twice_or_off_alone_does_no_harm():
    heedful.disable()
    heedful.enable()
    heedful.enable()
    with heedful.patch_sdpa():
        heedful.disable()
        assert is_ours(gradients)
    assert not is_ours(gradients)
    heedful.enable()
    with heedful.patch_sdpa():
        pass
    assert is_ours(gradients)


@pytest.mark.integration
def test_disable_leaves_pytorchs_dispatcher_as_it_was():
    result = run_python(
        "import sys, torch, heedful\n"
        "names = 'scaled_dot_product_attention', '_native_multi_head_attention', '_softmax'\n"
        "tables = lambda: [torch._C._dispatch_dump_table('aten::' + x) for x in names]\n"
        "before = tables()\n"
        "heedful.enable()\n"
        "with heedful.watch(): assert tables() != before and 'torch._dynamo' not in sys.modules\n"
        "heedful.disable()\n"
        "assert tables() == before\n"
    )
    assert result.returncode == 0, result.stderr


def test_a_bad_precision_changes_nothing():
    with pytest.raises(ValueError, match="precision: expected 'int8', 'fp8' or None"):
        heedful.enable(precision="int4")
    assert not is_ours(gradients)


def test_switching_while_other_threads_attend():
    expected, done, failures = Attend()(Q, K, V), threading.Event(), []

    def attend():
        while not done.is_set():
            if not torch.allclose(Attend()(Q, K, V), expected, atol=1e-5):
                failures.append(1)

    heedful.enable()
    (thread := threading.Thread(target=attend)).start()
    for _ in range(3000):
        heedful.disable()
        heedful.enable()
    done.set()
    thread.join()
    assert not failures


def by_math():
    with sdpa_kernel(SDPBackend.MATH):
        return gradients()


PYTORCHS = {
    "the math kernel, asked for": by_math,
    "an infinite scale": lambda: imported_early(Q, K, V, scale=torch.inf).isnan(),
    "vmap": lambda: torch.vmap(Attend())(Q, K, V),
    "torch.func.grad": lambda: torch.func.grad(lambda q: Attend()(q, K, V).sum())(Q),
    "meta": lambda: Attend()(*[Q.to("meta")] * 3).shape,
    "wrapper subclass": lambda: Attend()(*(TwoTensor(x + 1, -x) for x in (Q, K, V))).b,
    "strided nested": lambda: imported_early(*[nested(torch.strided).contiguous()] * 3).unbind(),
}


@pytest.mark.parametrize("way", PYTORCHS)
def test_the_rest_goes_to_pytorch(way):
    assert_same(PYTORCHS[way], ours=False)


@pytest.mark.parametrize(
    "arguments",
    [(Q, K.double(), V), (Q, K[..., :4], V), (Q, K[:, :2], V[:, :2]), (Q[0, 0, 0], K, V)],
    ids=["dtype", "dim", "heads", "rank"],
)
def test_bad_arguments_raise_pytorchs_error(arguments):
    with pytest.raises(RuntimeError) as expected:
        imported_early(*arguments)
    with heedful.patch_sdpa(), pytest.raises(RuntimeError) as found:
        imported_early(*arguments)
    assert str(found.value) == str(expected.value)


def test_forward_mode_is_served():
    def derivative():
        return torch.func.jvp(lambda q: Attend()(q, K, V), (Q,), (V,))

    with sdpa_kernel(SDPBackend.MATH):
        expected = derivative()
    heedful.enable()
    torch.testing.assert_close(derivative(), expected)


@pytest.mark.parametrize("rank", [3, 4, 5])
def test_the_output_can_be_viewed_as_pytorchs_can(rank):
    for order in itertools.permutations(range(rank)):
        q = torch.randn([(2, 3, 4, 5, 8)[x - rank] for x in order])
        q = q.permute([order.index(x) for x in range(rank)])
        for v, dropout in ((q, 0.0), (q[..., :4], 0.0), (q, 0.5)):
            expected = imported_early(q, q, v, dropout_p=dropout).stride()
            with heedful.patch_sdpa():
                assert imported_early(q, q, v, dropout_p=dropout).stride() == expected


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
def test_on_a_gpu():
    q = torch.randn(2, 256, 4, 64, device="cuda", dtype=torch.float16).transpose(1, 2)
    mask = torch.rand(256, 256, device="cuda") < 0.9
    calls = [
        (q, q, q),
        (q.contiguous(), q, q, mask),
        (q.contiguous().float(), q.float(), q.float()),
    ]
    calls += [(q[:, :, :3], q, q, causal_lower_right(3, 256)), (q.double(),) * 3]
    expected = [imported_early(*x) for x in calls]
    heedful.enable()
    with heedful.watch(check=True) as seen:
        found = [imported_early(*x) for x in calls]
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            replayed = imported_early(q, q, q)
    graph.replay()
    torch.testing.assert_close([*found, replayed], [*expected, expected[0]], atol=2e-3, rtol=0)
    assert [x.stride() for x in found[:3]] == [x.stride() for x in expected[:3]]
    *timed, captured = seen.served
    assert sum(x.calls for x in timed) == 4 and all(x.seconds for x in timed)
    assert (captured.calls, captured.seconds) == (1, None)
    assert seen.fault is None and ["float64" in x.by for x in seen.missed] == [True]


class Tagged(torch.Tensor):
    pass


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        out = super().__torch_function__(function, types, args, kwargs or {})
        return out * 2 if function is F.scaled_dot_product_attention else out


@pytest.mark.parametrize("kind", [Tagged, Doubling])
def test_subclasses_keep_their_class_and_their_rules(kind):
    def program(attend=imported_early):
        q = Q.clone().requires_grad_()
        out = attend(q.as_subclass(kind), K, V.as_subclass(kind))
        assert type(out) is kind
        return [x.as_subclass(torch.Tensor) for x in (out, *torch.autograd.grad(out, q, V))]

    assert_same(program)
    torch.testing.assert_close(program(heedful.scaled_dot_product_attention), program())


def nested(layout, lengths=(3, 10), x=Q):
    parts = [y.transpose(0, 1)[:n] for y, n in zip(x, lengths, strict=True)]
    return torch.nested.nested_tensor(parts, layout=layout).transpose(1, 2)


@pytest.mark.parametrize("causal", [False, True])
def test_jagged_tensors(causal):
    values = torch.randn(3, 13, 4, 8, dtype=torch.float64, requires_grad=True)
    offsets = torch.tensor([0, 3, 13])

    def program(attend=imported_early):
        inputs = [
            torch.nested.nested_tensor_from_jagged(x, offsets).transpose(1, 2) for x in values
        ]
        out = (attend(*inputs, is_causal=causal) + inputs[0]).transpose(1, 2).values()
        return out, torch.autograd.grad(out.square().sum(), values)

    parts = [x.transpose(1, 2) for x in values.split([3, 10], 1)]
    out = torch.cat([imported_early(*x, is_causal=causal) + x[0] for x in parts], 1).transpose(0, 1)
    expected = out, torch.autograd.grad(out.square().sum(), values)
    torch.testing.assert_close(program(heedful.scaled_dot_product_attention), expected)
    heedful.enable()
    torch.testing.assert_close(program(), expected)
    assert is_ours(program)


def test_jagged_cross_attention():
    q, k = nested(torch.jagged), nested(torch.jagged, (7, 2), K)
    assert_same(lambda: imported_early(q, k, k).unbind())


def test_jagged_tensors_follow_the_precision():
    x = nested(torch.jagged)
    heedful.enable(precision="int8")
    with heedful.watch(check=True) as seen:
        imported_early(x, x, x)
    assert seen.served[0].call.endswith("packed, int8") and seen.fault is None


def test_the_drop_in_takes_what_only_pytorch_serves():
    x = nested(torch.strided).contiguous()
    found = heedful.scaled_dot_product_attention(x, x, x)
    torch.testing.assert_close(found.unbind(), imported_early(x, x, x).unbind())


X = Q.transpose(1, 2).flatten(2)
PADDING = torch.arange(10) >= torch.tensor([[6], [10]])
CAUSAL = torch.ones(10, 10, dtype=torch.bool).triu(1)
MASKS = [(None, None), (CAUSAL, None), (None, PADDING), (CAUSAL, PADDING), (None, PADDING.roll(-2))]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(("mask", "padding"), MASKS)
def test_pytorchs_modules_in_eval_mode(mask, padding, mode):
    layer = nn.TransformerEncoderLayer(32, 4, 16, batch_first=True).eval()
    encoder, attention = nn.TransformerEncoder(layer, 2).eval(), layer.self_attn
    with mode():
        assert_same(lambda: encoder(X, mask, padding))
        assert_same(lambda: attention(X, X, X, padding, False, mask))
        assert_same(lambda: attention(X, X, X, padding, True, mask), ours=False)


def test_a_scripted_encoder():
    layer = nn.TransformerEncoderLayer(32, 4, 16, batch_first=True)
    encoder = torch.jit.script(nn.TransformerEncoder(layer, 1).eval())
    with torch.no_grad():
        assert_same(lambda: encoder(X, None, PADDING))


def test_selective_checkpointing_and_counting_flops():
    def program():
        q, saved = Q.clone().requires_grad_(), [torch.ops.heedful.attention_forward.default]
        policy = functools.partial(create_selective_checkpoint_contexts, saved)
        out = checkpoint(Attend(), q, K, V, use_reentrant=False, context_fn=policy)
        return torch.autograd.grad(out, q, V)

    assert_same(program)
    with heedful.patch_sdpa(), FlopCounterMode(display=False) as counter:
        Attend()(Q, K, V)
    assert counter.get_total_flops() == 4 * Q.numel() * 10


@pytest.mark.integration
def test_inductors_caches_keep_the_two_apart():
    for ours in (True, False, True):
        function = compiled(Attend(), backend="inductor")
        with heedful.patch_sdpa() if ours else contextlib.nullcontext(), heedful.watch() as seen:
            torch.testing.assert_close(function(Q, K, V), Attend()(Q, K, V))
        assert sum(x.calls for x in (seen.served if ours else seen.missed)) == 2


@pytest.mark.integration
def test_code_compiled_before_the_first_enable():
    result = run_python(
        "import torch, heedful\n"
        "attend = lambda q: torch.nn.functional.scaled_dot_product_attention(q, q, q)\n"
        "attend, q = torch.compile(attend, backend='aot_eager'), torch.ones(1, 1, 4, 8)\n"
        "attend(q), heedful.enable()\n"
        "with heedful.watch() as seen: attend(q)\n"
        "assert seen.served and not seen.missed"
    )
    assert result.returncode == 0, result.stderr


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, **{"backend": "aot_eager", **options})


@pytest.mark.integration
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_compiled_code_follows_the_switch(mode):
    def block(q, k, v):  # the view needs the strides of PyTorch's math kernel
        return imported_early(q.transpose(1, 2), k, v[..., :4], attn_mask=~CAUSAL).view(-1, 4)

    function = compiled(block, dynamic=True)
    q = Q.transpose(1, 2).contiguous().requires_grad_()
    with mode():
        assert_same(lambda: function(q, K, V))


@pytest.mark.integration
@pytest.mark.parametrize("training", [False, True])
def test_compiled_modules(training):
    layer = nn.TransformerEncoderLayer(32, 4, 16, 0.0, batch_first=True).train(training)
    function = compiled(layer)
    with torch.set_grad_enabled(training):
        assert_same(lambda: function(X, CAUSAL))


@pytest.mark.integration
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_keeps_pytorchs_operator(strict):
    heedful.enable()
    program = torch.export.export(Attend(), (Q, K, V), strict=strict)
    assert (
        "heedful" not in program.graph_module.code + program.run_decompositions().graph_module.code
    )
    heedful.disable()
    assert_same(lambda: program.module()(Q, K, V))
