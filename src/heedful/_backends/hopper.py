"""Back end `hopper`: Gluon kernels for compute capability 9.0."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from heedful._backends import Plan, Result
from heedful._backends.gpu import gpu_of, why_no_kernel
from heedful._backends.launcher import Kernel, Launch, Operand, Wide
from heedful._backends.tiling import *
from heedful._core.call import Tensors
from heedful._core.problem import Problem

DTYPES = (torch.float16, torch.bfloat16)
MAX_DIM = 256
ROWS = 64
OVERRIDE = {}


@dataclass(frozen=True)
class Config:
    warpgroups: int
    block_n: int
    stages: int
    block_v: int
    v_dim: int
    ping: bool = True
    early: bool = False
    fence: bool = False
    q_regs: bool = False
    tma_out: bool = False
    fused: bool = True
    registers: int = 240
    spare_registers: int = 24


def why_not(problem: Problem) -> str | None:
    if reason := why_no_kernel(problem):
        return reason
    gpu = gpu_of(problem)
    if gpu.vendor != "nvidia" or gpu.capability != (9, 0):
        return "needs an NVIDIA GPU of compute capability 9.0"
    if problem.dtype not in DTYPES:
        return f"takes float16 and bfloat16, not {problem.dtype}"
    if max(problem.dim, problem.v_dim) > MAX_DIM or problem.dim % 8 or problem.v_dim % 8:
        return f"takes head dims that are multiples of 8, up to {MAX_DIM}"
    for name, x in zip("qkv", problem.tensors, strict=False):
        strides = axis_strides(tuple(x.shape), x.stride())
        if x.stride(-1) != 1 or x.storage_offset() % 8 or any(s % 8 for s in strides):
            return f"needs contiguous rows that start at multiples of 16 bytes, which {name} lacks"
    return None


def plan(problem: Problem) -> Plan:
    gpu = gpu_of(problem)
    block_d, block_v = power_of_two_from(problem.dim, 64), power_of_two_from(problem.v_dim, 64)
    width = max(block_d, block_v)
    masked = problem.tensors.mask is not None
    config = Config(3 if width == 64 and not masked else 2, 64 if width == 256 else 128, 2, block_v, problem.v_dim)
    over = dict(OVERRIDE)
    active = over.pop("active", None)
    force_count = over.pop("counting", None)
    config = replace(config, **over)
    if config.warpgroups > 2:
        config = replace(config, registers=160 if config.warpgroups == 3 else 112, spare_registers=32)
    active = active or config.warpgroups
    tiling = Tiling(problem, active * ROWS, config.block_n)
    tiles = tiling.order.tiles
    counting = tiles > gpu.processors and not tiles_are_equal(problem)
    if force_count is not None: counting = force_count
    q, k, v = problem.tensors[:3]
    wrappers = [
        (0, Descriptor(tuple(q.shape), q.stride(), q, ROWS, block_d)),
        (1, Descriptor(tuple(k.shape), k.stride(), q, config.block_n, block_d)),
        (2, Descriptor(tuple(v.shape), v.stride(), q, config.block_n, block_v)),
    ]
    if config.tma_out:
        wrappers.append((4, Descriptor(tiling.out_shape, tiling.out_strides, q, ROWS, block_v)))
    out_strides = tuple(Wide(s // 8) for s in axis_strides(tiling.out_shape, tiling.out_strides))
    launch = Launch(
        _kernel(),
        problem.device,
        min(tiles, gpu.processors),
        tiling.arguments | {"out_strides": out_strides, "counting": int(counting), "CONFIG": config},
        {"num_warps": 4, "maxnreg": {2: 168, 3: 128, 4: 96}[config.warpgroups]},
        wrappers,
    )
    unused = q.new_empty(1, dtype=torch.int32)

    def run(tensors: Tensors) -> Result:
        q, k, v = tensors[:3]
        out, lse = tiling.allocate(q)
        counter = q.new_zeros(1, dtype=torch.int32) if counting else unused
        launch(q, k, v, counter, out, lse, *tiling.options(tensors))
        return out, lse

    return run


class Descriptor:
    def __init__(self, shape, strides, like, rows, width):
        from triton.experimental.gluon import language as gl
        from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
        batch_stride, head_stride, token_stride = axis_strides(shape, strides)
        if len(shape) == 4:
            shape, strides = list(shape), [batch_stride, head_stride, token_stride, 1]
        else:
            shape = [2**30 + 1, shape[0] + 1, shape[1], 2**30, shape[2]]
            strides = [2**34 - token_stride, token_stride, head_stride, token_stride, 1]
        block = [1] * (len(shape) - 2) + [rows, width]
        layout = gl.NVMMASharedLayout(128, 16, len(shape))
        template = TensorDescriptor(like, shape, strides, block, layout)
        self._type, self._fields = TensorDescriptor, vars(template) | {"base": None}

    def __call__(self, x):
        descriptor = object.__new__(self._type)
        descriptor.__dict__ = {**self._fields, "base": x}
        return descriptor


@functools.cache
def _kernel() -> Kernel:
    from heedful._kernels.hopper.forward import hopper_forward

    tensor = Operand(DTYPES, (3, 4), alignment=16)
    operands = {"q": tensor, "k": tensor, "v": tensor, "counter": Operand((torch.int32,), (1,)), "out": tensor}
    return Kernel(hopper_forward, operands | COMMON_OPERANDS)
