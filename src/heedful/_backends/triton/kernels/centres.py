"""Taking the centre from keys that are to be quantized. The twin of `_cache/centres.py`."""

import triton
import triton.language as tl

from heedful._backends.common.kernels.centres import EXACT_KEYS, entry_pointers
from heedful._backends.common.kernels.stored import row_tile

NEARER = tl.constexpr(0.75)


@triton.jit
def centre_keys(keys, table, origin, first, live, SIDE: tl.constexpr):
    """Return what to quantize, the centre that it lacks, and whether to add its entry back.

    `origin` is (the new keys, their strides, the place of these). Each row's append starts at the
    slot `first`. The table is brought up to date.
    """
    SOURCE: tl.constexpr = SIDE.source
    RANGE: tl.constexpr = SIDE.range
    slot = first + origin[2][2][1]
    dims = tl.arange(0, SOURCE.block)
    inside = live[:, None] & (dims < SOURCE.width)[None, :]
    last = entry_pointers(table, slot * 0 + EXACT_KEYS, dims, SOURCE.width)
    centre = tl.load(last, inside & (first >= EXACT_KEYS)[:, None], other=0.0)
    is_exact = (slot < EXACT_KEYS)[:, None]
    # Other programs write the entries of this append, so each row that needs them works them out.
    if tl.max((live & (first < EXACT_KEYS)).to(tl.int32), 0) != 0:
        needs_it = live & (first < EXACT_KEYS) & (slot >= EXACT_KEYS - 1)
        found = _find_centre(table, origin, first, needs_it, SOURCE).to(centre.dtype)
        centre = tl.where(needs_it[:, None], found, centre)
        tl.store(entry_pointers(table, slot, dims, SOURCE.width), keys, inside & is_exact)
        tl.store(last, centre, inside & (slot == EXACT_KEYS - 1)[:, None])

    whole, centre = keys.to(tl.float32), centre.to(tl.float32)
    difference = centre - whole  # the negative scales turn it round
    reach = tl.max(tl.abs(whole) + tl.abs(centre), 1, keep_dims=True)
    is_near = _square(difference) < _square(whole) * NEARER
    is_near &= (reach < RANGE.limit / 2) & ~is_exact
    stored = tl.where(is_near, difference, tl.where(is_exact, 0.0, whole))
    return stored, tl.where(is_near, centre, 0.0), is_near | is_exact


@triton.jit
def _find_centre(table, origin, first, wanted, SOURCE: tl.constexpr):
    new_keys, strides, place = origin
    BLOCK: tl.constexpr = SOURCE.block
    dims = tl.arange(0, BLOCK)
    total = tl.zeros([first.shape[0], BLOCK], tl.float32)
    low, high = total + float("inf"), total - float("inf")
    for slot in range(EXACT_KEYS):
        is_new = slot >= first
        source = (place[0], place[1], (0, slot - first))
        pointers, inside = row_tile(new_keys, strides, source, wanted, dims, SOURCE)
        held = entry_pointers(table, first * 0 + slot, dims, SOURCE.width)
        key = tl.load(pointers, inside & is_new[:, None], other=0.0).to(tl.float32)
        key += tl.load(held, inside & ~is_new[:, None], other=0.0).to(tl.float32)
        total, low, high = total + key, tl.minimum(low, key), tl.maximum(high, key)
    return (total - low - high) * (1 / (EXACT_KEYS - 2))


@triton.jit
def _square(x):
    return tl.sum(x * x, 1, keep_dims=True)
