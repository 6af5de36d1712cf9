"""The warpgroups of the 8-bit kernel: products, softmax and output for 64 rows each.

A step takes its products and its softmax one after another, which leaves registers for three
warpgroups. Shared memory answers slowly while the tensor cores read it, so the usual step reads no
scales from there: its keys share one, and so do its values.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from heedful._backends.common.kernels.dense_mask import apply_mask, load_key_mask, load_mask
from heedful._backends.common.kernels.scores import change_scores, load_slope
from heedful._backends.common.kernels.softmax import (
    SoftmaxState,
    anchor_of,
    normalise,
    softmax_finish,
)
from heedful._backends.common.kernels.statistics import store_statistics
from heedful._backends.common.kernels.tiles import nan_if, split_columns
from heedful._backends.common.kernels.visibility import hide_invisible, row_positions, visible_keys
from heedful._backends.hopper.kernels.eight_bit_softmax import (
    LIFT,
    NOTHING,
    Factors,
    Terms,
    add_share,
    add_weights,
    advance_running,
    change_unit,
    pack_codes,
    start_running,
    unpack_codes,
)
from heedful._backends.hopper.kernels.eight_bit_turns import from_now_on, pass_turn_after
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


@record
class CodeFeed(NamedTuple):
    """What reaches the warpgroups through shared memory."""

    mailbox: Mailbox
    q: Ring
    k: Ring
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


@gluon.constexpr_function
def _layout_of(columns, is_coded):
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 32 if is_coded else 16])


@gluon.jit
def attend_codes(
    feed, codes, sizes, mask, scoring, outputs, PART: gl.constexpr, CONFIG: gl.constexpr
):
    mailbox, active = feed.mailbox, feed.active
    SLICES: gl.constexpr = CONFIG.slices
    V: gl.constexpr = CONFIG.block_v // SLICES
    SCORES: gl.constexpr = _layout_of(BLOCK, True)
    if active == PART + 1:
        pass_turn(PART, active)
    done = 0
    query_item = PART
    item = 0
    work = mailbox.read(done)
    while work.head != NO_MORE_TILES:
        mailbox.release()
        first_row = work.first_row + PART * ROWS
        rows = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, SCORES))
        held = _hold_rows(codes, sizes, mask, scoring, work, first_row, rows, CONFIG)
        running = start_running(gl.zeros([ROWS, BLOCK], gl.float32, SCORES))
        slices = (gl.zeros([ROWS, V], gl.float32, _layout_of(V, CONFIG.coded_values)),)
        for _ in gl.static_range(1, SLICES):
            slices += (slices[0],)
        if work.walk.steps > 0:
            q = feed.q.wait(query_item)
            for step in range(work.walk.steps):
                block = block_at(step, work, mask, BLOCK)
                slices, running = _take_step(
                    feed, codes, mask, scoring, held, block, q, item, slices, running, PART, CONFIG
                )
                item += 1
            feed.q.release(query_item)
            query_item += CONFIG.warpgroups
        _finish(outputs, codes, sizes, scoring, work, held, rows, slices, running, CONFIG)
        done += 1
        work = mailbox.read(done)
    if PART == 0:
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
        offsets, softmax_scale = gl.zeros_like(scales), scales * scoring.softmax_scale
    else:
        offsets, softmax_scale = gl.load(codes.q_offsets + places), scoring.softmax_scale
    return CodedRows(
        sequence, head, first_row, row_positions(rows, sequence, mask),
        visible_keys(rows, sequence, mask), load_slope(scoring, sequence.batch, head),
        scales, offsets, softmax_scale,
        first_block(sequence.batch, sequence.k_start, head // sizes.group, sizes, CONFIG.packed),
    )  # fmt: skip


@gluon.jit
def _take_step(
    feed, codes, mask, scoring, held, block, q, item, slices, running,
    PART: gl.constexpr, CONFIG: gl.constexpr,
):  # fmt: skip
    number = held.first_block + (block.start.to(gl.uint32) // BLOCK).to(gl.int32)
    key_scale, exponent = gl.load(codes.shared_scales + number), 0.0
    if CONFIG.coded_values:
        exponent = gl.load(codes.shared_exponents + number)
    zeros = gl.zeros([ROWS, BLOCK], gl.int32, _layout_of(BLOCK, True))
    qk = warpgroup_mma(q, feed.k.wait(item).permute((1, 0)), zeros, use_acc=False, is_async=True)
    v = feed.v.wait(item)
    products = warpgroup_mma_wait(0, deps=[qk])

    peak = gl.max(products, 1)  # one instruction takes three integers
    scores, shared = products.to(gl.float32), (key_scale, exponent)
    if codes.folded is None:
        scores, factors, after = _score(
            scores, shared, running, codes, block, held, mask, scoring, CONFIG
        )
    else:
        # The usual step is always worked out. As the other arm of the branch, it spills more.
        LIFTS: gl.constexpr = CONFIG.coded_values
        terms, after = advance_running(
            running, peak.to(gl.float32), key_scale, held.softmax_scale, True, LIFTS
        )
        factors, after = change_unit(after, terms, exponent, LIFTS)
        is_cut = block.cut_below | block.cut_above | block.reads_mask
        if is_cut | (key_scale == 0) | (exponent == UNEVEN):
            scores, factors, after = _score(
                scores, shared, running, codes, block, held, mask, scoring, CONFIG
            )

    weights, sums = _weigh(scores, factors.gain, factors.shift, v.dtype, PART, CONFIG)
    running = add_weights(after, sums, factors.worth)
    slices = _add_values(weights, v, factors.decay, slices, feed.active, PART, CONFIG)
    feed.k.release(item)
    feed.v.release(item)
    return slices, running


@gluon.jit
def _change(scores, key_scale, codes, block, held, mask, scoring, CONFIG: gl.constexpr):
    """Return the scores, and the scale that they still lack."""
    LAYOUT: gl.constexpr = scores.type.layout
    columns = gl.arange(0, BLOCK, gl.SliceLayout(0, LAYOUT))
    if key_scale == 0:
        scores *= _load_by_key(codes.k_scales, held, block, columns)
        key_scale = 1.0
    if codes.folded is None:
        scores = scores * (held.scales * key_scale)[:, None] + held.offsets[:, None]
        key_scale = 1.0
    scores = change_scores(scores, scoring, held.slope, held.positions - block.start, columns, True)
    if mask.dense is not None:
        if mask.dense_strides.row is None:
            if block.reads_mask:
                entries = load_key_mask(mask, held.sequence, held.head, block.start, columns)
                scores = apply_mask(scores, entries[None, :])
        elif block.reads_mask:
            ENTRY: gl.constexpr = mask.dense.dtype.element_ty
            VECTORS: gl.constexpr = vector_layout(product_layout(BLOCK), ENTRY)
            LOADS: gl.constexpr = VECTORS if CONFIG.regroups else LAYOUT
            rows = held.first + gl.arange(0, ROWS, gl.SliceLayout(1, LOADS))
            keys = gl.arange(0, BLOCK, gl.SliceLayout(0, LOADS))
            tile = load_mask(mask, held.sequence, held.head, rows, block.start, keys)
            scores = apply_mask(scores, gl.convert_layout(tile, LAYOUT))
    return hide_invisible(scores, block, columns, held.intervals), key_scale


@gluon.jit
def _load_by_key(tensor, held, block, columns):
    first = gl.multiple_of(held.first_block.to(gl.int64) * BLOCK + block.start, BLOCK)
    return gl.load(tensor + first + columns)[None, :]


@gluon.jit
def _score(scores, shared, running, codes, block, held, mask, scoring, CONFIG: gl.constexpr):
    """Of any block. Return the scores, their `Factors`, and the new `Running`."""
    key_scale, exponent = shared
    scores, key_scale = _change(scores, key_scale, codes, block, held, mask, scoring, CONFIG)
    FUSED: gl.constexpr = codes.folded is not None
    LIFTS: gl.constexpr = CONFIG.coded_values
    peak = gl.max(scores, 1)
    terms, running = advance_running(running, peak, key_scale, held.softmax_scale, FUSED, LIFTS)
    if not FUSED:
        scores -= anchor_of(peak)[:, None]
    exponents = gl.zeros_like(peak) + exponent
    if LIFTS:
        if exponent == UNEVEN:  # the values' scales go into the weights, but not into their sum
            scores = scores * terms.gain[:, None] + terms.shift[:, None]
            running = add_weights(running, thread_sums(gl.exp2(scores)), gl.exp2(terms.worth))
            columns = gl.arange(0, BLOCK, gl.SliceLayout(0, scores.type.layout))
            scores += _load_by_key(codes.v_exponents, held, block, columns)
            exponents = gl.maximum(gl.max(scores, 1), NOTHING) - LIFT
            terms = Terms(gl.full_like(peak, 1.0), -exponents, terms.worth, terms.fall)
    factors, running = change_unit(running, terms, exponents, LIFTS)
    worth = gl.where(exponent == UNEVEN, 0.0, factors.worth)
    return scores, Factors(factors.gain, factors.shift, worth, factors.decay), running


@gluon.jit
def _weigh(scores, gain, shift, DTYPE: gl.constexpr, PART: gl.constexpr, CONFIG: gl.constexpr):
    """Return the packed weights and their sums. One of three warpgroups passes on halfway."""
    LAYOUT: gl.constexpr = scores.type.layout
    await_turn(PART)
    shift = from_now_on(shift)
    weights = gl.exp2(scores * gain[:, None] + shift[:, None])
    if CONFIG.warpgroups == 2:
        sums = thread_sums(weights)
    else:
        _, constant = split_columns(gl.arange(0, BLOCK, gl.SliceLayout(0, LAYOUT)))
        early = constant < BLOCK // 2
        # Adding minus zero compiles to nothing.
        absent = gl.full(scores.shape, -(2**31), gl.int32, LAYOUT).to(gl.float32, bitcast=True)
        sums = thread_sums(gl.where(early, weights, absent))
        pass_turn_after(sums, PART, CONFIG.warpgroups)
        later = gl.exp2(scores * gain[:, None] + from_now_on(shift)[:, None])
        sums += thread_sums(gl.where(early, absent, later))
        weights = gl.where(early, weights, later)
    return pack_codes(weights) if CONFIG.coded_values else pack(weights, DTYPE), sums


@gluon.jit
def _add_values(weights, v, decay, slices, active, PART: gl.constexpr, CONFIG: gl.constexpr):
    WIDTH: gl.constexpr = slices[0].shape[1]
    added = ()
    for index in gl.static_range(len(slices)):
        sums = slices[index]
        if CONFIG.coded_values:
            part = (v if len(slices) == 1 else v.slice(index * WIDTH, WIDTH)).permute((1, 0))
            operand, zeros = unpack_codes(weights, sums), gl.zeros_like(sums)
            pv = warpgroup_mma(operand, part, zeros, use_acc=False, is_async=True)
        else:
            operand = unpack(weights, v.dtype, sums)
            pv = warpgroup_mma(operand, v, sums * by_row(decay, sums), is_async=True)
        if CONFIG.warpgroups == 2 and index == 0:
            pass_turn(PART, active)
        product, weights = warpgroup_mma_wait(0, deps=[pv, weights])
        added += (add_share(sums, decay, product) if CONFIG.coded_values else product,)
    return added


@gluon.jit
def _finish(
    outputs, codes, sizes, scoring, work, held, rows, slices, running, CONFIG: gl.constexpr
):
    out, strides, lse, lse_strides = outputs[0], outputs[1], outputs[2], outputs[3]
    sequence, head = work.sequence, work.head
    V: gl.constexpr = slices[0].shape[1]
    state = SoftmaxState(running.row_max, gl.zeros_like(running.row_max))
    row_sum = gl.convert_layout(gl.sum(running.sums, 1), rows.type.layout, assert_trivial=True)
    row_sum = nan_if(work.walk.steps == FAULTY, row_sum)
    factor, row_lse = softmax_finish(state, row_sum, held.softmax_scale, scoring.sinks, head)
    if codes.folded is not None:
        # The scores lacked this. It is NaN if the query is not finite.
        offsets = gl.load(codes.q_offsets + _places(sizes, work, rows, CONFIG))
        lacking = gl.where(row_sum == 0, 0.0, offsets)
        factor, row_lse = factor + lacking * 0, row_lse + lacking * scoring.softmax_scale
    for index in gl.static_range(len(slices)):
        sums = slices[index]
        if CONFIG.coded_values:
            root = by_row(gl.exp2(running.unit / 2), sums)  # the whole unit may be out of range
            result = normalise(sums * root, by_row(factor, sums)) * root
            result = keep_finite(result, out.dtype.element_ty)
        else:
            result = normalise(sums, by_row(factor, sums))
        store_rows(
            out + index * V, strides, sequence, head, held.first, result,
            CONFIG.v_dim - index * V, CONFIG.regroups,
        )  # fmt: skip
    if lse is not None:
        store_statistics(lse, lse_strides, sequence, head, rows, row_lse, state, factor)
