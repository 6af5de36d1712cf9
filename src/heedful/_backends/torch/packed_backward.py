"""Gradients of packed sequences in linear memory: one at a time on the CPU, elsewhere in groups."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from heedful._backends.torch import backward, packed
from heedful._backends.torch.rules import Rules, items_of, make_rules, mask_block
from heedful._spec.boundaries import Bounds, faulty_tokens, screen
from heedful._spec.gradients import Gradients, Request, Results
from heedful._spec.host import is_free_to_read
from heedful._spec.options import Tensors, Variant


def differentiate(
    tensors: Tensors, variant: Variant, results: Results, request: Request,
    mask_shape: torch.Size | None,
) -> Gradients:  # fmt: skip
    """In the wide dtype."""
    bounds, q = screen(tensors, variant), tensors.q
    sums = backward.zero_sums(*tensors.qkv, len(bounds.faulty), results, request, mask_shape)
    sums = sums._replace(tables=backward.zero_table_sums(tensors.tables, request))
    add = _add_sequences if is_free_to_read(bounds.q) else _add_groups
    add(tensors, variant, results, request, bounds, sums)
    if sums.sinks is not None and results.d_lse is not None:
        # A token outside every sequence has its sink as its `lse`.
        tokens = torch.arange(len(q), device=q.device)
        outside = (tokens < bounds.q[0]) | (tokens >= bounds.q[-1])
        sums.sinks.add_(torch.where(outside, results.d_lse, 0).sum(1))
    _spoil(sums, bounds)
    return sums


def _add_sequences(
    tensors: Tensors, variant: Variant, results: Results, request: Request, bounds: Bounds,
    sums: Gradients,
) -> None:  # fmt: skip
    for item, rows, keys in packed.places(bounds):
        one = packed.sequence(tensors, item, rows, keys)
        rules = make_rules(one, variant, None, packed.seed_from(results.seed, item), item.start)
        own = _rearranged(results, functools.partial(_rows_of, rows))
        found = _add_options(one, rules, own, request, item, sums)
        for whole, part, tokens in _by_token(sums, found, rows, keys):
            packed.as_batch(whole[tokens]).copy_(part)


def _add_groups(
    tensors: Tensors, variant: Variant, results: Results, request: Request, bounds: Bounds,
    sums: Gradients,
) -> None:  # fmt: skip
    for items in packed.groups(tensors, variant, len(bounds.faulty)):
        edges = packed.bounds_of(bounds, items)
        group, rules = packed.padded(tensors, variant, results.seed, items, edges)
        pad = functools.partial(packed.pad, boundaries=edges.q, length=variant.max_seqlen_q)
        found = _add_options(group, rules, _rearranged(results, pad), request, items, sums)
        for whole, part, at in _by_token(sums, found, edges.q, edges.k):
            whole.copy_(packed.unpad(part, at, len(whole), whole))


def _by_token(sums: Gradients, found: Gradients, of_q: Any, of_k: Any) -> list[Any]:
    """For each of q, k and v that is wanted: its sum, its part, and where the part belongs."""
    sides = (sums.q, found.q, of_q), (sums.k, found.k, of_k), (sums.v, found.v, of_k)
    return [(whole, part, at) for whole, part, at in sides if whole is not None]


def _rows_of(rows: slice, x: Tensor) -> Tensor:
    return packed.as_batch(x[rows])


def _rearranged(results: Results, as_batch: Callable[[Tensor], Tensor]) -> Results:
    """`as_batch` goes from `[tokens, heads, ...]` to `[batch, heads, length, ...]`."""
    out, d_out = as_batch(results.out), as_batch(results.d_out)
    statistics = as_batch(results.statistics.permute(2, 1, 0)).movedim(3, 0)
    d_lse = None if results.d_lse is None else as_batch(results.d_lse.T)
    return Results(results.seed, out, statistics, None, d_out, d_lse)


def _add_options(
    batch: Tensors, rules: Rules, results: Results, request: Request, items: slice, sums: Gradients
) -> Gradients:
    """Differentiate a batch, and add its share to the gradients of the options."""
    mask = None
    if sums.mask is not None:
        mask = mask_block(items_of(sums.mask, items), slice(0, rules.q_len), slice(0, rules.k_len))
    alibi = None if sums.alibi is None else sums.alibi[items]
    mask_shape = None if mask is None else mask.shape
    found = backward.differentiate(*batch.qkv, rules, results, request, mask_shape, sums.tables)
    for whole, part in (mask, found.mask), (alibi, found.alibi), (sums.sinks, found.sinks):
        if whole is not None and part is not None:
            whole.add_(part)
    return found


def _spoil(sums: Gradients, bounds: Bounds) -> None:
    """NaN wherever a faulty sequence has a share."""
    for name, x in sums._asdict().items():
        if x is None:
            continue
        if name in ("q", "k", "v"):
            faulty = faulty_tokens(bounds.q if name == "q" else bounds.k, bounds.faulty, len(x))
        else:
            by_item = x.dim() > 1 and len(x) == len(bounds.faulty)
            faulty = bounds.faulty if by_item else bounds.faulty.any()[None]
        x.masked_fill_(faulty.view(len(faulty), *[1] * (x.dim() - 1)), torch.nan)
