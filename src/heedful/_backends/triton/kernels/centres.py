"""Taking the centre from keys that are to be quantized. It mirrors `_cache/centres.py`."""

from typing import NamedTuple

import triton
import triton.language as tl

from heedful._backends.common.kernels.centres import EXACT_KEYS, entry_pointers
from heedful._backends.common.kernels.stored import Place, row_tile
from heedful._runtime.records import record

NEARER = tl.constexpr(0.75)


@record
class Centring(NamedTuple):
    centre: tl.tensor  # that a stored key lacks
    is_centred: tl.tensor  # whether to add its entry back


@triton.jit
def centre_keys(source, head, keys, new_keys, strides, origin, first, live, SIDE: tl.constexpr):
    """Return what to quantize and its `Centring`, and bring the table up to date.

    `keys` lie at `origin` in `new_keys`. Each row's append starts at the slot `first`.
    """
    SOURCE: tl.constexpr = SIDE.source
    RANGE: tl.constexpr = SIDE.range
    slot = first + origin.slots
    dims = tl.arange(0, SOURCE.block)
    inside = live[:, None] & (dims < SOURCE.width)[None, :]
    last = entry_pointers(source, head, slot * 0 + EXACT_KEYS, dims, SOURCE.width)
    centre = tl.load(last, inside & (first >= EXACT_KEYS)[:, None], other=0.0)
    is_exact = (slot < EXACT_KEYS)[:, None]
    # Other programs write the entries of this append, so each row that needs them works them out.
    if tl.max((live & (first < EXACT_KEYS)).to(tl.int32), 0) != 0:
        needs_it = live & (first < EXACT_KEYS) & (slot >= EXACT_KEYS - 1)
        found = _find_centre(source, head, new_keys, strides, origin, first, needs_it, SOURCE)
        centre = tl.where(needs_it[:, None], found.to(centre.dtype), centre)
        tl.store(entry_pointers(source, head, slot, dims, SOURCE.width), keys, inside & is_exact)
        tl.store(last, centre, inside & (slot == EXACT_KEYS - 1)[:, None])

    whole, centre = keys.to(tl.float32), centre.to(tl.float32)
    difference = centre - whole  # the negative scales turn it round
    reach = tl.max(tl.abs(whole) + tl.abs(centre), 1, keep_dims=True)
    is_near = _square(difference) < _square(whole) * NEARER
    is_near &= (reach < RANGE.limit / 2) & ~is_exact
    stored = tl.where(is_near, difference, tl.where(is_exact, 0.0, whole))
    return stored, Centring(tl.where(is_near, centre, 0.0), is_near | is_exact)


@triton.jit
def _find_centre(source, head, new_keys, strides, origin, first, wanted, SOURCE: tl.constexpr):
    BLOCK: tl.constexpr = SOURCE.block
    dims = tl.arange(0, BLOCK)
    total = tl.zeros([first.shape[0], BLOCK], tl.float32)
    low, high = total + float("inf"), total - float("inf")
    for slot in range(EXACT_KEYS):
        is_new = slot >= first
        place = Place(origin.item, origin.head, origin.first, slot - first, wanted)
        pointers, inside = row_tile(new_keys, strides, place, dims, SOURCE)
        held = entry_pointers(source, head, first * 0 + slot, dims, SOURCE.width)
        key = tl.load(pointers, inside & is_new[:, None], other=0.0).to(tl.float32)
        key += tl.load(held, inside & ~is_new[:, None], other=0.0).to(tl.float32)
        total, low, high = total + key, tl.minimum(low, key), tl.maximum(high, key)
    return (total - low - high) * (1 / (EXACT_KEYS - 2))


@triton.jit
def _square(x):
    return tl.sum(x * x, 1, keep_dims=True)
