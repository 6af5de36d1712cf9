"""One pass that rounds queries, keys and values to 8 bits. See `_spec.eight_bit`.

Codes lie head by head. Values lie with their keys last, as 8-bit tensor cores need them. Each
sequence's keys start at a multiple of `GRAIN` and are padded to one, so all loads are vectors.
"""

import triton
import triton.language as tl

from heedful._backends.common.kernels.operands import load_tile, point_at
from heedful._backends.common.kernels.tiles import locate_tile
from heedful._backends.triton.kernels.eight_bit_frames import frame_at, largest_of, value_scale
from heedful._spec import eight_bit

GRAIN = tl.constexpr(eight_bit.GRAIN)
WIDEST_ROTATION = tl.constexpr(eight_bit.WIDEST_ROTATION)
HEADROOM = tl.constexpr(eight_bit.HEADROOM)
KEY_UNIT = tl.constexpr(eight_bit.KEY_UNIT)
TINY = tl.constexpr(eight_bit.TINY)
LARGEST_INT8 = tl.constexpr(eight_bit.LARGEST_INT8)
LARGEST_E4M3 = tl.constexpr(eight_bit.LARGEST_E4M3)
LEAST_SHARED = tl.constexpr(eight_bit.LEAST_SHARED)


@triton.jit
def round_tokens(
    q, k, v, codes, rows_first, keys_first, by_rows, by_keys, strides,
    DIM: tl.constexpr, V_DIM: tl.constexpr, ALIGN: tl.constexpr,
    TOKENS: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    """The first programs take tiles of keys and values, and the others tiles of queries."""
    PACKED: tl.constexpr = rows_first.held is not None
    tile, kv_heads = tl.program_id(0), by_keys.sizes.heads
    frames, grains = codes.frames, count_grains(by_rows.sizes, PACKED)
    if tile < by_keys.order.tiles:
        # Here keys have the place of a sequence's queries.
        sequence, head, first, _faulty = locate_tile(
            tile, by_keys.sizes, by_keys.order, keys_first.held, keys_first.walked
        )
        if (first < sequence.q_len) & (sequence.k_len > 0):
            batch, tokens = sequence.batch, first + tl.arange(0, TOKENS)
            length = sequence.q_len
            real, stored = tokens < length, tokens < whole_grains(length)
            lane, start = key_place(batch, sequence.q_start, head, kv_heads, PACKED)
            start += first // GRAIN * GRAIN
            place = lane * grains * GRAIN + start
            frame = frame_at(frames, batch, head, kv_heads, BLOCK_D)
            tokens += sequence.q_start
            k_tile = point_at(k, strides.k, batch, head, tokens, BLOCK_D, ALIGN)
            _round_keys(load_tile(k_tile, real, DIM, "ieee"), frame, codes, place, stored)
            if codes.v is not None:
                v_tile = point_at(v, strides.v, batch, head, tokens, BLOCK_V, ALIGN)
                shared = tl.load(frame + 2 * BLOCK_D)
                rounded, scales = _round_values(load_tile(v_tile, real, V_DIM, "ieee"), shared)
                out_tile = value_codes_at(codes, lane, start, grains, TOKENS, BLOCK_V)
                rounded = in_operand_order(to_e4m3(rounded, codes.v.dtype.element_ty).T)
                tl.store(out_tile, rounded, stored[None, :])
                tl.store(codes.v_scales + place + tl.arange(0, TOKENS), scales, stored)
                own = tl.arange(0, TOKENS // GRAIN)
                uneven = own * 0 + tl.max((scales != shared).to(tl.int32), 0)
                tl.store(codes.uneven + place // GRAIN + own, uneven, first + own * GRAIN < length)
    else:
        sizes = by_rows.sizes
        sequence, head, first, _faulty = locate_tile(
            tile - by_keys.order.tiles, sizes, by_rows.order, rows_first.held, rows_first.walked
        )
        rows = first + tl.arange(0, TOKENS)
        inside = rows < sequence.q_len
        q_tile = point_at(
            q, strides.q, sequence.batch, head, sequence.q_start + rows, BLOCK_D, ALIGN
        )
        frame = frame_at(frames, sequence.batch, head // sizes.group, kv_heads, BLOCK_D)
        places = row_places(sequence, head, rows, sizes, PACKED)
        _round_queries(load_tile(q_tile, inside, DIM, "ieee"), frame, codes, places, inside)


@triton.jit
def whole_grains(length):
    return (length + GRAIN - 1) // GRAIN * GRAIN


@triton.jit
def count_grains(sizes, PACKED: tl.constexpr):
    """Of a lane, which holds one head's keys: of one item, or of all packed sequences."""
    return (sizes.k_len + GRAIN - 1) // GRAIN + (sizes.batch if PACKED else 0)


@triton.jit
def key_place(batch, k_start, kv_head, kv_heads, PACKED: tl.constexpr):
    """Which lane holds a sequence's head, and where in that it starts."""
    if PACKED:
        return kv_head.to(tl.int64), (batch.to(tl.int64) + k_start // GRAIN) * GRAIN
    else:
        return batch.to(tl.int64) * kv_heads + kv_head, batch.to(tl.int64) * 0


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
def value_codes_at(codes, lane, start, grains, KEYS: tl.constexpr, BLOCK_V: tl.constexpr):
    """Pointers to [dims, keys]."""
    starts = (lane * BLOCK_V + tl.arange(0, BLOCK_V)) * grains * GRAIN + start
    return codes.v + starts[:, None] + tl.arange(0, KEYS)[None, :]


@triton.jit
def in_operand_order(x):
    """Reorder the keys of each grain, in weights and values alike, which leaves their product.

    A thread holds the scores of keys 0, 1, 8 and 9, and an 8-bit product takes four neighbours
    from it. In this order, no weight has to move to another thread.
    """
    ROWS: tl.constexpr = x.shape[0]
    KEYS: tl.constexpr = x.shape[1]
    by_thread = tl.permute(tl.reshape(x, [ROWS, KEYS // GRAIN, 2, 4, 2]), [0, 1, 3, 2, 4])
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
def _round_keys(keys, frame, codes, place, stored):
    WIDTH: tl.constexpr = keys.shape[1]
    centre, factors = _load_frame(frame, WIDTH)
    factors = 1 / factors * HEADROOM
    rounded, scales = _rotate_and_round(keys.to(tl.float32) * factors - centre * factors)
    places = place + tl.arange(0, keys.shape[0])
    tl.store(codes_at(codes.k, places, WIDTH), rounded, stored[:, None])
    tl.store(codes.k_scales + places, scales * KEY_UNIT, stored)


@triton.jit
def _round_queries(queries, frame, codes, places, inside):
    """A query that is not finite shows in its offset alone, so that scales can be trusted."""
    WIDTH: tl.constexpr = queries.shape[1]
    centre, factors = _load_frame(frame, WIDTH)
    queries = queries.to(tl.float32)
    offsets = tl.sum(queries * centre, 1)
    rounded, scales = _rotate_and_round(queries * (factors * HEADROOM))
    scales *= min(WIDTH, WIDEST_ROTATION) / (KEY_UNIT * HEADROOM * HEADROOM)
    finite = scales < float("inf")
    tl.store(codes_at(codes.q, places, WIDTH), rounded, inside[:, None])
    tl.store(codes.q_scales + places, tl.where(finite, scales, 1.0), inside)
    tl.store(codes.q_offsets + places, tl.where(finite, offsets, float("nan")), inside)


@triton.jit
def _round_values(values, shared):
    """The codes before their rounding, and the scales."""
    values = values.to(tl.float32)
    finite = tl.abs(values) < float("inf")
    largest = tl.max(tl.where(finite, tl.abs(values), 0.0), 1)
    shares = (largest <= shared * LARGEST_E4M3) & (largest >= shared * LEAST_SHARED)
    own = value_scale(largest.to(tl.int32, bitcast=True) >> 23)
    scales = tl.where(shares | (largest == 0), shared, own)
    return tl.where(finite, values * (1 / scales)[:, None], float("nan")), scales


@triton.jit
def _load_frame(frame, WIDTH: tl.constexpr):
    dims = tl.arange(0, WIDTH)[None, :]
    return tl.load(frame + dims), tl.load(frame + WIDTH + dims)


@triton.jit
def _rotate_and_round(x):
    ROWS: tl.constexpr = x.shape[0]
    WIDTH: tl.constexpr = x.shape[1]
    SIZE: tl.constexpr = min(WIDTH, WIDEST_ROTATION)
    largest = tl.maximum(largest_of(x), TINY)
    finite = largest < float("inf")
    unit = tl.where(finite[:, None], x / largest[:, None], 0.0).to(tl.float16)
    rotated = tl.dot(unit.reshape(ROWS * WIDTH // SIZE, SIZE), _rotation(SIZE)).reshape(ROWS, WIDTH)
    reach = tl.maximum(tl.max(tl.abs(rotated), 1), 1.0)
    # The sum's last place is 1, so its lowest byte is the nearest code.
    sums = rotated * (1 / reach * LARGEST_INT8)[:, None] + 1.5 * 2**23
    scales = tl.where(finite, largest * (reach / (LARGEST_INT8 * SIZE)), float("nan"))
    return sums.to(tl.int32, bitcast=True).to(tl.int8), scales


@triton.jit
def _rotation(SIZE: tl.constexpr):
    index = tl.arange(0, SIZE)
    bits = index[:, None] & (index[None, :] ^ (index[:, None] >> 1))
    bits ^= bits >> 4
    is_odd = (0x6996 >> (bits & 15)) & 1  # the parities of 0 to 15
    return tl.where(is_odd != 0, -1.0, 1.0).to(tl.float16)
