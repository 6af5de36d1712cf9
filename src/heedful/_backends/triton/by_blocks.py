"""Plans for the backward pass of calls with block indices."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from heedful._backends.base import BackwardPlan
from heedful._backends.common.layouts import INDEX, MIN_BLOCK
from heedful._backends.common.passes import STATISTICS
from heedful._backends.common.records import MaskScalars
from heedful._backends.common.split_k import options_of
from heedful._backends.common.tiling import MASK_TENSORS, mask_scalars, score_scalars, strides_in
from heedful._backends.triton import backward
from heedful._backends.triton.by_tokens import (
    Packing,
    finish_gradients,
    packing_of,
    with_indices_as_read,
    zero_sums,
)
from heedful._backends.triton.gradient_strides import GradientStrides
from heedful._backends.triton.operands import RESULT, TENSOR, describe, layout_of
from heedful._runtime.choosing import plan_tuned
from heedful._runtime.launcher import Kernel, Launch, Operands
from heedful._runtime.shapes import cdiv, is_traced, power_of_two_from
from heedful._runtime.tuning.space import Space
from heedful._runtime.wide import Wide
from heedful._spec.gradients import PLANES, Gradients, Request, Results, empty_gradient
from heedful._spec.options import Tensors
from heedful._spec.problem import Problem, lse_shape

SMALLEST_BLOCK = 32
MAX_DIM = 128
BIN_ROWS = 2048  # on average: enough to outweigh a program's adding to dK and dV
_OPTIONS = {"packing": Packing(INDEX, INDEX, INDEX), "masks": MASK_TENSORS}
OPERANDS: Operands = {
    **dict.fromkeys(("q", "k", "v", "d_out"), TENSOR),
    "terms": STATISTICS,
    **dict.fromkeys(("d_q", "d_k", "d_v"), RESULT),
    **dict.fromkeys(("choices", "starts"), INDEX),
    **_OPTIONS,
}


@dataclass(frozen=True)
class Shape:
    block_m: int
    block_n: int
    warps: int
    stages: int
    least_width: int = MIN_BLOCK
    interleaves: bool = False  # the columns of dQ's sums


@dataclass(frozen=True)
class Config:
    block_m: int
    block_n: int
    block_d: int
    block_v: int
    kv_heads: int
    group: int
    dim: int
    v_dim: int
    align: int
    index_block: int


class Scalars(NamedTuple):
    q_tokens: int
    k_tokens: int
    all_rows: Wide
    run_tokens: int
    runs: int  # of an item
    blocks: int
    scale: float
    mask: MaskScalars
    strides: GradientStrides


def suits(problem: Problem) -> bool:
    tensors, scoring = problem.tensors, score_scalars(problem)
    if tensors.indices is None or not tensors.indices.numel() or is_traced(tensors.q):
        return False
    changes = tensors.mask, tensors.alibi, scoring.tanh_scale, scoring.rescale
    choices = tensors.indices.numel() * problem.kv_heads // tensors.indices.shape[1]
    return (
        all(x is None for x in changes)
        and not problem.deterministic
        and problem.dtype.itemsize == 2
        and problem.variant.index_block >= SMALLEST_BLOCK
        and max(problem.dim, problem.v_dim) <= MAX_DIM
        and choices * problem.heads // problem.kv_heads < 2**31
    )


def plan(problem: Problem, results: Results, request: Request) -> BackwardPlan:
    best = Shape(32, min(power_of_two_from(problem.variant.index_block, 1), 64), 4, 3)
    plan_with = functools.partial(plan_kernel, _kernels()[1], problem, results, request)
    space = Space([best, Shape(16, 32, 4, 1)], {})
    return plan_tuned("backward_by_blocks", problem, space, plan_with, lambda: None)


def plan_kernel(
    kernel: Kernel, problem: Problem, results: Results, request: Request, shape: Shape
) -> BackwardPlan:
    (q, k, v), variant, wanted = problem.tensors.qkv, problem.variant, request.wanted
    sums = (empty_gradient(x.to("meta")) for x in (q, k, v))
    layouts = [layout_of(x) for x in (q, k, v, results.d_out, *sums)]
    block_d, block_v = (
        power_of_two_from(x, shape.least_width) for x in (problem.dim, problem.v_dim)
    )
    config = Config(
        shape.block_m, shape.block_n, block_d, block_v,
        problem.kv_heads, problem.heads // problem.kv_heads, problem.dim, problem.v_dim,
        describe(problem, layouts)["ALIGN"], variant.index_block,
    )  # fmt: skip
    as_read, axis = with_indices_as_read(problem.tensors), 0 if problem.packed else 2
    mask = mask_scalars(replace(problem, tensors=as_read))
    assert mask.chosen is not None
    chosen, tokens, rows = mask.chosen, q.shape[axis], q.shape[:-1].numel()
    blocks = cdiv(k.shape[axis], variant.index_block) + (problem.batch if problem.packed else 0)
    run_tokens = min(cdiv(BIN_ROWS * blocks, chosen * config.group), tokens)
    scalars = Scalars(
        tokens, k.shape[axis], Wide(rows), run_tokens, cdiv(tokens, run_tokens), blocks,
        problem.scale, mask, GradientStrides(*(strides_in(config.align, x) for x in layouts)),
    )  # fmt: skip
    units = rows // config.group
    bin_count = units // tokens * scalars.runs * blocks
    arguments = {"scalars": scalars, "CONFIG": config}
    bin_choices = Launch(_kernels()[0], problem.device, units, arguments, {"num_warps": 1})
    programs = bin_count * cdiv(variant.index_block, shape.block_n)
    options = {"num_warps": shape.warps, "num_stages": shape.stages}
    launch = Launch(kernel, problem.device, programs, arguments, options)
    prepare = _plan_prepare(problem, results, config.block_d if wanted.q else 0)
    row_shape, batch = lse_shape(q), problem.batch

    def run(tensors: Tensors, results: Results) -> Gradients:
        (q, k, v), d_out = tensors.qkv, results.d_out
        terms = q.new_empty(PLANES, *row_shape, dtype=torch.float32)
        sums = terms.new_empty(*row_shape, config.block_d) if wanted.q else None
        d_lse = None if results.d_lse is None else results.d_lse.contiguous()
        statistics = results.statistics.contiguous()
        prepare(results.out, results.remainder, d_out, d_lse, statistics, terms, sums)
        d_k, d_v = zero_sums(k) if wanted.k else None, zero_sums(v) if wanted.v else None
        packing, bounds = packing_of(tensors, variant)
        masks, _ = options_of(with_indices_as_read(tensors), None, batch)
        bins = q.new_empty(units * chosen, dtype=torch.int32)
        bin_choices(bins, packing, masks)
        bins, order = bins.sort()
        numbers = torch.arange(bin_count + 1, dtype=bins.dtype, device=q.device)
        starts = torch.searchsorted(bins, numbers, out_int32=True)
        launch(q, k, v, d_out, terms, sums, d_k, d_v, order.int() // chosen, starts, packing, masks)
        d_q = None if sums is None else _round_sums(sums, q, scalars.scale, shape.interleaves)
        found = Gradients(d_q, d_k, d_v)
        return finish_gradients(found, tensors, results, wanted, terms[0], bounds)

    return run


def _round_sums(sums: Tensor, q: Tensor, scale: float, are_interleaved: bool) -> Tensor:
    d_q = target = empty_gradient(q)
    sums = (sums if q.dim() == 4 else sums.transpose(0, 1))[..., : q.shape[-1]]
    if are_interleaved:
        sums = sums.unflatten(-1, (-1, 4, 2, 2)).transpose(-3, -2)
        target = d_q.view(sums.shape)
    torch.mul(sums, scale, out=target)
    return d_q


def _plan_prepare(problem: Problem, results: Results, sums_width: int) -> Callable[..., None]:
    read = results.out, results.d_out, results.out, results.remainder
    layouts = [layout_of(x) for x in read if x is not None]
    fixed = describe(problem, layouts) | {"SUMS_WIDTH": sums_width}
    strides = backward.RowStepStrides(*(strides_in(fixed["ALIGN"], x) for x in layouts))
    return backward.plan_rows(problem, fixed, (lse_shape(problem.tensors.q), strides), loops=True)


@functools.cache
def _kernels() -> tuple[Kernel, Kernel]:
    from heedful._backends.triton.kernels.by_blocks import backward_by_blocks, bin_choices

    return Kernel(bin_choices, {"bins": INDEX, **_OPTIONS}), Kernel(backward_by_blocks, OPERANDS)
