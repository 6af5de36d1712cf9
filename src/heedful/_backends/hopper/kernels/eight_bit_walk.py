"""A warpgroup's walk over blocks of codes.

A step takes its products and its softmax one after another, which leaves registers for three
warpgroups. Most blocks are plain: every row sees all their keys, which share a scale, and so do
their values. Runs of those have a loop of their own, with no spills and no loads to wait for.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from heedful._backends.common.kernels.tiles import split_columns
from heedful._backends.common.kernels.visibility import Block
from heedful._backends.hopper.kernels.eight_bit_feed import await_block, operands_of, release_block
from heedful._backends.hopper.kernels.eight_bit_scores import load_stored_keys, score_any
from heedful._backends.hopper.kernels.eight_bit_softmax import (
    add_share,
    add_weights,
    advance_running,
    change_unit,
    decay_rarely,
    layout_of,
    pack_codes,
    row_peaks,
    unpack_codes,
)
from heedful._backends.hopper.kernels.eight_bit_turns import from_now_on, hold_until, pass_turn_after
from heedful._backends.hopper.kernels.schedule import block_at
from heedful._backends.hopper.kernels.warpgroup import (
    ROWS,
    await_turn,
    by_row,
    pack,
    pass_turn,
    thread_sums,
    unpack,
)
from heedful._backends.triton.kernels.eight_bit_codes import BLOCK, UNEVEN
from heedful._runtime.records import record


@record
class Step(NamedTuple):
    block: Block
    key_scale: Any  # 0 if each key has its own
    exponent: Any  # of the values' scale, or `UNEVEN`


@gluon.jit
def walk_codes(
    feed, codes, mask, scoring, work, held, q, item, slices, running,
    PART: gl.constexpr, CONFIG: gl.constexpr,
):  # fmt: skip
    """Each step looks up the next one, and waits for its block during the PV product."""
    LIFTS: gl.constexpr = CONFIG.coded_values
    steps, number = work.walk.steps, 0
    step = _look_up(number, work, held, codes, mask, CONFIG)
    if CONFIG.early:
        await_block(feed, item, True)
    while number < steps:
        if codes.folded is not None and codes.shared_scales is not None:
            while (number < steps) & _is_plain(step):
                products = _multiply(q, feed, item + number, CONFIG)
                following = _look_up(number + 1, work, held, codes, mask, CONFIG)
                products = warpgroup_mma_wait(0, deps=[products])
                if CONFIG.ablate & 1:
                    peak = gl.zeros_like(running.row_max) + step.exponent + 50000.0
                elif CONFIG.flat:
                    peak = row_peaks(products)
                else:
                    peak = gl.max(products, 1)
                if CONFIG.magic:
                    scores, peak = products.to(gl.float32, bitcast=True), peak.to(gl.float32, bitcast=True)
                else:
                    scores, peak = products.to(gl.float32), peak.to(gl.float32)
                terms, running = advance_running(
                    running, peak, step.key_scale, held.softmax_scale, True, LIFTS, CONFIG.lazy
                )
                factors, running = change_unit(running, terms, step.exponent, LIFTS)
                slices, running = _add_block(
                    scores, factors, feed, item + number, number + 1 < steps, slices, running,
                    PART, CONFIG, CONFIG.lazy,
                )  # fmt: skip
                step = following
                number += 1
        if number < steps:
            products = _multiply(q, feed, item + number, CONFIG)
            stored = () if codes.q_terms is None else load_stored_keys(codes, held, step.block)
            products = warpgroup_mma_wait(0, deps=[products])
            scores, factors, running = score_any(
                products, stored, step, running, codes, held, mask, scoring, CONFIG
            )
            step = _look_up(number + 1, work, held, codes, mask, CONFIG)
            slices, running = _add_block(
                scores, factors, feed, item + number, number + 1 < steps, slices, running,
                PART, CONFIG, False,
            )  # fmt: skip
            number += 1
    return slices, running


@gluon.jit
def _look_up(number, work, held, codes, mask, CONFIG: gl.constexpr):
    block = block_at(gl.minimum(number, work.walk.steps - 1), work, mask, BLOCK)
    place = held.first_block + (block.start.to(gl.uint32) // BLOCK).to(gl.int32)
    exponent = gl.load(codes.shared_exponents + place) if CONFIG.coded_values else 0.0
    key_scale = 1.0 if codes.shared_scales is None else gl.load(codes.shared_scales + place)
    return Step(block, key_scale, exponent)


@gluon.jit
def _is_plain(step):
    is_cut = step.block.cut_below | step.block.cut_above | step.block.reads_mask
    return ~is_cut & (step.key_scale != 0) & (step.exponent != UNEVEN)


@gluon.jit
def _multiply(q, feed, item, CONFIG: gl.constexpr):
    if not CONFIG.early:
        await_block(feed, item, True)
    keys, _values = operands_of(feed, item)
    zeros = gl.full([ROWS, BLOCK], 0x4B400000 if CONFIG.magic == 1 else 0, gl.int32 if keys.dtype.is_int() else gl.float32, layout_of(BLOCK, True))
    keys = keys.permute((1, 0))
    products = warpgroup_mma(q[len(q) - 1], keys, zeros, use_acc=CONFIG.magic == 1, is_async=True)
    if len(q) == 2:  # the small codes went first, since fp8 units keep few bits of a sum
        products = warpgroup_mma(q[0], keys, products, is_async=True)
    return products


@gluon.jit
def _add_block(
    scores, factors, feed, item, goes_on, slices, running,
    PART: gl.constexpr, CONFIG: gl.constexpr, LAZY: gl.constexpr,
):  # fmt: skip
    WIDTH: gl.constexpr = slices[0].shape[1]
    _keys, v = operands_of(feed, item)
    if LAZY and not CONFIG.coded_values:
        slices = (decay_rarely(slices[0], factors.decay),)
    weights, block_sums = _weigh(scores, factors.gain, factors.shift, v.dtype, PART, CONFIG)
    running = add_weights(running, block_sums, factors.worth)
    added = ()
    for index in gl.static_range(len(slices)):
        sums = slices[index]
        if CONFIG.coded_values:
            part = (v if len(slices) == 1 else v.slice(index * WIDTH, WIDTH)).permute((1, 0))
            operand, zeros = unpack_codes(weights, sums), gl.zeros_like(sums)
            if CONFIG.ablate & 2:
                pv = warpgroup_mma(operand, part, sums, is_async=True)
            else:
                pv = warpgroup_mma(operand, part, zeros, use_acc=False, is_async=True)
        else:
            if not LAZY:
                sums *= by_row(factors.decay, sums)
            pv = warpgroup_mma(unpack(weights, v.dtype, sums), v, sums, is_async=True)
        if index == 0:
            if CONFIG.turn == 128:
                pass_turn(PART, CONFIG.warpgroups)
            if CONFIG.early:
                hold_until(running.sums)
                await_block(feed, item + 1, goes_on)
        product, weights = warpgroup_mma_wait(0, deps=[pv, weights])
        if CONFIG.coded_values and not CONFIG.ablate & 2:
            product = add_share(sums, factors.decay, product)
        added += (product,)
    release_block(item, CONFIG)
    return added, running


@gluon.jit
def _weigh(scores, gain, shift, DTYPE: gl.constexpr, PART: gl.constexpr, CONFIG: gl.constexpr):
    """Return the packed weights and their sums. One of three warpgroups passes on halfway."""
    LAYOUT: gl.constexpr = scores.type.layout
    if CONFIG.turn > 0:
        await_turn(PART)
        if CONFIG.late < 2:
            shift = from_now_on(shift)
    weights = gl.exp2(scores * gain[:, None] + shift[:, None])
    if CONFIG.turn == 128 or CONFIG.turn == 0:
        sums = thread_sums(weights)
    else:
        _, constant = split_columns(gl.arange(0, BLOCK, gl.SliceLayout(0, LAYOUT)))
        early = constant < CONFIG.turn
        # Adding minus zero compiles to nothing.
        absent = gl.full(scores.shape, -(2**31), gl.int32, LAYOUT).to(gl.float32, bitcast=True)
        sums = thread_sums(gl.where(early, weights, absent))
        pass_turn_after(sums, PART, CONFIG.warpgroups)
        if CONFIG.late == 0:
            later = gl.exp2(scores * gain[:, None] + from_now_on(shift)[:, None])
        else:
            later = weights
        if not CONFIG.ablate & 4:
            sums += thread_sums(gl.where(early, absent, later))
        weights = gl.where(early, weights, later)
    return pack_codes(weights) if CONFIG.coded_values else pack(weights, DTYPE), sums
