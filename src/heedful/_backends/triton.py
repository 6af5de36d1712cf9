"""Back end `triton`: portable kernels for NVIDIA and AMD GPUs."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from heedful._backends import Plan, Result
from heedful._backends.gpu import Gpu, gpu_of, why_no_kernel
from heedful._backends.launcher import Kernel, Launch, Operand, Wide
from heedful._backends.shapes import axis_strides, power_of_two_from
from heedful._backends.tiling import COMMON_OPERANDS, Tiling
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
    config = _choose_config(problem, block_d, block_v)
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
    constants = {
        "DIM": problem.dim,
        "V_DIM": problem.v_dim,
        "ALIGN": align,
        "BLOCK_M": config.block_m,
        "BLOCK_N": config.block_n,
        "BLOCK_D": block_d,
        "BLOCK_V": block_v,
        "PRECISION": OVERRIDE.get("precision") or _precision(gpu, problem.dtype),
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


def _precision(gpu: Gpu, dtype: torch.dtype) -> str:
    if dtype != torch.float32 or gpu.vendor != "nvidia" or gpu.capability < (8, 0):
        return "ieee"
    # Three TF32 products make one of float32's accuracy, three times as fast as scalar code.
    return "tf32" if allows_tf32() else "tf32x3"


def _choose_config(problem: Problem, block_d: int, block_v: int) -> Config:
    """The best that fits in shared memory. Lengths play no part, so a new one compiles nothing."""
    if "config" in OVERRIDE:
        return Config(*OVERRIDE["config"])
    gpu, mask = gpu_of(problem), problem.tensors.mask
    width = max(block_d, block_v)
    if gpu.vendor == "interpreter":
        return Config(64, 64, 4, 1)
    if problem.dtype == torch.float32:
        best = Config(128, 32, 8, 2) if width <= 128 else Config(32, 32, 8, 2)
    elif width <= 64:
        best = Config(128 if mask is None else 64, 64, 4, 3)
    elif width <= 128:
        # On Hopper two small programs share an SM, and one's softmax overlaps the other's products.
        paired = gpu.capability == (9, 0) and gpu.vendor == "nvidia" and mask is None
        best = Config(64, 64, 4, 3) if paired else Config(128, 64, 8, 3)
    else:
        best = Config(128, 64, 8, 2) if width <= 256 else Config(32, 32, 8, 2)

    halves = 2 if _precision(gpu, problem.dtype) == "tf32x3" else 1
    mask_bytes = 0 if mask is None else mask.dtype.itemsize
    for config in _shrinking(best):
        queries = halves * config.block_m * width
        keys_and_values = (config.stages + 2 * (halves - 1)) * config.block_n * (block_d + block_v)
        scratch = config.block_m * config.block_n * max(mask_bytes, problem.dtype.itemsize)
        if (queries + keys_and_values) * problem.dtype.itemsize + scratch <= gpu.shared_bytes:
            break
    return config


def _shrinking(config: Config) -> Iterator[Config]:
    yield config
    for rows, keys, stages in [
        (128, 64, 2),
        (64, 64, 2),
        (64, 32, 2),
        (32, 32, 2),
        (32, 16, 2),
        (16, 16, 2),
        (16, 16, 1),
    ]:
        if rows <= config.block_m and keys <= config.block_n:
            yield Config(rows, keys, config.warps if rows == config.block_m else 4, stages)


@functools.cache
def _kernel() -> Kernel:
    from heedful._kernels.portable.forward import portable_forward

    tensor = Operand(DTYPES, (3, 4))
    operands = dict.fromkeys(("q", "k", "v", "out"), tensor) | COMMON_OPERANDS
    return Kernel(portable_forward, operands)
