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
            changed = MODS.score(scoring, *places, capped * scoring.mods.scale)
            scores = tl.broadcast(changed, capped)[0]
    return scores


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
    kept, sound = MODS.mask(scoring, *places)
    scores = tl.where(sound | (scores == float("-inf")), scores, float("nan"))
    return tl.where(kept, scores, float("-inf"))


@triton.jit
def through_score_mod(d_scores, capped, scoring, places, d_tables, real, MODS: tl.constexpr):
    """From the gradients of its results to those of its scores. `real` marks the held tokens."""
    if MODS is not None:
        if MODS.score is not None:
            # The derivative of a hidden score may be anything.
            counts = (d_scores != 0) & real[:, None]
            scores = capped * scoring.mods.scale
            d_scores = MODS.d_score(scoring, *places, scores, d_scores, counts, d_tables)
    return d_scores
