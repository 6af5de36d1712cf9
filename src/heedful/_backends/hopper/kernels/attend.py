"""The warpgroups of the forward kernel: products, softmax and output for 64 rows each."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from heedful._backends.common.kernels.dense_mask import apply_mask, load_key_mask, load_mask
from heedful._backends.common.kernels.dropout import boost, start_dropout
from heedful._backends.common.kernels.mods import Places, apply_mask_mod
from heedful._backends.common.kernels.remainder import remainder_of, undo_max_rounding
from heedful._backends.common.kernels.scores import change_scores, load_slope
from heedful._backends.common.kernels.softmax import (
    normalise,
    softmax_advance,
    softmax_finish,
    softmax_start,
    softmax_weights,
)
from heedful._backends.common.kernels.statistics import store_statistics
from heedful._backends.common.kernels.tiles import nan_if
from heedful._backends.common.kernels.visibility import hide_invisible, row_positions, visible_keys
from heedful._backends.hopper.kernels.dropout import drop
from heedful._backends.hopper.kernels.mask_feed import add_bias
from heedful._backends.hopper.kernels.pieces import (
    cut,
    finish_sums,
    start_dots,
    start_sums,
    tail_of,
)
from heedful._backends.hopper.kernels.ring import Ring
from heedful._backends.hopper.kernels.schedule import FAULTY, NO_MORE_TILES, Mailbox, block_at
from heedful._backends.hopper.kernels.warpgroup import (
    ROWS,
    await_turn,
    by_row,
    pack,
    pass_turn,
    product_layout,
    round_in_pairs,
    store_rows,
    thread_sums,
    unpack,
    vector_layout,
)
from heedful._runtime.records import record


@record
class Feed(NamedTuple):
    """What reaches the warpgroups through shared memory."""

    mailbox: Mailbox
    q: Ring
    k: Ring
    v: Ring
    active: gl.tensor  # warpgroups
    bias: Ring | None = None  # a dense mask's tiles, if TMA brings them


@record
class Outputs(NamedTuple):
    out: Any
    remainder: Any
    strides: Any
    lse: Any
    lse_strides: Any


@record
class Rows(NamedTuple):
    """What a warpgroup's rows keep for a whole walk."""

    sequence: Any
    head: Any
    first: Any
    positions: Any
    intervals: Any
    slope: Any


@gluon.jit
def attend_tiles(feed, mask, scoring, outputs, PART: gl.constexpr, CONFIG: gl.constexpr):
    mailbox, active = feed.mailbox, feed.active
    out, remainder, strides = outputs.out, outputs.remainder, outputs.strides
    DTYPE: gl.constexpr = out.dtype.element_ty
    V: gl.constexpr = CONFIG.block_v
    WIDE: gl.constexpr = CONFIG.block_d < 512  # or the buffers leave no shared memory
    BY_ROW: gl.constexpr = gl.SliceLayout(1, product_layout(CONFIG.block_n))
    if active > PART:
        if CONFIG.warpgroups > 1 and active == PART + 1:
            pass_turn(PART, active)
        done = 0
        query_item = PART
        item = 0
        work = mailbox.read(done)
        while work.head != NO_MORE_TILES:
            mailbox.release()
            sequence, head, steps = work.sequence, work.head, work.walk.steps
            first_row = work.first_row + PART * ROWS
            rows = first_row + gl.arange(0, ROWS, BY_ROW)
            state = softmax_start(rows)
            row_sum = gl.full([ROWS], nan_if(steps == FAULTY, 0.0), gl.float32, BY_ROW)
            accumulator = gl.zeros([ROWS, V], gl.float32, product_layout(V))
            if steps > 0:
                accumulator, row_sum, state = _walk(
                    feed, mask, scoring, work, rows, query_item, item, accumulator, PART, CONFIG
                )
                query_item += CONFIG.warpgroups
                item += steps
            factor, row_lse = softmax_finish(
                state, row_sum, scoring.softmax_scale, scoring.sinks, head
            )
            boosted = undo_max_rounding(boost(factor, scoring), state, DTYPE)
            result = normalise(accumulator, by_row(boosted, accumulator))
            rounded = result if remainder is None else round_in_pairs(result, DTYPE)
            if remainder is not None:  # first, or at head dim 256 the registers spill
                rest = remainder_of(result, rounded)
                store_rows(remainder, strides, sequence, head, first_row, rest, CONFIG.v_dim, WIDE)
            store_rows(out, strides, sequence, head, first_row, rounded, CONFIG.v_dim, WIDE)
            if outputs.lse is not None:
                store_statistics(
                    outputs.lse, outputs.lse_strides, sequence, head, rows, row_lse, state, factor
                )
            done += 1
            work = mailbox.read(done)
        if CONFIG.warpgroups > 1 and PART == 0:
            await_turn(PART)  # leaves no arrival pending


@gluon.jit
def _walk(
    feed, mask, scoring, work, rows, query_item, item, accumulator,
    PART: gl.constexpr, CONFIG: gl.constexpr, HIDE: gl.constexpr = None,
):  # fmt: skip
    """Each step starts its block's QK product together with the previous block's PV product.

    `HIDE` is a function that takes the place of a dense mask.
    """
    queries, keys, values = feed.q, feed.k, feed.v
    sequence, head = work.sequence, work.head
    N: gl.constexpr = CONFIG.block_n
    DTYPE: gl.constexpr = keys.buffers.dtype
    TAIL: gl.constexpr = tail_of(CONFIG.dim, keys.buffers.type)
    V_TAIL: gl.constexpr = tail_of(CONFIG.v_dim, values.buffers.type)
    slope = load_slope(scoring, sequence.batch, head)
    positions, intervals = row_positions(rows, sequence, mask), visible_keys(rows, sequence, mask)
    held = Rows(sequence, head, work.first_row + PART * ROWS, positions, intervals, slope)
    hashes = start_dropout(scoring, sequence.batch, head, rows, 0)

    block = block_at(0, work, mask, N)
    q = cut(queries.wait(query_item), TAIL)
    if CONFIG.queries_in_registers:
        q = _load_queries(q, N)
    products = warpgroup_mma_wait(0, deps=[start_dots(q, cut(keys.wait(item), TAIL))])
    keys.release(item)
    if CONFIG.queries_in_registers:
        queries.release(query_item)
    scores, exponent, decay, state = _score(
        products, softmax_start(rows), block, held, mask, scoring, feed, item, PART, CONFIG, HIDE
    )
    weights = softmax_weights(scores, exponent, True)
    sums = thread_sums(weights)
    pairs = pack(drop(weights, scoring, hashes, block.start), DTYPE)

    for step in range(1, work.walk.steps):
        block = block_at(step, work, mask, N)
        operand = unpack(pairs, DTYPE, accumulator)
        k = keys.wait(item + 1)
        if CONFIG.warpgroups > 1:
            await_turn(PART)
        qk = start_dots(q, cut(k, TAIL))
        pv = start_sums(operand, cut(values.wait(item), V_TAIL), accumulator)
        if CONFIG.warpgroups > 1:
            pass_turn(PART, feed.active)
        products = warpgroup_mma_wait(len(pv), deps=[qk])
        if CONFIG.scores_during_pv:
            scores, exponent, decay, state = _score(
                products, state, block, held, mask, scoring, feed, item + 1, PART, CONFIG, HIDE
            )
            # Already complete. Its branch stops ptxas from moving the next wait above the scores.
            values.wait(item)
        accumulator = finish_sums(pv, operand, 0)
        keys.release(item + 1)
        values.release(item)
        if not CONFIG.scores_during_pv:
            scores, exponent, decay, state = _score(
                products, state, block, held, mask, scoring, feed, item + 1, PART, CONFIG, HIDE
            )
        weights = softmax_weights(scores, exponent, True)
        sums = sums * by_row(decay, sums) + thread_sums(weights)
        pairs = pack(drop(weights, scoring, hashes, block.start), DTYPE)
        accumulator *= by_row(decay, accumulator)
        item += 1

    if not CONFIG.queries_in_registers:
        queries.release(query_item)
    operand = unpack(pairs, DTYPE, accumulator)
    pv = start_sums(operand, cut(values.wait(item), V_TAIL), accumulator)
    row_sum = gl.convert_layout(gl.sum(sums, 1), rows.type.layout, assert_trivial=True)
    accumulator = finish_sums(pv, operand, 0)
    values.release(item)
    return accumulator, row_sum, state


@gluon.jit
def _load_queries(pieces, N: gl.constexpr):
    operands = ()
    for piece in gl.static_range(len(pieces)):
        operands += (pieces[piece].load(gl.DotOperandLayout(0, product_layout(N), 2)),)
    return operands


@gluon.jit
def _score(
    products, state, block, held, mask, scoring, feed, item,
    PART: gl.constexpr, CONFIG: gl.constexpr, HIDE: gl.constexpr,
):  # fmt: skip
    """Return the block's scores, and what `softmax_advance` makes of them."""
    LAYOUT: gl.constexpr = products.type.layout
    N: gl.constexpr = products.shape[1]
    columns = gl.arange(0, N, gl.SliceLayout(0, LAYOUT))
    MODS: gl.constexpr = None if scoring.mods is None else CONFIG.mods
    places = None
    if MODS is not None:
        keys = (block.start + columns)[None, :]
        places = Places(held.sequence.batch, held.head, held.positions[:, None], keys)
    distances = held.positions - block.start
    scores = change_scores(products, scoring, held.slope, distances, columns, True, places, MODS)
    if HIDE is not None:
        scores = HIDE(scores, block, columns, held, mask)
    elif feed.bias is not None:
        scores = add_bias(scores, feed.bias, item * CONFIG.warpgroups + PART, block, False)
    elif mask.dense is not None:
        if mask.dense_strides.row is None:
            if block.reads_mask:
                entries = load_key_mask(mask, held.sequence, held.head, block.start, columns)
                scores = apply_mask(scores, entries[None, :])
        elif block.reads_mask:
            VECTORS: gl.constexpr = vector_layout(LAYOUT, mask.dense.dtype.element_ty)
            rows = held.first + gl.arange(0, ROWS, gl.SliceLayout(1, VECTORS))
            keys = gl.arange(0, N, gl.SliceLayout(0, VECTORS))
            tile = load_mask(mask, held.sequence, held.head, rows, block.start, keys)
            scores = apply_mask(scores, gl.convert_layout(tile, LAYOUT))
    scores = apply_mask_mod(scores, scoring, places, mask, block.reads_mask, MODS)
    if block.cut_below | block.cut_above:  # a full block, the common kind, passes with one branch
        scores = hide_invisible(scores, block, columns, held.intervals)
    exponent, decay, state = softmax_advance(scores, state, scoring.softmax_scale, True)
    return scores, exponent, decay, state
