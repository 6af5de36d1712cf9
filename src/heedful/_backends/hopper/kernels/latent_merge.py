"""Merging the latent kernel's splits, in a launch of its own.

A split's sums are as large as a hundred keys, too much for the last program to merge alone. So the
kernel lists the tiles that it has split, after their sums, and all processors share the merging.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from heedful._backends.common.kernels.kv_source import count_queries
from heedful._backends.common.kernels.overlap import wait_for_previous_kernel
from heedful._backends.common.kernels.partials import Output, Partials, Sums, store_result
from heedful._backends.common.kernels.softmax import LOG2_E, anchor_of, softmax_start
from heedful._backends.common.kernels.tile_scores import Tile
from heedful._backends.common.kernels.tiles import Sequence
from heedful._runtime.records import record

ENTRY = tl.constexpr(8)  # words
FEW_SPLITS = tl.constexpr(16)


@record
class Merge(NamedTuple):
    splits: tl.tensor
    slot: tl.tensor  # of the first
    batch: tl.tensor
    kv_head: tl.tensor
    first_row: tl.tensor


@triton.jit
def list_merge(partials, merges, entry, merge):
    if merges.entries > 0:
        words = _words_of(partials, merges, entry)
        for index in tl.static_range(len(merge)):
            tl.store(words + index, merge[index])


@triton.jit
def _words_of(partials, merges, entry):
    return (partials + merges.start).to(tl.pointer_type(tl.int32)) + entry * ENTRY


@triton.jit
def merge_latent(
    counts, token_starts, sinks, out, lse, partials, q_len, softmax_scale, out_strides, merges,
    CONFIG: tl.constexpr,
):  # fmt: skip
    wait_for_previous_kernel(CONFIG.overlaps)
    words = _words_of(partials, merges, tl.program_id(0) // merges.programs)
    splits, slot, batch = tl.load(words), tl.load(words + 1), tl.load(words + 2)
    kv_head, first_row = tl.load(words + 3), tl.load(words + 4)
    if splits > 1:
        q_start = tl.load(token_starts + batch).to(tl.int32) if CONFIG.packed else 0
        sequence = Sequence(batch, q_start, count_queries(counts, batch, q_len), 0, 0)
        tile, live_rows = (
            Tile(sequence, batch, kv_head, first_row),
            tl.minimum(q_len * CONFIG.group, CONFIG.block_m),
        )
        room = Partials(partials + slot.to(tl.int64) * live_rows * CONFIG.partial_width, live_rows)
        output = Output(out, out_strides, lse, sinks, softmax_scale, q_len, 0)
        if splits <= FEW_SPLITS:
            _merge_pieces(
                output, tile, room, splits, merges, 4, CONFIG.merge_rows, CONFIG.out.block, CONFIG
            )
        else:
            _merge_pieces(output, tile, room, splits, merges, 64, 1, 128, CONFIG)


@triton.jit
def _merge_pieces(
    output, tile, room, splits, merges,
    SPLITS: tl.constexpr, ROWS: tl.constexpr, DIMS: tl.constexpr, CONFIG: tl.constexpr,
):  # fmt: skip
    """A tile's programs take its pieces in turn. A step waits for L2, so it reads many splits."""
    WIDTH: tl.constexpr = CONFIG.out.block
    gain, pieces = output.softmax_scale * LOG2_E, tl.cdiv(room.rows, ROWS) * (WIDTH // DIMS)
    for piece in range(tl.program_id(0) % merges.programs, pieces, merges.programs):
        rows = piece // (WIDTH // DIMS) * ROWS + tl.arange(0, ROWS)
        dims = piece % (WIDTH // DIMS) * DIMS + tl.arange(0, DIMS)
        row_max, row_sum = softmax_start(rows)
        accumulator = tl.zeros([ROWS, DIMS], tl.float32)
        for first in range(0, splits, SPLITS):
            own = (first + tl.arange(0, SPLITS))[:, None]
            exists = (own < splits) & (rows < room.rows)[None, :]
            starts = room.start + (own * room.rows + rows[None, :]) * CONFIG.partial_width
            parts = tl.load(starts[:, :, None] + dims[None, None, :], exists[:, :, None], 0.0)
            maxima = tl.load(starts + WIDTH, exists, float("-inf"))
            part_sums = tl.load(starts + WIDTH + 1, exists, 0.0)
            old_max, row_max = row_max, tl.maximum(row_max, tl.max(maxima, 0))
            decay = tl.exp2((old_max - anchor_of(row_max)) * gain)
            weights = tl.exp2((maxima - anchor_of(row_max)[None, :]) * gain)
            row_sum = row_sum * decay + tl.sum(part_sums * weights, 0)
            accumulator = accumulator * decay[:, None] + tl.sum(parts * weights[:, :, None], 0)
        own_output = Output(
            output.out,
            output.strides,
            output.lse,
            output.sinks,
            output.softmax_scale,
            output.q_len,
            dims,
        )
        store_result(own_output, tile, rows, Sums(accumulator, row_max, row_sum), CONFIG)
