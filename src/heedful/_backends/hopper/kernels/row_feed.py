"""The warp that brings each block of rows' statistics to shared memory, in a pass by keys.

It folds `top` into `log_total`, which leaves one multiply-add for each score. Only a block with
scores too large for that keeps them apart.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from heedful._backends.common.kernels.gradients import rows_first
from heedful._backends.common.kernels.softmax import LOG2_E
from heedful._backends.common.kernels.statistics import load_terms
from heedful._backends.hopper.kernels.schedule import NO_MORE_TILES, ticket_block

SHIFT, DELTA, TOP = gl.constexpr(0), gl.constexpr(1), gl.constexpr(2)
PLANES = gl.constexpr(3)
# Rounding an exponent of this size costs a weight less than float16 does.
LARGEST_FOLDED = gl.constexpr(512.0)


@gluon.jit
def make_row_buffers(STAGES: gl.constexpr, N: gl.constexpr):
    layout: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    planes = gl.allocate_shared_memory(gl.float32, [STAGES * PLANES, N], layout)
    flags = gl.allocate_shared_memory(gl.int32, [STAGES, 32], layout)  # by lane, as in `Mailbox`
    return planes, flags


@gluon.jit
def feed_rows(shared, rows, unit, N: gl.constexpr):
    """The buffers go by the slots and barriers of the queries' ring."""
    mailbox, rings, span, rules, dense = shared
    buffers, by_row = rows
    planes, flags = buffers
    columns = gl.arange(0, N, gl.BlockedLayout([1], [32], [1], [0]))
    tickets = 0
    item = 0
    ticket = mailbox.read(tickets)
    while ticket[1] != NO_MORE_TILES:
        mailbox.release()
        sequence = rows_first(ticket[0], True)
        for head in range(ticket[1] * span, (ticket[1] + 1) * span):
            for step in range(ticket[3][0]):
                first_row = ticket_block(step, ticket, rules, dense, N)[0]
                top, log_total, delta = load_terms(by_row, sequence, head, first_row + columns)
                peak = top * (unit * LOG2_E)
                apart = gl.max((gl.abs(peak) > LARGEST_FOLDED).to(gl.int32), 0)
                slot = rings[1].claim(item)
                planes.index(slot * PLANES + SHIFT).store(
                    log_total + gl.where(apart != 0, 0.0, peak)
                )
                planes.index(slot * PLANES + DELTA).store(delta)
                planes.index(slot * PLANES + TOP).store(top)
                flags.index(slot).store(gl.full([32], apart, gl.int32, columns.type.layout))
                rings[1].publish(slot)
                item += 1
        tickets += 1
        ticket = mailbox.read(tickets)


@gluon.jit
def read_plane(buffers, slot, PLANE: gl.constexpr, scores):
    """As a row that broadcasts over `scores`."""
    layout: gl.constexpr = gl.SliceLayout(0, scores.type.layout)
    return buffers[0].index(slot * PLANES + PLANE).load(layout)[None, :]


@gluon.jit
def is_top_apart(buffers, slot):
    flag = buffers[1].index(slot).slice(0, 1)
    return gl.sum(flag.load(gl.BlockedLayout([1], [32], [4], [0])), 0) != 0
