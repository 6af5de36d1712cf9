"""Rotary embedding with gradients. As in flash-attn, the tables get none."""

from typing import Any

import torch
from torch import Tensor

from heedful.compat._flash.arguments import head_counts, size, unpack
from heedful.compat.flash_attn.ops.triton.rotary import _rotate, apply_rotary

__all__ = [
    "RotaryEmbedding",
    "apply_rotary",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Turns each pair of dims by a right angle."""
    axis = -1 if interleaved else -2
    real, imaginary = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    return torch.stack([-imaginary, real], axis).flatten(-2)


def apply_rotary_emb_torch(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> Tensor:
    """In plain operations, with tables of `[tokens, pairs]` or `[batch, tokens, pairs]`."""
    cos, sin = (
        torch.stack([table, table], -1 if interleaved else -2).flatten(-2).unsqueeze(-2)
        for table in (cos, sin)
    )
    turned, kept = x.split([cos.shape[-1], x.shape[-1] - cos.shape[-1]], -1)
    return torch.cat([turned * cos + rotate_half(turned, interleaved) * sin, kept], -1)


def apply_rotary_emb(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, inplace: bool = False,
    seqlen_offsets: int | Tensor = 0, cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:  # fmt: skip
    """`apply_rotary` in autograd's graph."""
    rotated = _rotate(x, cos, sin, seqlen_offsets, cu_seqlens, interleaved, False)
    return _overwrite(x, rotated) if inplace else rotated


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor, cos: Tensor, sin: Tensor, cos_k: Tensor | None = None,
    sin_k: Tensor | None = None, interleaved: bool = False, seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:  # fmt: skip
    """In place. `qkv` is `[batch, tokens, 3, heads, dim]`, or has all heads side by side."""
    if qkv.dim() == 5:
        (q, k, v), join = unpack("qkv", qkv, 5), torch.stack
    else:
        (q, k, v), join = qkv.split(head_counts(qkv, num_heads_q), 2), torch.cat
    k_tables = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    q = apply_rotary_emb(q, cos, sin, interleaved, False, seqlen_offsets)
    k = apply_rotary_emb(k, *k_tables, interleaved, False, seqlen_offsets)
    return _overwrite(qkv, join([q, k, v], 2))


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
) -> Tensor:  # fmt: skip
    """In place. `kv` is `[batch, tokens, 2, heads, dim]`."""
    k, v = unpack("kv", kv, 5)
    k = apply_rotary_emb(k, cos, sin, interleaved, False, seqlen_offsets)
    return _overwrite(kv, torch.stack([k, v], 2))


def _overwrite(x: Tensor, rotated: Tensor) -> Tensor:
    """Autograd follows the write if it can. It refuses leaves and the views that `split` gives."""
    if x.requires_grad and x.is_leaf:  # a compiler cannot catch the refusal
        x.detach().copy_(rotated.detach())
        return rotated
    try:
        return x.copy_(rotated)
    except RuntimeError:
        if not x.requires_grad:
            raise
    x.data.copy_(rotated.detach())
    return rotated


class RotaryEmbedding(torch.nn.Module):
    """Keeps the tables, and grows them on demand. With `scale_base` it is xPos.

    Subclasses read the private attributes, so those have flash-attn's names.
    """

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self, dim: int, base: float = 10000.0, interleaved: bool = False,
        scale_base: float | None = None, device: torch.device | str | None = None,
    ) -> None:  # fmt: skip
        super().__init__()
        self.dim, self.base = dim, float(base)
        self.interleaved, self.scale_base = interleaved, scale_base
        decay = None if scale_base is None else (self._shares(device) + 0.4) / 1.4
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self.register_buffer("scale", decay, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def forward(
        self, qkv: Tensor, kv: Tensor | None = None, seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None, num_heads_q: int | None = None,
    ) -> Any:  # fmt: skip
        """Rotates in place. With `kv`, the first argument holds only the queries."""
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = qkv.shape[1] + size("seqlen_offset", seqlen_offset)
        if max_seqlen is not None or self._cos_cached is None:
            self._update_cos_sin_cache(size("max_seqlen", max_seqlen), qkv.device, qkv.dtype)
        tables = self._cos_cached, self._sin_cached
        k_tables = tables if self.scale is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(
                qkv, *tables, *k_tables, self.interleaved, seqlen_offset, num_heads_q
            )
        q = apply_rotary_emb(qkv, *tables, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, *k_tables, self.interleaved, seqlen_offset)

    def _shares(self, device: Any) -> Tensor:
        """Each pair's place among the dims, from 0 to below 1."""
        return torch.arange(0, self.dim, 2, device=device, dtype=torch.float32) / self.dim

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        return torch.pow(self.base, self._shares(device)).reciprocal()

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        held = self._cos_cached
        fits = held is not None and (held.device, held.dtype) == (device, dtype)
        if fits and self.training and not torch.compiler.is_compiling():
            fits = not held.is_inference()  # autograd could not save it
        if fits and seqlen <= self._seq_len_cached:
            return
        # Casting the model rounds the buffer, which would spoil the angles of late positions.
        is_exact = self.inv_freq.dtype == torch.float32
        frequencies = self.inv_freq if is_exact else self._compute_inv_freq(device)
        positions = torch.arange(seqlen, device=device, dtype=torch.float32)[:, None]
        angles = positions * frequencies.to(positions.device)
        waves = torch.stack([angles.cos(), angles.sin()])
        if self.scale is not None and self.scale_base is not None:
            decay = self.scale.to(positions) ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (waves / decay).to(dtype)
            waves = waves * decay
        self._cos_cached, self._sin_cached = waves.to(dtype)
        self._seq_len_cached = seqlen
