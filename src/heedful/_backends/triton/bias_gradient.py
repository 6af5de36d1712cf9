"""Plans for the gradient of an additive mask, and of ALiBi's slopes."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from heedful._backends.common.passes import D_LSE, PASS_OPERANDS, Work, width_of
from heedful._backends.common.records import ScoreAxes
from heedful._backends.common.tiling import Tiling
from heedful._backends.triton.hints import hinted_tile
from heedful._backends.triton.operands import (
    TENSOR,
    describe,
    describe_products,
    layout_of,
    slice_width,
)
from heedful._backends.triton.tiles import Config, space_around
from heedful._runtime.choosing import plan_tuned
from heedful._runtime.launcher import Kernel, Launch, Operand
from heedful._runtime.shapes import cdiv
from heedful._spec.call import Tensors
from heedful._spec.problem import FLOATS, Problem

BiasPlan = Callable[[Tensors, Work], Tensor]


def plan(problem: Problem, d_out: Tensor, of_slopes: bool, merged: bool) -> BiasPlan:
    width = problem.dim + problem.v_dim
    rows, keys, warps, _ = hinted_tile(problem, "backward", width_of(problem)) or (64, 64, 4, 1)
    return plan_tuned(
        "bias_gradient",
        problem,
        space_around(problem, Config(rows, keys, warps, 1), width, width, 64),
        functools.partial(_plan_with, problem, d_out, of_slopes, merged),
        lambda: [*describe_products(problem), "of the slopes" if of_slopes else "of the mask"],
    )


def _plan_with(
    problem: Problem, d_out: Tensor, of_slopes: bool, merged: bool, config: Config
) -> BiasPlan:
    q, k, v, mask = problem.tensors[:4]
    scores = (problem.batch, problem.heads, problem.q_len, problem.k_len)
    shape = (*scores[:3], 1) if of_slopes or mask is None else (1, 1, 1, 1, *mask.shape)[-4:]
    sums_rows, sums_keys = shape[2] < scores[2], shape[3] < scores[3]
    # A result that is linear in length keeps its items and heads apart, which makes more programs.
    in_parts = of_slopes or sums_rows or sums_keys
    shape = (*scores[:2], *shape[2:]) if in_parts else shape
    tiles, all_tiles = (
        [*x[:2], cdiv(x[2], config.block_m), cdiv(x[3], config.block_n)] for x in (shape, scores)
    )
    tiling = Tiling(problem, config.block_m, config.block_n, training=True, padded=True)
    inputs = {"q": q, "d_out": d_out, "k": k, "v": v}
    arguments = describe(problem, **{name: layout_of(x) for name, x in inputs.items()}) | {
        "tiling": tiling.scalars,
        "shape": ScoreAxes(*shape),
        "repeats": ScoreAxes._make(
            whole // own for whole, own in zip(all_tiles, tiles, strict=True)
        ),
        "BLOCK_V": slice_width(problem, problem.v_dim),
        "SUMS_ROWS": sums_rows,
        "SUMS_KEYS": sums_keys or of_slopes,
        "OF_SLOPES": of_slopes,
        "OWN_DELTA": of_slopes and not merged,
    }
    launch = Launch(
        _kernel(), problem.device, math.prod(tiles), arguments | config.constants, config.options
    )

    def run(tensors: Tensors, work: Work) -> Tensor:
        source = tensors.alibi if of_slopes else tensors.mask
        assert source is not None
        gradient = source.new_empty(shape, dtype=torch.float32 if in_parts else source.dtype)
        by_row = work.d_lse if of_slopes else None, work.terms
        extras = tiling.extras(tensors, work.seed)
        launch(tensors.q, work.d_out, tensors.k, tensors.v, gradient, *by_row, extras)
        gradient = gradient.sum((2, 3)) if of_slopes else gradient
        return gradient.sum_to_size(source.shape).to(source.dtype)

    return run


@functools.cache
def _kernel() -> Kernel:
    from heedful._backends.triton.kernels.bias_gradient import bias_gradient

    inputs = dict.fromkeys(("q", "d_out", "k", "v"), TENSOR)
    result = {"gradient": Operand(FLOATS, (4,), contiguous=True), "d_lse": D_LSE}
    return Kernel(bias_gradient, {**inputs, **result, **PASS_OPERANDS})
