"""Merging the latent kernel's splits, in a launch of its own.

A split's sums are as large as a hundred keys, too much for the last program to merge alone. So the
kernel lists the tiles that it has split, after their sums, and all processors share the merging.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from heedful._backends.common.kernels.kv_source import count_queries
from heedful._backends.common.kernels.overlap import wait_for_previous_kernel
from heedful._backends.common.kernels.partials import Output, Partials, _merge, store_result
from heedful._backends.common.kernels.tile_scores import Tile
from heedful._backends.common.kernels.tiles import Sequence
from heedful._runtime.records import record

ENTRY = tl.constexpr(8)  # words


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
    live_rows = tl.minimum(q_len * CONFIG.group, CONFIG.block_m)
    parts = tl.cdiv(live_rows, CONFIG.merge_rows)
    wait_for_previous_kernel(CONFIG.overlaps)
    words = _words_of(partials, merges, tl.program_id(0) // parts)
    splits, slot, batch = tl.load(words), tl.load(words + 1), tl.load(words + 2)
    kv_head, first_row = tl.load(words + 3), tl.load(words + 4)
    start = tl.program_id(0) % parts * CONFIG.merge_rows
    if splits > 1:
        q_start = tl.load(token_starts + batch).to(tl.int32) if CONFIG.packed else 0
        sequence = Sequence(batch, q_start, count_queries(counts, batch, q_len), 0, 0)
        dims, rows = tl.arange(0, CONFIG.out.block), start + tl.arange(0, CONFIG.merge_rows)
        output = Output(out, out_strides, lse, sinks, softmax_scale, q_len, dims)
        room = Partials(partials + slot.to(tl.int64) * live_rows * CONFIG.partial_width, live_rows)
        sums = _merge(output, room, 0, splits, 1, rows, CONFIG)
        store_result(output, Tile(sequence, batch, kv_head, first_row), rows, sums, CONFIG)
