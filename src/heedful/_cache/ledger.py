"""What the host knows of a cache whose lengths lie on a device."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

_page_names = itertools.count(-1, -1)  # real pages have the numbers from 0 up


@dataclass(frozen=True)
class Ledger:
    """Exact while every change was given in host values, and otherwise meant as a lower bound.

    `pages` is None if the pool cannot run out. Otherwise `named` holds, for each row, a name for
    each of the leading pages that it may share.
    """

    capacity: int
    page_size: int
    pages: int | None
    lengths: Sequence[int]
    named: Sequence[Sequence[int]]

    def complaint(self) -> str | None:
        """Why a cache cannot be in this state."""
        for row, length in enumerate(self.lengths):
            if length > self.capacity:
                return (
                    f"row {row} would hold {length:,} tokens, and its capacity is {self.capacity:,}"
                )
        if self.pages is not None and (needed := self._pages_in_use()) > self.pages:
            return f"it would need {needed:,} pages, and has {self.pages:,}"
        return None

    def room(self) -> int:
        """How many tokens every row can surely take."""
        room = self.capacity - max(self.lengths)
        if self.pages is None:
            return room
        pages_each = (self.pages - self._pages_in_use()) // len(self.lengths)
        return min(
            room, pages_each * self.page_size + min(-x % self.page_size for x in self.lengths)
        )

    def appended(self, counts: Sequence[int]) -> Self:
        return replace(self, lengths=[x + n for x, n in zip(self.lengths, counts, strict=True)])

    def truncated(self, limits: Sequence[int]) -> Self:
        lengths = list(map(min, self.lengths, limits))
        named = [x[: n // self.page_size] for x, n in zip(self.named, lengths, strict=True)]
        return replace(self, lengths=lengths, named=named)

    def reordered(self, rows: Sequence[int]) -> Self:
        named = self.named
        if self.pages is not None:
            named = [
                [*x, *itertools.islice(_page_names, length // self.page_size - len(x))]
                for x, length in zip(named, self.lengths, strict=True)
            ]
        return replace(
            self, lengths=[self.lengths[x] for x in rows], named=[named[x] for x in rows]
        )

    def forgotten(self) -> Self:
        return self.truncated([0] * len(self.lengths))

    def _pages_in_use(self) -> int:
        held = sum(-(-length // self.page_size) for length in self.lengths)
        return held - sum(map(len, self.named)) + len(set().union(*self.named))
