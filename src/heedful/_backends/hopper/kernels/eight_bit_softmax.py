"""Online softmax over products of codes, and the weights' way to the fp8 units.

With e4m3 values, a block's weights are taken against the block's own peak, so that they fill the
range of e4m3. Its PV product starts from zero, since fp8 units keep only 14 bits of a sum. The
float32 sums then change to the unit of that product, so one multiply-add joins the two.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from heedful._backends.common.kernels.softmax import LOG2_E, anchor_of
from heedful._backends.hopper.kernels.warpgroup import ROWS, by_row, thread_sums
from heedful._runtime.records import record

LIFT = gl.constexpr(8.807354922057604)  # the logarithm of the largest e4m3
# Up to this exponent, rounding it to float32 changes a weight by under 0.3%.
LARGEST_FUSED_EXPONENT = gl.constexpr(2.0**16)
# A unit never falls further than so many binary places, or the sums would overflow. A block that
# is smaller still counts as that much, which changes no result.
NEGLIGIBLE = gl.constexpr(60.0)
NOTHING = gl.constexpr(-1000.0)  # a finite logarithm of zero


@record
class Running(NamedTuple):
    """Of each row. The units are logarithms, and count a weight of 1 for `row_max`."""

    row_max: Any
    sums: Any  # of the weights, by thread
    unit: Any  # of the sums of values
    largest_unit: Any


@record
class Terms(NamedTuple):
    """A block's weights are 2 ** (score * gain + shift). The others are logarithms."""

    gain: Any
    shift: Any
    worth: Any  # of those weights, in `Running.sums`
    fall: Any  # of earlier weights


@record
class Factors(NamedTuple):
    """`Terms` that are ready for use."""

    gain: Any
    shift: Any
    worth: Any
    decay: Any  # of the sums of values


@gluon.constexpr_function
def layout_of(columns, is_coded):
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 32 if is_coded else 16])


@gluon.jit
def start_running(scores):
    """`scores` are zeros."""
    nothing = gl.full([ROWS], NOTHING, gl.float32, gl.SliceLayout(1, scores.type.layout))
    return Running(gl.full_like(nothing, float("-inf")), thread_sums(scores), nothing, nothing)


@gluon.jit
def advance_running(
    running, peak, key_scale, softmax_scale, FUSED: gl.constexpr, LIFTS: gl.constexpr
):
    """`peak` is the block's highest score. Like the others, it still lacks `key_scale`.

    Unless `FUSED`, the caller takes the peak off the scores.
    """
    gain = softmax_scale * LOG2_E + gl.zeros_like(peak)
    # Fused into the differences below, this product would not equal itself.
    MULTIPLY: gl.constexpr = "mul.rn.f32 $0, $1, $2;"
    scaled = gl.inline_asm_elementwise(MULTIPLY, "=f,f,f", [peak, key_scale], gl.float32, True, 1)
    row_max = gl.maximum(running.row_max, scaled)
    fall = gl.maximum((running.row_max - row_max) * gain, NOTHING)
    drop = gl.maximum((scaled - row_max) * gain, NOTHING)
    top = gl.full_like(peak, LIFT) if LIFTS else drop  # the peak's exponent
    gain *= key_scale
    shift = top
    if FUSED:  # huge scores get a power of two as their gain, as in `softmax_advance`
        anchor = anchor_of(peak)
        ordinary = gl.abs(anchor * gain) < LARGEST_FUSED_EXPONENT
        exact_gain = (gain.to(gl.int32, bitcast=True) & 0x7F800000).to(gl.float32, bitcast=True)
        gain = gl.where(ordinary, gain, exact_gain)
        shift = (gl.where(ordinary, top, 0.0) if LIFTS else top) - anchor * gain
        top = gl.fma(anchor, gain, shift)
    sums = running.sums * by_row(gl.exp2(fall), running.sums)
    # Scores past the range of float32 leave `top` infinite, and so the row NaN.
    terms = Terms(gain, shift, drop - top if LIFTS else top * 0, fall)
    return terms, Running(row_max, sums, running.unit, running.largest_unit)


@gluon.jit
def add_weights(running, block_sums, worth):
    sums = running.sums + block_sums * by_row(worth, block_sums)
    return Running(running.row_max, sums, running.unit, running.largest_unit)


@gluon.jit
def change_unit(running, terms, exponent, LIFTS: gl.constexpr):
    """Return the `Factors`, and the new `Running`. `exponent` is that of the block's values."""
    if LIFTS:
        unit = terms.worth + exponent
        largest_unit = gl.maximum(running.largest_unit + terms.fall, unit)
        unit = gl.maximum(unit, largest_unit - NEGLIGIBLE)
        decay = gl.exp2(running.unit + terms.fall - unit)
        factors = Factors(terms.gain, terms.shift, gl.exp2(terms.worth), decay)
        return factors, Running(running.row_max, running.sums, unit, largest_unit)
    else:
        return Factors(terms.gain, terms.shift, terms.worth + 1, gl.exp2(terms.fall)), running


@gluon.jit
def add_share(sums, decay, share):
    """LLVM would repeat a plain multiply-add after the loop, and keep the old sums for it."""
    CODE: gl.constexpr = "fma.rn.f32 $0, $1, $2, $3;"
    operands = [sums, by_row(decay, sums), share]
    return gl.inline_asm_elementwise(CODE, "=f,f,f,f", operands, gl.float32, True, 1)


@gluon.jit
def pack_codes(weights):
    """Round to e4m3, four in an int32, in the order of `eight_bit_codes.in_operand_order`."""
    N: gl.constexpr = weights.shape[1]
    by_thread = weights.reshape([ROWS, N // 16, 2, 4, 2]).permute((0, 1, 3, 2, 4))
    even, odd = gl.split(by_thread.reshape([ROWS, N // 4, 2, 2]))
    first, third = gl.split(even)
    second, fourth = gl.split(odd)
    CODE: gl.constexpr = """{
        .reg .b16 low, high;
        cvt.rn.satfinite.e4m3x2.f32 low, $2, $1;
        cvt.rn.satfinite.e4m3x2.f32 high, $4, $3;
        mov.b32 $0, {low, high};
    }"""
    operands = [first, second, third, fourth]
    return gl.inline_asm_elementwise(CODE, "=r,f,f,f,f", operands, gl.int32, True, 1)


@gluon.jit
def unpack_codes(packed, sums):
    """As the left operand of a product into `sums`. No instruction is needed."""
    even = gl.join(packed.to(gl.int8), (packed >> 16).to(gl.int8))
    odd = gl.join((packed >> 8).to(gl.int8), (packed >> 24).to(gl.int8))
    tile = gl.join(even, odd).to(gl.float8e4nv, bitcast=True).reshape([ROWS, packed.shape[1] * 4])
    return gl.convert_layout(tile, gl.DotOperandLayout(0, sums.type.layout, 4), assert_trivial=True)
