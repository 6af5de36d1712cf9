"""What each rank does for test_distributed.py. It records results, and the tests judge them."""

import datetime
import functools
import math
import os
import sys
from dataclasses import dataclass, field
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import heedful
from heedful._context_parallel import parts, ring
from heedful.distributed import context_parallel_attention

LENGTH = 48
DOCUMENTS = torch.tensor(
    [[7] * 5 + [-2] * 38 + [9] * 5, [3] * 12 + [4] * 12 + [5] * 23 + [6]], dtype=torch.int16
)
SLOPES = torch.tensor([0.3, 0.1, 0.02, -0.01], dtype=torch.float64)
SINKS = torch.tensor([2.0, -1.0, 0.5, 4.0], dtype=torch.float64)
EVERYTHING = {
    "causal": True,
    "window": (30, None),
    "prefix": torch.tensor([27, 3]),
    "documents": DOCUMENTS,
    "alibi": torch.stack([SLOPES, SLOPES.flip(0)]),
    "softcap": 1.5,
    "sinks": SINKS,
    "scale": 0.4,
}


@dataclass(frozen=True)
class Case:
    options: dict = field(default_factory=dict)
    cuts: tuple = (12, 24, 36)  # between four ranks; two are cut at the middle one
    learned: tuple = ("q", "k", "v", "alibi", "sinks")
    dtype: torch.dtype = torch.float64
    return_lse: bool = True

    def slices(self, size):
        bounds = (0, *self.cuts, LENGTH)[:: 4 // size]
        return [slice(*bounds[rank : rank + 2]) for rank in range(size)]


CAUSAL = Case({"causal": True})
CASES = {
    "plain": Case(return_lse=False),
    "causal": CAUSAL,
    "causal, uneven": Case({"causal": True}, cuts=(7, 30, 31)),
    "empty slices": Case(EVERYTHING, cuts=(0, 0, 20)),
    "short window": Case({"causal": True, "window": (5, None)}),
    "two-sided window": Case({"window": (7, 3), "alibi": SLOPES}, cuts=(13, 25, 37)),
    "window ahead": Case({"window": (2, None)}),
    "prefix": Case({"causal": True, "prefix": 17}),
    "documents": Case({"documents": DOCUMENTS}),
    "shared documents": Case({"causal": True, "documents": DOCUMENTS[:1]}),
    "alibi": Case({"alibi": SLOPES}, return_lse=False),
    "everything": Case(EVERYTHING),
    "only q": Case(EVERYTHING, learned=("q",)),
    "only v": Case({"causal": True}, learned=("v",)),
    "only sinks": Case({"sinks": SINKS}, learned=("sinks",)),
    "bfloat16": Case({"causal": True}, dtype=torch.bfloat16),
}
ON_TRITON = Case(EVERYTHING, dtype=torch.float32)


def differentiate(function, case, tokens=slice(None)):
    """The results and gradients of `function` on some tokens of the case's inputs, by name."""
    generator = torch.Generator().manual_seed(0)
    q, k, v, d_out, d_lse = (
        torch.randn(2, LENGTH, heads, dim, generator=generator).transpose(1, 2)[:, :, tokens]
        for heads, dim in ((4, 8), (2, 8), (2, 6), (4, 6), (4, 1))
    )
    q, k, v, d_out = (x.to(case.dtype) for x in (q, k, v, d_out))
    given = {"q": q, "k": k, "v": v, **case.options}
    if "documents" in given:
        given["documents"] = given["documents"][:, tokens]
    learned = {x: given[x].clone().requires_grad_() for x in case.learned if x in given}
    result = function(**given | learned, return_lse=case.return_lse)
    results = dict(zip(("out", "lse"), result, strict=True)) if case.return_lse else {"out": result}
    loss = (results["out"] * d_out).sum()
    if case.return_lse:
        loss = loss + (results["lse"] * d_lse[..., 0]).sum()
    gradients = torch.autograd.grad(loss, list(learned.values()))
    return {name: x.detach() for name, x in results.items()} | dict(
        zip(learned, gradients, strict=True)
    )


def sharded(case, group=None, function=context_parallel_attention):
    tokens = case.slices(dist.get_world_size(group))[dist.get_rank(group)]
    return differentiate(functools.partial(function, group=group), case, tokens)


def error_of(function, *arguments, **keywords):
    try:
        function(*arguments, **keywords)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


X = torch.ones(1, 2, 4, 8)
# What the last rank alone passes, and the error that every rank must then raise.
MISTAKES = {
    "not a tensor": ({"q": None}, "TypeError: q: expected a tensor"),
    "unknown option": ({"is_causal": True}, "TypeError: .* keyword argument 'is_causal'"),
    "mask": ({"mask": X[0, 0, :, :4]}, "ValueError: mask: expected None"),
    "lengths": ({"q": X[:, :, :3]}, "ValueError: k: expected the same slice"),
    "whole documents": ({"documents": DOCUMENTS[:1]}, r"ValueError: documents: .* \[1, 4\]"),
    "device": (dict.fromkeys("qkv", X.to("meta")), "ValueError: q: expected a device"),
    "dtype": (dict.fromkeys("qkv", X.double()), "ValueError: q's dtype: expected the same"),
    "heads": (dict.fromkeys("kv", X[:, :1]), "ValueError: k's heads: expected the same"),
    "causal": ({"causal": True}, "ValueError: causal and window"),
    "sinks": ({"sinks": torch.ones(2)}, "ValueError: sinks: expected the same"),
    "return_lse": ({"return_lse": True}, "ValueError: return_lse: expected the same"),
    "precision": ({"precision": "int8"}, "ValueError: precision: expected the same"),
    "gradients": ({"k": X.clone().requires_grad_()}, "ValueError: the inputs that need gradients"),
}


def refusals():
    is_last = dist.get_rank() == dist.get_world_size() - 1
    errors = {
        name: error_of(
            context_parallel_attention, **dict.fromkeys("qkv", X) | (wrong if is_last else {})
        )
        for name, (wrong, _) in MISTAKES.items()
    }
    with heedful.use_backend("hopper" if is_last else "torch"):
        errors["back end"] = error_of(context_parallel_attention, X, X, X)
    x = X.clone().requires_grad_()
    loss = context_parallel_attention(x, x, x).sum()
    errors["double backward"] = error_of(torch.autograd.grad, loss, x, create_graph=True)
    errors["vmap"] = error_of(torch.vmap(context_parallel_attention), X[None], X[None], X[None])
    return errors


def in_subgroups():
    """Odd and even ranks apart, each on a case of its own."""
    groups = [dist.new_group(list(range(first, dist.get_world_size(), 2))) for first in (0, 1)]
    side = dist.get_rank() % 2
    outsider = error_of(context_parallel_attention, X, X, X, group=groups[1 - side])
    return sharded(CASES[("everything", "causal")[side]], groups[side]), outsider


def with_dropout():
    """With one-hot values, the output is the weights that were kept."""

    def attend(q, k, v, **options):
        torch.manual_seed(0)
        return context_parallel_attention(q, k, v, dropout=0.25, **options)

    tokens = CAUSAL.slices(dist.get_world_size())[dist.get_rank()]
    one_hot = torch.eye(LENGTH).expand(2, 2, -1, -1)[:, :, tokens]
    zeros = torch.zeros_like(one_hot)
    kept = attend(zeros.repeat(1, 2, 1, 1), zeros, one_hot, causal=True) > 0
    return kept, sharded(Case({"causal": True, "alibi": SLOPES}), function=attend)


def under_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        return sharded(Case({"causal": True}, dtype=torch.float32))


def checkpointed(q, k, v, **options):
    return checkpoint(context_parallel_attention, q, k, v, use_reentrant=False, **options)


def trace(case):
    """In order: what is sent round the ring, when that is waited for, and each part's work."""
    events = []

    def spy(owner, name, describe):
        original = getattr(owner, name)

        def record(*arguments):
            events.append((name, describe(*arguments)))
            return original(*arguments)

        return mock.patch.object(owner, name, record)

    def visible_scores(tensors, variant, *_):
        zeros = (torch.zeros_like(x[:1, :1]) for x in tensors[:2])
        weights = heedful.attention_weights(*zeros, window=(variant.left, variant.right))
        return int(weights.count_nonzero())

    with (
        spy(ring.Ring, "pass_on", lambda _, sent, *__: [(x.shape, x.dtype) for x in sent]),
        spy(ring.Transfer, "wait", lambda _: None),
        spy(parts, "attend_part", visible_scores),
        spy(parts, "differentiate_part", visible_scores),
    ):
        sharded(case)
    return events


def with_extreme_scores():
    """Equal and huge, and in the second item, one NaN key."""
    tokens = CAUSAL.slices(dist.get_world_size())[dist.get_rank()]
    q = torch.full((2, 1, LENGTH, 1), 1e4)
    k, v = q.clone(), torch.ones_like(q)
    k[1, 0, 20] = math.nan
    return context_parallel_attention(*(x[:, :, tokens] for x in (q, k, v)), causal=True)


def in_eight_bits(precision):
    """The inputs' slices and the output. Each part finds its own centre for these keys."""
    tokens = CAUSAL.slices(dist.get_world_size())[dist.get_rank()]
    x = torch.randn(3, 1, 4, LENGTH, 64, generator=torch.Generator().manual_seed(0))
    q, k, v = x[:, :, :, tokens]
    k = k + 20
    out = context_parallel_attention(q, k, v, causal=True, precision=precision)
    return {"q": q, "k": k, "v": v, "out": out}


def on_triton():
    """Or the error as text, so that a fault in a kernel fails one test only."""
    try:
        with heedful.use_backend("triton"):
            return sharded(ON_TRITON)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def main(rank, size, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo",
        store=dist.FileStore(str(folder / "store"), size),
        rank=rank,
        world_size=size,
        timeout=datetime.timedelta(seconds=120),
    )
    # The refusals come first, to show that the group still works after them.
    results = {"refusals": refusals()}
    results |= {name: sharded(case) for name, case in CASES.items()}
    results |= {
        "subgroups": in_subgroups(),
        "dropout": with_dropout(),
        "autocast": under_autocast(),
        "int8": in_eight_bits("int8"),
        "fp8": in_eight_bits("fp8"),
        "extreme": with_extreme_scores(),
        "causal trace": trace(CASES["bfloat16"]),
        "window trace": trace(CASES["short window"]),
    }
    if size == 2:  # these are slow to import
        results["checkpointed"] = sharded(CAUSAL, function=checkpointed)
        compiled = torch.compile(context_parallel_attention, backend="eager")
        results["compiled"] = sharded(CAUSAL, function=compiled)
        results["triton"] = on_triton()
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()
