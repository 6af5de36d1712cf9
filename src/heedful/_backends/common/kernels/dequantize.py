"""From int16 words of codes to values, in registers. `_cache/formats.py` defines the formats.

A tile's columns come out by part: the first code of every word, then the second, and so on.
Neighbouring words then share each instruction, and no value moves between threads.
"""

import triton
import triton.language as tl


@triton.jit
def dequantize(words, scale, shift, FORM: tl.constexpr):
    """`scale` and `shift` have one entry for each word, or for each row."""
    PER_WORD: tl.constexpr = FORM.per_word
    parts = ()
    for part in tl.static_range(PER_WORD):
        parts += (_part(words, scale, shift, part, FORM),)
    return parts


@triton.jit
def scale_and_shift(loaded, FORM: tl.constexpr):
    """From a block's pairs, or its scales and offsets."""
    if FORM.is_static:
        scale, shift = loaded[0], tl.zeros_like(loaded[0])
    elif len(loaded) == 1:
        scale, shift = split_parts(loaded[0], 2)
        if FORM.use_ptx:
            scale, shift = _paired(scale), _paired(shift)
    else:
        scale, offset = loaded
        shift = (offset.to(tl.float32) * FORM.offset_unit * scale.to(tl.float32)).to(scale.dtype)
    return scale, shift


@triton.jit
def _paired(x):
    """`x` itself, from one real instruction. ptxas would otherwise pair it up again at each use."""
    SAME: tl.constexpr = (
        "max.bf16x2 $0, $1, $1;" if x.dtype == tl.bfloat16 else "max.f16x2 $0, $1, $1;"
    )
    return tl.inline_asm_elementwise(SAME, "=r,r", [x], x.dtype, True, 2)


@triton.jit
def split_parts(tile, PER_WORD: tl.constexpr):
    """Cut a tile of whole rows as `dequantize` cuts its own."""
    ROWS: tl.constexpr = tile.shape[0]
    WORDS: tl.constexpr = tile.shape[1] // PER_WORD
    if PER_WORD == 4:
        even, odd = tile.reshape(ROWS, WORDS, 2, 2).split()
        first, third = even.split()
        second, fourth = odd.split()
        return first, second, third, fourth
    elif PER_WORD == 2:
        return tile.reshape(ROWS, WORDS, 2).split()
    else:
        return (tile,)


@triton.jit
def join_parts(parts):
    tile = parts[0]
    if len(parts) == 4:
        tile = tl.join(tl.join(parts[0], parts[2]), tl.join(parts[1], parts[3]))
    elif len(parts) == 2:
        tile = tl.join(parts[0], parts[1])
    return tile.reshape(parts[0].shape[0], parts[0].shape[1] * len(parts))


@triton.jit
def _part(words, scale, shift, PART: tl.constexpr, FORM: tl.constexpr):
    if FORM.use_ptx:
        PTX: tl.constexpr = _paired_ptx(FORM.code, PART, scale.dtype == tl.bfloat16, FORM.nan_codes)
        operands = [words, scale, shift]
        return tl.inline_asm_elementwise(PTX, "=r,r,r,r", operands, scale.dtype, True, 2)
    else:
        bits = words.to(tl.int32) >> (PART * 16 // FORM.per_word)
        if FORM.code == "int4":
            code = (bits & 15).to(tl.float32)
        elif FORM.code == "int8":
            code = bits.to(tl.int8).to(tl.float32)
        else:
            # e4m3 is float16 with a shorter exponent, so this needs no fp8 hardware.
            half = ((bits & 0x80) << 8) | ((bits & 0x7F) << 7)
            code = half.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256
            if FORM.fnuz:
                code = tl.where((bits & 0xFF) == 0x80, float("nan"), code * 0.5)
            elif FORM.nan_codes:
                code = tl.where((bits & 0x7F) == 0x7F, float("nan"), code)
        return (code * scale.to(tl.float32) + shift.to(tl.float32)).to(scale.dtype)


@triton.constexpr_function
def _paired_ptx(code, part, bfloat16, nan_codes):
    """Two values for each instruction, with no conversions: those run at a quarter of the rate.

    Bits that are put below the exponent of `base` add their integer value to it.
    """
    fma = f"fma.rn.{'bf16x2' if bfloat16 else 'f16x2'}"
    base, one, minus_one = (0x4300, 0x3F80, 0xBF80) if bfloat16 else (0x6400, 0x3C00, 0xBC00)

    def both(value):
        return hex(value * 0x10001)

    if code == "int4":
        steps = [
            f"shr.b32 x, $1, {4 * part}",
            f"lop3.b32 x, x, {both(0x0F)}, {both(base)}, 0xea",
            f"mov.b32 y, {both(one)}; mov.b32 z, {both(base | 0x8000)}; {fma} x, x, y, z",
        ]
    elif code == "int8":
        # The low seven bits, less the sign bit's 128: bfloat16 has no room for all eight.
        steps = [
            f"shr.b32 y, $1, {8 * part}",
            f"lop3.b32 x, y, {both(0x7F)}, {both(base)}, 0xea",
            f"lop3.b32 y, y, {both(0x80)}, {both(base)}, 0xea",
            f"mov.b32 z, {both(minus_one)}; {fma} x, y, z, x",
        ]
    else:
        gap, rebias = (4, 0x7B80) if bfloat16 else (1, 0x5C00)
        # Only NaN's code carries into the one bit of float16's exponent that is still clear.
        keep_nan = f"add.u32 z, x, {both(0x80)}; lop3.b32 x, z, {both(0x4000)}, x, 0xea"
        steps = [
            f"shl.b32 y, $1, {8 - 8 * part}; shr.b32 x, y, {gap}",
            f"and.b32 x, x, {both(0x7F00 >> gap)}; lop3.b32 x, y, {both(0x8000)}, x, 0xea",
            *([keep_nan] if nan_codes else []),
            f"mov.b32 y, {both(rebias)}; mov.b32 z, {both(0x8000)}; {fma} x, x, y, z",
        ]
    return f"{{.reg .b32 x, y, z; {'; '.join(steps)}; {fma} $0, x, $2, $3;}}"
