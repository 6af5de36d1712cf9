"""Rotary embedding in PyTorch operations. It mirrors `_backends/triton/kernels/rotary.py`."""

from typing import NamedTuple

import torch
from torch import Tensor


class Rotation(NamedTuple):
    """Token `t` of `[batch, heads, tokens, dim]` goes to position `firsts + t * step`.

    If the tables lack that position, the token's rotated dims are NaN.
    """

    x: Tensor
    cos: Tensor  # [positions, pairs]
    sin: Tensor
    firsts: Tensor  # [batch]
    step: int
    interleaved: bool


def rotate(rotation: Rotation) -> Tensor:
    x, cos, sin, firsts, step, interleaved = rotation
    positions = firsts[:, None] + torch.arange(x.shape[2], device=x.device) * step
    nearest = positions.clamp(0, len(cos) - 1)
    wide = torch.promote_types(x.dtype, torch.float32)
    cos, sin = (table[nearest][:, None].to(wide) for table in (cos, sin))
    cos = cos.masked_fill((nearest != positions)[:, None, :, None], torch.nan)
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
