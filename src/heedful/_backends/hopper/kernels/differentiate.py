"""The warpgroups of the backward kernel: products and gradients for 64 held tokens each."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma, warpgroup_mma_wait

from heedful._backends.common.kernels.dense_mask import apply_mask, load_mask
from heedful._backends.common.kernels.dropout import keeps, start_dropout
from heedful._backends.common.kernels.gradients import (
    held_rules,
    rows_first,
    score_gradients,
    through_cap,
    zero_unseeing,
)
from heedful._backends.common.kernels.scores import bias_scores, cap_scores, load_slope
from heedful._backends.common.kernels.softmax import LOG2_E
from heedful._backends.common.kernels.statistics import load_terms
from heedful._backends.common.kernels.tiles import nan_if
from heedful._backends.common.kernels.visibility import hide_invisible
from heedful._backends.hopper.kernels.d_queries import add_share, start_share, write_d_scores
from heedful._backends.hopper.kernels.lanes import row_layout
from heedful._backends.hopper.kernels.ring import as_matrix
from heedful._backends.hopper.kernels.row_feed import DELTA, SHIFT, TOP, is_top_apart, read_plane
from heedful._backends.hopper.kernels.schedule import FAULTY, NO_MORE_TILES, ticket_block
from heedful._backends.hopper.kernels.warpgroup import (
    ROWS,
    pack,
    product_layout,
    store_rows,
    unpack,
)


@gluon.jit
def differentiate_tiles(
    shared, rows, softmax, results, exchange, PART: gl.constexpr, CONFIG: gl.constexpr
):
    mailbox, rings, span, _rules, _dense = shared
    d_held, d_held_v, strides, scale = results
    dropout = softmax[3]
    D: gl.constexpr = CONFIG.block_d
    V: gl.constexpr = CONFIG.block_v
    WIDE: gl.constexpr = D + V < 512  # or the buffers leave no shared memory
    PACKED: gl.constexpr = rings[0].buffers.rank > 5  # the slot, then the descriptor's axes
    tickets = 0
    held_item = 0
    item = 0
    ticket = mailbox.read(tickets)
    while ticket[1] != NO_MORE_TILES:
        mailbox.release()
        sequence, unit, first, walk = ticket
        sums = gl.zeros([ROWS, D], gl.float32, product_layout(D))
        v_sums = gl.zeros([ROWS, V], gl.float32, product_layout(V))
        if walk[0] > 0:
            sums, v_sums = _walk(
                shared, rows, softmax, exchange, ticket, held_item, item, sums, v_sums, PART, CONFIG
            )
            held_item += 1
            item += walk[0] * span
        elif PACKED:  # nothing else can be faulty
            fill = nan_if(walk[0] == FAULTY, 0.0)
            sums, v_sums = sums + fill, v_sums + fill
        first += PART * ROWS
        if d_held is not None:
            store_rows(d_held, strides[0], sequence, unit, first, sums * scale, CONFIG.dim, WIDE)
        if d_held_v is not None:
            if dropout is not None:
                v_sums *= dropout[1]
            store_rows(d_held_v, strides[1], sequence, unit, first, v_sums, CONFIG.v_dim, WIDE)
        tickets += 1
        ticket = mailbox.read(tickets)
    if CONFIG.adds_d_queries:
        tma.store_wait(0)  # shared memory must outlive the last copy


@gluon.jit
def _walk(
    shared, rows, softmax, exchange, ticket, held_item, item, sums, v_sums,
    PART: gl.constexpr, CONFIG: gl.constexpr,
):  # fmt: skip
    _mailbox, rings, span, rules, dense = shared
    scoring, alibi, seed, _dropout = softmax
    sequence, unit, first, walk = ticket
    N: gl.constexpr = CONFIG.block_n
    BY_KEYS: gl.constexpr = CONFIG.by_keys
    first += PART * ROWS
    tokens = first + gl.arange(0, ROWS, gl.SliceLayout(1, product_layout(N)))
    positions, intervals = held_rules(tokens, sequence, rules, BY_KEYS)
    own_rows = rows[0] if BY_KEYS else load_terms(rows[1], sequence, unit, tokens)
    rings[0].wait(held_item)
    if CONFIG.needs_d_scores:
        rings[3].wait(held_item)

    # Where the share of dQ that is one step late belongs.
    late_head, late_row = unit, unit * 0 - 1
    for head in range(unit * span, (unit + 1) * span):
        slope = load_slope(alibi, scoring, sequence[0], head)
        hashes = start_dropout(seed, sequence[0], head, tokens, BY_KEYS)
        setting = (sequence, head, first, positions, intervals, slope, hashes, own_rows, dense)
        for step in range(walk[0]):
            block = ticket_block(step, ticket, rules, dense, N)
            late = (exchange, (sequence, late_head, late_row))
            sums, v_sums = _step(
                rings, _opaque(item), block, setting, softmax, late, sums, v_sums, PART, CONFIG
            )
            late_head, late_row = head, block[0]
            item += 1

    if CONFIG.needs_d_scores:
        rings[3].release(held_item)
    if CONFIG.adds_d_queries:
        share = start_share(exchange, item, _held(rings[0], item), PART)
        share = warpgroup_mma_wait(0, deps=[share])
        rings[0].release(held_item)
        add_share(exchange, item, share, (sequence, late_head, late_row), PART, False)
    else:
        rings[0].release(held_item)
    if not BY_KEYS:
        BY_ROW: gl.constexpr = gl.SliceLayout(1, sums.type.layout)
        sums = zero_unseeing(sums, gl.convert_layout(own_rows[1], BY_ROW, assert_trivial=True))
    return sums, v_sums


@gluon.jit
def _step(
    rings, item, block, setting, softmax, late, sums, v_sums,
    PART: gl.constexpr, CONFIG: gl.constexpr,
):  # fmt: skip
    """One block. Each product starts as early as the registers allow, to run beside the rest."""
    scoring, _alibi, _seed, dropout = softmax
    hashes, own_rows = setting[6], setting[7]
    exchange, target = late
    DTYPE: gl.constexpr = rings[0].buffers.dtype
    SUMS_V_EARLY: gl.constexpr = CONFIG.sums_v and CONFIG.sums_v_early
    slot = rings[1].slot(item)

    walked = rings[1].wait(item)
    products = _start_products(_held(rings[0], item), walked, PART)
    if CONFIG.d_weights_early:
        d_weights = _start_products(_held(rings[3], item), rings[2].wait(item), PART)
    products = warpgroup_mma_wait(1 if CONFIG.d_weights_early else 0, deps=[products])
    weights, capped = _weigh(products, block, setting, scoring, slot, CONFIG.by_keys)
    columns = gl.arange(0, CONFIG.block_n, gl.SliceLayout(0, weights.type.layout))
    kept = True if dropout is None else keeps(hashes, dropout, block[0], columns)
    if SUMS_V_EARLY:
        shares = _operand(
            weights if dropout is None else gl.where(kept, weights, 0.0), DTYPE, v_sums
        )
    # Its branch also stops ptxas from moving the wait for `d_weights` above the exponentials.
    walked_v = rings[2].wait(item)
    if CONFIG.needs_d_scores and not CONFIG.d_weights_early:
        d_weights = _start_products(_held(rings[3], item), walked_v, PART)
    if SUMS_V_EARLY:
        v_sums = warpgroup_mma(shares, walked_v, v_sums, is_async=True)

    if CONFIG.needs_d_scores:
        d_weights = warpgroup_mma_wait(1 if SUMS_V_EARLY else 0, deps=[d_weights])
        if not CONFIG.sums_v:
            rings[2].release(item)
        if CONFIG.by_keys:
            delta = read_plane(own_rows, slot, DELTA, weights)
        else:
            delta = own_rows[2][:, None]
        d_scores = score_gradients(weights, d_weights, delta, kept, dropout)
        d_scores = _operand(through_cap(d_scores, capped, scoring), DTYPE, sums)
        if CONFIG.sums_v and not SUMS_V_EARLY:
            shares = _operand(
                weights if dropout is None else gl.where(kept, weights, 0.0), DTYPE, v_sums
            )
            v_sums = warpgroup_mma(shares, walked_v, v_sums, is_async=True)
        if CONFIG.adds_d_queries:
            share = start_share(exchange, item, _held(rings[0], item), PART)
            write_d_scores(exchange, item, d_scores, PART)
        sums = warpgroup_mma(d_scores, walked, sums, is_async=True)
    if CONFIG.sums_v:
        v_sums, shares = warpgroup_mma_wait(
            1 if CONFIG.needs_d_scores else 0, deps=[v_sums, shares]
        )
        rings[2].release(item)
    if CONFIG.adds_d_queries:
        add_share(exchange, item, warpgroup_mma_wait(1, deps=[share]), target, PART, True)
    if CONFIG.needs_d_scores:
        sums, d_scores = warpgroup_mma_wait(0, deps=[sums, d_scores])
    rings[1].release(item)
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
def _start_products(held, walked, PART: gl.constexpr):
    N: gl.constexpr = walked.shape[0]
    zeros = gl.zeros([ROWS, N], gl.float32, product_layout(N))
    own = held.slice(PART * ROWS, ROWS)
    return warpgroup_mma(own, walked.permute((1, 0)), zeros, use_acc=False, is_async=True)


@gluon.jit
def _operand(matrix, DTYPE: gl.constexpr, accumulator):
    return unpack(pack(matrix, DTYPE), DTYPE, accumulator)


@gluon.jit
def _weigh(products, block, setting, scoring, slot, BY_KEYS: gl.constexpr):
    """A block's weights as the forward pass had them, and what `through_cap` takes."""
    sequence, head, first, positions, intervals, slope, _hashes, own_rows, dense = setting
    start, cut_below, cut_above, reads_mask = block
    columns = gl.arange(0, products.shape[1], gl.SliceLayout(0, products.type.layout))
    capped = cap_scores(products, scoring, True)
    scores = bias_scores(capped, scoring, slope, positions - start, columns)
    if dense[0] is not None:
        if reads_mask:
            tile = _load_mask(dense, sequence, head, first, start, products.shape[1], BY_KEYS)
            scores = apply_mask(scores, gl.convert_layout(tile, products.type.layout))
    if cut_below | cut_above:  # a full block, the common kind, passes with one branch
        scores = hide_invisible(scores, block, columns, intervals)
    if BY_KEYS:
        if is_top_apart(own_rows, slot):
            scores -= read_plane(own_rows, slot, TOP, scores)
        shift = read_plane(own_rows, slot, SHIFT, scores)
    else:
        scores -= own_rows[0][:, None]
        shift = own_rows[1][:, None]
    return gl.exp2(scores * (scoring[0] * LOG2_E) - shift), capped


@gluon.jit
def _load_mask(dense, sequence, head, first, start, N: gl.constexpr, BY_KEYS: gl.constexpr):
    mask, strides, _summary, _summary_strides = dense
    batch, _q_start, q_len, _k_start, k_len = rows_first(sequence, BY_KEYS)
    HEIGHT: gl.constexpr = N if BY_KEYS else ROWS
    WIDTH: gl.constexpr = ROWS if BY_KEYS else N
    LAYOUT: gl.constexpr = row_layout(WIDTH, 128 // mask.dtype.element_ty.primitive_bitwidth, 4)
    rows = (start if BY_KEYS else first) + gl.arange(0, HEIGHT, gl.SliceLayout(1, LAYOUT))
    keys = gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))
    first_key = first if BY_KEYS else start
    tile = load_mask(mask, strides, (q_len, k_len), batch, head, rows, first_key, keys)
    return tile.permute(1, 0) if BY_KEYS else tile
