"""From dot products to scores: scale, softcap, a score function and ALiBi.

A score is kept divided by a positive `softmax_scale`, which the softmax folds into its exponent.
So a plain call spends no instruction on the scale.
"""

import triton
import triton.language as tl

from heedful._backends.common.kernels.mods import apply_score_mod
from heedful._backends.common.kernels.tiles import split_columns
from heedful._backends.common.records import ScoreScalars, ScoreTensors
from heedful._runtime.records import joined_record

# All that changes scores and weights. A kernel builds it as `Scoring(*tensors, *scalars)`.
Scoring = joined_record("Scoring", ScoreTensors, ScoreScalars)


@triton.jit
def load_slope(scoring, batch, head):
    slope = 0.0
    if scoring.alibi is not None:
        slope = tl.load(scoring.alibi + batch.to(tl.int64) * scoring.alibi_stride + head)
        slope = slope.to(tl.float32) / scoring.softmax_scale
    return slope


@triton.jit
def change_scores(
    products, scoring, slope, distances, columns, FAST_TANH: tl.constexpr,
    places=None, MODS: tl.constexpr = None,
):  # fmt: skip
    scores = apply_score_mod(cap_scores(products, scoring, FAST_TANH), scoring, places, MODS)
    return bias_scores(scores, scoring, slope, distances, columns)


@triton.jit
def cap_scores(products, scoring, FAST_TANH: tl.constexpr):
    scores = products
    if scoring.tanh_scale is not None:
        scores = tanh(scores * scoring.tanh_scale, FAST_TANH)
    return scores


@triton.jit
def through_cap(gradients, capped, scoring):
    """From the gradients of what `cap_scores` returned, those of the scaled products."""
    if scoring.tanh_scale is not None:
        gradients *= 1 - capped * capped
    return gradients


@triton.jit
def bias_scores(scores, scoring, slope, distances, columns):
    """`distances` is each row's position less the block's first key."""
    if scoring.rescale is not None:
        scores *= scoring.rescale
    if scoring.alibi is not None:
        by_thread, constant = split_columns(columns)
        gaps = (distances[:, None] - by_thread).to(tl.float32) - constant.to(tl.float32)
        scores -= slope * tl.abs(gaps)
    return scores


@triton.jit
def tanh(x, FAST: tl.constexpr):
    if FAST:
        # NVIDIA's instruction is good to 11 bits or more, which is all that 16-bit inputs carry.
        return tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1
        )
    else:
        # The exponential form cancels near zero, where the Taylor series converges quickly.
        square = x * x
        series = 62 / 2835 - square * (1382 / 155925)
        series = -1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * series))
        decay = tl.exp(-2 * tl.abs(x))
        magnitude = (1 - decay) / (1 + decay)
        far = tl.where(x < 0, -magnitude, magnitude)
        return tl.where(square < 0.1, x + x * square * series, far)
