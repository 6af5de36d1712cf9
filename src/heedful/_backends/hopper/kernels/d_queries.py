"""dQ in a pass by keys: each block's share is added to float32 sums in global memory.

A share needs the score gradients of both warpgroups, and each computes half of it. They do so
one step late, so that neither waits for the other.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
)

from heedful._backends.common.kernels.gradients import interleave_columns
from heedful._backends.common.kernels.tiles import transposed
from heedful._backends.hopper.kernels.ring import as_matrix, make_barriers, place, rows_at
from heedful._backends.hopper.kernels.versions import barrier, tma_add
from heedful._backends.hopper.kernels.warpgroup import ROWS, product_layout
from heedful._runtime.records import record


@record
class Exchange(NamedTuple):
    d_scores: gl.shared_memory_descriptor  # two slots
    written: gl.shared_memory_descriptor  # a barrier for each
    outlets: Any  # each warpgroup's way out
    sums: Any  # their descriptor


@record
class Target(NamedTuple):
    """Where a share belongs. A negative row discards it."""

    sequence: Any  # transposed
    head: gl.tensor
    first_row: gl.tensor


@gluon.jit
def make_exchange(DTYPE: gl.constexpr, sums, N: gl.constexpr):
    layout: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    shape: gl.constexpr = sums.block_type.shape
    return Exchange(
        gl.allocate_shared_memory(DTYPE, [2, 2 * ROWS, N], layout),
        make_barriers(2, 2, 2),
        (
            gl.allocate_shared_memory(gl.float32, shape, sums.layout),
            gl.allocate_shared_memory(gl.float32, shape, sums.layout),
        ),
        sums,
    )


@gluon.jit
def start_share(exchange, item, keys, PART: gl.constexpr):
    """Start the product for the item before this one. For a tile's first, it is meaningless."""
    # A new barrier reports its previous phase as complete, so the very first item does not wait.
    slot, lap = place(item + 3, 2)
    mbarrier.wait(exchange.written.index(slot), lap)
    d_scores = exchange.d_scores.index(slot)
    if d_scores.shape[1] > ROWS:
        left, right = d_scores.slice(PART * ROWS, ROWS, dim=1), keys
    else:
        left, right = d_scores, keys.slice(PART * ROWS, ROWS, dim=1)
    zeros = gl.zeros([ROWS, ROWS], gl.float32, product_layout(ROWS))
    return warpgroup_mma(left.permute((1, 0)), right, zeros, use_acc=False, is_async=True)


@gluon.jit
def write_d_scores(exchange, item, d_scores, PART: gl.constexpr):
    """After `start_share`: whoever published the item before this one was done with this slot."""
    slot, _lap = place(item, 2)
    exchange.d_scores.index(slot).slice(PART * ROWS, ROWS).store(d_scores)


@gluon.jit
def add_share(exchange, item, share, target, PART: gl.constexpr, PUBLISH: gl.constexpr):
    sums, outlet, row = exchange.sums, exchange.outlets[PART], target.first_row
    tma.store_wait(0)
    barrier()
    as_matrix(outlet).store(interleave_columns(share))
    fence_async_shared()
    barrier()
    if PUBLISH:
        slot, _lap = place(item, 2)
        mbarrier.arrive(exchange.written.index(slot))
    if row >= 0:
        if exchange.d_scores.shape[2] > ROWS:
            at = rows_at(sums, transposed(target.sequence), target.head, row + PART * ROWS)
        else:
            at = rows_at(sums, transposed(target.sequence), target.head, row, PART * ROWS)
        tma_add(sums, at, outlet)
