"""A cache's tensors, and the changes that move or drop its rows' tokens."""

import functools
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from heedful._cache import centres, formats
from heedful._cache.pages import Pages
from heedful._cache.store import find_faults, read_tokens
from heedful._cache.turns import Undo, save
from heedful._spec.kv_source import HAD_OVERFLOWED, HELD, VOID, Reading, Rows, Store


class Contents(NamedTuple):
    k: Tensor
    v: Tensor
    lengths: Tensor
    overflowed: Tensor
    store: Store  # which has those two as well
    reading: Reading
    pages: Pages | None = None  # if the cache hands them out

    @classmethod
    def allocate(
        cls, batch: int, heads: int, reading: Reading, dtype: torch.dtype, device: Any,
        page_size: int | None = None, page_count: int | None = None,
    ) -> Self:  # fmt: skip
        shape, pages = (batch, heads, reading.capacity), None
        # Outside inference mode, so that the cache can be changed both inside and outside it.
        with torch.inference_mode(False):
            lengths = torch.zeros(batch, dtype=torch.int32, device=device)
            if page_size is not None:
                pages = Pages.allocate(lengths, -(-reading.capacity // page_size), page_count)
                shape = (len(pages.free), heads, page_size)
            keys, values = (
                formats.allocate(shape, dim, name, dtype, lengths.device)
                for name, dim in reading.sides
            )
        return cls.around(keys, values, lengths, reading, dtype, pages and pages.table, pages)

    @classmethod
    def around(
        cls, keys: Rows, values: Rows, lengths: Tensor, reading: Reading, dtype: torch.dtype,
        page_table: Tensor | None = None, pages: Pages | None = None,
    ) -> Self:  # fmt: skip
        batch, heads, table = len(lengths), keys.data.shape[1], None
        with torch.inference_mode(False):
            overflowed = torch.zeros(batch, dtype=torch.bool, device=lengths.device)
            (name, dim), _ = reading.sides
            if name is not None and not formats.FORMATS[name].is_static:
                table = centres.allocate(batch, heads, dim, dtype, lengths.device)
        scales = keys.scales, keys.offsets, values.scales, values.offsets
        store = Store(*scales, lengths, page_table, overflowed, table)
        return cls(keys.data, values.data, lengths, overflowed, store, reading, pages)

    def by_name(self) -> dict[str, Tensor | None]:
        pool = dict.fromkeys(("free", "free_count")) if self.pages is None else self.pages._asdict()
        held = {name: getattr(self.store, name) for name in HELD}
        return {
            "k": self.k,
            "v": self.v,
            **held,
            "free": pool["free"],
            "free_count": pool["free_count"],
        }

    def in_tensors(self, named: dict[str, Any]) -> Self:
        """The same, in tensors like those of `by_name`."""
        store = Store(*(named[name] for name in HELD))
        pages = self.pages and Pages(named["page_table"], named["free"], named["free_count"])
        books = named["lengths"], named["overflowed"]
        return type(self)(named["k"], named["v"], *books, store, self.reading, pages)

    def by_token(self) -> list[Tensor]:
        """The tensors that have an entry for each token. A Vulkan device holds its own."""
        sides = () if self.k.device != self.lengths.device else self.store.sides(self.k, self.v)
        if sides and self.reading.k_format and formats.FORMATS[self.reading.k_format].is_static:
            return [self.k, self.v]
        return [x for rows in sides for x in rows if x is not None]

    def dequantize(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        store, reading, device = self.store, self.reading, self.k.device
        sequences = torch.arange(len(self.lengths), device=device)
        tokens = torch.arange(reading.capacity, device=device).expand(len(sequences), -1)
        dead = (tokens >= self.lengths[:, None])[:, None, :, None]
        faulty = find_faults(self.k, store._replace(overflowed=None), reading, dead)
        sides = zip(store.sides(self.k, self.v), reading.sides, (store.centres, None), strict=True)
        k, v = (
            read_tokens(rows, *form, table, store, sequences, tokens, dtype)
            .masked_fill(dead, 0)
            .masked_fill_(faulty[:, None, None, None], torch.nan)
            .contiguous()
            for rows, form, table in sides
        )
        if reading.latent:
            k = reading.join_latent(k, v)
            v = k[..., : reading.v_dim]
        return k, v

    def cut(self, undo: Undo, limits: Tensor) -> None:
        self.save_books(undo)
        self.overflowed.copy_((self.overflowed & (limits > self.lengths)) | (limits < 0))
        self.lengths.copy_(self.lengths.minimum(limits.clamp(min=0)))
        self._settle(undo, self.by_token())

    def empty(self, undo: Undo, row: int | None) -> None:
        self.save_books(undo)
        for x in (self.lengths, self.overflowed):
            (x if row is None else x[row]).zero_()
        self._settle(undo, self.by_token())

    def move(self, undo: Undo, target: int | None, source: Any, lost: Tensor | None) -> None:
        """One row `source` to row `target`, or a tensor of sources to all rows."""
        self.save_books(undo)
        by_row = self.by_token() if self.pages is None else [self.pages.table]
        for x in (self.lengths, self.overflowed, self.store.centres, *by_row):
            if x is not None:
                _copy_rows(undo, x, target, source)
        if lost is not None:
            self.overflowed.logical_or_(lost)
            self.lengths.masked_fill_(lost, 0)
        self._settle(undo, self.by_token())

    def save_books(self, undo: Undo) -> None:
        for x in (self.lengths, self.overflowed, *(self.pages or ())):
            save(undo, x)

    def take_back(self, receipt: Tensor, next_receipt: Tensor) -> None:
        """Undo the append that filled in the receipt, if it came so far."""
        states, lengths, *_ = receipt.unbind(1)
        self.lengths.copy_(torch.where(states == VOID, self.lengths, lengths))
        self.overflowed.logical_and_((states == VOID) | (states == HAD_OVERFLOWED))
        self._settle(None, [])
        receipt.fill_(VOID)
        next_receipt.fill_(VOID)

    def _settle(self, undo: Undo, pools: list[Tensor]) -> None:
        if self.pages is not None:
            self.pages.settle(self.lengths, self.overflowed, pools, self.k.shape[2], undo)


def _copy_rows(undo: Undo, x: Tensor, target: int | None, source: Any) -> None:
    if target is not None:
        save(undo, x, target)
        x[target] = x[source]
    elif undo is None:
        x.copy_(x.index_select(0, source))
    else:
        undo.append(functools.partial(x.copy_, old := x.clone()))
        torch.index_select(old, 0, source, out=x)
