"""Gradients by their formula, a few rows at a time, so that memory stays linear."""

import math

import torch
from torch import Tensor

from heedful._backends.torch import chosen, cpu, formula, tiles
from heedful._backends.torch.rules import Rules, mask_block
from heedful._spec.gradients import Gradients, Request, Results, sinks_gradient

FEWEST_ROWS = 32  # each block passes over the gradients of all its keys


def differentiate(
    q: Tensor, k: Tensor, v: Tensor, rules: Rules, results: Results, request: Request,
    mask_shape: torch.Size | None, d_tables: Tensor | None,
) -> Gradients:  # fmt: skip
    """In the wide dtype, or in that of their sources. It adds to `d_tables`."""
    if (found := tiles.differentiate(q, k, v, rules, results, request, mask_shape)) is not None:
        return found._replace(tables=d_tables)
    k, v = k.to(results.statistics.dtype), v.to(results.statistics.dtype)
    sums = zero_sums(q, k, v, len(q), results, request, mask_shape)._replace(tables=d_tables)
    if rules.indices is not None:
        for choice in chosen.choices(q, k.shape[1], rules):
            _add_choice(q, k, v, rules, choice, results, request, sums)
        return sums
    # A block keeps about twice as many matrices alive as in the forward pass.
    height = max(formula.rows_per_block(q, rules) // 2, FEWEST_ROWS)
    for rows in formula.split_rows(slice(0, rules.q_len), height):
        _add_block(q[:, :, rows].to(k.dtype), k, v, rules, rows, results, request.merged, sums)
    return sums


def zero_sums(
    q: Tensor, k: Tensor, v: Tensor, batch: int, results: Results, request: Request,
    mask_shape: torch.Size | None,
) -> Gradients:  # fmt: skip
    shapes = (q.shape, k.shape, v.shape, mask_shape, (batch, q.shape[1]), q.shape[1:2], None)
    needed, zeros = zip(shapes, request.wanted, strict=True), results.statistics.new_zeros
    return Gradients(*(zeros(shape) if shape and x else None for shape, x in needed))


def zero_table_sums(tables: Tensor | None, request: Request) -> Tensor | None:
    """An entry may sum millions of terms one by one, which float32 would not survive."""
    if tables is None or not request.wanted.tables:
        return None
    return torch.zeros_like(tables, dtype=torch.float32 if tables.is_mps else torch.float64)


def _add_choice(
    q: Tensor, k: Tensor, v: Tensor, rules: Rules, choice: chosen.Choice, results: Results,
    request: Request, sums: Gradients,
) -> None:  # fmt: skip
    rows, own_rules = choice.rows, choice.rules(rules)
    q, out = choice.fold(q[:, :, rows]), choice.fold(results.out[:, :, rows])
    d_out = choice.fold(choice.spoil(results.d_out[:, :, rows]))
    d_lse = None if results.d_lse is None else choice.fold(results.d_lse[:, :, rows])
    statistics = torch.stack([choice.fold(x[:, :, rows]) for x in results.statistics])
    own = Results(None, out, statistics, None, d_out, d_lse)
    keys, values = (choice.gather(chosen.gather_from(x)) for x in (k, v))
    scores = torch.Size((*q.shape[:3], own_rules.k_len))
    found = differentiate(q, keys, values, own_rules, own, request, scores, sums.tables)
    if sums.q is not None and found.q is not None:
        sums.q[:, :, rows] = choice.spoil(choice.unfold(found.q[:, :, 0]))
    if rules.k_len == 0:
        found = found._replace(k=None, v=None, mask=None)
    for whole, part in (sums.k, found.k), (sums.v, found.v):
        if whole is not None and part is not None:
            choice.scatter_(whole, part)
    if sums.mask is not None and found.mask is not None:
        choice.scatter_scores_(sums.mask, found.mask)
    if sums.alibi is not None and found.alibi is not None:
        sums.alibi.add_(choice.unfold(found.alibi).sum(2))
    if sums.sinks is not None and found.sinks is not None:
        sums.sinks.add_(found.sinks)


def _add_block(
    q: Tensor, k: Tensor, v: Tensor, rules: Rules, rows: slice, results: Results, merged: bool,
    sums: Gradients,
) -> None:  # fmt: skip
    worth_looking = (
        q.is_cpu and q.numel() > 0 and rules.q_len * rules.k_len >= cpu.SCORES_WORTH_SKIPPING
    )
    worth_looking &= rules.keys.dim() == 1
    keys = cpu.seen_range(rules, rows) if worth_looking else rules.reach(rows)
    k, v, d_out = k[:, :, keys], v[:, :, keys], results.d_out[:, :, rows].to(q.dtype)
    products = formula.grouped_product(q, k.mT, rules)
    weights, lse = formula.probabilities(products, rules, rows, keys)
    if merged:
        share = (lse - results.statistics[0, :, :, rows]).exp().masked_fill(lse == -math.inf, 0)
        weights *= share[..., None]
    kept = rules.drop(weights, rows, keys)
    if sums.v is not None:
        sums.v[:, :, keys] += _sum_over_rows(kept, d_out, k.shape[1], rules)
    if all(x is None for x in sums._replace(v=None)):
        return

    d_scores = formula.grouped_product(d_out, v.mT, rules).mul_(kept)
    delta = (d_out * results.out[:, :, rows] if merged else d_scores).sum(3)
    d_lse = None if results.d_lse is None else results.d_lse[:, :, rows]
    if d_lse is not None:
        delta -= d_lse
    if sums.sinks is not None and rules.sinks is not None:
        whole_lse = results.statistics[0, :, :, rows] if merged else lse
        sums.sinks.add_(sinks_gradient(rules.sinks, whole_lse, delta))
    unseeing = (lse == -math.inf)[..., None]
    d_scores.addcmul_(weights, delta[..., None].masked_fill(unseeing, 0), value=-1)
    if sums.mask is not None:
        block = mask_block(sums.mask, rows, keys)
        block += d_scores.sum_to_size(block.shape)
    if sums.alibi is not None:
        distances = rules.distances(rows, keys).to(q.dtype)
        if not merged:
            # A row's sum is known, and a long distance would multiply what rounding leaves of it.
            centres = (weights * distances).sum(3)
            sums.alibi.sub_((centres * _row_sums(delta, lse, d_lse, rules.sinks)).sum(2))
            distances = distances - centres[..., None]
        sums.alibi.sub_((d_scores * distances).sum((2, 3)))
    rules.backpropagate_(d_scores, products, rows, keys, sums.tables)
    if sums.q is not None:
        d_q = formula.grouped_product(d_scores, k, rules) * rules.scale
        sums.q[:, :, rows] = d_q.masked_fill(unseeing, 0)
    if sums.k is not None:
        sums.k[:, :, keys] += _sum_over_rows(d_scores, q * rules.scale, k.shape[1], rules)


def _row_sums(delta: Tensor, lse: Tensor, d_lse: Tensor | None, sinks: Tensor | None) -> Tensor:
    """Of the scores' gradients: with the sink's, they add up to the gradient of `lse`."""
    row_sum = torch.zeros_like(delta) if d_lse is None else d_lse
    if sinks is not None:
        row_sum = row_sum + (sinks[:, None] - lse).exp() * delta
    return row_sum.masked_fill(lse == -math.inf, 0)


def _sum_over_rows(by_key: Tensor, by_dim: Tensor, kv_heads: int, rules: Rules) -> Tensor:
    """[batch, kv_heads, keys, dim]. A GQA group's heads count as more rows."""
    left, right = (
        x.unflatten(1, (kv_heads, x.shape[1] // max(kv_heads, 1))) for x in (by_key, by_dim)
    )
    # With few keys BLAS sums all the rows in one chain, which loses bits that float32 shows.
    if left.shape[4] < left.shape[3] and left.shape[2] > 1:
        return formula.product(left.mT, right, rules).sum(2)
    return formula.product(left.flatten(2, 3).mT, right.flatten(2, 3), rules)
