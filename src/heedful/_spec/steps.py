"""A packed step: which tokens are whose, when the host cannot read boundaries and rows.

A sequence is faulty if `boundaries` says so, if its row is out of range, or if another sequence
names that row too. A sequence without tokens is idle, and its row may be anything.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from heedful._spec.boundaries import by_token, screen_side
from heedful._spec.kv_source import Store


class Step(Protocol):
    """A screened step, as it tells its two calls about a cache."""

    def for_append(self, store: Store) -> Store:
        """Its sequences are the cache's rows. That of a faulty sequence loses its tokens."""

    def for_attention(self, store: Store) -> Store:
        """After any append. A faulty or idle sequence has no keys."""


class ScreenedStep(NamedTuple):
    boundaries: Tensor  # [batch + 1], rising within the tokens
    rows: Tensor  # [batch]; one past the cache's last row where a sequence has none
    faulty: Tensor
    tokens: int

    def for_append(self, store: Store) -> Store:
        assert store.lengths is not None
        boundaries, rows, faulty, tokens = self
        zeros = rows.new_zeros(store.lengths.shape[0] + 1)
        counts = zeros.index_put((rows,), boundaries.diff().masked_fill(faulty, -1))
        starts = zeros.index_put((rows,), boundaries[:-1].masked_fill(faulty, 0))
        owners = by_token(boundaries, rows.masked_fill(faulty, -1), tokens, -1)
        return store._replace(counts=counts[:-1], token_starts=starts[:-1], owners=owners)

    def for_attention(self, store: Store) -> Store:
        assert store.lengths is not None and store.overflowed is not None
        items = self.rows.clamp(max=store.lengths.shape[0] - 1)
        return store._replace(
            lengths=store.lengths[items].masked_fill(self.faulty | (items != self.rows), 0),
            overflowed=store.overflowed[items] | self.faulty,
            items=items,
            counts=self.boundaries.diff(),
            token_starts=self.boundaries,
        )


def screen_step(
    given: Tensor, rows: Tensor | None, tokens: int, longest: int, row_count: int
) -> Step:
    """It waits for no device. Without `rows`, each sequence has the row of its own number."""
    if rows is None:
        rows = torch.arange(given.shape[0] - 1, device=given.device)
    boundaries, faulty = screen_side(given, tokens, longest)
    is_active = (boundaries.diff() > 0) | faulty
    has_row = is_active & (rows >= 0) & (rows < row_count)
    rows = torch.where(has_row, rows.long(), row_count)
    uses = rows.new_zeros(row_count + 1).index_add(0, rows, torch.ones_like(rows))
    faulty = faulty | (is_active & (~has_row | (uses[rows] > 1)))
    return ScreenedStep(boundaries, rows, faulty, tokens)


def counts_by_row(boundaries: Sequence[int], rows: Sequence[int], row_count: int) -> list[int]:
    """For numbers on the host, of which the boundaries are checked already."""
    counts = [0] * row_count
    for row, start, stop in zip(rows, boundaries, boundaries[1:], strict=False):
        if start == stop:
            continue
        if not 0 <= row < row_count:
            raise ValueError(f"rows: expected values from 0 to {row_count - 1}, found {row}")
        if counts[row]:
            raise ValueError(f"rows: expected each row at most once, found {row} twice")
        counts[row] = stop - start
    return counts
