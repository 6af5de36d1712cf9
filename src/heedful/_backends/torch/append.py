"""Adding tokens to a cache without waiting for a GPU."""

import torch
from torch import Tensor

from heedful._cache import centres
from heedful._cache.formats import FORMATS, quantize, quantize_static
from heedful._cache.store import find_slots
from heedful._cache.turns import Undo, save
from heedful._runtime.shapes import is_traced
from heedful._spec.kv_source import VOID, WAS_SOUND, Addition, Reading, Rows, Store


def append(k: Tensor, v: Tensor, store: Store, new: Addition, reading: Reading) -> None:
    assert store.lengths is not None
    batch, _, n, _ = new.k.shape
    _fill_in_receipts(store, new)
    if batch == 0 or n == 0:
        return
    firsts = store.lengths.to(torch.int64, copy=True)
    counts = torch.full_like(firsts, n) if store.counts is None else store.counts.long()
    if (first := _common_slot(k, store, n, reading)) is not None:
        for target, source in pairs(k, v, store, _encode(store, new, reading, firsts, counts)):
            target[:, :, first : first + n] = source
        if store.overflowed is not None:
            store.lengths.add_(n)
        return
    counts = find_room(k, store, new, reading, firsts, counts)
    sequences, offsets = (torch.arange(size, device=k.device) for size in (batch, n))
    if store.owners is None or store.token_starts is None:
        valid = offsets < counts[:, None]
    else:  # each token is written as a sequence of one
        new = new._replace(k=new.k.transpose(0, 2), v=new.v.transpose(0, 2))
        sequences = store.owners.clamp(min=0)
        offsets = (offsets - store.token_starts[sequences])[:, None]
        valid = (store.owners >= 0)[:, None] & (offsets < counts[sequences, None])
    tokens = (firsts[sequences, None] + offsets).clamp(0, reading.capacity - 1)
    encoded = _encode(store, new, reading, firsts, counts)
    scatter(pairs(k, v, store, encoded), *find_slots(k, store, sequences, tokens), valid)


def find_room(
    k: Tensor, store: Store, new: Addition, reading: Reading, firsts: Tensor, counts: Tensor
) -> Tensor:
    """Enter the new tokens in the books, and return how many each sequence takes."""
    fits = (firsts >= 0) & (counts >= 0) & (counts <= new.k.shape[2])
    fits &= counts <= reading.capacity - firsts
    if store.overflowed is not None and store.lengths is not None:
        fits = _reserve(k, store, new, firsts, counts, fits & ~store.overflowed)
        store.overflowed.logical_or_(~fits)
        store.lengths.add_(counts * fits)
    if store.items is not None:
        tables = k if store.page_table is None else store.page_table
        fits &= (store.items >= 0) & (store.items < tables.shape[0])
    return counts * fits


def scatter(
    written: list[tuple[Tensor, Tensor]], outer: Tensor, slots: Tensor, valid: Tensor,
    undo: Undo = None,
) -> None:  # fmt: skip
    """Write those of `[sequences, heads, n, ...]` tokens that are valid and have a place."""
    n, items = valid.shape[1], written[0][0].shape[0]
    # Selecting by a mask would wait for the device, so the other tokens repeat a valid one.
    # If there is none, they write back what is there.
    valid = (valid & (outer >= 0) & (outer < items)).flatten()
    places = torch.arange(valid.shape[0], device=valid.device)
    places = torch.where(valid, places, valid.to(torch.uint8).argmax())
    outer, slots = outer.flatten()[places].clamp(0, items - 1), slots.flatten()[places]
    for target, source in written:
        save(undo, target, (outer, slice(None), slots))
        target[outer, :, slots] = torch.where(
            valid.any(), source[places // n, :, places % n], target[outer[:1], :, slots[:1]]
        )


def pairs(
    k: Tensor, v: Tensor, store: Store, new: tuple[Rows, Rows]
) -> list[tuple[Tensor, Tensor]]:
    """Each of the cache's tensors, with the new tokens in its form."""
    keys, values = store.sides(k, v)
    both = zip((*keys, *values), (*new[0], *new[1]), strict=True)
    return [(x, y) for x, y in both if x is not None and y is not None]


def _fill_in_receipts(store: Store, new: Addition) -> None:
    if new.receipt is not None and new.next_receipt is not None:
        assert store.lengths is not None and store.overflowed is not None
        new.receipt[:, 1] = store.lengths
        new.receipt[:, 0] = store.overflowed + WAS_SOUND
        new.next_receipt.fill_(VOID)


def _encode(
    store: Store, new: Addition, reading: Reading, firsts: Tensor, counts: Tensor
) -> tuple[Rows, Rows]:
    table, name = store.centres, reading.k_format
    if name is not None and FORMATS[name].is_static:
        assert store.k_scales is not None and store.v_scales is not None
        return quantize_static(new.k, store.k_scales), quantize_static(new.v, store.v_scales)
    if table is None or name is None or store.owners is None or store.token_starts is None:
        keys = centres.take_keys(table, new.k, firsts, counts, name)
    else:
        packing = store.token_starts, store.owners.clamp(min=0)
        keys = centres.take_packed_keys(table, new.k, firsts, counts, *packing, name)
    return keys, quantize(new.v, reading.v_format)


def _common_slot(k: Tensor, store: Store, n: int, reading: Reading) -> int | None:
    """Where the new tokens start, if that is free to read and alike in rows that all have room."""
    by_row = (store.page_table, store.items, store.counts)
    if not k.is_cpu or is_traced(k) or store.lengths is None or any(x is not None for x in by_row):
        return None
    if store.overflowed is not None and any(store.overflowed.tolist()):
        return None
    first, *others = set(store.lengths.tolist())
    return first if not others and 0 <= first <= reading.capacity - n else None


def _reserve(
    k: Tensor, store: Store, new: Addition, lengths: Tensor, counts: Tensor, fits: Tensor
) -> Tensor:
    """Which of the sequences that fit also have pages. They get new ones in order of their rows."""
    stops, table = lengths + counts, store.page_table
    if table is None:
        return fits
    held, needed = (-(-x // k.shape[2]) for x in (lengths, stops))
    if new.free is None or new.free_count is None:
        places = torch.arange(table.shape[1], device=k.device)
        written = (places >= (lengths // k.shape[2])[:, None]) & (places < needed[:, None])
        return fits & ((counts == 0) | ~(written & ((table < 0) | (table >= k.shape[0]))).any(1))
    wants = (needed - held) * fits
    ends = wants.cumsum(0)
    fits &= (wants == 0) | (ends <= new.free_count)
    wants = wants * fits
    turn = torch.arange(table.shape[1], device=k.device) - held[:, None]
    popped = new.free_count - 1 - (ends - wants)[:, None] - turn
    pages = new.free[popped.clamp(0, len(new.free) - 1)]
    table.copy_(torch.where((turn >= 0) & (turn < wants[:, None]), pages, table))
    new.free_count.sub_(wants.sum())
    return fits
