"""A warpgroup's rows leave the cached kernel: as output, or as one split's sums."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from heedful._backends.common.kernels.partials import (
    Output,
    Partials,
    Sums,
    merge_if_last,
    store_split,
)
from heedful._backends.common.kernels.remainder import undo_max_rounding
from heedful._backends.common.kernels.softmax import SoftmaxState, normalise, softmax_finish
from heedful._backends.common.kernels.stored import row_tile
from heedful._backends.common.kernels.tile_scores import place_of_rows
from heedful._backends.hopper.kernels.lanes import row_layout
from heedful._backends.hopper.kernels.page_feed import STRIP
from heedful._backends.hopper.kernels.ring import PACKED_SPAN, reinterpret, tma_store
from heedful._backends.hopper.kernels.versions import barrier
from heedful._backends.hopper.kernels.warpgroup import ROWS, by_row, vector_layout
from heedful._runtime.records import record


@record
class Results(NamedTuple):
    out: Any
    tiles: Any  # a descriptor of the output, if TMA stores it, which gains 2% on short prompts
    buffers: Any  # for that
    distance: Any  # between its items, in tokens
    lse: Any
    partials: Any
    semaphores: Any


@gluon.jit
def store_tile(
    results, scalars, scoring, tile, split, accumulator, row_sum, state,
    PART: gl.constexpr, CONFIG: gl.constexpr,
):  # fmt: skip
    DTYPE: gl.constexpr = results.out.dtype.element_ty
    tokens = tile.sequence.q_len if CONFIG.packed else scalars.q_len  # with the padding
    live_rows = gl.minimum(tokens * CONFIG.group - tile.first_row, ROWS)
    if live_rows > 0:
        if CONFIG.invariant or split.count == 1:
            factor = _finish_rows(
                results.lse, scalars, scoring, tile, tokens, row_sum, state, CONFIG
            )
            factor = by_row(undo_max_rounding(factor, state, DTYPE), accumulator)
            rounded = normalise(accumulator, factor).to(DTYPE)
            if results.tiles is None:
                _store_from_registers(
                    results.out, scalars.out_strides, tile, tokens, rounded, CONFIG
                )
            else:
                _store_by_tma(results, tile, tokens, rounded, PART, CONFIG)
        else:
            slot = 2 * split.first_slot + PART * split.count
            sums = _as_sums(accumulator, row_sum, state, DTYPE)
            _store_split(results, scalars, scoring, tile, split, slot, live_rows, sums, CONFIG)


@gluon.jit
def _finish_rows(lse, scalars, scoring, tile, tokens, row_sum, state, CONFIG: gl.constexpr):
    """Store `lse`, and return the factor that normalises each row."""
    place = place_of_rows(tile, gl.arange(0, ROWS, row_sum.type.layout), tokens, CONFIG)
    if not CONFIG.packed:  # padding rows see no key
        is_real = place.slots < tile.sequence.q_len
        row_sum = gl.where(is_real, row_sum, 0.0)
        state = SoftmaxState(gl.where(is_real, state.row_max, float("-inf")), state.excess)
    factor, row_lse = softmax_finish(
        state, row_sum, scoring.softmax_scale, scoring.sinks, place.head
    )
    if lse is not None:
        by_head = place.item.to(gl.int64) * (CONFIG.kv_heads * CONFIG.group) + place.head
        gl.store(lse + by_head * scalars.q_len + place.slots, row_lse, place.live)
    return factor


@gluon.jit
def _store_from_registers(out, strides, tile, tokens, rounded, CONFIG: gl.constexpr):
    OUT: gl.constexpr = CONFIG.out
    VECTORS: gl.constexpr = vector_layout(rounded.type.layout, rounded.dtype)
    place = place_of_rows(tile, gl.arange(0, ROWS, gl.SliceLayout(1, VECTORS)), tokens, CONFIG)
    dims = gl.arange(0, OUT.block, gl.SliceLayout(0, VECTORS))
    pointers, inside = row_tile(out, strides, place, dims, OUT)
    gl.store(pointers, gl.convert_layout(rounded, VECTORS), inside)


@gluon.jit
def _store_by_tma(results, tile, tokens, rounded, PART: gl.constexpr, CONFIG: gl.constexpr):
    """The warpgroup goes on meanwhile. TMA stops at the sequence's end, as it does in loading."""
    tiles, buffers, sequence = results.tiles, results.buffers, tile.sequence
    STRIPS: gl.constexpr = rounded.shape[1] // STRIP
    tma.store_wait(0)
    barrier()  # one thread has waited for the buffer
    buffers.index(PART).store(rounded)
    fence_async_shared()
    barrier()
    pieces = reinterpret(buffers, tiles.dtype, [2 * STRIPS] + tiles.block_type.shape, tiles.layout)
    start = sequence.q_start if CONFIG.packed else sequence.batch * results.distance
    token, head = PACKED_SPAN - tokens + tile.first_row // CONFIG.group, tile.kv_head * CONFIG.group
    for strip in gl.static_range(STRIPS):
        at = PACKED_SPAN, start + tokens, token, head, strip * STRIP
        tma_store(tiles, at, pieces.index(PART * STRIPS + strip))


@gluon.jit
def _as_sums(accumulator, row_sum, state, DTYPE: gl.constexpr):
    """With a weight of exactly 1 for each row's highest score, as merging takes them."""
    shrink = gl.exp2(-state.excess)
    factor = by_row(undo_max_rounding(shrink, state, DTYPE), accumulator)
    BY_ROW: gl.constexpr = gl.SliceLayout(1, accumulator.type.layout)
    return Sums(
        accumulator * factor,
        gl.convert_layout(state.row_max, BY_ROW, assert_trivial=True),
        gl.convert_layout(row_sum * shrink, BY_ROW, assert_trivial=True),
    )


@gluon.jit
def _store_split(
    results, scalars, scoring, tile, split, slot, live_rows, sums, CONFIG: gl.constexpr
):
    V: gl.constexpr = CONFIG.out.block
    HELD: gl.constexpr = sums.accumulator.type.layout
    MERGED: gl.constexpr = row_layout(V, 4, 4)
    out, lse, partials, semaphores = results.out, results.lse, results.partials, results.semaphores
    room = Partials(partials + slot * (ROWS * CONFIG.partial_width), live_rows)
    rows, dims = (
        gl.arange(0, ROWS, gl.SliceLayout(1, HELD)),
        gl.arange(0, V, gl.SliceLayout(0, HELD)),
    )
    store_split(room, split.own, rows, dims, sums, CONFIG)
    output = Output(
        out, scalars.out_strides, lse, scoring.sinks, scoring.softmax_scale, scalars.q_len,
        gl.arange(0, V, gl.SliceLayout(0, MERGED)),
    )  # fmt: skip
    some_rows = gl.arange(0, CONFIG.merge_rows, gl.SliceLayout(1, MERGED))
    merge_if_last(output, tile, room, split.own, split.count, semaphores + slot, some_rows, CONFIG)
