"""An 8-bit cache's own codes, laid out as operands, and the queries that go with them.

See `_spec.eight_bit_stored`. A query's products with all that a key has beside its codes are left
in `q_terms`, in the unit of its scale.
"""

import triton
import triton.language as tl

from heedful._backends.common.kernels.centres import EXACT_KEYS, load_entries
from heedful._backends.common.kernels.dequantize import join_parts
from heedful._backends.triton.kernels.eight_bit_codes import (
    BLOCK,
    KEY_UNIT,
    LARGEST_E4M3,
    LARGEST_INT8,
    TINY,
    UNEVEN,
    codes_at,
    in_operand_order,
    value_codes_at,
)
from heedful._backends.triton.kernels.loading import load_rows
from heedful._spec import eight_bit_stored

# A query's terms are for its first keys' entries in the table of centres, for the centre of all
# the others, and for a shift of 1.
TERMS = tl.constexpr(eight_bit_stored.TERMS)
CENTRE_TERM, SHIFT_TERM = EXACT_KEYS, tl.constexpr(EXACT_KEYS.value + 1)


@triton.jit
def load_stored(data, scales, strides, place, FORM: tl.constexpr):
    """A block's codes as int8, its scales and its shifts."""
    DATA: tl.constexpr = FORM.data
    SCALES: tl.constexpr = FORM.scales
    words = load_rows(data, strides.data, place, DATA)
    scale, shift = load_rows(scales, strides.scales, place, SCALES).to(tl.float32).split()
    return join_parts((words.to(tl.int8), (words >> 8).to(tl.int8))), scale, shift


@triton.jit
def lay_keys(rows, scales, shifts, codes, block):
    places = block * BLOCK + tl.arange(0, BLOCK)
    rows = rows.to(codes.k.dtype.element_ty, bitcast=True)
    tl.store(codes_at(codes.k, places, rows.shape[1]), rows)
    tl.store(codes.k_scales + places, scales * KEY_UNIT)
    tl.store(codes.k_shifts + places, shifts * KEY_UNIT)


@triton.jit
def lay_values(rows, scales, codes, block):
    operand = in_operand_order(rows.T).to(codes.v.dtype.element_ty, bitcast=True)
    tl.store(value_codes_at(codes, block, rows.shape[1]), operand)
    tl.store(codes.v_exponents + block * BLOCK + tl.arange(0, BLOCK), tl.log2(scales))
    tl.store(codes.shared_exponents + block, UNEVEN)


@triton.jit
def load_rests(source, head, start, DTYPE: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr):
    """What the terms multiply, for a sequence whose keys begin in slot `start`."""
    terms = tl.arange(0, TERMS)
    rests = tl.zeros([TERMS, WIDTH], DTYPE)
    if source.centres is not None:
        rests = load_entries(source, head, start + terms, None, tl.arange(0, WIDTH), DIM).to(DTYPE)
    return tl.where((terms == SHIFT_TERM)[:, None], 1.0, rests).to(DTYPE)


@triton.jit
def count_rows(sizes):
    return tl.cast(sizes.batch, tl.int64) * sizes.heads * sizes.q_len


@triton.jit
def round_plain_queries(queries, rests, codes, places, inside, all_rows):
    """In e4m3, the second codes of all rows follow the first."""
    WIDTH: tl.constexpr = queries.shape[1]
    CODE: tl.constexpr = codes.q.dtype.element_ty
    LARGEST: tl.constexpr = LARGEST_INT8 if tl.int8 == CODE else LARGEST_E4M3
    wide = queries.to(tl.float32)
    poison = tl.sum(wide * 0, 1)  # NaN if the query is not finite
    reach = tl.where(poison == 0, tl.maximum(tl.max(tl.abs(wide), 1), TINY), 1.0)
    exact = tl.where((poison == 0)[:, None], wide * (1 / reach * LARGEST)[:, None], 0.0)
    pointers = codes_at(codes.q, places, WIDTH)
    if tl.int8 == CODE:
        nearest = (exact + 1.5 * 2**23).to(tl.int32, bitcast=True).to(tl.int8)
        tl.store(pointers, nearest, inside[:, None])
    else:
        first = exact.to(CODE)
        tl.store(pointers, first, inside[:, None])
        second = (exact - first.to(tl.float32)).to(CODE)
        tl.store(codes_at(codes.q, all_rows + places, WIDTH), second, inside[:, None])
    scales = reach * (1 / (LARGEST * KEY_UNIT))
    tl.store(codes.q_scales + places, scales, inside)
    tl.store(codes.q_offsets + places, poison, inside)
    # The shifts hold `KEY_UNIT` themselves.
    units = tl.where(tl.arange(0, TERMS) == SHIFT_TERM, 1 / KEY_UNIT, 1.0)
    terms = tl.dot(queries, rests.T) * (1 / scales)[:, None] * units[None, :]
    tl.store(codes_at(codes.q_terms, places, TERMS), terms, inside[:, None])
