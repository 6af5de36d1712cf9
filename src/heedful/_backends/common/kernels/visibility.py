"""Which keys a row sees, and the walk of a tile over the key blocks that any of its rows sees.

Causal, window and documents leave a row one interval of keys. A prefix adds a second, the lead.
Both ends of both intervals only rise from row to row, so a tile's first and last rows decide
which blocks are skipped, which are full, and which are edges that need a test per score.
"""

import triton
import triton.language as tl

from heedful._backends.common.kernels.tiles import split_columns


@triton.jit
def row_positions(rows, sequence, rules):
    _batch, _q_start, q_len, _k_start, k_len = sequence
    top_left = rules[0][2]
    return tl.minimum(rows, q_len - 1) + tl.where(top_left != 0, 0, k_len - q_len)


@triton.jit
def visible_keys(rows, sequence, rules):
    """Return (start, stop, lead start, lead stop) for one row or a vector of rows.

    A row sees the keys below `stop` that lie at or after `start`, or in the lead.
    """
    batch, _q_start, _q_len, _k_start, k_len = sequence
    limits, prefixes, document_starts, document_stops = rules
    left, right, _top_left, prefix, prefix_stride, documents_stride = limits
    positions = row_positions(rows, sequence, rules)
    floor = positions * 0
    ceiling = floor + k_len
    if document_starts is not None:
        tokens = batch.to(tl.int64) * documents_stride + positions
        floor = tl.load(document_starts + tokens, positions >= 0, other=0)
        ceiling = tl.minimum(tl.load(document_stops + tokens, positions >= 0, other=0), k_len)
    start = tl.minimum(tl.maximum(positions - left, floor), ceiling)
    stop = tl.maximum(tl.minimum(positions + right + 1, ceiling), floor)
    if prefixes is not None:
        prefix = tl.load(prefixes + batch * prefix_stride)
    lead_stop = floor
    if prefixes is not None or limits[3] is not None:
        lead_stop = tl.maximum(tl.minimum(prefix, ceiling), 0).to(tl.int32)
        stop = tl.maximum(stop, lead_stop)
    return start, stop, floor, lead_stop


@triton.jit
def seeing_rows(keys, sequence, rules):
    """The converse, for a `sequence` that names its keys first: the rows that see each key.

    Return the row at each key's position, and its interval in the form of `visible_keys`.
    """
    batch, _k_start, k_len, _q_start, q_len = sequence
    limits, prefixes, document_starts, document_stops = rules
    left, right, top_left, prefix, prefix_stride, documents_stride = limits
    offset = tl.where(top_left != 0, 0, k_len - q_len)
    nothing = keys * 0
    floor = nothing
    ceiling = tl.where(keys < k_len, q_len, 0)
    if document_starts is not None:
        tokens = batch.to(tl.int64) * documents_stride + keys
        # Packed keys that have no rows may outnumber the documents' entries.
        seen = ceiling > 0
        floor = tl.maximum(tl.load(document_starts + tokens, seen, other=0) - offset, 0)
        ceiling = tl.minimum(tl.load(document_stops + tokens, seen, other=0) - offset, ceiling)
    start = tl.maximum(keys - offset - right, floor)
    stop = tl.minimum(keys - offset + left + 1, ceiling)
    if prefixes is not None:
        prefix = tl.load(prefixes + batch * prefix_stride)
    if prefixes is not None or limits[3] is not None:
        start = tl.where(keys < prefix, floor, start)
        stop = tl.where(keys < prefix, ceiling, stop)
    return keys - offset, (start, stop, nothing, nothing)


@triton.jit
def hide_invisible(scores, block, columns, intervals):
    first_key, cut_below, cut_above, _reads_mask = block
    start, stop, lead_start, lead_stop = intervals
    if cut_below:
        hidden = _before(columns, start - first_key)
        before_lead = _before(columns, lead_start - first_key)
        hidden &= before_lead | ~_before(columns, lead_stop - first_key)
        scores = tl.where(hidden, float("-inf"), scores)
    if cut_above:
        scores = tl.where(_before(columns, stop - first_key), scores, float("-inf"))
    return scores


@triton.jit
def _before(columns, limits):
    by_thread, constant = split_columns(columns)
    return constant < limits[:, None] - by_thread


@triton.jit
def plan_walk(first_row, last_row, sequence, rules, summary, BLOCK_N: tl.constexpr):
    """Return (steps, lead steps, lead's first block, first block, full start, full stop).

    With a dense mask, `summary` points at this tile's row of the mask summary, and the two
    first blocks are places in its list of blocks that are not empty.
    """
    start, full_stop, lead_start, full_lead_stop = visible_keys(first_row, sequence, rules)
    full_start, stop, full_lead_start, lead_stop = visible_keys(last_row, sequence, rules)
    first = start // BLOCK_N
    last = tl.maximum((stop + BLOCK_N - 1) // BLOCK_N, first)
    lead_first = first
    lead_last = first
    if rules[1] is not None or rules[0][3] is not None:
        lead_first = lead_start // BLOCK_N
        lead_last = tl.minimum(tl.maximum((lead_stop + BLOCK_N - 1) // BLOCK_N, lead_first), first)
        full_start = tl.where(full_start <= full_lead_stop, full_lead_start, full_start)
    if summary is not None:
        first = tl.load(summary + 2 * first)
        last = tl.load(summary + 2 * last)
        lead_first = tl.load(summary + 2 * lead_first)
        lead_last = tl.load(summary + 2 * lead_last)
    lead_steps = lead_last - lead_first
    return lead_steps + last - first, lead_steps, lead_first, first, full_start, full_stop


@triton.jit
def plan_key_walk(keys, sequence, rules, summary, BLOCK_N: tl.constexpr):
    """`plan_walk` for a tile of keys, over the blocks of rows that see any of them."""
    start, stop, _lead_start, _lead_stop = seeing_rows(keys, sequence, rules)[1]
    first = tl.min(tl.where(start < stop, start, sequence[4]), 0) // BLOCK_N
    last = (tl.max(tl.where(start < stop, stop, 0), 0) + BLOCK_N - 1) // BLOCK_N
    last = tl.maximum(last, first)
    if summary is not None:
        first = tl.load(summary + 2 * first)
        last = tl.load(summary + 2 * last)
    return last - first, first * 0, first, first, tl.max(start, 0), tl.min(stop, 0)


@triton.jit
def segment_of(walk, order):
    """The part of a walk that this launch takes: all of it, unless it is very long."""
    steps, lead_steps, lead_first, first, full_start, full_stop = walk
    if order[4] is not None:
        first_step, most_steps = order[4]
        in_lead = tl.minimum(first_step, lead_steps)
        steps = tl.minimum(tl.maximum(steps - first_step, 0), most_steps)
        lead_steps -= in_lead
        lead_first += in_lead
        first += first_step - in_lead
    return steps, lead_steps, lead_first, first, full_start, full_stop


@triton.jit
def walk_step(step, walk, rules, summary, BLOCK_N: tl.constexpr):
    """Return the block: (first key, whether it is cut below and above, whether it is mixed)."""
    _steps, lead_steps, lead_first, first, full_start, full_stop = walk
    block = first + step
    if rules[1] is not None or rules[0][3] is not None:
        block = tl.where(step < lead_steps, lead_first + step, block - lead_steps)
    reads_mask = False
    if summary is not None:
        entry = tl.load(summary + 2 * block + 1)
        block = entry >> 1
        reads_mask = (entry & 1) != 0
    first_key = block * BLOCK_N
    return first_key, first_key < full_start, first_key + BLOCK_N > full_stop, reads_mask
