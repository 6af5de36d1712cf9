"""dQ in a pass by keys: each block's share is added to float32 sums in global memory.

A share needs the score gradients of both warpgroups, and each computes half of it. They do so
one step late, so that neither waits for the other.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
)

from heedful._backends.common.kernels.gradients import interleave_columns
from heedful._backends.hopper.kernels.ring import as_matrix, coordinates, make_barriers, place
from heedful._backends.hopper.kernels.versions import barrier, tma_add
from heedful._backends.hopper.kernels.warpgroup import ROWS, product_layout


@gluon.jit
def make_exchange(DTYPE: gl.constexpr, sums, N: gl.constexpr):
    """Two slots of score gradients with their barriers, and each warpgroup's way out."""
    layout: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    shape: gl.constexpr = sums.block_type.shape
    return (
        gl.allocate_shared_memory(DTYPE, [2, 2 * ROWS, N], layout),
        make_barriers(2, 2, 2),
        (
            gl.allocate_shared_memory(gl.float32, shape, sums.layout),
            gl.allocate_shared_memory(gl.float32, shape, sums.layout),
        ),
    )


@gluon.jit
def start_share(exchange, item, keys, PART: gl.constexpr):
    """Start the product for the item before this one. For a tile's first, it is meaningless."""
    buffers, written, _outlets = exchange[0]
    # A new barrier reports its previous phase as complete, so the very first item does not wait.
    slot, lap = place(item + 3, 2)
    mbarrier.wait(written.index(slot), lap)
    d_scores = buffers.index(slot)
    if d_scores.shape[1] > ROWS:
        left, right = d_scores.slice(PART * ROWS, ROWS, dim=1), keys
    else:
        left, right = d_scores, keys.slice(PART * ROWS, ROWS, dim=1)
    zeros = gl.zeros([ROWS, ROWS], gl.float32, product_layout(ROWS))
    return warpgroup_mma(left.permute((1, 0)), right, zeros, use_acc=False, is_async=True)


@gluon.jit
def write_d_scores(exchange, item, d_scores, PART: gl.constexpr):
    """After `start_share`: whoever published the item before this one was done with this slot."""
    exchange[0][0].index(place(item, 2)[0]).slice(PART * ROWS, ROWS).store(d_scores)


@gluon.jit
def add_share(exchange, item, share, target, PART: gl.constexpr, PUBLISH: gl.constexpr):
    """`target` is (sequence, head, first row), and a negative row discards the share."""
    buffers, written, outlets = exchange[0]
    sums = exchange[1]
    sequence, head, row = target
    batch, _k_start, _k_len, q_start, q_len = sequence
    tma.store_wait(0)
    barrier()
    as_matrix(outlets[PART]).store(interleave_columns(share))
    fence_async_shared()
    barrier()
    if PUBLISH:
        mbarrier.arrive(written.index(place(item, 2)[0]))
    if row >= 0:
        if buffers.shape[2] > ROWS:
            at = coordinates(sums, batch, head, q_start, q_len, row + PART * ROWS)
        else:
            at = coordinates(sums, batch, head, q_start, q_len, row, PART * ROWS)
        tma_add(sums, at, outlets[PART])
