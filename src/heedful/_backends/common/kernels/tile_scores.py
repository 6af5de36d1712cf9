"""Which of a split-K tile's keys a program reads, and how their products become scores."""

from typing import NamedTuple

import triton
import triton.language as tl

from heedful._backends.common.kernels.dense_mask import apply_mask, load_mask, trim_hidden
from heedful._backends.common.kernels.mods import Places, apply_mask_mod
from heedful._backends.common.kernels.scores import change_scores, load_slope
from heedful._backends.common.kernels.splits import GRAIN
from heedful._backends.common.kernels.stored import Place
from heedful._backends.common.kernels.visibility import (
    Block,
    Intervals,
    hide_invisible,
    row_positions,
    visible_keys,
)
from heedful._runtime.records import record


@record
class Tile(NamedTuple):
    """Query rows over one KV head. Row r is token r // group of the group's head r % group."""

    sequence: tl.tuple
    item: tl.tensor  # of the KV source
    kv_head: tl.tensor
    first_row: tl.tensor


@record
class KeyRange(NamedTuple):
    low: tl.tensor  # the keys to read
    high: tl.tensor
    full_start: tl.tensor  # those that all rows see
    full_stop: tl.tensor


@record
class RowRules(NamedTuple):
    positions: tl.tensor
    slope: tl.tensor
    intervals: tl.tuple
    batch: tl.tensor
    heads: tl.tensor


@triton.jit
def locate_rows(tile, rows, GROUP: tl.constexpr):
    """Each row's query head and token."""
    rows = (tile.first_row + rows).to(tl.uint32)
    return tile.kv_head * GROUP + (rows % GROUP).to(tl.int32), (rows // GROUP).to(tl.int32)


@triton.jit
def place_of_rows(tile, rows, q_len, CONFIG: tl.constexpr):
    """In the queries or the output. A packed step has one item."""
    heads, tokens = locate_rows(tile, rows, CONFIG.group)
    item = tile.sequence.batch * 0 if CONFIG.packed else tile.sequence.batch
    return Place(item, heads, 0, tile.sequence.q_start + tokens, tokens < q_len)


@triton.jit
def share_of_keys(tile, share, mask, rows, many_columns, CONFIG: tl.constexpr):
    first_token = tile.first_row // CONFIG.group
    last_token = (tile.first_row + CONFIG.block_m - 1) // CONFIG.group
    # Any token of a tree may lie as early as its root.
    upper = visible_keys(first_token if mask.tree is None else first_token * 0, tile.sequence, mask)
    lower = visible_keys(last_token, tile.sequence, mask)
    start = tl.where(upper.lead_stop > upper.lead_start, upper.lead_start, upper.start)
    start = start // GRAIN * GRAIN
    stop = tl.where(first_token < tile.sequence.q_len, lower.stop, start)
    grains = (stop - start + CONFIG.grain - 1) // CONFIG.grain
    step_keys = (grains + share.cost - 1) // share.cost * CONFIG.grain
    low = tl.minimum(start + share.start * step_keys, stop)
    high = tl.minimum(start + share.stop * step_keys, stop)
    if mask.dense is not None:
        heads, tokens = locate_rows(tile, rows, CONFIG.group)
        low, high = trim_hidden(mask, tile.sequence, heads, tokens, many_columns, low, high)
    return KeyRange(low, high, lower.start, tl.minimum(upper.stop, high))


@triton.jit
def row_rules(tile, mask, scoring, rows, high, GROUP: tl.constexpr):
    heads, tokens = locate_rows(tile, rows, GROUP)
    seen = visible_keys(tokens, tile.sequence, mask)
    if mask.tree is not None:  # it is causal by the tokens' order, and all else goes by depth
        tokens = _load_depths(mask, tile.sequence, tokens)
        start = visible_keys(tokens, tile.sequence, mask).start
        seen = Intervals(start, seen.stop, seen.lead_start, seen.lead_stop)
    return RowRules(
        row_positions(tokens, tile.sequence, mask),
        load_slope(scoring, tile.sequence.batch, heads[:, None]),
        Intervals(seen.start, tl.minimum(seen.stop, high), seen.lead_start, seen.lead_stop),
        tile.sequence.batch,
        heads,
    )


@triton.jit
def load_mask_block(tile, mask, rows, key, columns, GROUP: tl.constexpr):
    """Call this well before `score_block`, so that the load's time is hidden."""
    entries = 0
    if mask.dense is not None:
        heads, tokens = locate_rows(tile, rows, GROUP)
        entries = load_mask(mask, tile.sequence, heads, tokens, key, columns)
    return entries


@triton.jit
def score_block(
    products, key, columns, keys, rules, mask, mask_block, scoring, FAST_TANH: tl.constexpr,
    MODS: tl.constexpr = None,
):  # fmt: skip
    """`keys` comes from `share_of_keys`, and `rules` from `row_rules`."""
    distances = rules.positions - key
    places = None
    if MODS is not None:
        positions, at = rules.positions[:, None], (key + columns)[None, :]
        places = Places(rules.batch, rules.heads[:, None], positions, at)
    scores = change_scores(
        products, scoring, rules.slope, distances, columns, FAST_TANH, places, MODS
    )
    if mask.dense is not None:
        scores = apply_mask(scores, mask_block)
    scores = apply_mask_mod(scores, scoring, places, mask, True, MODS)
    block = Block(key, key < keys.full_start, key + columns.shape[0] > keys.full_stop, False)
    return hide_invisible(scores, block, columns, rules.intervals)


@triton.jit
def score_slots(products, tile, rows, slots, live, rules, mask, scoring, CONFIG: tl.constexpr):
    """`score_block` for keys in any order, or in a tree. The slots must be in range."""
    sequence, positions, is_seen = tile.sequence, slots, live[None, :]
    if mask.tree is not None:
        steps = slots - (sequence.k_len - sequence.q_len)
        positions = tl.where(steps < 0, slots, slots - steps + _load_depths(mask, sequence, steps))
        _heads, tokens = locate_rows(tile, rows, CONFIG.group)
        lines = sequence.batch.to(tl.int64) * mask.tree_size + _in_tree(mask, tokens)
        entries = mask.tree + (lines * mask.tree_size)[:, None] + _in_tree(mask, steps)[None, :]
        is_ancestor = (tl.load(entries) != 0) & (steps[None, :] <= tokens[:, None])
        is_seen = is_seen & (is_ancestor | (steps < 0)[None, :])
    zero = sequence.k_len * 0
    mask_block = load_mask_block(tile, mask, rows, zero, slots, CONFIG.group)
    edges = KeyRange(zero, zero, zero + 1, zero)  # by which every score is tested
    FAST: tl.constexpr = CONFIG.fast_tanh
    MODS: tl.constexpr = CONFIG.mods
    scores = score_block(
        products, zero, positions, edges, rules, mask, mask_block, scoring, FAST, MODS
    )
    return tl.where(is_seen, scores, float("-inf"))


@triton.jit
def _load_depths(mask, sequence, tokens):
    first = sequence.batch.to(tl.int64) * mask.tree_size
    return tl.load(mask.depths + first + _in_tree(mask, tokens)).to(tl.int32)


@triton.jit
def _in_tree(mask, tokens):
    return tl.minimum(tl.maximum(tokens, 0), mask.tree_size - 1)
