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
def apply_mask_bits(scores, scoring, held, mask, block, BY_KEYS: gl.constexpr, MODS: gl.constexpr):
    """After a dense mask. The bits come from the function's summary, or are worked out here."""
    if MODS is not None:
        if MODS.mask is not None:
            if mask.summary is None or mask.dense is not None or block.reads_mask:
                scores = _hide_by_bits(scores, scoring, held, mask, block, BY_KEYS, MODS)
    return scores


@gluon.jit
def prefetch_mask_bits(mask, work, block, N: gl.constexpr):
    if mask.summary is not None and mask.dense is None:
        if block.reads_mask:
            row, start = _find_bits(mask, work.sequence, work.head, work.first_row, block, N)
            if start != 0:
                sectors = gl.arange(
                    0, PAIR_ROWS * LANES // 8, gl.BlockedLayout([1], [32], [1], [0])
                )
                prefetch(row + start + sectors * 8, "L1")


@gluon.jit
def _hide_by_bits(scores, scoring, held, mask, block, BY_KEYS: gl.constexpr, MODS: gl.constexpr):
    N: gl.constexpr = scores.shape[1]
    PAIRS: gl.constexpr = scores.reshape([ROWS, N // 8, LANES, 2]).type.layout
    WORDS: gl.constexpr = gl.SliceLayout(1, gl.SliceLayout(3, PAIRS))
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, WORDS))
    lanes = gl.arange(0, LANES, gl.SliceLayout(0, WORDS))
    if mask.summary is not None and mask.dense is None:
        row, start = _find_bits(mask, held.sequence, held.head, held.first, block, N)
        if start != 0:
            start += (held.first & (PAIR_ROWS - 1)) * LANES
            hidden = gl.load(row + start + (rows[:, None] * LANES + lanes[None, :]))
        else:
            scores, hidden = _ask(scores, scoring, held, mask, block, rows, lanes, BY_KEYS, MODS)
    else:
        scores, hidden = _ask(scores, scoring, held, mask, block, rows, lanes, BY_KEYS, MODS)
    return gl.where(_spread(hidden, scores), float("-inf"), scores)


@gluon.jit
def _find_bits(mask, sequence, head, first, block, N: gl.constexpr):
    row = mask.summary + summary_offset(mask, sequence, head, first // PAIR_ROWS)
    return row, gl.load(row + (mask.summary_strides.row - 1 - block.start // N))


@gluon.jit
def _ask(
    scores, scoring, held, mask, block, rows, lanes, BY_KEYS: gl.constexpr, MODS: gl.constexpr
):
    """The scores, which are NaN where the function is not sound, and the bits."""
    # Hidden from LLVM, which would keep all that follows from the rows in the walk's registers.
    first = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [held.first], gl.int32, False, 1)
    hidden, unsound, _asked = ask_mask(
        scoring, held.sequence, mask, held.head, first + rows, lanes, block.start, None,
        scores.shape[1], BY_KEYS, MODS.mask,
    )  # fmt: skip
    if MODS.may_be_unsound:
        spoilt = _spread(unsound, scores) & (scores != float("-inf"))
        scores = gl.where(spoilt, float("nan"), scores)
    return scores, hidden


@gluon.jit
def _spread(words, scores):
    """Each score's bit. No data moves."""
    N: gl.constexpr = scores.shape[1]
    LAYOUT: gl.constexpr = scores.type.layout
    pairs = scores.reshape([ROWS, N // 8, LANES, 2])
    words = gl.broadcast(words[:, None, :][:, :, :, None], pairs)[0].reshape([ROWS, N])
    columns = gl.arange(0, N, gl.SliceLayout(0, LAYOUT))[None, :]
    bits = 1 << ((columns >> 3 << 1) | (columns & 1))
    return (gl.convert_layout(words, LAYOUT, assert_trivial=True) & bits) != 0
