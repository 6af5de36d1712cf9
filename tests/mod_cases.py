"""Random score and mask functions, and the float64 checks of calls that have them."""

import random

import torch
import torch.nn.functional as F
from support import assert_close, assert_lse_close, compare_gradients

import heedful
from heedful._spec.reference import reference

# `i`, `c` and `f` stand for an integer, a condition and a float; `n` and `x` for Python's numbers.
FORMS = {
    "i": (
        "({i} + {i})", "({i} - {i})", "({i} * {n})", "({i} // {n})", "({i} % {n})", "({i} // -{n})",
        "abs({i})", "(-{i})", "torch.minimum({i}, {i})", "{i}.clamp(min={n})", "({i} & {i})",
        "({i} ^ {n})", "({i} >> 2)", "torch.where({c}, {i}, {i})", "ids[b, {i} % ids.shape[1]]",
        "torch.div({i}, {n}, rounding_mode='trunc')", "torch.fmod({i}, {n})", "{c}.int()",
        "({i} * {i})", "({i} / {n}).floor().long()", "ids[b, kv]",
    ),
    "c": (
        "({i} < {i})", "({i} >= {i})", "({i} == {i})", "({i} != {n})", "({c} & {c})", "({c} | {c})",
        "(~{c})", "({c} ^ {c})", "torch.logical_or({c}, {c})", "flags[h, {i} % 5 - 5]",
        "torch.where({c}, {c}, {c})", "(abs(q - kv) < 9 * {n})", "({i} / {n} > {x})",
    ),
    "f": (
        "({f} + {f})", "({f} - {x} * {f})", "({f} * torch.tanh({f}))", "({f} / {n})", "{f}.sin()",
        "torch.sigmoid({f})", "F.softplus({f})", "F.silu({f})", "F.gelu({f})", "({f}.tanh() ** 2)",
        "(-{f}.square()).exp()", "({f}.square() + 1).sqrt()", "torch.log1p({f}.square())",
        "torch.where({c}, {f}, {f})", "{f}.masked_fill({c}, {x})", "(table[h, {i} % 11] + {f})",
        "({f} * gains[h])", "({i} % {n} * {x})", "(2 ** {f}.cos())", "({f} / (2 + {f}.erf()))",
        "(score * table[b, {i}.clamp(-11, 10)])",
    ),
}  # fmt: skip
LEAVES = {
    "i": ("q", "kv", "q", "kv", "(q - kv)", "b", "h"),
    "c": ("(q >= kv)", "(kv % 3 != 1)", "(q // 70 == kv // 70)"),
    "f": ("score", "score", "gains[h]"),
}


def every_operation(gains):
    """Functions with each step that the kernels have."""

    def score_mod(score, b, h, q, kv):
        n, x = q - kv, score.tanh() * gains[h]
        whole = (n << 2) % 7 + (n >> 1) // 3 + (~n ^ kv | 1).abs() % 3 + 2 ** (kv % 3) + n.int() * 2
        rounded = (n / 4).round() + (n / 3).half() + (n / 3).bfloat16() + (n / 2).fmod(1.5)
        smooth = x.exp2() + (2 + x).log2() + (2 + x) ** x + x.cos() + x.erf() + (2 + x).sqrt()
        return torch.maximum(smooth / 4, -x) + (whole + rounded.long()) % 3 * 0.5 + n.bool()

    return {"score_mod": score_mod, "mask_mod": lambda b, h, q, kv: (q * kv % 5 != b) == (h < 9)}


def expression(draw, kind, depth):
    class Holes(dict):
        def __missing__(self, name):
            if name in "nx":
                return draw.randint(2, 19) if name == "n" else round(draw.uniform(0.1, 0.9), 3)
            return expression(draw, name, depth - 1)

    if depth == 0 or draw.random() < 0.1:
        return draw.choice(LEAVES[kind])
    return draw.choice(FORMS[kind]).format_map(Holes())


def random_case(seed, device, batch, heads, k_len):
    """The functions' texts, their learnt tensors, and what makes the functions from those."""
    draw = random.Random(seed)
    texts = f"score + {expression(draw, 'f', 3)}", expression(draw, "c", 3)
    names = {
        "torch": torch,
        "F": F,
        "ids": torch.randint(0, 50, (batch, k_len), device=device).sort().values,
        "flags": torch.rand(heads, 5, device=device) < 0.7,
    }

    def functions(**learnt):
        return {
            "score_mod": eval(f"lambda score, b, h, q, kv: {texts[0]}", names | learnt),
            "mask_mod": eval(f"lambda b, h, q, kv: {texts[1]}", names | learnt),
        }

    learnt = {"table": torch.randn(heads, 11), "gains": torch.rand(heads) + 0.5}
    return texts, {name: x.to(device) for name, x in learnt.items()}, functions


def check_functions(qkv, functions, learnt, ours=heedful.attention, truth=reference, **options):
    """Outputs and all gradients. `functions(**learnt)` gives `score_mod` and `mask_mod`."""

    def with_functions(attend, **more):
        def call(*qkv, **given):
            own = {name: given.pop(name) for name in learnt}
            return attend(*qkv, **functions(**own), **given, **more)

        return call

    ours, truth = with_functions(ours, return_lse=True), with_functions(truth)
    out, lse = ours(*qkv, **learnt, **options)
    exact, exact_lse = truth(*qkv, **{name: x.double() for name, x in learnt.items()}, **options)
    assert_close(out, exact, truth(*qkv, dtype=qkv[0].dtype, **learnt, **options)[0])
    assert_lse_close(lse, exact_lse)
    return compare_gradients(ours, truth, qkv, learnt | options, with_lse=True)
