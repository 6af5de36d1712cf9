"""What rounding to 16 bits drops from the output, kept for the backward pass.

Score gradients are differences from a row's product of the output and its gradient. Where one key
has most of the weight, the output's rounding would outweigh them.

A remainder is an int8, in 256ths of the rounded value's last place and away from zero.
"""

import triton
import triton.language as tl


@triton.jit
def remainder_of(exact, rounded):
    UNKEPT: tl.constexpr = 15 - rounded.dtype.fp_mantissa_width  # of float32's bits
    difference = tl.minimum(_bits(exact) - _bits(rounded), 127 << UNKEPT)
    if rounded.dtype == tl.float16:
        difference = tl.maximum(difference, -128 << UNKEPT)  # its subnormals have fewer places
    return ((difference + (1 << (UNKEPT - 1))) >> UNKEPT).to(tl.int8)


@triton.jit
def with_remainder(rounded, remainder):
    UNKEPT: tl.constexpr = 15 - rounded.dtype.fp_mantissa_width
    return (_bits(rounded) + (remainder.to(tl.int32) << UNKEPT)).to(tl.float32, bitcast=True)


@triton.jit
def undo_top_rounding(factor, state, DTYPE: tl.constexpr):
    """A row's factor, such that a key with all the weight gives exactly its value.

    That key's weight is 2 ** excess in the total, but was rounded before it met the value.
    """
    weight = tl.exp2(state[1])
    return factor * (weight / weight.to(DTYPE).to(tl.float32))


@triton.jit
def _bits(x):
    return x.to(tl.float32).to(tl.int32, bitcast=True)
