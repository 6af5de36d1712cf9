"""PyTorch's pointwise operations where Triton's mean something else, for the users' functions."""

import triton
import triton.language as tl

_LOAD = (
    "{{ .reg .pred p; .reg .b64 at; setp.ne.b32 p, $3, 0; mad.wide.u32 at, $2, {0}, $1;"
    " mov.b{1} $0, {2}; @p ld.global.b{1} $0, [at]; }}"
)
_LOAD_HALF = tl.constexpr(_LOAD.format(2, 16, 0x7FFF))
_LOAD_WORD = tl.constexpr(_LOAD.format(4, 32, 0x7FFFFFFF))


@triton.jit
def floor_divide(x, y):
    """What a division by zero gives is never used."""
    y = tl.where(y == 0, 1, y)
    return x // y - ((x % y != 0) & ((x < 0) != (y < 0))).to(x.dtype)


@triton.jit
def remainder(x, y):
    y = tl.where(y == 0, 1, y)
    rest = x % y
    return tl.where((rest != 0) & ((rest < 0) != (y < 0)), rest + y, rest)


@triton.jit
def floor_divide_by_number(x, y, reciprocal):
    """The quotient of a negative number is the complement of its complement's."""
    sign, factor, shift = reciprocal
    x *= sign
    flip = x >> 31
    doubled = ((x ^ flip) * 2).to(tl.uint32)
    return (
        tl.umulhi(doubled, tl.cast(factor, tl.int32).to(tl.uint32)).to(tl.int32) >> shift
    ) ^ flip


@triton.jit
def remainder_by_number(x, y, reciprocal):
    return x - floor_divide_by_number(x, y, reciprocal) * y


@triton.jit
def gap_between(places, SIGN: tl.constexpr, DTYPE: tl.constexpr):
    """`kv_idx - q_idx` times a sign. Where it comes in two parts, equal gaps share their work."""
    if len(places) > 4:
        return (places.gap * SIGN).to(DTYPE) + (places.further * SIGN).to(DTYPE)
    else:
        return ((places.kv_idx - places.q_idx) * SIGN).to(DTYPE)


@triton.jit
def shift_left(x, count):
    return tl.where((count < 0) | (count > 63), 0, x << (count & 63))


@triton.jit
def shift_right(x, count):
    most: tl.constexpr = x.dtype.primitive_bitwidth - 1
    return x >> tl.where((count < 0) | (count > most), most, count)


@triton.jit
def whole_power(x, exponent):
    """Past an exponent of 127 only 0, 1 and -1 stay in range, and they go by its last bit."""
    x, exponent = tl.broadcast(x, exponent)
    bits = tl.where((exponent < 0) | (exponent > 127), 126 + (exponent & 1), exponent)
    result, square = x * 0 + 1, x
    for bit in tl.static_range(7):
        result = tl.where(((bits >> bit) & 1) != 0, result * square, result)
        square *= square
    return tl.where((exponent < 0) & (tl.abs(x) != 1), 0, result)


@triton.jit
def power(x, exponent):
    x, exponent = tl.broadcast(x, exponent)
    size = tl.exp2(exponent * tl.log2(tl.abs(x)))
    signed = tl.where(tl.floor(exponent * 0.5) * 2 == exponent, size, -size)
    result = tl.where(x < 0, tl.where(tl.floor(exponent) == exponent, signed, float("nan")), size)
    return tl.where((exponent == 0) | (x == 1), 1.0, result)


@triton.jit
def round_to_bfloat16(x):
    """In integers, since not every device has that type."""
    bits = x.to(tl.int32, bitcast=True)
    rounded = ((bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000).to(tl.float32, bitcast=True)
    return tl.where(x != x, x, rounded)


@triton.jit
def read(flat, place, inside):
    """A flat tensor always has a first entry, which stands in for those out of range."""
    return tl.load(flat + tl.where(inside, place, 0))


@triton.jit
def read_or_nan(flat, place, inside, REPEATS: tl.constexpr):
    """Where a thread's places repeat, the load is assembly of which LLVM may drop the copies."""
    DTYPE: tl.constexpr = flat.dtype.element_ty
    if REPEATS and DTYPE.primitive_bitwidth <= 32:
        operands = [flat, place, inside.to(tl.int32)]
        if DTYPE.primitive_bitwidth == 16:
            bits = tl.inline_asm_elementwise(_LOAD_HALF, "=h,l,r,r", operands, tl.int16, True, 1)
        else:
            bits = tl.inline_asm_elementwise(_LOAD_WORD, "=r,l,r,r", operands, tl.int32, True, 1)
        return bits.to(DTYPE, bitcast=True)
    else:
        return tl.where(inside, read(flat, place, inside).to(tl.float32), float("nan"))


@triton.jit
def add_to_table(sums, place, inside, terms, counts, CLAMPED: tl.constexpr):
    """Add the `terms` of a tile where it `counts`. Those of one entry are summed first if cheap."""
    terms = tl.where(counts & inside, terms, 0.0)
    if len(place.shape) == 0:
        _add_terms(sums, place, tl.sum(tl.sum(terms, 1), 0))
    else:
        if place.shape[0] == 1:
            terms = tl.sum(terms, 0)[None, :]
        elif place.shape[1] == 1:
            terms = tl.sum(terms, 1)[:, None]
        elif CLAMPED:  # so many terms may belong to the first or the last entry
            terms = _add_those_of(sums, place, terms, tl.min(tl.min(place, 1), 0))
            terms = _add_those_of(sums, place, terms, tl.max(tl.max(place, 1), 0))
        _add_terms(sums, place, terms)


@triton.jit
def _add_those_of(sums, place, terms, chosen):
    """Return the other terms."""
    _add_terms(sums, chosen, tl.sum(tl.sum(tl.where(place == chosen, terms, 0.0), 1), 0))
    return tl.where(place == chosen, 0.0, terms)


@triton.jit
def _add_terms(sums, place, terms):
    tl.atomic_add(sums + place, terms.to(sums.dtype.element_ty), terms != 0, sem="relaxed")
