"""Plans for the portable forward kernel."""

import functools
import math
from dataclasses import dataclass

import torch

from heedful._backends import Plan, Result
from heedful._backends.gpu import Gpu, gpu_of
from heedful._backends.launcher import Kernel, Launch, Operand, Wide
from heedful._backends.layouts import MIN_BLOCK
from heedful._backends.shapes import axis_strides, power_of_two_from
from heedful._backends.tiling import COMMON_OPERANDS, Tiling
from heedful._core.call import Tensors
from heedful._core.problem import Problem

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
# Tensor cores round their sums towards zero. Over more dims than this, float32 scores show it.
FLOAT32_SLICE = 64


@dataclass(frozen=True)
class Config:
    block_m: int
    block_n: int
    warps: int
    stages: int


_SMALLER = [
    Config(128, 64, 8, 2),
    Config(64, 64, 4, 2),
    Config(64, 32, 4, 2),
    Config(32, 32, 4, 2),
    Config(32, 16, 2, 2),
]


def plan_with(problem: Problem, config: Config) -> Plan:
    gpu = gpu_of(problem)
    tiling = Tiling(problem, config.block_m, config.block_n)

    layouts = [(tuple(x.shape), x.stride()) for x in problem.tensors[:3]]
    layouts.append((tiling.out_shape, tiling.out_strides))
    outer = [axis_strides(shape, strides) for shape, strides in layouts]
    inner = [
        None if shape[-1] == 1 or steps[-1] == 1 else Wide(steps[-1]) for shape, steps in layouts
    ]
    # The head dims take part so that the alignment of ordinary layouts is the same at any length.
    align = math.gcd(16 // problem.dtype.itemsize, problem.dim, problem.v_dim, *sum(outer, ()))
    strides = tuple(
        (*(Wide(stride // align) for stride in axes), dim_stride)
        for axes, dim_stride in zip(outer, inner, strict=True)
    )
    block_d = power_of_two_from(problem.dim, MIN_BLOCK)
    constants = {
        "DIM": problem.dim,
        "V_DIM": problem.v_dim,
        "ALIGN": align,
        "BLOCK_M": config.block_m,
        "BLOCK_N": config.block_n,
        "BLOCK_D": min(block_d, FLOAT32_SLICE) if problem.dtype == torch.float32 else block_d,
        "BLOCK_V": power_of_two_from(problem.v_dim, MIN_BLOCK),
        "PRECISION": _precision(problem),
        "FAST_TANH": gpu.vendor == "nvidia" and problem.dtype != torch.float32,
    }
    launch = Launch(
        _kernel(),
        problem.device,
        tiling.order.tiles,
        {"tiling": tiling.scalars, "strides": strides} | constants,
        {"num_warps": config.warps, "num_stages": config.stages},
    )

    def run(tensors: Tensors) -> Result:
        out, lse = tiling.allocate(tensors.q)
        launch(tensors.q, tensors.k, tensors.v, out, lse, tiling.extras(tensors))
        return out, lse

    return run


def allows_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def _precision(problem: Problem) -> str:
    gpu = gpu_of(problem)
    if problem.dtype != torch.float32 or gpu.vendor != "nvidia" or gpu.capability < (8, 0):
        return "ieee"
    # Three TF32 products make one of float32's accuracy, three times as fast as scalar code.
    return "tf32" if allows_tf32() else "tf32x3"


def configs(problem: Problem) -> list[Config]:
    """The best first, then ever smaller. Lengths play no part, so a new one compiles nothing."""
    gpu = gpu_of(problem)
    widths = [power_of_two_from(dim, MIN_BLOCK) for dim in (problem.dim, problem.v_dim)]
    best = _best_config(gpu, problem, max(widths))
    smaller = [
        config
        for config in _SMALLER
        if config.block_m <= best.block_m and config.block_n <= best.block_n
    ]
    # Triton 3.6 cannot share a 16 by 16 product between AMD waves.
    smallest = Config(16, 16, 1 if gpu.vendor == "amd" else 4, 1)

    def may_fit(config: Config) -> bool:
        buffers = max(config.stages - 1, 1) * config.block_n * sum(widths)
        return (config.block_m * widths[0] + buffers) * problem.dtype.itemsize <= gpu.shared_bytes

    return [*filter(may_fit, dict.fromkeys([best, *smaller])), smallest]


def _best_config(gpu: Gpu, problem: Problem, width: int) -> Config:
    """Measured on an H100."""
    if gpu.vendor == "interpreter":
        return Config(64, 64, 4, 1)
    if problem.dtype == torch.float32:
        if width <= 128:
            return Config(128, 64 if width <= 64 else 32, 8, 2)
        return Config(32 if width <= 256 else 16, 32, 8, 2)
    stages = 3 if gpu.vendor == "nvidia" else 2
    if width <= 64:
        return Config(128, 64, 4, stages)
    if width <= 128 and gpu.vendor == "nvidia" and gpu.capability == (9, 0):
        # Two of these share an SM, and one's softmax overlaps the other's products.
        return Config(64, 64, 4, 3 if problem.tensors.mask is None else 2)
    if width <= 128:
        return Config(128, 64, 8, stages)
    return Config(128, 64, 8, 2) if width <= 256 else Config(64, 32, 8, 2)


@functools.cache
def _kernel() -> Kernel:
    from heedful._kernels.portable.forward import portable_forward

    tensor = Operand(DTYPES, (3, 4))
    return Kernel(
        portable_forward, {**dict.fromkeys(("q", "k", "v", "out"), tensor), **COMMON_OPERANDS}
    )
