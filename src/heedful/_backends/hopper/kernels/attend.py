"""The warpgroups of the forward kernel: products, softmax and output for 64 rows each."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from heedful._backends.common.kernels.dense_mask import apply_mask, load_mask
from heedful._backends.common.kernels.dropout import keeps, start_dropout
from heedful._backends.common.kernels.remainder import remainder_of, undo_top_rounding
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
from heedful._backends.hopper.kernels.schedule import FAULTY, NO_MORE_TILES, ticket_block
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


@gluon.jit
def attend_tiles(shared, softmax, results, PART: gl.constexpr, CONFIG: gl.constexpr):
    mailbox, _rings, active, _rules, _dense = shared
    scoring, _alibi, sinks, _seed, dropout = softmax
    out, remainder, out_strides, lse, lse_strides = results
    DTYPE: gl.constexpr = out.dtype.element_ty
    V: gl.constexpr = CONFIG.block_v
    BY_ROW: gl.constexpr = gl.SliceLayout(1, product_layout(CONFIG.block_n))
    if active > PART:
        if active == PART + 1:
            pass_turn(PART, active)
        tickets = 0
        query_item = PART
        item = 0
        ticket = mailbox.read(tickets)
        while ticket[1] != NO_MORE_TILES:
            mailbox.release()
            sequence, head, tile_row, walk = ticket
            first_row = tile_row + PART * ROWS
            rows = first_row + gl.arange(0, ROWS, BY_ROW)
            state = softmax_start(rows)
            total = gl.full([ROWS], nan_if(walk[0] == FAULTY, 0.0), gl.float32, BY_ROW)
            accumulator = gl.zeros([ROWS, V], gl.float32, product_layout(V))
            if walk[0] > 0:
                accumulator, total, state = _walk(
                    shared, softmax, ticket, rows, query_item, item, accumulator, PART, CONFIG
                )
                query_item += CONFIG.warpgroups
                item += walk[0]
            factor, row_lse = softmax_finish(state, total, scoring[0], sinks, head)
            boosted = factor if dropout is None else factor * dropout[1]
            boosted = undo_top_rounding(boosted, state, DTYPE)
            result = normalise(accumulator, by_row(boosted, accumulator))
            rounded = result if remainder is None else round_in_pairs(result, DTYPE)
            if remainder is not None:  # first, or at head dim 256 the registers spill
                rest = remainder_of(result, rounded)
                store_rows(
                    remainder, out_strides, sequence, head, first_row, rest, CONFIG.v_dim, True
                )
            store_rows(out, out_strides, sequence, head, first_row, rounded, CONFIG.v_dim, True)
            if lse is not None:
                store_statistics(lse, lse_strides, sequence, head, rows, row_lse, state, factor)
            tickets += 1
            ticket = mailbox.read(tickets)
        if PART == 0:
            await_turn(PART)  # leaves no arrival pending


@gluon.jit
def _walk(
    shared, softmax, ticket, rows, query_item, item, accumulator,
    PART: gl.constexpr, CONFIG: gl.constexpr,
):  # fmt: skip
    """Each step starts its block's QK product together with the previous block's PV product."""
    _mailbox, rings, active, rules, dense = shared
    queries, keys, values = rings
    scoring, alibi, _sinks, seed, dropout = softmax
    sequence, head, tile_row, walk = ticket
    N: gl.constexpr = CONFIG.block_n
    DTYPE: gl.constexpr = keys.buffers.dtype
    slope = load_slope(alibi, scoring, sequence[0], head)
    positions, intervals = row_positions(rows, sequence, rules), visible_keys(rows, sequence, rules)
    setting = (sequence, head, tile_row + PART * ROWS, positions, intervals, slope, scoring, dense)
    hashes = start_dropout(seed, sequence[0], head, rows, 0)

    block = ticket_block(0, ticket, rules, dense, N)
    if CONFIG.queries_in_registers:
        q = queries.wait(query_item).load(gl.DotOperandLayout(0, product_layout(N), 2))
    else:
        q = queries.wait(query_item)
    products = warpgroup_mma_wait(0, deps=[_start_qk(q, keys.wait(item), CONFIG.dim)])
    keys.release(item)
    if CONFIG.queries_in_registers:
        queries.release(query_item)
    scores, terms, decay, state = _score(products, softmax_start(rows), block, setting)
    weights = softmax_weights(scores, terms, True)
    sums = thread_sums(weights)
    pairs = pack(_drop(weights, hashes, dropout, block[0]), DTYPE)

    for step in range(1, walk[0]):
        block = ticket_block(step, ticket, rules, dense, N)
        operand = unpack(pairs, DTYPE, accumulator)
        k = keys.wait(item + 1)
        await_turn(PART)
        qk = _start_qk(q, k, CONFIG.dim)
        pv = warpgroup_mma(operand, values.wait(item), accumulator, is_async=True)
        pass_turn(PART, active)
        products = warpgroup_mma_wait(1, deps=[qk])
        if CONFIG.scores_during_pv:
            scores, terms, decay, state = _score(products, state, block, setting)
            # Already complete. Its branch stops ptxas from moving the next wait above the scores.
            values.wait(item)
        accumulator, operand = warpgroup_mma_wait(0, deps=[pv, operand])
        keys.release(item + 1)
        values.release(item)
        if not CONFIG.scores_during_pv:
            scores, terms, decay, state = _score(products, state, block, setting)
        weights = softmax_weights(scores, terms, True)
        sums = sums * by_row(decay, sums) + thread_sums(weights)
        pairs = pack(_drop(weights, hashes, dropout, block[0]), DTYPE)
        accumulator *= by_row(decay, accumulator)
        item += 1

    if not CONFIG.queries_in_registers:
        queries.release(query_item)
    operand = unpack(pairs, DTYPE, accumulator)
    pv = warpgroup_mma(operand, values.wait(item), accumulator, is_async=True)
    total = gl.convert_layout(gl.sum(sums, 1), rows.type.layout, assert_trivial=True)
    accumulator, operand = warpgroup_mma_wait(0, deps=[pv, operand])
    values.release(item)
    return accumulator, total, state


@gluon.jit
def _start_qk(q, k, DIM: gl.constexpr):
    N: gl.constexpr = k.shape[0]
    qk = gl.zeros([ROWS, N], gl.float32, product_layout(N))
    if DIM > 128 and DIM <= 192:
        # The buffers are 256 wide, but their last quarter is padding.
        for third in gl.static_range(3):
            q_part, k_part = q.slice(64 * third, 64, dim=1), k.slice(64 * third, 64, dim=1)
            qk = warpgroup_mma(q_part, k_part.permute((1, 0)), qk, use_acc=third > 0, is_async=True)
    else:
        qk = warpgroup_mma(q, k.permute((1, 0)), qk, use_acc=False, is_async=True)
    return qk


@gluon.jit
def _score(products, state, block, setting):
    """Return the block's scores, and what `softmax_advance` makes of them."""
    sequence, head, first_row, positions, intervals, slope, scoring, dense = setting
    first_key, cut_below, cut_above, reads_mask = block
    mask, mask_strides, _summary, _summary_strides = dense
    LAYOUT: gl.constexpr = products.type.layout
    N: gl.constexpr = products.shape[1]
    columns = gl.arange(0, N, gl.SliceLayout(0, LAYOUT))
    scores = change_scores(products, scoring, slope, positions - first_key, columns, True)
    if mask is not None:
        if reads_mask:
            batch, _q_start, q_len, _k_start, k_len = sequence
            VECTORS: gl.constexpr = vector_layout(LAYOUT, mask.dtype.element_ty)
            rows = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, VECTORS))
            keys = gl.arange(0, N, gl.SliceLayout(0, VECTORS))
            tile = load_mask(mask, mask_strides, (q_len, k_len), batch, head, rows, first_key, keys)
            scores = apply_mask(scores, gl.convert_layout(tile, LAYOUT))
    if cut_below | cut_above:  # a full block, the common kind, passes with one branch
        scores = hide_invisible(scores, block, columns, intervals)
    terms, decay, state = softmax_advance(scores, state, scoring[0], True)
    return scores, terms, decay, state


@gluon.jit
def _drop(weights, hashes, dropout, first_key):
    if dropout is not None:
        columns = gl.arange(0, weights.shape[1], gl.SliceLayout(0, weights.type.layout))
        weights = gl.where(keeps(hashes, dropout, first_key, columns), weights, 0.0)
    return weights
