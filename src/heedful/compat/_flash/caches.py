"""The caller's own cache tensors, `[rows or pages, slots, heads, dim]`, as a KV source."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from heedful._backends.base import Result
from heedful._backends.torch import packed
from heedful._cache.store import check_range, check_values, find_faults, find_slots
from heedful._dispatch.scope import forced
from heedful._ops import cache_ops
from heedful._spec.boundaries import faulty_tokens, screen_side
from heedful._spec.cache_problem import check_cached_call, check_index, check_page_table
from heedful._spec.kv_source import Addition, Reading, Store
from heedful._spec.options import Settings, Tensors, parse_variant, split_options, tensor
from heedful.compat._flash.arguments import plain, size
from heedful.compat._flash.packing import Packing, can_check, check_queries, count_sequences
from heedful.compat._layout import check_alike, heads_first

MOST_SPLITS = 128
MOST_PADDED = 4  # queries of a sequence


class Names(NamedTuple):
    """What the caller's function calls its arguments."""

    k: str = "k_cache"
    v: str = "v_cache"
    table: str = "block_table"
    lengths: str = "cache_seqlens"
    rows: str = "cache_batch_idx"
    starts: str = "cache_leftpad"


class Source(NamedTuple):
    k: Tensor
    v: Tensor
    store: Store
    reading: Reading

    @property
    def lengths(self) -> Tensor:
        assert self.store.lengths is not None
        return self.store.lengths


def source_of(
    names: Names, k: Tensor, v: Tensor, batch: int, lengths: Any, rows: Tensor | None,
    starts: Tensor | None, table: Tensor | None, added: int = 0, splits: Any = 0,
) -> Source:  # fmt: skip
    """`lengths` do not count the `added` tokens. Without them the cache is full."""
    k, v = heads_first(names.k, k), heads_first(names.v, v)
    check_alike(names.v, v, k)
    capacity = k.shape[2]
    if table is not None:
        capacity *= check_page_table(names.table, table, k, batch if rows is None else None).shape[
            1
        ]
    elif rows is None and k.shape[0] < batch:
        raise ValueError(f"{names.k}: expected at least q's batch size, {batch}, found {len(k)}")
    if (splits := size("num_splits", splits)) > MOST_SPLITS:
        raise ValueError(f"num_splits: expected at most {MOST_SPLITS}, found {splits}")
    if not isinstance(lengths, Tensor):
        length = capacity if lengths is None else size(names.lengths, lengths)
        if not torch.compiler.is_compiling() and length + added > capacity:
            raise ValueError(
                f"{names.lengths}: expected room for {added} new tokens in the cache's "
                f"{capacity}, found {lengths}"
            )
        lengths = k.new_full((batch,), length, dtype=torch.int32)
    lengths, items, starts = (
        None if x is None else check_index(name, x, (batch,), k).contiguous()
        for name, x in ((names.lengths, lengths), (names.rows, rows), (names.starts, starts))
    )
    store = Store(lengths=lengths, page_table=table, items=items, starts=starts)
    return Source(
        k, v, store, Reading(capacity, k.shape[3], v.shape[3], added=added, splits=splits)
    )


def attend(
    q: Tensor, source: Source, options: dict[str, Any], new: tuple[Tensor, Tensor] | None = None,
    longest: int = 0,
) -> Result:  # fmt: skip
    """Write `new`, and attend. Tensors are `[batch, heads, tokens, dim]`.

    A packed step has one item, and says how long its `longest` sequence is.
    """
    if source.store.starts is not None and source.store.page_table is not None:
        assert new is None
        source = _without_padding(source)
    tensors, settings = _call_of(q, source, options)
    return cache_ops.attend(tensors, source[2:], (*settings, longest), new and Addition(*new))


def check(q: Tensor, source: Source, options: dict[str, Any]) -> None:
    tensors, settings = _call_of(q, source, options)
    check_cached_call(tensors, parse_variant(*settings), source[2:])
    check_room(source)


def check_room(source: Source) -> None:
    if can_check(source.lengths):
        check_values(source.k, source.store, source.reading, 0)


def _without_padding(source: Source) -> Source:
    """The kernels take no left padding with pages, so each token becomes a page of its own."""
    check_room(source)
    k, v, store, reading = source
    assert store.starts is not None
    sequences, tokens = (
        torch.arange(x, device=k.device) for x in (len(store.starts), reading.capacity)
    )
    tokens = (tokens + store.starts[:, None]).clamp(0, reading.capacity - 1)
    pages, slots = find_slots(k, store, sequences, tokens)
    lengths = (source.lengths + reading.added - store.starts).clamp(min=0)
    faulty = find_faults(k, store._replace(counts=None), reading, tokens[..., None])
    pools = (
        x if x is None else x.transpose(1, 2).flatten(0, 1).unsqueeze(2) for x in (k, v, *store[:4])
    )
    k, v, *scales = pools  # type: ignore[assignment]
    store = Store(*scales)._replace(
        lengths=lengths.masked_fill(faulty, -1),
        page_table=pages * source.k.shape[2] + slots,
        counts=store.counts,
        token_starts=store.token_starts,
    )
    return Source(k, v, store, reading._replace(added=0))


def _call_of(q: Tensor, source: Source, options: dict[str, Any]) -> tuple[Tensors, Settings]:
    if isinstance(options["scale"], Tensor):
        options = options | {"scale": plain("softmax_scale", options["scale"])}
    return split_options(q, source.k, source.v, **options)


def _lengths_between(boundaries: Tensor, batch: int, like: Tensor) -> Tensor:
    """Beside pages the keys' boundaries only give lengths. A wrong one gives -1, and so NaN."""
    boundaries = check_index("cu_seqlens_k", boundaries, (batch + 1,), like)
    most = torch.iinfo(torch.int32).max
    if can_check(boundaries):
        check_range("cu_seqlens_k's steps", boundaries.diff(), 0, most)
    bounds, faulty = screen_side(boundaries, most, most)
    return bounds.diff().masked_fill(faulty, -1)


def _is_short(longest: int) -> bool:
    if not torch.compiler.is_compiling():
        return longest <= MOST_PADDED
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(longest <= MOST_PADDED)


def attend_packed(
    q: Tensor, boundaries: Tensor, longest: int, source: Source, options: dict[str, Any],
    used: Tensor | None = None,
) -> Result:  # fmt: skip
    """For `[tokens, heads, dim]` queries, of which each sequence may use only its first."""
    if tensor("q", q).dim() != 3:
        raise ValueError(f"q: expected [tokens, heads, dim], found shape {list(q.shape)}")
    check_queries(q, boundaries, longest)
    bounds, faulty = screen_side(boundaries, len(q), longest)
    counts = bounds.diff()
    # Hopper's kernels and Vulkan's take no packed step. Padding a few tokens to a batch is cheap.
    if used is None and not _is_short(longest) and forced.backend not in ("hopper", "vulkan"):
        store = source.store._replace(
            lengths=source.lengths.masked_fill(faulty, -1), counts=counts, token_starts=bounds
        )
        out, lse = attend(
            q.transpose(0, 1)[None], source._replace(store=store), options, None, longest
        )
        return out[0].transpose(0, 1).contiguous(), lse if lse is None else lse[0]
    if used is not None:
        used = check_index("seqused_q", used, counts.shape, q)
        faulty, counts = faulty | (used < 0) | (used > counts), used
    source = source._replace(store=source.store._replace(counts=counts.masked_fill(faulty, 0)))
    out, lse = attend(packed.pad(q, bounds, longest), source, options)
    is_nan = faulty_tokens(bounds, faulty, len(q))
    out = packed.unpad(out, bounds, len(q), 0.0).masked_fill_(is_nan[:, None, None], torch.nan)
    if lse is None:
        return out, None
    lse = packed.unpad(lse, bounds, len(q), -torch.inf).masked_fill_(is_nan[:, None], torch.nan)
    return out, lse.T.contiguous()


@torch.no_grad()
def attend_pages(
    q: Tensor, k: Tensor, v: Tensor, packing: Packing, table: Tensor, options: dict[str, Any],
    used_k: Tensor | None = None, leftpad_k: Tensor | None = None, splits: Any = 0,
) -> Result:  # fmt: skip
    """flash-attn 2's packed call with a block table."""
    if options["dropout"] and options["return_lse"]:
        raise ValueError("block_table: expected no dropout with it when the weights are returned")
    batch = count_sequences("cu_seqlens_q", packing.cu_seqlens_q, tensor("q", q))
    lengths = _lengths_between(packing.cu_seqlens_k, batch, q) if used_k is None else used_k
    names = Names("k", "v", lengths="seqused_k", starts="leftpad_k")
    source = source_of(names, k, v, batch, lengths, None, leftpad_k, table, splits=splits)
    return attend_packed(q, packing.cu_seqlens_q, packing.max_seqlen_q, source, options)
