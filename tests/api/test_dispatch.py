"""Which back end serves a call, and what is refused."""

import itertools
import re
import threading
import weakref
from pathlib import Path

import pytest
import torch
from conftest import require_module, skip_if_refused
from support import check, inputs, run_python

import heedful
from heedful._backends.common import split_k
from heedful._dispatch import plans
from heedful._runtime import gpu
from heedful._runtime.launcher import watching

Q = torch.randn(2, 4, 6, 8)
CU = torch.tensor([0, 2, 6])
PACKED = Q[0].transpose(0, 1)


def test_explain_gives_every_other_back_end_a_reason():
    explanation = heedful.explain(Q, Q, Q, causal=True)
    assert explanation.backend == "torch"
    assert str(explanation).startswith("back end: torch\n  not hopper: needs")
    assert "\n  not triton: " in str(explanation)
    with torch.autograd.forward_ad.dual_level():
        assert "forward-mode" in str(heedful.explain(Q, Q, Q))


@pytest.mark.parametrize(
    ("make", "options", "backend", "reason"),
    [
        (lambda x: x, {}, "hopper", "hopper is preferred"),
        (lambda x: x.transpose(1, 2), {"softcap": 3.0, "mask": torch.tensor(True)}, "hopper", ""),
        (lambda x: x[..., :72], {}, "hopper", ""),
        (lambda x: x.float(), {}, "triton", "not torch.float32"),
        (lambda x: x[..., :5], {}, "triton", "multiples of 8"),
        (lambda x: x[..., 1:9], {}, "triton", "16 bytes, which q lacks"),
        (lambda x: x.repeat(1, 1, 1, 2), {}, "hopper", ""),
        (lambda x: x.repeat(1, 1, 1, 2), {"mask": torch.zeros(3, 3)}, "triton", "up to 256"),
        (lambda x: x.repeat(1, 1, 1, 2)[..., :260], {}, "triton", "multiples of 8"),
        (lambda x: x.repeat(1, 1, 1, 3), {}, "torch", "up to 512"),
        (lambda x: x.double(), {}, "torch", "not torch.float64"),
        (lambda x: x.requires_grad_(), {}, "hopper", ""),
        (lambda x: x, {"dropout": 0.1}, "hopper", ""),
        (lambda x: x[:, :, :1].expand(-1, -1, 2**29 + 1, -1), {}, "torch", "at most 536,870,912"),
    ],
)
def test_choice_on_an_h100(monkeypatch, make, options, backend, reason):
    require_module("triton")
    monkeypatch.setattr(gpu, "describe", lambda _: gpu.Gpu("nvidia", (9, 0), 132, 232448, 50 << 20))
    x = make(torch.zeros(1, 2, 3, 256, dtype=torch.bfloat16))
    explanation = heedful.explain(x, x, x, **options)
    assert explanation.backend == backend
    assert reason in str(explanation)


def test_a_forced_back_end_refuses_with_its_reason():
    heedful.attention(Q, Q, Q)
    with heedful.use_backend("hopper"):
        for q in (Q, Q.clone().requires_grad_()):
            with pytest.raises(heedful.UnsupportedError, match=r"hopper .*; .*torch can serve"):
                heedful.attention(q, Q, Q)
        with heedful.use_backend("torch"):
            heedful.attention(Q, Q, Q)
        seen = []
        thread = threading.Thread(target=lambda: seen.append(heedful.explain(Q, Q, Q).backend))
        thread.start()
        thread.join()
    assert seen == ["torch"]
    with (
        pytest.raises(ValueError, match="hopper, triton, torch, vulkan"),
        heedful.use_backend("cudnn"),
    ):
        pass


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": None}, TypeError, "q: expected a tensor, found NoneType"),
        ({"q": Q[0]}, ValueError, r"q: expected \[batch, heads, length, dim\], found shape"),
        ({"q": Q.long()}, TypeError, "q: expected torch.float16.* found torch.int64"),
        ({"q": Q.to_sparse()}, TypeError, "q: expected a dense tensor"),
        ({"k": Q.half()}, TypeError, "k: expected torch.float32, found torch.float16"),
        ({"k": Q.to("meta")}, ValueError, "k: expected device cpu, found meta"),
        ({"k": Q[..., :4]}, ValueError, "k: expected q's head dim, 8, found 4"),
        ({"k": Q[:1], "v": Q[:1]}, ValueError, "k: expected q's batch size, 2, found 1"),
        ({"k": Q[:, :3], "v": Q[:, :3]}, ValueError, "k: .* divides the query's 4, found 3"),
        ({"v": Q[:, :, :5]}, ValueError, r"v: .*\[2, 4, 6\], found \[2, 4, 5\]"),
        ({"mask": torch.ones(6, 6).long()}, TypeError, "mask: expected torch.bool"),
        ({"mask": torch.ones(2, 6)}, ValueError, r"mask: .* broadcasts to \[2, 4, 6, 6\]"),
        ({"mask": [[True]]}, TypeError, "mask: expected a tensor, found list"),
        ({"causal": "yes"}, TypeError, "causal: expected True or False"),
        ({"window": 4}, TypeError, r"window: expected a \(left, right\) pair"),
        ({"window": {}}, TypeError, r"window: expected a \(left, right\) pair"),
        ({"window": (-1, 0)}, ValueError, "window's left side .*None is unbounded.* found -1"),
        ({"window": (1, 0.5)}, TypeError, "window's right side .* found float"),
        ({"prefix": 2}, ValueError, "prefix: expected causal=True"),
        ({"prefix": -2, "causal": True}, ValueError, "prefix: .* found -2"),
        ({"prefix": torch.ones(3).int(), "causal": True}, ValueError, r"prefix: .*found \[3\]"),
        ({"documents": torch.ones(2, 6)}, TypeError, "documents: expected torch.int32"),
        ({"documents": torch.ones(2, 5).int()}, ValueError, r"documents: expected shape \[2, 6\]"),
        ({"alibi": torch.ones(2)}, ValueError, r"alibi: expected shape \[4\] or \[2, 4\]"),
        ({"sinks": torch.ones(2, 4)}, ValueError, r"sinks: expected shape \[4\]"),
        ({"softcap": 0.0}, ValueError, "softcap: expected a positive number"),
        ({"scale": float("nan")}, ValueError, "scale: expected a finite number"),
        ({"scale": torch.ones(2)}, ValueError, r"scale: expected one number, found shape \[2\]"),
        ({"dropout": 1.5}, ValueError, "dropout: .* from 0 to 1, found 1.5"),
        ({"is_causal": True}, TypeError, "unexpected keyword argument 'is_causal'"),
    ],
)
def test_bad_arguments(change, error, message):
    for function in (heedful.attention, heedful.explain):
        with pytest.raises(error, match=message):
            function(**{"q": Q, "k": Q, "v": Q} | change)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([0, 6], CU, 4, 4), TypeError, "cu_seqlens_q: expected a tensor"),
        ((CU.float(), CU, 4, 4), TypeError, "cu_seqlens_q: expected torch.int32"),
        ((CU, CU[:2], 4, 4), ValueError, r"cu_seqlens_k: expected shape \[3\]"),
        ((CU.flip(0), CU, 4, 4), ValueError, "cu_seqlens_q: .* found 2 at index 1"),
        ((CU, CU + 1, 4, 4), ValueError, "cu_seqlens_k: .* 6 tokens of k, found 7"),
        ((CU, CU, 3, 4), ValueError, "max_seqlen_q: expected at least 4"),
        ((CU, CU, 4, CU[1]), TypeError, "max_seqlen_k: expected an integer"),
    ],
)
def test_bad_boundaries(arguments, error, message):
    heedful.varlen_attention(PACKED, PACKED, PACKED, CU, CU, 4, 4)  # a cached plan checks too
    with pytest.raises(error, match=message):
        heedful.varlen_attention(PACKED, PACKED, PACKED, *arguments)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: heedful.merge([], []), "at least one"),
        (lambda: heedful.merge([Q, Q[:1]], [Q[..., 0]] * 2), r"outputs\[1\]: expected shape"),
        (lambda: heedful.merge([Q], [Q]), r"lses\[0\]: expected shape \[2, 4, 6\]"),
        (lambda: heedful.scaled_dot_product_attention(Q, Q[:, :2], Q[:, :2]), "enable_gqa"),
        (lambda: heedful.scaled_dot_product_attention(Q[0, 0, 0], Q, Q), "query: expected 2 or"),
        (lambda: heedful.scaled_dot_product_attention(Q[0], Q[0], Q[0], Q), "attn_mask"),
        (lambda: heedful.scaled_dot_product_attention(Q, Q[..., :3], Q), "key: expected"),
        (lambda: heedful.scaled_dot_product_attention(Q, Q, Q, dropout_p=-1), "dropout_p"),
    ],
)
def test_bad_arguments_elsewhere(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_lazily_negated_views(backend):
    q = backend.randn(1, 1, 4, 8)
    assert torch.equal(heedful.attention(q, q, torch._neg_view(q)), -heedful.attention(q, q, q))


def test_plans_keep_no_tensor_alive(backend):
    q, mask = backend.randn(1, 3, 11, 16), backend.randn(11, 11)
    heedful.attention(q, q, q, mask=mask)
    references = [weakref.ref(q), weakref.ref(mask)]
    del q, mask
    assert [reference() for reference in references] == [None, None]


@pytest.mark.parametrize("backend", ["triton", "hopper"], indirect=True)
@pytest.mark.parametrize(("dim", "kinds"), [(64, 1), (4, 2)])
def test_keys_that_grow_share_their_plans(backend, dim, kinds, monkeypatch):
    """At head dim 4, odd lengths change how the heads are aligned."""
    made, plan = [], split_k.plan
    monkeypatch.setattr(split_k, "plan", lambda *x: made.append(x) or plan(*x))
    monkeypatch.setattr(plans, "_plans", {})
    with skip_if_refused():
        for length in (2, 3, 300, 4, 133, 2):
            check(*inputs(backend, 1, length, dim), window=(200, 0))
    assert len(made) <= kinds


def test_explain_names_the_kernel_that_runs(backend):
    if backend.name not in ("hopper", "triton"):
        pytest.skip("only these launch Triton's kernels")
    cache = backend.cache(2, 2, 64, 64, dtype=torch.float16)
    for q_len, over_cache in itertools.product((1, 40), (False, True)):
        q, k, v = inputs(backend, q_len, 50)
        plans.forget_plans()
        with watching(run=False) as launches:
            heedful.cached_attention(q, cache) if over_cache else heedful.attention(q, k, v)
        explained = heedful.explain(q, cache) if over_cache else heedful.explain(q, k, v)
        assert [launch.kernel.name for launch, _ in launches] == [explained.kernel]
    plans.forget_plans()


def test_the_plan_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(plans, "MAX_PLANS", 3)
    for length in range(1, 7):
        heedful.attention(Q[:, :, :length], Q, Q, scale=0.123)
    assert len(plans._plans) <= 3


def test_the_launcher_names_kernel_and_tensor():
    require_module("triton")
    from heedful._backends.common.mask_summary import summary_kernel
    from heedful._runtime.launcher import Launch

    kernel = summary_kernel()
    launch = Launch(kernel, Q.device, 1, dict.fromkeys(kernel.function.arg_names, 1), {})
    with pytest.raises(ValueError, match=r"kernel summarise_mask, tensor summary: .*float32"):
        launch.compile((Q, Q))


@pytest.mark.integration
def test_works_without_triton_and_imports_nothing_heavy():
    result = run_python(
        "import sys; sys.modules['triton'] = None\n"
        "import torch, heedful\n"
        "q = torch.ones(1, 1, 3, 4)\n"
        "print(heedful.attention(q, q, q, window=(1, 0)).sum().item(), heedful.explain(q, q, q))\n"
        "assert not {'transformers', 'wgpu', 'rich', 'torch._dynamo'} & set(sys.modules)",
        TRITON_INTERPRET="1",
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("12.0 back end: torch")
    assert "needs the triton package" in result.stdout


@pytest.mark.integration
def test_debug_mode_reports_nan():
    result = run_python(
        "import torch, heedful; q = torch.ones(1, 1, 3, 4); heedful.attention(q, q * torch.nan, q)",
        HEEDFUL_DEBUG="1",
    )
    assert "FloatingPointError: the output holds NaN; inputs that do: ['k']" in result.stderr


def test_pytorchs_private_names_stand_in_one_file():
    """The checks' cases are exempt, since their code is printed for users to run."""
    private = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]|\bforward_ad\._")
    sources = Path(heedful.__file__).parent.rglob("*.py")
    found = [x.name for x in sources if x.parent.name != "check" and private.search(x.read_text())]
    assert found == ["torch_private.py"]
