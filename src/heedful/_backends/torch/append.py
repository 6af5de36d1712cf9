"""Adding tokens to a cache without waiting for a GPU. The twin of `_kernels/portable/append.py`."""

import torch
from torch import Tensor

from heedful._backends.shapes import is_traced
from heedful._core.formats import quantize
from heedful._core.store import Addition, Reading, Store, find_slots


def append(k: Tensor, v: Tensor, store: Store, new: Addition, reading: Reading) -> None:
    assert store.lengths is not None
    batch, _, n, _ = new.k.shape
    if batch == 0 or n == 0:
        return
    if (first := _common_slot(k, store, n, reading)) is not None:
        _append_slice(k, v, store, new, reading, first)
        return
    sequences, offsets = (torch.arange(size, device=k.device) for size in (batch, n))
    firsts = store.lengths.to(torch.int64, copy=True)
    counts = torch.full_like(firsts, n) if store.counts is None else store.counts.long()
    if new.overflowed is not None:
        fits = _reserve(k, store, new, reading, firsts, counts)
        counts = counts * fits
        new.overflowed.logical_or_(~fits)
        store.lengths.add_(counts)

    tokens = firsts[:, None] + offsets
    outer, slots = find_slots(k, store, sequences, tokens.clamp(0, reading.capacity - 1))
    wanted = offsets < counts[:, None]
    valid = (
        wanted & (tokens >= 0) & (tokens < reading.capacity) & (outer >= 0) & (outer < k.shape[0])
    )
    if new.overflowed is not None:
        new.overflowed.logical_or_((wanted & ~valid).any(1))
    # Selecting by a mask would wait for the device, so the other tokens repeat a valid one.
    # If there is none, they write back what is there.
    valid = valid.flatten()
    places = torch.arange(valid.shape[0], device=k.device)
    places = torch.where(valid, places, valid.to(torch.uint8).argmax())
    outer, slots = outer.flatten()[places].clamp(0, k.shape[0] - 1), slots.flatten()[places]
    formats = (reading.k_format, reading.v_format)
    for rows, added, name in zip(store.sides(k, v), new[:2], formats, strict=True):
        for target, source in zip(
            rows, quantize(added[places // n, :, places % n], name), strict=True
        ):
            if target is not None and source is not None:
                target[outer, :, slots] = torch.where(
                    valid.any(), source, target[outer[:1], :, slots[:1]]
                )


def _common_slot(k: Tensor, store: Store, n: int, reading: Reading) -> int | None:
    """Where the new tokens start, if that is free to read and alike in rows that all have room."""
    by_row = (store.page_table, store.items, store.counts)
    if not k.is_cpu or is_traced(k) or store.lengths is None or any(x is not None for x in by_row):
        return None
    first, *others = set(store.lengths.tolist())
    return first if not others and 0 <= first <= reading.capacity - n else None


def _append_slice(
    k: Tensor, v: Tensor, store: Store, new: Addition, reading: Reading, first: int
) -> None:
    n = new.k.shape[2]
    for rows, added, (name, _) in zip(store.sides(k, v), new[:2], reading.sides, strict=True):
        for target, source in zip(rows, quantize(added, name), strict=True):
            if target is not None and source is not None:
                target[:, :, first : first + n] = source
    if new.overflowed is not None and store.lengths is not None:
        store.lengths.add_(n)


def _reserve(
    k: Tensor, store: Store, new: Addition, reading: Reading, lengths: Tensor, counts: Tensor
) -> Tensor:
    """Which sequences have room. They get their new pages, in order of their rows."""
    stops, table = lengths + counts, store.page_table
    fits = (lengths >= 0) & (counts >= 0) & (counts <= new.k.shape[2]) & (stops <= reading.capacity)
    if table is None:
        return fits
    held, needed = (-(-x // k.shape[2]) for x in (lengths, stops))
    if new.free is None or new.free_count is None:
        last = table.gather(1, (needed - 1).clamp(0, table.shape[1] - 1)[:, None])[:, 0]
        return fits & ((counts == 0) | ((last >= 0) & (last < k.shape[0])))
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
