"""The users' functions in a warpgroup. `held` is the forward or the backward kernel's record."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from heedful._backends.common.kernels.dense_mask import summary_offset
from heedful._backends.common.kernels.gradients import rows_first
from heedful._backends.common.kernels.mask_bits import LANES, ask_mask
from heedful._backends.common.kernels.mods import Corners, TilePlaces
from heedful._backends.common.kernels.overlap import prefetch
from heedful._backends.common.kernels.tiles import split_columns
from heedful._backends.common.kernels.visibility import row_positions
from heedful._backends.hopper.kernels.schedule import PAIR_ROWS
from heedful._backends.hopper.kernels.score_bits import hide, rows_and_lanes, spread
from heedful._backends.hopper.kernels.warpgroup import ROWS


@gluon.jit
def tile_places(scores, held, mask, block, BY_KEYS: gl.constexpr):
    """Tokens past a sequence's end count on. Their scores are hidden, or are never stored."""
    N: gl.constexpr = scores.shape[1]
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, scores.type.layout))[:, None]
    columns = gl.arange(0, N, gl.SliceLayout(0, scores.type.layout))
    by_thread, constant = split_columns(columns)
    # A thread's two rows are 8 apart.
    gap, further = by_thread - (rows & -9), constant - (rows & 8)
    b, h = held.sequence.batch, held.head
    offset = row_positions(0, rows_first(held.sequence, BY_KEYS), mask)
    if BY_KEYS:
        q, kv = block.start + offset, held.first
        corners = Corners(b, h, q, kv, q + (N - 1), kv + (ROWS - 1))
        return TilePlaces(
            b, h, q + by_thread + constant, kv + rows, corners, kv - q - gap, -further
        )
    else:
        q, kv = held.first + offset, block.start
        corners = Corners(b, h, q, kv, q + (ROWS - 1), kv + (N - 1))
        return TilePlaces(b, h, q + rows, kv + by_thread + constant, corners, kv - q + gap, further)


@gluon.jit
def prefetch_mask_bits(mask, work, block, N: gl.constexpr):
    if mask.summary is not None and mask.dense is None:
        if block.reads_mask:
            row = _row_of_summary(mask, work.sequence, work.head, work.first_row)
            start = gl.load(row + (mask.summary_strides.row - 1 - block.start // N))
            if start != 0:
                WARP: gl.constexpr = gl.BlockedLayout([1], [32], [1], [0])
                prefetch(row + start + gl.arange(0, PAIR_ROWS * LANES // 8, WARP) * 8, "L1")


@gluon.jit
def find_mask_bits(mask, held, block, N: gl.constexpr):
    """Where a block's bits start in the function's summary, or 0 if it has none.

    Loads are slow beside the products, so this one and the next are made while those run.
    """
    start = 0
    if mask.summary is not None and mask.dense is None:
        end = _row_of_summary(mask, held.sequence, held.head, held.first) + mask.summary_strides.row
        start = gl.load(end - 1 - block.start // N, block.reads_mask, 0)
    return start


@gluon.jit
def load_mask_bits(mask, held, start, N: gl.constexpr):
    """`start`, and the words that lie there."""
    if mask.summary is not None and mask.dense is None:
        rows, lanes = rows_and_lanes(N)
        row = _row_of_summary(mask, held.sequence, held.head, held.first)
        first = start + (held.first & (PAIR_ROWS - 1)) * LANES
        return start, gl.load(row + (first + rows[:, None] * LANES + lanes[None, :]), start != 0)
    else:
        return start, 0


@gluon.jit
def apply_mask_bits(
    scores, bits, scoring, held, mask, block, BY_KEYS: gl.constexpr, MODS: gl.constexpr
):
    """After a dense mask. Bits that the summary lacks are worked out here."""
    if MODS is not None:
        if MODS.mask is not None:
            if mask.summary is None or mask.dense is not None:
                scores, hidden = _ask(scores, scoring, held, mask, block, BY_KEYS, MODS)
                scores = hide(scores, hidden)
            elif block.reads_mask:
                start, hidden = bits
                if start == 0:
                    scores, hidden = _ask(scores, scoring, held, mask, block, BY_KEYS, MODS)
                scores = hide(scores, hidden)
    return scores


@gluon.jit
def _row_of_summary(mask, sequence, head, first):
    return mask.summary + summary_offset(mask, sequence, head, first // PAIR_ROWS)


@gluon.jit
def _ask(scores, scoring, held, mask, block, BY_KEYS: gl.constexpr, MODS: gl.constexpr):
    """The scores, which are NaN where the function is not sound, and the bits."""
    # Hidden from LLVM, which would keep all that follows from the rows in the walk's registers.
    first = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [held.first], gl.int32, False, 1)
    rows, lanes = rows_and_lanes(scores.shape[1])
    hidden, unsound, _asked = ask_mask(
        scoring, held.sequence, mask, held.head, first + rows, lanes, block.start, None,
        scores.shape[1], 1, BY_KEYS, MODS.mask,
    )  # fmt: skip
    if MODS.may_be_unsound:
        spoilt = spread(unsound, scores) & (scores != float("-inf"))
        scores = gl.where(spoilt, float("nan"), scores)
    return scores, hidden
