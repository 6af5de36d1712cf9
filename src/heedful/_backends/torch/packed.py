"""Packed sequences as ordinary batches: one at a time, or in groups padded to the longest."""

import itertools
import math
from collections.abc import Iterator
from typing import TypeVar

import torch
from torch import Tensor

from heedful._backends.torch.formula import Attend
from heedful._backends.torch.rules import Rules, make_rules, with_options
from heedful._runtime.shapes import is_traced
from heedful._spec.boundaries import Bounds, faulty_tokens, screen
from heedful._spec.options import Tensors, Variant
from heedful._spec.problem import wide_dtype

MOST_PADDING = 4  # a padded group holds at most so many times the call's tokens

Lse = TypeVar("Lse", Tensor, Tensor | None)


def as_batch(tokens: Tensor) -> Tensor:
    return tokens.transpose(0, 1)[None]


def batches(
    tensors: Tensors, variant: Variant, out: Tensor, lse: Lse
) -> Iterator[tuple[Tensors, Tensor, Lse, int]]:
    """A call as ordinary batches, each with its share of the results and its first item.

    This fills the rest of the results.
    """
    if tensors.cu_seqlens_q is None:
        yield tensors, out, lse, 0
        return
    bounds = screen(tensors, variant)
    out.zero_()
    if lse is not None:
        lse.copy_(_lse_without_keys(tensors))
    if bounds.faulty.any():
        faulty = faulty_tokens(bounds.q, bounds.faulty, len(out))
        out[faulty] = math.nan
        if lse is not None:
            lse[:, faulty] = math.nan
    for item, rows, keys in places(bounds):
        if keys.start < keys.stop:
            own_lse = None if lse is None else lse[None, :, rows]
            yield sequence(tensors, item, rows, keys), as_batch(out[rows]), own_lse, item.start


def places(bounds: Bounds) -> Iterator[tuple[slice, slice, slice]]:
    """Each sequence that has queries and is not faulty: its item, its rows and its keys."""
    sides = (itertools.pairwise(x.tolist()) for x in (bounds.q, bounds.k))
    for item, (rows, keys, faulty) in enumerate(zip(*sides, bounds.faulty.tolist(), strict=True)):
        if rows[0] < rows[1] and not faulty:
            yield slice(item, item + 1), slice(*rows), slice(*keys)


def sequence(tensors: Tensors, item: slice, rows: slice, keys: slice) -> Tensors:
    q, k, v = as_batch(tensors.q[rows]), as_batch(tensors.k[keys]), as_batch(tensors.v[keys])
    return with_options(tensors, item, q, k, v, lambda x: as_batch(x[rows]))


def groups(tensors: Tensors, variant: Variant, batch: int) -> list[slice]:
    """Runs of sequences that are small enough to pad. One long sequence pads all the others."""
    if is_traced(tensors.q):
        return [slice(0, batch)]
    tokens, longest = len(tensors.q) + len(tensors.k), variant.max_seqlen_q + variant.max_seqlen_k
    fitting = max(MOST_PADDING * tokens // max(longest, 1), 1)
    if fitting >= batch:
        return [slice(0, batch)]
    size = 1 << fitting.bit_length() - 1  # a power of two, for `seed_from`
    return [slice(first, min(first + size, batch)) for first in range(0, batch, size)]


def bounds_of(bounds: Bounds, items: slice) -> Bounds:
    edges = slice(items.start, items.stop + 1)
    return Bounds(bounds.q[edges], bounds.k[edges], bounds.faulty[items])


def padded(
    tensors: Tensors, variant: Variant, seed: Tensor | None, items: slice, own: Bounds
) -> tuple[Tensors, Rules]:
    """A group as a batch. A faulty sequence fills its item, with queries that are NaN."""
    q = spoil(pad(tensors.q, own.q, variant.max_seqlen_q), own.faulty)
    k, v = (pad(x, own.k, variant.max_seqlen_k) for x in (tensors.k, tensors.v))
    lengths = (
        torch.where(own.faulty, variant.max_seqlen_q, own.q.diff()),
        torch.where(own.faulty, variant.max_seqlen_k, own.k.diff()),
    )
    group = with_options(tensors, items, q, k, v, lambda x: pad(x, own.q, variant.max_seqlen_q))
    return group, make_rules(group, variant, lengths, seed_from(seed, items), items.start)


def seed_from(seed: Tensor | None, items: slice) -> Tensor | None:
    """Dropout hashes `seed ^ item`, and a group starts at a multiple of its power of two."""
    return None if seed is None else seed ^ items.start


def attend_padded(
    tensors: Tensors, variant: Variant, seed: Tensor | None, attend: Attend
) -> tuple[Tensor, Tensor]:
    """Differentiable, and reads no boundary on the host."""
    bounds, (q, k, v) = screen(tensors, variant), tensors.qkv
    count = q.shape[0]
    rows = faulty_tokens(bounds.q, bounds.faulty, count)
    keys = faulty_tokens(bounds.k, bounds.faulty, k.shape[0])
    # For their gradients, since tokens past the maximum length reach no batch.
    tensors = tensors._replace(q=spoil(q, rows), k=spoil(k, keys), v=spoil(v, keys))
    out, lse = q.new_zeros(()), _lse_without_keys(tensors).T
    for items in groups(tensors, variant, bounds.faulty.shape[0]):
        own = bounds_of(bounds, items)
        group, rules = padded(tensors, variant, seed, items, own)
        own_out, own_lse = attend(*group.qkv, rules)
        out, lse = unpad(own_out, own.q, count, out), unpad(own_lse, own.q, count, lse)
    return spoil(out, rows), spoil(lse, rows).T


def spoil(x: Tensor, faulty: Tensor) -> Tensor:
    """NaN along the first axis. As a product, it makes those gradients NaN too."""
    factors = torch.where(faulty, math.nan, 1.0).to(x.dtype)
    return x * factors.view(faulty.shape[0], *[1] * (x.dim() - 1))


def unpad(batch: Tensor, boundaries: Tensor, count: int, fill: float | Tensor) -> Tensor:
    """From `[batch, heads, length, ...]` to `[count, heads, ...]`. Other tokens get `fill`."""
    tokens = torch.arange(count, device=batch.device)
    item = torch.searchsorted(boundaries.contiguous(), tokens, right=True) - 1
    position = tokens - boundaries[item]
    inside = (item >= 0) & (item < batch.shape[0]) & (position < batch.shape[2])
    place = torch.where(inside, item * batch.shape[2] + position, -1)
    rows = _with_zero_row(batch.transpose(1, 2).flatten(0, 1))[place]
    return torch.where(inside.view(-1, *[1] * (rows.dim() - 1)), rows, fill)


def pad(tokens: Tensor, boundaries: Tensor, length: int) -> Tensor:
    index = boundaries[:-1, None] + torch.arange(length, device=tokens.device)
    index = torch.where(index < boundaries[1:, None], index, -1)
    return _with_zero_row(tokens)[index].transpose(1, 2)


def _lse_without_keys(tensors: Tensors) -> Tensor:
    """[heads, 1]: what the tokens outside every sequence get."""
    q = tensors.q
    if tensors.sinks is None:
        return q.new_full((q.shape[1], 1), -math.inf, dtype=wide_dtype(q.dtype))
    return tensors.sinks[:, None].to(wide_dtype(q.dtype))


def _with_zero_row(x: Tensor) -> Tensor:
    """Index -1 then reads zeros."""
    return torch.cat([x, x.new_zeros(1, *x.shape[1:])])
