"""Split-K attention in two launches: one stores each tile's splits, and the other merges them.

Each KV head has one tile of ROWS rows, which is cut into SPLITS splits.
"""

import triton
import triton.language as tl

from heedful._backends.common.kernels.faults import is_faulty
from heedful._backends.common.kernels.kv_source import KVSource, count_queries, find_item, live_keys
from heedful._backends.common.kernels.partials import (
    Output,
    Partials,
    Sums,
    load_split,
    poison,
    store_result,
    store_split,
)
from heedful._backends.common.kernels.scores import Scoring
from heedful._backends.common.kernels.softmax import LOG2_E, anchor_of
from heedful._backends.common.kernels.splits import Share
from heedful._backends.common.kernels.tile_scores import Tile
from heedful._backends.common.kernels.tiles import Sequence
from heedful._backends.common.kernels.visibility import Mask
from heedful._backends.triton.kernels.decode import attend_tile


@triton.jit
def attend_part(
    q, k, v, store, masks, scores, partials, scalars,
    CONFIG: tl.constexpr, ROWS: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    source = KVSource(k, v, *store, *scalars.source)
    mask, scoring = Mask(*masks, *scalars.mask), Scoring(*scores, *scalars.scoring)
    index, split = tl.program_id(0) // SPLITS, tl.program_id(0) % SPLITS
    batch = index // CONFIG.kv_heads
    k_start, k_len = live_keys(source, batch, True)
    q_len = count_queries(source.counts, batch, scalars.q_len)
    sequence = Sequence(batch, 0, q_len, k_start, k_len)
    tile = Tile(sequence, find_item(source, batch), index % CONFIG.kv_heads, 0)
    share = Share(split, split + 1, SPLITS)
    sums, lacks_page = attend_tile(q, scalars.q_strides, source, mask, scoring, tile, share, CONFIG)
    sums = poison(sums, is_faulty(source, batch, scalars.q_len) | lacks_page)
    rows, dims = tl.arange(0, CONFIG.block_m), tl.arange(0, CONFIG.out.block)
    store_split(Partials(partials, ROWS), tl.program_id(0), rows, dims, sums, CONFIG)


@triton.jit
def merge_parts(
    partials, out, lse, sinks, counts, q_len, softmax_scale, out_strides,
    CONFIG: tl.constexpr, ROWS: tl.constexpr, SPLITS: tl.constexpr, BLOCK_SPLITS: tl.constexpr,
):  # fmt: skip
    """One program for each row."""
    index, row = tl.program_id(0) // ROWS, tl.program_id(0) % ROWS
    splits, dims = tl.arange(0, BLOCK_SPLITS), tl.arange(0, CONFIG.out.block)
    pointers = partials + ((index * SPLITS + splits) * ROWS + row) * CONFIG.partial_width
    by_split = load_split(pointers, splits < SPLITS, dims)
    row_max = tl.max(by_split.row_max, 0, keep_dims=True)
    weights = tl.exp2((by_split.row_max - anchor_of(row_max)) * (softmax_scale * LOG2_E))
    accumulator = tl.sum(by_split.accumulator * weights[:, None], 0, keep_dims=True)
    sums = Sums(accumulator, row_max, tl.sum(by_split.row_sum * weights, 0, keep_dims=True))

    batch = index // CONFIG.kv_heads
    sequence = Sequence(batch, 0, count_queries(counts, batch, q_len), 0, 0)
    tile = Tile(sequence, batch, index % CONFIG.kv_heads, 0)
    output = Output(out, out_strides, lse, sinks, softmax_scale, q_len, dims)
    store_result(output, tile, row + tl.arange(0, 1), sums, CONFIG)
