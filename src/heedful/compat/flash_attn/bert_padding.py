"""From padded batches to packed sequences and back. Everything here is differentiable."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`, with zeros for the padding."""
    tokens = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return torch.unflatten(tokens, 0, (batch, seqlen))


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Any, ...]:
    """`(tokens, indices, cu_seqlens, max_seqlen, seqused)`.

    The tokens of `unused_mask` are kept too, but `seqused` does not count them.
    """
    used = attention_mask != 0
    kept = used if unused_mask is None else used | (unused_mask != 0)
    packed = _pack("attention_mask", hidden_states, kept, kept.sum(-1))
    return *packed, used.sum(-1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Any, ...]:
    """`(tokens, indices, cu_seqlens, max_seqlen)`. A row lists its samples' lengths, then zeros."""
    lengths = attention_mask_in_length
    kept = torch.arange(lengths.shape[-1], device=lengths.device) < lengths.sum(-1, keepdim=True)
    return _pack("attention_mask_in_length", hidden_states, kept, lengths[lengths != 0])


def _pack(name: str, states: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Any, ...]:
    if kept.shape != states.shape[:2]:
        raise ValueError(
            f"{name}: expected shape {list(states.shape[:2])}, found {list(kept.shape)}"
        )
    indices = kept.flatten().nonzero()[:, 0]
    boundaries = functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    longest = boundaries.diff(prepend=boundaries[:1]).max().item()
    return index_first_axis(states.flatten(0, 1), indices), indices, boundaries, longest
