"""A warpgroup's walk over blocks of codes.

A step takes its products and its softmax one after another, which leaves registers for three
warpgroups. Most blocks are plain: every row sees all their keys, which share a scale, and so do
their values. Runs of those have a loop of their own, which keeps all it needs in registers.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from heedful._backends.common.kernels.softmax import LOG2_E
from heedful._backends.common.kernels.tiles import split_columns
from heedful._backends.common.kernels.visibility import Block
from heedful._backends.hopper.kernels.eight_bit_feed import await_block, operands_of, release_block
from heedful._backends.hopper.kernels.eight_bit_plain import (
    Run,
    advance_run,
    decay_rarely,
    end_run,
    largest_key_scale,
    row_peaks,
    start_run,
)
from heedful._backends.hopper.kernels.eight_bit_scores import load_stored_keys, score_any
from heedful._backends.hopper.kernels.eight_bit_softmax import (
    Running,
    add_share,
    layout_of,
    pack_codes,
    unpack_codes,
)
from heedful._backends.hopper.kernels.eight_bit_turns import (
    from_now_on,
    hold_until,
    pass_turn_after,
)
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
    by_key: Any  # from `load_stored_keys`


@gluon.jit
def walk_codes(
    feed, codes, mask, scoring, work, held, q, item, slices, running,
    PART: gl.constexpr, CONFIG: gl.constexpr,
):  # fmt: skip
    """Each step looks up the next one, and waits for its block during the PV product."""
    RUNS: gl.constexpr = codes.folded is not None and codes.shared_scales is not None
    steps, number = work.walk.steps, 0
    step = _look_up(number, work, held, codes, mask, CONFIG)
    limit = largest_key_scale(held.softmax_scale, q[0].shape[1]) if RUNS else 0.0
    await_block(feed, item, True)
    while number < steps:
        if RUNS:
            if _is_plain(step, limit):
                number, step, slices, running = _take_run(
                    number, step, limit, feed, codes, mask, work, held, q, item, slices, running,
                    PART, CONFIG,
                )  # fmt: skip
        if number < steps:
            products = warpgroup_mma_wait(0, deps=[_multiply(q, feed, item + number)])
            scores, factors, running = score_any(
                products, step, running, codes, held, mask, scoring, CONFIG
            )
            step = _look_up(number + 1, work, held, codes, mask, CONFIG)
            slices, sums = _add_block(
                scores, factors, feed, item + number, number + 1 < steps, slices, running.sums,
                PART, CONFIG, False,
            )  # fmt: skip
            running = Running(running.row_max, sums, running.unit, running.largest_unit)
            number += 1
    return slices, running


@gluon.jit
def _take_run(
    number, step, limit, feed, codes, mask, work, held, q, item, slices, running,
    PART: gl.constexpr, CONFIG: gl.constexpr,
):  # fmt: skip
    """The plain steps from `number` on."""
    LIFTS: gl.constexpr = CONFIG.coded_values
    steps, gain = work.walk.steps, held.softmax_scale * LOG2_E
    run = start_run(running, gain)
    while (number < steps) & _is_plain(step, limit):
        products = _multiply(q, feed, item + number)
        following = _look_up(number + 1, work, held, codes, mask, CONFIG)
        products = warpgroup_mma_wait(0, deps=[products])
        peak, scores = row_peaks(products).to(gl.float32), products.to(gl.float32)
        factors, run = advance_run(run, peak, gain * step.key_scale, step.exponent, LIFTS)
        slices, sums = _add_block(
            scores, factors, feed, item + number, number + 1 < steps, slices, run.sums,
            PART, CONFIG, True,
        )  # fmt: skip
        run = Run(run.level, sums, run.unit, run.largest_unit)
        step = following
        number += 1
    running, slices = end_run(run, running, slices, gain, LIFTS)
    return number, step, slices, running


@gluon.jit
def _look_up(number, work, held, codes, mask, CONFIG: gl.constexpr):
    block = block_at(gl.minimum(number, work.walk.steps - 1), work, mask, BLOCK)
    place = held.first_block + (block.start.to(gl.uint32) // BLOCK).to(gl.int32)
    exponent = gl.load(codes.shared_exponents + place) if CONFIG.coded_values else 0.0
    key_scale = 1.0 if codes.shared_scales is None else gl.load(codes.shared_scales + place)
    by_key = () if codes.q_terms is None else load_stored_keys(codes, held, block)
    return Step(block, key_scale, exponent, by_key)


@gluon.jit
def _is_plain(step, limit):
    is_cut = step.block.cut_below | step.block.cut_above | step.block.reads_mask
    return ~is_cut & (step.key_scale != 0) & (step.key_scale < limit) & (step.exponent != UNEVEN)


@gluon.jit
def _multiply(q, feed, item):
    keys = operands_of(feed, item)[0].permute((1, 0))
    SUM: gl.constexpr = gl.int32 if keys.dtype.is_int() else gl.float32
    zeros = gl.zeros([ROWS, BLOCK], SUM, layout_of(BLOCK, True))
    products = warpgroup_mma(q[len(q) - 1], keys, zeros, use_acc=False, is_async=True)
    if len(q) == 2:  # the small codes went first, since fp8 units keep few bits of a sum
        products = warpgroup_mma(q[0], keys, products, is_async=True)
    return products


@gluon.jit
def _add_block(
    scores, factors, feed, item, goes_on, slices, totals,
    PART: gl.constexpr, CONFIG: gl.constexpr, IN_RUN: gl.constexpr,
):  # fmt: skip
    """Return the new sums of values, and those of weights."""
    WIDTH: gl.constexpr = slices[0].shape[1]
    _keys, v = operands_of(feed, item)
    if IN_RUN and not CONFIG.coded_values:
        slices = (decay_rarely(slices[0], factors.decay),)
    weights, block_sums = _weigh(scores, factors.gain, factors.shift, v.dtype, PART, CONFIG)
    totals += block_sums * by_row(factors.worth, block_sums)
    added = ()
    for index in gl.static_range(len(slices)):
        sums = slices[index]
        if CONFIG.coded_values:
            part = (v if len(slices) == 1 else v.slice(index * WIDTH, WIDTH)).permute((1, 0))
            operand, zeros = unpack_codes(weights, sums), gl.zeros_like(sums)
            pv = warpgroup_mma(operand, part, zeros, use_acc=False, is_async=True)
        else:
            if not IN_RUN:
                sums *= by_row(factors.decay, sums)
            pv = warpgroup_mma(unpack(weights, v.dtype, sums), v, sums, is_async=True)
        if index == 0:
            if CONFIG.turn == BLOCK:
                pass_turn(PART, CONFIG.warpgroups)
            hold_until(totals)
            await_block(feed, item + 1, goes_on)
        product, weights = warpgroup_mma_wait(0, deps=[pv, weights])
        if CONFIG.coded_values:
            product = add_share(sums, factors.decay, product)
        added += (product,)
    release_block(item, CONFIG)
    return added, totals


@gluon.jit
def _weigh(scores, gain, shift, DTYPE: gl.constexpr, PART: gl.constexpr, CONFIG: gl.constexpr):
    """Return the packed weights and their sums."""
    LAYOUT: gl.constexpr = scores.type.layout
    if CONFIG.turn > 0:
        await_turn(PART)
        shift = from_now_on(shift)
    weights = gl.exp2(scores * gain[:, None] + shift[:, None])
    if CONFIG.turn == BLOCK or CONFIG.turn == 0:
        sums = thread_sums(weights)
    else:
        _, constant = split_columns(gl.arange(0, BLOCK, gl.SliceLayout(0, LAYOUT)))
        early = constant < CONFIG.turn
        # Adding minus zero compiles to nothing.
        absent = gl.full(scores.shape, -(2**31), gl.int32, LAYOUT).to(gl.float32, bitcast=True)
        sums = thread_sums(gl.where(early, weights, absent))
        pass_turn_after(sums, PART, CONFIG.warpgroups)
        later = gl.exp2(scores * gain[:, None] + from_now_on(shift)[:, None])
        sums += thread_sums(gl.where(early, absent, later))
        weights = gl.where(early, weights, later)
    return pack_codes(weights) if CONFIG.coded_values else pack(weights, DTYPE), sums
