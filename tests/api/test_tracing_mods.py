"""What the tracer of `score_mod` and `mask_mod` follows, notices and refuses."""

import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from mod_cases import random_case

import heedful
from heedful._backends.torch.mods import functions_of
from heedful._mods.tape import Tape, trace
from heedful._spec.options import Tensors, Variant
from heedful._spec.reference import reference


@pytest.fixture
def qkv():
    return [torch.randn(2, 2, 12, 8, dtype=torch.float64, requires_grad=True) for _ in range(3)]


def assert_same(qkv, given, meant=None):
    out, truth = heedful.attention(*qkv, **given), reference(*qkv, **meant or given)[0]
    torch.testing.assert_close(out, truth)
    gradients = (
        torch.autograd.grad(x.square().sum(), qkv, materialize_grads=True) for x in (out, truth)
    )
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: F.leaky_relu(x, 0.2) + F.elu(x) + x.relu() + F.hardtanh(x) + F.logsigmoid(x),
        lambda x, n: x.clamp(-1, 0.5) + torch.maximum(x, -x) + x.sign() + x.detach(),
        lambda x, n: x.atan() + x.sinh() / x.cosh() + x.expm1().tanh() + (x.abs() + 1).rsqrt(),
        lambda x, n: x + (n / 2).round() + (n / 4).trunc() + (n / 4).ceil() + n % 2.5 + n // 1.5,
        lambda x, n: torch.add(x, n, alpha=0.1) + (x.abs() + 1) ** 1.3 + (2 + x * x) ** -2,
        lambda x, n: x + (n.to(torch.uint8) + 250) / 64 + (n.to(torch.int8) * 30) / 64,
        lambda x, n: x * np.float32(0.5) + np.int64(2) * (n > 0).to(x.dtype) + n.to((n / 2).dtype),
        lambda x, n: x + (n / 8 + 200).to(torch.bfloat16).to(x.device) + 2 ** n.abs().clamp(max=2),
        lambda x, n: torch.where(n > 0, x, x.new_full((), -math.inf)).masked_fill(n == 0, 1),
        lambda x, n: torch.zeros_like(x),
    ],
)  # fmt: skip
def test_operations(qkv, function):
    assert_same(qkv, {"score_mod": lambda score, b, h, q, kv: function(score, q - kv)})


def test_tensors_of_any_form_are_indexed(qkv):
    places, one = torch.randn(2, 12).mT, torch.tensor(0.5)
    wide = torch.randn(12, dtype=torch.float16).expand(2, 2**40, 12)

    def chained(score, b, h, q, kv):
        x, y = places[q]
        return (
            score * one
            + x * places[kv][1]
            + y * wide[h][b, kv]
            + torch.ops.aten.index(wide, [b, h, q])
        )

    def plain(score, b, h, q, kv):
        products = places[q, 0].double() * places[kv, 1] + places[q, 1].double() * wide[h, b, kv]
        return score * one + products + wide[b, h, q]

    assert_same(qkv, {"score_mod": chained}, {"score_mod": plain})


def test_changes_are_seen_and_compile_nothing(qkv):
    state, texts = {"width": 3, "gain": 1.0, "bias": torch.randn(12)}, set()
    functions = {
        "score_mod": lambda score, b, h, q, kv: score * state["gain"] + state["bias"][kv],
        "mask_mod": lambda b, h, q, kv: (q - kv).abs() < state["width"],
    }
    for change in ({}, {"width": 1}, {"gain": 0.25}, {"bias": torch.randn(40)}, {}):
        state |= change
        state["bias"].mul_(2)
        assert_same(qkv, functions)
        texts.add(trace(*functions.values(), qkv[0]).text)
    assert len(texts) == 1


WIDTH = 3


def test_a_function_is_traced_again_whenever_something_that_it_sees_changes(qkv, monkeypatch):
    class Settings:
        reach = 1

    settings, sizes, gain = Settings(), [1, 2], 0.5
    table, other, count = torch.randn(12), torch.randn(12), torch.tensor(2)

    def helper(x, shift=1):
        return x + shift + sizes[1]

    def by_names(score, b, h, q, kv):
        near = (q - kv).abs() < helper(WIDTH) + settings.reach
        return score * gain + torch.where(near, table[kv % len(table)], other[q])

    def by_values(score, b, h, q, kv):
        return score + table.exp()[kv % 5] + (q + kv) % int(count) + (other * 2)[q]

    def check():
        for function in (by_names, by_values, by_names, by_values):
            assert_same(qkv, {"score_mod": function})

    check()
    for change in (
        lambda: monkeypatch.setitem(globals(), "WIDTH", 0),
        lambda: setattr(settings, "reach", 3),
        lambda: sizes.__setitem__(1, -1),
        lambda: setattr(helper, "__defaults__", (4,)),
        lambda: table.data.mul_(2),
        lambda: other.data.add_(1),
        lambda: count.add_(1),
    ):
        change()
        check()
    for gain, table in ((2, other), (2, torch.randn(12)), (0.25, torch.randn(20)[::3])):  # noqa: B007
        check()


def test_an_equal_closure_is_not_traced_again(qkv, monkeypatch):
    def make(table, reach):
        return lambda score, b, h, q, kv: score + table[h, torch.clamp(q - kv, 0, reach)]

    assert_same(qkv, {"score_mod": make(torch.randn(2, 5), 4)})
    monkeypatch.setattr(Tape, "run", None)
    assert_same(qkv, {"score_mod": make(torch.randn(2, 5), 4)})


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, n: x if n > 0 else -x, "a branch on a value"),
        (lambda x, n: x + max(n, 0), "torch.maximum"),
        (lambda x, n: x + math.exp(n), "math module"),
        (lambda x, n: x + [1, 2][n], "index a tensor"),
        (lambda x, n: x + n.item(), "cannot trace item"),
        (lambda x, n: x + torch.rand_like(x), "cannot trace rand_like"),
        (lambda x, n: x.cumsum(0), "cannot trace cumsum"),
        (lambda x, n: torch.stack([x, x]).sum(), "cannot trace stack"),
        (lambda x, n: x + torch.ones(3), r"whole tensor of shape \[3\]"),
        (lambda x, n: x + torch.ones(3, 3)[n].sum(), "sum of a row"),
        (lambda x, n: x + torch.ones(3, 3)[:, n], "indexing by slice"),
        (lambda x, n: x + torch.ones(()).add_(n), "add_, which writes"),
    ],
)
def test_what_cannot_be_traced_is_named(qkv, function, message):
    with pytest.raises(heedful.UnsupportedError, match=f"^score_mod: .*{message}"):
        heedful.attention(*qkv, score_mod=lambda score, b, h, q, kv: function(score, q - kv))


@pytest.mark.parametrize(
    ("mask_mod", "error", "message"),
    [
        (3, TypeError, "expected a function or None, found int"),
        (lambda score, b, h, q, kv: score, TypeError, r"expected a function of \(b, h, q_idx"),
        (lambda b, h, q, kv: None, TypeError, "expected it to return a value"),
        (lambda b, h, q, kv: q - kv, TypeError, "expected it to return a bool"),
        (lambda b, h, q, kv: torch.ones(3)[q / 2] > 0, TypeError, "expected integers"),
        (lambda b, h, q, kv: torch.ones(3)[q, kv] > 0, IndexError, "expected at most 1 indices"),
        (lambda b, h, q, kv: torch.ones(3, device="meta")[q] > 0, ValueError, "expected captured"),
    ],
)
def test_bad_functions(qkv, mask_mod, error, message):
    with pytest.raises(error, match=f"^mask_mod: {message}"):
        heedful.attention(*qkv, mask_mod=mask_mod)


def test_an_operation_that_kernels_lack_is_left_to_torch():
    pytest.importorskip("triton")
    q = torch.randn(1, 1, 4, 16, device="cuda" if torch.cuda.is_available() else "cpu")
    found = heedful.explain(q, q, q, score_mod=lambda score, b, h, q, kv: score.atan())
    assert found.backend == "torch"
    assert found.reasons["triton"] == "takes no atan in a score_mod or mask_mod"


def test_transforms_and_second_derivatives(qkv):
    def loss(attend, gains):
        return attend(*qkv, score_mod=lambda s, b, h, q, kv: (s * gains[h]).tanh()).square().sum()

    gains = torch.rand(3, 2, dtype=torch.float64)
    found = [
        (
            torch.vmap(torch.func.grad(lambda x, f=f: loss(f, x)))(gains),
            torch.func.hessian(lambda x, f=f: loss(f, x))(gains[0]),
        )
        for f in (heedful.attention, lambda *x, **o: reference(*x, **o)[0])
    ]
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("seed", range(40))
def test_bounds_never_misjudge_a_tile(seed):
    _, learnt, functions = random_case(seed, "cpu", 2, 2, 200)
    mask_mod, q, draw = (
        functions(**learnt)["mask_mod"],
        torch.zeros(2, 2, 1, 1),
        random.Random(seed),
    )
    tables, lookups, text, integers, floats = trace(None, mask_mod, q)
    variant = Variant(mods=text, mod_integers=integers, mod_floats=floats)
    own = functions_of(Tensors(q, q, q, tables=tables, lookups=lookups), variant, 0)
    rows, keys, size = torch.arange(-60, 140), torch.arange(200), draw.choice([1, 2, 5, 20])
    may, must = own.bound(*((x[..., ::size], x[..., size - 1 :: size]) for x in (rows[None], keys)))
    kept = own.evaluate(own.program.keep, rows[None], keys).expand(2, 2, 200, 200)
    tiles = kept.unflatten(3, (-1, size)).unflatten(2, (-1, size))
    assert (may | ~tiles.any(5).any(3)).all()
    assert (~must | tiles.all(5).all(3)).all()


@pytest.mark.parametrize("seed", range(6))
def test_long_calls_on_the_cpu_run_a_mask_only_where_its_bounds_are_undecided(seed):
    _, learnt, functions = random_case(seed, "cpu", 2, 2, 700)
    qkv = [torch.randn(2, 2, n, 4, dtype=torch.float64).requires_grad_() for n in (210, 700, 700)]
    assert_same(qkv, {"mask_mod": functions(**learnt)["mask_mod"]})


def test_a_long_call_on_the_cpu_shows_an_index_out_of_range():
    q, ids = torch.randn(1, 1, 400, 4), torch.zeros(399)
    out = heedful.attention(q, q, q, mask_mod=lambda b, h, q, kv: (q >= kv) & (ids[kv] == 0))
    assert out.isnan().any(3).flatten().nonzero().tolist() == [[399]]
