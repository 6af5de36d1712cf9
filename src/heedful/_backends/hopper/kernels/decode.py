"""Split-K attention on Hopper, for caches and short queries.

Each warp keeps a softmax of its own over its keys of every block, so warps exchange nothing until
a tile ends. Their rows are stacked, as [warps * rows].
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from heedful._backends.common.kernels.centres import EXACT_KEYS, load_entries
from heedful._backends.common.kernels.dequantize import join_parts, split_parts
from heedful._backends.common.kernels.faults import PAGE_SCAN, lacks_a_page, scan_pages
from heedful._backends.common.kernels.kv_source import KVSource
from heedful._backends.common.kernels.partials import Sums
from heedful._backends.common.kernels.softmax import (
    LOG2_E,
    anchor_of,
    softmax_advance,
    softmax_start,
    softmax_weights,
)
from heedful._backends.common.kernels.split_tiles import Ranges, serve_tiles
from heedful._backends.common.kernels.stored import row_tile
from heedful._backends.common.kernels.tile_scores import (
    load_mask_block,
    place_of_rows,
    row_rules,
    score_block,
    share_of_keys,
)
from heedful._backends.hopper.kernels.head_start import fetch_first_keys
from heedful._backends.hopper.kernels.lanes import (
    by_warp,
    key_width,
    relabel,
    row_layout,
    score_layout,
    stacked_layout,
    sum_layout,
    value_layout,
)
from heedful._backends.hopper.kernels.staging import (
    expand_block,
    find_copies,
    make_buffers,
    read_block,
    read_first_scales,
    start_copies,
    take_stage,
)

TRIM_KEYS = gl.constexpr(512)


@gluon.jit
def hopper_decode(
    q, k, v, store, masks, scores, out, lse, partials, semaphores, scalars, most_left,
    CONFIG: gl.constexpr,
):  # fmt: skip
    WARPS: gl.constexpr = gl.num_warps()
    ROWS: gl.constexpr = row_layout(CONFIG.out.block, 4, WARPS)
    ranges = Ranges(
        gl.arange(0, CONFIG.scan, gl.BlockedLayout([1], [32], [WARPS], [0])),
        gl.arange(0, CONFIG.block_m, gl.SliceLayout(1, ROWS)),
        gl.arange(0, CONFIG.merge_rows, gl.SliceLayout(1, ROWS)),
        gl.arange(0, CONFIG.out.block, gl.SliceLayout(0, ROWS)),
    )
    SKIPS_KEYS: gl.constexpr = masks.dense is not None or masks.document_starts is not None
    if CONFIG.keeps_partials:  # the caller has fixed the splits, so dealing needs no registers
        gl.assume(scalars.dealing.splits > 0)
        gl.assume(scalars.dealing.even_splits == 0)
    elif CONFIG.prefetch and not SKIPS_KEYS:
        fetch_first_keys(KVSource(k, v, *store, *scalars.source), scalars, CONFIG)
    # This runs once. But the compiler hoists each thread's index arithmetic out of it, and so ahead
    # of the wait for the previous kernel. FBGEMM's shapes lack the registers for that.
    start = 0 if CONFIG.keeps_partials else gl.program_id(0)
    stop = 1 if CONFIG.keeps_partials else gl.num_programs(0)
    for _ in range(start, stop, stop):
        serve_tiles(
            q, k, v, store, masks, scores, out, lse, partials, semaphores, scalars, most_left,
            ranges, _attend_by_warp, CONFIG,
        )  # fmt: skip


@gluon.jit
def _attend_by_warp(queries, q_strides, source, mask, scoring, tile, share, CONFIG: gl.constexpr):
    M: gl.constexpr = CONFIG.block_m
    N: gl.constexpr = CONFIG.block_n
    STAGES: gl.constexpr = CONFIG.stages
    KEYS: gl.constexpr = CONFIG.keys
    VALUES: gl.constexpr = CONFIG.values
    WARPS: gl.constexpr = gl.num_warps()
    DTYPE: gl.constexpr = queries.dtype.element_ty
    K_LAYOUT: gl.constexpr = gl.DotOperandLayout(0, score_layout(WARPS), key_width(KEYS))
    V_LAYOUT: gl.constexpr = value_layout(N, VALUES.data.block, WARPS)
    zeros = gl.zeros([N, M], gl.float32, score_layout(WARPS))
    SCORES: gl.constexpr = zeros.permute(1, 0).type.layout
    rows = gl.arange(0, M, gl.SliceLayout(1, SCORES))
    columns = gl.arange(0, N, gl.SliceLayout(0, SCORES))

    q = _load_queries(queries, q_strides, tile, K_LAYOUT.k_width, CONFIG)
    keys = _share_of_keys(tile, share, mask, CONFIG)
    low, high = keys.low, keys.high
    # Loads return in order, so these would wait for all the first copies if they came after them.
    if source.centres is not None:
        head = tile.item * CONFIG.kv_heads + tile.kv_head
        exact, centre = _load_entries(source, head, tile.sequence.k_start + low, CONFIG)
    SCAN: gl.constexpr = gl.BlockedLayout([1], [32], [WARPS], [0])
    scanned = scan_pages(source, tile.item, low, high, gl.arange(0, PAGE_SCAN, SCAN), CONFIG.page)
    buffers = make_buffers(source, STAGES, N, CONFIG)
    for stage in range(STAGES):
        key = low + stage * N
        places = find_copies(source, tile, key, high, CONFIG)
        start_copies(source, buffers, places, stage, key < high, CONFIG)

    # What follows up to the loop is hidden behind those first copies.
    missing = lacks_a_page(source, tile.item, scanned)
    if source.centres is not None:
        # The queries' products with each key's entry. Only a first block has exact keys.
        later_lift = _add_products(zeros, centre, q)
        by_key = gl.arange(0, N, gl.SliceLayout(1, score_layout(WARPS)))
        is_exact = (tile.sequence.k_start + low + by_key < EXACT_KEYS)[:, None]
        lift = gl.where(is_exact, _add_products(zeros, exact, q), later_lift)
    rules = row_rules(tile, mask, scoring, rows, high, CONFIG.group)
    row_sum = gl.sum(_stack(zeros.permute(1, 0)), 1)
    state = softmax_start(row_sum)
    sums = ()
    for _ in gl.static_range(gl.constexpr(VALUES.per_word)):
        sums += (
            gl.zeros([WARPS, gl.constexpr(VALUES.data.block), M], gl.float32, sum_layout(WARPS)),
        )
    stage = 0
    for key in range(low, high, N):
        ahead = key + STAGES * N
        places = find_copies(source, tile, ahead, high, CONFIG)
        mask_block = load_mask_block(tile, mask, rows, key, columns, CONFIG.group)
        async_copy.wait_group(STAGES - 1)
        k = expand_block(read_block(take_stage(buffers.k, stage), K_LAYOUT), KEYS, DTYPE)
        products = zeros
        if source.centres is not None:
            is_centred = read_first_scales(take_stage(buffers.k, stage), score_layout(WARPS)) < 0
            products = gl.where(is_centred[:, None], lift, zeros)
            lift = later_lift
        products = _add_products(products, k, q)
        v = read_block(take_stage(buffers.v, stage), V_LAYOUT)
        start_copies(source, buffers, places, stage, ahead < high, CONFIG)
        stage = gl.where(stage == STAGES - 1, 0, stage + 1)

        scores = products.permute(1, 0)
        scores = score_block(scores, key, columns, keys, rules, mask, mask_block, scoring, True)
        scores = _stack(scores)
        exponent, decay, state = softmax_advance(scores, state, scoring.softmax_scale, False)
        weights = softmax_weights(scores, exponent, False)
        row_sum = row_sum * decay + gl.sum(weights, 1)
        weights = weights.to(DTYPE)
        sums = _accumulate(sums, decay, weights, expand_block(v, VALUES, DTYPE))
    async_copy.wait_group(0)
    return _join_warps(sums, state.row_max, row_sum, scoring.softmax_scale), missing


@gluon.jit
def _add_products(products, k, q):
    for part in gl.static_range(len(k)):
        products = mma_v2(k[part].to(q[part].dtype), q[part], products)
    return products


@gluon.jit
def _load_entries(source, head, first_slot, CONFIG: gl.constexpr):
    """A block's exact keys, and the centre in every row, each in parts as stored keys are."""
    Q: gl.constexpr = CONFIG.q
    N: gl.constexpr = CONFIG.block_n
    KEYS: gl.constexpr = CONFIG.keys
    PARTS: gl.constexpr = KEYS.per_word
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, score_layout(gl.num_warps()), key_width(KEYS))
    like = ()
    for _ in gl.static_range(PARTS):
        like += (gl.zeros([N, Q.block // PARTS], gl.int32, OPERAND),)
    WHOLE: gl.constexpr = join_parts(like).type.layout
    keys = gl.arange(0, N, gl.SliceLayout(1, WHOLE))
    dims = gl.arange(0, Q.block, gl.SliceLayout(0, WHOLE))
    is_exact = (keys < EXACT_KEYS) & (first_slot + keys < EXACT_KEYS)
    exact = load_entries(source, head, first_slot + keys, is_exact, dims, Q.width)
    last = gl.full([1], EXACT_KEYS, gl.int32, gl.SliceLayout(1, WHOLE))
    centre = gl.broadcast(load_entries(source, head, last, None, dims, Q.width), exact)[0]
    return _as_operands(exact, PARTS, OPERAND), _as_operands(centre, PARTS, OPERAND)


@gluon.jit
def _as_operands(rows, PARTS: gl.constexpr, OPERAND: gl.constexpr):
    parts, operands = split_parts(rows, PARTS), ()
    for part in gl.static_range(PARTS):
        operands += (relabel(parts[part], OPERAND),)
    return operands


@gluon.jit
def _share_of_keys(tile, share, mask, CONFIG: gl.constexpr):
    MASK: gl.constexpr = row_layout(TRIM_KEYS, 16, gl.num_warps())
    rows = gl.arange(0, CONFIG.block_m, gl.SliceLayout(1, MASK))
    columns = gl.arange(0, TRIM_KEYS, gl.SliceLayout(0, MASK))
    return share_of_keys(tile, share, mask, rows, columns, CONFIG)


@gluon.jit
def _load_queries(queries, strides, tile, WIDTH: gl.constexpr, CONFIG: gl.constexpr):
    """In parts as the keys are, straight into the registers that the product reads."""
    Q: gl.constexpr = CONFIG.q
    M: gl.constexpr = CONFIG.block_m
    PARTS: gl.constexpr = CONFIG.keys.per_word
    OPERAND: gl.constexpr = gl.DotOperandLayout(1, score_layout(gl.num_warps()), WIDTH)
    like = ()
    for _ in gl.static_range(PARTS):
        like += (gl.zeros([Q.block // PARTS, M], gl.int32, OPERAND).permute(1, 0),)
    WHOLE: gl.constexpr = join_parts(like).type.layout
    rows = gl.arange(0, M, gl.SliceLayout(1, WHOLE))
    dims = gl.arange(0, Q.block, gl.SliceLayout(0, WHOLE))
    place = place_of_rows(tile, rows, tile.sequence.q_len, CONFIG)
    pointers, inside = row_tile(queries, strides, place, dims, Q)
    parts = split_parts(gl.load(pointers, inside, other=0.0), PARTS)
    operands = ()
    for part in gl.static_range(PARTS):
        operands += (relabel(parts[part].permute(1, 0), OPERAND),)
    return operands


@gluon.jit
def _stack(scores):
    """From [rows, keys] to [warps * rows, a warp's keys]."""
    stacked = by_warp(scores.permute(1, 0), gl.num_warps()).permute(0, 2, 1)
    return stacked.reshape([stacked.shape[0] * stacked.shape[1], stacked.shape[2]])


@gluon.jit
def _accumulate(sums, decay, weights, values):
    WARPS: gl.constexpr = gl.num_warps()
    M: gl.constexpr = weights.shape[0] // WARPS
    SUMS: gl.constexpr = sum_layout(WARPS)
    decay = relabel(decay.reshape([WARPS, M]), gl.SliceLayout(1, SUMS))[:, None, :]
    weights = weights.reshape([WARPS, M, weights.shape[1]]).permute(0, 2, 1)
    weights = gl.convert_layout(weights, gl.DotOperandLayout(1, SUMS, 2))
    results = ()
    for part in gl.static_range(len(values)):
        v = by_warp(values[part].to(weights.dtype), WARPS).permute(0, 2, 1)
        v = relabel(v, gl.DotOperandLayout(0, SUMS, 2))
        results += (mma_v2(v, weights, sums[part] * decay),)
    return results


@gluon.jit
def _join_warps(sums, row_max, row_sum, softmax_scale):
    WARPS: gl.constexpr = gl.num_warps()
    M: gl.constexpr = row_max.shape[0] // WARPS
    parts = ()
    for part in gl.static_range(len(sums)):
        parts += (sums[part].permute(0, 2, 1).reshape([WARPS * M, sums[part].shape[1]]),)
    accumulators = join_parts(parts)
    WIDTH: gl.constexpr = accumulators.shape[1]
    STACKED: gl.constexpr = stacked_layout(WIDTH, WARPS)
    ROWS: gl.constexpr = row_layout(WIDTH, 4, WARPS)
    accumulators = gl.convert_layout(accumulators.reshape([WARPS, M, WIDTH]), STACKED)
    maxima = gl.convert_layout(row_max.reshape([WARPS, M]), gl.SliceLayout(2, STACKED))
    row_sums = gl.convert_layout(row_sum.reshape([WARPS, M]), gl.SliceLayout(2, STACKED))
    row_max = gl.max(maxima, 0)
    weights = gl.exp2((maxima - anchor_of(row_max)[None, :]) * (softmax_scale * LOG2_E))
    return Sums(
        relabel(gl.sum(accumulators * weights[:, :, None], 0), ROWS),
        relabel(row_max, gl.SliceLayout(1, ROWS)),
        relabel(gl.sum(row_sums * weights, 0), gl.SliceLayout(1, ROWS)),
    )
