"""Rotary embedding as flash-attn's cache call applies it."""

import torch
from torch import Tensor

from heedful._core.call import tensor
from heedful._core.problem import FLOATS, check_device, check_dtype, check_shape


def check_tables(
    cos: Tensor | None, sin: Tensor | None, q: Tensor, capacity: int
) -> tuple[Tensor, Tensor]:
    cos, sin = tensor("rotary_cos", cos), tensor("rotary_sin", sin)
    if cos.dim() != 2 or len(cos) < capacity or 2 * cos.shape[1] > q.shape[3]:
        raise ValueError(
            f"rotary_cos: expected [{capacity} positions or more, up to {q.shape[3] // 2} pairs], "
            f"found shape {list(cos.shape)}"
        )
    for name, x in (("rotary_cos", cos), ("rotary_sin", sin)):
        check_shape(name, x, [cos.shape])
        check_dtype(name, x, FLOATS)
        check_device(name, x, q.device)
    return cos, sin


def rotate(
    x: Tensor, tables: tuple[Tensor, Tensor], firsts: Tensor, step: int, interleaved: bool
) -> Tensor:
    """Rotate token `t` of `[batch, heads, tokens, dim]` to position `firsts + t * step`."""
    positions = firsts[:, None] + torch.arange(x.shape[2], device=x.device) * step
    positions = positions.clamp(0, len(tables[0]) - 1)
    wide = torch.promote_types(x.dtype, torch.float32)
    cos, sin = (table[positions][:, None].to(wide) for table in tables)
    pairs = cos.shape[3]
    if interleaved:
        sides = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    else:
        sides = slice(0, pairs), slice(pairs, 2 * pairs)
    first, second = (x[..., side] for side in sides)
    rotated = x.clone()
    rotated[..., sides[0]] = torch.addcmul(first * cos, second, sin, value=-1)
    rotated[..., sides[1]] = torch.addcmul(first * sin, second, cos)
    return rotated
