"""Tile shapes for the portable split-K kernel."""

import functools
from dataclasses import replace

import torch

from heedful._backends.base import Plan
from heedful._backends.common import split_k, split_merge
from heedful._backends.common.dealing import Shape
from heedful._backends.common.kv_source import cache_of
from heedful._backends.triton import two_launches
from heedful._backends.triton.hints import hinted_tile
from heedful._backends.triton.tiles import can_share
from heedful._runtime.choosing import plan_tuned, vendor_values
from heedful._runtime.gpu import Gpu, gpu_of
from heedful._runtime.launcher import Kernel
from heedful._runtime.shapes import power_of_two_from, surely
from heedful._runtime.tuning.space import Space, doublings
from heedful._spec.problem import Problem

MAX_DIM = 512
SPARE_REGISTERS = 32  # of a thread, for addresses and counters
MANY_SPLITS = 16


def plan(problem: Problem) -> Plan:
    gpu = gpu_of(problem)
    width = power_of_two_from(max(dim for _, dim in problem.reading.sides), 64)
    best = _best_shape(gpu, problem, width)
    if problem.variant.invariant:  # the tile decides the bits, so only the pipeline may shrink
        shapes = [replace(best, stages=stages) for stages in range(best.stages, 0, -1)]
        return split_k.plan(problem, Space(shapes, {}, ()), _kernel())
    smaller = [
        replace(best, block_m=min(best.block_m, m), block_n=n, warps=4, stages=2, resident=2)
        for m, n in ((64, 64), (64, 32), (32, 32))
        if n <= best.block_n
    ]
    smallest = Shape(min(best.block_m, 16), 16, 4 if can_share(gpu, 16, 16, 4) else 1, 1, 2, 4, 2)
    values = {
        "block_m": doublings(8, max(best.block_m, 16)),
        "block_n": doublings(16, 256),
        "stages": (1, 2, 3, 4),
        "resident": (1, 2, 3, 4),
        "merge_rows": (4, 8, 16),
        "merge_parts": (2, 4, 8, 16),
        **vendor_values(gpu, has_products=True),
    }

    def allows(shape: Shape) -> bool:
        return can_share(gpu, shape.block_m, shape.block_n, shape.warps)

    def is_promising(shape: Shape) -> bool:
        merged = shape.merge_rows * shape.merge_parts * width
        sums = max(shape.block_m * (width + shape.block_n), merged) // (shape.warps * gpu.wave)
        fills_products = shape.block_m >= smallest.block_m
        return fills_products and sums + SPARE_REGISTERS <= split_k.registers_of(shape)

    defaults = [*dict.fromkeys([best, *smaller]), smallest]
    space = Space(defaults, values, (), allows, is_promising)
    if two_launches.suits(problem):
        plan_with = functools.partial(two_launches.plan, problem)
        return plan_tuned("portable_decode", problem, space, plan_with, lambda: None)
    return split_k.plan(problem, space, _kernel())


def _best_shape(gpu: Gpu, problem: Problem, width: int) -> Shape:
    _, reading = cache_of(problem)
    group, kv_heads = problem.heads // problem.kv_heads, problem.batch * problem.kv_heads
    few = surely(group * problem.q_len <= 16)
    # Few KV heads are each cut into many splits. A second launch merges their rows side by side,
    # or else several low tiles do.
    lone = surely(group * problem.q_len <= 64) and surely(MANY_SPLITS * kv_heads <= gpu.processors)
    merges_later = lone and split_merge.is_possible(problem)
    if problem.variant.invariant:
        few = False
    elif problem.tensors.indices is not None:  # a tile's tokens take turns
        few = group <= 16
    elif group > 16 and not reading.splits:
        few = lone and not merges_later
    block_m, merge_rows = 16 if few else 64, 4 if few or merges_later else 16
    if gpu.vendor == "interpreter":
        return Shape(block_m, 64, 4, 1, 5, 4, 4)
    merge = merge_rows, min(max(8192 // (merge_rows * width), 2), 16)
    resident = 1 + (reading.k_format is not None)
    if tile := hinted_tile(problem, "few" if few else "many", width):
        _rows, _keys, warps, _stages = tile
        if warps == 8:  # these are the tiles that lack registers
            return Shape(*tile, 1, 4, 4)
        return Shape(*tile, 2 if gpu.shared_bytes < 2**17 else resident, *merge)
    # These were measured on an H100.
    if problem.dtype == torch.float32:
        return Shape(min(block_m, 32), 32, 4 if width <= 128 else 8, 2, 2, *merge)
    block_m = min(block_m, 32) if width > 256 else block_m
    if reading.latent and width > 256:  # not measured: four warps lack the registers
        return Shape(block_m, 32, 8, 3, 1, 4, 4)
    return Shape(block_m, min(16384 // width, 128), 4, 3, resident, *merge)


@functools.cache
def _kernel() -> Kernel:
    from heedful._backends.triton.kernels.decode import portable_decode

    return Kernel(portable_decode, split_k.OPERANDS)
