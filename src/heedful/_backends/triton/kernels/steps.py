"""Screening a packed step on the device. `_spec.steps` has the rule, in PyTorch."""

import triton
import triton.language as tl

from heedful._backends.common.kernels.boundaries import CHUNK, screen_boundaries
from heedful._backends.common.kernels.overlap import wait_for_previous_kernel

LOST = tl.constexpr(-1)  # in place of a row's count of new tokens


@triton.jit
def screen_step(
    given, rows, boundaries, marks, row_counts, row_starts, owners, sizes, OVERLAPS: tl.constexpr
):
    """One program. `marks` comes out negative for faulty sequences, and the rest as in `Store`."""
    batch_size, side = sizes.batch, sizes.side
    screen_boundaries(given, given, boundaries, marks, batch_size, side, side, OVERLAPS)
    chunk = tl.arange(0, CHUNK)
    for first in range(0, sizes.row_count, CHUNK):
        tl.store(row_counts + first + chunk, 0, first + chunk < sizes.row_count)
        tl.store(row_starts + first + chunk, 0, first + chunk < sizes.row_count)

    # Each sequence signs its row. One that then finds another's name there marks the row as lost.
    tl.debug_barrier()
    for first in range(0, batch_size, CHUNK):
        row, has_row, _count, _faulty = _read(rows, boundaries, marks, first + chunk, sizes)
        tl.store(row_starts + row, first + chunk, has_row)
    tl.debug_barrier()
    for first in range(0, batch_size, CHUNK):
        row, has_row, _count, _faulty = _read(rows, boundaries, marks, first + chunk, sizes)
        name = tl.load(row_starts + row, has_row)
        tl.store(row_counts + row, LOST, has_row & (name != first + chunk))
    tl.debug_barrier()
    for first in range(0, batch_size, CHUNK):
        row, has_row, count, faulty = _read(rows, boundaries, marks, first + chunk, sizes)
        faulty |= tl.load(row_counts + row, has_row, other=0) == LOST
        start = tl.load(boundaries + first + chunk, has_row)
        tl.store(marks + first + chunk, -1, faulty)
        tl.store(row_counts + row, tl.where(faulty, LOST, count), has_row)
        tl.store(row_starts + row, tl.where(faulty, 0, start), has_row)

    tl.debug_barrier()
    for first in range(0, side.tokens, CHUNK):
        sequences = _sequences_of(first + chunk, boundaries, batch_size)
        row, has_row, _count, faulty = _read(rows, boundaries, marks, sequences, sizes)
        owner = tl.where(has_row & ~faulty, row, -1)
        tl.store(owners + first + chunk, owner, first + chunk < side.tokens)


@triton.jit
def gather_books(
    rows, boundaries, marks, row_lengths, row_overflowed, lengths, overflowed, items, counts, sizes,
    OVERLAPS: tl.constexpr,
):  # fmt: skip
    """From the cache's books, by row, to those of the step's sequences."""
    sequences = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    real = sequences < sizes.batch
    wait_for_previous_kernel(OVERLAPS)
    row, has_row, count, faulty = _read(rows, boundaries, marks, sequences, sizes)
    tl.store(lengths + sequences, tl.load(row_lengths + row, has_row & ~faulty, other=0), real)
    lost = tl.load(row_overflowed + row, has_row, other=0) != 0
    tl.store(overflowed + sequences, lost | faulty, real)
    tl.store(items + sequences, row, real)
    tl.store(counts + sequences, count, real)


@triton.jit
def _read(rows, boundaries, marks, sequences, sizes):
    """Sequences out of range count as idle. Those without a row get row 0."""
    real = (sequences >= 0) & (sequences < sizes.batch)
    count = tl.load(boundaries + sequences + 1, real, other=0)
    count -= tl.load(boundaries + sequences, real, other=0)
    faulty = tl.load(marks + sequences, real, other=0) < 0
    row = tl.load(rows + sequences, real, other=0)
    is_active, in_range = (count > 0) | faulty, (row >= 0) & (row < sizes.row_count)
    has_row = is_active & in_range
    return tl.where(has_row, row, 0).to(tl.int32), has_row, count, faulty | (is_active & ~in_range)


@triton.jit
def _sequences_of(tokens, boundaries, batch_size):
    """Of the last boundary at or before each token, or -1 before the first."""
    low = tokens * 0 - 1
    stride = 1
    while 2 * stride <= batch_size + 1:
        stride *= 2
    while stride > 0:
        exists = low + stride <= batch_size
        reached = exists & (tl.load(boundaries + low + stride, exists, other=0) <= tokens)
        low = tl.where(reached, low + stride, low)
        stride //= 2
    return low
