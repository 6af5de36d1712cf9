"""Online softmax. The state of a row is (top, excess).

`top` is the highest score so far, and a score s has the weight 2 ** ((s - top) * gain + excess).
Kernels sum the weights themselves, in whichever order suits their layout.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
# Up to this exponent, rounding it to float32 is off by at most 2.
LARGEST_FUSED_EXPONENT = tl.constexpr(2.0**26)


@triton.jit
def softmax_start(rows):
    zeros = (rows * 0).to(tl.float32)
    return zeros - float("inf"), zeros


@triton.jit
def softmax_advance(scores, state, unit, FUSED: tl.constexpr):
    """Return terms for `softmax_weights`, the decay of earlier weights, and the new state."""
    top, excess = state
    gain = unit * LOG2_E
    new_top = tl.maximum(top, tl.max(scores, 1))
    anchor = anchor_of(new_top)
    new_excess = excess
    if FUSED:
        # One multiply-add per score leaves the rounding error of `shift` in the exponent: that is
        # `excess`. For huge scores it would overflow, so such rows use a power of two as their
        # gain, which multiplies exactly. Their distinct scores are too far apart for it to matter.
        exact_gain = (unit.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        row_gain = tl.where(tl.abs(anchor * gain) < LARGEST_FUSED_EXPONENT, gain, exact_gain)
        shift = anchor * row_gain
        new_excess = tl.fma(anchor, row_gain, -shift)
        terms = (row_gain, shift)
    else:
        terms = (gain, anchor)
    decay = tl.exp2((top - anchor) * gain + (new_excess - excess))
    return terms, decay, (new_top, new_excess)


@triton.jit
def softmax_weights(scores, terms, FUSED: tl.constexpr):
    gain, shift = terms
    if FUSED:
        gains = tl.broadcast(gain[:, None], scores)[0]
        return tl.exp2(tl.fma(scores, gains, tl.broadcast(-shift[:, None], scores)[0]))
    else:
        return tl.exp2((scores - shift[:, None]) * gain)


@triton.jit
def softmax_finish(state, total, unit, sinks, head):
    """Return the factor that normalises each row, 0 if it saw no key, and its log-sum-exp."""
    top, excess = state
    peak = anchor_of(top) * unit
    lse = peak + (tl.log2(total) - excess) * LN_2
    denominator = total
    if sinks is not None:
        sink = tl.load(sinks + head).to(tl.float32)
        denominator += tl.exp2((sink - peak) * LOG2_E + excess)
        larger = anchor_of(tl.maximum(lse, sink))
        lse = larger + tl.log(tl.exp(lse - larger) + tl.exp(sink - larger))
    return tl.where(total == 0, 0.0, 1 / denominator), lse


@triton.jit
def normalise(accumulator, factor):
    """`factor` is a column."""
    # A select, because the accumulator of a row with no keys may hold 0 * NaN.
    return tl.where(factor == 0, 0.0, accumulator * factor)


@triton.jit
def anchor_of(top):
    """What to subtract from a row's scores: with no key so far, anything finite."""
    return tl.where(top == float("-inf"), 0.0, top)
