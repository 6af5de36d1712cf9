"""Adding tokens to a cache without waiting for a GPU."""

import torch
from torch import Tensor

from heedful._cache import centres
from heedful._cache.formats import quantize
from heedful._cache.store import find_slots
from heedful._runtime.shapes import is_traced
from heedful._spec.kv_source import VOID, WAS_SOUND, Addition, Reading, Store


def append(k: Tensor, v: Tensor, store: Store, new: Addition, reading: Reading) -> None:
    assert store.lengths is not None
    batch, _, n, _ = new.k.shape
    _fill_in_receipts(store, new)
    if batch == 0 or n == 0:
        return
    firsts = store.lengths.to(torch.int64, copy=True)
    counts = torch.full_like(firsts, n) if store.counts is None else store.counts.long()
    if (first := _common_slot(k, store, n, reading)) is not None:
        for target, source in _pairs(k, v, store, new, reading, firsts, counts):
            target[:, :, first : first + n] = source
        if store.overflowed is not None:
            store.lengths.add_(n)
        return
    fits = (firsts >= 0) & (counts >= 0) & (counts <= n) & (counts <= reading.capacity - firsts)
    if store.overflowed is not None:
        fits = _reserve(k, store, new, firsts, counts, fits & ~store.overflowed)
        store.overflowed.logical_or_(~fits)
        store.lengths.add_(counts * fits)
    if store.items is not None:
        tables = k if store.page_table is None else store.page_table
        fits &= (store.items >= 0) & (store.items < tables.shape[0])
    counts = counts * fits

    sequences, offsets = (torch.arange(size, device=k.device) for size in (batch, n))
    tokens = (firsts[:, None] + offsets).clamp(0, reading.capacity - 1)
    outer, slots = find_slots(k, store, sequences, tokens)
    valid = (offsets < counts[:, None]) & (outer >= 0) & (outer < k.shape[0])
    # Selecting by a mask would wait for the device, so the other tokens repeat a valid one.
    # If there is none, they write back what is there.
    valid = valid.flatten()
    places = torch.arange(valid.shape[0], device=k.device)
    places = torch.where(valid, places, valid.to(torch.uint8).argmax())
    outer, slots = outer.flatten()[places].clamp(0, k.shape[0] - 1), slots.flatten()[places]
    for target, source in _pairs(k, v, store, new, reading, firsts, counts):
        target[outer, :, slots] = torch.where(
            valid.any(), source[places // n, :, places % n], target[outer[:1], :, slots[:1]]
        )


def _fill_in_receipts(store: Store, new: Addition) -> None:
    if new.receipt is not None and new.next_receipt is not None:
        assert store.lengths is not None and store.overflowed is not None
        new.receipt[:, 1] = store.lengths
        new.receipt[:, 0] = store.overflowed + WAS_SOUND
        new.next_receipt.fill_(VOID)


def _pairs(
    k: Tensor, v: Tensor, store: Store, new: Addition, reading: Reading, firsts: Tensor,
    counts: Tensor,
) -> list[tuple[Tensor, Tensor]]:  # fmt: skip
    """Each of the cache's tensors, with the new tokens in its form."""
    keys, values = store.sides(k, v)
    new_keys = centres.take_keys(store.centres, new.k, firsts, counts, reading.k_format)
    pairs = zip((*keys, *values), (*new_keys, *quantize(new.v, reading.v_format)), strict=True)
    return [(x, y) for x, y in pairs if x is not None and y is not None]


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
