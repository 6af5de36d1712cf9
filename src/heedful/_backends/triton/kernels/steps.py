"""Screening a packed step on the device. `_spec.steps` has the rule, in PyTorch."""

import triton
import triton.language as tl

from heedful._backends.common.kernels.boundaries import CHUNK, screen_boundaries
from heedful._backends.common.kernels.overlap import prefetch, wait_for_previous_kernel

LOST = tl.constexpr(-1)  # in place of a row's count of new tokens
FEW = tl.constexpr(256)  # sequences, which are screened in registers


@triton.jit
def screen_step(given, rows, found, owners, books, sizes, OVERLAPS: tl.constexpr):
    """For an append it finds the `owners`, a chunk in each program. For attention, the `books`."""
    wait_for_previous_kernel(OVERLAPS)
    sequences = tl.arange(0, FEW)
    real = sequences < sizes.batch
    start = tl.load(given + tl.minimum(sequences, sizes.batch))
    stop = tl.load(given + tl.minimum(sequences + 1, sizes.batch))
    named = _row_of(rows, sequences, real, 0)
    if owners is None and OVERLAPS:
        likely = tl.minimum(tl.maximum(named, 0), sizes.row_count - 1)
        prefetch(books.row_lengths + likely, "L1")
        prefetch(books.row_overflowed + likely, "L1")
    if _is_sound(given, rows, start, stop, named, sizes):
        count = (stop - start).to(tl.int32)
        row = tl.where(count > 0, named, 0).to(tl.int32)
        if tl.program_id(0) == 0:
            tl.store(found.boundaries + sequences, start, sequences <= sizes.batch)
        if owners is None:
            _gather(books, sequences, real, row, count > 0, count, count < 0)
        else:
            tokens = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
            theirs = _sequences_of(tokens, given, sizes.batch)
            owner = _row_of(rows, theirs, (theirs >= 0) & (theirs < sizes.batch), -1)
            tl.store(owners + tokens, owner, tokens < sizes.side.tokens)
            if tl.program_id(0) == 0:
                _clear_rows(found, sizes)
                tl.store(found.row_counts + row, count, count > 0)
                tl.store(found.row_starts + row, start, count > 0)
    elif tl.program_id(0) == 0:
        _screen_any(given, rows, found, owners, books, sizes)


@triton.jit
def _is_sound(given, rows, start, stop, row, sizes):
    """Whether the sequences are few, and none is faulty."""
    side, is_active = sizes.side, stop > start
    wrong = (start < 0) | (stop < start) | (stop > side.tokens) | (stop - start > side.longest)
    wrong |= is_active & ((row < 0) | (row >= sizes.row_count))
    if rows is not None:
        uses = tl.zeros([FEW], tl.int32)
        for first in range(0, tl.where(sizes.batch < FEW, sizes.batch, 0), 32):
            others = tl.minimum(first + tl.arange(0, 32), sizes.batch)
            stops = tl.load(given + tl.minimum(others + 1, sizes.batch))
            theirs = tl.load(rows + others, others < sizes.batch).to(tl.int32)
            theirs = tl.where(stops > tl.load(given + others), theirs, -1)
            uses += tl.sum((theirs[:, None] == row.to(tl.int32)[None, :]).to(tl.int32), 0)
        wrong |= is_active & (uses > 1)
    return (tl.max(wrong.to(tl.int32)) == 0) & (sizes.batch < FEW)


@triton.jit
def _screen_any(given, rows, found, owners, books, sizes):
    """`marks` comes out negative for faulty sequences, and the rest as in `Store`."""
    boundaries, marks, row_counts, row_starts = found
    batch_size, side = sizes.batch, sizes.side
    screen_boundaries(given, given, boundaries, marks, batch_size, side, side, False)
    chunk = tl.arange(0, CHUNK)
    _clear_rows(found, sizes)

    # Each sequence signs its row. One that then finds another's name there marks the row as lost.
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
    if owners is None:
        for first in range(0, batch_size, CHUNK):
            row, has_row, count, faulty = _read(rows, boundaries, marks, first + chunk, sizes)
            _gather(books, first + chunk, first + chunk < batch_size, row, has_row, count, faulty)
    else:
        for first in range(0, side.tokens, CHUNK):
            sequences = _sequences_of(first + chunk, boundaries, batch_size)
            row, has_row, _count, faulty = _read(rows, boundaries, marks, sequences, sizes)
            owner = tl.where(has_row & ~faulty, row, -1)
            tl.store(owners + first + chunk, owner, first + chunk < side.tokens)


@triton.jit
def _clear_rows(found, sizes):
    chunk = tl.arange(0, CHUNK)
    for first in range(0, sizes.row_count, CHUNK):
        tl.store(found.row_counts + first + chunk, 0, first + chunk < sizes.row_count)
        tl.store(found.row_starts + first + chunk, 0, first + chunk < sizes.row_count)
    tl.debug_barrier()


@triton.jit
def _gather(books, sequences, real, row, has_row, count, faulty):
    """From the cache's books, by row, to those of the step's sequences."""
    length = tl.load(books.row_lengths + row, has_row & ~faulty, other=0)
    lost = tl.load(books.row_overflowed + row, has_row, other=0) != 0
    tl.store(books.lengths + sequences, length, real)
    tl.store(books.overflowed + sequences, lost | faulty, real)
    tl.store(books.items + sequences, row, real)
    tl.store(books.counts + sequences, count, real)


@triton.jit
def _row_of(rows, sequences, wanted, other):
    if rows is None:
        return tl.where(wanted, sequences, other)
    else:
        return tl.load(rows + sequences, wanted, other=other)


@triton.jit
def _read(rows, boundaries, marks, sequences, sizes):
    """Sequences out of range count as idle. Those without a row get row 0."""
    real = (sequences >= 0) & (sequences < sizes.batch)
    count = tl.load(boundaries + sequences + 1, real, other=0)
    count -= tl.load(boundaries + sequences, real, other=0)
    faulty = tl.load(marks + sequences, real, other=0) < 0
    row = _row_of(rows, sequences, real, 0)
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
