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
from heedful._runtime.shapes import cdiv
from heedful._runtime.tuning.keys import describe_rows
from heedful._spec.kv_source import RECEIPT_COLUMNS, Addition, Store
from heedful._spec.problem import FLOATS, Problem

WARPS = 4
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
    overlaps: bool


def plan(problem: Problem, new: Addition) -> AppendPlan:
    assert problem.cache is not None
    sides = problem.cache[1].sides
    entries = QUANTIZED_PROMPT_ENTRIES if any(name for name, _ in sides) else PROMPT_ENTRIES
    width = max(layouts.block_of(dim, name) for name, dim in sides)
    space = rows.pointwise_space(problem, width, entries)
    plan_with = functools.partial(_plan_with, problem, new)
    return plan_tuned("write_rows", problem, space, plan_with, lambda: describe_rows(problem))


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
        overlaps=layouts.overlaps_launches(problem),
    )
    batch = problem.batch
    arguments = {
        "sizes": (batch, problem.heads, problem.q_len, problem.k_len),
        "tables": layouts.describe_tables(k, store.page_table),
        "strides": (*source_strides, *strides),
        "CONFIG": config,
        "PAGE": config.page,
        "BLOCK": 256,
        "OVERLAPS": config.overlaps,
    }
    options = layouts.launch_options(problem, WARPS)
    programs = cdiv(batch * problem.heads * problem.q_len, config.rows)
    reserve = Launch(_kernels()[0], problem.device, 1, arguments, options)
    write = Launch(_kernels()[1], problem.device, programs, arguments, chosen.options(problem))

    def run(k: Tensor, v: Tensor, store: Store, new: Addition) -> None:
        receipt, next_receipt = new.receipt, new.next_receipt
        if receipt is None and store.overflowed is not None:  # nothing will be undone
            receipt = next_receipt = k.new_empty(batch, RECEIPT_COLUMNS, dtype=torch.int64)
        stored = (k, *store[:2]), (v, *store[2:4]), store[4:]
        operands = (new.k, new.v, *stored, receipt, new.free)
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
    stored: Operands = {"keys": ROWS, "values": ROWS, "places": PLACES}
    return (
        Kernel(reserve_slots, {**receipts, **books, "free_count": integers}),
        Kernel(write_rows, {**new, **stored, "receipt": receipt, "free": integers}),
    )
