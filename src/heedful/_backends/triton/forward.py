"""Plans for the portable forward kernel."""

import functools

import torch
from torch import Tensor

from heedful._backends.base import ForwardPlan
from heedful._backends.common import segments
from heedful._backends.common.layouts import MIN_BLOCK
from heedful._backends.common.records import Segment
from heedful._backends.common.tiling import (
    COMMON_OPERANDS,
    Tiling,
    count_heads,
    count_row_tiles,
)
from heedful._backends.triton.hints import hinted_tile
from heedful._backends.triton.operands import TENSOR, describe, describe_products, layout_of
from heedful._backends.triton.tiles import Config, space_around
from heedful._runtime.choosing import plan_tuned
from heedful._runtime.gpu import Gpu, gpu_of
from heedful._runtime.launcher import Kernel, Launch
from heedful._runtime.shapes import is_traced, power_of_two_from, surely
from heedful._spec.call import Tensors
from heedful._spec.problem import Problem


def plan(problem: Problem, training: bool = False) -> ForwardPlan:
    widths = [power_of_two_from(dim, MIN_BLOCK) for dim in (problem.dim, problem.v_dim)]
    best = _best_config(gpu_of(problem), problem, max(widths))
    return plan_tuned(
        "portable_forward",
        problem,
        space_around(problem, best, widths[0], sum(widths), widths[1]),
        functools.partial(segments.plan_forward, _plan_with, problem, training),
        lambda: describe_products(problem),
    )


def _plan_with(
    problem: Problem, training: bool, segment: Segment | None, config: Config
) -> ForwardPlan:
    tiling = Tiling(problem, config.block_m, config.block_n, training, segment=segment)
    q, k, v = map(layout_of, (problem.tensors.q, problem.tensors.k, problem.tensors.v))
    arguments = describe(problem, q=q, k=k, v=v, out=(tiling.out_shape, tiling.out_strides))
    arguments |= config.constants | {"tiling": tiling.scalars}
    launch = Launch(_kernel(), problem.device, tiling.order.tiles, arguments, config.options)

    def run(tensors: Tensors, seed: Tensor | None = None) -> tuple[Tensor | None, ...]:
        out, lse, remainder = tiling.allocate(tensors.q)
        launch(tensors.q, tensors.k, tensors.v, out, lse, remainder, tiling.extras(tensors, seed))
        return (out, lse, remainder) if training else (out, lse)

    return run


def _best_config(gpu: Gpu, problem: Problem, width: int) -> Config:
    if tile := hinted_tile(problem, "forward", width):
        return Config(*tile)
    if gpu.vendor == "interpreter":
        return Config(64, 64, 4, 1)
    # These were measured on an H100.
    if problem.dtype == torch.float32:
        if width <= 128:
            return Config(128, 64 if width <= 64 else 32, 8, 2)
        return Config(32, 32, 8, 2) if width <= 256 else Config(16, 32, 8, 1)
    if width <= 64:
        # Low tiles win if three on each SM are all. Only an exported kernel may go by the length.
        tiles = count_heads(problem) * count_row_tiles(problem, 64)
        is_small = is_traced(problem.tensors.q) and surely(tiles <= 3 * gpu.processors)
        return Config(64 if is_small else 128, 64, 4, 3)
    if width <= 128:
        # Two of these share an SM, and one's softmax overlaps the other's products.
        return Config(64, 64, 4, 3 if problem.tensors.mask is None else 2)
    return Config(128, 64, 8, 2) if width <= 256 else Config(64, 32, 8, 2)


@functools.cache
def _kernel() -> Kernel:
    from heedful._backends.triton.kernels.forward import portable_forward

    return Kernel(
        portable_forward, {**dict.fromkeys(("q", "k", "v", "out"), TENSOR), **COMMON_OPERANDS}
    )
