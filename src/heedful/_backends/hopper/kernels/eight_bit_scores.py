"""From the products of codes to the softmax's terms, for a block of any kind."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from heedful._backends.common.kernels.centres import EXACT_KEYS
from heedful._backends.common.kernels.dense_mask import apply_mask, load_mask
from heedful._backends.common.kernels.scores import load_slope
from heedful._backends.common.kernels.softmax import anchor_of
from heedful._backends.common.kernels.tiles import split_columns
from heedful._backends.common.kernels.visibility import row_positions, visible_keys
from heedful._backends.hopper.kernels.eight_bit_softmax import (
    LIFT,
    NOTHING,
    Factors,
    Terms,
    add_weights,
    advance_running,
    change_unit,
    layout_of,
)
from heedful._backends.hopper.kernels.walk import Rows, score
from heedful._backends.hopper.kernels.warpgroup import ROWS, thread_sums
from heedful._backends.triton.kernels.eight_bit_codes import BLOCK, UNEVEN, first_block, row_places
from heedful._backends.triton.kernels.eight_bit_stored import CENTRE_TERM, SHIFT_TERM, TERMS
from heedful._runtime.records import record


@record
class CodedRows(NamedTuple):
    """What a warpgroup's rows keep for a whole walk."""

    rows: Rows
    scales: Any
    offsets: Any
    softmax_scale: Any
    first_block: Any
    terms: Any  # beside a cache's own key codes: pointers to the rows' terms, and two of those


@gluon.jit
def rows_of(first):
    return first + gl.arange(0, ROWS, gl.SliceLayout(1, layout_of(BLOCK, True)))


@gluon.jit
def places_of(sizes, work, rows, CONFIG: gl.constexpr):
    rows = gl.minimum(rows, work.sequence.q_len - 1)
    return row_places(work.sequence, work.head, rows, sizes, CONFIG.packed)


@gluon.jit
def hold_rows(codes, sizes, mask, scoring, work, PART: gl.constexpr, CONFIG: gl.constexpr):
    sequence, head, first = work.sequence, work.head, work.first_row + PART * ROWS
    rows = rows_of(first)
    places = places_of(sizes, work, rows, CONFIG)
    scales = gl.load(codes.q_scales + places)
    if codes.folded is not None:
        offsets, softmax_scale = gl.zeros_like(scales), scales * scoring.softmax_scale
    else:
        offsets, softmax_scale = gl.load(codes.q_offsets + places), scoring.softmax_scale
    positions, intervals = row_positions(rows, sequence, mask), visible_keys(rows, sequence, mask)
    slope = load_slope(scoring, sequence.batch, head)
    terms = ()
    if codes.q_terms is not None:
        pointers = codes.q_terms + places * TERMS
        terms = pointers, gl.load(pointers + CENTRE_TERM), gl.load(pointers + SHIFT_TERM)
    return CodedRows(
        Rows(sequence, head, first, positions, intervals, slope), scales, offsets, softmax_scale,
        first_block(sequence.batch, sequence.k_start, head // sizes.group, sizes, CONFIG.packed),
        terms,
    )  # fmt: skip


@gluon.jit
def score_any(products, step, running, codes, held, mask, scoring, CONFIG: gl.constexpr):
    """Return the scores, their `Factors`, and the new `Running`."""
    FUSED: gl.constexpr = codes.folded is not None
    LIFTS: gl.constexpr = CONFIG.coded_values
    block, key_scale, exponent = step.block, step.key_scale, step.exponent
    scores = products.to(gl.float32)
    if codes.q_terms is not None:
        scores = _restore(scores, step.by_key, held.terms, block, codes)
    elif key_scale == 0:
        scores *= _load_by_key(codes.k_scales, held, block)
        key_scale = 1.0
    if not FUSED:
        scores = scores * (held.scales * key_scale)[:, None] + held.offsets[:, None]
        key_scale = 1.0
    scores = _apply_options(scores, block, held.rows, mask, scoring, CONFIG)
    peak = gl.max(scores, 1)
    terms, running = advance_running(running, peak, key_scale, held.softmax_scale, FUSED, LIFTS)
    if not FUSED:
        scores -= anchor_of(peak)[:, None]
    exponents = gl.zeros_like(peak) + exponent
    if LIFTS:
        if exponent == UNEVEN:  # the values' scales go into the weights, but not into their sum
            scores = scores * terms.gain[:, None] + terms.shift[:, None]
            running = add_weights(running, thread_sums(gl.exp2(scores)), gl.exp2(terms.worth))
            if len(step.by_key) == 2 and not codes.k.dtype.element_ty.is_int():
                scores += step.by_key[1]
            else:
                scores += _load_by_key(codes.v_exponents, held, block)
            exponents = gl.maximum(gl.max(scores, 1), NOTHING) - LIFT
            terms = Terms(gl.full_like(peak, 1.0), -exponents, terms.worth, terms.fall)
    factors, running = change_unit(running, terms, exponents, LIFTS)
    worth = gl.where(exponent == UNEVEN, 0.0, factors.worth)
    return scores, Factors(factors.gain, factors.shift, worth, factors.decay), running


@gluon.jit
def load_stored_keys(codes, held, block):
    """What goes with a cache's own codes: scales, and shifts or else the values' exponents.

    e4m3 has no shifts, and the registers have no room for all three.
    """
    second = codes.k_shifts if codes.k.dtype.element_ty.is_int() else codes.v_exponents
    return _load_by_key(codes.k_scales, held, block), _load_by_key(second, held, block)


@gluon.jit
def _restore(products, stored, terms, block, codes):
    """A negative scale says that the key has an entry in the table of centres."""
    scales, shifts = stored
    pointers, centre, shift = terms
    scores = products * scales
    if codes.k.dtype.element_ty.is_int():  # e4m3 has no shifts
        scores += shifts * shift[:, None]
    if block.start == 0:
        columns = gl.arange(0, BLOCK, gl.SliceLayout(0, layout_of(BLOCK, True)))
        by_thread, constant = split_columns(columns)
        own = gl.load(pointers[:, None] + (by_thread + constant % EXACT_KEYS))
        entries = gl.where(constant < EXACT_KEYS, own, centre[:, None])
        scores = gl.where(scales < 0, scores + entries, scores)
    else:
        scores = gl.where(scales < 0, scores + centre[:, None], scores)
    return scores


@gluon.jit
def _load_by_key(tensor, held, block):
    first = gl.multiple_of(held.first_block.to(gl.int64) * BLOCK + block.start, BLOCK)
    columns = gl.arange(0, BLOCK, gl.SliceLayout(0, layout_of(BLOCK, True)))
    return gl.load(tensor + first + columns)[None, :]


@gluon.jit
def _apply_options(scores, block, rows, mask, scoring, CONFIG: gl.constexpr):
    if CONFIG.regroups or mask.dense is None or mask.dense_strides.row is None:
        return score(scores, block, 0, rows, mask, scoring, None, 0, CONFIG, None)
    else:
        return score(scores, block, 0, rows, mask, scoring, None, 0, CONFIG, _hide)


@gluon.jit
def _hide(scores, block, columns, rows, mask):
    """Reads a dense mask with no help from shared memory."""
    if block.reads_mask:
        tile = load_mask(mask, rows.sequence, rows.head, rows_of(rows.first), block.start, columns)
        scores = apply_mask(scores, tile)
    return scores
