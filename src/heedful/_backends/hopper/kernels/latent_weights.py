"""The latent kernel's warpgroup that turns keys into weights, and says where the results go."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from heedful._backends.common.kernels.faults import is_faulty
from heedful._backends.common.kernels.remainder import undo_max_rounding
from heedful._backends.common.kernels.scores import change_scores
from heedful._backends.common.kernels.softmax import (
    SoftmaxState,
    softmax_advance,
    softmax_finish,
    softmax_start,
    softmax_weights,
)
from heedful._backends.common.kernels.stored import Place, row_pointers
from heedful._backends.common.kernels.tile_scores import locate_rows, row_rules, score_slots
from heedful._backends.common.kernels.tiles import nan_if
from heedful._backends.common.kernels.visibility import Block, hide_invisible
from heedful._backends.hopper.kernels.latent_codes import load_centre, pass_on_pairs, products_in
from heedful._backends.hopper.kernels.latent_feed import (
    COPY,
    ENDS_PROGRAM,
    ENDS_TILE,
    IS_SPLIT,
    KEYS,
    ONE,
    Counts,
    left_half,
)
from heedful._backends.hopper.kernels.ring import place
from heedful._backends.hopper.kernels.versions import barrier
from heedful._backends.hopper.kernels.warpgroup import (
    ROWS,
    by_row,
    opaque,
    product_layout,
    thread_sums,
)


@gluon.jit
def weigh_tile(feed, call, work, counts, CONFIG: gl.constexpr):
    HEIGHT: gl.constexpr = CONFIG.height
    IS_TALL: gl.constexpr = HEIGHT == ROWS  # other tiles have too few scores to gain by fusing
    IS_QUANTIZED: gl.constexpr = CONFIG.keys.code is not None
    if IS_TALL:
        zeros = gl.zeros([ROWS, KEYS], gl.float32, product_layout(KEYS))
    elif IS_QUANTIZED:
        zeros = gl.zeros([HEIGHT, KEYS], gl.float32, COPY)
    else:
        zeros = _zeros_by_key(HEIGHT).permute(1, 0)
    SCORES: gl.constexpr = zeros.type.layout
    DTYPE: gl.constexpr = call.q.dtype.element_ty
    mask, scoring, keys = call.mask, call.scoring, work.keys
    tiles, block = counts.tiles + 1, counts.blocks
    rows = work.first_row + gl.arange(0, HEIGHT, gl.SliceLayout(1, SCORES))
    rules = row_rules(work.tile, mask, scoring, rows, keys.high, CONFIG.group)
    faulty = is_faulty(call.source, work.tile.sequence.batch, call.q_len)
    ending = ENDS_TILE | gl.where(work.splits > 1, IS_SPLIT, 0)
    ending |= gl.where(work.is_last, ENDS_PROGRAM, 0)

    if IS_TALL:
        item = left_half(tiles, block, CONFIG) - 1
        left = feed.keys.fronts.wait(item).load(gl.DotOperandLayout(0, SCORES, 2))
        barrier()
        feed.keys.fronts.release(item)
    elif IS_QUANTIZED:
        centre = load_centre(call.source, work.tile, gl.arange(0, CONFIG.out.block, ONE), CONFIG)
    state = softmax_start(rows)
    shares = _sum_by_thread(zeros, CONFIG)  # of the weights, those of centred keys
    sums = shares + nan_if(faulty, 0.0)
    for key in range(keys.low, gl.maximum(keys.high, keys.low + 1), KEYS):
        slot, lap = place(block, CONFIG.stages)
        if IS_QUANTIZED:
            mbarrier.wait(feed.keys.multiplied.index(slot), lap)
            products = products_in(feed.tails.buffers.index(slot), CONFIG).load(SCORES)
            bias = feed.notes.index(slot).load(gl.SliceLayout(0, SCORES))
            is_centred, power = pass_on_pairs(feed.keys, slot, gl.SliceLayout(0, SCORES), CONFIG)
        else:
            if IS_TALL:
                qk = _start_tall_product(feed, left, zeros, tiles, block, CONFIG)
                _give_turn(feed, block, key > keys.low, CONFIG)
            else:
                qk = _start_short_product(feed, counts.tiles, block, CONFIG)
            bias = feed.notes.index(slot).load(gl.SliceLayout(0, SCORES))
            products = warpgroup_mma_wait(0, deps=[qk])
            if not IS_TALL:
                products = products.permute(1, 0)

        scores = _score(products, call, work, key, rows, rules, CONFIG) + bias[None, :]
        exponent, decay, state = softmax_advance(scores, state, scoring.softmax_scale, IS_TALL)
        weights = softmax_weights(scores, exponent, IS_TALL)
        sums = sums * by_row(decay, sums) + _sum_by_thread(weights, CONFIG)
        if IS_QUANTIZED:
            centred = gl.where(is_centred[None, :], weights, 0.0)
            shares = shares * by_row(decay, shares) + _sum_by_thread(centred, CONFIG)
            weights *= power[None, :]
        barrier()  # every warp has read the tail and the bias
        feed.tails.buffers.index(slot).slice(0, HEIGHT).store(weights.to(DTYPE))
        feed.notes.index(slot).slice(0, HEIGHT).store(decay)
        sequel = gl.where(key + KEYS >= keys.high, ending, 0)
        feed.sequels.index(slot).store(gl.full([1], sequel, gl.int32, ONE))
        if IS_QUANTIZED:
            fence_async_shared()
        barrier()
        mbarrier.arrive(feed.weighed.index(slot))
        block = opaque(block + 1)
    if IS_TALL:
        _give_turn(feed, block, True, CONFIG)
    if not IS_QUANTIZED:
        feed.keys.queries.release(counts.tiles)

    row_sum = gl.convert_layout(gl.sum(sums, 1), rows.type.layout, assert_trivial=True)
    if work.splits > 1:
        factors, targets = _end_split(call, work, rows, state, row_sum, CONFIG)
    else:
        factors, targets = _end_tile(call, work.tile, rows, state, row_sum, CONFIG)
    if IS_TALL:
        factors = undo_max_rounding(factors, state, DTYPE)
    slot = feed.factors.claim(counts.tiles)
    feed.factors.buffers.index(slot).store(factors)
    feed.targets.store(targets)
    if IS_QUANTIZED:
        feed.keys.centre.store(centre)
        feed.keys.shares.store(gl.sum(shares, 1))
    barrier()
    feed.factors.publish(slot)
    return Counts(tiles, block)


@gluon.jit
def _zeros_by_key(HEIGHT: gl.constexpr):
    return gl.zeros([KEYS, HEIGHT], gl.float32, product_layout(HEIGHT))


@gluon.jit
def _sum_by_thread(weights, CONFIG: gl.constexpr):
    HEIGHT: gl.constexpr = weights.shape[0]
    if HEIGHT == ROWS:
        return thread_sums(weights)
    elif CONFIG.keys.code is not None:
        return gl.sum(weights.reshape([HEIGHT, KEYS // 8, 8]), 2)
    else:
        return gl.sum(weights.reshape([HEIGHT, KEYS // 16, 2, 8]), 2).reshape([HEIGHT, KEYS // 2])


@gluon.jit
def _start_tall_product(feed, left, zeros, tiles, block, CONFIG: gl.constexpr):
    k = feed.keys.fronts.wait(left_half(tiles, block, CONFIG))
    qk = warpgroup_mma(left, k.permute((1, 0)), zeros, use_acc=False, is_async=True)
    tail = feed.tails.wait(block)
    feed.keys.queries.wait(tiles - 1)
    only = opaque(block * 0)
    right, q_tail = feed.keys.queries.buffers.index(only), feed.keys.query_tails.index(only)
    if CONFIG.q_tail is not None:
        qk = warpgroup_mma(q_tail, tail.permute((1, 0)), qk, is_async=True)
    k = feed.keys.fronts.wait(left_half(tiles, block, CONFIG) + 1)
    return warpgroup_mma(right, k.permute((1, 0)), qk, is_async=True)


@gluon.jit
def _start_short_product(feed, tile, block, CONFIG: gl.constexpr):
    HALF: gl.constexpr = CONFIG.out.block // 2
    feed.keys.queries.wait(tile)
    own, qk = opaque(feed.keys.queries.slot(tile)), _zeros_by_key(CONFIG.height)
    tail = feed.tails.wait(block)
    if CONFIG.q_tail is not None:
        qk = warpgroup_mma(
            tail, feed.keys.query_tails.index(own).permute((1, 0)), qk, is_async=True
        )
    for part in gl.static_range(2):
        k = feed.keys.fronts.wait(left_half(tile, block, CONFIG) + part)
        q = feed.keys.queries.buffers.index(own).slice(part * HALF, HALF, 1)
        qk = warpgroup_mma(k, q.permute((1, 0)), qk, is_async=True)
    return qk


@gluon.jit
def _give_turn(feed, block, when, CONFIG: gl.constexpr):
    """The right half of the previous block's values waits until now, to run beside the softmax."""
    mbarrier.arrive(feed.keys.turns.index(feed.tails.slot(block + (CONFIG.stages - 1))), pred=when)


@gluon.jit
def _score(products, call, work, key, rows, rules, CONFIG: gl.constexpr):
    """The loader has already hidden what a token with `indices` does not see."""
    mask, scoring, keys, sequence = call.mask, call.scoring, work.keys, work.tile.sequence
    columns = gl.arange(0, KEYS, gl.SliceLayout(0, products.type.layout))
    if mask.tree is not None and key + KEYS > sequence.k_len - sequence.q_len:
        slots, live = (
            gl.minimum(key + columns, gl.maximum(keys.high - 1, 0)),
            columns < keys.high - key,
        )
        scores = score_slots(products, work.tile, rows, slots, live, rules, mask, scoring, CONFIG)
    else:
        scores = change_scores(products, scoring, rules.slope, rules.positions - key, columns, True)
        if mask.indices is None:
            block = Block(key, key < keys.full_start, key + KEYS > keys.full_stop, False)
            if block.cut_below | block.cut_above:
                scores = hide_invisible(scores, block, columns, rules.intervals)
    return scores


@gluon.jit
def _end_split(call, work, rows, state, row_sum, CONFIG: gl.constexpr):
    """Each row's factor, and the address of its sums, or 0."""
    live_rows = gl.minimum(call.q_len * CONFIG.group, CONFIG.block_m)
    starts = call.partials + (work.slot.to(gl.int64) * live_rows + rows) * CONFIG.partial_width
    factors, live = gl.exp2(-state.excess), rows < live_rows
    gl.store(starts + CONFIG.out.block, state.row_max, live)
    gl.store(starts + CONFIG.out.block + 1, row_sum * factors, live)
    return factors, gl.where(live, starts.to(gl.int64), 0)


@gluon.jit
def _end_tile(call, tile, rows, state, row_sum, CONFIG: gl.constexpr):
    """As `_end_split`, for the result."""
    OUT: gl.constexpr = CONFIG.out
    sequence, scoring = tile.sequence, call.scoring
    heads, tokens = locate_rows(tile, rows, CONFIG.group)
    is_real = tokens < sequence.q_len  # padding rows see no key
    state = SoftmaxState(gl.where(is_real, state.row_max, float("-inf")), state.excess)
    row_sum = gl.where(is_real, row_sum, 0.0)
    factors, lse = softmax_finish(state, row_sum, scoring.softmax_scale, scoring.sinks, heads)
    item, live = sequence.batch, tokens < call.q_len
    if CONFIG.packed:  # which has one item, and no padding
        item, live = item * 0, is_real
    where = Place(item, heads, sequence.q_start, tokens, live & (rows < CONFIG.block_m))
    if call.lse is not None:
        by_head = item.to(gl.int64) * (CONFIG.kv_heads * CONFIG.group) + heads
        gl.store(call.lse + by_head * call.q_len + sequence.q_start + tokens, lse, where.live)
    starts = row_pointers(call.out, call.out_strides, where, OUT).to(gl.int64).reshape(rows.shape)
    starts = gl.convert_layout(starts, rows.type.layout, assert_trivial=True)
    return factors, gl.where(where.live, starts, 0)
