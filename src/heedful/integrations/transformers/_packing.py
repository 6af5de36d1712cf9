"""Packed documents. transformers overlooks them if there is a cache or any padding mask."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from heedful._library import is_watched
from heedful.integrations.transformers._keys import Keys
from heedful.integrations.transformers._masks import is_ours


class _Found(NamedTuple):
    """What one layer read from the positions, for the later layers of its forward pass."""

    sources: list[weakref.ref[Tensor]]  # while they live, no other tensors have their ids
    layers: set[int]  # that were told: one that asks again has begun another pass
    documents: Tensor | None


MOST_FOUND = 8  # more than one, since sliding and full layers may take turns
_found: dict[tuple[int, int, int | None], _Found] = {}


def documents_of(
    module: torch.nn.Module, query: Tensor, keys: Keys, mask: Tensor | None, causal: bool,
    keywords: dict[str, Any],
) -> Tensor | None:  # fmt: skip
    (batch, _, length, _), k_len = query.shape, keys.k.shape[2]
    if (boundaries := keywords.get("cu_seq_lens_q")) is not None:
        _check_packing(boundaries, keywords.get("cu_seq_lens_k"), length, k_len)
        tokens = torch.arange(batch * length, device=query.device).view(batch, length)
        return torch.bucketize(tokens, boundaries.to(query.device), right=True)

    positions = keywords.get("position_ids")
    # A mask of the caller's own has the last word.
    if positions is None or not (causal and is_ours(mask)) or length == 1 or k_len != length:
        return None
    if positions.dim() != 2 or positions.shape[1] != length:
        return None
    if not _is_readable(positions):
        return _restarts(positions, keys).cumsum(1)
    key = id(positions), id(mask), None if positions.is_inference() else positions._version
    found = _found.get(key)
    if found is None or id(module) in found.layers or any(x() is None for x in found.sources):
        restarts = _restarts(positions, keys)
        # One wait for the device spares every layer the documents that most calls do not have.
        documents = restarts.cumsum(1) if restarts.any() else None
        if len(_found) >= MOST_FOUND:
            _found.clear()
        sources = [weakref.ref(x) for x in (positions, mask) if x is not None]
        found = _found[key] = _Found(sources, set(), documents)
    found.layers.add(id(module))
    return found.documents


def _is_readable(x: Tensor) -> bool:
    if is_watched():
        return False
    return x.is_cpu or (x.is_cuda and not torch.cuda.is_current_stream_capturing())


def _restarts(positions: Tensor, keys: Keys) -> Tensor:
    """The tokens that begin a document after another. Padding may have position 0 too."""
    kept = keys.pattern.kept
    if keys.mask is not None:
        diagonal = keys.mask[:, 0].diagonal(0, 1, 2)
        kept = diagonal if diagonal.dtype == torch.bool else diagonal == 0
    if kept is None:
        kept = torch.ones_like(positions, dtype=torch.bool)
    return (positions == 0) & kept & (kept.cumsum(1) > 1)


def _check_packing(of_queries: Tensor, of_keys: Tensor | None, q_len: int, k_len: int) -> None:
    if k_len != q_len:
        raise ValueError(f"cu_seq_lens_q: expected as many keys as queries, {q_len}, found {k_len}")
    if of_keys is None or of_keys is of_queries:
        return
    complaint = "cu_seq_lens_k: expected the boundaries of cu_seq_lens_q, found others"
    readable = of_keys.is_cpu and not torch.compiler.is_compiling()
    if of_keys.shape != of_queries.shape or (readable and (of_keys != of_queries).any()):
        raise ValueError(complaint)
    torch._assert_async((of_keys == of_queries).all(), complaint)
