"""The host's half of `kernels.stored`: how kernels are told about tensors of rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from heedful._cache.formats import FORMATS
from heedful._runtime.gpu import Gpu, gpu_of
from heedful._runtime.launcher import Operand, Operands
from heedful._runtime.shapes import address_of, alignment, is_traced, power_of_two_from, surely
from heedful._runtime.wide import Wide
from heedful._spec.kv_source import Rows
from heedful._spec.problem import FLOATS, INTEGERS, Problem

MIN_BLOCK = 16  # the smallest side of a `tl.dot`
INDEX = Operand(INTEGERS, (1, 2), contiguous=True, optional=True)
PAGE_TABLE = Operand((torch.int32, torch.int64), (2,), optional=True)
FLAGS = Operand((torch.bool,), (1,), contiguous=True, optional=True)
PLACES: Operands = {
    "lengths": INDEX,
    "page_table": PAGE_TABLE,
    "overflowed": FLAGS,
    "centres": Operand(FLOATS, (4,), alignment=16, contiguous=True, optional=True),
    **dict.fromkeys(("items", "starts", "counts"), INDEX),
}
ROWS: Operands = {
    "data": Operand((torch.int16, *FLOATS), (4,)),
    "scales": Operand(FLOATS, (4, 5), optional=True),
    "offsets": Operand((torch.int8,), (4,), optional=True),
}

Strides = tuple[Wide, Wide, Wide | None]


@dataclass(frozen=True)
class Layout:
    """What is compiled in for one tensor. None of it changes with a length."""

    width: int
    block: int
    slot_stride: int
    align: int


@dataclass(frozen=True)
class Form:
    """Likewise for keys or values."""

    data: Layout
    scales: Layout | None = None
    offsets: Layout | None = None
    code: str | None = None
    per_word: int = 1
    offset_unit: float | None = None
    nan_codes: bool = False
    fnuz: bool = False
    use_ptx: bool = False


def describe(
    shape: Sequence[int], strides: Sequence[int], itemsize: int, block: int, address: int = 0
) -> tuple[Layout, Strides]:
    """Of `[item, head, slot, ...]`. Scales that come in pairs count as one row."""
    width = math.prod(shape[3:])
    outer = [0 if surely(shape[axis] == 1) else strides[axis] for axis in (0, 1)]
    align = alignment(16 // itemsize, address // itemsize, width, strides[2], *outer)
    inner = None if width == 1 or surely(strides[-1] == 1) else Wide(strides[-1])
    layout = Layout(min(width, block), block, strides[2], align)
    return layout, (*outer_strides(shape, strides, align), inner)


def outer_strides(shape: Sequence[int], strides: Sequence[int], align: int) -> tuple[Wide, Wide]:
    items, heads = (0 if surely(shape[axis] == 1) else strides[axis] // align for axis in (0, 1))
    return Wide(items), Wide(heads)


def describe_tensor(x: Tensor, block: int) -> tuple[Layout, Strides]:
    return describe(x.shape, x.stride(), x.itemsize, block, address_of(x))


def block_of(dim: int, name: str | None) -> int:
    """The padded head dim. Each part of a quantized row is one side of a product."""
    return power_of_two_from(dim, MIN_BLOCK * (1 if name is None else FORMATS[name].per_word))


def describe_rows(
    rows: Rows, name: str | None, block: int, gpu: Gpu
) -> tuple[Form, tuple[Any, ...]]:
    if name is None or rows.scales is None:
        data, data_strides = describe_tensor(rows.data, block)
        return Form(data), (data_strides, None, None)
    form = FORMATS[name]
    data, data_strides = describe_tensor(rows.data, block // form.per_word)
    entries = block // form.group if form.group else rows.scales.shape[3:].numel()
    scales, scale_strides = describe_tensor(rows.scales, entries)
    offsets, offset_strides = (
        (None, None) if rows.offsets is None else describe_tensor(rows.offsets, entries)
    )
    paired = gpu.vendor == "nvidia" and gpu.capability >= (8, 0) and rows.scales.itemsize == 2
    return (
        Form(
            data, scales, offsets, form.code, form.per_word, form.offset_unit, form.nan_codes,
            form.fnuz, use_ptx=paired and not form.nan_codes,
        ),
        (data_strides, scale_strides, offset_strides),
    )  # fmt: skip


def describe_tables(data: Tensor, page_table: Tensor | None) -> tuple[int, int, Wide]:
    """The number of items, the number of pages, and the table's stride."""
    if page_table is None:
        return data.shape[0], 0, Wide(0)
    return page_table.shape[0], data.shape[0], Wide(page_table.stride(0))


def overlaps_launches(problem: Problem) -> bool:
    """Not in a traced launch: Inductor takes assembly with effects to write to every tensor."""
    gpu = gpu_of(problem)
    return gpu.vendor == "nvidia" and gpu.capability >= (9, 0) and not is_traced(problem.tensors.q)


def launch_options(problem: Problem, warps: int) -> dict[str, Any]:
    return {"num_warps": warps} | ({"launch_pdl": True} if overlaps_launches(problem) else {})
