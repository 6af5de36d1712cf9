"""The frame of split-K attention: a program's walk over its share of the tiles."""

from typing import NamedTuple

import triton
import triton.language as tl

from heedful._backends.common.kernels.centres import EXACT_KEYS
from heedful._backends.common.kernels.faults import is_faulty
from heedful._backends.common.kernels.kv_source import KVSource, count_queries, find_item, live_keys
from heedful._backends.common.kernels.overlap import prefetch, wait_for_previous_kernel
from heedful._backends.common.kernels.partials import (
    Output,
    Partials,
    merge_if_last,
    poison,
    store_result,
    store_split,
)
from heedful._backends.common.kernels.scores import Scoring
from heedful._backends.common.kernels.splits import (
    LEAST_COST,
    Share,
    count_row_tiles,
    deal,
    deal_step,
    tile_cost,
)
from heedful._backends.common.kernels.tile_scores import Tile
from heedful._backends.common.kernels.tiles import Sequence
from heedful._backends.common.kernels.visibility import Mask
from heedful._runtime.records import record


@record
class Ranges(NamedTuple):
    """They count to CONFIG's scan, block_m, merge_rows and out.block, in the kernel's layouts."""

    scan: tl.tensor
    rows: tl.tensor
    merge_rows: tl.tensor
    dims: tl.tensor


@record
class Cut(NamedTuple):
    """A tile among the steps of all programs."""

    index: tl.tensor  # within its sequence
    start: tl.tensor
    cost: tl.tensor
    used: tl.tensor  # those of its steps that share its keys


@triton.jit
def serve_tiles(
    q, k, v, store, masks, scores, out, lse, partials, semaphores, scalars, most_left, ranges,
    ATTEND: tl.constexpr, CONFIG: tl.constexpr,
):  # fmt: skip
    """`ATTEND` returns a tile's `Sums` over a share of keys, and whether a page was missing.

    A tile with up to `most_left` splits is left for `split_merge` to finish.
    """
    M: tl.constexpr = CONFIG.block_m
    source = KVSource(k, v, *store, *scalars.source)
    mask, scoring = Mask(*masks, *scalars.mask), Scoring(*scores, *scalars.scoring)
    q_len = scalars.q_len
    output = Output(
        out, scalars.out_strides, lse, scoring.sinks, scoring.softmax_scale, q_len, ranges.dims
    )
    row_tiles = (q_len * CONFIG.group + M - 1) // M if CONFIG.many_tiles else 1
    tiles = row_tiles * CONFIG.kv_heads

    # Lengths, table and keys are three reads in a row, so the second starts early on a guess. L2
    # never holds a stale value, and may fetch it before the previous kernel has ended.
    if source.page_table is not None and CONFIG.prefetch:
        entries = _likely_entries(source, tiles, scalars.dealing, ranges.scan, CONFIG.page)
        prefetch(entries, "L2")
    if source.centres is not None and CONFIG.prefetch:
        _prefetch_centres(source, scalars.batch, row_tiles, scalars.dealing, ranges.scan, CONFIG)
    wait_for_previous_kernel(CONFIG.overlaps)
    if source.page_table is not None and CONFIG.prefetch:
        prefetch(entries, "L1")
    if CONFIG.packed:
        dealt = deal_step(source, scalars.batch, scalars.dealing, ranges.scan, CONFIG)
    else:
        dealt = deal(source, scalars.batch, tiles, scalars.dealing, ranges.scan)
    batch, begins = dealt.batch, dealt.begins
    step = tl.program_id(0) * dealt.quota
    stop = tl.minimum(step + dealt.quota, dealt.steps)
    while step < stop:
        if CONFIG.packed:
            while count_row_tiles(source, batch, True, CONFIG) == 0:
                batch += 1
            row_tiles = count_row_tiles(source, batch, True, CONFIG)
            tiles = row_tiles * CONFIG.kv_heads
        k_start, k_len = live_keys(source, batch, True)
        count = count_queries(source.counts, batch, q_len)
        if CONFIG.packed:
            q_start = tl.load(source.token_starts + batch).to(tl.int32)
            sequence = Sequence(batch, q_start, count, k_start, k_len)
        else:
            sequence = Sequence(batch, 0, count, k_start, k_len)
        cut = find_cut(dealt, begins, step, k_len, scalars.dealing)
        index, tile_start, cost, used = cut
        # The last rows see the most keys, so they go first.
        first_row = (row_tiles - 1 - index % row_tiles) * M
        kv_head = index // row_tiles
        share = Share(step - tile_start, tl.minimum(stop - tile_start, cost), used)
        tile = Tile(sequence, find_item(source, batch), kv_head, first_row)
        faulty = is_faulty(source, batch, q_len)
        sums, lacks_page = ATTEND(q, scalars.q_strides, source, mask, scoring, tile, share, CONFIG)
        sums = poison(sums, faulty | lacks_page)

        room, first, splits, slot = find_room(partials, dealt, cut, q_len, CONFIG)
        own = tl.program_id(0) - first
        if own < splits:
            if (splits > 1) | CONFIG.keeps_partials:
                store_split(room, own, ranges.rows, ranges.dims, sums, CONFIG)
            if splits == 1:
                store_result(output, tile, ranges.rows, sums, CONFIG)
            elif splits > most_left:
                merge_if_last(
                    output, tile, room, own, splits, semaphores + slot, ranges.merge_rows, CONFIG
                )

        step = tile_start + cost
        if index == tiles - 1:
            batch += 1
            begins = step


@triton.jit
def find_cut(dealt, begins, step, k_len, dealing):
    """The tile that holds `step`, of a sequence that `begins` at an earlier step."""
    steps = tile_cost(k_len, dealing.reach)
    cost = tl.where(dealt.splits > 0, dealt.splits, steps)
    is_settled = (dealing.splits > 0) & (dealing.even_splits > 0)
    used = tl.where(is_settled, tl.minimum(steps // LEAST_COST, cost), cost)
    index = (step - begins) // cost
    return Cut(index, begins + index * cost, cost, used)


@triton.jit
def find_room(partials, dealt, cut, q_len, CONFIG: tl.constexpr):
    """A tile's `Partials`, its first program, its number of splits, and the slot of the first."""
    first = cut.start
    splits = cut.used
    if dealt.splits == 0:
        first = cut.start // dealt.quota
        splits = (cut.start + cut.cost - 1) // dealt.quota - first + 1
    # A program may end one tile and start another, so ragged tiles take twice the slots.
    slot = tl.where(dealt.splits > 0, first, 2 * first)
    rows = tl.minimum(q_len * CONFIG.group, CONFIG.block_m)
    room = Partials(partials + slot.to(tl.int64) * rows * CONFIG.partial_width, rows)
    return room, first, splits, slot


@triton.jit
def _prefetch_centres(source, batch_size, row_tiles, dealing, scan, CONFIG: tl.constexpr):
    """What this program reads of them if all rows are alike: a first split has the exact keys."""
    DIM: tl.constexpr = CONFIG.q.width
    splits = tl.maximum(dealing.even_splits, 1)
    head = tl.minimum(tl.program_id(0) // (splits * row_tiles), batch_size * CONFIG.kv_heads - 1)
    table = source.centres + head.to(tl.int64) * ((EXACT_KEYS + 1) * DIM)
    lines = scan % 32 * 64  # of 128 bytes
    prefetch(table + EXACT_KEYS * DIM + tl.minimum(lines, DIM - 1), "L2")
    if tl.program_id(0) % splits == 0:
        prefetch(table + tl.minimum(lines, EXACT_KEYS * DIM), "L2")


@triton.jit
def _likely_entries(source, tiles, dealing, scan, PAGE: tl.constexpr):
    """The page numbers that this program reads first if all rows are full."""
    width = tl.cdiv(source.capacity, PAGE)
    splits = tl.maximum(dealing.even_splits, 1)
    row = tl.minimum(tl.program_id(0) // (splits * tiles), source.item_count - 1)
    first = tl.program_id(0) % splits * tl.cdiv(width, splits)
    return source.page_table + row * source.table_stride + tl.minimum(first + scan % 32, width - 1)
