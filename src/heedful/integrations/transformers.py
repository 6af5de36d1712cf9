"""`attn_implementation="heedful"` for Hugging Face transformers."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from heedful._api import attention, attention_weights

__all__ = ["register"]

_NAME = "heedful"
# Keywords that choose which keys are attended, in ways that no option of ours expresses.
_REFUSED = ("indices", "block_indices", "cache")


def register() -> None:
    """Let models be loaded with `attn_implementation="heedful"`. Calling it again is harmless."""
    AttentionInterface.register(_NAME, _attend)
    # Without a mask function, transformers silently drops padding, windows and packing.
    AttentionMaskInterface.register(_NAME, _make_mask)


def _make_mask(*args: Any, **kwargs: Any) -> Tensor | None:
    """A boolean mask that includes any sliding window, or None for plain causal or none at all."""
    mask: Any = sdpa_mask(*args, **kwargs)
    if mask is not None:
        mask._made_by_heedful = True
    return mask  # type: ignore[no-any-return]


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    for name in _REFUSED:
        if kwargs.get(name) is not None:
            raise ValueError(
                f"{name}: heedful cannot honour this argument of {type(module).__name__}; "
                'load the model with attn_implementation="sdpa" or "eager"'
            )
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    if len(query) == 1:
        query = query.expand(len(key), -1, -1, -1)  # learned queries are shared by the batch
    q_len, k_len = query.shape[2], key.shape[2]
    bias = kwargs.get("position_bias")
    window = None
    if attention_mask is None and is_causal and q_len > 1:
        # No mask then means top-left causal: later keys are a static cache's empty slots.
        key, value = key[:, :, :q_len], value[:, :, :q_len]
        bias = None if bias is None else bias[..., :q_len]
        window = (None, q_len - key.shape[2])
    options: dict[str, Any] = {
        "mask": _add_bias(attention_mask, bias),
        "window": window,
        "documents": _documents(query, key, attention_mask, bool(is_causal), kwargs),
        "softcap": kwargs.get("softcap") or None,
        "sinks": kwargs.get("sinks") if kwargs.get("s_aux") is None else kwargs["s_aux"],
        "scale": scaling,
    }
    out = attention(query, key, value, dropout=dropout, **options)
    weights = None
    if kwargs.get("output_attentions"):
        weights = attention_weights(query, key, **options)
        weights = torch.nn.functional.pad(weights, (0, k_len - key.shape[2]))
    return out.transpose(1, 2).contiguous(), weights


def _add_bias(mask: Tensor | None, bias: Tensor | None) -> Tensor | None:
    if mask is None or bias is None:
        return bias if mask is None else mask
    return torch.where(mask, bias, -math.inf) if mask.dtype == torch.bool else mask + bias


def _documents(
    query: Tensor, key: Tensor, mask: Tensor | None, causal: bool, kwargs: dict[str, Any]
) -> Tensor | None:
    """Packed documents. transformers overlooks them if there is a cache or any padding mask."""
    batch, _, length, _ = query.shape
    if (boundaries := kwargs.get("cu_seq_lens_q")) is not None:
        if key.shape[2] != length:
            raise ValueError(
                f"cu_seq_lens_q: expected as many keys as queries, {length}, found {key.shape[2]}"
            )
        tokens = torch.arange(batch * length, device=query.device).view(batch, length)
        return torch.bucketize(tokens, boundaries.to(query.device), right=True)

    positions = kwargs.get("position_ids")
    if positions is None or not causal or length == 1 or key.shape[2] != length:
        return None
    if positions.dim() != 2 or positions.shape[1] != length:
        return None
    starts = positions == 0
    if mask is not None:
        if not getattr(mask, "_made_by_heedful", False):
            return None  # a mask of the caller's own has the last word
        starts = starts & mask[:, 0].diagonal(0, 1, 2)  # padding may have position 0 too
    if starts.is_cpu and not torch.compiler.is_compiling() and not starts[:, 1:].any():
        return None
    documents: Tensor = starts.cumsum(1)
    return documents
