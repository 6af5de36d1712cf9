"""Each KV head's frame for 8-bit products, from a sample of its keys. See `_spec.eight_bit`.

A frame is two rows of float32: the centre, balanced and rotated as keys are, and the factors.
"""

import triton
import triton.language as tl

from heedful._backends.common.kernels.operands import load_tile, point_at
from heedful._backends.common.kernels.overlap import wait_for_previous_kernel
from heedful._backends.common.kernels.tiles import sequence_at
from heedful._backends.common.kernels.visibility import Mask, row_positions, visible_keys
from heedful._spec import eight_bit

SAMPLES = tl.constexpr(eight_bit.SAMPLES)
FEWEST_TO_BALANCE = tl.constexpr(eight_bit.FEWEST_TO_BALANCE)
MOST_SHIFT = tl.constexpr(eight_bit.MOST_SHIFT)
SPREAD_BITS = tl.constexpr(eight_bit.SPREAD_BITS)
HIDING_BIAS = tl.constexpr(eight_bit.HIDING_BIAS)
WIDEST_ROTATION = tl.constexpr(eight_bit.WIDEST_ROTATION)
CHUNK = tl.constexpr(256)


@triton.jit
def find_frames(
    k, frames, extras, tiling, k_strides,
    DIM: tl.constexpr, BLOCK_D: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    """One program for each sequence and KV head."""
    wait_for_previous_kernel(OVERLAPS)
    mask, sizes = Mask(*extras.mask, *tiling.mask), tiling.sizes
    kv_heads = sizes.heads // sizes.group
    batch, kv_head = tl.program_id(0) // kv_heads, tl.program_id(0) % kv_heads
    sequence, _faulty = sequence_at(batch, sizes, extras.cu_seqlens_q, extras.cu_seqlens_k)
    picks, real = pick_sample(sequence, mask, kv_head * sizes.group)
    tokens = sequence.k_start + picks
    frame = frame_at(frames, batch, kv_head, kv_heads, BLOCK_D)

    # Without vector loads, each thread gets a whole channel, and can count in it alone.
    k_tile = point_at(k, k_strides, batch, kv_head, tokens, BLOCK_D, 1)
    store_frame(frame, load_tile(k_tile, real, DIM, "ieee"), real, DIM)


@triton.jit
def store_frame(frame, sample, real, DIM: tl.constexpr):
    BLOCK_D: tl.constexpr = sample.shape[1]
    centre, factors = _centre_and_factors(sample, real, DIM)
    SIZE: tl.constexpr = min(BLOCK_D, WIDEST_ROTATION)
    groups = (centre / factors).reshape(BLOCK_D // SIZE, SIZE)
    signs = rotation(tl.full([SIZE], 1, tl.float32)).T
    rotated = tl.sum(groups[:, :, None] * signs[None, :, :], 1)
    tl.store(frame + tl.arange(0, BLOCK_D), rotated.reshape(BLOCK_D))
    tl.store(frame + BLOCK_D + tl.arange(0, BLOCK_D), factors)


@triton.jit
def frame_at(frames, batch, kv_head, kv_heads, BLOCK_D: tl.constexpr):
    return frames + (batch.to(tl.int64) * kv_heads + kv_head) * (2 * BLOCK_D)


@triton.jit
def rotation(factors):
    """The transpose of `_spec.eight_bit`'s matrix, with a factor on each column."""
    index = tl.arange(0, factors.shape[0])
    spread = _spread_bits(index)
    signed = factors.to(tl.int32, bitcast=True) ^ _parity_as_sign(spread & (spread >> 4))
    bits = signed[None, :] ^ _parity_as_sign(spread[:, None] & spread[None, :])
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _spread_bits(x):
    """Seven bits, each to a hexadecimal digit of its own."""
    x = (x | (x << 12)) & 0x000F000F
    x = (x | (x << 6)) & 0x03030303
    return (x | (x << 3)) & 0x11111111


@triton.jit
def _parity_as_sign(spread):
    """One multiplication adds up the digits."""
    return ((spread * 0x01111111) << 7) & -(2**31)


@triton.jit
def pick_sample(sequence, mask, head):
    slots = tl.arange(0, SAMPLES)
    picks, count = slots * 0, 0
    if sequence.q_len > 0:
        if mask.dense is None and mask.prefixes is None and mask.prefix is None:
            first = visible_keys(count, sequence, mask).start
            count = visible_keys(sequence.q_len - 1, sequence, mask).stop - first
            picks = first + _ranks(slots, count)
        else:
            for key in range(0, sequence.k_len, CHUNK):
                count += tl.sum(are_seen(key + tl.arange(0, CHUNK), sequence, mask, head), 0)
            ranks = _ranks(slots, count)
            for key in range(0, sequence.k_len, CHUNK):
                seen = are_seen(key + tl.arange(0, CHUNK), sequence, mask, head)
                picks += tl.sum((tl.cumsum(seen, 0)[None, :] <= ranks[:, None]).to(tl.int32), 1)
                ranks -= tl.sum(seen, 0)
    return picks, slots < count


@triton.jit
def _ranks(slots, count):
    return tl.where(count < SAMPLES, slots, (2 * slots + 1) * count // (2 * SAMPLES))


@triton.jit
def are_seen(keys, sequence, mask, head):
    """1 for the keys that the row at their own position sees, or the last row."""
    last = keys * 0 + sequence.q_len - 1
    own = tl.minimum(tl.maximum(keys - row_positions(keys * 0, sequence, mask), 0), last)
    seen = _sees(own, keys, sequence, mask, head) | _sees(last, keys, sequence, mask, head)
    return seen.to(tl.int32)


@triton.jit
def _sees(rows, keys, sequence, mask, head):
    intervals = visible_keys(rows, sequence, mask)
    in_lead = (keys >= intervals.lead_start) & (keys < intervals.lead_stop)
    seen = (keys < intervals.stop) & ((keys >= intervals.start) | in_lead)
    if mask.dense is not None:
        strides = mask.dense_strides
        places = sequence.batch.to(tl.int64) * strides.batch + head.to(tl.int64) * strides.head
        places += rows.to(tl.int64) * (0 if strides.row is None else strides.row)
        places += keys.to(tl.int64) * (1 if strides.key is None else strides.key)
        entries = tl.load(mask.dense + places, seen, other=0)
        if entries.dtype.is_int():
            seen &= entries != 0
        else:
            seen &= entries.to(tl.float32) > HIDING_BIAS
    return seen


@triton.jit
def _centre_and_factors(keys, real, DIM: tl.constexpr):
    bits = keys.to(tl.int16, bitcast=True).to(tl.int32)
    DTYPE: tl.constexpr = keys.dtype
    keys = keys.to(tl.float32)
    real = real[:, None] & (tl.abs(keys) < float("inf"))
    count = tl.sum(real.to(tl.int32), 0)
    ordered = 2**15 + tl.where(bits < 0, -(bits & 0x7FFF), bits)
    signed = tl.where(count > 0, _ranked(ordered, real, (count - 1) // 2, 16) - 2**15, 0)
    size = tl.abs(signed).to(tl.int16).to(DTYPE, bitcast=True).to(tl.float32)
    median = tl.where(signed < 0, -size, size)

    distances = tl.abs(keys - median[None, :]).to(tl.int32, bitcast=True) >> (32 - SPREAD_BITS)
    logs = tl.where(count > 0, _ranked(distances, real, count * 3 // 4, SPREAD_BITS - 1), 0)
    channels = tl.where(tl.arange(0, keys.shape[1]) < DIM, logs, 2**SPREAD_BITS)
    smaller = tl.sum((channels[:, None] < channels[None, :]).to(tl.int32), 0)
    gaps = logs - tl.max(tl.where(smaller <= (DIM - 1) // 2, channels, 0), 0)
    shifts = tl.minimum(tl.abs(gaps) >> (SPREAD_BITS - 9), MOST_SHIFT)
    shifts = tl.where(count >= FEWEST_TO_BALANCE, tl.where(gaps < 0, -shifts, shifts), 0)
    stands_out = size * 2 > (logs << (32 - SPREAD_BITS)).to(tl.float32, bitcast=True)
    return tl.where(stands_out, median, 0.0), ((shifts + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _ranked(x, real, rank, BITS: tl.constexpr):
    """Each column's entry of that rank among the real rows, found a bit at a time."""
    x = tl.where(real, x, 2**BITS).to(tl.float32)  # GPUs add floats twice as fast
    bit = tl.full([], 2 ** (BITS - 1), tl.float32)
    found = tl.zeros([x.shape[1]], tl.float32)
    for _ in range(BITS):
        below = tl.sum(tl.clamp((found + bit)[None, :] - x, 0.0, 1.0), 0)
        found = tl.where(below <= rank, found + bit, found)
        bit *= 0.5
    return found.to(tl.int32)
