"""What `watch` lists, and what its check finds."""

import gc
import math
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from conftest import BACKENDS, require_module
from support import EVERYTHING, OPTIONS, boundaries, inputs, make_options
from torch import nn
from torch.utils.checkpoint import checkpoint

import heedful
from heedful._backends.torch import cpu
from heedful._dispatch import choice

CPU = BACKENDS["torch"]
X = torch.randn(2, 24, 32, generator=torch.Generator().manual_seed(0))
Q = X.view(2, 4, 24, 8)
pytestmark = pytest.mark.filterwarnings("ignore:heedful")


@pytest.fixture(autouse=True)
def _enabled():
    heedful.enable()
    yield
    heedful.disable()


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(32, 96)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(2, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        return x + self.attend(q, k, v).transpose(1, 2).flatten(2)

    def attend(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(Attention() for _ in range(3)))

    def forward(self, x):
        return self.layers(x)


def summary(rows):
    return [(x.module, x.call, x.calls, x.by) for x in rows]


def test_a_training_step():
    model = Model()
    with heedful.watch() as seen:
        for length in (20, 24):
            model(X[:, :length]).sum().backward()
    model(X)
    call = "cpu float32 B=2 H=4 Lq=20-24 Lk=20-24 D=8 causal"
    assert summary(seen.served) == [
        ("Model.layers.*", call, 6, "torch"),
        ("Model.layers.*", call, 6, "torch, backward"),
    ]
    assert all(x.seconds > 0 and x.error is x.speedup is None for x in seen.served)
    assert not seen.missed and not seen.errors and seen.fault is None
    assert str(seen).splitlines()[2].split()[:3] == ["Model.layers.*", "cpu", "float32"]


def test_it_names_the_kernel_of_each_back_end(backend):
    q, k, v = inputs(backend, 1, 70)
    with heedful.watch(check=True) as seen:
        for length in (66, 70):  # the second plan is resized from the first
            heedful.attention(q, k[:, :, :length], v[:, :, :length])
    (row,) = seen.served
    assert row.by == ("torch" if backend.name == "torch" else heedful.explain(q, k, v).kernel)
    assert row.module.startswith("test_watch.py:") and "H=4/2 Lq=1 Lk=66-70" in row.call
    assert row.calls == 2 and 0 < row.error < 1e-3 and row.speedup > 0 and seen.fault is None


def test_it_leaves_nothing_behind():
    before, q = dict(choice.BACKENDS), Q.clone()
    with pytest.raises(KeyError), heedful.watch(check=True) as seen:
        heedful.attention(q, q, q)
        raise KeyError
    alive = weakref.ref(q)
    del q
    gc.collect()
    assert alive() is None and before == choice.BACKENDS and seen.served[0].calls == 1


def test_watches_nest_and_see_other_threads():
    with heedful.watch() as outer:
        with heedful.watch(check=True) as inner:
            (thread := threading.Thread(target=Model(), args=(X,))).start()
            thread.join()
        Model()(X)
    assert [x.calls for x in (*outer.served, *inner.served)] == [6, 3]
    assert len(inner.errors) == 3 and not outer.errors


def test_a_check_changes_no_result_and_no_generator():
    def step():
        torch.manual_seed(0)
        model = Model()
        out = checkpoint(model, F.dropout(X), use_reentrant=False)
        out = heedful.attention(*[out[None]] * 3, dropout=0.5)
        return out, torch.autograd.grad(out.sum(), model.parameters()), torch.rand(1)

    with heedful.watch(check=True) as seen:
        found = step()
    torch.testing.assert_close(found, step(), atol=0, rtol=0)
    assert "Calls with dropout were checked only for NaN" in str(seen)


def test_it_lists_what_went_to_pytorch_and_why():
    attention = nn.MultiheadAttention(32, 4, batch_first=True).eval()
    with heedful.watch() as seen, torch.no_grad():
        attention(X, X, X)
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(Q, Q, Q)
        F.scaled_dot_product_attention(Q, Q, Q, scale=math.inf)
        (Q @ Q.mT).softmax(-1)
        X.softmax(-1)  # logits
        heedful.disable()
        F.scaled_dot_product_attention(Q, Q, Q, dropout_p=0.1)
    reasons = ["need_weights=False", "called directly", "scale", "softmax itself", "not enabled"]
    assert len(seen.missed) == len(reasons) and "heedful served no call" in str(seen)
    assert all(x in row.by and row.calls == 1 for x, row in zip(reasons, seen.missed, strict=True))
    assert seen.missed[0].module == "MultiheadAttention"


@pytest.mark.integration
@pytest.mark.parametrize("name", ["Swinv2", "PvtV2"])
def test_it_lists_models_that_write_their_attention_out(name):
    require_module("transformers")
    import transformers

    sizes = {
        "Swinv2": {"image_size": 32, "embed_dim": 8, "num_heads": [2, 2], "window_size": 4},
        "PvtV2": {"hidden_sizes": [8, 8], "num_attention_heads": [1, 1], "num_encoder_blocks": 2},
    }
    config = getattr(transformers, f"{name}Config")(depths=[1, 2], **sizes[name])
    with heedful.watch() as seen:
        transformers.AutoModel.from_config(config)(torch.randn(1, 3, 32, 32))
    assert sum(x.calls for x in (*seen.missed, *seen.served)) == 3
    assert all(x.module.startswith(f"{name}Model.encoder") for x in seen.missed)


@pytest.mark.integration
def test_compiled_code_is_seen_and_not_compiled_again():
    torch.compiler.reset()
    model = torch.compile(Model(), backend="aot_eager", fullgraph=True)
    model(X)
    with torch.compiler.set_stance("fail_on_recompile"), heedful.watch(check=True) as seen:
        model(X).sum().backward()
    assert [(x.module, x.calls) for x in seen.served] == [("Model", 3)] * 2
    assert seen.errors["Model"] < 1e-6 and not seen.missed


def assert_all_checked(seen):
    assert seen.fault is None and all(x.error is not None for x in seen.served)


@pytest.mark.parametrize("names", [*([x] for x in OPTIONS), EVERYTHING], ids="-".join)
def test_right_calls_pass_the_check(names, monkeypatch):
    monkeypatch.setattr("heedful._program.watching.checking.KEY_ENTRIES", 2 * 150 * 16)
    q, k, v = inputs(CPU, 40, 150, 16, 8, dtype=torch.float32)
    options = make_options(names, CPU, 2, 4, 40, 150)
    packed = [
        torch.cat([x[0, :, :n], x[1]], 1).transpose(0, 1)
        for x, n in zip((q, k, v), (9, 70, 70), strict=True)
    ]
    cache = heedful.KVCache(2, 2, 150, 16, value_dim=8, dtype=torch.float32)
    cache.append(k, v, counts=[120, 77])
    with heedful.watch(check=True) as seen:
        for _ in range(3):
            heedful.attention(q, k, v, **options)
            cu_q, cu_k = boundaries(CPU, (9, 40)), boundaries(CPU, (70, 150))
            heedful.varlen_attention(*packed, cu_q, cu_k, 40, 150, **options)
            heedful.cached_attention(q, cache, counts=[40, 31], **options)
    assert len(seen.served) == 3
    assert_all_checked(seen)


@pytest.mark.parametrize("form", [{"page_size": 16}, {"quant": "int8"}, {"quant": "int4"}], ids=str)
def test_other_caches_pass_the_check(form):
    q, k, v = inputs(CPU, 1, 90)
    cache = heedful.KVCache(2, 2, 128, 64, dtype=q.dtype, **form)
    cache.append(k + 3, v)
    with heedful.watch(check=True) as seen:
        heedful.cached_attention(q, cache, k[:, :, :1], v[:, :, :1])
    assert_all_checked(seen)
    assert "cache" in seen.served[0].call and seen.served[0].speedup is None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_dtypes_pass_the_check(dtype):
    with heedful.watch(check=True) as seen:
        Model().to(dtype)(X.to(dtype))
        with torch.autocast("cpu"):
            heedful.attention(Q, Q, Q)
    assert_all_checked(seen)


def test_huge_scores_are_no_fault():
    """As in pythia-70m, whose keys have a large constant part."""
    torch.manual_seed(0)
    with heedful.watch(check=True) as seen:
        for _ in range(60):
            q, k, v = torch.randn(3, 1, 1, 30, 64)
            heedful.attention(q[:, :, :1] + 100, k + 300, v)
    assert_all_checked(seen)


def test_serving_calls_pass_the_check():
    q, k, v = inputs(CPU, 5, 40, batch=3)
    latent = heedful.KVCache(3, 1, 64, 64, value_dim=32, latent=True, dtype=q.dtype)
    latent.append(k[:, :1])
    paged = heedful.KVCache(3, 2, 64, 64, dtype=q.dtype, page_size=16, quant="int8")
    paged.append(k + torch.arange(3)[:, None, None, None], v, counts=[40, 9, 23])
    step = q[0].transpose(0, 1), paged, boundaries(CPU, (1, 4)), 4
    with heedful.watch(check=True) as seen:
        for _ in range(4):
            heedful.cached_attention(q, latent)
            heedful.varlen_cached_attention(*step, rows=torch.tensor([2, 0]))
            heedful.attention(q, k, v, indices=torch.randint(-1, 20, (3, 2, 5, 6)), index_block=2)
    assert len(seen.served) == 3
    assert_all_checked(seen)


def test_a_cache_that_overflows_is_named():
    cache = heedful.KVCache(2, 4, 24, 8, dtype=Q.dtype)
    cache.append(Q, Q)
    cache.overflowed[1] = True
    with heedful.watch(check=True) as seen:
        heedful.cached_attention(Q, cache)
    assert seen.fault.endswith("in sequence 1; its cache may have overflowed")


def spoil(model, monkeypatch, change, layers=(1, 2)):
    """Plants a fault in the kernel, for some layers."""
    fused, current = cpu.fused, []
    for place, layer in enumerate(model.layers):
        layer.register_forward_pre_hook(lambda *_, place=place: current.append(place))

    def faulty(*arguments):
        out, lse = fused(*arguments)
        return change(out) if current[-1] in layers else out, lse

    monkeypatch.setattr(cpu, "fused", faulty)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x: x * 1.0001, "is wrong in sequence"),
        (lambda x: x.index_fill(2, torch.tensor(7), math.nan), "makes a NaN"),
    ],
    ids=["error", "NaN"],
)
def test_the_first_faulty_layer_is_named(change, words, monkeypatch):
    spoil(model := Model(), monkeypatch, change)
    with pytest.warns(match=words), heedful.watch(check=True) as seen:
        model(X)
    assert seen.fault.startswith(f"Model.layers.1 {words}") and seen.fault in str(seen)


def test_a_nan_from_elsewhere_is_not_blamed_on_attention():
    model = Model()
    with torch.no_grad(), heedful.watch(check=True) as seen:
        model.layers[1].qkv.bias[40] = math.nan
        model(X)
    assert seen.fault.startswith("Model.layers.1 is given a NaN or an infinity in its keys")


def test_a_gradient_that_overflows_is_named():
    model = Model().half()
    model.layers[2].attend = lambda q, k, v: F.scaled_dot_product_attention(q * 1e3, k / 1e3, v)
    with heedful.watch(check=True) as seen:
        out = model(X.half())
        out.backward(torch.full_like(out, 6e4))
    assert seen.fault.startswith("Model.layers.2 makes a NaN or an infinity in its gradients")


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_eight_bits_and_each_layers_error(precision):
    model = Model()
    with torch.no_grad():
        exact = model(X)
        heedful.enable(precision=precision)
        with heedful.watch(check=True) as seen:
            rounded = model(X)
    assert 1e-5 < (rounded - exact).norm() / exact.norm() < 0.04
    assert list(seen.errors) == [f"Model.layers.{n}" for n in range(3)] and seen.fault is None
    assert all(1e-4 < x < 0.04 for x in seen.errors.values())
    assert precision in seen.served[0].call and "Model.layers.2  " in str(seen)


def test_eight_bits_are_judged_by_their_own_rule(monkeypatch):
    from heedful._backends.torch import eight_bit

    attend = eight_bit.attend
    monkeypatch.setattr(eight_bit, "attend", lambda q, k, v, *rest: attend(q, k, v * 1.05, *rest))
    with heedful.watch(check=True) as seen:
        heedful.attention(Q, Q, Q, precision="int8")
    assert "is wrong" in seen.fault


def test_calls_without_an_eight_bit_form_stay_exact():
    model = Model()
    exact = model(X)
    heedful.enable(precision="int8")
    with pytest.warns(match="stay exact despite precision='int8'.*gradients"):
        assert torch.equal(model(X), exact)


@pytest.mark.integration
def test_compiled_code_follows_the_precision():
    torch.compiler.reset()
    model = torch.compile(Model(), backend="aot_eager", fullgraph=True)
    for precision in (None, "int8", None):
        heedful.enable(precision=precision)
        with torch.no_grad(), heedful.watch() as seen:
            model(X)
        assert ("int8" in seen.served[0].call) == (precision is not None)
