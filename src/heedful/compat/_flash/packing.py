"""Packed sequences as flash-attn describes them: boundaries, and how much of each is in use."""

from typing import NamedTuple

import torch
from torch import Tensor

from heedful._cache.store import check_range
from heedful._ops.value_checks import is_readable
from heedful._spec.boundaries import screen_side
from heedful._spec.cache_problem import check_index
from heedful._spec.options import Tensors, Variant, tensor
from heedful._spec.problem import check_boundaries
from heedful.compat._flash.arguments import size

PARTS = 3  # of a sequence that has unused tokens


class Packing(NamedTuple):
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int


class Places(NamedTuple):
    """Where each packed token belongs."""

    items: Tensor  # its sequence, or the nearest
    offsets: Tensor  # from the start of that
    inside: Tensor  # whether it is in a sequence
    faulty: Tensor  # [batch]: the sequences whose boundaries are wrong


def packing_of(cu_q: Tensor, cu_k: Tensor, longest_q: object, longest_k: object) -> Packing:
    return Packing(cu_q, cu_k, size("max_seqlen_q", longest_q), size("max_seqlen_k", longest_k))


def count_sequences(name: str, boundaries: Tensor | None, like: Tensor) -> int:
    if (given := tensor(name, boundaries)).dim() != 1 or given.shape[0] == 0:
        raise ValueError(f"{name}: expected shape [batch + 1], found {list(given.shape)}")
    return check_index(name, given, given.shape, like).shape[0] - 1


def can_check(x: Tensor) -> bool:
    return not torch.compiler.is_compiling() and is_readable(x)


def check_queries(q: Tensor, boundaries: Tensor, longest: int) -> None:
    if can_check(boundaries):
        check_boundaries(Tensors(q, q, q, cu_seqlens_q=boundaries), Variant(max_seqlen_q=longest))


def places_of(name: str, boundaries: Tensor, x: Tensor) -> Places:
    """Of the tokens of `x`. Wrong boundaries raise where they can be read."""
    batch, tokens = count_sequences(name, boundaries, x), x.shape[0]
    if batch == 0:
        raise ValueError(f"{name}: expected at least one sequence, found none")
    if can_check(boundaries):
        check_range(name, boundaries, 0, tokens)
        check_range(f"{name}'s steps", boundaries.diff(), 0, tokens)
    bounds, faulty = screen_side(boundaries, tokens, tokens)
    numbers = torch.arange(tokens, device=x.device)
    items = torch.searchsorted(bounds, numbers, right=True) - 1
    nearest = items.clamp(0, batch - 1)
    return Places(nearest, numbers - bounds[nearest], nearest == items, faulty)


def in_use(
    packing: Packing, q: Tensor, k: Tensor, used_q: Tensor | None, used_k: Tensor | None,
    leftpad_k: Tensor | None = None,
) -> Packing:  # fmt: skip
    """Each sequence becomes three, so that nothing is copied and the unused tokens meet no other.

    They are its used tokens, its unused queries with no keys, and its unused keys with no queries.
    """
    if used_q is None and used_k is None and leftpad_k is None:
        return packing
    batch = count_sequences("cu_seqlens_q", packing.cu_seqlens_q, q)
    cu_q = packing.cu_seqlens_q
    cu_k = check_index("cu_seqlens_k", packing.cu_seqlens_k, (batch + 1,), q)
    q_stops = _advanced("seqused_q", cu_q, used_q, cu_q[1:])
    k_stops = _advanced("seqused_k", cu_k, used_k, cu_k[1:])
    k_starts = _advanced("leftpad_k", cu_k, leftpad_k, cu_k[:-1])
    q_parts = torch.stack([cu_q[:-1], q_stops, cu_q[1:]], 1).flatten()
    k_parts = torch.stack([k_starts, k_stops, k_stops], 1).flatten()
    return Packing(
        torch.cat([q_parts, cu_q[-1:]]),
        torch.cat([k_parts, cu_k[-1:]]),
        packing.max_seqlen_q if used_q is None else q.shape[0],
        packing.max_seqlen_k if used_k is None and leftpad_k is None else k.shape[0],
    )


def _advanced(name: str, boundaries: Tensor, steps: Tensor | None, otherwise: Tensor) -> Tensor:
    if steps is None:
        return otherwise
    steps = check_index(name, steps, otherwise.shape, boundaries)
    if can_check(steps):
        for item in ((steps < 0) | (steps > boundaries.diff())).nonzero()[:1, 0].tolist():
            raise ValueError(
                f"{name}: expected 0 to {int(boundaries.diff()[item])}, the length of "
                f"sequence {item}, found {int(steps[item])}"
            )
    return (boundaries[:-1] + steps).to(boundaries.dtype)
