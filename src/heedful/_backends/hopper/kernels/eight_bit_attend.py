"""The warpgroups of the 8-bit kernel: from each tile's walk to its output, for 64 rows each."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from heedful._backends.common.kernels.softmax import SoftmaxState, normalise, softmax_finish
from heedful._backends.common.kernels.statistics import store_statistics
from heedful._backends.common.kernels.tiles import nan_if
from heedful._backends.hopper.kernels.eight_bit_scores import hold_rows, places_of, rows_of
from heedful._backends.hopper.kernels.eight_bit_softmax import layout_of, start_running
from heedful._backends.hopper.kernels.eight_bit_walk import walk_codes
from heedful._backends.hopper.kernels.schedule import FAULTY, NO_MORE_TILES
from heedful._backends.hopper.kernels.warpgroup import (
    ROWS,
    await_turn,
    by_row,
    pass_turn,
    store_rows,
)
from heedful._backends.triton.kernels.eight_bit_codes import BLOCK
from heedful._backends.triton.kernels.eight_bit_products import keep_finite


@gluon.jit
def attend_codes(
    feed, codes, sizes, mask, scoring, outputs, PART: gl.constexpr, CONFIG: gl.constexpr
):
    SLICES: gl.constexpr = CONFIG.slices
    CODES: gl.constexpr = CONFIG.query_codes
    V: gl.constexpr = CONFIG.block_v // SLICES
    if CONFIG.warpgroups == PART + 1 and CONFIG.turn > 0:
        pass_turn(PART, CONFIG.warpgroups)
    done = 0
    query_item = PART * CODES
    item = 0
    work = feed.mailbox.read(done)
    while work.head != NO_MORE_TILES:
        feed.mailbox.release()
        held = hold_rows(codes, sizes, mask, scoring, work, PART, CONFIG)
        running = start_running(gl.zeros([ROWS, BLOCK], gl.float32, layout_of(BLOCK, True)))
        slices = (gl.zeros([ROWS, V], gl.float32, layout_of(V, CONFIG.coded_values)),)
        for _ in gl.static_range(1, SLICES):
            slices += (slices[0],)
        if work.walk.steps > 0:
            q = ()
            for code in gl.static_range(CODES):
                q += (feed.q.wait(query_item + code),)
            slices, running = walk_codes(
                feed, codes, mask, scoring, work, held, q, item, slices, running, PART, CONFIG
            )
            for code in gl.static_range(CODES):
                feed.q.release(query_item + code)
            query_item += CONFIG.warpgroups * CODES
            item += work.walk.steps
        _finish(outputs, codes, sizes, scoring, work, held, slices, running, CONFIG)
        done += 1
        work = feed.mailbox.read(done)
    if PART == 0 and CONFIG.turn > 0:
        await_turn(PART)  # leaves no arrival pending


@gluon.jit
def _finish(outputs, codes, sizes, scoring, work, held, slices, running, CONFIG: gl.constexpr):
    sequence, head, out, first = work.sequence, work.head, outputs.out, held.rows.first
    rows = rows_of(first)
    V: gl.constexpr = slices[0].shape[1]
    state = SoftmaxState(running.row_max, gl.zeros_like(running.row_max))
    row_sum = gl.convert_layout(gl.sum(running.sums, 1), rows.type.layout, assert_trivial=True)
    row_sum = nan_if(work.walk.steps == FAULTY, row_sum)
    factor, row_lse = softmax_finish(state, row_sum, held.softmax_scale, scoring.sinks, head)
    if codes.folded is not None:
        # The scores lacked this. It is NaN if the query is not finite.
        offsets = gl.load(codes.q_offsets + places_of(sizes, work, rows, CONFIG))
        lacking = gl.where(row_sum == 0, 0.0, offsets)
        factor, row_lse = factor + lacking * 0, row_lse + lacking * scoring.softmax_scale
    for index in gl.static_range(len(slices)):
        sums = slices[index]
        if CONFIG.coded_values:
            root = by_row(gl.exp2(running.unit / 2), sums)  # the whole unit may be out of range
            result = normalise(sums * root, by_row(factor, sums)) * root
            result = keep_finite(result, out.dtype.element_ty)
        else:
            result = normalise(sums, by_row(factor, sums))
        store_rows(
            out + index * V, outputs.strides, sequence, head, first, result,
            CONFIG.v_dim - index * V, CONFIG.regroups,
        )  # fmt: skip
    if outputs.lse is not None:
        store_statistics(
            outputs.lse, outputs.lse_strides, sequence, head, rows, row_lse, state, factor
        )
