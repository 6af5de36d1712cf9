"""The functions of FlashAttention-3. Tensors are `[batch, tokens, heads, dim]`, unless packed.

`scheduler_metadata`, `pack_gqa` and `sm_margin` steer its scheduler and mean nothing to a result.
The same holds for `num_splits`, which is followed over a cache.
"""

from typing import Any

import torch
from torch import Tensor

from heedful._ops import attention_ops
from heedful._spec.options import tensor
from heedful._spec.problem import check_parts, check_shape
from heedful.compat._flash import passes, third, third_cache
from heedful.compat._flash.arguments import head_counts, options_of, switch, unpack
from heedful.compat._flash.third import Inputs, Maybe

__all__ = [
    "_flash_attn_backward",
    "_flash_attn_forward",
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]

Window = tuple[int, int]


def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, softmax_scale: float | None = None, causal: bool = False,
    qv: Maybe = None, q_descale: Maybe = None, k_descale: Maybe = None, v_descale: Maybe = None,
    window_size: Window = (-1, -1), attention_chunk: int = 0, softcap: float = 0.0,
    num_splits: int = 1, pack_gqa: bool | None = None, deterministic: bool = False,
    sm_margin: int = 0, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """With `return_attn_probs`, `(out, lse)`."""
    inputs = Inputs(q, k, v, qv, (q_descale, k_descale, v_descale), attention_chunk)
    options = options_of(softmax_scale, causal, window_size, softcap)
    options["return_lse"] = switch("return_attn_probs", return_attn_probs)
    out, lse = third.attend(inputs, options, switch("deterministic", deterministic))
    return out if lse is None else (out, lse)


def flash_attn_qkvpacked_func(
    qkv: Tensor, softmax_scale: float | None = None, causal: bool = False, q_descale: Maybe = None,
    k_descale: Maybe = None, v_descale: Maybe = None, window_size: Window = (-1, -1),
    attention_chunk: int = 0, softcap: float = 0.0, deterministic: bool = False,
    num_heads_q: int | None = None, sm_margin: int = 0, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`qkv` is `[batch, tokens, 3, heads, dim]`, or has all heads side by side."""
    is_stacked = tensor("qkv", qkv).dim() == 5
    q, k, v = unpack("qkv", qkv, 5) if is_stacked else qkv.split(head_counts(qkv, num_heads_q), 2)
    return flash_attn_func(
        q, k, v, softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size,
        attention_chunk, softcap, deterministic=deterministic, return_attn_probs=return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Maybe, cu_seqlens_k: Maybe,
    max_seqlen_q: int | None, max_seqlen_k: int | None, seqused_q: Maybe = None,
    seqused_k: Maybe = None, softmax_scale: float | None = None, causal: bool = False,
    qv: Maybe = None, q_descale: Maybe = None, k_descale: Maybe = None, v_descale: Maybe = None,
    window_size: Window = (-1, -1), attention_chunk: int = 0, softcap: float = 0.0,
    num_splits: int = 1, pack_gqa: bool | None = None, deterministic: bool = False,
    sm_margin: int = 0, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """Each sequence uses only its first `seqused_q` queries and `seqused_k` keys."""
    inputs = Inputs(
        q, k, v, qv, (q_descale, k_descale, v_descale), attention_chunk,
        third.Side(cu_seqlens_q, max_seqlen_q, seqused_q),
        third.Side(cu_seqlens_k, max_seqlen_k, seqused_k),
    )  # fmt: skip
    options = options_of(softmax_scale, causal, window_size, softcap)
    options["return_lse"] = switch("return_attn_probs", return_attn_probs)
    out, lse = third.attend(inputs, options, switch("deterministic", deterministic))
    return out if lse is None else (out, lse)


def flash_attn_with_kvcache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Maybe = None, v: Maybe = None, qv: Maybe = None,
    rotary_cos: Maybe = None, rotary_sin: Maybe = None, cache_seqlens: int | Maybe = None,
    cache_batch_idx: Maybe = None, cache_leftpad: Maybe = None, page_table: Maybe = None,
    cu_seqlens_q: Maybe = None, cu_seqlens_k_new: Maybe = None, max_seqlen_q: int | None = None,
    rotary_seqlens: Maybe = None, q_descale: Maybe = None, k_descale: Maybe = None,
    v_descale: Maybe = None, softmax_scale: float | None = None, causal: bool = False,
    window_size: Window = (-1, -1), attention_chunk: int = 0, softcap: float = 0.0,
    rotary_interleaved: bool = True, scheduler_metadata: Maybe = None, num_splits: int = 0,
    pack_gqa: bool | None = None, sm_margin: int = 0, return_softmax_lse: bool = False,
) -> Any:  # fmt: skip
    """Write `k` and `v` after `cache_seqlens`, which does not advance, then attend.

    With `return_softmax_lse` it returns what `_flash_attn_forward` does.
    """
    inputs = Inputs(
        q, k_cache, v_cache, qv, (q_descale, k_descale, v_descale), attention_chunk,
        third.Side(cu_seqlens_q, max_seqlen_q), third.Side(used=cache_seqlens),
    )  # fmt: skip
    step = third_cache.Step(
        k, v, cu_seqlens_k_new, page_table, cache_batch_idx, cache_leftpad, rotary_cos, rotary_sin,
        rotary_seqlens, rotary_interleaved, num_splits,
    )  # fmt: skip
    options = options_of(softmax_scale, causal, window_size, softcap)
    options["return_lse"] = switch("return_softmax_lse", return_softmax_lse)
    out, lse = third_cache.attend(inputs, step, options)
    return out if lse is None else (out, lse, lse.new_empty(0), lse.new_empty(0))


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Maybe = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Merges `[parts, batch, tokens, heads, dim]` by `[parts, batch, tokens, heads]`."""
    if tensor("out_partial", out_partial).dim() != 5:
        raise ValueError(
            "out_partial: expected [parts, batch, tokens, heads, dim], "
            f"found shape {list(out_partial.shape)}"
        )
    check_shape("lse_partial", tensor("lse_partial", lse_partial), [out_partial.shape[:4]])
    parts = list(out_partial), list(lse_partial)
    check_parts(*parts)
    merged, lse = attention_ops.merge(*parts)
    return passes.into("out", out, merged.to(out_dtype or merged.dtype)), lse


def get_scheduler_metadata(
    batch_size: int, max_seqlen_q: int, max_seqlen_k: int, num_heads_q: int, num_heads_kv: int,
    headdim: int, cache_seqlens: Tensor, qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None, cu_seqlens_q: Maybe = None, cu_seqlens_k_new: Maybe = None,
    cache_leftpad: Maybe = None, page_size: int | None = None, max_seqlen_k_new: int = 0,
    causal: bool = False, window_size: Window = (-1, -1), attention_chunk: int = 0,
    has_softcap: bool = False, num_splits: int = 0, pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:  # fmt: skip
    """An empty tensor: the kernels share out their work on the device, within each call."""
    return tensor("cache_seqlens", cache_seqlens).new_empty(0, dtype=torch.int32)


def _flash_attn_forward(
    q: Tensor, k: Tensor, v: Tensor, k_new: Maybe = None, v_new: Maybe = None, qv: Maybe = None,
    out_: Maybe = None, cu_seqlens_q: Maybe = None, cu_seqlens_k: Maybe = None,
    cu_seqlens_k_new: Maybe = None, seqused_q: Maybe = None, seqused_k: Maybe = None,
    max_seqlen_q: int | None = None, max_seqlen_k: int | None = None, page_table: Maybe = None,
    kv_batch_idx: Maybe = None, leftpad_k: Maybe = None, rotary_cos: Maybe = None,
    rotary_sin: Maybe = None, seqlens_rotary: Maybe = None, q_descale: Maybe = None,
    k_descale: Maybe = None, v_descale: Maybe = None, softmax_scale: float | None = None,
    causal: bool = False, window_size_left: int = -1, window_size_right: int = -1,
    attention_chunk: int = 0, softcap: float = 0.0, rotary_interleaved: bool = True,
    scheduler_metadata: Maybe = None, num_splits: int = 1, pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> tuple[Tensor, ...]:  # fmt: skip
    """`(out, lse)` and two empty tensors, where FlashAttention-3 may give its splits' sums."""
    inputs = Inputs(
        q, k, v, qv, (q_descale, k_descale, v_descale), attention_chunk,
        third.Side(cu_seqlens_q, max_seqlen_q, seqused_q),
        third.Side(cu_seqlens_k, max_seqlen_k, seqused_k),
    )  # fmt: skip
    step = third_cache.Step(
        k_new, v_new, cu_seqlens_k_new, page_table, kv_batch_idx, leftpad_k, rotary_cos,
        rotary_sin, seqlens_rotary, rotary_interleaved, num_splits,
    )  # fmt: skip
    options = options_of(softmax_scale, causal, (window_size_left, window_size_right), softcap)
    options["return_lse"] = True
    if any(isinstance(x, Tensor) for x in step):
        out, lse = third_cache.attend(inputs, step, options)
    else:
        out, lse = third.attend(inputs, options)
    assert lse is not None
    return passes.into("out_", out_, out), lse, lse.new_empty(0), lse.new_empty(0)


def _flash_attn_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor,
    cu_seqlens_q: Maybe = None, cu_seqlens_k: Maybe = None, sequed_q: Maybe = None,
    sequed_k: Maybe = None, max_seqlen_q: int | None = None, max_seqlen_k: int | None = None,
    dq: Maybe = None, dk: Maybe = None, dv: Maybe = None, softmax_scale: float | None = None,
    is_causal: bool = False, window_size_left: int = -1, window_size_right: int = -1,
    softcap: float = 0.0, deterministic: bool = False, sm_margin: int = 0,
) -> Tensor:  # fmt: skip
    """Fills `dq`, `dk` and `dv`. `out` and `softmax_lse` may be merged over more keys than `k`."""
    packing = None
    if any(x is not None for x in (cu_seqlens_q, cu_seqlens_k, sequed_q, sequed_k)):
        sides = (
            third.Side(tensor("cu_seqlens_q", cu_seqlens_q), max_seqlen_q, sequed_q),
            third.Side(tensor("cu_seqlens_k", cu_seqlens_k), max_seqlen_k, sequed_k),
        )
        packing = third.packing_for(q, k, *sides)
    options = options_of(softmax_scale, is_causal, (window_size_left, window_size_right), softcap)
    call, deterministic = passes.call_of(q, k, v, options, packing), bool(deterministic)
    return passes.backward(call, dout, out, softmax_lse, None, (dq, dk, dv), deterministic)[3]
