"""Back end `triton`: portable kernels for NVIDIA and AMD GPUs."""

import functools
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from heedful._backends import Plan, Result
from heedful._backends.gpu import Gpu, gpu_of, why_no_kernel
from heedful._backends.launcher import Kernel, Launch, Operand, Wide
from heedful._backends.tiling import COMMON_OPERANDS, Tiling, axis_strides, power_of_two_from
from heedful._core.call import Tensors
from heedful._core.problem import Problem

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
MAX_DIM = 512
OVERRIDE = {}


@dataclass(frozen=True)
class Config:
    block_m: int
    block_n: int
    warps: int
    stages: int


def why_not(problem: Problem) -> str | None:
    if reason := why_no_kernel(problem):
        return reason
    gpu = gpu_of(problem)
    if problem.dtype not in DTYPES:
        return f"takes float16, bfloat16 and float32, not {problem.dtype}"
    if max(problem.dim, problem.v_dim) > MAX_DIM:
        return f"takes head dims up to {MAX_DIM}"
    if gpu.vendor == "nvidia" and gpu.capability < (7, 5):
        return "needs compute capability 7.5 or later"
    if problem.dtype == torch.bfloat16 and gpu.vendor == "nvidia" and gpu.capability < (8, 0):
        return "needs compute capability 8.0 or later for bfloat16"
    if problem.dtype == torch.bfloat16 and gpu.vendor == "interpreter":
        return "runs in Triton's interpreter, whose bfloat16 products are wrong"
    return None


def plan(problem: Problem) -> Plan:
    gpu = gpu_of(problem)
    block_d, block_v = power_of_two_from(problem.dim, 16), power_of_two_from(problem.v_dim, 16)
    config = choose_config(gpu, problem.dtype, block_d, block_v)
    tiling = Tiling(problem, config.block_m, config.block_n)

    layouts = [(tuple(x.shape), x.stride()) for x in problem.tensors[:3]]
    layouts.append((tiling.out_shape, tiling.out_strides))
    outer = [axis_strides(shape, strides) for shape, strides in layouts]
    inner = [None if shape[-1] == 1 or steps[-1] == 1 else Wide(steps[-1]) for shape, steps in layouts]
    # The head dims take part so that the alignment of ordinary layouts is the same at any length.
    align = math.gcd(16 // problem.dtype.itemsize, problem.dim, problem.v_dim, *sum(outer, ()))
    strides = {
        f"{name}_strides": (*(Wide(stride // align) for stride in outer[place]), inner[place])
        for place, name in enumerate(("q", "k", "v", "out"))
    }
    is_ampere = gpu.vendor == "nvidia" and gpu.capability >= (8, 0)
    tf32 = is_ampere and problem.dtype == torch.float32 and allows_tf32()
    constants = {
        "DIM": problem.dim,
        "V_DIM": problem.v_dim,
        "ALIGN": align,
        "BLOCK_M": config.block_m,
        "BLOCK_N": config.block_n,
        "BLOCK_D": block_d,
        "BLOCK_V": block_v,
        "PRECISION": OVERRIDE.get("precision") or ("tf32" if tf32 else "ieee"),
        "FAST_TANH": gpu.vendor == "nvidia" and problem.dtype != torch.float32,
    }
    launch = Launch(
        _kernel(),
        problem.device,
        tiling.order.tiles,
        tiling.arguments | strides | constants,
        {"num_warps": config.warps, "num_stages": config.stages},
    )

    def run(tensors: Tensors) -> Result:
        out, lse = tiling.allocate(tensors.q)
        launch(tensors.q, tensors.k, tensors.v, out, lse, *tiling.options(tensors))
        return out, lse

    return run


def allows_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def choose_config(gpu: Gpu, dtype: torch.dtype, block_d: int, block_v: int) -> Config:
    """The first candidate that fits. Lengths play no part, so a new one compiles nothing."""
    if "config" in OVERRIDE:
        return Config(*OVERRIDE["config"])
    width = max(block_d, block_v)
    if dtype == torch.float32:
        candidates = [Config(64, 32, 4, 2)] if width <= 64 else [Config(32, 32, 4, 2)] if width <= 128 else [Config(16, 16, 4, 2)]
    elif width <= 64:
        candidates = [Config(128, 64, 4, 3)]
    elif width <= 128:
        candidates = [Config(128, 64, 8, 3)]
    elif width <= 256:
        candidates = [Config(128, 64, 8, 2)]
    else:
        candidates = [Config(32, 32, 8, 2)]
    return candidates[0]


@functools.cache
def _kernel() -> Kernel:
    from heedful._kernels.portable.forward import portable_forward

    tensor = Operand(DTYPES, (3, 4))
    operands = dict.fromkeys(("q", "k", "v", "out"), tensor) | COMMON_OPERANDS
    return Kernel(portable_forward, operands)
