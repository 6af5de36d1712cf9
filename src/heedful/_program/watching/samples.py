"""One sequence and some heads of a real call, as arguments of the reference."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from heedful._cache.store import live_spans, read_tokens
from heedful._spec.kv_source import Cache
from heedful._spec.options import Tensors, Variant


class Call(NamedTuple):
    tensors: Tensors
    variant: Variant
    cache: Cache | None
    out: Tensor

    @property
    def boundaries(self) -> Tensor | None:
        """Of packed queries."""
        return self.tensors.cu_seqlens_q if self.cache is None else self.cache[0].token_starts

    @property
    def batch(self) -> int:
        return len(self.tensors.q) if self.boundaries is None else len(self.boundaries) - 1

    def find(self, places: Tensor) -> tuple[int, int]:
        """The sequence and the head of the first true entry, in a tensor like the output."""
        item, head, row = places.nonzero()[0, :3].tolist()
        if self.boundaries is not None:
            token = item if places.dim() == 3 else row
            item = min(max(int((self.boundaries <= token).sum()) - 1, 0), self.batch - 1)
        return item, head


class Sample(NamedTuple):
    """Tensors are `[1, heads, length, dim]`, and each query head has its own keys."""

    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor
    options: dict[str, Any]


def why_not(call: Call) -> str | None:
    """What the call has, and the reference cannot be told."""
    tensors, variant = call.tensors, call.variant
    lacking = {
        "dropout": variant.dropout > 0,
        "score_mod or mask_mod": variant.mods is not None,
        "tree": tensors.tree is not None,
        "partial sums": call.cache is not None and call.cache[1].keeps_parts,
    }
    return next((name for name, is_given in lacking.items() if is_given), None)


def take(call: Call, item: int, heads: slice) -> Sample:
    tensors, variant = call.tensors, call.variant
    q, out, indices = (
        _sequence(x, call.boundaries, item) for x in (tensors.q, call.out, tensors.indices)
    )
    if call.cache is None:
        k, v = (_sequence(x, tensors.cu_seqlens_k, item) for x in (tensors.k, tensors.v))
    else:
        k, v, count = _read_cache(call, call.cache, item)
        q, out, indices = (x if x is None else x[:, :, :count] for x in (q, out, indices))
    sources = torch.arange(q.shape[1], device=q.device)[heads] // (q.shape[1] // k.shape[1])
    if indices is not None and indices.shape[1] > 1:
        indices = indices[:, sources]
    one, rows, keys = slice(item, item + 1), slice(q.shape[2]), slice(k.shape[2])
    prefix = variant.shared_prefix if tensors.prefix is None else _part(tensors.prefix, one)
    options = {
        "window": (variant.left, variant.right),
        "top_left": variant.top_left,
        "scale": variant.scale,
        "softcap": variant.softcap,
        "prefix": prefix,
        "mask": _part(tensors.mask, one, heads, rows, keys),
        "documents": _part(tensors.documents, one, keys),
        "alibi": _part(tensors.alibi, one, heads),
        "sinks": _part(tensors.sinks, heads),
        "indices": indices,
        "index_block": variant.index_block,
    }
    return Sample(q[:, heads], k[:, sources], v[:, sources], out[:, heads], options)


def _sequence(x: Any, boundaries: Tensor | None, item: int) -> Any:
    if x is None:
        return None
    if boundaries is None:
        return x[item : item + 1]
    start, stop = boundaries[item : item + 2].tolist()
    return x[:, :, start:stop] if x.dim() == 4 else x[start:stop].transpose(0, 1)[None]


def _part(x: Tensor | None, *slices: slice) -> Tensor | None:
    """Of an option that broadcasts."""
    if x is None:
        return None
    x = x[(None,) * (len(slices) - x.dim())]
    return x[tuple(slice(None) if n == 1 else s for n, s in zip(x.shape, slices, strict=True))]


def _read_cache(call: Call, cache: Cache, item: int) -> tuple[Tensor, Tensor, int]:
    """A sequence's live keys and values, and the number of its real queries."""
    (store, reading), (q, k, v) = cache, call.tensors.qkv
    start, length, count = (int(x[item]) for x in live_spans(q, store, reading))
    sequences = torch.tensor([item], device=q.device)
    tokens = torch.arange(start, start + length, device=q.device)[None]
    key_rows, value_rows = store.sides(k, v)
    key_side, value_side = reading.sides
    k = read_tokens(key_rows, *key_side, store.centres, store, sequences, tokens, q.dtype)
    v = read_tokens(value_rows, *value_side, None, store, sequences, tokens, q.dtype)
    return (reading.join_latent(k, v), k, count) if reading.latent else (k, v, count)
