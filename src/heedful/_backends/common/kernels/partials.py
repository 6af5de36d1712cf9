"""A tile's results: stored at once, or by split and then merged within the same launch.

A program that holds only a split of a tile's keys stores its sums. The last split to finish merges
them all, in their own order, so the result does not depend on which one that is.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from heedful._backends.common.kernels.semaphores import arrives_last
from heedful._backends.common.kernels.softmax import (
    LOG2_E,
    SoftmaxState,
    anchor_of,
    normalise,
    softmax_finish,
    softmax_start,
)
from heedful._backends.common.kernels.stored import Place, row_tile
from heedful._backends.common.kernels.tile_scores import locate_rows
from heedful._runtime.records import record

PAST_L1 = tl.constexpr(".cg")  # which may hold stale lines of what other programs wrote
NO_SPLIT = tl.constexpr(0xFF800000)  # the bits of a row max of -inf and a row sum of 0
MOST_SPLITS = tl.constexpr(48)
TEAM = tl.constexpr(16)


@record
class Sums(NamedTuple):
    """Of some rows over some keys. A row of `Partials` holds them in this order."""

    accumulator: tl.tensor
    row_max: tl.tensor
    row_sum: tl.tensor


@record
class Partials(NamedTuple):
    """The room for the sums of a tile's splits."""

    start: tl.tensor
    rows: tl.tensor  # of each split


@record
class Output(NamedTuple):
    out: tl.tensor
    strides: tl.tuple
    lse: tl.tensor | None
    sinks: tl.tensor | None
    softmax_scale: tl.tensor
    q_len: tl.tensor  # with the padding
    dims: tl.tensor


@triton.jit
def poison(sums, faulty):
    """A row sum of NaN survives every merge, and makes the row's output and `lse` NaN."""
    return Sums(sums.accumulator, sums.row_max, tl.where(faulty, float("nan"), sums.row_sum))


@triton.jit
def store_result(output, tile, rows, sums, CONFIG: tl.constexpr):
    OUT: tl.constexpr = CONFIG.out
    batch, q_len = tile.sequence.batch, output.q_len
    heads, tokens = locate_rows(tile, rows, CONFIG.group)
    row_sum = tl.where(tokens < tile.sequence.q_len, sums.row_sum, 0.0)  # padding rows see no key
    state = SoftmaxState(tl.where(tokens < tile.sequence.q_len, sums.row_max, float("-inf")), 0.0)
    factor, row_lse = softmax_finish(state, row_sum, output.softmax_scale, output.sinks, heads)
    place = Place(batch, heads, 0, tokens, tokens < q_len)
    if CONFIG.packed:  # which has one item, and no padding
        batch, tokens = batch * 0, tokens + tile.sequence.q_start
        place = Place(batch, heads, 0, tokens, tokens < tile.sequence.q_start + tile.sequence.q_len)
    pointers, inside = row_tile(output.out, output.strides, place, output.dims, OUT)
    tl.store(pointers, normalise(sums.accumulator, factor[:, None]), inside)
    if output.lse is not None:
        by_head = batch.to(tl.int64) * (CONFIG.kv_heads * CONFIG.group) + heads
        tl.store(output.lse + by_head * q_len + tokens, row_lse, place.live)


@triton.jit
def store_split(partials, split, rows, dims, sums, CONFIG: tl.constexpr):
    pointers = partials.start + (split * partials.rows + rows) * CONFIG.partial_width
    live = rows < partials.rows
    tl.store(pointers[:, None] + dims[None, :], sums.accumulator, live[:, None])
    tl.store(pointers + dims.shape[0], sums.row_max, live)
    tl.store(pointers + dims.shape[0] + 1, sums.row_sum, live)


@triton.jit
def load_split(pointers, exists, dims):
    pairs = (pointers + dims.shape[0]).to(tl.pointer_type(tl.int64))
    pair = tl.load(pairs, exists, NO_SPLIT, cache_modifier=PAST_L1)
    return Sums(
        tl.load(pointers[:, None] + dims[None, :], exists[:, None], 0.0, cache_modifier=PAST_L1),
        pair.to(tl.int32).to(tl.float32, bitcast=True),
        (pair >> 32).to(tl.int32).to(tl.float32, bitcast=True),
    )


@triton.jit
def merge_if_last(output, tile, partials, own, splits, semaphores, some_rows, CONFIG: tl.constexpr):
    """One program would merge very many splits too slowly, so they are first merged in teams."""
    # Teams overwrite splits. A constant False here would crash Triton 3.6.
    in_teams = splits > (2**30 if CONFIG.keeps_partials else MOST_SPLITS)
    first = tl.where(in_teams, own // TEAM * TEAM, 0)
    count = tl.where(in_teams, tl.minimum(splits - first, TEAM), splits)
    spacing = 1
    while count > 0:
        # A team counts on its first split's semaphore, which leaves the second for the teams.
        is_last = arrives_last(semaphores + first + tl.where(spacing > 1, 1, 0), count)
        if is_last:
            for first_row in range(0, partials.rows, some_rows.shape[0]):
                rows = first_row + some_rows
                sums = _merge(output, partials, first, count, spacing, rows, CONFIG)
                if in_teams:
                    tl.debug_barrier()  # every thread has read what this overwrites
                    store_split(partials, first, rows, output.dims, sums, CONFIG)
                else:
                    store_result(output, tile, rows, sums, CONFIG)
        count = tl.where(is_last & in_teams, tl.cdiv(splits, TEAM), 0)
        in_teams = count < 0
        first = count * 0
        spacing = first + TEAM


@triton.jit
def _merge(output, partials, first_split, count, spacing, rows, CONFIG: tl.constexpr):
    """Each load waits for L2, so those of many splits are issued together."""
    AT_ONCE: tl.constexpr = CONFIG.merge_parts
    gain = output.softmax_scale * LOG2_E
    pointers = partials.start + (first_split * partials.rows + rows) * CONFIG.partial_width
    pitch = spacing * partials.rows * CONFIG.partial_width
    row_max, row_sum = softmax_start(rows)
    accumulator = row_sum[:, None] + (output.dims * 0).to(tl.float32)[None, :]
    for first in range(0, count, AT_ONCE):
        loaded = ()
        old_max = row_max
        for index in tl.static_range(AT_ONCE):
            exists = first + index < tl.where(rows < partials.rows, count, 0)
            split = load_split(pointers + (first + index) * pitch, exists, output.dims)
            row_max = tl.maximum(row_max, split.row_max)
            loaded += (split,)
        anchor = anchor_of(row_max)
        decay = tl.exp2((old_max - anchor) * gain)
        row_sum *= decay
        accumulator *= decay[:, None]
        for index in tl.static_range(AT_ONCE):
            split = Sums(*loaded[index])  # `+=` drops a record's names on Triton 3.6
            weight = tl.exp2((split.row_max - anchor) * gain)
            row_sum += split.row_sum * weight
            accumulator += split.accumulator * weight[:, None]
    return Sums(accumulator, row_max, row_sum)
