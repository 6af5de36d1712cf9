"""Rotary embedding as flash-attn applies it."""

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
    return rotary_ops.rotate(Rotation(x, *tables, firsts, step, interleaved))


def rotate_each(
    x: Tensor, tables: tuple[Tensor, Tensor], positions: Tensor, interleaved: bool
) -> Tensor:
    """Rotate `[tokens, heads, dim]`, each token to a position of its own."""
    return rotate(x[:, :, None], tables, positions, 0, interleaved)[:, :, 0]
