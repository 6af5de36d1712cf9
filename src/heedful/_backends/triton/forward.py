"""Plans for the portable forward kernel."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from heedful._backends.base import ForwardPlan
from heedful._backends.common import segments
from heedful._backends.common.layouts import MIN_BLOCK
from heedful._backends.common.records import Segment, Strides
from heedful._backends.common.resizing import Extent, Launches, extent_of, fitted, resizable
from heedful._backends.common.tiling import (
    COMMON_OPERANDS,
    NO_EXTRAS,
    Layout,
    Tiling,
    allocate_statistics,
    count_heads,
    count_row_tiles,
    strides_in,
)
from heedful._backends.triton import eight_bit, short_rows
from heedful._backends.triton.hints import hinted_tile
from heedful._backends.triton.operands import TENSOR, describe, describe_products, layout_of
from heedful._backends.triton.tiles import Config, space_around
from heedful._runtime.choosing import plan_tuned
from heedful._runtime.gpu import Gpu, gpu_of
from heedful._runtime.launcher import Kernel
from heedful._runtime.memory import empty
from heedful._runtime.shapes import is_traced, power_of_two_from, surely
from heedful._spec.options import Tensors
from heedful._spec.problem import Problem, output_layout


class ForwardStrides(NamedTuple):
    q: Strides
    k: Strides
    v: Strides
    out: Strides


def plan(problem: Problem, training: bool = False) -> ForwardPlan:
    if problem.variant.precision is not None:
        return resizable(problem, _plan_eight_bit, choices=eight_bit.resizing_choices)
    return resizable(problem, functools.partial(plan_one, training=training))


def _plan_eight_bit(problem: Problem) -> ForwardPlan:
    return plan_tuned(
        "portable_forward",
        problem,
        eight_bit.space(problem),
        functools.partial(_plan_with, problem, False, None),
        lambda: describe_products(problem),
    )


def plan_one(problem: Problem, training: bool) -> ForwardPlan:
    """For lengths within the same powers of two."""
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
    tile, summarises = (config.block_m, config.block_n), not short_rows.suits_forward(problem)
    tiling = Tiling(problem, *tile, training, segment=segment, summarises=summarises)
    v_dim, tokens_first = problem.v_dim, problem.tokens_first
    keeps_remainder = training and short_rows.needs_remainder(problem)

    def layouts_of(tensors: Tensors) -> tuple[Layout, ...]:
        out = output_layout(tensors.q, v_dim, None, tokens_first)
        return layout_of(tensors.q), layout_of(tensors.k), layout_of(tensors.v), out

    constants = describe(problem, layouts_of(problem.tensors)) | config.constants
    rounding = None if problem.variant.precision is None else eight_bit.Rounding(problem, constants)
    fixed = constants | {"codes": None} if rounding is None else rounding.constants
    launches = Launches(_kernel(rounding is not None), problem.device, fixed, config.options)

    def fit(extent: Extent, tensors: Tensors) -> ForwardPlan:
        scalars, layouts = tiling.scalars(extent), layouts_of(tensors)
        strides = ForwardStrides(*[strides_in(constants["ALIGN"], x) for x in layouts])
        launch = launches.sized(scalars.order.tiles, (), tiling=scalars, strides=strides)
        *_, layout = layouts
        lse_shape, gather = tiling.lse_shape(extent), tiling.gatherer(extent)
        round_inputs = None if rounding is None else rounding.fit(extent, scalars, strides)

        def run(tensors: Tensors, seed: Tensor | None = None) -> tuple[Tensor | None, ...]:
            out = empty(tensors.q, tensors.q.dtype, *layout)
            lse = remainder = None
            if lse_shape is not None:
                lse, remainder = allocate_statistics(out, layout, lse_shape, keeps_remainder)
            extras = NO_EXTRAS if gather is None else gather(tensors, seed)
            if round_inputs is None:
                launch(tensors.q, tensors.k, tensors.v, out, lse, remainder, extras)
            else:
                launch(*tensors.qkv, out, lse, remainder, extras, round_inputs(tensors, extras))
            return (out, lse, remainder) if training else (out, lse)

        return run

    return fitted(fit, extent_of(problem), problem.tensors)


def _best_config(gpu: Gpu, problem: Problem, width: int) -> Config:
    if tile := hinted_tile(problem, "forward", width):
        return Config(*tile)
    if short_rows.suits_forward(problem):
        return short_rows.forward_tile(problem)
    if gpu.vendor == "interpreter":
        return Config(64, 64, 4, 1)
    # These were measured on an H100.
    if problem.dtype == torch.float32:
        if width == 128 and not is_traced(problem.tensors.q):
            return Config(128, 64, 8, 1)
        if width <= 128:
            return Config(128, 64 if width <= 64 else 32, 8, 2)
        return Config(32, 32, 8, 2) if width <= 256 else Config(16, 32, 8, 1)
    if problem.variant.mods is not None and width <= 128:
        # Not measured: higher tiles spill, and each stage holds a tile of what the functions read.
        return Config(64, 64, 4, 3 if problem.tensors.tables is None else 2)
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
def _kernel(takes_codes: bool) -> Kernel:
    from heedful._backends.triton.kernels.forward import portable_forward

    operands = {**dict.fromkeys(("q", "k", "v", "out"), TENSOR), **COMMON_OPERANDS}
    return Kernel(portable_forward, operands | ({"codes": eight_bit.CODES} if takes_codes else {}))
