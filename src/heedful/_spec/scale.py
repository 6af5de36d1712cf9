"""A scale that is a tensor. Kernels take a number, so the tensor goes into the queries."""

import torch
from torch import Tensor

from heedful._spec.options import FLOATS, tensor

# The bits of a float32 that each 16-bit dtype holds.
_LEADING_BITS = {torch.bfloat16: -(2**16), torch.float16: -(2**13)}


def check_scale(scale: Tensor) -> Tensor:
    if tensor("scale", scale).numel() != 1:
        raise ValueError(f"scale: expected one number, found shape {list(scale.shape)}")
    if scale.is_complex() or scale.dtype == torch.bool:
        raise TypeError(f"scale: expected a real number, found {scale.dtype}")
    return scale.reshape(())


def fold_scale(q: Tensor, k: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Queries and keys whose plain products are the scaled ones.

    Rounding scaled queries to 16 bits would add an error that grows with the scores. So they are
    cut into a leading and a trailing part, side by side, which meet the keys twice over.
    """
    if not scale.is_cpu and scale.device != q.device:
        raise ValueError(f"scale: expected device {q.device} or cpu, found {scale.device}")
    if q.dtype not in FLOATS or q.dim() < 2 or q.shape[-1:] != k.shape[-1:]:
        return q, k  # for the call's own checks to refuse
    if q.dtype not in _LEADING_BITS:
        return q * scale, k
    scaled = q.float() * scale
    # By a mask, since compilers drop a cast to 16 bits and back.
    leading = (scaled.detach().view(torch.int32) & _LEADING_BITS[q.dtype]).view(torch.float32)
    return _join(leading.to(q.dtype), (scaled - leading).to(q.dtype), q), _join(k, k, k)


def _join(first: Tensor, second: Tensor, like: Tensor) -> Tensor:
    """With heads and tokens in the order of `like`, which the output follows."""
    if like.dim() == 4 and like.stride(1) < like.stride(2):
        return torch.cat([first.transpose(1, 2), second.transpose(1, 2)], -1).transpose(1, 2)
    return torch.cat([first, second], -1)
