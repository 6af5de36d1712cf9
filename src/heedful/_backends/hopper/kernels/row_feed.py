"""The warp that brings each block of rows' statistics to shared memory, in a pass by keys.

It folds `row_max` into `log_sum`, which leaves one multiply-add for each score. Only a block with
scores too large for that keeps them apart. Rows past the end get weights of zero.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from heedful._backends.common.kernels.softmax import LOG2_E
from heedful._backends.common.kernels.statistics import load_terms
from heedful._backends.common.kernels.tiles import transposed
from heedful._backends.hopper.kernels.schedule import NO_MORE_TILES, block_at
from heedful._backends.hopper.kernels.warpgroup import product_layout
from heedful._runtime.records import record

SHIFT, MINUS_DELTA, ROW_MAX = gl.constexpr(0), gl.constexpr(1), gl.constexpr(2)
PLANES = gl.constexpr(3)
# Rounding an exponent of this size costs a weight less than float16 does.
LARGEST_FOLDED = gl.constexpr(512.0)


@record
class RowBuffers(NamedTuple):
    """They go by the slots and barriers of the queries' ring."""

    planes: gl.shared_memory_descriptor
    flags: gl.shared_memory_descriptor  # whether the row maxima are kept apart


@gluon.jit
def make_row_buffers(STAGES: gl.constexpr, N: gl.constexpr):
    layout: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    planes = gl.allocate_shared_memory(gl.float32, [STAGES * PLANES, N], layout)
    flags = gl.allocate_shared_memory(gl.int32, [STAGES, 32], layout)  # by lane, as in `Mailbox`
    return RowBuffers(planes, flags)


@gluon.jit
def feed_rows(feed, mask, terms, lse_strides, softmax_scale, N: gl.constexpr):
    mailbox, planes, flags = feed.mailbox, feed.rows.planes, feed.rows.flags
    columns = gl.arange(0, N, gl.BlockedLayout([1], [32], [1], [0]))
    done = 0
    item = 0
    work = mailbox.read(done)
    while work.head != NO_MORE_TILES:
        mailbox.release()
        sequence = transposed(work.sequence)
        for head in range(work.head * feed.group_heads, (work.head + 1) * feed.group_heads):
            for step in range(work.walk.steps):
                first_row = block_at(step, work, mask, N).start
                rows = load_terms(terms, lse_strides, sequence, head, first_row + columns)
                peak = rows.row_max * (softmax_scale * LOG2_E)
                apart = gl.max((gl.abs(peak) > LARGEST_FOLDED).to(gl.int32), 0)
                shift = rows.log_sum + gl.where(apart != 0, 0.0, peak)
                shift = gl.where(first_row + columns < sequence.q_len, shift, float("inf"))
                slot = feed.walked.claim(item)
                planes.index(slot * PLANES + SHIFT).store(shift)
                planes.index(slot * PLANES + MINUS_DELTA).store(-rows.delta)
                planes.index(slot * PLANES + ROW_MAX).store(rows.row_max)
                flags.index(slot).store(gl.full([32], apart, gl.int32, columns.type.layout))
                feed.walked.publish(slot)
                item += 1
        done += 1
        work = mailbox.read(done)


@gluon.jit
def read_plane(buffers, slot, PLANE: gl.constexpr):
    """As a row that broadcasts over the scores."""
    layout: gl.constexpr = gl.SliceLayout(0, product_layout(buffers.planes.shape[1]))
    return buffers.planes.index(slot * PLANES + PLANE).load(layout)[None, :]


@gluon.jit
def is_max_apart(buffers, slot):
    flag = buffers.flags.index(slot).slice(0, 1)
    return gl.sum(flag.load(gl.BlockedLayout([1], [32], [4], [0])), 0) != 0
