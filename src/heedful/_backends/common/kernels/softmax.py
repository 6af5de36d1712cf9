"""Online softmax. Kernels sum the weights themselves, in whichever order suits their layout."""

from typing import NamedTuple

import triton
import triton.language as tl

from heedful._runtime.records import record

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
# Up to this exponent, rounding it to float32 is off by at most 2.
LARGEST_FUSED_EXPONENT = tl.constexpr(2.0**26)


@record
class SoftmaxState(NamedTuple):
    """A score s has the weight 2 ** ((s - row_max) * gain + excess)."""

    row_max: tl.tensor
    excess: tl.tensor


@record
class Exponent(NamedTuple):
    """How `softmax_weights` gets from a score to its exponent."""

    gain: tl.tensor
    shift: tl.tensor


@triton.jit
def softmax_start(rows):
    zeros = (rows * 0).to(tl.float32)
    return SoftmaxState(zeros - float("inf"), zeros)


@triton.jit
def softmax_advance(scores, state, softmax_scale, FUSED: tl.constexpr):
    """Return the `Exponent`, the decay of earlier weights, and the new state."""
    scale = softmax_scale  # in the interpreter, this turns a Python float into a tensor
    gain = scale * LOG2_E
    row_max = tl.maximum(state.row_max, tl.max(scores, 1))
    anchor = anchor_of(row_max)
    new_excess = state.excess
    if FUSED:
        # One multiply-add per score leaves the rounding error of `shift` in the exponent: that is
        # `excess`. For huge scores it would overflow, so such rows use a power of two as their
        # gain, which multiplies exactly. Their distinct scores are too far apart for it to matter.
        exact_gain = (scale.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        row_gain = tl.where(tl.abs(anchor * gain) < LARGEST_FUSED_EXPONENT, gain, exact_gain)
        shift = anchor * row_gain
        new_excess = tl.fma(anchor, row_gain, -shift)
        exponent = Exponent(row_gain, shift)
    else:
        exponent = Exponent(gain, anchor)
    decay = tl.exp2((state.row_max - anchor) * gain + (new_excess - state.excess))
    return exponent, decay, SoftmaxState(row_max, new_excess)


@triton.jit
def softmax_weights(scores, exponent, FUSED: tl.constexpr):
    gain, shift = exponent.gain, exponent.shift
    if FUSED:
        gains = tl.broadcast(gain[:, None], scores)[0]
        return tl.exp2(tl.fma(scores, gains, tl.broadcast(-shift[:, None], scores)[0]))
    else:
        return tl.exp2((scores - shift[:, None]) * gain)


@triton.jit
def softmax_finish(state, row_sum, softmax_scale, sinks, head):
    """Return the factor that normalises each row, 0 if it saw no key, and its log-sum-exp."""
    peak = anchor_of(state.row_max) * softmax_scale
    lse = peak + (tl.log2(row_sum) - state.excess) * LN_2
    denominator = row_sum
    if sinks is not None:
        sink = tl.load(sinks + head).to(tl.float32)
        denominator += tl.exp2((sink - peak) * LOG2_E + state.excess)
        larger = anchor_of(tl.maximum(lse, sink))
        lse = larger + tl.log(tl.exp(lse - larger) + tl.exp(sink - larger))
    return tl.where(row_sum == 0, 0.0, 1 / denominator), lse


@triton.jit
def normalise(accumulator, factor):
    """`factor` is a column."""
    # A select, because the accumulator of a row with no keys may hold 0 * NaN.
    return tl.where(factor == 0, 0.0, accumulator * factor)


@triton.jit
def anchor_of(row_max):
    """What to subtract from a row's scores: with no key so far, anything finite."""
    return tl.where(row_max == float("-inf"), 0.0, row_max)
