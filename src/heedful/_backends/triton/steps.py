"""`_spec.steps` in two launches, where PyTorch's operations would take dozens."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from heedful._backends.base import StepPlan
from heedful._backends.common import layouts
from heedful._backends.common.layouts import FLAGS, INDEX
from heedful._backends.common.records import Side
from heedful._runtime.launcher import Kernel, Launch
from heedful._runtime.shapes import cdiv
from heedful._spec.kv_source import Store
from heedful._spec.problem import Problem

WARPS = 8


class StepSizes(NamedTuple):
    batch: int
    row_count: int
    side: Side


class LaunchedStep(NamedTuple):
    rows: Tensor  # as they were given
    boundaries: Tensor
    marks: Tensor
    row_counts: Tensor
    row_starts: Tensor
    owners: Tensor
    gather: Launch

    def for_append(self, store: Store) -> Store:
        counts, starts = self.row_counts, self.row_starts
        return store._replace(counts=counts, token_starts=starts, owners=self.owners)

    def for_attention(self, store: Store) -> Store:
        assert store.lengths is not None and store.overflowed is not None
        by_row, batch = (store.lengths, store.overflowed), self.rows.shape
        lengths, overflowed, items, counts = books = [
            x.new_empty(batch) for x in (*by_row, self.marks, self.marks)
        ]
        self.gather(self.rows, self.boundaries, self.marks, *by_row, *books)
        return store._replace(
            lengths=lengths,
            overflowed=overflowed,
            items=items,
            counts=counts,
            token_starts=self.boundaries,
        )


def plan(problem: Problem, row_count: int) -> StepPlan:
    from heedful._backends.common.kernels.boundaries import CHUNK

    batch, tokens = problem.batch, problem.tensors.q.shape[2]
    sizes = StepSizes(batch, row_count, Side(tokens, min(problem.q_len, tokens)))
    arguments = {"sizes": sizes, "OVERLAPS": layouts.overlaps_launches(problem)}
    screen, gather = (
        Launch(kernel, problem.device, programs, arguments, layouts.launch_options(problem, WARPS))
        for kernel, programs in zip(_kernels(), (1, cdiv(batch, CHUNK.value)), strict=True)
    )
    lengths = batch + 1, batch + 1, row_count, row_count, tokens

    def run(given: Tensor, rows: Tensor) -> LaunchedStep:
        rows, found = rows.contiguous(), [given.new_empty(n, dtype=torch.int32) for n in lengths]
        screen(given.contiguous(), rows, *found)
        return LaunchedStep._make((rows, *found, gather))

    return run


@functools.cache
def _kernels() -> tuple[Kernel, Kernel]:
    from heedful._backends.triton.kernels.steps import gather_books, screen_step

    screened = dict.fromkeys(("rows", "boundaries", "marks"), INDEX)
    for_append = dict.fromkeys(("row_counts", "row_starts", "owners"), INDEX)
    by_row = {"row_lengths": INDEX, "row_overflowed": FLAGS}
    by_sequence = {"lengths": INDEX, "overflowed": FLAGS, "items": INDEX, "counts": INDEX}
    return (
        Kernel(screen_step, {"given": INDEX, **screened, **for_append}),
        Kernel(gather_books, {**screened, **by_row, **by_sequence}),
    )
