"""Attention by its formula, a few rows at a time. Differentiable, traceable, and for any device."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from heedful._backends.torch.rules import Keys, Rules
from heedful._runtime.gpu import allows_tf32
from heedful._spec.problem import wide_dtype

CPU_BLOCK_SCORES = 2**22
DEVICE_BLOCK_SCORES = 2**26
MOST_ROWS = 1024

Attend = Callable[[Tensor, Tensor, Tensor, Rules], tuple[Tensor, Tensor]]


def attend_in_blocks(q: Tensor, k: Tensor, v: Tensor, rules: Rules) -> tuple[Tensor, Tensor]:
    return attend(q, k, v, rules, slice(0, rules.q_len))


def attend_at_once(q: Tensor, k: Tensor, v: Tensor, rules: Rules) -> tuple[Tensor, Tensor]:
    """It holds all the scores, but has no loop, so one trace serves every length."""
    return _attend_block(q, k, v, rules, slice(None), slice(None))


def attend(
    q: Tensor, k: Tensor, v: Tensor, rules: Rules, rows: slice, keys: Keys | None = None
) -> tuple[Tensor, Tensor]:
    """Output and log-sum-exp of some rows, in the wide dtype. `keys` must cover what they see."""
    wide = wide_dtype(q.dtype)
    if keys is None:
        k, v = k.to(wide), v.to(wide)
    results = [
        _attend_block(q, k, v, rules, part, rules.reach(part) if keys is None else keys)
        for part in split_rows(rows, rows_per_block(q, rules))
    ]
    outs, lses = zip(*results, strict=True)
    return torch.cat(outs, 2), torch.cat(lses, 2)


def split_rows(rows: slice, size: int) -> list[slice]:
    starts = range(rows.start, rows.stop, size)
    return [slice(start, min(start + size, rows.stop)) for start in starts] or [rows]


def weigh(q: Tensor, k: Tensor, rules: Rules, rows: slice, keys: Keys) -> tuple[Tensor, Tensor]:
    """A block's probabilities, after dropout, and its log-sum-exp."""
    wide = wide_dtype(q.dtype)
    products = grouped_product(q[:, :, rows].to(wide), k[:, :, keys].to(wide).mT, rules)
    weights, lse = probabilities(products, rules, rows, keys)
    return rules.drop(weights, rows, keys), lse


def probabilities(products: Tensor, rules: Rules, rows: slice, keys: Keys) -> tuple[Tensor, Tensor]:
    scores = rules.scores(products, rows, keys)
    if rules.sinks is not None:
        scores = torch.cat([scores, rules.sinks[:, None, None].expand(*scores.shape[:3], 1)], 3)
    weights, lse = softmax(scores, 3)
    return weights if rules.sinks is None else weights[..., :-1], lse


def softmax(scores: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Also the log-sum-exp. A row of minus infinity gives zeros, and zero gradients."""
    if scores.shape[axis] == 0:
        return scores, scores.sum(axis) - math.inf
    row_max = scores.detach().amax(axis, keepdim=True)
    empty = row_max == -math.inf
    exponentials = (scores - row_max.masked_fill(empty, 0)).exp()
    row_sum = exponentials.sum(axis, keepdim=True).masked_fill(empty, 1)
    return exponentials / row_sum, (row_max + row_sum.log()).squeeze(axis)


def _attend_block(
    q: Tensor, k: Tensor, v: Tensor, rules: Rules, rows: slice, keys: Keys
) -> tuple[Tensor, Tensor]:
    weights, lse = weigh(q, k, rules, rows, keys)
    out = grouped_product(weights, v[:, :, keys].to(weights.dtype), rules)
    return zero_unseeing(out, weights), lse


def zero_unseeing(out: Tensor, weights: Tensor) -> Tensor:
    """A row that sees no key is zero even if a value that it does not see is NaN."""
    return out.masked_fill(weights.detach().sum(3, keepdim=True) == 0, 0)


def product(left: Tensor, right: Tensor, rules: Rules | None = None) -> Tensor:
    """It is TF32 only for a call that follows PyTorch's switch, which is one for all threads."""
    follows = rules is not None and rules.variant.follows_tf32
    if not follows and left.is_cuda and left.dtype == torch.float32 and allows_tf32():
        return (left.double() @ right.double()).float()
    return left @ right


def grouped_product(by_head: Tensor, by_kv_head: Tensor, rules: Rules | None = None) -> Tensor:
    """A matrix product per head, with each GQA group folded into the rows."""
    batch, heads, rows, inner = by_head.shape
    kv_heads = by_kv_head.shape[1]
    folded = by_head.reshape(batch, kv_heads, heads // max(kv_heads, 1) * rows, inner)
    return product(folded, by_kv_head, rules).reshape(batch, heads, rows, by_kv_head.shape[3])


def rows_per_block(q: Tensor, rules: Rules) -> int:
    budget = CPU_BLOCK_SCORES if q.is_cpu else DEVICE_BLOCK_SCORES
    return max(1, min(MOST_ROWS, budget // max(1, q.shape[0] * q.shape[1] * rules.k_len)))
