"""SageAttention's functions, over `precision="int8"` and `"fp8"`.

`quantization_backend`, `qk_quant_gran`, `pv_accum_dtype`, `smooth_k` and `smooth_v` choose among
its kernels. Here one rounding, with one error rule, stands for them all.
"""

from typing import Any

import torch
from torch import Tensor

from heedful._ops import attention_ops
from heedful._spec.boundaries import faulty_tokens
from heedful._spec.options import PRECISIONS, Variant, pack, parse_variant, split_options, tensor
from heedful.compat._flash.arguments import plain, switch
from heedful.compat._flash.packing import Packing, can_check, packing_of
from heedful.compat._layout import heads_first, tokens_first
from heedful.compat._stand_ins import stand_in_for

__all__ = [
    "install",
    "sageattn",
    "sageattn_qk_int8_pv_fp8_cuda",
    "sageattn_qk_int8_pv_fp8_cuda_sm90",
    "sageattn_qk_int8_pv_fp16_cuda",
    "sageattn_qk_int8_pv_fp16_triton",
    "sageattn_varlen",
]
__version__ = "2.2.0"

_OF_ITS_KERNELS = {
    "quantization_backend",
    "qk_quant_gran",
    "pv_accum_dtype",
    "smooth_k",
    "smooth_v",
}


def install() -> bool:
    """Let this process import an absent `sageattention`. Returns whether that is this layer."""
    return stand_in_for("sageattention", __version__, "sageattention")


def sageattn(
    q: Tensor, k: Tensor, v: Tensor, tensor_layout: str = "HND", is_causal: bool = False,
    sm_scale: float | None = None, return_lse: bool = False, *, precision: str = "int8",
    **kwargs: Any,
) -> Any:  # fmt: skip
    """`tensor_layout` is `"HND"` for heads before tokens, or `"NHD"`.

    Programs put it in the place of PyTorch's function, so it also follows that one's keywords.
    """
    if tensor_layout not in ("HND", "NHD"):
        raise ValueError(f"tensor_layout: expected 'HND' or 'NHD', found {tensor_layout!r}")
    if tensor_layout == "NHD":
        q, k, v = heads_first("q", q), heads_first("k", k), heads_first("v", v)
    out, lse = _attend(q, k, v, is_causal, sm_scale, return_lse, precision, kwargs)
    out = tokens_first(out) if tensor_layout == "NHD" else out.contiguous()
    return out if lse is None else (out, lse)


def sageattn_varlen(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int,
    max_seqlen_k: int, is_causal: bool = False, sm_scale: float | None = None,
    smooth_k: bool = True, *, precision: str = "int8", **kwargs: Any,
) -> Tensor:  # fmt: skip
    packing = packing_of(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    out, _ = _attend(q, k, v, is_causal, sm_scale, False, precision, kwargs, packing)
    if not is_causal or cu_seqlens_q is cu_seqlens_k:
        return out
    # SageAttention defines causality for equal lengths only, and ours would differ at others.
    differs = cu_seqlens_q.diff() != cu_seqlens_k.diff()
    if can_check(differs) and differs.any():
        raise ValueError("is_causal: expected as many queries as keys in each sequence")
    is_nan = faulty_tokens(cu_seqlens_q.long(), differs, q.shape[0])
    return out.masked_fill(is_nan[:, None, None], torch.nan)


def sageattn_qk_int8_pv_fp16_triton(
    q: Tensor, k: Tensor, v: Tensor, tensor_layout: str = "HND",
    quantization_backend: str = "triton", is_causal: bool = False, attn_mask: Tensor | None = None,
    sm_scale: float | None = None, smooth_k: bool = True, return_lse: bool = False, **kwargs: Any,
) -> Any:  # fmt: skip
    return sageattn(
        q, k, v, tensor_layout, is_causal, sm_scale, return_lse, attn_mask=attn_mask, **kwargs
    )


def sageattn_qk_int8_pv_fp16_cuda(
    q: Tensor, k: Tensor, v: Tensor, tensor_layout: str = "HND", is_causal: bool = False,
    qk_quant_gran: str = "per_thread", sm_scale: float | None = None, pv_accum_dtype: str = "fp32",
    smooth_k: bool = True, smooth_v: bool = False, return_lse: bool = False, **kwargs: Any,
) -> Any:  # fmt: skip
    return sageattn(q, k, v, tensor_layout, is_causal, sm_scale, return_lse, **kwargs)


def sageattn_qk_int8_pv_fp8_cuda(
    q: Tensor, k: Tensor, v: Tensor, tensor_layout: str = "HND", is_causal: bool = False,
    qk_quant_gran: str = "per_thread", sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32+fp16", smooth_k: bool = True, smooth_v: bool = False,
    return_lse: bool = False, **kwargs: Any,
) -> Any:  # fmt: skip
    return sageattn(
        q, k, v, tensor_layout, is_causal, sm_scale, return_lse, precision="fp8", **kwargs
    )


def sageattn_qk_int8_pv_fp8_cuda_sm90(
    q: Tensor, k: Tensor, v: Tensor, tensor_layout: str = "HND", is_causal: bool = False,
    qk_quant_gran: str = "per_thread", sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32+fp32", smooth_k: bool = True, return_lse: bool = False,
    **kwargs: Any,
) -> Any:  # fmt: skip
    return sageattn(
        q, k, v, tensor_layout, is_causal, sm_scale, return_lse, precision="fp8", **kwargs
    )


def _attend(
    q: Tensor, k: Tensor, v: Tensor, causal: Any, scale: Any, return_lse: Any, precision: str,
    others: dict[str, Any], packing: Packing | None = None,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """SageAttention drops the keywords that it does not know, a mask among them."""
    for name in others:
        if name not in ("attn_mask", "scale", "dropout_p", "enable_gqa", *_OF_ITS_KERNELS):
            raise TypeError(f"sageattn() got an unexpected keyword argument '{name}'")
    if precision not in PRECISIONS:
        raise ValueError(f"precision: expected 'int8' or 'fp8', found {precision!r}")
    if scale is not None and others.get("scale") is not None:
        raise TypeError("scale: expected no sm_scale with it")
    mask = others.get("attn_mask")
    tensors, settings = split_options(
        q, k, v, mask if mask is None else tensor("attn_mask", mask), switch("is_causal", causal),
        scale=plain("sm_scale", others.get("scale") if scale is None else scale),
        dropout=others.get("dropout_p", 0.0), return_lse=switch("return_lse", return_lse),
        precision=precision,
    )  # fmt: skip
    if packing is None:
        return attention_ops.attention(tensors, _parse_variant, settings, casts=False)
    tensors, settings = pack(tensors, settings, *packing)
    return attention_ops.attention(tensors, parse_variant, settings, casts=False)


def _parse_variant(*settings: Any) -> Variant:
    """Its causal rule lines the first query up with the first key."""
    return parse_variant(*settings)._replace(top_left=True)
