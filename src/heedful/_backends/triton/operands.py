"""The host's half of `kernels.operands`: how tensors of any strides are read and multiplied."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from heedful._backends.common.device_functions import device_functions
from heedful._backends.common.layouts import MIN_BLOCK
from heedful._backends.common.tiling import Layout
from heedful._runtime.gpu import allows_tf32, gpu_of
from heedful._runtime.launcher import Operand
from heedful._runtime.shapes import alignment, axis_strides, is_traced, power_of_two_from
from heedful._runtime.tuning.keys import describe_attention
from heedful._spec.problem import Problem

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
TENSOR = Operand(DTYPES, (3, 4))
RESULT = Operand(DTYPES, (3, 4), optional=True)
# Tensor cores round their sums towards zero. Over more dims than this, float32 scores show it.
FLOAT32_SLICE = 64


def layout_of(x: Tensor) -> Layout:
    return x.shape, x.stride()


def describe(problem: Problem, layouts: Iterable[Layout]) -> dict[str, Any]:
    """The constants for tensors of these layouts. Their strides count in `ALIGN` entries."""
    outer = [axis_strides(shape, strides) for shape, strides in layouts]
    # The head dims take part so that the alignment of ordinary layouts is the same at any length.
    align = alignment(16 // problem.dtype.itemsize, problem.dim, problem.v_dim, *sum(outer, ()))
    return {
        "DIM": problem.dim,
        "V_DIM": problem.v_dim,
        "ALIGN": align,
        "BLOCK_D": slice_width(problem, problem.dim),
        "BLOCK_V": power_of_two_from(problem.v_dim, MIN_BLOCK),
        "PRECISION": _precision(problem),
        "FAST_TANH": gpu_of(problem).vendor == "nvidia" and problem.dtype != torch.float32,
        "MODS": device_functions(problem),
    }


def describe_products(problem: Problem) -> list[str]:
    """For tuning's keys."""
    facts = describe_attention(problem) + ["TF32"] * (_precision(problem) == "tf32")
    return facts if problem.variant.precision is None else [*facts, problem.variant.precision]


def slice_width(problem: Problem, dim: int) -> int:
    """For a head dim that products sum over."""
    width = power_of_two_from(dim, MIN_BLOCK)
    # Scalar products of wider slices spill.
    in_float32 = problem.dtype == torch.float32 or not gpu_of(problem).has_matrix_units
    return min(width, FLOAT32_SLICE) if in_float32 else width


def _precision(problem: Problem) -> str:
    gpu = gpu_of(problem)
    if problem.dtype != torch.float32 or gpu.vendor != "nvidia" or gpu.capability < (8, 0):
        return "ieee"
    if problem.variant.follows_tf32 and allows_tf32():
        return "tf32"
    # Three TF32 products make one of float32's accuracy, three times as fast as scalar code.
    # So do six of bfloat16, whose operands Hopper reads in either order.
    return "bf16x6" if gpu.capability == (9, 0) and not is_traced(problem.tensors.q) else "tf32x3"
