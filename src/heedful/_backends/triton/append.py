"""Plans for adding tokens to a cache."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from heedful._backends.base import AppendPlan
from heedful._backends.common import layouts
from heedful._backends.common.kv_source import (
    SOURCE,
    Form,
    SourceScalars,
    block_of,
    cache_of,
    describe_source,
)
from heedful._backends.common.layouts import Layout, OuterStrides
from heedful._backends.triton import rows
from heedful._cache.formats import FORMATS, Range, range_of
from heedful._runtime.choosing import plan_tuned
from heedful._runtime.gpu import gpu_of
from heedful._runtime.launcher import Kernel, Launch, Operand
from heedful._runtime.semaphores import workspace_source
from heedful._runtime.shapes import cdiv, is_traced, power_of_two_from, surely
from heedful._runtime.tuning.keys import describe_rows
from heedful._runtime.tuning.space import Space
from heedful._spec.kv_source import RECEIPT_COLUMNS, Addition, Store
from heedful._spec.options import FLOATS
from heedful._spec.problem import Problem

WARPS = 4
BOOKED = 256  # sequences whose books a program reads at once
MOST_STEP_WARPS = 8
STEP_ENTRIES = 4096  # the most of a program
QUANTIZED_STEP_ENTRIES = 1024  # since a step waits for the slowest thread
PROMPT_ENTRIES = 1024  # of a program
QUANTIZED_PROMPT_ENTRIES = 4096  # so that few threads share a row, and the work on its scales


@dataclass(frozen=True)
class Side:
    source: Layout
    form: Form
    range: Range | None
    vectors: int  # of a row, that one thread quantizes
    converts_fp8: bool  # with the GPU's own instruction


@dataclass(frozen=True)
class Config:
    keys: Side
    values: Side
    page: int | None
    rows: int
    booked: int | None  # sequences whose books each program reads, if it finds its own room
    overlaps: bool


class Scalars(NamedTuple):
    batch: int
    heads: int
    tokens: int
    k_strides: OuterStrides  # of the new ones
    v_strides: OuterStrides
    source: SourceScalars


def plan(problem: Problem, new: Addition) -> AppendPlan:
    _, reading = cache_of(problem)
    quantized = any(name for name, _ in reading.sides)
    width = max(block_of(dim, name) for name, dim in reading.sides)
    if _count_booked(problem, new):
        space = _step_space(problem, width, QUANTIZED_STEP_ENTRIES if quantized else STEP_ENTRIES)
    else:
        entries = QUANTIZED_PROMPT_ENTRIES if quantized else PROMPT_ENTRIES
        space = rows.pointwise_space(problem, width, entries)
    plan_with = functools.partial(_plan_with, problem, new)
    return plan_tuned("write_rows", problem, space, plan_with, lambda: describe_rows(problem))


def _count_booked(problem: Problem, new: Addition) -> int | None:
    """None unless `write_rows` may find room itself."""
    store, _ = cache_of(problem)
    if store.overflowed is None or problem.is_step:
        return None
    if is_traced(new.k) and not (new.free is None and surely(problem.q_len == 1)):
        return None
    if problem.q_len > rows.MOST_STEP_TOKENS:
        return None
    if new.free is None:
        return 1
    return power_of_two_from(problem.batch, 1) if problem.batch <= BOOKED else None


def _step_space(problem: Problem, width: int, most_entries: int) -> Space[rows.Config]:
    """All heads of a token in one program if they fit, which then needs no semaphore."""
    gpu, heads = gpu_of(problem), power_of_two_from(problem.heads, 1)
    by_warp = max(rows.STEP_ENTRIES // width, 1)
    height = max(min(heads, most_entries // width), by_warp)
    if gpu.vendor == "interpreter":
        height = heads * rows.MOST_STEP_TOKENS
    warps = min(max(height // by_warp, 1), MOST_STEP_WARPS)
    return rows.space_around(gpu, rows.Config(height, warps, width), width)


def _describe_side(
    problem: Problem, x: Tensor, name: str | None, form: Form, chosen: rows.Config
) -> tuple[Side, OuterStrides]:
    gpu, block = gpu_of(problem), block_of(x.shape[3], name)
    layout, strides = layouts.describe_tensor(x, block)
    bounds = None if name is None else range_of(FORMATS[name], x.dtype)
    entries = min(chosen.rows * block // (chosen.warps * gpu.wave), block)  # of a thread
    in_vectors = strides.dim is None and layout.align * x.itemsize == 16
    vectors = max(entries // layout.align, 1) if name is not None and in_vectors else 1
    converts = form.code == "fp8" and gpu.vendor == "nvidia" and gpu.capability >= (8, 9)
    return Side(layout, form, bounds, vectors, converts), strides


def _plan_with(problem: Problem, new: Addition, chosen: rows.Config) -> AppendPlan:
    (store, reading), source = cache_of(problem), describe_source(problem)
    keys, k_strides = _describe_side(problem, new.k, reading.k_format, source.keys, chosen)
    values, v_strides = _describe_side(problem, new.v, reading.v_format, source.values, chosen)
    booked, overlaps = _count_booked(problem, new), layouts.overlaps_launches(problem)
    batch, device, own_rows = problem.batch, problem.device, problem.heads * problem.q_len
    # A traced launch has no semaphores to keep, so each sequence must be one program's.
    if is_traced(new.k) and booked and problem.heads > chosen.rows:
        booked = None
    scalars = Scalars(batch, problem.heads, problem.q_len, k_strides, v_strides, source.scalars)
    config = Config(keys, values, source.page, chosen.rows, booked, overlaps)
    arguments = {"scalars": scalars, "CONFIG": config}
    all_rows = own_rows if problem.is_step else batch * own_rows
    programs = batch * cdiv(own_rows, chosen.rows) if booked else cdiv(all_rows, chosen.rows)
    reserving, writing = _kernels()
    write = Launch(writing, device, programs, arguments, chosen.options(problem))

    def with_receipts(new: Addition) -> Addition:
        """For a call that will not be undone."""
        receipt = new.k.new_empty(batch, RECEIPT_COLUMNS, dtype=torch.int64)
        return new._replace(receipt=receipt, next_receipt=receipt)

    if store.overflowed is None or store.lengths is None:  # the lengths stay
        return lambda k, v, store, new: write(k, v, store, new, None)

    if booked and is_traced(new.k):
        return lambda k, v, store, new: write(k, v, store, with_receipts(new), None)

    if booked:
        workspace = workspace_source(device, 1, batch)
        # A program that shares its books with no other uses no semaphore, so any int32 stands in.
        is_alone = programs == (batch if new.free is None else 1)
        stands_in = is_alone and store.lengths.dtype == torch.int32

        def run_step(k: Tensor, v: Tensor, store: Store, new: Addition) -> None:
            is_eager = new.receipt is not None
            semaphores = store.lengths if stands_in else workspace(is_eager).semaphores
            write(k, v, store, new if is_eager else with_receipts(new), semaphores)

        return run_step

    constants = {"PAGE": source.page, "BLOCK": BOOKED, "OVERLAPS": overlaps}
    options = layouts.launch_options(problem, WARPS)
    reserve = Launch(reserving, device, 1, arguments | constants, options)

    def run(k: Tensor, v: Tensor, store: Store, new: Addition) -> None:
        operands = k, v, store, with_receipts(new) if new.receipt is None else new
        write.prepare((*operands, None))  # if it cannot be compiled, no length has moved
        reserve(*operands)
        write(*operands, None)

    return run


@functools.cache
def _kernels() -> tuple[Kernel, Kernel]:
    from heedful._backends.triton.kernels.append import write_rows
    from heedful._backends.triton.kernels.room import reserve_slots

    integers = Operand((torch.int32,), (0, 1), contiguous=True, optional=True)
    receipt = Operand((torch.int64,), (2,), contiguous=True, optional=True)
    new: dict[str, Any] = {
        **dict.fromkeys(("k", "v"), Operand(FLOATS, (4,))),
        **dict.fromkeys(("free", "free_count"), integers),
        **dict.fromkeys(("receipt", "next_receipt"), receipt),
    }
    operands = {**SOURCE, "new": Addition(**new)}
    return Kernel(reserve_slots, operands), Kernel(write_rows, operands | {"semaphores": integers})
