"""Rotary embedding as flash-attn applies it."""

from typing import Any

import torch
from torch import Tensor

from heedful._ops import rotary_ops
from heedful._spec.options import FLOATS, tensor
from heedful._spec.problem import check_device, check_dtype, check_shape
from heedful._spec.rotary import Rotation


def check_tables(
    cos: Tensor | None, sin: Tensor | None, q: Tensor, capacity: int, prefix: str = "rotary_"
) -> tuple[Tensor, Tensor]:
    cos, sin = tensor(prefix + "cos", cos), tensor(prefix + "sin", sin)
    if cos.dim() != 2 or cos.shape[0] < capacity or 2 * cos.shape[1] > q.shape[-1]:
        raise ValueError(
            f"{prefix}cos: expected [{capacity} positions or more, up to {q.shape[-1] // 2} "
            f"pairs], found shape {list(cos.shape)}"
        )
    for name, x in ((prefix + "cos", cos), (prefix + "sin", sin)):
        check_shape(name, x, [cos.shape])
        check_dtype(name, x, FLOATS)
        check_device(name, x, q.device)
    return cos, sin


def rotate(
    x: Tensor, tables: tuple[Tensor, Tensor], firsts: Tensor, step: int, interleaved: bool
) -> Tensor:
    """Rotate token `t` of `[batch, heads, tokens, dim]` to position `firsts + t * step`."""
    if x.requires_grad and torch.is_grad_enabled() and not torch.compiler.is_compiling():
        return _Rotate.apply(x, *tables, firsts, step, interleaved)  # type: ignore[no-any-return]
    return rotary_ops.rotate(Rotation(x, *tables, firsts, step, interleaved))


def rotate_each(
    x: Tensor, tables: tuple[Tensor, Tensor], positions: Tensor, interleaved: bool
) -> Tensor:
    """Rotate `[tokens, heads, dim]`, each token to a position of its own."""
    return rotate(x[:, :, None], tables, positions, 0, interleaved)[:, :, 0]


class _Rotate(torch.autograd.Function):
    """The gradient is the rotation back, so the kernel serves both passes."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        rotation = Rotation(*arguments)
        ctx.save_for_backward(rotation.cos, rotation.sin, rotation.firsts)
        ctx.others = rotation.step, rotation.interleaved
        return rotary_ops.rotate(rotation)

    @staticmethod
    def backward(ctx: Any, d_rotated: Tensor) -> Any:
        cos, sin, firsts = ctx.saved_tensors
        return rotate(d_rotated, (cos, -sin), firsts, *ctx.others), None, None, None, None, None
