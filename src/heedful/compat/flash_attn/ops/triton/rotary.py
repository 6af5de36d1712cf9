"""Rotary embedding outside autograd's graph."""

import torch
from torch import Tensor

from heedful._cache.store import check_range
from heedful._spec.cache_problem import check_index
from heedful._spec.options import tensor
from heedful.compat import _rotary
from heedful.compat._flash.arguments import size, switch
from heedful.compat._flash.packing import can_check, places_of
from heedful.compat._layout import heads_first

__all__ = ["apply_rotary"]


@torch.no_grad()
def apply_rotary(
    x: Tensor, cos: Tensor, sin: Tensor, seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None, max_seqlen: int | None = None, interleaved: bool = False,
    inplace: bool = False, conjugate: bool = False,
) -> Tensor:  # fmt: skip
    """Turn token `t` of each sequence to position `seqlen_offsets + t`, or back if `conjugate`.

    `x` is `[batch, tokens, heads, dim]`, or with `cu_seqlens`, `[tokens, heads, dim]`. The tables
    are `[positions, pairs]`, and the dims past the pairs stay. `max_seqlen` is not needed.
    """
    rotated = _rotate(x, cos, sin, seqlen_offsets, cu_seqlens, interleaved, conjugate)
    if not switch("inplace", inplace):
        return rotated
    # Callers write their own autograd functions around it, and count on an unchanged version.
    (x if torch.compiler.is_compiling() else x.data).copy_(rotated)
    return x


def _rotate(
    x: Tensor, cos: Tensor, sin: Tensor, seqlen_offsets: int | Tensor, cu_seqlens: Tensor | None,
    interleaved: bool, conjugate: bool,
) -> Tensor:  # fmt: skip
    cos, sin = (y.detach() for y in _rotary.check_tables(cos, sin, tensor("x", x), 1, prefix=""))
    tables = cos.contiguous(), (-sin if switch("conjugate", conjugate) else sin).contiguous()
    interleaved = switch("interleaved", interleaved)
    if cu_seqlens is None:
        by_head = heads_first("x", x)
        firsts = _firsts(seqlen_offsets, x, x.shape[0])
        if isinstance(seqlen_offsets, int):
            _rotary.check_tables(cos, sin, x, seqlen_offsets + x.shape[1], prefix="")
        elif can_check(firsts):
            check_range("seqlen_offsets", firsts, 0, len(cos) - x.shape[1])
        return _rotary.rotate(by_head, tables, firsts, 1, interleaved).transpose(1, 2)
    if x.dim() != 3:
        raise ValueError(f"x: expected [tokens, heads, dim], found shape {list(x.shape)}")
    items, offsets, inside, faulty = places_of("cu_seqlens", cu_seqlens, x)
    positions = (_firsts(seqlen_offsets, x, faulty.shape[0])[items] + offsets) * inside
    if can_check(positions):
        check_range("the tokens' positions in cos", positions, 0, len(cos) - 1)
    positions = positions.masked_fill(faulty[items], -1)  # gives NaN
    rotated = _rotary.rotate_each(x, tables, positions, interleaved)
    return torch.where(inside[:, None, None], rotated, x)


def _firsts(offsets: int | Tensor, x: Tensor, batch: int) -> Tensor:
    if isinstance(offsets, Tensor) and offsets.dim() > 0:
        return check_index("seqlen_offsets", offsets, (batch,), x)
    return x.new_full((batch,), size("seqlen_offsets", offsets), dtype=torch.int32)
