"""The softmax of a run of plain blocks, in as few instructions as it can take.

Every row sees all keys of a plain block. Those share a scale, and so do the values. The scale is
small enough to bound the exponents, so a run counts its logarithms from zero, not from `row_max`.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from heedful._backends.common.kernels.softmax import LOG2_E
from heedful._backends.hopper.kernels.eight_bit_softmax import LIFT, NEGLIGIBLE, Factors, Running
from heedful._backends.hopper.kernels.warpgroup import ROWS, by_row
from heedful._runtime.records import record

# Up to this exponent, rounding it to float32 changes a weight by under 0.1%.
LARGEST_EXPONENT = gl.constexpr(2.0**14)
OUT_OF_REACH = gl.constexpr(2.0**14 + 2.0**10)
# 16-bit weights may pass 1 by so many binary places, so that their sums seldom need rescaling.
HEADROOM = gl.constexpr(8.0)


@record
class Run(NamedTuple):
    """`Running`, with `level` as the unit of the weights' sums."""

    level: Any
    sums: Any
    unit: Any
    largest_unit: Any


@gluon.jit
def largest_key_scale(softmax_scale, WIDTH: gl.constexpr):
    """Of a plain block. No product of codes reaches `WIDTH * 2 ** 14`."""
    return LARGEST_EXPONENT / (WIDTH * 2.0**14 * LOG2_E) / gl.max(softmax_scale, 0)


@gluon.jit
def start_run(running, gain):
    level = _level_of(running.row_max, gain)
    return Run(level, running.sums, running.unit + level, running.largest_unit + level)


@gluon.jit
def end_run(run, running, slices, gain, LIFTS: gl.constexpr):
    """The new `row_max` is only near the highest score, which serves as well."""
    has_risen = run.level > _level_of(running.row_max, gain)
    row_max = gl.where(has_risen, run.level / gl.maximum(gain, 2.0**-100), running.row_max)
    level = _level_of(row_max, gain)
    factor = gl.exp2(run.level - level)
    if not LIFTS:  # the sums of values have no unit of their own
        slices = (slices[0] * by_row(factor, slices[0]),)
    sums = run.sums * by_row(factor, run.sums)
    return Running(row_max, sums, run.unit - level, run.largest_unit - level), slices


@gluon.jit
def _level_of(row_max, gain):
    """Beyond the bounds, either the blocks so far or the plain ones count for nothing."""
    return gl.minimum(gl.maximum(row_max * gain, -OUT_OF_REACH), OUT_OF_REACH)


@gluon.jit
def advance_run(run, peak, gain, exponent, LIFTS: gl.constexpr):
    """Return a block's `Factors`, and the new `Run`."""
    if LIFTS:
        shift = LIFT - peak * gain
        own = -shift
        level = gl.maximum(run.level, own)
        largest_unit = gl.maximum(run.largest_unit, own + exponent)
        unit = gl.maximum(own + exponent, largest_unit - NEGLIGIBLE)
        factors = Factors(gain, shift, gl.exp2(own - level), gl.exp2(run.unit - unit))
        fall = gl.exp2(run.level - level)
    else:
        own = peak * gain
        level = gl.where(own > run.level + HEADROOM, own, run.level)
        unit, largest_unit, fall = run.unit, run.largest_unit, gl.exp2(run.level - level)
        factors = Factors(gain, -level, gl.full_like(gain, 1.0), fall)
    return factors, Run(level, run.sums * by_row(fall, run.sums), unit, largest_unit)


@gluon.jit
def row_peaks(products):
    pairs = products.reshape([ROWS, products.shape[1] // 8, 4, 2])
    peaks = gl.max(gl.max(gl.reduce(pairs, 1, _larger), 2), 1)
    return gl.convert_layout(peaks, gl.SliceLayout(1, products.type.layout), assert_trivial=True)


@gluon.jit
def _larger(a, b):
    """LLVM would make a tree of these. ptxas makes one instruction of each two in a chain."""
    return gl.inline_asm_elementwise("max.s32 $0, $1, $2;", "=r,r,r", [a, b], gl.int32, True, 1)


@gluon.jit
def decay_rarely(sums, decay):
    """`sums * decay`, which a warp skips if all its factors are 1. Gluon has no such branch."""
    COUNT: gl.constexpr = min(sums.shape[1] // 2, 64)  # a thread's entries, so many at a time
    operands = [sums, by_row(decay, sums)]
    return gl.inline_asm_elementwise(
        _decay_code(COUNT), _decay_constraints(COUNT), operands, gl.float32, False, COUNT
    )


@gluon.constexpr_function
def _decay_code(count):
    """A thread's first entry lies in one of its rows, and the third in the other."""
    products = "".join(f"mul.f32 ${x}, ${x}, ${2 * count + x};" for x in range(count))
    return f"""{{
        .reg .pred same;
        setp.eq.f32 same, ${2 * count}, 0f3F800000;
        setp.eq.and.f32 same, ${2 * count + 2}, 0f3F800000, same;
        vote.sync.all.pred same, same, -1;
        @same bra.uni DONE;
        {products}
        DONE:
    }}"""


@gluon.constexpr_function
def _decay_constraints(count):
    return ",".join(["=&f"] * count + [str(x) for x in range(count)] + ["f"] * count)
