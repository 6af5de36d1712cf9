"""One step of a backward pass's walk: a warpgroup's products and gradients for one block."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from heedful._backends.common.kernels.dense_mask import apply_mask, load_key_mask, load_mask
from heedful._backends.common.kernels.dropout import boost
from heedful._backends.common.kernels.gradients import rows_first
from heedful._backends.common.kernels.mods import apply_score_mod, pinned, through_score_mod
from heedful._backends.common.kernels.scores import bias_scores, cap_scores, through_cap
from heedful._backends.common.kernels.softmax import LOG2_E
from heedful._backends.common.kernels.visibility import hide_invisible
from heedful._backends.hopper.kernels.d_queries import send_share, start_share, write_d_scores
from heedful._backends.hopper.kernels.dropout import drop
from heedful._backends.hopper.kernels.functions import (
    apply_mask_bits,
    find_mask_bits,
    load_mask_bits,
    tile_places,
)
from heedful._backends.hopper.kernels.lanes import row_layout
from heedful._backends.hopper.kernels.mask_feed import add_bias
from heedful._backends.hopper.kernels.pieces import (
    cut,
    finish_sums,
    start_dots,
    start_sums,
    tail_of,
)
from heedful._backends.hopper.kernels.relay import give_weights, take_weights
from heedful._backends.hopper.kernels.ring import as_matrix
from heedful._backends.hopper.kernels.row_feed import (
    MINUS_DELTA,
    ROW_MAX,
    SHIFT,
    is_max_apart,
    read_plane,
)
from heedful._backends.hopper.kernels.warpgroup import ROWS, await_turn, pack, pass_turn, unpack


@gluon.constexpr_function
def offset_of(part, config):
    """Where a warpgroup's tokens start in the tile."""
    return 0 if config.relays else part * ROWS.value


@gluon.constexpr_function
def releases_once(config):
    """Whether one arrival at the end of a step frees both of its walked blocks."""
    return config.adds_d_queries and config.stages == config.v_stages


@gluon.jit
def held_matrix(ring, held_item, item):
    """At an address that it could foresee, ptxas would keep all its descriptors, and spill."""
    return as_matrix(ring.buffers.index(ring.slot(held_item) + (item >> 31)))


@gluon.jit
def take_step(
    feed, given, exchange, item, block, held, late, sums, v_sums,
    PART: gl.constexpr, CONFIG: gl.constexpr,
):  # fmt: skip
    """Each product starts as early as the registers allow, to run beside the rest.

    A turn covers a warpgroup's arithmetic, so that this overlaps the other's products.
    """
    scoring = given.scoring
    N: gl.constexpr = CONFIG.block_n
    DTYPE: gl.constexpr = feed.held.buffers.dtype
    FIRST: gl.constexpr = offset_of(PART, CONFIG)
    SUMS_V_EARLY: gl.constexpr = CONFIG.sums_v and CONFIG.sums_v_early
    PASSES_LATE: gl.constexpr = SUMS_V_EARLY and CONFIG.reads_rows_early
    TAIL: gl.constexpr = tail_of(CONFIG.dim, feed.walked.buffers.type)
    V_TAIL: gl.constexpr = tail_of(CONFIG.v_dim, feed.walked_v.buffers.type)
    # Each piece of a product counts as one that is pending.
    PIECES: gl.constexpr = 2 if TAIL else 1
    V_PIECES: gl.constexpr = 2 if V_TAIL else 1
    MODS: gl.constexpr = CONFIG.mods
    # A score function's derivative is a factor. In the weights, it frees the scores' registers.
    DERIVES_EARLY: gl.constexpr = CONFIG.needs_d_scores and given.d_tables is None
    slot = feed.walked.slot(item)

    walked = feed.walked.wait(item)
    products = _start_products(held_matrix(feed.held, held.item, item), walked, None, FIRST, TAIL)
    start = find_mask_bits(given.mask, held, block, N)
    minus_delta = read_plane(feed.rows, slot, MINUS_DELTA) if CONFIG.reads_rows_early else None
    if CONFIG.d_weights_early:
        held_v = held_matrix(feed.held_v, held.item, item)
        d_weights = _start_products(held_v, feed.walked_v.wait(item), minus_delta, FIRST, V_TAIL)
    if CONFIG.takes_turns:
        await_turn(PART)
    bits = load_mask_bits(given.mask, held, start, N)
    apart = is_max_apart(feed.rows, slot) if CONFIG.adds_d_queries else None
    shift = read_plane(feed.rows, slot, SHIFT) if CONFIG.reads_rows_early and N == ROWS else None
    products = warpgroup_mma_wait(V_PIECES if CONFIG.d_weights_early else 0, deps=[products])
    tokens = held.first + gl.arange(0, ROWS, gl.SliceLayout(1, products.type.layout))
    places = None
    if MODS is not None:
        places = tile_places(products, held, given.mask, block, CONFIG.by_keys)
    weights, capped = _weigh(
        products, block, bits, held, places, given, feed, item, apart, shift, PART, CONFIG
    )
    real, slopes = tokens < held.sequence.q_len, weights
    if MODS is not None and MODS.score is not None and DERIVES_EARLY:
        slopes = pinned(through_score_mod(weights, capped, scoring, places, None, real, MODS))
    if SUMS_V_EARLY:
        shares = _operand(drop(weights, scoring, held.hashes, block.start), DTYPE, v_sums)
    # Its branch also stops ptxas from moving the wait for `d_weights` above the exponentials.
    walked_v = feed.walked_v.wait(item)
    if CONFIG.needs_d_scores and not CONFIG.d_weights_early:
        held_v = held_matrix(feed.held_v, held.item, item)
        d_weights = _start_products(held_v, walked_v, minus_delta, FIRST, V_TAIL)
    if SUMS_V_EARLY:
        v_started = start_sums(shares, cut(walked_v, V_TAIL), v_sums)
    if CONFIG.relays:
        give_weights(feed.relay, through_cap(weights, capped, scoring))

    if CONFIG.needs_d_scores:
        d_weights = warpgroup_mma_wait(V_PIECES if SUMS_V_EARLY else 0, deps=[d_weights])
        if not CONFIG.sums_v and not releases_once(CONFIG):
            feed.walked_v.release(item)
        if minus_delta is None:
            d_weights = _less_delta(d_weights, feed, scoring, item, block, held)
        d_scores = slopes * d_weights
        if not DERIVES_EARLY:
            table_sums = given.d_tables + 1
            d_scores = through_score_mod(d_scores, capped, scoring, places, table_sums, real, MODS)
        pairs = pack(through_cap(d_scores, capped, scoring), DTYPE)
        d_scores = unpack(pairs, DTYPE, sums)
        if CONFIG.takes_turns and not PASSES_LATE:
            pass_turn(PART, gl.to_tensor(2))
        if CONFIG.sums_v and not SUMS_V_EARLY:
            shares = _operand(drop(weights, scoring, held.hashes, block.start), DTYPE, v_sums)
            v_started = start_sums(shares, cut(walked_v, V_TAIL), v_sums)
        if CONFIG.adds_d_queries:
            share = start_share(exchange, item, held_matrix(feed.held, late, item), PART)
            write_d_scores(exchange, item, d_scores, PART)
        started = start_sums(d_scores, cut(walked, TAIL), sums)
        if CONFIG.takes_turns and PASSES_LATE:
            pass_turn(PART, gl.to_tensor(2))
    if CONFIG.adds_d_queries and given.sees_all is not None:
        # Keys past the end were not hidden, and may have infinite weights.
        if held.first + ROWS > held.sequence.q_len:
            keys = held.first + gl.arange(0, ROWS, gl.SliceLayout(1, pairs.type.layout))
            kept = gl.where((keys < held.sequence.q_len)[:, None], pairs, 0)
            write_d_scores(exchange, item, unpack(kept, DTYPE, sums), PART)
    if CONFIG.sums_v:
        v_sums = finish_sums(v_started, shares, PIECES if CONFIG.needs_d_scores else 0)
        if not releases_once(CONFIG):
            feed.walked_v.release(item)
    if CONFIG.adds_d_queries:
        number = item if CONFIG.held_stages > 1 else item + held.item
        send_share(exchange, number, warpgroup_mma_wait(PIECES, deps=[share]), PART)
    if CONFIG.needs_d_scores:
        sums = finish_sums(started, d_scores, 0)
    feed.walked.release(item)
    return sums, v_sums


@gluon.jit
def take_relayed_step(feed, scoring, item, block, held, sums, CONFIG: gl.constexpr):
    """Add to dK, with the weights that the other warpgroup computes."""
    TAIL: gl.constexpr = tail_of(CONFIG.dim, feed.walked.buffers.type)
    V_TAIL: gl.constexpr = tail_of(CONFIG.v_dim, feed.walked_v.buffers.type)
    held_v = held_matrix(feed.held_v, held.item, item)
    d_weights = _start_products(held_v, feed.walked_v.wait(item), None, 0, V_TAIL)
    walked = feed.walked.wait(item)
    d_weights = warpgroup_mma_wait(0, deps=[d_weights])
    feed.walked_v.release(item)
    d_weights = _less_delta(d_weights, feed, scoring, item, block, held)
    d_scores = take_weights(feed.relay, d_weights) * d_weights
    d_scores = _operand(d_scores, feed.held.buffers.dtype, sums)
    sums = finish_sums(start_sums(d_scores, cut(walked, TAIL), sums), d_scores, 0)
    feed.walked.release(item)
    return sums


@gluon.jit
def _start_products(held, walked, addend, FIRST: gl.constexpr, TAIL: gl.constexpr):
    """The tensor cores add `addend`, a row, if the accumulator starts from it."""
    rows, columns = cut(held.slice(FIRST, ROWS), TAIL), cut(walked, TAIL)
    if addend is None:
        return start_dots(rows, columns)
    else:
        dots = addend.broadcast_to([ROWS, addend.shape[1]])
        for piece in gl.static_range(len(rows)):
            dots = warpgroup_mma(rows[piece], columns[piece].permute((1, 0)), dots, is_async=True)
        return dots


@gluon.jit
def _less_delta(d_weights, feed, scoring, item, block, held):
    d_weights = drop(boost(d_weights, scoring), scoring, held.hashes, block.start)
    if held.terms is None:
        return d_weights + read_plane(feed.rows, feed.walked.slot(item), MINUS_DELTA)
    else:
        return d_weights - held.terms.delta[:, None]


@gluon.jit
def _operand(matrix, DTYPE: gl.constexpr, accumulator):
    return unpack(pack(matrix, DTYPE), DTYPE, accumulator)


@gluon.jit
def _weigh(
    products, block, bits, held, places, given, feed, item, apart, shift,
    PART: gl.constexpr, CONFIG: gl.constexpr,
):  # fmt: skip
    """A block's weights as the forward pass had them, and what `through_cap` takes.

    `apart` and `shift` are from the rows' buffers, or None if they have not been read yet.
    """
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
    scores = apply_mask_bits(scores, bits, scoring, held, mask, block, BY_KEYS, MODS)
    is_unusual = block.cut_below | block.cut_above
    if apart is not None:
        is_unusual |= apart
    if is_unusual:  # a full block, the common kind, passes with one branch
        scores = hide_invisible(scores, block, columns, held.intervals)
        if apart is not None:
            scores = _less_max(scores, row_buffers, slot, apart)
    if not BY_KEYS:
        scores -= held.terms.row_max[:, None]
        shift = held.terms.log_sum[:, None]
    elif shift is None:
        if apart is None:
            scores = _less_max(scores, row_buffers, slot, is_max_apart(row_buffers, slot))
        shift = read_plane(row_buffers, slot, SHIFT)
    return gl.exp2(scores * (scoring.softmax_scale * LOG2_E) - shift), capped


@gluon.jit
def _less_max(scores, row_buffers, slot, apart):
    if apart:
        scores -= read_plane(row_buffers, slot, ROW_MAX)
    return scores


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
