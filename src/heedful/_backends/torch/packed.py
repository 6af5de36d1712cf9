"""Packed sequences as ordinary batches: one at a time, or padded to the longest."""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from heedful._backends.torch import backward
from heedful._backends.torch.formula import Attend
from heedful._backends.torch.rules import Rules, item_of, make_rules, mask_block
from heedful._core.call import Tensors, Variant
from heedful._core.gradients import Gradients, Request, Results
from heedful._core.masks import compact_mask
from heedful._core.problem import assert_lengths_fit, wide_dtype


def as_batch(tokens: Tensor) -> Tensor:
    return tokens.transpose(0, 1)[None]


def lse_without_keys(tensors: Tensors) -> Tensor:
    """[heads, 1]: what the tokens outside every sequence get."""
    q = tensors.q
    if tensors.sinks is None:
        return q.new_full((q.shape[1], 1), -math.inf, dtype=wide_dtype(q.dtype))
    return tensors.sinks[:, None].to(wide_dtype(q.dtype))


def sequences(tensors: Tensors) -> Iterator[tuple[slice, Tensors]]:
    """Each sequence that has queries and keys: its tokens, and itself as a batch of one."""
    q, k, v, mask, prefix, documents, alibi, sinks, cu_seqlens_q, cu_seqlens_k = tensors
    assert cu_seqlens_q is not None and cu_seqlens_k is not None
    spans = (itertools.pairwise(x.tolist()) for x in (cu_seqlens_q, cu_seqlens_k))
    for item, (q_span, k_span) in enumerate(zip(*spans, strict=True)):
        rows, keys = slice(0, q_span[1] - q_span[0]), slice(0, k_span[1] - k_span[0])
        if rows.stop == 0 or keys.stop == 0:
            continue
        yield (
            slice(*q_span),
            Tensors(
                as_batch(q[slice(*q_span)]),
                as_batch(k[slice(*k_span)]),
                as_batch(v[slice(*k_span)]),
                None if mask is None else mask_block(item_of(compact_mask(mask), item), rows, keys),
                None if prefix is None else item_of(prefix.reshape(-1), item),
                None if documents is None else item_of(documents, item)[:, keys],
                None if alibi is None else item_of(torch.atleast_2d(alibi), item),
                sinks,
            ),
        )


def attend_padded(
    tensors: Tensors, variant: Variant, seed: Tensor | None, attend: Attend
) -> tuple[Tensor, Tensor]:
    """Differentiable, and reads no boundary on the host."""
    (q, k, v), (bounds, _, _), rules = _padded(tensors, variant, seed)
    out, lse = attend(q, k, v, rules)
    tokens, outside = tensors.q.shape[0], lse_without_keys(tensors).T
    return unpad(out, bounds, tokens, 0.0), unpad(lse, bounds, tokens, outside).T


def differentiate_padded(
    tensors: Tensors, variant: Variant, results: Results, request: Request,
    mask_shape: torch.Size | None,
) -> Gradients:  # fmt: skip
    (q, k, v), bounds, rules = _padded(tensors, variant, results.seed)

    def pad_rows(x: Tensor) -> Tensor:
        return pad(x, bounds[0], variant.max_seqlen_q)

    seed, out, statistics, _, d_out, d_lse = results
    statistics = pad_rows(statistics.permute(2, 1, 0)).movedim(3, 0)
    d_lse = None if d_lse is None else pad_rows(d_lse.T)
    padded = Results(seed, pad_rows(out), statistics, None, pad_rows(d_out), d_lse)
    found = backward.differentiate(q, k, v, rules, padded, request, mask_shape)
    if found.sinks is not None and results.d_lse is not None:
        # A token outside every sequence has its sink as its `lse`.
        tokens = torch.arange(len(tensors.q), device=q.device)
        outside = (tokens < bounds[0][0]) | (tokens >= bounds[0][-1])
        found.sinks.add_((results.d_lse * outside).sum(1))
    d_q, d_k, d_v = (
        None if x is None else unpad(x, own, len(source), 0.0)
        for x, own, source in zip(found[:3], bounds, tensors[:3], strict=True)
    )
    return found._replace(q=d_q, k=d_k, v=d_v)


def _padded(
    tensors: Tensors, variant: Variant, seed: Tensor | None
) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...], Rules]:
    """q, k and v as batches, the boundaries of each, and the rules."""
    assert tensors.cu_seqlens_q is not None and tensors.cu_seqlens_k is not None
    assert_lengths_fit(tensors, variant)
    q_bounds, k_bounds = tensors.cu_seqlens_q.long(), tensors.cu_seqlens_k.long()
    q = pad(tensors.q, q_bounds, variant.max_seqlen_q)
    k, v = (pad(x, k_bounds, variant.max_seqlen_k) for x in tensors[1:3])
    lengths = q_bounds.diff(), k_bounds.diff()
    rules = make_rules(tensors._replace(q=q, k=k), variant, lengths, seed)
    return (q, k, v), (q_bounds, k_bounds, k_bounds), rules


def unpad(batch: Tensor, boundaries: Tensor, count: int, fill: float | Tensor) -> Tensor:
    """From `[batch, heads, length, ...]` to `[count, heads, ...]`. Other tokens get `fill`."""
    tokens = torch.arange(count, device=batch.device)
    item = torch.searchsorted(boundaries.contiguous(), tokens, right=True) - 1
    inside = (item >= 0) & (item < batch.shape[0])
    place = torch.where(inside, item * batch.shape[2] + tokens - boundaries[item], -1)
    rows = _with_zero_row(batch.transpose(1, 2).flatten(0, 1))[place]
    return torch.where(inside.view(-1, *[1] * (rows.dim() - 1)), rows, fill)


def pad(tokens: Tensor, boundaries: Tensor, length: int) -> Tensor:
    index = boundaries[:-1, None] + torch.arange(length, device=tokens.device)
    index = torch.where(index < boundaries[1:, None], index, -1)
    return _with_zero_row(tokens)[index].transpose(1, 2)


def _with_zero_row(x: Tensor) -> Tensor:
    """Index -1 then reads zeros."""
    return torch.cat([x, x.new_zeros(1, *x.shape[1:])])
