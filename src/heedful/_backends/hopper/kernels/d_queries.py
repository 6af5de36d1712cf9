"""dQ in a pass by keys: each block's share is added to float32 sums in global memory.

A share needs the score gradients of both warpgroups, and each computes half of it. They do so
one step late, so that neither waits for the other. A tile's last share falls to the next tile's
first step if there is room for the keys of both, and otherwise takes a step of its own.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
)

from heedful._backends.common.kernels.gradients import interleave_columns
from heedful._backends.common.kernels.tiles import Sequence, transposed
from heedful._backends.hopper.kernels.ring import (
    Ring,
    as_matrix,
    make_ring,
    place,
    rows_at,
)
from heedful._backends.hopper.kernels.schedule import NO_MORE_TILES, block_at
from heedful._backends.hopper.kernels.versions import barrier, tma_add
from heedful._backends.hopper.kernels.warpgroup import ROWS, product_layout
from heedful._runtime.records import record


@record
class Exchange(NamedTuple):
    d_scores: gl.shared_memory_descriptor  # two slots
    stepped: gl.shared_memory_descriptor  # barriers: both warpgroups have finished an item
    outlets: Ring  # a slot for each warpgroup's half of a share


@gluon.jit
def make_exchange(DTYPE: gl.constexpr, sums, N: gl.constexpr, stepped):
    layout: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    d_scores = gl.allocate_shared_memory(DTYPE, [2, 2 * ROWS, N], layout)
    return Exchange(d_scores, stepped, make_ring(sums, 2, 1, 1))


@gluon.jit
def start_share(exchange, item, keys, PART: gl.constexpr):
    """Start the product for the item before this one. Without its keys, it is meaningless."""
    # A new barrier reports its previous phase as complete, so the very first item does not wait.
    STAGES: gl.constexpr = exchange.stepped.shape[0]
    slot, lap = place(item + 2 * STAGES - 1, STAGES)
    mbarrier.wait(exchange.stepped.index(slot), lap)
    d_scores = exchange.d_scores.index((item + 1) & 1)
    if d_scores.shape[1] > ROWS:
        left, right = d_scores.slice(PART * ROWS, ROWS, dim=1), keys
    else:
        left, right = d_scores, keys.slice(PART * ROWS, ROWS, dim=1)
    zeros = gl.zeros([ROWS, ROWS], gl.float32, product_layout(ROWS))
    return warpgroup_mma(left.permute((1, 0)), right, zeros, use_acc=False, is_async=True)


@gluon.jit
def write_d_scores(exchange, item, d_scores, PART: gl.constexpr):
    """After `start_share`: whoever finished the item before this one was done with this slot."""
    slot, _lap = place(item, 2)
    exchange.d_scores.index(slot).slice(PART * ROWS, ROWS).store(d_scores)


@gluon.jit
def send_share(exchange, number, share, PART: gl.constexpr):
    """To `add_shares`. Its fence also covers the score gradients that this step has written."""
    outlets = exchange.outlets
    mbarrier.wait(outlets.emptied.index(PART), (number & 1) ^ 1)
    as_matrix(outlets.buffers.index(PART)).store(interleave_columns(share))
    fence_async_shared()
    barrier()
    outlets.publish(PART)


@gluon.jit
def add_shares(feed, exchange, sums, mask, N: gl.constexpr):
    """The warp that adds the shares to the sums. It passes over the meaningless ones."""
    mailbox, outlets = feed.mailbox, exchange.outlets
    CARRIES: gl.constexpr = feed.held.buffers.shape[0] > 1
    done = 0
    number = 0
    work = mailbox.read(done)
    # Values of their own, or Triton would not see that the loop changes them.
    late, late_head, late_row = Sequence(0, 0, 0, 0, 0), 0, -1
    while work.head != NO_MORE_TILES:
        mailbox.release()
        for head in range(work.head * feed.group_heads, (work.head + 1) * feed.group_heads):
            for step in range(work.walk.steps):
                row = block_at(step, work, mask, N).start
                _add_share(outlets, number, sums, late, late_head, late_row, N)
                late, late_head, late_row = work.sequence, head, row
                number += 1
        if not CARRIES and work.walk.steps > 0:
            _add_share(outlets, number, sums, late, late_head, late_row, N)
            late_row = -1
            number += 1
        done += 1
        work = mailbox.read(done)
    if CARRIES:
        _add_share(outlets, number, sums, late, late_head, late_row, N)


@gluon.jit
def _add_share(outlets, number, sums, sequence, head, row, N: gl.constexpr):
    for part in gl.static_range(2):
        mbarrier.wait(outlets.filled.index(part), number & 1)
        if row >= 0:
            if N > ROWS:
                at = rows_at(sums, transposed(sequence), head, row + part * ROWS)
            else:
                at = rows_at(sums, transposed(sequence), head, row, part * ROWS)
            tma_add(sums, at, outlets.buffers.index(part))
            tma.store_wait(0)
        mbarrier.arrive(outlets.emptied.index(part))
