"""A cache as flat records that an operator can take, and where its tokens lie."""

from typing import NamedTuple

import torch
from torch import Tensor

from heedful._core import centres
from heedful._core.formats import Rows, dequantize
from heedful._core.host import is_free_to_read


class Store(NamedTuple):
    """What goes with a cache's two data tensors, which travel as a call's `k` and `v`."""

    k_scales: Tensor | None = None
    k_offsets: Tensor | None = None
    v_scales: Tensor | None = None
    v_offsets: Tensor | None = None
    lengths: Tensor | None = None  # [batch]; without them every slot is live
    page_table: Tensor | None = None  # [items, pages of an item]
    # [batch]: the sequences that lost a token. With it, an append advances the lengths.
    overflowed: Tensor | None = None
    centres: Tensor | None = None  # [items, heads, entries, dim], as `_core.centres` says
    items: Tensor | None = None  # [batch]: each sequence's item, if that is not its own number
    starts: Tensor | None = None  # [batch]: the first live slot
    counts: Tensor | None = None  # [batch]: how many of the new tokens or queries are real

    def sides(self, k: Tensor, v: Tensor) -> tuple[Rows, Rows]:
        return Rows(k, self.k_scales, self.k_offsets), Rows(v, self.v_scales, self.v_offsets)


# The fields that belong to a cache. The others belong to one call.
HELD = Store._fields[: Store._fields.index("items")]


class Reading(NamedTuple):
    """What a store holds, and how to read it."""

    capacity: int
    dim: int
    v_dim: int
    k_format: str | None = None  # names in `FORMATS`
    v_format: str | None = None
    added: int = 0  # to every length
    least_length: int = 0  # before that
    invariant: bool = False
    splits: int = 0  # above 0, the keys are cut into so many parts
    # Return the parts in place of `lse`: [batch, splits, heads, (sums, top score, total weight)].
    keeps_parts: bool = False

    @property
    def sides(self) -> tuple[tuple[str | None, int], tuple[str | None, int]]:
        return (self.k_format, self.dim), (self.v_format, self.v_dim)


class Addition(NamedTuple):
    """New tokens, which go after the lengths."""

    k: Tensor
    v: Tensor
    free: Tensor | None = None  # a stack of pages, if the cache hands them out
    free_count: Tensor | None = None
    # int64 [batch, RECEIPT_COLUMNS]. An append fills in the first before it changes a length, and
    # marks the second as VOID, so the first tells what to undo however early a call has failed.
    receipt: Tensor | None = None
    next_receipt: Tensor | None = None


TOKENS_AND_PAGES = Addition._fields.index("receipt")  # the fields that an operator takes
# A receipt's row holds a state, the length before, and two numbers that the kernels pass on.
RECEIPT_COLUMNS = 4
VOID, WAS_SOUND, HAD_OVERFLOWED = range(3)


def live_spans(q: Tensor, store: Store, reading: Reading) -> tuple[Tensor, Tensor, Tensor]:
    """Each sequence's first slot, keys and queries. They are in range even if it is faulty."""
    zeros = q.new_zeros(q.shape[0], dtype=torch.int64)
    stops = zeros + (reading.capacity if store.lengths is None else store.lengths + reading.added)
    stops = stops.clamp(0, reading.capacity)
    starts = zeros if store.starts is None else store.starts.clamp(min=0).minimum(stops)
    counts = zeros + q.shape[2]
    if store.counts is not None:
        counts = torch.where(_outside(store.counts, 0, q.shape[2]), counts, store.counts)
    return starts, stops - starts, counts


def find_faults(data: Tensor, store: Store, reading: Reading, queries: Tensor) -> Tensor:
    """Boolean `[batch]`: the sequences that lost a token, or whose numbers are out of range."""
    faulty = queries.new_zeros(queries.shape[0], dtype=torch.bool)
    tables = data if store.page_table is None else store.page_table
    for values, least, most in (
        (store.lengths, reading.least_length, reading.capacity - reading.added),
        (store.items, 0, tables.shape[0] - 1),
        (store.starts, 0, reading.capacity),
        (store.counts, 0, queries.shape[2]),
    ):
        if values is not None:
            faulty = faulty | _outside(values, least, most)
    if store.page_table is not None and store.lengths is not None:
        table = store.page_table
        if store.items is not None:
            table = table[store.items.clamp(0, table.shape[0] - 1)]
        is_live = _live_pages(table, store.lengths + reading.added, data.shape[2])
        faulty = faulty | (is_live & _outside(table, 0, data.shape[0] - 1)).any(1)
    return faulty if store.overflowed is None else faulty | store.overflowed


def mark_faults(
    q: Tensor, data: Tensor, store: Store, reading: Reading, *results: Tensor | None
) -> None:
    """Put NaN in `[batch, heads, queries, ...]` results, for faulty sequences' real queries."""
    faulty = find_faults(data, store, reading, q)
    if is_free_to_read(faulty) and not faulty.any():
        return
    real = torch.arange(q.shape[2], device=q.device) < live_spans(q, store, reading)[2][:, None]
    rows = (faulty[:, None] & real)[:, None]
    for x in results:
        if x is not None:
            x.masked_fill_(rows if x.dim() == 3 else rows[..., None], torch.nan)


def _outside(values: Tensor, least: int, most: int) -> Tensor:
    return (values < least) | (values > most)


def _live_pages(table: Tensor, stops: Tensor, page_size: int) -> Tensor:
    return torch.arange(table.shape[1], device=table.device) * page_size < stops[:, None]


def find_slots(
    data: Tensor, store: Store, sequences: Tensor, tokens: Tensor
) -> tuple[Tensor, Tensor]:
    """The item or page, and the slot, of `[sequences, n]` tokens. The page may be invalid."""
    items = sequences if store.items is None else store.items[sequences].long()
    if store.page_table is None:
        return items[:, None].expand_as(tokens), tokens
    items = items.clamp(0, store.page_table.shape[0] - 1)
    return store.page_table[items[:, None], tokens // data.shape[2]].long(), tokens % data.shape[2]


def gather(rows: Rows, store: Store, sequences: Tensor, tokens: Tensor) -> Rows:
    """A copy of `[sequences, n]` tokens, as `[sequences, heads, n, ...]`."""
    outer, slots = find_slots(rows.data, store, sequences, tokens)
    outer = outer.clamp(0, rows.data.shape[0] - 1)
    _, heads, length, _ = rows.data.shape
    by_head = outer[:, None] * heads + torch.arange(heads, device=outer.device)[:, None]
    numbers = by_head * length + slots[:, None]

    def pick(x: Tensor) -> Tensor:
        if x.is_contiguous():  # whole rows are copied several times faster
            picked = x.flatten(0, 2).index_select(0, numbers.flatten())
            return picked.view(*numbers.shape, *x.shape[3:])
        return x[outer, :, slots].transpose(1, 2)

    return Rows(pick(rows.data), *(None if x is None else pick(x) for x in rows[1:]))


def read_tokens(
    rows: Rows, name: str | None, dim: int, table: Tensor | None, store: Store, sequences: Tensor,
    tokens: Tensor, dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    """What `gather` gives, as values. Keys may have a `table` of centres."""
    picked = gather(rows, store, sequences, tokens)
    values = dequantize(picked, name, dim, dtype)
    if table is None or picked.scales is None:
        return values
    return centres.restore_keys(values, picked.scales, centres.entries(table[sequences], tokens))


def check_values(data: Tensor, store: Store, reading: Reading, new_tokens: int) -> None:
    """Check the lengths and tables that a call will use. This reads them, so on a GPU it waits."""
    tables = data if store.page_table is None else store.page_table
    if store.items is not None:
        check_range("the cache's rows", store.items, 0, len(tables) - 1)
    if store.starts is not None:
        check_range("the left padding", store.starts, 0, reading.capacity)
    if store.lengths is None:
        return
    check_range("the cache's lengths", store.lengths, reading.least_length, reading.capacity)
    stops = store.lengths + reading.added
    if new_tokens:
        stops = stops + (new_tokens if store.counts is None else store.counts)
    check_range("the cache's lengths, new tokens included", stops, 0, reading.capacity)
    if store.page_table is not None:
        table = store.page_table if store.items is None else store.page_table[store.items.long()]
        live = table[_live_pages(table, stops, data.shape[2])]
        check_range("the page table", live, 0, len(data) - 1)


def check_range(name: str, values: Tensor, least: int, most: int) -> None:
    for found in values[_outside(values, least, most)][:1].tolist():
        raise ValueError(f"{name}: expected values from {least} to {most}, found {found}")
