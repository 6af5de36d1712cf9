"""Which keys a row sees, and the walk of a tile over the key blocks that any of its rows sees.

Causal, window and documents leave a row one interval of keys. A prefix adds a second, the lead.
Both ends of both intervals only rise from row to row, so a tile's first and last rows decide
which blocks are skipped, which are full, and which are edges that need a test per score.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from heedful._backends.common.kernels.tiles import split_columns
from heedful._backends.common.records import MaskScalars, MaskTensors
from heedful._runtime.records import joined_record, record

# All that hides keys. A kernel builds it as `Mask(*tensors, *scalars)`.
Mask = joined_record("Mask", MaskTensors, MaskScalars)


@record
class Intervals(NamedTuple):
    """A row sees the keys below `stop` that lie at or after `start`, or in the lead."""

    start: tl.tensor
    stop: tl.tensor
    lead_start: tl.tensor
    lead_stop: tl.tensor


@record
class Walk(NamedTuple):
    """With a dense mask, the first blocks are places in the summary's list of blocks."""

    steps: tl.tensor  # with those of the lead
    lead_steps: tl.tensor
    lead_first_block: tl.tensor
    first_block: tl.tensor
    full_start: tl.tensor  # all rows see the keys from here to `full_stop`
    full_stop: tl.tensor


@record
class Block(NamedTuple):
    """One step of a walk."""

    start: tl.tensor  # its first key
    cut_below: tl.tensor
    cut_above: tl.tensor
    reads_mask: tl.tensor


@triton.jit
def row_positions(rows, sequence, mask):
    return tl.minimum(rows, sequence.q_len - 1) + _first_position(sequence, mask)


@triton.jit
def _first_position(sequence, mask):
    return tl.where(mask.top_left != 0, 0, sequence.k_len - sequence.q_len)


@triton.jit
def visible_keys(rows, sequence, mask):
    """The `Intervals` of one row or of a vector of rows."""
    positions = row_positions(rows, sequence, mask)
    floor = positions * 0
    ceiling = floor + sequence.k_len
    if mask.document_starts is not None:
        tokens = sequence.batch.to(tl.int64) * mask.documents_stride + positions
        floor = tl.load(mask.document_starts + tokens, positions >= 0, other=0)
        ceiling = tl.load(mask.document_stops + tokens, positions >= 0, other=0)
        ceiling = tl.minimum(ceiling, sequence.k_len)
    start = tl.minimum(tl.maximum(positions - mask.left, floor), ceiling)
    stop = tl.maximum(tl.minimum(positions + mask.right + 1, ceiling), floor)
    lead_stop = floor
    if mask.prefixes is not None or mask.prefix is not None:
        lead_stop = tl.maximum(tl.minimum(_prefix(sequence, mask), ceiling), 0).to(tl.int32)
        stop = tl.maximum(stop, lead_stop)
    return Intervals(start, stop, floor, lead_stop)


@triton.jit
def seeing_rows(keys, sequence, mask):
    """The converse: the row at each key's position, and the `Intervals` of rows that see it."""
    offset = _first_position(sequence, mask)
    nothing = keys * 0
    floor = nothing
    ceiling = tl.where(keys < sequence.k_len, sequence.q_len, 0)
    if mask.document_starts is not None:
        tokens = sequence.batch.to(tl.int64) * mask.documents_stride + keys
        # Packed keys that have no rows may outnumber the documents' entries.
        seen = ceiling > 0
        floor = tl.maximum(tl.load(mask.document_starts + tokens, seen, other=0) - offset, 0)
        ceiling = tl.minimum(tl.load(mask.document_stops + tokens, seen, other=0) - offset, ceiling)
    start = tl.maximum(keys - offset - mask.right, floor)
    stop = tl.minimum(keys - offset + mask.left + 1, ceiling)
    if mask.prefixes is not None or mask.prefix is not None:
        in_prefix = keys < _prefix(sequence, mask)
        start = tl.where(in_prefix, floor, start)
        stop = tl.where(in_prefix, ceiling, stop)
    return keys - offset, Intervals(start, stop, nothing, nothing)


@triton.jit
def _prefix(sequence, mask):
    if mask.prefixes is not None:
        return tl.load(mask.prefixes + sequence.batch * mask.prefix_stride)
    else:
        return mask.prefix


@triton.jit
def hide_invisible(scores, block, columns, intervals):
    if block.cut_below:
        hidden = _before(columns, intervals.start - block.start)
        before_lead = _before(columns, intervals.lead_start - block.start)
        hidden &= before_lead | ~_before(columns, intervals.lead_stop - block.start)
        scores = tl.where(hidden, float("-inf"), scores)
    if block.cut_above:
        scores = tl.where(_before(columns, intervals.stop - block.start), scores, float("-inf"))
    return scores


@triton.jit
def _before(columns, limits):
    by_thread, constant = split_columns(columns)
    return constant < limits[:, None] - by_thread


@triton.jit
def plan_walk(first_row, last_row, sequence, mask, summary_at, BLOCK_N: tl.constexpr):
    """`summary_at` is the tile's `summary_offset`, or None to walk a dense mask's empty blocks."""
    upper, lower = visible_keys(first_row, sequence, mask), visible_keys(last_row, sequence, mask)
    first = upper.start // BLOCK_N
    last = tl.maximum((lower.stop + BLOCK_N - 1) // BLOCK_N, first)
    lead_first, lead_last, full_start = first, first, lower.start
    if mask.prefixes is not None or mask.prefix is not None:
        lead_first = upper.lead_start // BLOCK_N
        lead_last = (lower.lead_stop + BLOCK_N - 1) // BLOCK_N
        lead_last = tl.minimum(tl.maximum(lead_last, lead_first), first)
        full_start = tl.where(full_start <= upper.lead_stop, lower.lead_start, full_start)
    if mask.summary is not None and summary_at is not None:
        summary = mask.summary + summary_at
        first = tl.load(summary + 2 * first)
        last = tl.load(summary + 2 * last)
        lead_first = tl.load(summary + 2 * lead_first)
        lead_last = tl.load(summary + 2 * lead_last)
    lead_steps = lead_last - lead_first
    return Walk(lead_steps + last - first, lead_steps, lead_first, first, full_start, upper.stop)


@triton.jit
def plan_key_walk(keys, sequence, mask, summary_at, BLOCK_N: tl.constexpr):
    """`plan_walk` for a tile of keys, over the blocks of rows that see any of them."""
    _positions, rows = seeing_rows(keys, sequence, mask)
    start, stop = rows.start, rows.stop
    first = tl.min(tl.where(start < stop, start, sequence.q_len), 0) // BLOCK_N
    last = (tl.max(tl.where(start < stop, stop, 0), 0) + BLOCK_N - 1) // BLOCK_N
    last = tl.maximum(last, first)
    if mask.summary is not None:
        first = tl.load(mask.summary + summary_at + 2 * first)
        last = tl.load(mask.summary + summary_at + 2 * last)
    return Walk(last - first, first * 0, first, first, tl.max(start, 0), tl.min(stop, 0))


@triton.jit
def segment_of(walk, segment):
    """The part of a walk that this launch takes: all of it, unless it is very long."""
    if segment is not None:
        in_lead = tl.minimum(segment.first_step, walk.lead_steps)
        walk = Walk(
            tl.minimum(tl.maximum(walk.steps - segment.first_step, 0), segment.most_steps),
            walk.lead_steps - in_lead,
            walk.lead_first_block + in_lead,
            walk.first_block + (segment.first_step - in_lead),
            walk.full_start,
            walk.full_stop,
        )
    return walk


@triton.jit
def walk_step(step, walk, mask, summary_at, BLOCK_N: tl.constexpr):
    block = walk.first_block + step
    if mask.prefixes is not None or mask.prefix is not None:
        in_lead = step < walk.lead_steps
        block = tl.where(in_lead, walk.lead_first_block + step, block - walk.lead_steps)
    reads_mask = mask.dense is not None
    if mask.summary is not None:
        entry = tl.load(mask.summary + summary_at + 2 * block + 1)
        block = entry >> 1
        reads_mask = (entry & 1) != 0
    start = block * BLOCK_N
    return Block(start, start < walk.full_start, start + BLOCK_N > walk.full_stop, reads_mask)
