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

LINE = tl.constexpr(32)


@triton.jit
def summarise_function(
    summary, semaphores, scores, cu_seqlens_q, cu_seqlens_k, sizes, shape, plan, mask, scalars,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, SPAN: tl.constexpr, BY_KEYS: tl.constexpr,
    OVERLAPS: tl.constexpr, MODS: tl.constexpr,
):  # fmt: skip
    """Programs take a row's blocks in turn, and the last to finish lists them. `shape` is in tiles.

    Bounds on the function decide all of a program's blocks at once, and it is run on the rest.
    """
    scoring = Scoring(*scores, *scalars)
    row, part = tl.program_id(0) // plan.parts, tl.program_id(0) % plan.parts
    plane, first = row // shape.row, row % shape.row * BLOCK_M
    batch, head = plane // shape.head, plane % shape.head
    own = summary + row.to(tl.int64) * plan.width
    wait_for_previous_kernel(OVERLAPS)
    sequence, _faulty = sequence_at(batch, sizes, cu_seqlens_q, cu_seqlens_k)

    blocks = part + tl.arange(0, SPAN) * plan.parts
    corners = _corners(sequence, mask, head, first, blocks * BLOCK_N, BLOCK_M, BLOCK_N, BY_KEYS)
    may, must, settled = MODS.bounds(scoring, corners)
    may &= (blocks < shape.key) & (blocks * BLOCK_N < sequence.k_len) & (first < sequence.q_len)
    is_open = may & ~must
    tl.store(own + 2 * blocks, tl.where(may, VISIBLE, 0), (blocks < shape.key) & ~is_open)
    # A bit for each undecided block, and 32 places further up one if it is settled.
    places = tl.arange(0, SPAN).to(tl.int64)
    open_blocks = tl.sum(tl.where(is_open, (1 + (settled.to(tl.int64) << 32)) << places, 0), 0)

    held = first + tl.arange(0, BLOCK_M)
    lanes = tl.arange(0, LANES if BLOCK_N <= 32 * LANES else BLOCK_N // 32)
    kept = 0
    for turn in range(tl.cdiv(shape.key - part, plan.parts)):
        if (open_blocks >> turn) & 1:
            block = part + turn * plan.parts
            start = block * BLOCK_N
            tile = scoring, sequence, mask, head, held, lanes, start
            if MODS.settled_mask is not None and (open_blocks >> (32 + turn)) & 1 != 0:
                at = _corners(sequence, mask, head, first, start, BLOCK_M, BLOCK_N, BY_KEYS)
                hidden, unsound, asked = ask_mask(*tile, at, BLOCK_N, BY_KEYS, MODS.settled_mask)
            else:
                hidden, unsound, asked = ask_mask(*tile, None, BLOCK_N, BY_KEYS, MODS.mask)
            is_visible, is_changed, is_unsound = _any_of(hidden != asked, hidden != 0, unsound != 0)
            kind = tl.where(is_visible, tl.where(is_changed | is_unsound, CHANGES, 0) + VISIBLE, 0)
            tl.store(own + 2 * block, kind)
            if plan.quota is not None and kind == VISIBLE + CHANGES:
                keeps = (kept < plan.quota) & ~is_unsound
                bits = tl.cdiv(2 * (shape.key + 1), LINE) * LINE
                bits += (part * plan.quota + kept) * (BLOCK_M * LANES)
                tl.store(
                    own + bits + (held - first)[:, None] * LANES + lanes[None, :], hidden, keeps
                )
                tl.store(own + (plan.width - 1 - block), tl.where(keeps, bits, 0))
                kept += keeps.to(tl.int32)
    if arrives_last(semaphores + row, plan.parts):
        list_blocks(own, shape.key)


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


@triton.jit
def _any_of(first, second, third):
    """Of three matrices of conditions, in one sum."""
    flags = first.to(tl.int64) + (second.to(tl.int64) << 20) + (third.to(tl.int64) << 40)
    counts = tl.sum(tl.sum(flags, 0), 0)
    return (counts & 0xFFFFF) != 0, ((counts >> 20) & 0xFFFFF) != 0, (counts >> 40) != 0
