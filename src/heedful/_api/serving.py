"""One step of a serving engine. docs/serving.md is its manual."""

from collections.abc import Sequence
from typing import Any, Unpack

from torch import Tensor

from heedful._api.functions import split_cached
from heedful._api.kv_cache import KVCache
from heedful._api.per_row import PerRow, per_row, signed
from heedful._runtime.gpu import MAX_LENGTH
from heedful._spec.options import Options, count, tensor
from heedful._spec.problem import check_indices, check_side
from heedful._spec.steps import counts_by_row


def varlen_cached_attention(
    q: Tensor,
    cache: KVCache,
    cu_seqlens_q: PerRow,
    max_seqlen_q: int,
    k: Tensor | None = None,
    v: Tensor | None = None,
    *,
    rows: PerRow | None = None,
    tree: Tensor | None = None,
    return_lse: bool = False,
    **options: Unpack[Options],
) -> Any:
    """`cached_attention` for prompts, chunks and single tokens, packed into one call.

    Args:
        q: `[tokens, heads, dim]`. Tokens outside every sequence give zeros.
        cache: The keys and values.
        cu_seqlens_q: `[batch + 1]`: where each sequence's tokens start, and where the last ends.
        max_seqlen_q: The most tokens that one sequence may have.
        k: With `v`, `[tokens, kv_heads, dim]` tokens to append first.
        v: Their values.
        rows: Each sequence's row of the cache. The default is its own number.
        tree: Boolean `[batch, max_seqlen_q, max_seqlen_q]`, as in `cached_attention`.
        return_lse: Also return the log-sum-exp, `[heads, tokens]`.
        options: Those of `attention`, by sequence and with the capacity as the number of keys.
    """
    options.setdefault("causal", True)  # which spells out all the settings
    tensors, settings = split_cached("varlen_cached_attention", q, cache, return_lse, options)
    calls, lengths, longest = cache._calls, cache.lengths, count("max_seqlen_q", max_seqlen_q)
    reading, kv_heads = calls.contents.reading, calls.contents.k.shape[1]
    _check_packed("q", q, *q.shape[:2], dim=reading.dim)
    tokens, new, indices = q.shape[0], None, tensors.indices
    if k is not None or v is not None:
        _check_packed("k", k, tokens, kv_heads, dim=reading.dim)
        if not reading.latent:
            _check_packed("v", v, tokens, kv_heads, dim=reading.v_dim)
        new_k, new_v = cache._new_tokens(k, v)
        new = _as_item(new_k), _as_item(new_v)
    if indices is not None:
        check_indices(tensor("indices", indices), q, kv_heads)
        indices = _as_item(indices)

    batch = _count_sequences(cu_seqlens_q)
    given, edges = per_row("cu_seqlens_q", cu_seqlens_q, batch + 1, MAX_LENGTH, lengths, signed)
    named: Sequence[int] | None
    if rows is not None:
        rows, named = per_row("rows", rows, batch, MAX_LENGTH, lengths, signed)
    elif batch <= len(lengths):
        named = None if edges is None else range(batch)
    else:
        raise ValueError(
            f"cu_seqlens_q: expected at most the cache's {len(lengths)} rows, found {batch}"
        )
    known = None
    if edges is not None:
        check_side("q", edges, tokens, longest)
        known = None if named is None else counts_by_row(edges, named, len(lengths))

    settings = *settings, longest
    tensors = tensors._replace(q=_as_item(tensors.q), indices=indices, tree=tree)
    out, lse = calls.whole(calls.attend_step, tensors, given, rows, settings, new, known)
    out = out[0].transpose(0, 1)
    return out if lse is None else (out, lse[0])


def _as_item(tokens: Tensor) -> Tensor:
    return tokens.transpose(0, 1)[None]


def _check_packed(name: str, x: object, *outer: int, dim: int) -> None:
    shape = tensor(name, x).shape
    if len(shape) != 3 or shape != (*outer, dim):
        sizes = f"head dim {dim}" if name == "q" else f"shape {[*outer, dim]}"
        raise ValueError(f"{name}: expected [tokens, heads, dim] of {sizes}, found {list(shape)}")


def _count_sequences(boundaries: object) -> int:
    is_list = isinstance(boundaries, Sequence)
    shape = (len(boundaries),) if is_list else tensor("cu_seqlens_q", boundaries).shape  # type: ignore[arg-type]
    if len(shape) != 1 or shape[0] == 0:
        raise ValueError(f"cu_seqlens_q: expected shape [batch + 1], found {list(shape)}")
    return shape[0] - 1
