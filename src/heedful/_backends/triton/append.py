"""Plans for adding tokens to a cache."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from heedful._backends.base import AppendPlan
from heedful._backends.common import layouts
from heedful._backends.common.layouts import FLAGS, INDEX, PAGE_TABLE, PLACES, ROWS, Form, Layout
from heedful._backends.triton import rows
from heedful._cache.formats import FORMATS, Range, range_of
from heedful._runtime.choosing import plan_tuned
from heedful._runtime.gpu import gpu_of
from heedful._runtime.launcher import Kernel, Launch, Operand, Operands
from heedful._runtime.semaphores import workspace
from heedful._runtime.shapes import cdiv, is_traced, power_of_two_from
from heedful._runtime.tuning.keys import describe_rows
from heedful._runtime.tuning.space import Space
from heedful._spec.kv_source import RECEIPT_COLUMNS, Addition, Store
from heedful._spec.problem import FLOATS, Problem

WARPS = 4
BOOKED = 256  # sequences whose books a program reads at once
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


def plan(problem: Problem, new: Addition) -> AppendPlan:
    assert problem.cache is not None
    sides = problem.cache[1].sides
    quantized = any(name for name, _ in sides)
    width = max(layouts.block_of(dim, name) for name, dim in sides)
    if _count_booked(problem, new):
        space = _step_space(problem, width, QUANTIZED_STEP_ENTRIES if quantized else STEP_ENTRIES)
    else:
        entries = QUANTIZED_PROMPT_ENTRIES if quantized else PROMPT_ENTRIES
        space = rows.pointwise_space(problem, width, entries)
    plan_with = functools.partial(_plan_with, problem, new)
    return plan_tuned("write_rows", problem, space, plan_with, lambda: describe_rows(problem))


def _count_booked(problem: Problem, new: Addition) -> int | None:
    """None unless `write_rows` finds room itself. A traced launch has no semaphores to keep."""
    assert problem.cache is not None
    store, _ = problem.cache
    if store.overflowed is None or is_traced(new.k) or problem.q_len > rows.MOST_STEP_TOKENS:
        return None
    if new.free is None:
        return 1
    return power_of_two_from(problem.batch, 1) if problem.batch <= BOOKED else None


def _step_space(problem: Problem, width: int, most_entries: int) -> Space[rows.Config]:
    """All heads of a token in one program if they fit, which then needs no semaphore."""
    gpu, heads = gpu_of(problem), power_of_two_from(problem.heads, 1)
    height = min(heads, max(most_entries // width, 1))
    if gpu.vendor == "interpreter":
        height = heads * rows.MOST_STEP_TOKENS
    warps = min(height, max(height * width // rows.STEP_ENTRIES, 1), 256 // gpu.wave)
    return rows.space_around(gpu, rows.Config(height, warps, width), width)


def _plan_with(problem: Problem, new: Addition, chosen: rows.Config) -> AppendPlan:
    assert problem.cache is not None
    gpu, (store, reading), (_, k, v) = gpu_of(problem), problem.cache, problem.tensors[:3]
    sides, source_strides, strides = [], [], []
    formats = (reading.k_format, reading.v_format)
    for source, stored, name in zip((new.k, new.v), store.sides(k, v), formats, strict=True):
        block = layouts.block_of(source.shape[3], name)
        layout, own_strides = layouts.describe_tensor(source, block)
        form, stored_strides = layouts.describe_rows(stored, name, block, gpu)
        bounds = None if name is None else range_of(FORMATS[name], source.dtype)
        entries = min(chosen.rows * block // (chosen.warps * gpu.wave), block)  # of a thread
        in_vectors = own_strides[2] is None and layout.align * source.itemsize == 16
        vectors = max(entries // layout.align, 1) if name is not None and in_vectors else 1
        converts = form.code == "fp8" and gpu.vendor == "nvidia" and gpu.capability >= (8, 9)
        sides.append(Side(layout, form, bounds, vectors, converts))
        source_strides.append(own_strides)
        strides.append(stored_strides)
    config = Config(
        sides[0],
        sides[1],
        page=None if store.page_table is None else k.shape[2],
        rows=chosen.rows,
        booked=_count_booked(problem, new),
        overlaps=layouts.overlaps_launches(problem),
    )
    batch, device = problem.batch, problem.device
    arguments = {
        "sizes": (batch, problem.heads, problem.q_len, problem.k_len),
        "tables": layouts.describe_tables(k, store.page_table),
        "strides": (*source_strides, *strides),
        "CONFIG": config,
        "PAGE": config.page,
        "BLOCK": BOOKED,
        "OVERLAPS": config.overlaps,
    }
    options = layouts.launch_options(problem, WARPS)
    programs = cdiv(batch * problem.heads * problem.q_len, config.rows)
    if config.booked:
        programs = batch * cdiv(problem.heads * problem.q_len, config.rows)
    reserve = Launch(_kernels()[0], problem.device, 1, arguments, options)
    write = Launch(_kernels()[1], problem.device, programs, arguments, chosen.options(problem))

    def run(k: Tensor, v: Tensor, store: Store, new: Addition) -> None:
        receipt, next_receipt = new.receipt, new.next_receipt
        if receipt is None and store.overflowed is not None:  # nothing will be undone
            receipt = next_receipt = k.new_empty(batch, RECEIPT_COLUMNS, dtype=torch.int64)
        stored = (k, *store[:2]), (v, *store[2:4]), store[4:]
        if config.booked:
            # Only a call with receipts of its own is sure to be outside compiled code.
            _, semaphores = workspace(device, 1, batch, may_keep=new.receipt is not None)
            write(
                new.k, new.v, *stored, receipt, next_receipt, new.free, new.free_count, semaphores
            )
            return
        operands = (new.k, new.v, *stored, receipt, None, new.free, None, None)
        if receipt is not None:
            write.prepare(operands)  # if it cannot be compiled, no length has moved
            books = store.lengths, store.page_table, store.counts, store.overflowed
            reserve(receipt, next_receipt, *books, new.free_count)
        write(*operands)

    return run


@functools.cache
def _kernels() -> tuple[Kernel, Kernel]:
    from heedful._backends.triton.kernels.append import reserve_slots, write_rows

    integers = Operand((torch.int32,), (0, 1), contiguous=True, optional=True)
    receipt = Operand((torch.int64,), (2,), contiguous=True, optional=True)
    receipts = dict.fromkeys(("receipt", "next_receipt"), receipt)
    books = {"lengths": INDEX, "page_table": PAGE_TABLE, "counts": INDEX, "overflowed": FLAGS}
    new = dict.fromkeys(("new_keys", "new_values"), Operand(FLOATS, (4,)))
    pool = dict.fromkeys(("free", "free_count", "semaphores"), integers)
    stored: Operands = {"keys": ROWS, "values": ROWS, "places": PLACES}
    return (
        Kernel(reserve_slots, {**receipts, **books, "free_count": integers}),
        Kernel(write_rows, {**new, **stored, **receipts, **pool}),
    )
