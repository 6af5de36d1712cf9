"""One bit for each score of a block, in a word for each row of each thread."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from heedful._backends.common.kernels.mask_bits import LANES
from heedful._backends.hopper.kernels.in_place import hide_by_bits
from heedful._backends.hopper.kernels.warpgroup import ROWS, product_layout


@gluon.jit
def rows_and_lanes(N: gl.constexpr):
    """The axes of a block's words, each of which lies in the thread that has its scores."""
    scores = gl.full([ROWS, N], 0, gl.int32, product_layout(N))
    PAIRS: gl.constexpr = scores.reshape([ROWS, N // 8, LANES, 2]).type.layout
    WORDS: gl.constexpr = gl.SliceLayout(1, gl.SliceLayout(3, PAIRS))
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, WORDS))
    return rows, gl.arange(0, LANES, gl.SliceLayout(0, WORDS))


@gluon.jit
def spread(words, scores):
    """Each score's bit."""
    columns = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]
    return (_by_score(words, scores) & (1 << ((columns >> 3 << 1) | (columns & 1)))) != 0


@gluon.jit
def hide(scores, words):
    return hide_by_bits(scores, _by_score(words, scores))


@gluon.jit
def _by_score(words, scores):
    """Each score's word. No data moves."""
    N: gl.constexpr = scores.shape[1]
    pairs = scores.reshape([ROWS, N // 8, LANES, 2])
    words = gl.broadcast(words[:, None, :][:, :, :, None], pairs)[0].reshape([ROWS, N])
    return gl.convert_layout(words, scores.type.layout, assert_trivial=True)


@gluon.jit
def hide_edges(scores, block, intervals, HAS_LEAD: gl.constexpr):
    """`visibility.hide_invisible`, by bits."""
    if block.cut_below | block.cut_above:
        N: gl.constexpr = scores.shape[1]
        hidden = _before(intervals.start - block.start, N)
        if HAS_LEAD:
            before_lead = _before(intervals.lead_start - block.start, N)
            hidden &= before_lead | ~_before(intervals.lead_stop - block.start, N)
        hidden |= ~_before(intervals.stop - block.start, N)
        scores = hide(scores, hidden)
    return scores


@gluon.jit
def _before(limits, N: gl.constexpr):
    """The bits of the columns before each row's limit. A thread has two of every eight."""
    rows, lanes = rows_and_lanes(N)
    limits = gl.convert_layout(limits, rows.type.layout, assert_trivial=True)
    reach = gl.maximum(limits[:, None] - 2 * lanes[None, :], 0)
    count = (reach >> 3) * 2 + gl.minimum(reach & 7, 2)
    return gl.where(count < 32, (1 << (count & 31)) - 1, -1)
