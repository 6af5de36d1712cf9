"""Plans for the gradient of an additive mask, and of ALiBi's slopes."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from heedful._backends.common.passes import D_LSE, PASS_OPERANDS, Layouts, Work, width_of
from heedful._backends.common.records import ScoreAxes, Strides
from heedful._backends.common.resizing import extent_of
from heedful._backends.common.tiling import NO_EXTRAS, Tiling, strides_in
from heedful._backends.triton.hints import hinted_tile
from heedful._backends.triton.operands import (
    TENSOR,
    describe,
    describe_products,
    slice_width,
)
from heedful._backends.triton.tiles import Config, space_around
from heedful._runtime.choosing import plan_tuned
from heedful._runtime.gpu import gpu_of
from heedful._runtime.launcher import Kernel, Launch, Operand
from heedful._runtime.shapes import cdiv
from heedful._spec.options import FLOATS, Tensors
from heedful._spec.problem import Problem

PROGRAMS_PER_PROCESSOR = 8  # a program waits for each of its loads, so several share a processor

BiasPlan = Callable[[Tensors, Work], Tensor]


class InputStrides(NamedTuple):
    q: Strides
    k: Strides
    v: Strides
    d_out: Strides


def plan(problem: Problem, layouts: Layouts, of_slopes: bool, merged: bool) -> BiasPlan:
    width = problem.dim + problem.v_dim
    rows, keys, warps, _ = hinted_tile(problem, "backward", width_of(problem)) or (64, 64, 4, 1)
    return plan_tuned(
        "bias_gradient",
        problem,
        space_around(problem, Config(rows, keys, warps, 1), width, width, 64),
        functools.partial(_plan_with, problem, layouts, of_slopes, merged),
        lambda: [*describe_products(problem), "of the slopes" if of_slopes else "of the mask"],
    )


def _plan_with(
    problem: Problem, layouts: Layouts, of_slopes: bool, merged: bool, config: Config
) -> BiasPlan:
    mask, extent = problem.tensors.mask, extent_of(problem)
    scores = (problem.batch, problem.heads, problem.q_len, problem.k_len)
    shape = (*scores[:3], 1) if of_slopes or mask is None else (1, 1, 1, 1, *mask.shape)[-4:]
    sums_rows, sums_keys = shape[2] < scores[2], shape[3] < scores[3]

    def tiles_of(shape: Sequence[int]) -> ScoreAxes:
        batch, heads, rows, keys = shape
        return ScoreAxes(batch, heads, cdiv(rows, config.block_m), cdiv(keys, config.block_n))

    # A result that is linear in length keeps its items and heads apart, which makes more programs.
    is_linear = of_slopes or sums_rows or sums_keys
    planes = scores[:2] if is_linear else _planes_that_fill(problem, tiles_of(shape))
    in_parts, shape = is_linear or planes != shape[:2], (*planes, *shape[2:])
    tile = config.block_m, config.block_n
    tiling = Tiling(problem, *tile, training=True, padded=True, summarises=False)
    inputs, gather = (layouts.q, layouts.k, layouts.v, layouts.d_out), tiling.gatherer(extent)
    arguments = describe(problem, inputs)
    arguments |= {
        "tiling": tiling.scalars(extent),
        "strides": InputStrides._make(strides_in(arguments["ALIGN"], x) for x in inputs),
        "shape": ScoreAxes(*shape),
        "all_tiles": tiles_of(scores),
        "BLOCK_V": slice_width(problem, problem.v_dim),
        "SUMS_ROWS": sums_rows,
        "SUMS_KEYS": sums_keys or of_slopes,
        "OF_SLOPES": of_slopes,
        "OWN_DELTA": of_slopes and not merged,
    }
    programs = math.prod(tiles_of(shape))
    launch = Launch(
        _kernel(), problem.device, programs, arguments | config.constants, config.options
    )

    def run(tensors: Tensors, work: Work) -> Tensor:
        source = tensors.alibi if of_slopes else tensors.mask
        assert source is not None
        gradient = source.new_empty(shape, dtype=torch.float32 if in_parts else source.dtype)
        by_row = work.d_lse if of_slopes else None, work.terms
        extras = NO_EXTRAS if gather is None else gather(tensors, work.seed)
        launch(tensors.q, work.d_out, tensors.k, tensors.v, gradient, *by_row, extras)
        gradient = gradient.sum((2, 3)) if of_slopes else gradient
        return gradient.sum_to_size(source.shape).to(source.dtype)

    return run


def _planes_that_fill(problem: Problem, tiles: ScoreAxes) -> tuple[int, int]:
    """The items and heads to keep apart, as partial sums, where a mask's own tiles are too few.

    Swin shares three tiles among thousands of windows.
    """
    wanted = PROGRAMS_PER_PROCESSOR * gpu_of(problem).processors
    in_plane = tiles.row * tiles.key
    items = min(max(wanted // (tiles.head * in_plane), tiles.batch), problem.batch)
    return items, min(max(wanted // (items * in_plane), tiles.head), problem.heads)


@functools.cache
def _kernel() -> Kernel:
    from heedful._backends.triton.kernels.bias_gradient import bias_gradient

    inputs = dict.fromkeys(("q", "d_out", "k", "v"), TENSOR)
    result = {"gradient": Operand(FLOATS, (4,), contiguous=True), "d_lse": D_LSE}
    return Kernel(bias_gradient, {**inputs, **result, **PASS_OPERANDS})
