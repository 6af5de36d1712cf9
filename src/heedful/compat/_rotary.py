"""Rotary embedding as flash-attn's cache call applies it."""

from torch import Tensor

from heedful._ops import rotary_ops
from heedful._spec.options import FLOATS, tensor
from heedful._spec.problem import check_device, check_dtype, check_shape
from heedful._spec.rotary import Rotation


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
    return rotary_ops.rotate(Rotation(x, *tables, firsts, step, interleaved))
