"""A paged cache's books, kept on its device so that no change of them waits for it.

A row's table lists the pages that hold its tokens, then -1. Rows may share full pages. A partly
filled page belongs to one row, so an append never writes to what another row reads.
"""

from collections.abc import Iterable
from typing import NamedTuple, Self

import torch
from torch import Tensor

from heedful._cache.turns import Undo, save


class Pages(NamedTuple):
    table: Tensor  # [batch, pages of a row]
    free: Tensor  # a stack
    free_count: Tensor

    @classmethod
    def allocate(cls, lengths: Tensor, width: int, count: int | None) -> Self:
        """By default, so many that every row can be full."""
        count = len(lengths) * width if count is None else count
        free = torch.arange(count, dtype=torch.int32, device=lengths.device)
        return cls(free.new_full((len(lengths), width), -1), free, free.new_full((), count))

    def settle(
        self, lengths: Tensor, overflowed: Tensor, pools: Iterable[Tensor], page_size: int,
        undo: Undo,
    ) -> None:  # fmt: skip
        """Restore the rules after rows were cut or copied, and free the pages that none uses.

        A row that needs a page when none is free loses its partly filled one, and is flagged.
        """
        table, free, free_count = self
        pages, (batch, width) = len(free), table.shape
        rows, places = (torch.arange(n, device=table.device) for n in (batch, width))
        whole = (lengths // page_size).long()
        is_full = places < whole[:, None]
        last = table[rows, whole.clamp(0, width - 1)].long()
        # Entry `pages` of the next two takes what belongs to no page.
        last = torch.where((lengths % page_size > 0) & (last >= 0), last, pages)
        in_full_use = rows.new_zeros(pages + 1, dtype=torch.bool)
        in_full_use.index_fill_(0, torch.where(is_full, table, pages).long().flatten(), True)
        keeper = rows.new_full((pages + 1,), batch).scatter_reduce_(0, last, rows, "amin")
        in_use = (in_full_use | (keeper < batch))[:pages]
        free_first = in_use.to(torch.uint8).argsort(stable=True)
        available = pages - in_use.sum()

        wants = (last < pages) & (in_full_use[last] | (keeper[last] != rows))
        turn = wants.cumsum(0)
        gets = wants & (turn <= available)
        # The other rows copy a page that is in use onto itself.
        source = torch.where(gets, last, free_first[-1:])
        target = torch.where(
            gets, free_first[(available - turn).clamp(0, pages - 1)], free_first[-1:]
        )
        for pool in pools:
            save(undo, pool, target)
            pool[target] = pool[source]

        refused = wants & ~gets
        last = torch.where(gets, target, last).masked_fill(refused | (last == pages), -1)
        # An exported `copy_` may give its target the source's dtype.
        partial = torch.where(places == whole[:, None], last[:, None], -1)
        table.copy_(torch.where(is_full, table, partial.int()))
        lengths -= lengths % page_size * refused
        overflowed |= refused
        free.copy_(free_first.int())
        free_count.copy_((available - gets.sum()).int())
