"""Where kernels call the users' functions. `MODS` is a `DeviceFunctions`, or None.

A score function works on true scores, so with one the `softmax_scale` is 1.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from heedful._backends.common.kernels.visibility import row_positions
from heedful._runtime.records import record


@record
class Places(NamedTuple):
    """The functions' arguments, each of which broadcasts over a block's scores."""

    b: tl.tensor
    h: tl.tensor
    q_idx: tl.tensor
    kv_idx: tl.tensor


@record
class Corners(NamedTuple):
    """What bounds take: the first and the last arguments of a tile."""

    b: tl.tensor
    h: tl.tensor
    q_idx: tl.tensor
    kv_idx: tl.tensor
    q_last: tl.tensor
    kv_last: tl.tensor


@record
class TilePlaces(NamedTuple):
    """`Places` from a kernel that knows more. The two are told apart by their lengths.

    `gap + further` is `kv_idx - q_idx`.
    """

    b: tl.tensor
    h: tl.tensor
    q_idx: tl.tensor
    kv_idx: tl.tensor
    corners: Corners
    gap: tl.tensor  # one value for each thread
    further: tl.tensor  # constants in the code


@triton.jit
def places_of(sequence, mask, head, held, walked, BY_KEYS: tl.constexpr):
    """For a block of the `held` tokens by the `walked` ones. `sequence` has its rows first."""
    if BY_KEYS:
        positions = row_positions(walked, sequence, mask)
        return Places(sequence.batch, head, positions[None, :], held[:, None])
    else:
        positions = row_positions(held, sequence, mask)
        return Places(sequence.batch, head, positions[:, None], walked[None, :])


@triton.jit
def apply_score_mod(capped, scoring, places, MODS: tl.constexpr):
    tl.static_assert((MODS is None) == (scoring.mods is None), "the kernel must pass MODS on")
    scores = capped
    if MODS is not None:
        if MODS.score is not None:
            MAY_SETTLE: tl.constexpr = len(places) > 4 and MODS.settles is not None
            if MAY_SETTLE and MODS.settles(scoring, places.corners):
                changed = MODS.settled_score(scoring, places, places.corners, capped)
                scores = pinned(tl.broadcast(changed, capped)[0])
            else:
                scores = tl.broadcast(MODS.score(scoring, places, None, capped), capped)[0]
    return scores


@triton.jit
def pinned(x):
    """LLVM would move its last operations into a later block, with all that they take."""
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [x], tl.float32, False, 1)


@triton.jit
def apply_mask_mod(scores, scoring, places, mask, reads_mask, MODS: tl.constexpr):
    """After a dense mask. A summary that is not a dense mask's is the function's."""
    if MODS is not None:
        if MODS.mask is not None:
            if mask.summary is None or mask.dense is not None or reads_mask:
                scores = _hide(scores, scoring, places, MODS)
    return scores


@triton.jit
def _hide(scores, scoring, places, MODS: tl.constexpr):
    kept, sound = MODS.mask(scoring, places, None)
    scores = tl.where(sound | (scores == float("-inf")), scores, float("nan"))
    return tl.where(kept, scores, float("-inf"))


@triton.jit
def through_score_mod(d_scores, capped, scoring, places, d_tables, real, MODS: tl.constexpr):
    """From the gradients of its results to those of its scores. `real` marks the held tokens."""
    if MODS is not None:
        if MODS.score is not None:
            given = capped, d_scores, real[:, None]
            MAY_SETTLE: tl.constexpr = len(places) > 4 and MODS.settles is not None
            if MAY_SETTLE and MODS.settles(scoring, places.corners):
                d_scores = MODS.settled_d_score(scoring, places, places.corners, *given, d_tables)
            else:
                d_scores = MODS.d_score(scoring, places, None, *given, d_tables)
    return d_scores
