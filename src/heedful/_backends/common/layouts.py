"""The host's half of `kernels.stored`: how kernels are told about tensors of rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from heedful._runtime.gpu import gpu_of
from heedful._runtime.launcher import Operand
from heedful._runtime.shapes import address_of, alignment, is_traced, surely
from heedful._runtime.wide import Wide
from heedful._spec.options import INTEGERS
from heedful._spec.problem import Problem

MIN_BLOCK = 16  # the smallest side of a `tl.dot`
INDEX = Operand(INTEGERS, (1, 2), contiguous=True, optional=True)
FLAGS = Operand((torch.bool,), (1,), contiguous=True, optional=True)


class OuterStrides(NamedTuple):
    """Those that a `Layout` leaves open. The first two count in steps of its `align`."""

    item: Wide
    head: Wide
    dim: Wide | None  # None for 1


@dataclass(frozen=True)
class Layout:
    """What is compiled in for one tensor. None of it changes with a length."""

    width: int
    block: int
    slot_stride: int
    align: int


def describe(
    shape: Sequence[int], strides: Sequence[int], itemsize: int, block: int, address: int = 0
) -> tuple[Layout, OuterStrides]:
    """Of `[item, head, slot, ...]`. Scales that come in pairs count as one row."""
    width = math.prod(shape[3:])
    outer = [0 if surely(shape[axis] == 1) else strides[axis] for axis in (0, 1)]
    align = alignment(16 // itemsize, address // itemsize, width, strides[2], *outer)
    inner = None if width == 1 or surely(strides[-1] == 1) else Wide(strides[-1])
    layout = Layout(min(width, block), block, strides[2], align)
    return layout, outer_strides(shape, strides, align, inner)


def outer_strides(
    shape: Sequence[int], strides: Sequence[int], align: int, inner: Wide | None
) -> OuterStrides:
    items, heads = (0 if surely(shape[axis] == 1) else strides[axis] // align for axis in (0, 1))
    return OuterStrides(Wide(items), Wide(heads), inner)


def describe_tensor(x: Tensor, block: int) -> tuple[Layout, OuterStrides]:
    return describe(x.shape, x.stride(), x.itemsize, block, address_of(x))


def overlaps_launches(problem: Problem) -> bool:
    """Not in a traced launch: Inductor takes assembly with effects to write to every tensor."""
    gpu = gpu_of(problem)
    return gpu.vendor == "nvidia" and gpu.capability >= (9, 0) and not is_traced(problem.tensors.q)


def launch_options(problem: Problem, warps: int) -> dict[str, Any]:
    return {"num_warps": warps} | ({"launch_pdl": True} if overlaps_launches(problem) else {})
