"""The warpgroups of the backward kernel: each holds 64 tokens, walks, and stores their sums."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from heedful._backends.common.kernels.dense_mask import load_key_mask
from heedful._backends.common.kernels.dropout import boost, start_dropout
from heedful._backends.common.kernels.gradients import held_intervals, zero_unseeing
from heedful._backends.common.kernels.scores import load_slope
from heedful._backends.common.kernels.statistics import load_terms
from heedful._backends.common.kernels.tiles import nan_if, transposed
from heedful._backends.common.kernels.visibility import Block
from heedful._backends.hopper.kernels.d_queries import send_share, start_share
from heedful._backends.hopper.kernels.gradient_step import (
    held_matrix,
    offset_of,
    take_relayed_step,
    take_step,
)
from heedful._backends.hopper.kernels.handoff import hand_off, take_over
from heedful._backends.hopper.kernels.ring import Ring
from heedful._backends.hopper.kernels.row_feed import RowBuffers
from heedful._backends.hopper.kernels.schedule import FAULTY, NO_MORE_TILES, Mailbox, block_at
from heedful._backends.hopper.kernels.warpgroup import (
    ROWS,
    await_turn,
    opaque,
    pass_turn,
    product_layout,
    store_rows,
    vector_layout,
)
from heedful._runtime.records import record


@record
class Feed(NamedTuple):
    """What reaches the warpgroups through shared memory."""

    mailbox: Mailbox
    held: Ring
    walked: Ring
    walked_v: Ring
    held_v: Ring | None
    rows: RowBuffers
    group_heads: gl.tensor  # the query heads that a tile serves in turn
    bias: Ring | None  # a dense mask's tiles, if TMA brings them
    relay: gl.shared_memory_descriptor | None


@record
class Given(NamedTuple):
    """What it takes to repeat the forward pass."""

    mask: Any
    terms: Any
    lse_strides: Any
    scoring: Any
    d_tables: Any  # as in `Work`, if this pass sums them
    sees_all: Any  # whether every row sees every key, or None if this pass makes nothing of that


@record
class Outputs(NamedTuple):
    d_held: Any
    d_held_v: Any
    strides: Any
    scale: Any
    exchange: Any  # the way to the sums of dQ, or None
    handoff: Any  # the way to the next SM, or None


@record
class Held(NamedTuple):
    """What a warpgroup's tokens keep for the walk of one head."""

    item: Any  # of their rings
    sequence: Any
    head: Any
    first: Any
    positions: Any
    intervals: Any
    slope: Any
    hashes: Any
    terms: Any  # None by keys
    key_mask: Any  # by keys, its entries for them


@gluon.jit
def differentiate_tiles(feed, given, outputs, PART: gl.constexpr, CONFIG: gl.constexpr):
    mailbox, exchange, handoff = feed.mailbox, outputs.exchange, outputs.handoff
    D: gl.constexpr = CONFIG.block_d
    V: gl.constexpr = CONFIG.block_v
    PACKED: gl.constexpr = feed.held.buffers.rank > 5  # the slot, then the descriptor's axes
    done = 0
    held_item = 0
    item = 0
    if (CONFIG.takes_turns or CONFIG.relays) and PART == 1:
        pass_turn(PART, gl.to_tensor(2))
    work = mailbox.read(done)
    while work.head != NO_MORE_TILES:
        if handoff is not None:
            is_taken_over, is_handed_off = mailbox.extras(2)
        mailbox.release()
        steps = work.walk.steps
        sums = gl.zeros([ROWS, D], gl.float32, product_layout(D))
        v_sums = gl.zeros([ROWS, V], gl.float32, product_layout(V))
        if handoff is not None:
            if is_taken_over != 0:
                sums, v_sums = take_over(handoff, sums, v_sums, PART, CONFIG)
        if steps > 0:
            sums, v_sums = _walk(
                feed, given, exchange, work, held_item, item, sums, v_sums, PART, CONFIG
            )
            held_item += 1
            item += steps * feed.group_heads
        elif PACKED:  # nothing else can be faulty
            fill = nan_if(steps == FAULTY, 0.0)
            sums, v_sums = sums + fill, v_sums + fill
            if given.d_tables is not None:
                gl.store(given.d_tables, float("nan"), steps == FAULTY)
        if handoff is None or is_handed_off == 0:
            _store_sums(given, outputs, work, sums, v_sums, PART, CONFIG)
        else:
            hand_off(handoff, sums, v_sums, PART, CONFIG)
        done += 1
        work = mailbox.read(done)
    if (CONFIG.takes_turns or CONFIG.relays) and PART == 0:
        await_turn(PART)  # so that no arrival is left over
    if CONFIG.held_stages > 1:
        share = start_share(exchange, item, held_matrix(feed.held, held_item + 1, item), PART)
        send_share(exchange, item, warpgroup_mma_wait(0, deps=[share]), PART)


@gluon.jit
def _store_sums(given, outputs, work, sums, v_sums, PART: gl.constexpr, CONFIG: gl.constexpr):
    strides = outputs.strides
    place = work.sequence, work.head, work.first_row + offset_of(PART, CONFIG)
    if CONFIG.needs_d_scores:
        _store(outputs.d_held, strides.d_held, place, sums * outputs.scale, CONFIG.dim, CONFIG)
    if CONFIG.sums_v:
        v_sums = boost(v_sums, given.scoring)
        _store(outputs.d_held_v, strides.d_held_v, place, v_sums, CONFIG.v_dim, CONFIG)


@gluon.jit
def _store(out, strides, place, sums, DIM: gl.constexpr, CONFIG: gl.constexpr):
    if (CONFIG.block_d + CONFIG.block_v) * CONFIG.held_stages < 512:
        store_rows(out, strides, *place, sums, DIM, True)
    else:  # the buffers leave no shared memory, but four entries come together by shuffles
        FOURS: gl.constexpr = vector_layout(sums.type.layout, gl.float32)
        sums = gl.convert_layout(sums.to(out.dtype.element_ty), FOURS)
        store_rows(out, strides, *place, sums, DIM, False)


@gluon.jit
def _walk(
    feed, given, exchange, work, held_item, item, sums, v_sums,
    PART: gl.constexpr, CONFIG: gl.constexpr,
):  # fmt: skip
    sequence, scoring = work.sequence, given.scoring
    N: gl.constexpr = CONFIG.block_n
    BY_KEYS: gl.constexpr = CONFIG.by_keys
    first = work.first_row + offset_of(PART, CONFIG)
    tokens = first + gl.arange(0, ROWS, gl.SliceLayout(1, product_layout(N)))
    positions, intervals = held_intervals(tokens, sequence, given.mask, BY_KEYS)
    terms = (
        None if BY_KEYS else load_terms(given.terms, given.lse_strides, sequence, work.head, tokens)
    )
    feed.held.wait(held_item)
    if CONFIG.needs_d_scores:
        feed.held_v.wait(held_item)

    late = gl.maximum(held_item - 1, 0)  # the keys of the share of dQ that is one step late
    for head in range(work.head * feed.group_heads, (work.head + 1) * feed.group_heads):
        slope = load_slope(scoring, sequence.batch, head)
        hashes = start_dropout(scoring, sequence.batch, head, tokens, BY_KEYS)
        key_mask = None
        if BY_KEYS and given.mask.dense is not None:
            if given.mask.dense_strides.row is None:
                own = gl.arange(0, ROWS, tokens.type.layout)
                key_mask = load_key_mask(given.mask, transposed(sequence), head, first, own)
        held = Held(
            held_item, sequence, head, first, positions, intervals, slope, hashes, terms, key_mask
        )
        for step in range(work.walk.steps):
            block = block_at(step, work, given.mask, N)
            if given.sees_all is not None:
                # Rows past the end have no weights, and the sums of keys past it are not stored.
                cut_above = block.cut_above & (given.sees_all == 0)
                block = Block(block.start, block.cut_below, cut_above, block.reads_mask)
            own_item = opaque(item, MAY_MOVE=True)
            if CONFIG.relays and CONFIG.needs_d_scores:
                sums = take_relayed_step(feed, scoring, own_item, block, held, sums, CONFIG)
            else:
                sums, v_sums = take_step(
                    feed, given, exchange, own_item, block, held, late, sums, v_sums, PART, CONFIG
                )
            late = held_item
            item += 1

    if CONFIG.needs_d_scores:
        feed.held_v.release(held_item)
    if not CONFIG.adds_d_queries:
        feed.held.release(held_item)
    elif CONFIG.held_stages == 1:
        share = start_share(exchange, item, held_matrix(feed.held, held_item, item), PART)
        share = warpgroup_mma_wait(0, deps=[share])
        feed.held.release(held_item)
        send_share(exchange, item + held_item, share, PART)
    if terms is not None:
        BY_ROW: gl.constexpr = gl.SliceLayout(1, sums.type.layout)
        sums = zero_unseeing(sums, gl.convert_layout(terms.log_sum, BY_ROW, assert_trivial=True))
    return sums, v_sums
