"""`_spec.steps` in one launch for each call, where PyTorch's operations would take dozens."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from heedful._backends.base import StepPlan
from heedful._backends.common import layouts
from heedful._backends.common.layouts import FLAGS, INDEX
from heedful._backends.common.records import Side
from heedful._runtime.launcher import Kernel, Launch
from heedful._runtime.memory import empty
from heedful._runtime.shapes import cdiv
from heedful._spec.kv_source import Store
from heedful._spec.problem import Problem

WARPS = 8


class StepSizes(NamedTuple):
    batch: int
    row_count: int
    side: Side


class Found(NamedTuple):
    boundaries: Any
    marks: Any
    row_counts: Any
    row_starts: Any


class Books(NamedTuple):
    """The cache's, by row, and then the step's, by sequence."""

    row_lengths: Any = None
    row_overflowed: Any = None
    lengths: Any = None
    overflowed: Any = None
    items: Any = None
    counts: Any = None


class LaunchedStep(NamedTuple):
    given: Tensor
    rows: Tensor | None
    found: Found
    sizes: StepSizes
    find_owners: Launch
    gather_books: Launch

    def for_append(self, store: Store) -> Store:
        owners = empty(self.given, torch.int32, (self.sizes.side.tokens,))
        self.find_owners(self.given, self.rows, self.found, owners, Books())
        counts, starts = self.found.row_counts, self.found.row_starts
        return store._replace(counts=counts, token_starts=starts, owners=owners)

    def for_attention(self, store: Store) -> Store:
        assert store.lengths is not None and store.overflowed is not None
        dtypes = store.lengths.dtype, torch.bool, torch.int32, torch.int32
        by_sequence = (empty(self.given, dtype, (self.sizes.batch,)) for dtype in dtypes)
        books = Books(store.lengths, store.overflowed, *by_sequence)
        self.gather_books(self.given, self.rows, self.found, None, books)
        return store._replace(
            lengths=books.lengths,
            overflowed=books.overflowed,
            items=books.items,
            counts=books.counts,
            token_starts=self.found.boundaries,
        )


def plan(problem: Problem, row_count: int) -> StepPlan:
    from heedful._backends.common.kernels.boundaries import CHUNK

    batch, tokens = problem.batch, problem.tensors.q.shape[2]
    sizes = StepSizes(batch, row_count, Side(tokens, min(problem.q_len, tokens)))
    arguments = {"sizes": sizes, "OVERLAPS": layouts.overlaps_launches(problem)}
    options = layouts.launch_options(problem, WARPS)
    find_owners, gather_books = (
        Launch(_kernel(), problem.device, programs, arguments, options)
        for programs in (max(cdiv(tokens, CHUNK.value), 1), 1)
    )
    lengths = batch + 1, batch + 1, row_count, row_count

    def run(given: Tensor, rows: Tensor | None) -> LaunchedStep:
        found = Found._make(empty(given, torch.int32, (length,)) for length in lengths)
        rows = None if rows is None else rows.contiguous()
        return LaunchedStep(given.contiguous(), rows, found, sizes, find_owners, gather_books)

    return run


@functools.cache
def _kernel() -> Kernel:
    from heedful._backends.triton.kernels.steps import screen_step

    found, books = Found(*[INDEX] * 4), Books(INDEX, FLAGS, INDEX, FLAGS, INDEX, INDEX)
    return Kernel(
        screen_step,
        {"given": INDEX, "rows": INDEX, "found": found, "owners": INDEX, "books": books},
    )
