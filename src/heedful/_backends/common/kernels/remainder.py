"""What rounding to 16 bits drops from the output, kept for the backward pass.

Score gradients are differences from a row's product of the output and its gradient. Where one key
has most of the weight, the output's rounding would outweigh them.

A remainder is an int8: about the fourth root of the difference, with its sign, and 127 for half of
the last place. Its steps are finest near zero, where it alone tells the output from that key's
value. The root is a shift of a float's bits, which takes no slow instruction.
"""

import triton
import triton.language as tl

EXPONENT = tl.constexpr(0x7F800000)
SIGN = tl.constexpr(-(2**31))
# Half of the last place is scaled to 1/4, whose shifted bits spell 1.25 * 2**-96.
CODES_PER_ROOT = tl.constexpr(127 / 1.25 * 2.0**96)
ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it leaves the nearest integer in the low bits


@triton.jit
def remainder_of(exact, rounded):
    """That of a subnormal number may be wrong, by less than the rounding itself."""
    wide = rounded.to(tl.float32)
    inverse = _float(~_bits(wide) & EXPONENT)  # 2 over its power of two
    scaled = (exact - wide) * inverse * 2.0 ** (rounded.dtype.fp_mantissa_width - 2)
    root = _float((_bits(scaled) >> 2) & ~0x60000000)  # without the copies of the sign
    return _bits(root * CODES_PER_ROOT + ROUNDER).to(tl.int8)


@triton.jit
def with_remainder(rounded, remainder):
    wide = rounded.to(tl.float32)
    root = _bits(remainder.to(tl.float32) * (1 / CODES_PER_ROOT))
    scaled = _float((root << 2) | (root & SIGN))
    power = tl.minimum(_float(_bits(wide) & EXPONENT), 2.0**127)  # so that infinity stays itself
    return wide + scaled * 2.0 ** (1 - rounded.dtype.fp_mantissa_width) * power


@triton.jit
def undo_max_rounding(factor, state, DTYPE: tl.constexpr):
    """A row's factor, such that a key with all the weight gives exactly its value.

    That key's weight is 2 ** excess in the row's sum, but was rounded before it met the value.
    """
    weight = tl.exp2(state.excess)
    return factor * (weight / weight.to(DTYPE).to(tl.float32))


@triton.jit
def _bits(x):
    return x.to(tl.int32, bitcast=True)


@triton.jit
def _float(bits):
    return bits.to(tl.float32, bitcast=True)
