"""A call's queries and options in the form that shaders read, and its division into pieces."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from heedful._backends.vulkan.shaders import OCTET, Seqlens
from heedful._backends.vulkan.slabs import Slab
from heedful._spec.errors import UnsupportedError
from heedful._spec.masks import cast_mask, compact_mask, document_bounds
from heedful._spec.options import Tensors, Variant

ALL = slice(None)


class Piece(NamedTuple):
    """Some sequences, heads and tokens of a call. Its tensors are views of the call's."""

    q: Tensor
    out: Tensor
    lse: Tensor | None
    seqlens: list[Seqlens]
    kv_heads: int
    mask: Tensor | None  # 4-D, with 1 for each axis that is broadcast
    documents: Tensor | None  # [batch, keys, (start, stop)]
    alibi: Tensor | None  # [batch, heads]
    sinks: Tensor | None
    first_seq_head: int = 0  # in its slab
    centres: Tensor | None = None

    @property
    def longest(self) -> int:
        return max(x.length for x in self.seqlens)

    def cut(self, items: slice = ALL, kv_heads: slice = ALL, tokens: slice = ALL) -> Self:
        """Heads are cut only from single sequences, so that a piece's stay adjacent."""
        group, own = self.q.shape[1] // self.kv_heads, range(self.kv_heads)[kv_heads]
        heads = slice(own.start * group, own.stop * group)
        seqlens, mask = self.seqlens[items], self.mask
        if tokens is not ALL:
            first, count = tokens.start, tokens.stop - tokens.start
            seqlens = [
                x._replace(queries=min(x.queries - first, count), position=x.position + first)
                for x in seqlens
            ]
        place = items, heads, tokens
        if mask is not None:
            mask = mask[tuple(x if n > 1 else ALL for x, n in zip(place, mask.shape, strict=False))]
        return type(self)(
            self.q[place],
            self.out[place],
            None if self.lse is None else self.lse[place],
            seqlens,
            len(own),
            mask,
            None if self.documents is None else self.documents[items],
            None if self.alibi is None else self.alibi[items, heads],
            None if self.sinks is None else self.sinks[heads],
            self.first_seq_head + (items.start or 0) * self.kv_heads + own.start,
            None if self.centres is None else self.centres[items, kv_heads],
        )

    def share_of(self, slab: Slab) -> Self:
        """Of a whole call."""
        return self.cut(slab.items, slab.heads)._replace(first_seq_head=0)

    def halves(self) -> list[Self]:
        sizes = {"items": len(self.seqlens), "kv_heads": self.kv_heads, "tokens": self.q.shape[2]}
        for axis, size in sizes.items():
            if size > 1:
                return [
                    self.cut(**{axis: x}) for x in (slice(0, size // 2), slice(size // 2, size))
                ]
        return []

    def option_bytes(self) -> int:
        """At most, among the inputs."""
        size = len(self.seqlens) * (4 * len(Seqlens._fields) + 8 * self.q.shape[1])
        if self.centres is not None:
            size += 4 * math.prod(self.centres.shape[:3]) * (self.centres.shape[3] + OCTET)
        if self.documents is not None:
            size += 8 * len(self.seqlens) * self.longest
        if self.mask is not None:
            entries = math.prod(self.mask.shape[:3]) * min(self.mask.shape[3], self.longest)
            size += entries * (1 if self.mask.dtype == torch.bool else 4)
        return size


def whole_call(
    tensors: Tensors, variant: Variant, kv_heads: int, out: Tensor, lse: Tensor | None,
    lengths: Sequence[int], counts: Sequence[int] | None, starts: Sequence[int] | None,
) -> Piece:  # fmt: skip
    q, mask, documents, alibi = tensors.q, tensors.mask, tensors.documents, tensors.alibi
    batch, heads, q_len, _ = q.shape
    prefixes = [variant.shared_prefix or 0] * batch
    if tensors.prefix is not None:
        prefixes = tensors.prefix.reshape(-1).expand(batch).tolist()
    by_row = zip(lengths, counts or [q_len] * batch, prefixes, starts or [0] * batch, strict=True)
    seqlens = [
        Seqlens(n, count, 0 if variant.top_left else n - count, min(max(shared, 0), n), start)
        for n, count, shared, start in by_row
    ]
    if documents is not None:
        documents = torch.stack(document_bounds(documents), 2).expand(batch, -1, -1)
    return Piece(
        q, out, lse, seqlens, kv_heads, None if mask is None else compact_mask(mask), documents,
        None if alibi is None else alibi.expand(batch, heads), tensors.sinks,
    )  # fmt: skip


def fitting(piece: Piece, why_too_large: Callable[[Piece], str | None]) -> Iterator[Piece]:
    if (reason := why_too_large(piece)) is None:
        yield piece
        return
    if not (halves := piece.halves()):
        raise UnsupportedError(
            f"back end vulkan cannot serve one token of one group of heads, whose {reason}"
        )
    for half in halves:
        yield from fitting(half, why_too_large)


def mask_entries(mask: Tensor, longest: int) -> Tensor:
    """The live keys' entries, as booleans or float32."""
    mask = mask[..., : max(longest, 1)]
    return (mask if mask.dtype == torch.bool else cast_mask(mask, torch.float32)).contiguous()
