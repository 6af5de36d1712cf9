"""Cases that bring their own inputs, calls and reference, so that one routine checks them all."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, Literal, NamedTuple, Self

import torch
from torch import Tensor

from heedful._tools.bench.cases import Sizes
from heedful._tools.bench.contenders import Call

Passes = Literal["forward", "backward", "training"]  # training is both passes
FORWARD_PASSES = {"forward": 1, "backward": 2.5, "training": 3.5}  # what each counts as
CHECKED_ROWS = 64
CHECKED_SEQUENCES = 8


class Trial(NamedTuple):
    """A workload's inputs, and what to do with them. Its work is that of the forward pass."""

    leaves: Sequence[Tensor]  # the inputs that get gradients
    call_of: Callable[[str], Call]  # by provider; `NotImplementedError` if it has no such call
    checked: tuple[Tensor, ...]  # indexes the part of an output that is checked
    expected: Callable[[Sequence[Tensor], torch.dtype], Tensor]  # that part, from such leaves
    backend: Callable[[], str]
    flops: int
    bytes: int
    exact_call_of: Callable[[str], Call] | None = None  # is checked in place of a random call
    judge: Callable[[Tensor, Tensor], tuple[float, float]] | None = None  # ours, if it is not exact


@dataclass(frozen=True)
class Workload(Sizes, ABC):
    _: KW_ONLY
    passes: Passes = "forward"
    dtype: str | None = None  # on a GPU, if it is not the usual one
    by_clock: ClassVar[bool] = False  # whether it is also timed with the host's share

    @property
    def backward(self) -> bool:
        return self.passes != "forward"

    @property
    def decoding(self) -> bool:
        return False

    @property
    def q_len(self) -> int:
        return self.length

    @property
    @abstractmethod
    def variant(self) -> str: ...

    @abstractmethod
    def reduced(self) -> Self:
        """A version that two CPU cores finish in a fraction of a second."""

    @abstractmethod
    def trial(self, device: torch.device, dtype: torch.dtype) -> Trial: ...

    def plain(self) -> "Workload":
        """What the provider `plain` runs: ours, without the feature that this case measures."""
        return self


def spread(size: int, count: int, device: torch.device) -> Tensor:
    """At most `count` evenly spaced indices, with the first and the last."""
    return torch.linspace(0, size - 1, min(count, size), device=device).round().long()


def sample_of(q: Tensor) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
    """The sequences and rows to check of a dense call, and the index of both, with every head."""
    items = spread(q.shape[0], CHECKED_SEQUENCES, q.device)
    rows = spread(q.shape[2], CHECKED_ROWS, q.device)
    heads = torch.arange(q.shape[1], device=q.device)
    return items, rows, (items[:, None, None], heads[:, None], rows)


def tokens_first(
    batch: int, heads: int, length: int, dim: int, device: torch.device, dtype: torch.dtype
) -> Tensor:
    """Random `[batch, heads, length, dim]`, stored as a model's projection leaves it."""
    return torch.randn(batch, length, heads, dim, device=device, dtype=dtype).transpose(1, 2)


def no_such_call(provider: str, what: str) -> NotImplementedError:
    return NotImplementedError(f"{provider} is not asked for {what}")
