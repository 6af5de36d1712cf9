"""Modules to export, each traced at one size and then held to float64 at others."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from support import assert_close, assert_lse_close, packed_reference
from torch.export import Dim

import heedful
from heedful._spec.reference import reference
from heedful.export import CacheBuffers

BATCH, ROWS, KEYS = Dim("batch", min=1), Dim("rows", min=1), Dim("keys", min=1)
HEADS, KV_HEADS, DIM, CAPACITY = 4, 2, 32, 400


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


@dataclass(frozen=True)
class Case:
    module: Callable  # (device, dtype)
    inputs: Callable  # (device, dtype, *sizes)
    dynamic: tuple | None
    sizes: list  # the first is traced
    judge: Callable  # (module, results, inputs)
    is_functionalized: bool = False

    def export(self, device, dtype):
        inputs = self.inputs(device, dtype, *self.sizes[0])
        dynamic = self.dynamic and (self.dynamic,)
        program = torch.export.export(self.module(device, dtype), inputs, dynamic_shapes=dynamic)
        return program.run_decompositions() if self.is_functionalized else program

    def check(self, run, device, dtype):
        module = self.module(device, dtype)
        for sizes in self.sizes:
            inputs = self.inputs(device, dtype, *sizes)
            copies = [x.clone() for x in inputs]
            self.judge(module, run(*copies), inputs)
            torch.testing.assert_close(copies, list(inputs), rtol=0, atol=0)


def tokens(device, dtype, batch, rows, keys):
    """As a model's projections give them: heads inside tokens."""
    shapes = (rows, HEADS), (keys, KV_HEADS), (keys, KV_HEADS)
    return tuple(torch.randn(batch, *x, DIM, device=device).to(dtype) for x in shapes)


def heads_first(tensors):
    return [x.transpose(1, 2) for x in tensors]


def judge_against(truth):
    def judge(module, results, inputs):
        (exact, exact_lse), (plain, _) = (
            truth(*inputs, dtype=x) for x in (torch.float64, inputs[0].dtype)
        )
        assert_close(results[0], exact, plain)
        assert_lse_close(results[1], exact_lse)

    return judge


def plain_case(options, more_inputs, dynamic, sizes):
    def call(function, q, k, v, *more, **extra):
        return function(*heads_first((q, k, v)), **options(*more), **extra)

    return Case(
        lambda *_: Function(lambda *x: call(heedful.attention, *x, return_lse=True)),
        lambda device, dtype, *sizes: (
            *tokens(device, dtype, *sizes),
            *(x.to(device) for x in more_inputs(*sizes)),
        ),
        dynamic,
        sizes,
        judge_against(lambda *x, dtype: call(reference, *x, dtype=dtype)),
    )


def option_inputs(batch, rows, keys):
    return (
        torch.rand(batch, rows, keys) < torch.rand(batch, 1, keys).round() * 0.8,
        torch.randint(keys, (batch,)),
        (torch.rand(batch, keys) < 0.01).cumsum(1),
        torch.rand(batch, HEADS),
        torch.randn(HEADS),
    )


def every_option(mask, prefix, documents, alibi, sinks):
    tensors = {"prefix": prefix, "documents": documents, "alibi": alibi, "sinks": sinks}
    return tensors | {"mask": mask[:, None], "causal": True, "window": (70, 0), "softcap": 5.0}


def option_axes(rows, batch=BATCH):
    by_key = {0: batch, 1: KEYS}
    masks = {0: batch, 1: rows, 2: KEYS}
    return {0: batch, 1: rows}, by_key, by_key, masks, {0: batch}, by_key, {0: batch}, None


def packed_inputs(device, dtype, *lengths):
    bounds = torch.tensor((0, *lengths), device=device).cumsum(0).int()
    return *(x[0] for x in tokens(device, dtype, 1, sum(lengths), sum(lengths))), bounds


def attend_packed(q, k, v, bounds):
    longest = q.shape[0]
    return heedful.varlen_attention(
        q, k, v, bounds, bounds, longest, longest, causal=True, return_lse=True
    )


class Cached(torch.nn.Module):
    """Takes new tokens after `start` old ones."""

    def __init__(self, cache, fused, truncates):
        super().__init__()
        self.held, self.fused, self.truncates = CacheBuffers(cache), fused, truncates

    def forward(self, *inputs):
        (q, k, v), cache = heads_first(inputs[:3]), self.held.cache
        if self.truncates:
            cache.truncate(inputs[3])
        if not self.fused:
            cache.append(k, v)
        new = (k, v) if self.fused else ()
        out, lse = heedful.cached_attention(q, cache, *new, return_lse=True)
        return out, lse, *(x.clone() for x in self.held.buffers())


def judge_cached(module, results, inputs):
    """A quantized cache is judged against its own values, which must be near the given ones."""
    out, lse, *state = results
    (q, *new), start = heads_first(inputs[:3]), int(inputs[3])
    if start + q.shape[2] > CAPACITY:
        assert out.isnan().all() and lse.isnan().all()
        return
    module(*inputs)
    eager = module.held.cache.dequantize()
    for buffer, value in zip(module.buffers(), state, strict=True):
        buffer.copy_(value)
    k, v = (x[:, :, : start + q.shape[2]] for x in module.held.cache.dequantize())
    for given, *stored in zip(new, (k, v), eager, strict=True):
        ours, limit = ((x[:, :, start : k.shape[2]] - given).float().norm() for x in stored)
        assert ours <= 1.1 * limit
    truth = judge_against(lambda *x, dtype: reference(*x, causal=True, dtype=dtype))
    truth(module, (out, lse), (q, k, v))


def cached_case(fused, sizes, dynamic=True, batch=2, truncates=True, **form):
    def module(device, dtype):
        cache = heedful.KVCache(batch, KV_HEADS, CAPACITY, DIM, dtype=dtype, device=device, **form)
        return Cached(cache, fused, truncates)

    def inputs(device, dtype, start, count):
        return *tokens(device, dtype, batch, count, count), torch.tensor(start, device=device)

    axes = (*[{1: Dim("new", min=1, max=CAPACITY)}] * 3, None)
    return Case(module, inputs, axes if dynamic else None, sizes, judge_cached)


def chosen_keys(batch, rows, keys):
    chosen = torch.rand(batch, 1, rows, keys + 5).topk(5).indices
    return (chosen.where(chosen < keys, -1),)


def biased(slopes):
    return {
        "score_mod": lambda score, b, h, i, j: score + slopes[h] * (j - i).abs() / 64,
        "mask_mod": lambda b, h, i, j: (i + j) % 3 != 1,
    }


class Afresh(torch.nn.Module):
    """Calls a function with an emptied cache."""

    def __init__(self, cache, function):
        super().__init__()
        self.held, self.function = CacheBuffers(cache), function

    def forward(self, *inputs):
        cache = self.held.cache
        cache.truncate(0)
        return self.function(cache, *inputs)


def afresh_case(function, inputs, axes, sizes, truth, batch=2, **form):
    def module(device, dtype):
        cache = heedful.KVCache(batch, KV_HEADS, CAPACITY, DIM, dtype=dtype, device=device, **form)
        return Afresh(cache, function)

    return Case(module, inputs, axes, sizes, judge_against(truth))


def tree_inputs(device, dtype, old):
    tree = (torch.rand(2, 4, 4) < 0.5).tril() | torch.eye(4, dtype=torch.bool)
    return *tokens(device, dtype, 2, 4, 4), *tokens(device, dtype, 2, 1, old)[1:], tree.to(device)


def attend_tree(cache, *inputs):
    q, k, v, *old = heads_first(inputs[:5])
    cache.append(*old)
    return heedful.cached_attention(q, cache, k, v, tree=inputs[5], return_lse=True)


def tree_truth(q, k, v, old_k, old_v, tree, dtype):
    mask = torch.nn.functional.pad(tree, (old_k.shape[1], 0), value=True)[:, None]
    whole = q, torch.cat([old_k, k], 1), torch.cat([old_v, v], 1)
    return reference(*heads_first(whole), mask=mask, dtype=dtype)


def attend_latent(cache, *inputs):
    q, k = heads_first(inputs)
    return heedful.cached_attention(q, cache, k, return_lse=True)


def latent_truth(q, k, dtype):
    return reference(*heads_first((q, k, k[..., : DIM // 2])), causal=True, dtype=dtype)


def step_twice(cache, q, k, v, bounds):
    heedful.varlen_cached_attention(q, cache, bounds, 70, k, v)
    return heedful.varlen_cached_attention(q, cache, bounds, 70, k, v, return_lse=True)


def step_truth(q, k, v, bounds, dtype):
    twice = torch.cat([torch.arange(*x).repeat(2) for x in itertools.pairwise(bounds.tolist())])
    return packed_reference(q, k[twice], v[twice], bounds, 2 * bounds, dtype=dtype, causal=True)


NEW = {1: Dim("new", min=1, max=CAPACITY - 4)}
QKV_AXES = {0: BATCH, 1: ROWS}, {0: BATCH, 1: KEYS}, {0: BATCH, 1: KEYS}
SIZES = [(2, 9, 12), (1, 1, 1), (3, 70, 330), (1, 130, 65)]
STEPS = [(0, 5), (5, 330), (335, 1), (300, 3), (0, 1), (1, CAPACITY), (1, 2)]
CASES = {
    "static": plain_case(dict, lambda *_: (), None, [(1, 100, 100)]),
    "causal": plain_case(lambda: {"causal": True}, lambda *_: (), QKV_AXES, SIZES),
    "options": plain_case(every_option, option_inputs, option_axes(ROWS), SIZES),
    "decode": plain_case(
        every_option, option_inputs, option_axes(Dim.STATIC), [(2, 1, 12), (1, 1, 700), (9, 1, 1)]
    ),
    "small-decode": plain_case(
        every_option,
        option_inputs,
        option_axes(Dim.STATIC, Dim.STATIC),
        [(1, 3, 12), (1, 3, 700), (1, 3, 1)],
    ),
    "packed": Case(
        lambda *_: Function(attend_packed),
        packed_inputs,
        (*[{0: ROWS}] * 3, {0: Dim("bounds", min=3)}),
        [(4, 5, 3), (70, 0, 1, 66)],
        judge_against(lambda *x, dtype: packed_reference(*x, x[3], dtype=dtype, causal=True)),
    ),
    "fused-cache": cached_case(True, STEPS),
    "decomposed-cache": cached_case(False, STEPS, quant="int4"),
    "functionalized-cache": replace(cached_case(True, STEPS, quant="int8"), is_functionalized=True),
    "paged-decode": cached_case(
        True, [(0, 1), (1, 1), (2, 1)], dynamic=False, quant=("fp8", "int8"), page_size=2
    ),
    "one-row-decode": cached_case(
        True, [(x, 8) for x in range(0, 160, 8)], dynamic=False, batch=1, quant="int4", page_size=16
    ),
    "indices": plain_case(
        lambda x: {"indices": x, "causal": True},
        chosen_keys,
        (*QKV_AXES, {0: BATCH, 2: ROWS}),
        [(2, 3, 12), (1, 1, 1), (1, 5, 330)],
    ),
    "tree": afresh_case(
        attend_tree, tree_inputs, (None, None, None, NEW, NEW, None), [(9,), (1,), (330,)],
        tree_truth,
    ),
    "latent": afresh_case(
        attend_latent, lambda device, dtype, count: tokens(device, dtype, 2, count, count)[:2],
        (NEW, NEW), [(9,), (1,), (70,)], latent_truth, value_dim=DIM // 2, latent=True,
    ),
    "packed-step": afresh_case(
        step_twice, packed_inputs, (*[{0: ROWS}] * 3, None), [(4, 5, 3), (70, 0, 1)], step_truth,
        batch=3, page_size=16,
    ),
}  # fmt: skip
# In a package only the kernels serve the first, and only PyTorch's operations the second.
INVARIANT = plain_case(
    lambda: {"causal": True, "invariant": True}, lambda *_: (), QKV_AXES, [*SIZES[:2], (1, 40, 150)]
)
SCORE_MOD = plain_case(biased, lambda *_: (torch.randn(HEADS),), (*QKV_AXES, None), SIZES)
KERNEL_CASES = CASES | {"invariant": INVARIANT}
