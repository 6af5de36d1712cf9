"""`dequantize` for the latent kernel, whose time goes into it: the same bits in fewer instructions.

Both short ways for bfloat16 move a code's bits to the low end of the number's range, where
subnormal numbers keep them linear, and multiply them back up.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from heedful._backends.common.kernels.dequantize import dequantize

EXPONENT = gl.constexpr(0x7F80)
FP8_GAIN = gl.constexpr(0x7B80)  # 2**120


@gluon.jit
def factors_of(pairs, DTYPE: gl.constexpr, CONFIG: gl.constexpr):
    """The scale and shift for `expand`, and a power of two that it leaves for the products.

    A whole fp8 scale could overflow with the gain, and its fraction gives the same rounding.
    """
    scale, shift = halves_of(pairs, DTYPE)
    power = gl.zeros_like(pairs).to(gl.float32) + 1.0
    if CONFIG.keys.code == "fp8" and gl.bfloat16 == DTYPE:
        power = ((pairs & EXPONENT) << 16).to(gl.float32, bitcast=True)
        power = gl.where(power == 0, 1.0, power + scale.to(gl.float32) * 0.0)  # which keeps a NaN
        scale = (pairs & (0xFFFF - EXPONENT) | FP8_GAIN).to(gl.int16).to(DTYPE, bitcast=True)
    elif gl.bfloat16 == DTYPE:
        scale = (scale.to(gl.float32) * 64).to(DTYPE)
    return scale, shift, power


@gluon.jit
def expand(words, scale, shift, CONFIG: gl.constexpr):
    """The first code of every word, and the second."""
    FORM: gl.constexpr = CONFIG.keys
    if gl.bfloat16 == scale.dtype:
        parts = ()
        for part in gl.static_range(2):
            operands = [words, scale, shift]
            parts += (
                gl.inline_asm_elementwise(
                    _expanding_ptx(FORM.code, part), "=r,r,r,r", operands, gl.bfloat16, True, 2
                ),
            )
        return parts
    else:
        return dequantize(words, scale, shift, FORM)


@gluon.constexpr_function
def _expanding_ptx(code, part):
    if code == "fp8":  # which has no shift
        steps = [
            f"prmt.b32 x, $1, 0, {('0xa280', '0xb391')[part]}",  # each code below its sign
            "shl.b32 x, x, 4; and.b32 x, x, 0x87f087f0",
            "mul.rn.bf16x2 $0, x, $2",
        ]
    else:
        steps = [
            f"shr.b32 x, $1, {8 * part}",
            "lop3.b32 x, x, 0x00ff00ff, 0x00800080, 0x6a",  # (code + 128) * 2**-133
            "mov.b32 y, 0x7f007f00; mov.b32 z, 0xc000c000; fma.rn.bf16x2 x, x, y, z",  # code / 64
            "fma.rn.bf16x2 $0, x, $2, $3",
        ]
    return f"{{.reg .b32 x, y, z; {'; '.join(steps)};}}"


@gluon.jit
def halves_of(pairs, DTYPE: gl.constexpr):
    low, high = pairs.to(gl.int16), (pairs >> 16).to(gl.int16)
    return low.to(DTYPE, bitcast=True), high.to(DTYPE, bitcast=True)
