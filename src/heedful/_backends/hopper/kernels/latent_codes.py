"""The latent kernel's warps for 8-bit keys: those that multiply the queries, and those that sum.

Each code is dequantized twice, as a key and as a value, on its way from shared memory to a product.
Shared memory has no time for a 16-bit copy to be written and read again. The words of a front give
two operands, of its even and its odd dims, so the queries are sorted likewise.

The loops of all roles together must stay under about 32 KB of code, or they take up to twice as
long. So the summing warpgroups share theirs, and the other product loops over a front's pieces.

The centre is added to the products, not to each key. Exact keys are read from the table of centres,
in the few blocks that have any.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from heedful._backends.common.kernels.centres import EXACT_KEYS
from heedful._backends.common.kernels.dequantize import join_parts, split_parts
from heedful._backends.common.kernels.softmax import normalise
from heedful._backends.hopper.kernels.lanes import relabel
from heedful._backends.hopper.kernels.latent_expand import expand, factors_of, halves_of
from heedful._backends.hopper.kernels.latent_feed import (
    COPY,
    ENDS_PROGRAM,
    IS_SPLIT,
    KEYS,
    TAIL,
    TILED,
    WORDS,
    Counts,
    first_entry,
    point_at_queries,
)
from heedful._backends.hopper.kernels.latent_sums import store_rows
from heedful._backends.hopper.kernels.ring import place, reinterpret
from heedful._backends.hopper.kernels.versions import barrier
from heedful._backends.hopper.kernels.warpgroup import opaque, product_layout

RUN = gl.constexpr(64)  # words of each key that a warpgroup holds at a time
SIGN = gl.constexpr(0x8000)  # of a scale: its key was stored less the centre


@gluon.jit
def multiply_tile(feed, call, work, counts, CONFIG: gl.constexpr):
    """Hand the weighing warpgroup each block's products with the queries."""
    DTYPE: gl.constexpr = call.q.dtype.element_ty
    PIECES: gl.constexpr = CONFIG.keys.data.block // WORDS
    HEIGHT: gl.constexpr = CONFIG.height
    PRODUCTS: gl.constexpr = product_layout(HEIGHT)
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, PRODUCTS, 2)
    codes, keys, block = feed.keys, work.keys, counts.blocks
    queries = gl.allocate_shared_memory(DTYPE, [2 * PIECES, HEIGHT, WORDS], TILED)
    query_tails = gl.allocate_shared_memory(DTYPE, [HEIGHT, TAIL], TILED)
    lift = _load_queries(queries, query_tails, call, work, CONFIG)
    lift = gl.convert_layout(lift, gl.SliceLayout(0, PRODUCTS))
    for _ in range(keys.low, gl.maximum(keys.high, keys.low + 1), KEYS):
        slot, lap = place(block, CONFIG.stages)
        mbarrier.wait(feed.tails.filled.index(slot), lap)
        tail = feed.tails.buffers.index(slot)
        pairs = codes.pairs.index(slot).load(gl.SliceLayout(1, OPERAND))
        has_exact_keys = _has_exact_keys(codes.entries.index(slot))
        scale, shift, power = factors_of(pairs, DTYPE, CONFIG)
        qk = gl.zeros([KEYS, HEIGHT], gl.float32, PRODUCTS)
        for piece in range(opaque(block * 0 + PIECES)):  # or LLVM would unroll it
            front = codes.fronts.index(slot * PIECES + piece)
            for first in gl.static_range(0, WORDS, RUN):
                words = front.slice(first, RUN, 1).load(OPERAND)
                parts = expand(words, scale[:, None], shift[:, None], CONFIG)
                qk = _add_products(qk, parts, queries, piece, first)
                if first > 0 or HEIGHT > 16:  # which leaves no registers for a second run
                    qk = warpgroup_mma_wait(0, deps=[qk])
        is_centred = relabel((pairs & SIGN) != 0, gl.SliceLayout(1, PRODUCTS))
        qk *= relabel(power, gl.SliceLayout(1, PRODUCTS))[:, None]
        qk += gl.where(is_centred[:, None], lift[None, :], 0.0)
        if has_exact_keys:
            qk = _add_exact_keys(qk, queries, call.source.centres, codes, slot, CONFIG)
        if CONFIG.q_tail is not None:
            qk = warpgroup_mma(tail, query_tails.permute((1, 0)), qk)
        barrier()  # every warp has read the tail
        products_in(tail, CONFIG).store(qk.permute(1, 0))
        barrier()
        mbarrier.arrive(codes.multiplied.index(slot))
        block = opaque(block + 1)
    return Counts(counts.tiles + 1, block)


@gluon.jit
def _add_exact_keys(qk, queries, table, codes, slot, CONFIG: gl.constexpr):
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, qk.type.layout, 2)
    for piece in range(queries.shape[0] // 2):
        runs = ()
        for first in gl.static_range(0, WORDS, RUN):
            words = piece * WORDS + first + gl.arange(0, RUN, gl.SliceLayout(0, OPERAND))
            runs += (_load_exact(table, codes, slot, words, 1, OPERAND, CONFIG),)
        for run in gl.static_range(WORDS // RUN):
            started = _add_products(qk, runs[run], queries, piece, run * RUN)
            qk = warpgroup_mma_wait(0, deps=[started])
    return qk


@gluon.jit
def products_in(tail, CONFIG: gl.constexpr):
    """They take the place of a block's tail, until its weights do."""
    LAYOUT: gl.constexpr = gl.SwizzledSharedLayout(4, 1, 8, [1, 0])
    return reinterpret(tail, gl.float32, [TAIL // 2, KEYS], LAYOUT).slice(0, CONFIG.height)


@gluon.jit
def _load_queries(queries, tails, call, work, CONFIG: gl.constexpr):
    """Return their products with the centre."""
    DIM: gl.constexpr = CONFIG.q.width
    rows, live = point_at_queries(call, work, CONFIG)
    lift = gl.zeros_like(live).to(gl.float32)
    if CONFIG.q_tail is not None:
        columns = gl.arange(0, TAIL, gl.SliceLayout(0, COPY))[None, :]
        inside = live[:, None] & (columns < CONFIG.q_tail.width)
        tails.store(gl.load(rows + DIM + columns, inside, other=0.0))
    for piece in gl.static_range(queries.shape[0] // 2):
        dims = piece * 2 * WORDS + gl.arange(0, 2 * WORDS, gl.SliceLayout(0, COPY))
        q = gl.load(rows + dims[None, :], live[:, None] & (dims < DIM)[None, :], other=0.0)
        centre = load_centre(call.source, work.tile, dims, CONFIG)
        lift += gl.sum(q.to(gl.float32) * centre.to(gl.float32)[None, :], 1)
        parts = split_parts(q, 2)
        for part in gl.static_range(2):
            queries.index(2 * piece + part).store(parts[part])
    fence_async_shared()
    barrier()
    return lift


@gluon.jit
def load_centre(source, tile, dims, CONFIG: gl.constexpr):
    """No key is stored less a centre that is stale or not finite, so zeros may stand for that."""
    DIM: gl.constexpr = CONFIG.out.width
    start = source.centres + (first_entry(tile, CONFIG) + EXACT_KEYS).to(gl.int64) * DIM
    centre = gl.load(start + dims, dims < DIM, other=0.0)
    return gl.where(gl.abs(centre) < float("inf"), centre, gl.zeros_like(centre))


@gluon.jit
def _add_products(qk, keys, queries, piece, FIRST: gl.constexpr):
    for part in gl.static_range(2):
        q = queries.index(2 * piece + part).slice(FIRST, RUN, 1)
        qk = warpgroup_mma(keys[part], q.permute((1, 0)), qk, is_async=True)
    return qk


@gluon.jit
def pass_on_pairs(codes, slot, LAYOUT: gl.constexpr, CONFIG: gl.constexpr):
    """For the weighing warpgroup. Return which keys are centred, and a factor for their weights."""
    pairs = codes.pairs.index(slot).load(LAYOUT)
    scale, shift, power = factors_of(pairs, codes.scales.dtype, CONFIG)
    codes.scales.index(slot).store(scale)
    codes.shifts.index(slot).store(shift)
    return (pairs & SIGN) != 0, power


@gluon.jit
def sum_codes(feed, table, CONFIG: gl.constexpr):
    """`sum_values`, for all of them. Each piece has two sums, of its even and odd dims."""
    HEIGHT: gl.constexpr = CONFIG.height
    PIECES: gl.constexpr = CONFIG.keys.data.block // WORDS
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [8, 1], [16, HEIGHT, 16])
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, SUMS, 2)
    BY_KEY: gl.constexpr = gl.SliceLayout(0, OPERAND)
    codes = feed.keys
    tile = 0
    block = 0
    sequel = 0
    while sequel < ENDS_PROGRAM:
        sums = ()
        for _ in gl.static_range(2 * PIECES):
            sums += (gl.zeros([WORDS, HEIGHT], gl.float32, SUMS),)
        sequel = 0
        while sequel == 0:
            slot, lap = place(block, CONFIG.stages)
            mbarrier.wait(feed.weighed.index(slot), lap)
            sequel = gl.sum(feed.sequels.index(slot).load(gl.BlockedLayout([1], [32], [8], [0])), 0)
            has_exact_keys = _has_exact_keys(codes.entries.index(slot))
            decay = feed.notes.index(slot).slice(0, HEIGHT).load(gl.SliceLayout(0, SUMS))
            sums = [x * decay[None, :] for x in sums]  # type: ignore[var-annotated]
            weights = feed.tails.buffers.index(slot).slice(0, HEIGHT).permute((1, 0))
            if has_exact_keys:
                added = ()
                for piece in gl.static_range(PIECES):
                    dims = piece * WORDS + gl.arange(0, WORDS, gl.SliceLayout(1, OPERAND))
                    exact = _load_exact(table, codes, slot, dims, 0, OPERAND, CONFIG)
                    added += _add_values(sums[2 * piece], sums[2 * piece + 1], exact, weights)
                sums = added
            scale = codes.scales.index(slot).load(BY_KEY)[None, :]
            shift = codes.shifts.index(slot).load(BY_KEY)[None, :]
            added = ()
            for piece in gl.static_range(PIECES):
                words = codes.fronts.index(slot * PIECES + piece).permute((1, 0)).load(OPERAND)
                parts = expand(words, scale, shift, CONFIG)
                added += _add_values(sums[2 * piece], sums[2 * piece + 1], parts, weights)
            sums = added
            barrier()
            mbarrier.arrive(feed.tails.emptied.index(slot))
            block = opaque(block + 1)
        _store_sums(feed, sums, sequel, tile, CONFIG)
        tile += 1


@gluon.jit
def _add_values(even, odd, values, weights):
    one = warpgroup_mma(values[0], weights, even, is_async=True)
    other = warpgroup_mma(values[1], weights, odd, is_async=True)
    even, odd = warpgroup_mma_wait(0, deps=[one, other])
    return even, odd


@gluon.jit
def _store_sums(feed, sums, sequel, tile, CONFIG: gl.constexpr):
    """With their dims in order again, and with the centre."""
    mbarrier.wait(feed.factors.filled.index(0), tile & 1)
    for piece in gl.static_range(len(sums) // 2):
        whole = join_parts((sums[2 * piece].permute(1, 0), sums[2 * piece + 1].permute(1, 0)))
        centre = feed.keys.centre.slice(piece * 2 * WORDS, 2 * WORDS)
        centre = centre.load(gl.SliceLayout(0, whole.type.layout))
        shares = feed.keys.shares.load(gl.SliceLayout(1, whole.type.layout))
        whole += shares[:, None] * centre.to(gl.float32)[None, :]
        factors = feed.factors.buffers.index(0).load(gl.SliceLayout(1, whole.type.layout))[:, None]
        if (sequel & IS_SPLIT) != 0:
            store_rows(feed, whole * factors, piece * 2 * WORDS, CONFIG.out.block)
        else:
            result = normalise(whole, factors).to(centre.dtype)
            store_rows(feed, result, piece * 2 * WORDS, CONFIG.out.width)
    barrier()
    feed.factors.release(tile)


@gluon.jit
def _has_exact_keys(entries):
    BY_WARP: gl.constexpr = gl.BlockedLayout([1, 2], [1, 32], [gl.num_warps(), 1], [1, 0])
    return gl.max(entries.load(gl.SliceLayout(0, BY_WARP)), 0) >= 0


@gluon.jit
def _load_exact(
    table, codes, slot, words, AXIS: gl.constexpr, OPERAND: gl.constexpr, CONFIG: gl.constexpr
):
    """As `expand` gives those words of a block, which lie along `AXIS`. Other keys are zeros."""
    WIDTH: gl.constexpr = CONFIG.out.width // 2
    rows = codes.entries.index(slot).load(gl.SliceLayout(AXIS, OPERAND)).expand_dims(AXIS)
    words = words.expand_dims(1 - AXIS)
    pointers = table.to(gl.pointer_type(gl.int32)) + rows.to(gl.int64) * WIDTH + words
    pairs = gl.load(pointers, (rows >= 0) & (words < WIDTH), other=0)
    return halves_of(pairs, table.dtype.element_ty)
