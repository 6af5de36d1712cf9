"""The warpgroups of the forward kernel: each takes 64 rows of a tile to the output."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from heedful._backends.common.kernels.dropout import boost
from heedful._backends.common.kernels.remainder import remainder_of, undo_max_rounding
from heedful._backends.common.kernels.softmax import normalise, softmax_finish, softmax_start
from heedful._backends.common.kernels.statistics import store_statistics
from heedful._backends.common.kernels.tiles import nan_if
from heedful._backends.hopper.kernels.ring import as_matrix, rows_at, tma_store
from heedful._backends.hopper.kernels.schedule import FAULTY, NO_MORE_TILES
from heedful._backends.hopper.kernels.versions import barrier
from heedful._backends.hopper.kernels.walk import walk_keys
from heedful._backends.hopper.kernels.warpgroup import (
    ROWS,
    await_turn,
    by_row,
    pass_turn,
    product_layout,
    round_in_pairs,
    store_rows,
)
from heedful._runtime.records import record


@record
class Outputs(NamedTuple):
    out: Any
    remainder: Any
    strides: Any
    lse: Any
    lse_strides: Any
    tiles: Any = None  # a descriptor of `out`, if TMA stores it
    buffers: Any = None  # for that


@gluon.jit
def attend_tiles(feed, mask, scoring, outputs, PART: gl.constexpr, CONFIG: gl.constexpr):
    # As a tensor it is still folded, but Triton translates the source once for all warpgroups.
    part = gl.to_tensor(PART)
    if feed.active > part:
        if CONFIG.warpgroups > 1 and feed.active == part + 1:
            pass_turn(part, feed.active)
        _attend(feed, mask, scoring, outputs, part, CONFIG)
        if CONFIG.warpgroups > 1 and PART == 0:
            await_turn(part)  # leaves no arrival pending
        if outputs.tiles is not None:
            tma.store_wait(0)  # shared memory must outlive the last copy


@gluon.jit
def _attend(feed, mask, scoring, outputs, part, CONFIG: gl.constexpr):
    V: gl.constexpr = CONFIG.block_v
    BY_ROW: gl.constexpr = gl.SliceLayout(1, product_layout(CONFIG.block_n))
    # It is never cleared: a walk overwrites it, and without one `normalise` gives zero or NaN.
    accumulator = gl.zeros([ROWS, V], gl.float32, product_layout(V))
    done = 0
    query_item = part
    item = 0
    work = feed.mailbox.read(done)
    while work.head != NO_MORE_TILES:
        feed.mailbox.release()
        steps = work.walk.steps
        rows = work.first_row + part * ROWS + gl.arange(0, ROWS, BY_ROW)
        state = softmax_start(rows)
        row_sum = gl.full([ROWS], nan_if(steps == FAULTY, 0.0), gl.float32, BY_ROW)
        if steps > 0:
            accumulator, row_sum, state = walk_keys(
                feed, mask, scoring, work, rows, query_item, item, accumulator, part, CONFIG
            )
            query_item += CONFIG.warpgroups
            item += steps
        _finish(outputs, scoring, work, rows, accumulator, row_sum, state, part, CONFIG)
        done += 1
        work = feed.mailbox.read(done)


@gluon.jit
def _finish(outputs, scoring, work, rows, accumulator, row_sum, state, part, CONFIG: gl.constexpr):
    out, remainder, strides = outputs.out, outputs.remainder, outputs.strides
    DTYPE: gl.constexpr = out.dtype.element_ty
    WIDE: gl.constexpr = CONFIG.block_d < 512  # or the buffers leave no shared memory
    sequence, head, first_row = work.sequence, work.head, work.first_row + part * ROWS
    factor, row_lse = softmax_finish(state, row_sum, scoring.softmax_scale, scoring.sinks, head)
    boosted = undo_max_rounding(boost(factor, scoring), state, DTYPE)
    result = normalise(accumulator, by_row(boosted, accumulator))
    rounded = result.to(DTYPE) if remainder is None else round_in_pairs(result, DTYPE)
    if remainder is not None:  # first, or at head dim 256 the registers spill
        rest = remainder_of(result, rounded)
        store_rows(remainder, strides, sequence, head, first_row, rest, CONFIG.v_dim, WIDE)
    if outputs.tiles is None:
        store_rows(out, strides, sequence, head, first_row, rounded, CONFIG.v_dim, WIDE)
    else:
        buffer = outputs.buffers.index(part)
        tma.store_wait(0)
        barrier()  # one thread has waited for the buffer
        as_matrix(buffer).store(rounded)
        fence_async_shared()
        barrier()
        tma_store(outputs.tiles, rows_at(outputs.tiles, sequence, head, first_row), buffer)
    if outputs.lse is not None:
        store_statistics(
            outputs.lse, outputs.lse_strides, sequence, head, rows, row_lse, state, factor
        )
