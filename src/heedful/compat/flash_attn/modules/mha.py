"""Attention as a module, over a batch or, with `cu_seqlens`, over packed sequences."""

from typing import Any

import torch
from torch import Tensor

from heedful.compat.flash_attn import flash_attn_interface as functions

__all__ = ["FlashCrossAttention", "FlashSelfAttention"]


class _Attention(torch.nn.Module):
    alibi_slopes: Tensor | None

    def __init__(
        self, causal: bool = False, softmax_scale: float | None = None,
        attention_dropout: float = 0.0, window_size: tuple[int, int] = (-1, -1),
        alibi_slopes: Tensor | None = None, deterministic: bool = False,
    ) -> None:  # fmt: skip
        super().__init__()
        self.causal, self.softmax_scale, self.window_size = causal, softmax_scale, window_size
        self.drop, self.deterministic = torch.nn.Dropout(attention_dropout), deterministic
        self.register_buffer("alibi_slopes", alibi_slopes, persistent=False)

    def _options(self, causal: bool | None) -> dict[str, Any]:
        return {
            "dropout_p": self.drop.p if self.training else 0.0,
            "softmax_scale": self.softmax_scale,
            "causal": self.causal if causal is None else causal,
            "window_size": self.window_size,
            "alibi_slopes": self.alibi_slopes,
            "deterministic": self.deterministic,
        }


class FlashSelfAttention(_Attention):
    def forward(
        self, qkv: Tensor, causal: bool | None = None, cu_seqlens: Tensor | None = None,
        max_seqlen: Any = None,
    ) -> Any:  # fmt: skip
        options = self._options(causal)
        if cu_seqlens is None:
            return functions.flash_attn_qkvpacked_func(qkv, **options)
        return functions.flash_attn_varlen_qkvpacked_func(qkv, cu_seqlens, max_seqlen, **options)


class FlashCrossAttention(_Attention):
    def __init__(
        self, causal: bool = False, softmax_scale: float | None = None,
        attention_dropout: float = 0.0, alibi_slopes: Tensor | None = None,
        window_size: tuple[int, int] = (-1, -1), deterministic: bool = False,
    ) -> None:  # fmt: skip
        """flash-attn orders these differently in its two modules."""
        super().__init__(
            causal, softmax_scale, attention_dropout, window_size, alibi_slopes, deterministic
        )

    def forward(
        self, q: Tensor, kv: Tensor, causal: bool | None = None, cu_seqlens: Tensor | None = None,
        max_seqlen: Any = None, cu_seqlens_k: Any = None, max_seqlen_k: Any = None,
    ) -> Any:  # fmt: skip
        options = self._options(causal)
        if cu_seqlens is None:
            return functions.flash_attn_kvpacked_func(q, kv, **options)
        return functions.flash_attn_varlen_kvpacked_func(
            q, kv, cu_seqlens, cu_seqlens_k, max_seqlen, max_seqlen_k, **options
        )
