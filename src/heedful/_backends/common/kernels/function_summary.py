"""Sort a mask function's tiles into empty, full and mixed, in the format of `dense_mask`.

A mask is mostly the same for all heads, so a row of the summary may also keep the `mask_bits` of
its mixed tiles. They follow the pairs. The row's last entries, backwards, say where each block's
bits start, or are 0 where there was no room for them or the function is not sound.
"""

import triton
import triton.language as tl

from heedful._backends.common.kernels.gradients import rows_first
from heedful._backends.common.kernels.mask_bits import LANES, ask_mask
from heedful._backends.common.kernels.mods import Corners
from heedful._backends.common.kernels.overlap import wait_for_previous_kernel
from heedful._backends.common.kernels.scores import Scoring
from heedful._backends.common.kernels.semaphores import arrives_last
from heedful._backends.common.kernels.summary import CHANGES, VISIBLE, list_blocks
from heedful._backends.common.kernels.tiles import sequence_at
from heedful._backends.common.kernels.visibility import row_positions


@triton.jit
def summarise_function(
    summary, semaphores, scores, cu_seqlens_q, cu_seqlens_k, sizes, shape, plan, mask, scalars,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, SPAN: tl.constexpr, BY_KEYS: tl.constexpr,
    PIECES: tl.constexpr, OVERLAPS: tl.constexpr, MODS: tl.constexpr,
):  # fmt: skip
    """Programs take a row's blocks in turn, and the last to finish lists them. `shape` is in tiles.

    Bounds on the function decide `SPAN` blocks at once, and it is run on the rest.
    """
    scoring = Scoring(*scores, *scalars)
    row, part = tl.program_id(0) // plan.parts, tl.program_id(0) % plan.parts
    plane, first = row // shape.row, row % shape.row * BLOCK_M
    batch, head = plane // shape.head, plane % shape.head
    own = summary + row.to(tl.int64) * plan.width
    wait_for_previous_kernel(OVERLAPS)
    sequence, _faulty = sequence_at(batch, sizes, cu_seqlens_q, cu_seqlens_k)

    kept, turns = 0, tl.cdiv(shape.key - part, plan.parts)
    for first_turn in range(0, turns, SPAN):
        places = tl.arange(0, SPAN)
        blocks = part + (first_turn + places) * plan.parts
        may, must, settled = _bound(
            scoring, sequence, mask, head, first, blocks * BLOCK_N, BLOCK_M, BLOCK_N, BY_KEYS, MODS
        )
        may &= (blocks * BLOCK_N < sequence.k_len) & (first < sequence.q_len)
        is_open = may & ~must & (blocks < shape.key)
        tl.store(own + 2 * blocks, tl.where(may, VISIBLE, 0), (blocks < shape.key) & ~is_open)
        # A bit for each undecided block, and 32 places further up one if it is settled.
        flags = (1 + (settled.to(tl.int64) << 32)) << places.to(tl.int64)
        left, block = tl.sum(tl.where(is_open, flags, 0), 0), part + first_turn * plan.parts
        while left != 0:
            if left & 1:
                hidden, kind, is_sound = _sort(
                    scoring, sequence, mask, head, first, block * BLOCK_N, (left >> 32) & 1,
                    BLOCK_M, BLOCK_N, PIECES, BY_KEYS, MODS,
                )  # fmt: skip
                tl.store(own + 2 * block, kind)
                if plan.quota is not None and kind == VISIBLE + CHANGES:
                    keeps = (kept < plan.quota) & is_sound
                    start = plan.first_bits + (part * plan.quota + kept) * (BLOCK_M * LANES)
                    words = tl.arange(0, BLOCK_M)[:, None] * LANES + tl.arange(0, LANES)[None, :]
                    whole = tl.sum(hidden.reshape([BLOCK_M, LANES, PIECES]), 2)
                    tl.store(own + start + words, whole, keeps)
                    tl.store(own + (plan.width - 1 - block), tl.where(keeps, start, 0))
                    kept += keeps.to(tl.int32)
            left, block = (left >> 1) & 0x7FFFFFFF7FFFFFFF, block + plan.parts
    if arrives_last(semaphores + row, plan.parts):
        list_blocks(own, shape.key)


@triton.jit
def _bound(
    scoring, sequence, mask, head, first, starts,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BY_KEYS: tl.constexpr, MODS: tl.constexpr,
):  # fmt: skip
    corners = _corners(sequence, mask, head, first, starts, BLOCK_M, BLOCK_N, BY_KEYS)
    held = tl.minimum(first + tl.arange(0, BLOCK_M), sequence.q_len - 1)[None, :]
    walked = tl.minimum(starts[:, None] + tl.arange(0, BLOCK_N)[None, :], sequence.k_len - 1)
    # An empty sequence has no last token, and a key's index is taken not to be negative.
    held, walked = tl.maximum(held, 0), tl.maximum(walked, 0)
    natural = rows_first(sequence, BY_KEYS)
    if BY_KEYS:
        return MODS.bounds(scoring, corners, row_positions(walked, natural, mask), held)
    else:
        return MODS.bounds(scoring, corners, row_positions(held, natural, mask), walked)


@triton.jit
def _sort(
    scoring, sequence, mask, head, first, start, settled,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, PIECES: tl.constexpr, BY_KEYS: tl.constexpr,
    MODS: tl.constexpr,
):  # fmt: skip
    """One tile's bits, its kind, and whether the function is sound there."""
    lanes = tl.arange(0, PIECES * (LANES if BLOCK_N <= 32 * LANES else BLOCK_N // 32))
    tile = scoring, sequence, mask, head, first + tl.arange(0, BLOCK_M), lanes, start
    if MODS.settled_mask is not None and settled != 0:
        corners = _corners(sequence, mask, head, first, start, BLOCK_M, BLOCK_N, BY_KEYS)
        hidden, unsound, asked = ask_mask(
            *tile, corners, BLOCK_N, PIECES, BY_KEYS, MODS.settled_mask
        )
    else:
        hidden, unsound, asked = ask_mask(*tile, None, BLOCK_N, PIECES, BY_KEYS, MODS.mask)
    # Three counts in one sum.
    flags = (hidden != asked).to(tl.int64) + (((hidden | unsound) != 0).to(tl.int64) << 20)
    counts = tl.sum(tl.sum(flags + ((unsound != 0).to(tl.int64) << 40), 0), 0)
    kind = VISIBLE + tl.where(((counts >> 20) & 0xFFFFF) != 0, CHANGES, 0)
    return hidden, tl.where((counts & 0xFFFFF) != 0, kind, 0), (counts >> 40) == 0


@triton.jit
def _corners(
    sequence, mask, head, first, start,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BY_KEYS: tl.constexpr,
):  # fmt: skip
    natural = rows_first(sequence, BY_KEYS)
    held = first, tl.minimum(first + BLOCK_M, sequence.q_len) - 1
    walked = start, tl.minimum(start + BLOCK_N, sequence.k_len) - 1
    if BY_KEYS:
        rows, keys = walked, held
    else:
        rows, keys = held, walked
    upper, lower = row_positions(rows[0], natural, mask), row_positions(rows[1], natural, mask)
    return Corners(sequence.batch, head, upper, keys[0], lower, keys[1])
