"""The 8-bit codes of a block of queries, keys or values, and their places. See `_spec.eight_bit`.

Codes lie head by head. Each sequence's keys are padded to whole blocks. A block of values lies
with its keys last, as 8-bit tensor cores need it.
"""

import triton
import triton.language as tl

from heedful._backends.triton.kernels.eight_bit_frames import rotation
from heedful._spec import eight_bit

BLOCK = tl.constexpr(eight_bit.BLOCK)
UNEVEN = tl.constexpr(1000.0)  # in place of a block's shared exponent
TOP_EXPONENT = tl.constexpr(eight_bit.TOP_EXPONENT)
WIDEST_ROTATION = tl.constexpr(eight_bit.WIDEST_ROTATION)
KEY_UNIT = tl.constexpr(eight_bit.KEY_UNIT)
TINY = tl.constexpr(eight_bit.TINY)
LARGEST_INT8 = tl.constexpr(eight_bit.LARGEST_INT8)
LARGEST_E4M3 = tl.constexpr(eight_bit.LARGEST_E4M3)
MOST_OVER_MEAN = tl.constexpr(eight_bit.MOST_OVER_MEAN)
MOST_OVER_LEAST = tl.constexpr(eight_bit.MOST_OVER_LEAST)
LEAST_SHARED = tl.constexpr(eight_bit.LEAST_SHARED)


@triton.jit
def load_frame(frame, DTYPE: tl.constexpr, BLOCK_D: tl.constexpr, FOR_KEYS: tl.constexpr):
    """Each slice's matrix and centre. The factors are powers of two, so 16 bits hold a matrix.

    Several matrices at once would overfill a small GPU, so their factors then stand for them.
    """
    SIZE: tl.constexpr = min(BLOCK_D, WIDEST_ROTATION)
    matrices, centres = (), ()
    for first in tl.static_range(0, BLOCK_D, SIZE):
        dims = first + tl.arange(0, SIZE)
        factors = tl.load(frame + BLOCK_D + dims)
        factors = 1 / factors if FOR_KEYS else factors
        matrices += (rotation(factors).to(DTYPE).T if SIZE == BLOCK_D else factors,)
        centres += (tl.load(frame + dims)[None, :],)
    return matrices, centres


@triton.jit
def round_keys(slices, seen, matrices, centres, codes, block):
    rotated = ()
    for index in tl.static_range(len(slices)):
        rotated += (_rotate(slices[index], matrices[index]) - centres[index],)
    places = block * BLOCK + tl.arange(0, BLOCK)
    reach = _reach_of(rotated)
    counted = tl.where((seen != 0) & (reach < float("inf")), reach, 0.0)
    largest, least, total = tl.reduce((counted, counted, counted), 0, _extremes_and_sum)
    shares = (largest <= total * (MOST_OVER_MEAN / BLOCK)) & (largest < least * MOST_OVER_LEAST)
    scales = _store_codes(rotated, tl.where(shares, largest, reach), codes.k, places, places >= 0)
    tl.store(codes.k_scales + places, scales * KEY_UNIT)
    tl.store(
        codes.shared_scales + block, tl.where(shares, largest * (1 / LARGEST_INT8) * KEY_UNIT, 0.0)
    )


@triton.jit
def round_queries(slices, matrices, centres, codes, places, inside):
    """A query that is not finite shows in its offset alone, so that scales can be trusted."""
    SIZE: tl.constexpr = slices[0].shape[1]
    rotated, offsets = (), 0.0
    for index in tl.static_range(len(slices)):
        rotated += (_rotate(slices[index], matrices[index]),)
        offsets += tl.sum(rotated[index] * (centres[index] * (1 / SIZE)), 1)
    scales = _store_codes(rotated, _reach_of(rotated), codes.q, places, inside)
    scales *= 1 / (SIZE * KEY_UNIT)
    finite = scales < float("inf")
    tl.store(codes.q_scales + places, tl.where(finite, scales, 1.0), inside)
    tl.store(codes.q_offsets + places, tl.where(finite, offsets, float("nan")), inside)


@triton.jit
def _rotate(tile, matrix):
    if len(matrix.shape) == 1:
        return tl.dot(tile, rotation(matrix).to(tile.dtype).T)
    else:
        return tl.dot(tile, matrix)


@triton.jit
def _reach_of(slices):
    """One entry that was not finite has spread over its slice, so that this is not finite."""
    reach = tl.full([BLOCK], TINY, tl.float32)
    for index in tl.static_range(len(slices)):
        reach = tl.maximum(reach, tl.max(tl.abs(slices[index]), 1), tl.PropagateNan.ALL)
    return reach


@triton.jit
def _store_codes(slices, reach, tensor, places, inside):
    """Return the scales."""
    SIZE: tl.constexpr = slices[0].shape[1]
    pointers = tensor + places[:, None] * (len(slices) * SIZE) + tl.arange(0, SIZE)[None, :]
    for index in tl.static_range(len(slices)):
        # The sum's last place is 1, so its lowest byte is the nearest code.
        sums = slices[index] * (1 / reach * LARGEST_INT8)[:, None] + 1.5 * 2**23
        rounded = sums.to(tl.int32, bitcast=True).to(tl.int8)
        tl.store(pointers + index * SIZE, rounded, inside[:, None])
    return tl.where(reach < float("inf"), reach * (1 / LARGEST_INT8), float("nan"))


@triton.jit
def first_block(batch, k_start, kv_head, sizes, PACKED: tl.constexpr):
    """The number of the block with a sequence's first keys, in one head."""
    blocks = (sizes.k_len + BLOCK - 1) // BLOCK
    if PACKED:
        return kv_head * (blocks + sizes.batch) + batch + k_start // BLOCK
    else:
        return (batch * (sizes.heads // sizes.group) + kv_head) * blocks


@triton.jit
def row_places(sequence, head, rows, sizes, PACKED: tl.constexpr):
    lane = head.to(tl.int64)
    if not PACKED:
        lane += sequence.batch.to(tl.int64) * sizes.heads
    return lane * sizes.q_len + sequence.q_start + rows


@triton.jit
def codes_at(tensor, places, WIDTH: tl.constexpr):
    return tensor + places[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]


@triton.jit
def value_codes_at(codes, block, BLOCK_V: tl.constexpr):
    """Pointers to [dims, keys]."""
    return codes_at(codes.v, block * BLOCK_V + tl.arange(0, BLOCK_V), BLOCK)


@triton.jit
def in_operand_order(x):
    """Reorder each 16 keys, in weights and values alike, which leaves their product.

    A thread holds the scores of keys 0, 1, 8 and 9, and an 8-bit product takes four neighbours
    from it. In this order, no weight has to move to another thread.
    """
    ROWS: tl.constexpr = x.shape[0]
    KEYS: tl.constexpr = x.shape[1]
    by_thread = tl.permute(tl.reshape(x, [ROWS, KEYS // 16, 2, 4, 2]), [0, 1, 3, 2, 4])
    return tl.reshape(by_thread, [ROWS, KEYS])


@triton.jit
def to_e4m3(x, DTYPE: tl.constexpr):
    """Without fp8 units, float16 holds the same numbers."""
    if tl.float16 == DTYPE:
        power = (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        rounder = tl.maximum(power, 2.0**-6) * (1.5 * 2**20)  # its last place is e4m3's
        x = (x + rounder) - rounder
    return x.to(DTYPE)


@triton.jit
def round_values(values, codes, block):
    values = values.to(tl.float32)
    values += values * 0  # infinities become NaN, which `tl.max` passes over
    largest = tl.max(tl.abs(values), 1)
    largest = tl.where(largest > 0, largest, 0.0)
    shared = _value_exponent(tl.max(largest, 0))
    least = tl.min(tl.where(largest == 0, float("inf"), largest), 0)
    shares = least >= _power_of_two(shared) * LEAST_SHARED
    exponents = tl.where(shares, shared, _value_exponent(largest))
    values = values * _power_of_two(-exponents)[:, None]
    rounded = in_operand_order(to_e4m3(values, codes.v.dtype.element_ty).T)
    tl.store(value_codes_at(codes, block, values.shape[1]), rounded)
    tl.store(codes.v_exponents + block * BLOCK + tl.arange(0, BLOCK), exponents.to(tl.float32))
    tl.store(codes.shared_exponents + block, tl.where(shares, shared.to(tl.float32), UNEVEN))


@triton.jit
def _extremes_and_sum(largest, least, total, other_largest, other_least, other_total):
    """In one reduction, since each makes all the warps wait."""
    return tl.maximum(largest, other_largest), tl.minimum(least, other_least), total + other_total


@triton.jit
def _value_exponent(largest):
    return tl.maximum((largest.to(tl.int32, bitcast=True) >> 23) - TOP_EXPONENT, 1) - 127


@triton.jit
def _power_of_two(exponent):
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)
