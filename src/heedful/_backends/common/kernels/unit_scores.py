"""Which of a unit's keys a program reads, and how their products become scores."""

import triton
import triton.language as tl

from heedful._backends.common.kernels.dense_mask import apply_mask, load_mask, trim_hidden
from heedful._backends.common.kernels.parts import locate_rows
from heedful._backends.common.kernels.scores import change_scores, load_slope
from heedful._backends.common.kernels.splits import GRAIN
from heedful._backends.common.kernels.visibility import hide_invisible, row_positions, visible_keys


@triton.jit
def share_of_keys(unit, share, options, rows, many_columns, CONFIG: tl.constexpr):
    """Return the keys to read, and those that all rows see, each as a start and a stop."""
    sequence, _kv_head, first_row = unit
    batch, _q_start, q_len, _k_start, k_len = sequence
    first_step, last_step, cost = share
    rules, _scoring, _alibi, dense = options
    first_token = first_row // CONFIG.group
    last_token = (first_row + CONFIG.block_m - 1) // CONFIG.group
    start, full_stop, lead_start, lead_stop = visible_keys(first_token, sequence, rules)
    full_start, stop, _lead_start, _lead_stop = visible_keys(last_token, sequence, rules)
    start = tl.where(lead_stop > lead_start, lead_start, start) // GRAIN * GRAIN
    stop = tl.where(first_token < q_len, stop, start)
    grains = (stop - start + CONFIG.grain - 1) // CONFIG.grain
    span = (grains + cost - 1) // cost * CONFIG.grain
    low = tl.minimum(start + first_step * span, stop)
    high = tl.minimum(start + last_step * span, stop)
    if dense[0] is not None:
        heads, tokens = locate_rows(unit, rows, CONFIG.group)
        low, high = trim_hidden(
            *dense, (q_len, k_len), batch, heads, tokens, many_columns, low, high
        )
    return low, high, full_start, tl.minimum(full_stop, high)


@triton.jit
def row_rules(unit, options, rows, high, GROUP: tl.constexpr):
    sequence = unit[0]
    rules, scoring, alibi, _dense = options
    heads, tokens = locate_rows(unit, rows, GROUP)
    start, stop, lead_start, lead_stop = visible_keys(tokens, sequence, rules)
    return (
        row_positions(tokens, sequence, rules),
        load_slope(alibi, scoring, sequence[0], heads[:, None]),
        (start, tl.minimum(stop, high), lead_start, lead_stop),
    )


@triton.jit
def load_mask_block(unit, options, rows, key, columns, GROUP: tl.constexpr):
    """Call this well before `score_block`, so that the load's time is hidden."""
    batch, _q_start, q_len, _k_start, k_len = unit[0]
    dense = options[3]
    tile = 0
    if dense[0] is not None:
        heads, tokens = locate_rows(unit, rows, GROUP)
        tile = load_mask(*dense, (q_len, k_len), batch, heads, tokens, key, columns)
    return tile


@triton.jit
def score_block(products, key, columns, keys, by_row, mask_block, options, FAST_TANH: tl.constexpr):
    """`keys` comes from `share_of_keys`, and `by_row` from `row_rules`."""
    _low, _high, full_start, full_stop = keys
    positions, slope, intervals = by_row
    _rules, scoring, _alibi, dense = options
    scores = change_scores(products, scoring, slope, positions - key, columns, FAST_TANH)
    if dense[0] is not None:
        scores = apply_mask(scores, mask_block)
    block = (key, key < full_start, key + columns.shape[0] > full_stop, False)
    return hide_invisible(scores, block, columns, intervals)
