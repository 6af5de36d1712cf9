"""Attention forward on Hopper: a persistent kernel whose warps each have one role.

A scheduler warp picks tiles, a loader warp streams Q, K and V through TMA, and two or three
warpgroups each attend for 64 of a tile's rows.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from heedful._kernels.hopper.ring import as_matrix, make_barriers, make_ring
from heedful._kernels.hopper.schedule import NO_MORE_TILES, make_mailbox, schedule_tiles
from heedful._kernels.hopper.versions import tma_store
from heedful._kernels.shared.dense_mask import apply_mask, load_mask, summary_offset
from heedful._kernels.shared.scores import change_scores, load_slope
from heedful._kernels.shared.softmax import normalise, softmax_finish, softmax_start, softmax_step
from heedful._kernels.shared.tiles import row_offsets
from heedful._kernels.shared.visibility import (
    hide_invisible,
    row_positions,
    visible_keys,
    walk_step,
)

ROWS = gl.constexpr(64)
PACKED_SPAN = gl.constexpr(2**30)


@gluon.jit
def hopper_forward(
    q, k, v, counter, out, lse,
    mask, summary, prefixes, document_starts, document_stops, alibi, sinks,
    cu_seqlens_q, cu_seqlens_k,
    sizes, order, limits, scoring, mask_strides, summary_strides, lse_strides,
    out_strides, counting, CONFIG: gl.constexpr,
):  # fmt: skip
    GROUPS: gl.constexpr = CONFIG.warpgroups
    active = order[0] // ROWS
    mailbox = make_mailbox(active + 1, GROUPS + 1)
    rings = (
        make_ring(q, GROUPS, 1, 1),
        make_ring(k, CONFIG.stages, active, GROUPS),
        make_ring(v, CONFIG.stages, active, GROUPS),
    )
    turns = make_barriers(GROUPS, 1, 1)
    if CONFIG.tma_out:
        staging = gl.allocate_shared_memory(out.dtype, [GROUPS] + out.block_type.shape, out.layout)
    else:
        staging = turns
    fence_async_shared()

    rules = (limits, prefixes, document_starts, document_stops)
    dense = (mask, mask_strides, summary, summary_strides)
    results = (out, out_strides, lse, lse_strides, staging)
    work = (mailbox, rings, turns, active, rules, dense, (scoring, alibi, sinks), results)
    boundaries = (cu_seqlens_q, cu_seqlens_k)
    N: gl.constexpr = CONFIG.block_n
    REGS: gl.constexpr = CONFIG.registers
    SPARE: gl.constexpr = CONFIG.spare_registers
    if GROUPS == 2:
        gl.warp_specialize([
            (_attend, (work, 0, CONFIG)),
            (_attend, (work, 1, CONFIG)),
            (_load_tiles, (mailbox, rings, (q, k, v), active, sizes[2], rules, dense, CONFIG)),
            (schedule_tiles, (mailbox, counter, counting, sizes, order, boundaries, rules, dense, N)),
        ], [4, 1, 1], [REGS, SPARE, SPARE])
    elif GROUPS == 3:
        gl.warp_specialize([
            (_attend, (work, 0, CONFIG)),
            (_attend, (work, 1, CONFIG)),
            (_attend, (work, 2, CONFIG)),
            (_load_tiles, (mailbox, rings, (q, k, v), active, sizes[2], rules, dense, CONFIG)),
            (schedule_tiles, (mailbox, counter, counting, sizes, order, boundaries, rules, dense, N)),
        ], [4, 4, 1, 1], [REGS, REGS, SPARE, SPARE])
    else:
        gl.warp_specialize([
            (_attend, (work, 0, CONFIG)),
            (_attend, (work, 1, CONFIG)),
            (_attend, (work, 2, CONFIG)),
            (_attend, (work, 3, CONFIG)),
            (_load_tiles, (mailbox, rings, (q, k, v), active, sizes[2], rules, dense, CONFIG)),
            (schedule_tiles, (mailbox, counter, counting, sizes, order, boundaries, rules, dense, N)),
        ], [4, 4, 4, 1, 1], [REGS, REGS, REGS, SPARE, SPARE])


@gluon.jit
def _coordinates(descriptor, batch, head, start, length, token):
    if len(descriptor.block_type.shape) == 4:
        return batch, head, token, 0
    else:
        return PACKED_SPAN, start + length, head, PACKED_SPAN - length + token, 0


@gluon.jit
def _walk_step(step, ticket, active, rules, dense, BLOCK_N: gl.constexpr):
    sequence, head, first_row, walk = ticket
    _mask, _mask_strides, summary, summary_strides = dense
    if summary is not None:
        summary += summary_offset(summary_strides, sequence[0], head, first_row // (2 * ROWS))
    return walk_step(step, walk, rules, summary, BLOCK_N)


@gluon.jit
def _load_tiles(mailbox, rings, descriptors, active, group, rules, dense, CONFIG: gl.constexpr):
    queries, keys, values = rings
    q, k, v = descriptors
    tickets = 0
    query_item = 0
    item = 0
    ticket = mailbox.read(tickets)
    while ticket[1] != NO_MORE_TILES:
        sequence, head, first_row, walk = ticket
        batch, q_start, q_len, k_start, k_len = sequence
        steps = walk[0]
        kv_head = head // group
        mailbox.release(steps == 0)
        for step in range(steps):
            # Asking for the next tile late balances the SMs; these last blocks hide the delay.
            mailbox.release(step == gl.maximum(steps - 2, 0))
            first_key = _walk_step(step, ticket, active, rules, dense, CONFIG.block_n)[0]
            at = _coordinates(k, batch, kv_head, k_start, k_len, first_key)
            keys.load(item, k, at)
            if step == 0:
                for part in range(active):
                    rows_at = _coordinates(q, batch, head, q_start, q_len, first_row + part * ROWS)
                    queries.load(query_item + part, q, rows_at)
                query_item += CONFIG.warpgroups
            values.load(item, v, at)
            item += 1
        tickets += 1
        ticket = mailbox.read(tickets)


@gluon.constexpr_function
def _mma_layout(columns):
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def _attend(work, PART: gl.constexpr, CONFIG: gl.constexpr):
    mailbox, rings, turns, active, rules, dense, softmax, results = work
    if PART < active:
        tickets = 0
        progress = (PART, 0, 0)
        ticket = mailbox.read(tickets)
        while ticket[1] != NO_MORE_TILES:
            mailbox.release()
            progress = _attend_tile(work, ticket, progress, PART, CONFIG)
            tickets += 1
            ticket = mailbox.read(tickets)
        if CONFIG.tma_out:
            tma.store_wait(0)


@gluon.jit
def _attend_tile(work, ticket, progress, PART: gl.constexpr, CONFIG: gl.constexpr):
    _mailbox, rings, turns, active, rules, dense, softmax, results = work
    queries, keys, values = rings
    scoring, alibi, sinks = softmax
    sequence, head, first_row, walk = ticket
    query_item, item, turn = progress
    N: gl.constexpr = CONFIG.block_n
    V: gl.constexpr = CONFIG.block_v
    SCORES: gl.constexpr = _mma_layout(N)
    OUT: gl.constexpr = _mma_layout(V)
    WEIGHTS: gl.constexpr = gl.DotOperandLayout(0, OUT, 2)
    DTYPE: gl.constexpr = keys.buffers.dtype

    first_row += PART * ROWS
    rows = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, SCORES))
    state = softmax_start(rows)
    accumulator = gl.zeros([ROWS, V], gl.float32, OUT)
    if walk[0] > 0:
        row_info = (first_row, row_positions(rows, sequence, rules), visible_keys(rows, sequence, rules),
                    load_slope(alibi, scoring, sequence[0], head))
        unused = gl.zeros([ROWS, N], gl.float32, SCORES)
        if CONFIG.q_regs:
            q = queries.wait(query_item).load(gl.DotOperandLayout(0, SCORES, 2))
        else:
            q = queries.wait(query_item)
        block = _walk_step(0, ticket, active, rules, dense, N)
        products = warpgroup_mma(q, keys.wait(item).permute((1, 0)), unused, use_acc=False, is_async=True)
        products = warpgroup_mma_wait(0, deps=[products])
        keys.release(item)
        if CONFIG.q_regs:
            queries.release(query_item)
        exponentials, decay, state = _weigh(products, state, block, ticket, row_info, dense, scoring, CONFIG)
        weights = gl.convert_layout(exponentials.to(DTYPE), WEIGHTS)
        for step in range(1, walk[0]):
            block = _walk_step(step, ticket, active, rules, dense, N)
            k = keys.wait(item + 1).permute((1, 0))
            if CONFIG.ping:
                mbarrier.wait(turns.index(PART), (turn & 1) ^ (PART == 0))
            products = warpgroup_mma(q, k, unused, use_acc=False, is_async=True)
            if CONFIG.early:
                accumulator *= gl.convert_layout(decay, gl.SliceLayout(1, OUT))[:, None]
            pending = warpgroup_mma(weights, values.wait(item), accumulator, is_async=True)
            if CONFIG.ping:
                mbarrier.arrive(turns.index(gl.where(PART + 1 < active, PART + 1, 0)))
                turn += 1
            products = warpgroup_mma_wait(1, deps=[products])
            keys.release(item + 1)
            if CONFIG.fence:
                exponentials, decay, state = _weigh(products, state, block, ticket, row_info, dense, scoring, CONFIG)
                values.wait(item)
            accumulator, weights = warpgroup_mma_wait(0, deps=[pending, weights])
            values.release(item)
            if not CONFIG.fence:
                exponentials, decay, state = _weigh(products, state, block, ticket, row_info, dense, scoring, CONFIG)
            weights = gl.convert_layout(exponentials.to(DTYPE), WEIGHTS)
            if not CONFIG.early:
                accumulator *= gl.convert_layout(decay, gl.SliceLayout(1, OUT))[:, None]
            item += 1
        if not CONFIG.q_regs:
            queries.release(query_item)
        if CONFIG.early:
            accumulator *= gl.convert_layout(decay, gl.SliceLayout(1, OUT))[:, None]
        pending = warpgroup_mma(weights, values.wait(item), accumulator, is_async=True)
        accumulator, weights = warpgroup_mma_wait(0, deps=[pending, weights])
        values.release(item)
        item += 1
        query_item += CONFIG.warpgroups

    factor, row_lse = softmax_finish(state, scoring[0], sinks, head)
    result = normalise(accumulator, gl.convert_layout(factor, gl.SliceLayout(1, OUT))).to(DTYPE)
    out, out_strides, lse, lse_strides, staging = results
    batch, q_start, q_len, _k_start, _k_len = sequence
    if CONFIG.tma_out:
        tma.store_wait(0)
        as_matrix(staging.index(PART)).store(result)
        fence_async_shared()
        tma_store(out, _coordinates(out, batch, head, q_start, q_len, first_row), staging.index(PART))
    else:
        WIDE: gl.constexpr = gl.DotOperandLayout(0, OUT, 8)
        out_rows = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, WIDE))
        dims = gl.arange(0, CONFIG.block_v, gl.SliceLayout(0, WIDE))
        starts = row_offsets(out_strides, sequence, head, out_rows) * 8
        inside = (out_rows < q_len)[:, None] & (dims < CONFIG.v_dim)[None, :]
        gl.store(out + starts[:, None] + dims[None, :], gl.convert_layout(result, WIDE), inside)
    if lse is not None:
        gl.store(lse + row_offsets(lse_strides, sequence, head, rows), row_lse, rows < q_len)
    return query_item, item, turn


@gluon.jit
def _weigh(products, state, block, ticket, row_info, dense, scoring, CONFIG: gl.constexpr):
    sequence, head, _first_row, _walk = ticket
    first_row, positions, intervals, slope = row_info
    first_key, is_edge, reads_mask = block
    mask, mask_strides, _summary, _summary_strides = dense
    LAYOUT: gl.constexpr = products.type.layout
    columns = gl.arange(0, CONFIG.block_n, gl.SliceLayout(0, LAYOUT))
    scores = change_scores(products, scoring, slope, positions - first_key, columns, True)
    if mask is not None:
        if reads_mask:
            batch, _q_start, q_len, _k_start, k_len = sequence
            WIDE: gl.constexpr = gl.DotOperandLayout(0, LAYOUT, 128 // mask.dtype.element_ty.primitive_bitwidth)
            rows = gl.minimum(first_row + gl.arange(0, ROWS, gl.SliceLayout(1, WIDE)), q_len - 1)
            wide_columns = gl.arange(0, CONFIG.block_n, gl.SliceLayout(0, WIDE))
            tile = load_mask(mask, mask_strides, batch, head, rows, first_key, wide_columns, k_len)
            scores = apply_mask(scores, gl.convert_layout(tile, LAYOUT))
    if is_edge:
        scores = hide_invisible(scores, first_key + columns, intervals)
    return softmax_step(scores, state, scoring[0], CONFIG.fused)
