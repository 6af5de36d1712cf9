"""What a forward pass leaves for the backward one, and what that is asked for and returns."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from heedful._spec.options import Tensors
from heedful._spec.problem import output_layout

PLANES = 3  # of the statistics


class Wanted(NamedTuple):
    q: bool = False
    k: bool = False
    v: bool = False
    mask: bool = False
    alibi: bool = False
    sinks: bool = False
    tables: bool = False


class Gradients(NamedTuple):
    q: Tensor | None = None
    k: Tensor | None = None
    v: Tensor | None = None
    mask: Tensor | None = None
    alibi: Tensor | None = None
    sinks: Tensor | None = None
    tables: Tensor | None = None


class Request(NamedTuple):
    wanted: Wanted
    deterministic: bool = False
    merged: bool = False  # whether the results cover more keys than the call holds


class Results(NamedTuple):
    """A forward pass's results, with the gradients that flow into them.

    `statistics` stacks three tensors shaped like `lse`: `lse`, then `row_max` and `log_sum`, by
    which a kernel's score s has the weight 2 ** ((s - row_max) * gain - log_sum). `lse` alone would
    do but for rounding, which erases the sum beside a large score.

    `remainder` is what the kernels' rounding dropped from `out`.
    """

    seed: Tensor | None
    out: Tensor
    statistics: Tensor
    remainder: Tensor | None
    d_out: Tensor
    d_lse: Tensor | None


def statistics_of(lse: Tensor) -> Tensor:
    """For results of which only `lse` is known."""
    log_sum = torch.where(lse == -math.inf, math.inf, lse / math.log(2))
    return torch.stack([lse, torch.zeros_like(lse), log_sum])


def has_remainder(x: Tensor) -> bool:
    return x.itemsize == 2


def empty_remainder(out: Tensor) -> Tensor:
    """An operator's result cannot be None, so for a wide dtype it has no entries."""
    if has_remainder(out):
        return out.new_empty_strided(out.shape, out.stride(), dtype=torch.int8)
    return out.new_empty((*out.shape[:-1], 0), dtype=torch.int8)


def sources(tensors: Tensors) -> Gradients:
    """The tensors that have gradients."""
    return Gradients(*tensors.qkv, tensors.mask, tensors.alibi, tensors.sinks, tensors.tables)


def empty_gradient(x: Tensor) -> Tensor:
    """For q, k or v, with heads and tokens in their order."""
    return x.new_empty_strided(*output_layout(x, x.shape[-1]))


def sinks_gradient(sinks: Tensor, lse: Tensor, delta: Tensor) -> Tensor:
    """`delta` is each row's product of `out` and its gradient, less the gradient of `lse`."""
    shares = (sinks[:, None] - lse).exp().masked_fill(lse == -math.inf, 0)
    return -(shares * delta).sum_to_size(len(sinks), 1)[:, 0].to(sinks.dtype)
