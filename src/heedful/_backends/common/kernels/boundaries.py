"""Make packed boundaries safe to follow. `_spec.boundaries` has the rule, in PyTorch.

The result rises within the tokens. On the walked side, the start of a faulty sequence is stored
as its complement, which is negative.
"""

import triton
import triton.language as tl

from heedful._backends.common.kernels.overlap import wait_for_previous_kernel

CHUNK = tl.constexpr(1024)


@triton.jit
def screen_boundaries(
    held, walked, safe_held, safe_walked, batch_size, held_side, walked_side,
    OVERLAPS: tl.constexpr,
):  # fmt: skip
    """One program. It copies sound boundaries, and only otherwise visits them one at a time."""
    wait_for_previous_kernel(OVERLAPS)
    wrong = tl.zeros([CHUNK], tl.int32)
    for first in range(0, batch_size + 1, CHUNK):
        places = first + tl.arange(0, CHUNK)
        wrong |= _copy(held, safe_held, places, batch_size, held_side)
        wrong |= _copy(walked, safe_walked, places, batch_size, walked_side)
    if tl.max(wrong, 0) != 0:
        tl.debug_barrier()  # one thread overwrites what all have stored
        _strike_too_high(held, safe_held, batch_size, held_side.tokens)
        _strike_too_high(walked, safe_walked, batch_size, walked_side.tokens)
        tl.debug_barrier()  # and all read that
        held_high, walked_high, held_start, walked_start, was_sound = 0, 0, 0, 0, 0
        for place in range(batch_size + 1):
            held_high, held_stop, held_sound = _settle(
                held, safe_held, place, batch_size, held_side.tokens, held_high, held_start
            )
            walked_high, walked_stop, walked_sound = _settle(
                walked,
                safe_walked,
                place,
                batch_size,
                walked_side.tokens,
                walked_high,
                walked_start,
            )
            sound = held_sound & walked_sound
            fits = held_stop - held_start <= held_side.longest
            fits &= walked_stop - walked_start <= walked_side.longest
            tl.debug_barrier()  # all have read this place
            tl.store(safe_held + place, held_stop)
            tl.store(safe_walked + place, walked_stop)
            if (place > 0) & ~((was_sound != 0) & sound & fits):
                tl.store(safe_walked + place - 1, -1 - walked_start)
            held_start, walked_start, was_sound = held_stop, walked_stop, sound.to(tl.int32)


@triton.jit
def _copy(given, safe, places, batch_size, side):
    """Return 1 where a boundary, or the sequence that it starts, is wrong."""
    starts = tl.load(given + tl.minimum(places, batch_size))
    stops = tl.load(given + tl.minimum(places + 1, batch_size))
    tl.store(safe + places, starts.to(tl.int32), places <= batch_size)
    wrong = (starts < 0) | (stops < starts) | (stops > side.tokens)
    wrong |= stops - starts > side.longest
    return wrong.to(tl.int32)


@triton.jit
def _strike_too_high(given, safe, batch_size, tokens):
    """Store -1 for each boundary that is out of range, or above a later one that is in range."""
    lowest = tokens
    for step in range(batch_size + 1):
        boundary = tl.load(given + batch_size - step)
        stands = (boundary >= 0) & (boundary <= lowest)
        lowest = tl.where(stands, boundary.to(tl.int32), lowest)
        tl.store(safe + batch_size - step, tl.where(stands, lowest, -1))


@triton.jit
def _settle(given, safe, place, batch_size, tokens, high, previous):
    """Return the highest boundary in range so far, this one made safe, and whether it is sound."""
    boundary, standing = tl.load(given + place), tl.load(safe + place)
    high = tl.where((boundary > high) & (boundary <= tokens), boundary.to(tl.int32), high)
    sound = standing == high
    stand_in = tl.where(place == batch_size, tokens, previous)
    return high, tl.where(sound, standing, stand_in), sound
