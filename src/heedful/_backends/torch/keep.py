"""Closing the gaps that rejected tokens leave in a cache's rows, without waiting for a GPU."""

import torch
from torch import Tensor

from heedful._backends.torch.append import find_room, pairs, scatter
from heedful._cache import centres
from heedful._cache.contents import Contents
from heedful._cache.store import find_slots, gather, read_tokens
from heedful._cache.turns import Undo, save
from heedful._spec.kv_source import Addition, Rows


def are_sound(starts: Tensor, indices: Tensor, lengths: Tensor) -> Tensor:
    """By row: whether the indices rise, name tokens that it holds, and then are -1."""
    is_named, tail = indices >= 0, (lengths - starts)[:, None]
    follows = ~is_named[:, 1:] | (is_named[:, :-1] & (indices.diff(dim=1) > 0))
    in_range = ((indices >= -1) & (indices < tail)).all(1)
    return (starts >= 0) & (starts <= lengths) & in_range & follows.all(1)


def keep(undo: Undo, contents: Contents, starts: Tensor, indices: Tensor) -> None:
    """A row is cut and its tokens appended again, so a page that it shares is never written."""
    k, v, lengths, overflowed, store, reading, pages = contents
    sound = are_sound(starts, indices, lengths)
    starts = torch.where(sound, starts, lengths).long()
    counts = (indices >= 0).sum(1) * sound
    sequences, offsets = (torch.arange(n, device=k.device) for n in indices.shape)
    sources = (starts[:, None] + indices).clamp(0, reading.capacity - 1)
    keys, values = (gather(rows, store, sequences, sources) for rows in store.sides(k, v))
    if (table := store.centres) is not None:
        # Where the exact keys change the centre does too, so those rows' keys are rounded anew.
        (name, dim), (held, _) = reading.sides[0], store.sides(k, v)
        whole = read_tokens(held, name, dim, table, store, sequences, sources, table.dtype)
        save(undo, table)
        anew = centres.take_keys(table, whole, starts, counts, name)
        keys = Rows._make(map(_by_row, [starts < centres.EXACT_KEYS] * 3, anew, keys))
    if store.k_scales is not None and table is None:  # the caller's scales stay
        keys, values = Rows(keys.data), Rows(values.data)

    contents.cut(undo, starts)
    overflowed.logical_or_(~sound)
    pool = (None, None) if pages is None else (pages.free, pages.free_count)
    counts = find_room(k, store, Addition(keys.data, values.data, *pool), reading, starts, counts)
    targets = (starts[:, None] + offsets).clamp(0, reading.capacity - 1)
    places = find_slots(k, store, sequences, targets)
    scatter(pairs(k, v, store, (keys, values)), *places, offsets < counts[:, None], undo)


def _by_row(takes_first: Tensor, first: Tensor | None, second: Tensor | None) -> Tensor | None:
    if first is None or second is None:
        return None
    return torch.where(takes_first.view(-1, *[1] * (first.dim() - 1)), first, second)
