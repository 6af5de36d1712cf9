"""The attention functions of flash-attn 2."""

from typing import Any

import torch
from torch import Tensor

from heedful._spec.options import tensor
from heedful.compat import _rotary
from heedful.compat._calls import attend
from heedful.compat._flash import caches, passes
from heedful.compat._flash.arguments import options_of, plain, switch, unpack
from heedful.compat._flash.packing import Packing, packing_of
from heedful.compat._layout import heads_first, tokens_first
from heedful.compat.flash_attn import _extension as flash_attn_gpu
from heedful.compat.flash_attn._passes import (
    _flash_attn_backward,
    _flash_attn_forward,
    _flash_attn_varlen_backward,
    _flash_attn_varlen_forward,
    _get_block_size_n,
)

__all__ = [
    "USE_TRITON_ROCM",
    "_flash_attn_backward",
    "_flash_attn_forward",
    "_flash_attn_varlen_backward",
    "_flash_attn_varlen_forward",
    "_get_block_size_n",
    "flash_attn_func",
    "flash_attn_gpu",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

USE_TRITON_ROCM = False
# There these are the operators that a compiler can trace. Here the functions themselves can be.
_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward
_NAMES = caches.Names()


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
    """With `return_attn_probs`, `(out, lse, S_dmask)`. The last is empty without dropout."""
    options = options_of(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(q, k, v, options, dropout_p, deterministic, return_attn_probs)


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
    options = options_of(softmax_scale, causal, window_size, softcap, alibi_slopes)
    packing = packing_of(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    if block_table is None:
        return _attend(q, k, v, options, dropout_p, deterministic, return_attn_probs, packing)
    options["dropout"] = plain("dropout_p", dropout_p)
    options["return_lse"] = switch("return_attn_probs", return_attn_probs)
    out, lse = caches.attend_pages(q, k, v, packing, block_table, options)
    return out if lse is None else (out, lse, q.new_empty(0))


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
    q, k, v = unpack("qkv", qkv, 5)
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
    k, v = unpack("kv", kv, 5)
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
    q, k, v = unpack("qkv", qkv, 4)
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
    k, v = unpack("kv", kv, 4)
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
    options = options_of(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options["return_lse"] = switch("return_softmax_lse", return_softmax_lse)
    if block_table is not None and (cache_batch_idx is not None or cache_leftpad is not None):
        raise ValueError("block_table: expected neither cache_batch_idx nor cache_leftpad with it")
    new = None if k is None and v is None else (heads_first("k", k), heads_first("v", v))
    source = caches.source_of(
        _NAMES, k_cache, v_cache, q.shape[0], cache_seqlens, cache_batch_idx, cache_leftpad,
        block_table, 0 if new is None else new[0].shape[2], num_splits,
    )  # fmt: skip
    if rotary_cos is not None or rotary_sin is not None:
        if new is None:
            raise ValueError("rotary_cos: expected new k and v with it, found None")
        if new[0].shape[::3] != q.shape[::3]:
            raise ValueError(
                f"k: expected q's batch size and head dim, found shape {list(tensor('k', k).shape)}"
            )
        capacity, lengths = source.reading.capacity, source.lengths
        tables = _rotary.check_tables(rotary_cos, rotary_sin, q, capacity)
        interleaved = switch("rotary_interleaved", rotary_interleaved)
        # Queries that see every key all sit at the first new position. As in flash-attn, a side
        # as wide as the cache is no side.
        is_local = any(side is not None and side < capacity for side in options["window"])
        q = _rotary.rotate(q, tables, lengths, int(options["causal"] or is_local), interleaved)
        new = _rotary.rotate(new[0], tables, lengths, 1, interleaved), new[1]
    out, lse = caches.attend(q, source, options, new)
    return tokens_first(out) if lse is None else (tokens_first(out), lse)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], dropout_p: Any, deterministic: Any,
    return_attn_probs: Any, packing: Packing | None = None,
) -> Any:  # fmt: skip
    options["dropout"] = plain("dropout_p", dropout_p)
    options["return_lse"] = switch("return_attn_probs", return_attn_probs)
    deterministic = switch("deterministic", deterministic)
    if options["return_lse"] and options["dropout"]:
        return passes.attend_with_weights(passes.call_of(q, k, v, options, packing), deterministic)
    if packing is None:
        q, k, v = heads_first("q", q), heads_first("k", k), heads_first("v", v)
    out, lse = attend(q, k, v, options, deterministic, packing)
    out = tokens_first(out) if packing is None else out
    return out if lse is None else (out, lse, q.new_empty(0))
