"""The functions of flash-attn 2. Tensors are `[batch, tokens, heads, dim]`, unless packed."""

from typing import Any

import torch
from torch import Tensor

from heedful._backends.torch import packed
from heedful._cache.store import check_range
from heedful._ops import cache_ops
from heedful._ops.value_checks import is_readable
from heedful._spec.boundaries import faulty_tokens, screen_side
from heedful._spec.cache_problem import check_index, check_page_table
from heedful._spec.kv_source import Addition, Reading, Store
from heedful._spec.options import Tensors, Variant, count, flag, split_options, tensor
from heedful._spec.problem import check_boundaries
from heedful.compat import _rotary
from heedful.compat._calls import attend
from heedful.compat._layout import check_alike, heads_first, tokens_first

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

_MOST_SPLITS = 128


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """With `return_attn_probs`, `(out, lse, an empty tensor)`."""
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= _training_options(dropout_p, return_attn_probs)
    inputs = heads_first("q", q), heads_first("k", k), heads_first("v", v)
    out, lse = attend(*inputs, options, bool(deterministic))
    return (tokens_first(out), lse, q.new_empty(0)) if return_attn_probs else tokens_first(out)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """With `block_table`, `k` and `v` are pages, and no gradients are computed."""
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= _training_options(dropout_p, return_attn_probs)
    if block_table is None:
        packing = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
        out, lse = attend(q, k, v, options, bool(deterministic), packing)
        result: Any = out if lse is None else (out, lse)
    else:
        result = _attend_pages(
            q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, block_table, options
        )
    return (*result, q.new_empty(0)) if return_attn_probs else result


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`qkv` is `[batch, tokens, 3, heads, dim]`."""
    q, k, v = _unpack("qkv", qkv, 5)
    return flash_attn_func(
        q, k, v,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs,
    )  # fmt: skip


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`kv` is `[batch, tokens, 2, heads, dim]`."""
    k, v = _unpack("kv", kv, 5)
    return flash_attn_func(
        q, k, v,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`qkv` is `[tokens, 3, heads, dim]`."""
    q, k, v = _unpack("qkv", qkv, 4)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`kv` is `[tokens, 2, heads, dim]`."""
    k, v = _unpack("kv", kv, 4)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs,
    )  # fmt: skip


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Write `k` and `v` after `cache_seqlens`, which does not advance, then attend."""
    q = heads_first("q", q)
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    keys, values, reading = _read_caches(
        ("k_cache", "v_cache"), k_cache, v_cache, block_table, len(q)
    )
    # As in flash-attn, a side as wide as the cache is no side, which moves the rotary positions.
    options["window"] = tuple(
        None if side is None or side >= reading.capacity else side for side in options["window"]
    )
    if count("num_splits", num_splits) > _MOST_SPLITS:
        raise ValueError(f"num_splits: expected at most {_MOST_SPLITS}, found {num_splits}")
    if block_table is not None and (cache_batch_idx is not None or cache_leftpad is not None):
        raise ValueError("block_table: expected neither cache_batch_idx nor cache_leftpad with it")
    if block_table is None and cache_batch_idx is None and len(keys) < len(q):
        raise ValueError(f"k_cache: expected at least q's batch size, {len(q)}, found {len(keys)}")
    new = None if k is None and v is None else (heads_first("k", k), heads_first("v", v))
    added = 0 if new is None else new[0].shape[2]
    lengths = _lengths(cache_seqlens, q, added, reading.capacity)
    items, starts = (
        None if x is None else check_index(name, x, (len(q),), keys).contiguous()
        for name, x in (("cache_batch_idx", cache_batch_idx), ("cache_leftpad", cache_leftpad))
    )
    store = Store(lengths=lengths, page_table=block_table, items=items, starts=starts)

    if rotary_cos is not None or rotary_sin is not None:
        if new is None:
            raise ValueError("rotary_cos: expected new k and v with it, found None")
        if new[0].shape[::3] != q.shape[::3]:
            raise ValueError(
                f"k: expected q's batch size and head dim, found shape {list(tensor('k', k).shape)}"
            )
        tables = _rotary.check_tables(rotary_cos, rotary_sin, q, reading.capacity)
        interleaved = flag("rotary_interleaved", rotary_interleaved)
        # Queries that see every key all sit at the first new position.
        step = int(causal or options["window"] != (None, None))
        q = _rotary.rotate(q, tables, lengths, step, interleaved)
        new = _rotary.rotate(new[0], tables, lengths, 1, interleaved), new[1]
    tensors, settings = split_options(q, keys, values, return_lse=return_softmax_lse, **options)
    cache = store, reading._replace(added=added, splits=num_splits)
    out, lse = cache_ops.attend(tensors, cache, settings, new and Addition(*new))
    return tokens_first(out) if lse is None else (tokens_first(out), lse)


def _options(
    scale: float | None, causal: bool, window: tuple[int, int], softcap: float, alibi: Tensor | None
) -> dict[str, Any]:
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"window_size: expected a (left, right) pair, found {window!r}")
    return {
        "scale": scale,
        "causal": bool(causal) if type(causal) is int else causal,  # as flash-attn takes it
        "window": tuple(None if side is None or side < 0 else side for side in window),
        "softcap": softcap or None,
        "alibi": alibi,
    }


def _training_options(dropout: float, return_attn_probs: bool) -> dict[str, Any]:
    if flag("return_attn_probs", return_attn_probs) and dropout != 0:
        raise ValueError(
            f"dropout_p: expected 0 with return_attn_probs (no mask is kept), found {dropout}"
        )
    return {"dropout": dropout, "return_lse": return_attn_probs}


def _unpack(name: str, x: Tensor, rank: int) -> tuple[Tensor, ...]:
    if tensor(name, x).dim() != rank or x.shape[-3] != len(name):
        raise ValueError(
            f"{name}: expected {rank} dimensions that end in [{len(name)}, heads, dim], "
            f"found shape {list(x.shape)}"
        )
    return x.unbind(-3)


def _read_caches(
    names: tuple[str, str], k: Tensor, v: Tensor, table: Tensor | None, batch: int
) -> tuple[Tensor, Tensor, Reading]:
    k, v = heads_first(names[0], k), heads_first(names[1], v)
    check_alike(names[1], v, k)
    capacity = k.shape[2]
    if table is not None:
        capacity *= check_page_table("block_table", table, k, batch).shape[1]
    return k, v, Reading(capacity, k.shape[3], v.shape[3])


def _lengths(given: int | Tensor | None, q: Tensor, added: int, capacity: int) -> Tensor:
    if isinstance(given, Tensor):
        return check_index("cache_seqlens", given, (len(q),), q).contiguous()
    length = capacity if given is None else count("cache_seqlens", given)
    if length + added > capacity:
        raise ValueError(
            f"cache_seqlens: expected room for {added} new tokens in the cache's {capacity}, "
            f"found {given}"
        )
    return q.new_full((len(q),), length, dtype=torch.int32)


@torch.no_grad()
def _attend_pages(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int,
    table: Tensor, options: dict[str, Any],
) -> Any:  # fmt: skip
    """The queries are padded to a batch, and the pages are read where they lie."""
    if tensor("q", q).dim() != 3:
        raise ValueError(f"q: expected [tokens, heads, dim], found shape {list(q.shape)}")
    batch = tensor("cu_seqlens_q", cu_seqlens_q).numel() - 1
    keys, values, reading = _read_caches(("k", "v"), k, v, table, batch)
    q_bounds, k_bounds = (
        check_index(name, x, (batch + 1,), q).long()
        for name, x in (("cu_seqlens_q", cu_seqlens_q), ("cu_seqlens_k", cu_seqlens_k))
    )
    boundaries = (
        Tensors(q, q, q, cu_seqlens_q=q_bounds),
        Variant(max_seqlen_q=count("max_seqlen_q", max_seqlen_q)),
    )
    if not torch.compiler.is_compiling() and is_readable(q_bounds):
        check_boundaries(*boundaries)
        check_range("cu_seqlens_k's steps", k_bounds.diff(), 0, reading.capacity)
    q_bounds, q_faulty = screen_side(q_bounds, len(q), max_seqlen_q)
    # The keys' boundaries only give lengths, so they have no upper limit of their own.
    k_bounds, k_faulty = screen_side(k_bounds, torch.iinfo(torch.int64).max, reading.capacity)
    faulty = q_faulty | k_faulty
    lengths, counts = (x.diff().masked_fill(faulty, 0) for x in (k_bounds, q_bounds))
    store = Store(lengths=lengths, page_table=table, counts=counts)
    tensors, settings = split_options(
        packed.pad(q, q_bounds, max_seqlen_q), keys, values, **options
    )
    out, lse = cache_ops.attend(tensors, (store, reading), settings)
    is_nan = faulty_tokens(q_bounds, faulty, len(q))
    out = packed.unpad(out, q_bounds, len(q), 0.0).masked_fill_(is_nan[:, None, None], torch.nan)
    if lse is None:
        return out
    lse = packed.unpad(lse, q_bounds, len(q), -torch.inf).masked_fill_(is_nan[:, None], torch.nan)
    return out, lse.T.contiguous()
