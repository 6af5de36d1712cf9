"""Tile shapes for the portable split-K kernel."""

import functools

import torch

from heedful._backends import Plan, split_k
from heedful._backends.gpu import Gpu, gpu_of
from heedful._backends.launcher import Kernel
from heedful._backends.shapes import power_of_two_from, surely
from heedful._backends.split_k import Shape
from heedful._core.problem import Problem


def plan_with(problem: Problem, shape: Shape) -> Plan:
    return split_k.plan(problem, shape, _kernel())


def shapes(problem: Problem) -> list[Shape]:
    """The best first, then ever smaller."""
    gpu = gpu_of(problem)
    best = _best_shape(gpu, problem)
    smaller = [
        Shape(min(best.block_m, block_m), block_n, 4, 2, 2, *best[-2:])
        for block_m, block_n in ((64, 64), (64, 32), (32, 32))
        if block_n <= best.block_n
    ]
    # Triton 3.6 cannot share a 16 by 16 product between AMD waves.
    return [
        *dict.fromkeys([best, *smaller]),
        Shape(16, 16, 1 if gpu.vendor == "amd" else 4, 1, 2, 4, 2),
    ]


def _best_shape(gpu: Gpu, problem: Problem) -> Shape:
    """Measured on an H100."""
    _, reading = split_k.cache_of(problem)
    block_m = 16 if surely(problem.heads // problem.kv_heads * problem.q_len <= 16) else 64
    width = power_of_two_from(max(problem.dim, problem.v_dim), 64)
    if gpu.vendor == "interpreter":
        return Shape(block_m, 64, 4, 1, 5, 4, 4)
    merge_rows = 4 if block_m == 16 else 16
    merge = merge_rows, min(max(8192 // (merge_rows * width), 2), 16)
    stages = 3 if gpu.vendor == "nvidia" else 2
    if problem.dtype == torch.float32:
        return Shape(min(block_m, 32), 32, 4 if width <= 128 else 8, 2, 2, *merge)
    block_n = min(16384 // width, 128)
    if block_m == 64 and width > 256:
        block_m = 32
    small_rows = reading.k_format is not None or gpu.shared_bytes < 2**17
    return Shape(
        block_m, block_n // (1 + (gpu.shared_bytes < 2**17)), 4, stages, 1 + small_rows, *merge
    )


@functools.cache
def _kernel() -> Kernel:
    from heedful._kernels.portable.decode import portable_decode

    return Kernel(portable_decode, split_k.OPERANDS)
