"""Merging the splits of split-K attention in a launch of its own.

Within one launch, the last split merges a whole tile, after a fence and an atomic addition. Waiting
for the launch to end takes less time than those two, and then each row has a program. Both ways
give the same bits.
"""

import triton
import triton.language as tl

from heedful._backends.common.kernels.kv_source import KVSource, count_queries, live_keys
from heedful._backends.common.kernels.overlap import control_grid
from heedful._backends.common.kernels.partials import NO_SPLIT, PAST_L1, Output, Sums, store_result
from heedful._backends.common.kernels.softmax import LOG2_E, anchor_of
from heedful._backends.common.kernels.split_tiles import find_cut, find_room
from heedful._backends.common.kernels.splits import deal
from heedful._backends.common.kernels.tile_scores import Tile
from heedful._backends.common.kernels.tiles import Sequence


@triton.jit
def merge_splits(
    out, lse, partials, store, sinks, scalars, most_left, CONFIG: tl.constexpr, TEAM: tl.constexpr
):
    """A TEAM of programs follows each one that attended, to the tile in which that one started.

    Every split of a tile but the first starts within it, so their teams share its rows.
    """
    M: tl.constexpr = CONFIG.block_m
    control_grid("launch_dependents", CONFIG.overlaps)
    # This starts only once the attending kernel has waited, so the lengths are already final.
    source, q_len = KVSource(None, None, *store, *scalars.source), scalars.q_len
    row_tiles = (q_len * CONFIG.group + M - 1) // M if CONFIG.many_tiles else 1
    scan = tl.arange(0, CONFIG.scan)
    dealt = deal(source, scalars.batch, row_tiles * CONFIG.kv_heads, scalars.dealing, scan, TEAM)
    team = tl.program_id(0) // TEAM
    if team * dealt.quota < dealt.steps:
        batch = dealt.batch
        k_start, k_len = live_keys(source, batch, True)
        cut = find_cut(dealt, dealt.begins, team * dealt.quota, k_len, scalars.dealing)
        room, first, splits, _slot = find_room(partials, dealt, cut, q_len, CONFIG)
        own = (team - first - 1) * TEAM + tl.program_id(0) % TEAM
        if (team > first) & (team < first + splits) & (own < room.rows) & (splits <= most_left):
            count = count_queries(source.counts, batch, q_len)
            sequence = Sequence(batch, 0, count, k_start, k_len)
            first_row = (row_tiles - 1 - cut.index % row_tiles) * M
            tile = Tile(sequence, batch, cut.index // row_tiles, first_row)
            scale, dims = scalars.scoring.softmax_scale, tl.arange(0, CONFIG.out.block)
            output = Output(out, scalars.out_strides, lse, sinks, scale, q_len, dims)
            control_grid("wait", CONFIG.overlaps)
            for row in range(own, room.rows, (splits - 1) * TEAM):
                sums = _merge_row(output, room, splits, row, CONFIG)
                store_result(output, tile, row + tl.arange(0, 1), sums, CONFIG)
    # The next kernel waits for this one alone, so this must outlast the attending one.
    if tl.program_id(0) == 0:
        control_grid("wait", CONFIG.overlaps)


@triton.jit
def _merge_row(output, room, splits, row, CONFIG: tl.constexpr):
    """The steps of `partials._merge`, on scalars: Triton would compute a column of one twice."""
    AT_ONCE: tl.constexpr = CONFIG.merge_parts
    dims, gain = output.dims, output.softmax_scale * LOG2_E
    pointer, pitch = room.start + row * CONFIG.partial_width, room.rows * CONFIG.partial_width
    row_max, row_sum = tl.full([], float("-inf"), tl.float32), tl.zeros([], tl.float32)
    accumulator = tl.zeros(dims.shape, tl.float32)
    for first in range(0, splits, AT_ONCE):
        loaded = ()
        old_max = row_max
        for index in tl.static_range(AT_ONCE):
            start, exists = pointer + (first + index) * pitch, index < splits - first
            pairs = (start + dims.shape[0]).to(tl.pointer_type(tl.int64))
            pair = tl.load(pairs, exists, NO_SPLIT, cache_modifier=PAST_L1)
            split = Sums(
                tl.load(start + dims, exists, 0.0, cache_modifier=PAST_L1),
                pair.to(tl.int32).to(tl.float32, bitcast=True),
                (pair >> 32).to(tl.int32).to(tl.float32, bitcast=True),
            )
            row_max = tl.maximum(row_max, split.row_max)
            loaded += (split,)
        anchor = anchor_of(row_max)
        decay = tl.exp2((old_max - anchor) * gain)
        row_sum *= decay
        accumulator *= decay
        for index in tl.static_range(AT_ONCE):
            split = Sums(*loaded[index])  # `+=` drops a record's names on Triton 3.6
            weight = tl.exp2((split.row_max - anchor) * gain)
            row_sum += split.row_sum * weight
            accumulator += split.accumulator * weight
    return Sums(accumulator[None, :], row_max[None], row_sum[None])
