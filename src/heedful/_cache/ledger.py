"""What the host knows of a cache whose lengths lie on a device."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from heedful._cache.contents import Contents
from heedful._spec.errors import CacheFullError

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


class Room:
    """Raises before a change that a cache has no room for. It waits only to confirm an error."""

    def __init__(self, contents: Contents) -> None:
        self._lengths, self._table = contents.lengths, contents.store.page_table
        batch, pages, data = len(contents.lengths), contents.pages, contents.k
        scarce = len(data) if pages is not None and len(data) < pages.table.numel() else None
        empty = Ledger(contents.reading.capacity, data.shape[2], scarce, [0] * batch, [()] * batch)
        # Appends to every row alike are only counted, for as long as they surely fit. So after the
        # ledger come the room that it left, and the tokens since.
        self.known = empty, 0, 0

    def admit_evenly(self, tokens: int) -> None:
        ledger, room, added = self.known
        if added + tokens <= room:
            self.known = ledger, room, added + tokens
        else:
            self.admit(lambda ledger: ledger.appended([tokens] * len(ledger.lengths)))

    def admit(self, change: Callable[[Ledger], Ledger]) -> None:
        (ledger, _, added), is_cpu = self.known, self._lengths.is_cpu
        after = change(self._read() if is_cpu else ledger.appended([added] * len(ledger.lengths)))
        # Graphs and the caller may have moved the lengths, so only the device can confirm an error.
        if after.complaint() and (complaint := (after := change(self._read())).complaint()):
            raise CacheFullError(f"the cache is full: {complaint}")
        self.known = after, 0 if is_cpu else after.room(), 0

    def _read(self) -> Ledger:
        ledger = replace(self.known[0], lengths=self._lengths.tolist())
        if ledger.pages is None or self._table is None:
            return ledger
        return replace(ledger, named=self._table.tolist()).truncated(ledger.lengths)
