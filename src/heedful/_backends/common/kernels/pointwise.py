"""PyTorch's pointwise operations where Triton's mean something else, for the users' functions."""

import triton
import triton.language as tl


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
def add_to_table(sums, place, inside, terms, counts):
    """Add the `terms` of a tile where it `counts`. Those of one entry are summed first if cheap."""
    terms = tl.where(counts & inside, terms, 0.0)
    place += tl.zeros([1, 1], tl.int32)
    if place.shape[0] == 1:
        terms = tl.sum(terms, 0, keep_dims=True)
    if place.shape[1] == 1:
        terms = tl.sum(terms, 1, keep_dims=True)
    tl.atomic_add(sums + place, terms.to(sums.dtype.element_ty), terms != 0, sem="relaxed")
