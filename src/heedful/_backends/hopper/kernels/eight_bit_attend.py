"""The warpgroups of the 8-bit kernel: products, softmax and output for 64 rows each."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from heedful._backends.common.kernels.dense_mask import apply_mask, load_mask
from heedful._backends.common.kernels.remainder import undo_max_rounding
from heedful._backends.common.kernels.scores import change_scores, load_slope
from heedful._backends.common.kernels.softmax import (
    LOG2_E,
    SoftmaxState,
    anchor_of,
    normalise,
    softmax_advance,
    softmax_finish,
    softmax_start,
    softmax_weights,
)
from heedful._backends.common.kernels.statistics import store_statistics
from heedful._backends.common.kernels.tiles import nan_if
from heedful._backends.common.kernels.visibility import hide_invisible, row_positions, visible_keys
from heedful._backends.hopper.kernels.ring import Ring
from heedful._backends.hopper.kernels.schedule import FAULTY, NO_MORE_TILES, Mailbox, block_at
from heedful._backends.hopper.kernels.warpgroup import (
    ROWS,
    await_turn,
    by_row,
    pack,
    pass_turn,
    product_layout,
    store_rows,
    thread_sums,
    unpack,
    vector_layout,
)
from heedful._backends.triton.kernels.eight_bit_codes import (
    BLOCK,
    UNEVEN,
    first_block,
    row_places,
)
from heedful._backends.triton.kernels.eight_bit_products import keep_finite
from heedful._runtime.records import record

LIFT = gl.constexpr(8.807354922057604)  # the logarithm of the largest e4m3
# Up to this exponent, rounding it to float32 changes a weight by under 0.3%.
LARGEST_FUSED_EXPONENT = gl.constexpr(2.0**16)
NEGLIGIBLE = gl.constexpr(60.0)  # binary places
NOTHING = gl.constexpr(-1000.0)  # a finite logarithm of zero


@record
class CodeFeed(NamedTuple):
    """What reaches the warpgroups through shared memory."""

    mailbox: Mailbox
    q: Ring
    k: Ring
    k_scales: Ring  # with the barriers of `k`
    v: Ring
    active: gl.tensor  # warpgroups


@record
class CodedRows(NamedTuple):
    """What a warpgroup's rows keep for a whole walk."""

    sequence: Any
    head: Any
    first: Any
    positions: Any
    intervals: Any
    slope: Any
    scales: Any
    offsets: Any
    softmax_scale: Any
    first_block: Any


@record
class Running(NamedTuple):
    state: Any
    sums: Any
    unit: Any
    largest_unit: Any


@gluon.constexpr_function
def code_layout(columns):
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 32])


@gluon.constexpr_function
def sum_layout(columns, coded):
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 32 if coded else 16])


@gluon.jit
def attend_codes(
    feed, codes, sizes, mask, scoring, outputs, PART: gl.constexpr, CONFIG: gl.constexpr
):
    mailbox, active = feed.mailbox, feed.active
    out, strides, lse, lse_strides = outputs[0], outputs[1], outputs[2], outputs[3]
    DTYPE: gl.constexpr = out.dtype.element_ty
    SLICES: gl.constexpr = CONFIG.slices
    V: gl.constexpr = CONFIG.block_v // SLICES
    N: gl.constexpr = CONFIG.block_n
    BY_ROW: gl.constexpr = gl.SliceLayout(1, code_layout(N))
    if active > PART:
        if CONFIG.turns:
            if active == PART + 1:
                pass_turn(PART, active)
        done = 0
        query_item = PART
        item = 0
        work = mailbox.read(done)
        while work.head != NO_MORE_TILES:
            mailbox.release()
            sequence, head, steps = work.sequence, work.head, work.walk.steps
            first_row = work.first_row + PART * ROWS
            rows = first_row + gl.arange(0, ROWS, BY_ROW)
            held = _hold_rows(codes, sizes, mask, scoring, work, first_row, rows, CONFIG)
            zeros = gl.zeros([ROWS, N], gl.float32, code_layout(N))
            nothing = gl.full([ROWS], NOTHING, gl.float32, BY_ROW)
            running = Running(softmax_start(rows), thread_sums(zeros), nothing, nothing)
            slices = (gl.zeros([ROWS, V], gl.float32, sum_layout(V, CONFIG.coded_values)),)
            for _ in gl.static_range(1, SLICES):
                slices += (slices[0],)
            if steps > 0:
                q = feed.q.wait(query_item)
                if CONFIG.pipelined:
                    slices, running = _walk_pipelined(
                        feed, codes, mask, scoring, work, held, q, item, slices, running, PART, CONFIG
                    )
                else:
                    slices, running = _walk(
                        feed, codes, mask, scoring, work, held, q, item, slices, running, PART, CONFIG
                    )
                feed.q.release(query_item)
                query_item += CONFIG.warpgroups
                item += steps
            state = running.state
            row_sum = gl.convert_layout(gl.sum(running.sums, 1), BY_ROW, assert_trivial=True)
            row_sum = nan_if(steps == FAULTY, row_sum)
            factor, row_lse = softmax_finish(
                state, row_sum, held.softmax_scale, scoring.sinks, head
            )
            if codes.folded is not None:
                # The scores lacked this. It is NaN if the query is not finite.
                offsets = gl.load(codes.q_offsets + _places(sizes, work, rows, CONFIG))
                lacking = gl.where(row_sum == 0, 0.0, offsets)
                factor, row_lse = factor + lacking * 0, row_lse + lacking * scoring.softmax_scale
            for index in gl.static_range(SLICES):
                sums = slices[index]
                if CONFIG.coded_values:
                    root = by_row(gl.exp2(running.unit / 2), sums)  # the unit may be out of range
                    result = keep_finite(normalise(sums * root, by_row(factor, sums)) * root, DTYPE)
                else:
                    result = normalise(sums, by_row(undo_max_rounding(factor, state, DTYPE), sums))
                store_rows(
                    out + index * V, strides, sequence, head, first_row, result,
                    CONFIG.v_dim - index * V, True,
                )  # fmt: skip
            if lse is not None:
                store_statistics(lse, lse_strides, sequence, head, rows, row_lse, state, factor)
            done += 1
            work = mailbox.read(done)
        if CONFIG.turns and PART == 0:
            await_turn(PART)  # leaves no arrival pending


@gluon.jit
def _places(sizes, work, rows, CONFIG: gl.constexpr):
    rows = gl.minimum(rows, work.sequence.q_len - 1)
    return row_places(work.sequence, work.head, rows, sizes, CONFIG.packed)


@gluon.jit
def _hold_rows(codes, sizes, mask, scoring, work, first_row, rows, CONFIG: gl.constexpr):
    sequence, head = work.sequence, work.head
    places = _places(sizes, work, rows, CONFIG)
    scales = gl.load(codes.q_scales + places)
    if codes.folded is not None:
        offsets, softmax_scale = scales, scales * scoring.softmax_scale
    else:
        offsets, softmax_scale = gl.load(codes.q_offsets + places), scoring.softmax_scale
    return CodedRows(
        sequence, head, first_row, row_positions(rows, sequence, mask),
        visible_keys(rows, sequence, mask), load_slope(scoring, sequence.batch, head),
        scales, offsets, softmax_scale,
        first_block(sequence.batch, sequence.k_start, head // sizes.group, sizes, CONFIG.packed),
    )  # fmt: skip


@gluon.jit
def _walk(
    feed, codes, mask, scoring, work, held, q, item, slices, running,
    PART: gl.constexpr, CONFIG: gl.constexpr,
):  # fmt: skip
    for step in range(work.walk.steps):
        block = block_at(step, work, mask, CONFIG.block_n)
        shared = _shared_scale(codes, held, block)
        k = feed.k.wait(item)
        if CONFIG.turns == 1:
            await_turn(PART)
        qk = _start_qk(q, k)
        if CONFIG.turns == 1:
            pass_turn(PART, feed.active)
        products = warpgroup_mma_wait(0, deps=[qk])
        scores = _score(products, feed, item, codes, block, held, mask, scoring, CONFIG)
        feed.k.release(item)
        if CONFIG.turns == 2:
            await_turn(PART)
        weights, decay, running = _weigh(scores, running, feed, codes, block, shared, held, CONFIG)
        v = feed.v.wait(item)
        if CONFIG.turns == 2:
            pass_turn(PART, feed.active)
        slices = _add_values(weights, v, decay, slices, CONFIG)
        feed.v.release(item)
        item += 1
    return slices, running


@gluon.jit
def _add_values(weights, v, decay, slices, CONFIG: gl.constexpr):
    WIDTH: gl.constexpr = slices[0].shape[1]
    added = ()
    for index in gl.static_range(len(slices)):
        sums = slices[index]
        if CONFIG.coded_values:
            part = v if len(slices) == 1 else v.slice(index * WIDTH, WIDTH)
            share, weights = warpgroup_mma_wait(0, deps=[_start_pv(weights, part, sums), weights])
            added += (_add_share(sums, decay, share),)
        else:
            pv = _start_pv(weights, v, sums * by_row(decay, sums))
            sums, weights = warpgroup_mma_wait(0, deps=[pv, weights])
            added += (sums,)
    return added


@gluon.jit
def _walk_pipelined(
    feed, codes, mask, scoring, work, held, q, item, slices, running,
    PART: gl.constexpr, CONFIG: gl.constexpr,
):  # fmt: skip
    sums = slices[0]
    block = block_at(0, work, mask, CONFIG.block_n)
    shared = _shared_scale(codes, held, block)
    products = warpgroup_mma_wait(0, deps=[_start_qk(q, feed.k.wait(item))])
    scores = _score(products, feed, item, codes, block, held, mask, scoring, CONFIG)
    feed.k.release(item)
    weights, decay, running = _weigh(scores, running, feed, codes, block, shared, held, CONFIG)
    for step in range(1, work.walk.steps):
        block = block_at(step, work, mask, CONFIG.block_n)
        shared = _shared_scale(codes, held, block)
        k = feed.k.wait(item + 1)
        if CONFIG.turns:
            await_turn(PART)
        qk = _start_qk(q, k)
        pv = _start_pv(weights, feed.v.wait(item), sums)
        if CONFIG.turns:
            pass_turn(PART, feed.active)
        products = warpgroup_mma_wait(1, deps=[qk])
        scores = _score(products, feed, item + 1, codes, block, held, mask, scoring, CONFIG)
        share, weights = warpgroup_mma_wait(0, deps=[pv, weights])
        feed.k.release(item + 1)
        feed.v.release(item)
        if CONFIG.coded_values:
            sums = _add_share(sums, decay, share)
        weights, decay, running = _weigh(scores, running, feed, codes, block, shared, held, CONFIG)
        if not CONFIG.coded_values:
            sums = share * by_row(decay, sums)
        item += 1
    pv = _start_pv(weights, feed.v.wait(item), sums)
    share, weights = warpgroup_mma_wait(0, deps=[pv, weights])
    feed.v.release(item)
    sums = _add_share(sums, decay, share) if CONFIG.coded_values else share
    return (sums,), running


@gluon.jit
def _add_share(sums, decay, share):
    """LLVM would repeat a plain multiply-add after the loop, and keep the old sums for it."""
    operands = [sums, by_row(decay, sums), share]
    return gl.inline_asm_elementwise("fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", operands, gl.float32, True, 1)


@gluon.jit
def _shared_scale(codes, held, block):
    scale = 0.0
    if codes.shared_exponents is not None:
        scale = gl.load(codes.shared_exponents + (held.first_block + block.start // BLOCK))
    return scale


@gluon.jit
def _start_qk(q, k):
    N: gl.constexpr = k.shape[0]
    zeros = gl.zeros([ROWS, N], gl.int32, code_layout(N))
    return warpgroup_mma(q, k.permute((1, 0)), zeros, use_acc=False, is_async=True)


@gluon.jit
def _start_pv(weights, v, sums):
    if v.dtype == gl.float8e4nv:
        operand = _unpack_codes(weights, sums)
        zeros = gl.zeros_like(sums)
        return warpgroup_mma(operand, v.permute((1, 0)), zeros, use_acc=False, is_async=True)
    else:
        return warpgroup_mma(unpack(weights, v.dtype, sums), v, sums, is_async=True)


@gluon.jit
def _score(products, feed, item, codes, block, held, mask, scoring, CONFIG: gl.constexpr):
    LAYOUT: gl.constexpr = products.type.layout
    N: gl.constexpr = products.shape[1]
    columns = gl.arange(0, N, gl.SliceLayout(0, LAYOUT))
    scores = products.to(gl.float32)
    if CONFIG.ablate & 1 == 0:
        key_scales = feed.k_scales.buffers.index(feed.k.slot(item)).reshape([N])
        scores *= key_scales.load(columns.type.layout)[None, :]
    if codes.folded is None:
        scores = scores * held.scales[:, None] + held.offsets[:, None]
    scores = change_scores(scores, scoring, held.slope, held.positions - block.start, columns, True)
    if mask.dense is not None:
        if block.reads_mask:
            VECTORS: gl.constexpr = vector_layout(product_layout(N), mask.dense.dtype.element_ty)
            rows = held.first + gl.arange(0, ROWS, gl.SliceLayout(1, VECTORS))
            keys = gl.arange(0, N, gl.SliceLayout(0, VECTORS))
            tile = load_mask(mask, held.sequence, held.head, rows, block.start, keys)
            scores = apply_mask(scores, gl.convert_layout(tile, LAYOUT))
    if block.cut_below | block.cut_above:  # a full block, the common kind, passes with one branch
        scores = hide_invisible(scores, block, columns, held.intervals)
    return scores


@gluon.jit
def _weigh(scores, running, feed, codes, block, shared, held, CONFIG: gl.constexpr):
    state, sums = running.state, running.sums
    if not CONFIG.coded_values:
        exponent, decay, state = softmax_advance(scores, state, held.softmax_scale, True)
        weights = softmax_weights(scores, exponent, True)
        sums = sums * by_row(decay, sums) + thread_sums(weights)
        running = Running(state, sums, running.unit, running.largest_unit)
        return pack(weights, feed.v.buffers.dtype), decay, running
    else:
        FUSED: gl.constexpr = codes.folded is not None
        gain = held.softmax_scale * LOG2_E
        peak = gl.max(scores, 1)
        row_max = gl.maximum(state.row_max, peak)
        fall = gl.maximum((state.row_max - row_max) * gain, NOTHING)
        anchor = anchor_of(peak)
        if FUSED:
            ordinary = gl.abs(anchor * gain) < LARGEST_FUSED_EXPONENT
            exact_gain = (gain.to(gl.int32, bitcast=True) & 0x7F800000).to(gl.float32, bitcast=True)
            row_gain, lift = gl.where(ordinary, gain, exact_gain), gl.where(ordinary, LIFT, 0.0)
            shift = lift - anchor * row_gain
            lift = gl.fma(anchor, row_gain, shift)
        else:
            scores -= anchor[:, None]
            row_gain, lift = gain + gl.zeros_like(peak), gl.full_like(peak, LIFT)
            shift = lift
        drop = gl.maximum((peak - row_max) * gain - lift, NOTHING)
        own_sums = gl.zeros_like(sums)
        uneven = shared == UNEVEN
        unit = drop + shared
        if uneven:
            scores = scores * row_gain[:, None] + shift[:, None]
            own_sums = thread_sums(gl.exp2(scores))
            columns = gl.arange(0, BLOCK, gl.SliceLayout(0, scores.type.layout))
            first = held.first_block.to(gl.int64) * BLOCK + block.start
            scores += gl.load(codes.v_exponents + first + columns)[None, :]
            shift = LIFT - gl.maximum(gl.max(scores, 1), NOTHING)
            row_gain, unit = gl.full_like(row_gain, 1.0), drop - shift
        weights = scores * row_gain[:, None] + shift[:, None]
        if CONFIG.ablate & 4 == 0:
            weights = gl.exp2(weights)
        block_sums = gl.where(uneven, own_sums, thread_sums(weights) if CONFIG.ablate & 8 == 0 else sums)
        packed = _pack_codes(weights, CONFIG.ablate & 16)
        sums = sums * by_row(gl.exp2(fall), sums) + block_sums * by_row(gl.exp2(drop), sums)
        largest_unit = gl.maximum(running.largest_unit + fall, unit)
        unit = gl.maximum(unit, largest_unit - NEGLIGIBLE)
        decay = gl.exp2(running.unit + fall - unit)
        return packed, decay, Running(SoftmaxState(row_max, state.excess), sums, unit, largest_unit)


@gluon.jit
def _pack_codes(weights, FAKE: gl.constexpr):
    """Round to e4m3, four in an int32, in the order of `eight_bit_codes.in_operand_order`."""
    N: gl.constexpr = weights.shape[1]
    by_thread = weights.reshape([ROWS, N // 16, 2, 4, 2]).permute((0, 1, 3, 2, 4))
    even, odd = gl.split(by_thread.reshape([ROWS, N // 4, 2, 2]))
    first, third = gl.split(even)
    second, fourth = gl.split(odd)
    CODE: gl.constexpr = """{
        .reg .b16 low, high;
        cvt.rn.satfinite.e4m3x2.f32 low, $2, $1;
        cvt.rn.satfinite.e4m3x2.f32 high, $4, $3;
        mov.b32 $0, {low, high};
    }""" if FAKE == 0 else "{.reg .b32 t; lop3.b32 t, $1, $2, $3, 0x96; lop3.b32 $0, t, $4, 0xb7b7b7b7, 0x28;}"
    operands = [first, second, third, fourth]
    return gl.inline_asm_elementwise(CODE, "=r,f,f,f,f", operands, gl.int32, True, 1)


@gluon.jit
def _unpack_codes(packed, sums):
    """As the left operand of a product into `sums`. No instruction is needed."""
    even = gl.join(packed.to(gl.int8), (packed >> 16).to(gl.int8))
    odd = gl.join((packed >> 8).to(gl.int8), (packed >> 24).to(gl.int8))
    tile = gl.join(even, odd).to(gl.float8e4nv, bitcast=True).reshape([ROWS, packed.shape[1] * 4])
    return gl.convert_layout(tile, gl.DotOperandLayout(0, sums.type.layout, 4), assert_trivial=True)
