"""The host's half of `kernels.kv_source`: how kernels are told about keys and values.

A launch takes `k`, `v` and the call's `Store` as they are, and `SourceScalars` with them.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from heedful._backends.common.layouts import (
    FLAGS,
    INDEX,
    MIN_BLOCK,
    Layout,
    OuterStrides,
    describe_tensor,
)
from heedful._cache.formats import FORMATS
from heedful._runtime.gpu import Gpu, gpu_of
from heedful._runtime.launcher import Operand, Operands
from heedful._runtime.shapes import power_of_two_from
from heedful._runtime.wide import Wide
from heedful._spec.kv_source import Cache, Reading, Rows, Store
from heedful._spec.options import FLOATS
from heedful._spec.problem import Problem

NO_STORE = Store()
_STORE: dict[str, Any] = {
    **dict.fromkeys(("k_scales", "v_scales"), Operand(FLOATS, (4, 5), optional=True)),
    **dict.fromkeys(("k_offsets", "v_offsets"), Operand((torch.int8,), (4,), optional=True)),
    **dict.fromkeys(("lengths", "items", "starts", "counts", "token_starts", "owners"), INDEX),
    "page_table": Operand((torch.int32, torch.int64), (2,), optional=True),
    "overflowed": FLAGS,
    "centres": Operand(FLOATS, (4,), alignment=16, contiguous=True, optional=True),
}
SOURCE: Operands = {
    **dict.fromkeys(("k", "v"), Operand((torch.int16, *FLOATS), (4,))),
    "store": Store(**_STORE),
}


class SourceData(NamedTuple):
    k: Any
    v: Any


class SideStrides(NamedTuple):
    """Of the keys' tensors, or of the values'."""

    data: OuterStrides
    scales: OuterStrides | None = None
    offsets: OuterStrides | None = None


class SourceScalars(NamedTuple):
    capacity: int
    added: int  # to every length
    least_length: int  # before that
    item_count: int
    page_count: int
    table_stride: int
    k_strides: SideStrides
    v_strides: SideStrides


@dataclass(frozen=True)
class Form:
    """What is compiled in for keys or values."""

    data: Layout
    scales: Layout | None = None
    offsets: Layout | None = None
    code: str | None = None
    per_word: int = 1
    offset_unit: float | None = None
    nan_codes: bool = False
    fnuz: bool = False
    use_ptx: bool = False
    is_static: bool = False


class Description(NamedTuple):
    keys: Form
    values: Form
    page: int | None  # its size
    scalars: SourceScalars


def cache_of(problem: Problem) -> Cache:
    """Plain keys and values are a cache whose slots are all live."""
    return problem.cache or (NO_STORE, Reading(problem.k_len, problem.dim, problem.v_dim))


def block_of(dim: int, name: str | None, least: int = 1) -> int:
    """The padded head dim. Each part of a quantized row is one side of a product."""
    return power_of_two_from(
        dim, max(MIN_BLOCK * (1 if name is None else FORMATS[name].per_word), least)
    )


def describe_source(problem: Problem, least_block: int = 1) -> Description:
    (store, reading), k = cache_of(problem), problem.tensors.k
    (keys, k_strides), (values, v_strides) = (
        _describe_side(rows, name, block_of(dim, name, least_block), gpu_of(problem))
        for rows, (name, dim) in zip(store.sides(k, problem.tensors.v), reading.sides, strict=True)
    )
    page, table = None, (k.shape[0], 0, Wide(0))
    if store.page_table is not None:
        page = k.shape[2]
        table = store.page_table.shape[0], k.shape[0], Wide(store.page_table.stride(0))
    lengths = reading.capacity, reading.added, reading.least_length
    return Description(keys, values, page, SourceScalars(*lengths, *table, k_strides, v_strides))


def _describe_side(rows: Rows, name: str | None, block: int, gpu: Gpu) -> tuple[Form, SideStrides]:
    if name is None or rows.scales is None:
        data, data_strides = describe_tensor(rows.data, block)
        return Form(data), SideStrides(data_strides)
    form = FORMATS[name]
    data, data_strides = describe_tensor(rows.data, block // form.per_word)
    entries = block // form.group if form.group else rows.scales.shape[3:].numel()
    scales, scale_strides = describe_tensor(rows.scales, entries)
    offsets, offset_strides = (
        (None, None) if rows.offsets is None else describe_tensor(rows.offsets, entries)
    )
    paired = gpu.vendor == "nvidia" and gpu.capability >= (8, 0) and rows.scales.itemsize == 2
    if form.nan_codes:
        paired &= rows.scales.dtype == torch.float16 and not (form.fnuz or form.is_static)
    return (
        Form(
            data, scales, offsets, form.code, form.per_word, form.offset_unit, form.nan_codes,
            form.fnuz, use_ptx=paired, is_static=form.is_static,
        ),
        SideStrides(data_strides, scale_strides, offset_strides),
    )  # fmt: skip
