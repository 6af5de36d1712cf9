"""Gradients of packed sequences in linear memory: one at a time on the CPU, elsewhere in groups."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from heedful._backends.torch import backward, packed
from heedful._backends.torch.rules import Rules, make_rules, mask_block
from heedful._spec.boundaries import Bounds, faulty_tokens, screen
from heedful._spec.call import Tensors, Variant
from heedful._spec.gradients import Gradients, Request, Results
from heedful._spec.host import is_free_to_read


def differentiate(
    tensors: Tensors, variant: Variant, results: Results, request: Request,
    mask_shape: torch.Size | None,
) -> Gradients:  # fmt: skip
    """In the wide dtype."""
    bounds, (q, k, v) = screen(tensors, variant), tensors[:3]
    shapes = (q.shape, k.shape, v.shape, mask_shape, (len(bounds.faulty), q.shape[1]), q.shape[1:2])
    needed, zeros = zip(shapes, request.wanted, strict=True), results.statistics.new_zeros
    sums = Gradients(*(zeros(shape) if shape and x else None for shape, x in needed))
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
    for item, rows, keys in packed.spans(bounds):
        one = packed.sequence(tensors, item, rows, keys)
        rules = make_rules(one, variant, seed=packed.seed_from(results.seed, item))
        own = _rearranged(results, functools.partial(_rows_of, rows))
        found = _add_options(one, rules, own, request, item, sums)
        for total, part, tokens in zip(sums[:3], found[:3], (rows, keys, keys), strict=True):
            if total is not None and part is not None:
                packed.as_batch(total[tokens]).copy_(part)


def _add_groups(
    tensors: Tensors, variant: Variant, results: Results, request: Request, bounds: Bounds,
    sums: Gradients,
) -> None:  # fmt: skip
    for items in packed.groups(tensors, variant, len(bounds.faulty)):
        edges = packed.bounds_of(bounds, items)
        group, rules = packed.padded(tensors, variant, results.seed, items, edges)
        pad = functools.partial(packed.pad, boundaries=edges.q, length=variant.max_seqlen_q)
        found = _add_options(group, rules, _rearranged(results, pad), request, items, sums)
        for total, part, at in zip(sums[:3], found[:3], (edges.q, edges.k, edges.k), strict=True):
            if total is not None and part is not None:
                total.copy_(packed.unpad(part, at, len(total), total))


def _rows_of(rows: slice, x: Tensor) -> Tensor:
    return packed.as_batch(x[rows])


def _rearranged(results: Results, as_batch: Callable[[Tensor], Tensor]) -> Results:
    """`as_batch` goes from `[tokens, heads, ...]` to `[batch, heads, length, ...]`."""
    seed, out, statistics, _, d_out, d_lse = results
    statistics = as_batch(statistics.permute(2, 1, 0)).movedim(3, 0)
    d_lse = None if d_lse is None else as_batch(d_lse.T)
    return Results(seed, as_batch(out), statistics, None, as_batch(d_out), d_lse)


def _add_options(
    batch: Tensors, rules: Rules, results: Results, request: Request, items: slice, sums: Gradients
) -> Gradients:
    """Differentiate a batch, and add its share to the gradients of the options."""
    mask = alibi = None
    if sums.mask is not None:
        whole = slice(0, rules.q_len), slice(0, rules.k_len)
        mask = mask_block(packed.items_of(sums.mask, items), *whole)
    if sums.alibi is not None:
        alibi = sums.alibi[items]
    mask_shape = None if mask is None else mask.shape
    found = backward.differentiate(*batch[:3], rules, results, request, mask_shape)
    for total, part in zip((mask, alibi, sums.sinks), found[3:], strict=True):
        if total is not None and part is not None:
            total.add_(part)
    return found


def _spoil(sums: Gradients, bounds: Bounds) -> None:
    """NaN wherever a faulty sequence has a share."""
    for place, x in enumerate(sums):
        if x is None:
            continue
        if place < 3:
            faulty = faulty_tokens(bounds.k if place else bounds.q, bounds.faulty, len(x))
        else:
            by_item = x.dim() > 1 and len(x) == len(bounds.faulty)
            faulty = bounds.faulty if by_item else bounds.faulty.any()[None]
        x.masked_fill_(faulty.view(len(faulty), *[1] * (x.dim() - 1)), torch.nan)
