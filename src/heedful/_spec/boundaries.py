"""What packed boundaries mean when the host cannot read them, and they may be wrong.

A boundary is sound if it lies within the tokens, and is in order with every other one that does.
A sequence is faulty if one of its four boundaries is unsound, or if it exceeds a maximum length
that the call depends on. All that belongs to a faulty sequence comes out as NaN.

An unsound boundary moves to the last sound one before it, and an unsound last one to the end. So
faulty sequences cover every token that could have been theirs, and no other.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from heedful._spec.options import Tensors, Variant


class Bounds(NamedTuple):
    q: Tensor  # int64 [batch + 1], rising within the tokens
    k: Tensor
    faulty: Tensor  # boolean [batch]

    def owners(self, count: int) -> Tensor:
        """Each query token's sequence, or -1 if it has none that is sound."""
        sequences = torch.arange(self.faulty.shape[0], device=self.q.device)
        return by_token(self.q, sequences.masked_fill(self.faulty, -1), count, -1)


def screen(tensors: Tensors, variant: Variant) -> Bounds:
    """It waits for no device."""
    assert tensors.cu_seqlens_q is not None and tensors.cu_seqlens_k is not None
    q, q_faulty = screen_side(tensors.cu_seqlens_q, tensors.q.shape[0], variant.max_seqlen_q)
    k, k_faulty = screen_side(tensors.cu_seqlens_k, tensors.k.shape[0], variant.max_seqlen_k)
    return Bounds(q, k, q_faulty | k_faulty)


def faulty_tokens(boundaries: Tensor, faulty: Tensor, count: int) -> Tensor:
    """Boolean [count], for one side of `Bounds`."""
    return by_token(boundaries, faulty, count, False)


def by_token(boundaries: Tensor, values: Tensor, count: int, outside: int) -> Tensor:
    """From a value for each sequence to one for each token. The boundaries must rise."""
    tokens, edge = torch.arange(count, device=values.device), values.new_full((1,), outside)
    return torch.cat([edge, values, edge])[torch.searchsorted(boundaries, tokens, right=True)]


def screen_side(given: Tensor, tokens: int, longest: int) -> tuple[Tensor, Tensor]:
    """The boundaries to follow, and which sequences are faulty."""
    given = given.long()
    in_range = (given >= 0) & (given <= tokens)
    highest_so_far = torch.where(in_range, given, 0).cummax(0).values
    lowest_to_come = torch.where(in_range, given, tokens).flip(0).cummin(0).values.flip(0)
    sound = (given == highest_so_far) & (given == lowest_to_come)
    is_last = torch.arange(given.shape[0], device=given.device) == given.shape[0] - 1
    safe = torch.where(sound, given, is_last * tokens).cummax(0).values
    return safe, ~(sound[:-1] & sound[1:]) | (safe.diff() > longest)
