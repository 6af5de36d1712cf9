"""The warpgroups of the backward kernel: products and gradients for 64 held tokens each."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma_wait

from heedful._backends.common.kernels.dense_mask import apply_mask, load_key_mask, load_mask
from heedful._backends.common.kernels.dropout import boost, start_dropout
from heedful._backends.common.kernels.gradients import held_intervals, rows_first, zero_unseeing
from heedful._backends.common.kernels.mods import (
    apply_mask_mod,
    apply_score_mod,
    places_of,
    through_score_mod,
)
from heedful._backends.common.kernels.scores import bias_scores, cap_scores, load_slope, through_cap
from heedful._backends.common.kernels.softmax import LOG2_E
from heedful._backends.common.kernels.statistics import load_terms
from heedful._backends.common.kernels.tiles import nan_if, transposed
from heedful._backends.common.kernels.visibility import hide_invisible
from heedful._backends.hopper.kernels.d_queries import (
    Target,
    add_share,
    start_share,
    write_d_scores,
)
from heedful._backends.hopper.kernels.dropout import drop
from heedful._backends.hopper.kernels.lanes import row_layout
from heedful._backends.hopper.kernels.mask_feed import add_bias
from heedful._backends.hopper.kernels.pieces import (
    cut,
    finish_sums,
    start_dots,
    start_sums,
    tail_of,
)
from heedful._backends.hopper.kernels.ring import Ring, as_matrix
from heedful._backends.hopper.kernels.row_feed import (
    DELTA,
    ROW_MAX,
    SHIFT,
    RowBuffers,
    is_max_apart,
    read_plane,
)
from heedful._backends.hopper.kernels.schedule import FAULTY, NO_MORE_TILES, Mailbox, block_at
from heedful._backends.hopper.kernels.warpgroup import (
    ROWS,
    pack,
    product_layout,
    store_rows,
    unpack,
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


@record
class Given(NamedTuple):
    """What it takes to repeat the forward pass."""

    mask: Any
    terms: Any
    lse_strides: Any
    scoring: Any


@record
class Outputs(NamedTuple):
    d_held: Any
    d_held_v: Any
    strides: Any
    scale: Any
    exchange: Any  # the way to the sums of dQ, or None


@record
class Held(NamedTuple):
    """What a warpgroup's tokens keep for the walk of one head."""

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
    mailbox, strides, exchange = feed.mailbox, outputs.strides, outputs.exchange
    D: gl.constexpr = CONFIG.block_d
    V: gl.constexpr = CONFIG.block_v
    WIDE: gl.constexpr = D + V < 512  # or the buffers leave no shared memory
    PACKED: gl.constexpr = feed.held.buffers.rank > 5  # the slot, then the descriptor's axes
    done = 0
    held_item = 0
    item = 0
    work = mailbox.read(done)
    while work.head != NO_MORE_TILES:
        mailbox.release()
        steps = work.walk.steps
        sums = gl.zeros([ROWS, D], gl.float32, product_layout(D))
        v_sums = gl.zeros([ROWS, V], gl.float32, product_layout(V))
        if steps > 0:
            sums, v_sums = _walk(
                feed, given, exchange, work, held_item, item, sums, v_sums, PART, CONFIG
            )
            held_item += 1
            item += steps * feed.group_heads
        elif PACKED:  # nothing else can be faulty
            fill = nan_if(steps == FAULTY, 0.0)
            sums, v_sums = sums + fill, v_sums + fill
        place = work.sequence, work.head, work.first_row + PART * ROWS
        if outputs.d_held is not None:
            sums *= outputs.scale
            store_rows(outputs.d_held, strides.d_held, *place, sums, CONFIG.dim, WIDE)
        if outputs.d_held_v is not None:
            v_sums = boost(v_sums, given.scoring)
            store_rows(outputs.d_held_v, strides.d_held_v, *place, v_sums, CONFIG.v_dim, WIDE)
        done += 1
        work = mailbox.read(done)
    if CONFIG.adds_d_queries:
        tma.store_wait(0)  # shared memory must outlive the last copy


@gluon.jit
def _walk(
    feed, given, exchange, work, held_item, item, sums, v_sums,
    PART: gl.constexpr, CONFIG: gl.constexpr,
):  # fmt: skip
    sequence, scoring = work.sequence, given.scoring
    N: gl.constexpr = CONFIG.block_n
    BY_KEYS: gl.constexpr = CONFIG.by_keys
    first = work.first_row + PART * ROWS
    tokens = first + gl.arange(0, ROWS, gl.SliceLayout(1, product_layout(N)))
    positions, intervals = held_intervals(tokens, sequence, given.mask, BY_KEYS)
    terms = (
        None if BY_KEYS else load_terms(given.terms, given.lse_strides, sequence, work.head, tokens)
    )
    feed.held.wait(held_item)
    if CONFIG.needs_d_scores:
        feed.held_v.wait(held_item)

    # Where the share of dQ that is one step late belongs.
    late_head, late_row = work.head, work.head * 0 - 1
    for head in range(work.head * feed.group_heads, (work.head + 1) * feed.group_heads):
        slope = load_slope(scoring, sequence.batch, head)
        hashes = start_dropout(scoring, sequence.batch, head, tokens, BY_KEYS)
        key_mask = None
        if BY_KEYS and given.mask.dense is not None:
            if given.mask.dense_strides.row is None:
                own = gl.arange(0, ROWS, tokens.type.layout)
                key_mask = load_key_mask(given.mask, transposed(sequence), head, first, own)
        held = Held(sequence, head, first, positions, intervals, slope, hashes, terms, key_mask)
        for step in range(work.walk.steps):
            block = block_at(step, work, given.mask, N)
            late = Target(sequence, late_head, late_row)
            sums, v_sums = _step(
                feed, given, exchange, _opaque(item), block, held, late, sums, v_sums, PART, CONFIG
            )
            late_head, late_row = head, block.start
            item += 1

    if CONFIG.needs_d_scores:
        feed.held_v.release(held_item)
    if CONFIG.adds_d_queries:
        share = start_share(exchange, item, _held(feed.held, item), PART)
        share = warpgroup_mma_wait(0, deps=[share])
        feed.held.release(held_item)
        add_share(exchange, item, share, Target(sequence, late_head, late_row), PART, False)
    else:
        feed.held.release(held_item)
    if terms is not None:
        BY_ROW: gl.constexpr = gl.SliceLayout(1, sums.type.layout)
        sums = zero_unseeing(sums, gl.convert_layout(terms.log_sum, BY_ROW, assert_trivial=True))
    return sums, v_sums


@gluon.jit
def _step(
    feed, given, exchange, item, block, held, late, sums, v_sums,
    PART: gl.constexpr, CONFIG: gl.constexpr,
):  # fmt: skip
    """One block. Each product starts as early as the registers allow, to run beside the rest."""
    scoring = given.scoring
    DTYPE: gl.constexpr = feed.held.buffers.dtype
    SUMS_V_EARLY: gl.constexpr = CONFIG.sums_v and CONFIG.sums_v_early
    TAIL: gl.constexpr = tail_of(CONFIG.dim, feed.walked.buffers.type)
    V_TAIL: gl.constexpr = tail_of(CONFIG.v_dim, feed.walked_v.buffers.type)
    # Each piece of a product counts as one that is pending.
    PIECES: gl.constexpr = 2 if TAIL else 1
    V_PIECES: gl.constexpr = 2 if V_TAIL else 1
    MODS: gl.constexpr = CONFIG.mods
    slot = feed.walked.slot(item)

    walked = feed.walked.wait(item)
    products = _start_products(_held(feed.held, item), walked, PART, TAIL)
    if CONFIG.d_weights_early:
        held_v = _held(feed.held_v, item)
        d_weights = _start_products(held_v, feed.walked_v.wait(item), PART, V_TAIL)
    products = warpgroup_mma_wait(V_PIECES if CONFIG.d_weights_early else 0, deps=[products])
    columns = gl.arange(0, CONFIG.block_n, gl.SliceLayout(0, products.type.layout))
    tokens = held.first + gl.arange(0, ROWS, gl.SliceLayout(1, products.type.layout))
    natural, others = rows_first(held.sequence, CONFIG.by_keys), block.start + columns
    places = places_of(natural, given.mask, held.head, tokens, others, CONFIG.by_keys)
    weights, capped = _weigh(products, block, held, places, given, feed, item, PART, CONFIG)
    if SUMS_V_EARLY:
        shares = _operand(drop(weights, scoring, held.hashes, block.start), DTYPE, v_sums)
    # Its branch also stops ptxas from moving the wait for `d_weights` above the exponentials.
    walked_v = feed.walked_v.wait(item)
    if CONFIG.needs_d_scores and not CONFIG.d_weights_early:
        d_weights = _start_products(_held(feed.held_v, item), walked_v, PART, V_TAIL)
    if SUMS_V_EARLY:
        v_started = start_sums(shares, cut(walked_v, V_TAIL), v_sums)

    if CONFIG.needs_d_scores:
        d_weights = warpgroup_mma_wait(V_PIECES if SUMS_V_EARLY else 0, deps=[d_weights])
        if not CONFIG.sums_v:
            feed.walked_v.release(item)
        if CONFIG.by_keys:
            delta = read_plane(feed.rows, slot, DELTA, weights)
        else:
            delta = held.terms.delta[:, None]
        d_weights = drop(boost(d_weights, scoring), scoring, held.hashes, block.start)
        d_scores = weights * (d_weights - delta)
        real = tokens < held.sequence.q_len
        d_scores = through_score_mod(d_scores, capped, scoring, places, None, real, MODS)
        d_scores = _operand(through_cap(d_scores, capped, scoring), DTYPE, sums)
        if CONFIG.sums_v and not SUMS_V_EARLY:
            shares = _operand(drop(weights, scoring, held.hashes, block.start), DTYPE, v_sums)
            v_started = start_sums(shares, cut(walked_v, V_TAIL), v_sums)
        if CONFIG.adds_d_queries:
            share = start_share(exchange, item, _held(feed.held, item), PART)
            write_d_scores(exchange, item, d_scores, PART)
        started = start_sums(d_scores, cut(walked, TAIL), sums)
    if CONFIG.sums_v:
        v_sums = finish_sums(v_started, shares, PIECES if CONFIG.needs_d_scores else 0)
        feed.walked_v.release(item)
    if CONFIG.adds_d_queries:
        add_share(exchange, item, warpgroup_mma_wait(PIECES, deps=[share]), late, PART, True)
    if CONFIG.needs_d_scores:
        sums = finish_sums(started, d_scores, 0)
    feed.walked.release(item)
    return sums, v_sums


@gluon.jit
def _opaque(number):
    """Hidden from LLVM, which would keep a register for every address that follows from it."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [number], gl.int32, True, 1)


@gluon.jit
def _held(ring, item):
    """Its only slot. At a fixed address, all its descriptors would wait in registers, and spill."""
    return as_matrix(ring.buffers.index(item >> 31))


@gluon.jit
def _start_products(held, walked, PART: gl.constexpr, TAIL: gl.constexpr):
    return start_dots(cut(held.slice(PART * ROWS, ROWS), TAIL), cut(walked, TAIL))


@gluon.jit
def _operand(matrix, DTYPE: gl.constexpr, accumulator):
    return unpack(pack(matrix, DTYPE), DTYPE, accumulator)


@gluon.jit
def _weigh(
    products, block, held, places, given, feed, item, PART: gl.constexpr, CONFIG: gl.constexpr
):
    """A block's weights as the forward pass had them, and what `through_cap` takes."""
    BY_KEYS: gl.constexpr = CONFIG.by_keys
    MODS: gl.constexpr = CONFIG.mods
    mask, scoring = given.mask, given.scoring
    row_buffers, slot = feed.rows, feed.walked.slot(item)
    columns = gl.arange(0, products.shape[1], gl.SliceLayout(0, products.type.layout))
    capped = cap_scores(products, scoring, True)
    scores = apply_score_mod(capped, scoring, places, MODS)
    scores = bias_scores(scores, scoring, held.slope, held.positions - block.start, columns)
    if feed.bias is not None:
        scores = add_bias(scores, feed.bias, item * 2 + PART, block, BY_KEYS)
    elif mask.dense is not None:
        if mask.dense_strides.row is None:
            if block.reads_mask:
                if BY_KEYS:
                    scores = apply_mask(scores, held.key_mask[:, None])
                else:
                    entries = load_key_mask(mask, held.sequence, held.head, block.start, columns)
                    scores = apply_mask(scores, entries[None, :])
        elif block.reads_mask:
            tile = _load_mask(mask, held, block.start, products.shape[1], BY_KEYS)
            scores = apply_mask(scores, gl.convert_layout(tile, products.type.layout))
    scores = apply_mask_mod(scores, scoring, places, mask, block.reads_mask, MODS)
    if block.cut_below | block.cut_above:  # a full block, the common kind, passes with one branch
        scores = hide_invisible(scores, block, columns, held.intervals)
    if BY_KEYS:
        if is_max_apart(row_buffers, slot):
            scores -= read_plane(row_buffers, slot, ROW_MAX, scores)
        shift = read_plane(row_buffers, slot, SHIFT, scores)
    else:
        scores -= held.terms.row_max[:, None]
        shift = held.terms.log_sum[:, None]
    return gl.exp2(scores * (scoring.softmax_scale * LOG2_E) - shift), capped


@gluon.jit
def _load_mask(mask, held, start, N: gl.constexpr, BY_KEYS: gl.constexpr):
    HEIGHT: gl.constexpr = N if BY_KEYS else ROWS
    WIDTH: gl.constexpr = ROWS if BY_KEYS else N
    BITS: gl.constexpr = mask.dense.dtype.element_ty.primitive_bitwidth
    LAYOUT: gl.constexpr = row_layout(WIDTH, 128 // BITS, 4)
    rows = (start if BY_KEYS else held.first) + gl.arange(0, HEIGHT, gl.SliceLayout(1, LAYOUT))
    keys = gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))
    first_key = held.first if BY_KEYS else start
    tile = load_mask(mask, rows_first(held.sequence, BY_KEYS), held.head, rows, first_key, keys)
    return tile.permute(1, 0) if BY_KEYS else tile
