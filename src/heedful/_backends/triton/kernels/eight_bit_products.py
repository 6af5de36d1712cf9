"""The forward kernel's products over the codes that `eight_bit_codes` leaves."""

from typing import NamedTuple

import triton
import triton.language as tl

from heedful._backends.triton.kernels.eight_bit_codes import (
    BLOCK,
    LARGEST_E4M3,
    UNEVEN,
    codes_at,
    first_block,
    in_operand_order,
    row_places,
    to_e4m3,
    value_codes_at,
)
from heedful._runtime.records import record
from heedful._spec import eight_bit

LEAST_PEAK = tl.constexpr(eight_bit.LEAST_PEAK)


@record
class CodedTile(NamedTuple):
    """A tile's queries, and where its keys lie."""

    queries: tl.tensor
    row_scales: tl.tensor
    offsets: tl.tensor
    softmax_scale: tl.tensor  # one for each row, if the rows' scales are folded into it
    first_block: tl.tensor


@triton.jit
def load_coded_tile(codes, extras, sizes, scoring, sequence, head, rows, WIDTH: tl.constexpr):
    PACKED: tl.constexpr = extras.cu_seqlens_q is not None
    places = row_places(sequence, head, tl.minimum(rows, sequence.q_len - 1), sizes, PACKED)
    row_scales = tl.load(codes.q_scales + places)
    softmax_scale = scoring.softmax_scale
    if codes.folded is not None:
        softmax_scale = row_scales * scoring.softmax_scale
    block = first_block(sequence.batch, sequence.k_start, head // sizes.group, sizes, PACKED)
    return CodedTile(
        tl.load(codes_at(codes.q, places, WIDTH)), row_scales, tl.load(codes.q_offsets + places),
        softmax_scale, block.to(tl.int64),
    )  # fmt: skip


@triton.jit
def multiply_codes(codes, tile, key, columns):
    """If the rows' scales are folded, the products lack those, and the offsets."""
    places = tile.first_block * BLOCK + key + columns
    keys = tl.load(codes_at(codes.k, places, tile.queries.shape[1]))
    key_scales = tl.load(codes.k_scales + places)
    products = tl.dot(tile.queries, keys.T).to(tl.float32) * key_scales[None, :]
    if codes.folded is None:
        products = products * tile.row_scales[:, None] + tile.offsets[:, None]
    return products


@triton.jit
def weigh_coded_values(codes, tile, key, columns, scores, exponent, weights, WIDTH: tl.constexpr):
    """One block's share of the sums. It starts from zero, since fp8 units keep few bits of one."""
    block = tile.first_block + key // BLOCK
    values = tl.load(value_codes_at(codes, block, WIDTH))
    peaks = tl.exp2(tl.fma(tl.max(scores, 1), exponent.gain, -exponent.shift))
    shared = tl.load(codes.shared_exponents + block)
    unit = tl.exp2(shared)
    if shared == UNEVEN:
        weights *= tl.exp2(tl.load(codes.v_exponents + block * BLOCK + columns))[None, :]
        peaks, unit = tl.max(weights, 1), 1.0
    peaks = tl.maximum(peaks, LEAST_PEAK)
    rounded = to_e4m3(weights * (1 / peaks * LARGEST_E4M3)[:, None], codes.v.dtype.element_ty)
    return tl.dot(in_operand_order(rounded), values.T) * (peaks * (unit / LARGEST_E4M3))[:, None]


@triton.jit
def lacking_products(codes, tile, row_sum):
    """What `multiply_codes` left out of each row's products. NaN if its query is not finite."""
    lacking = tl.zeros_like(row_sum)
    if codes.folded is not None:
        lacking = tl.where(row_sum == 0, 0.0, tile.offsets)
    return lacking


@triton.jit
def keep_finite(result, DTYPE: tl.constexpr):
    """Rounded weights may add up to more than 1, and carry the largest values out of range."""
    LARGEST: tl.constexpr = 65504.0 if tl.float16 == DTYPE else 255 * 2.0**120
    overshoots = (tl.abs(result) > LARGEST) & (tl.abs(result) < float("inf"))
    return tl.where(overshoots, tl.where(result < 0, -LARGEST, LARGEST), result)
