"""A warpgroup's walk over a tile's keys: the products and the softmax for 64 rows.

Time follows the count of instructions far more than their order. These were measured, and are no
faster: starting the next QK product before the exponentials, rescaling beside that product, finding
maxima in several chains, joining a tile's end to the next one's start, and a third stage.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from heedful._backends.common.kernels.dense_mask import apply_mask, load_key_mask, load_mask
from heedful._backends.common.kernels.dropout import start_dropout
from heedful._backends.common.kernels.scores import change_scores, load_slope
from heedful._backends.common.kernels.softmax import softmax_advance, softmax_start, softmax_weights
from heedful._backends.common.kernels.visibility import row_positions, visible_keys
from heedful._backends.hopper.kernels.dropout import drop
from heedful._backends.hopper.kernels.functions import (
    apply_mask_bits,
    find_mask_bits,
    load_mask_bits,
    tile_places,
)
from heedful._backends.hopper.kernels.in_place import rescale
from heedful._backends.hopper.kernels.mask_feed import add_bias
from heedful._backends.hopper.kernels.pieces import (
    cut,
    finish_sums,
    start_dots,
    start_sums,
    tail_of,
)
from heedful._backends.hopper.kernels.ring import Ring
from heedful._backends.hopper.kernels.schedule import Mailbox, block_at
from heedful._backends.hopper.kernels.score_bits import hide_edges
from heedful._backends.hopper.kernels.warpgroup import (
    ROWS,
    await_turn,
    by_row,
    pack,
    pass_turn,
    product_layout,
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
class Rows(NamedTuple):
    """What a warpgroup's rows keep for a whole walk."""

    sequence: Any
    head: Any
    first: Any
    positions: Any
    intervals: Any
    slope: Any


@gluon.jit
def walk_keys(
    feed, mask, scoring, work, rows, query_item, item, accumulator, part,
    CONFIG: gl.constexpr, HIDE: gl.constexpr = None,
):  # fmt: skip
    """Each step starts its block's QK product together with the previous block's PV product.

    The first PV product overwrites `accumulator`. `HIDE` takes the place of a dense mask.
    """
    queries, keys, values = feed.q, feed.k, feed.v
    sequence, head, steps = work.sequence, work.head, work.walk.steps
    N: gl.constexpr = CONFIG.block_n
    DTYPE: gl.constexpr = keys.buffers.dtype
    TAIL: gl.constexpr = tail_of(CONFIG.dim, keys.buffers.type)
    V_TAIL: gl.constexpr = tail_of(CONFIG.v_dim, values.buffers.type)
    scale, slope = scoring.softmax_scale, load_slope(scoring, sequence.batch, head)
    positions, intervals = row_positions(rows, sequence, mask), visible_keys(rows, sequence, mask)
    held = Rows(sequence, head, work.first_row + part * ROWS, positions, intervals, slope)
    hashes = start_dropout(scoring, sequence.batch, head, rows, 0)

    block = block_at(0, work, mask, N)
    q = cut(queries.wait(query_item), TAIL)
    if CONFIG.queries_in_registers:
        q = _load_queries(q, N)
    start = find_mask_bits(mask, held, block, N)
    qk = start_dots(q, cut(keys.wait(item), TAIL))
    bits = load_mask_bits(mask, held, start, N)
    products = warpgroup_mma_wait(0, deps=[qk])
    keys.release(item)
    if CONFIG.queries_in_registers:
        queries.release(query_item)
    bias_item = item * CONFIG.warpgroups + part
    scores = score(products, block, bits, held, mask, scoring, feed.bias, bias_item, CONFIG, HIDE)
    exponent, decay, state = softmax_advance(scores, softmax_start(rows), scale, True)
    weights = softmax_weights(scores, exponent, True)
    sums = thread_sums(weights)
    pairs = pack(drop(weights, scoring, hashes, block.start), DTYPE)

    for step in range(1, steps):
        block = block_at(step, work, mask, N)
        operand = unpack(pairs, DTYPE, accumulator)
        k = keys.wait(item + 1)
        if CONFIG.warpgroups > 1:
            await_turn(part)
        qk = start_dots(q, cut(k, TAIL))
        start = find_mask_bits(mask, held, block, N)
        pv = start_sums(operand, cut(values.wait(item), V_TAIL), accumulator, step > 1)
        if CONFIG.warpgroups > 1:
            pass_turn(part, feed.active)
        bits = load_mask_bits(mask, held, start, N)
        products = warpgroup_mma_wait(len(pv), deps=[qk])
        if not CONFIG.scores_during_pv:
            accumulator = _finish_step(feed, pv, operand, item)
        bias_item = (item + 1) * CONFIG.warpgroups + part
        scores = score(
            products, block, bits, held, mask, scoring, feed.bias, bias_item, CONFIG, HIDE
        )
        exponent, decay, state = softmax_advance(scores, state, scale, True)
        if CONFIG.scores_during_pv:
            # Already complete. Its branch stops ptxas from moving the next wait above the scores.
            values.wait(item)
            accumulator = _finish_step(feed, pv, operand, item)
        weights = softmax_weights(scores, exponent, True)
        sums = sums * by_row(decay, sums) + thread_sums(weights)
        pairs = pack(drop(weights, scoring, hashes, block.start), DTYPE)
        accumulator = rescale(accumulator, by_row(decay, accumulator))
        item += 1

    if not CONFIG.queries_in_registers:
        queries.release(query_item)
    operand = unpack(pairs, DTYPE, accumulator)
    pv = start_sums(operand, cut(values.wait(item), V_TAIL), accumulator, steps > 1)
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
def _finish_step(feed, pv, operand, item):
    accumulator = finish_sums(pv, operand, 0)
    feed.k.release(item + 1)
    feed.v.release(item)
    return accumulator


@gluon.jit
def score(
    products, block, bits, held, mask, scoring, bias, bias_item,
    CONFIG: gl.constexpr, HIDE: gl.constexpr,
):  # fmt: skip
    """A block's scores, with every option applied."""
    LAYOUT: gl.constexpr = products.type.layout
    N: gl.constexpr = products.shape[1]
    columns = gl.arange(0, N, gl.SliceLayout(0, LAYOUT))
    MODS: gl.constexpr = None if scoring.mods is None else CONFIG.mods
    places = None
    if MODS is not None:
        places = tile_places(products, held, mask, block, False)
    distances = held.positions - block.start
    scores = change_scores(products, scoring, held.slope, distances, columns, True, places, MODS)
    if HIDE is not None:
        scores = HIDE(scores, block, columns, held, mask)
    elif bias is not None:
        scores = add_bias(scores, bias, bias_item, block, False)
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
    scores = apply_mask_bits(scores, bits, scoring, held, mask, block, False, MODS)
    HAS_LEAD: gl.constexpr = mask.prefixes is not None or mask.prefix is not None
    return hide_edges(scores, block, held.intervals, HAS_LEAD)
