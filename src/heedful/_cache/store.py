"""Finding a cache's tokens, and its faults, in PyTorch operations."""

import torch
from torch import Tensor

from heedful._cache import centres
from heedful._cache.formats import dequantize
from heedful._spec.boundaries import by_token
from heedful._spec.host import is_free_to_read
from heedful._spec.kv_source import Reading, Rows, Store


def live_spans(q: Tensor, store: Store, reading: Reading) -> tuple[Tensor, Tensor, Tensor]:
    """Each sequence's first slot, keys and queries. They are in range even if it is faulty."""
    zeros = q.new_zeros(_count_sequences(q, store), dtype=torch.int64)
    stops = zeros + (reading.capacity if store.lengths is None else store.lengths + reading.added)
    stops = stops.clamp(0, reading.capacity)
    starts = zeros if store.starts is None else store.starts.clamp(min=0).minimum(stops)
    counts = zeros + q.shape[2]
    if store.counts is not None:
        counts = torch.where(_outside(store.counts, 0, q.shape[2]), counts, store.counts)
    return starts, stops - starts, counts


def find_faults(data: Tensor, store: Store, reading: Reading, queries: Tensor) -> Tensor:
    """Boolean `[batch]`: the sequences that lost a token, or whose numbers are out of range."""
    faulty = queries.new_zeros(_count_sequences(queries, store), dtype=torch.bool)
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
    rows = (_by_query(faulty, q, store) & real_queries(q, store, reading)[1])[:, None]
    for x in results:
        if x is not None:
            x.masked_fill_(rows if x.dim() == 3 else rows[..., None], torch.nan)


def real_queries(q: Tensor, store: Store, reading: Reading) -> tuple[Tensor, Tensor]:
    """For each of the `[items, queries]`: its sequence's number of keys, and whether it is real."""
    _, lengths, counts = live_spans(q, store, reading)
    places = torch.arange(q.shape[2], device=q.device)
    if store.token_starts is not None:
        places = places - _by_query(store.token_starts[:-1], q, store)
    return _by_query(lengths, q, store), places < _by_query(counts, q, store)


def _by_query(values: Tensor, q: Tensor, store: Store) -> Tensor:
    """From one value for each sequence. Packed tokens outside every sequence get zero."""
    if store.token_starts is None:
        return values[:, None]
    return by_token(store.token_starts, values, q.shape[2], 0)[None]


def _count_sequences(q: Tensor, store: Store) -> int:
    return (q if store.lengths is None else store.lengths).shape[0]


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
    own = table[sequences if store.items is None else store.items[sequences]]
    return centres.restore_keys(values, picked.scales, centres.entries(own, tokens))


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
    if values.dim() == 1 and values.shape[0] <= 256:  # one operation, for a decoding step's sake
        listed = values.tolist()
        if least <= min(listed, default=least) and max(listed, default=most) <= most:
            return
    for found in values[_outside(values, least, most)][:1].tolist():
        raise ValueError(f"{name}: expected values from {least} to {most}, found {found}")
