"""Plans for the backward pass of calls with `indices`, or with very wide heads."""

import functools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from heedful._backends.base import BackwardPlan
from heedful._backends.common.layouts import INDEX, MIN_BLOCK
from heedful._backends.common.mask_summary import MaskView
from heedful._backends.common.records import MaskScalars, ScoreScalars
from heedful._backends.common.split_k import options_of
from heedful._backends.common.tiling import (
    MASK_TENSORS,
    SCORE_TENSORS,
    mask_scalars,
    score_scalars,
    strides_in,
)
from heedful._backends.triton.decode import MAX_DIM
from heedful._backends.triton.gradient_strides import GradientStrides
from heedful._backends.triton.operands import RESULT, TENSOR, describe, layout_of
from heedful._runtime.choosing import plan_tuned
from heedful._runtime.gpu import gpu_of
from heedful._runtime.launcher import Kernel, Launch, Operand
from heedful._runtime.shapes import cdiv, power_of_two_from
from heedful._runtime.tuning.space import Space
from heedful._spec.boundaries import Bounds, faulty_tokens, screen
from heedful._spec.gradients import (
    Gradients,
    Request,
    Results,
    Wanted,
    empty_gradient,
    sinks_gradient,
)
from heedful._spec.options import Tensors, Variant
from heedful._spec.problem import Problem, lse_shape

SLICE_WIDTH = 64


@dataclass(frozen=True)
class Shape:
    block_m: int
    block_n: int
    warps: int


@dataclass(frozen=True)
class Config:
    block_m: int
    block_n: int
    kv_heads: int
    group: int
    dim: int
    v_dim: int
    slice_width: int
    align: int
    index_block: int
    precision: str
    fast_tanh: bool
    mods: None = None  # `why_not` refuses users' functions


class Packing(NamedTuple):
    owners: Any = None  # [tokens]: each query's sequence, or -1
    cu_seqlens_q: Any = None
    cu_seqlens_k: Any = None


class Scalars(NamedTuple):
    q_tokens: int
    k_tokens: int
    scale: float
    mask: MaskScalars
    scoring: ScoreScalars
    strides: GradientStrides


def suits(problem: Problem) -> bool:
    return problem.tensors.indices is not None or problem.dim > MAX_DIM


def why_not(problem: Problem, can_repeat: bool) -> str | None:
    """For a call that `suits`, in either pass. If it `can_repeat`, it may be deterministic."""
    tensors, request = problem.tensors, problem.request
    kind = "indices" if tensors.indices is not None else f"head dims past {MAX_DIM}"
    if problem.variant.dropout > 0:
        return f"takes no dropout with {kind}"
    if request is None:
        return None
    if (request.deterministic and not can_repeat) or request.merged:
        return f"has no {'merged' if request.merged else 'deterministic'} gradients with {kind}"
    if request.wanted.mask or request.wanted.alibi or problem.variant.mods is not None:
        return f"has no gradients of a mask or slopes, or through users' functions, with {kind}"
    return None


def plan(problem: Problem, results: Results, request: Request) -> BackwardPlan:
    group, wide = problem.heads // problem.kv_heads, problem.dim + problem.v_dim > MAX_DIM
    block_m = min(power_of_two_from(group, MIN_BLOCK), 32 if wide else 64)
    shapes = [Shape(block_m, 32 if wide else 64, 8 if wide else 4), Shape(16, 16, 4)]
    if gpu_of(problem).vendor == "interpreter":
        shapes = [Shape(block_m, 64, 4)]
    plan_with = functools.partial(_plan_with, problem, results, request)
    return plan_tuned("backward_by_tokens", problem, Space(shapes, {}), plan_with, lambda: None)


def _plan_with(problem: Problem, results: Results, request: Request, shape: Shape) -> BackwardPlan:
    (q, k, v), variant, wanted = problem.tensors.qkv, problem.variant, request.wanted
    sums = (empty_gradient(x.to("meta")) for x in (q, k, v))
    layouts = [layout_of(x) for x in (q, k, v, results.d_out, *sums)]
    constants, group = describe(problem, layouts), problem.heads // problem.kv_heads
    config = Config(
        shape.block_m, shape.block_n, problem.kv_heads, group, problem.dim, problem.v_dim,
        min(power_of_two_from(max(problem.dim, problem.v_dim), MIN_BLOCK), SLICE_WIDTH),
        constants["ALIGN"], variant.index_block, constants["PRECISION"], constants["FAST_TANH"],
    )  # fmt: skip
    mask = None if problem.tensors.mask is None else MaskView(problem)
    as_read = replace(problem, tensors=with_indices_as_read(problem.tensors))
    axis, batch = 0 if problem.packed else 2, problem.batch
    scalars = Scalars(
        q.shape[axis], k.shape[axis], problem.scale,
        mask_scalars(as_read, None if mask is None else mask.strides), score_scalars(problem),
        GradientStrides(*(strides_in(config.align, x) for x in layouts)),
    )  # fmt: skip
    programs = q.shape[:-1].numel() // group * cdiv(group, shape.block_m)
    arguments = {"scalars": scalars, "CONFIG": config}
    options = {"num_warps": shape.warps, "num_stages": 1}
    launch = Launch(_kernel(), problem.device, programs, arguments, options)

    def run(tensors: Tensors, results: Results) -> Gradients:
        q, k, v = tensors.qkv
        d_q = empty_gradient(q).zero_()
        d_k, d_v = zero_sums(k) if wanted.k else None, zero_sums(v) if wanted.v else None
        deltas = q.new_zeros(lse_shape(q), dtype=torch.float32)
        if results.d_lse is not None:
            deltas -= results.d_lse
        packing, bounds = packing_of(tensors, variant)
        masks, scores = options_of(with_indices_as_read(tensors), mask, batch)
        launch(q, k, v, results.d_out, d_q, d_k, d_v, deltas, packing, masks, scores)
        found = Gradients(d_q if wanted.q else None, d_k, d_v)
        return finish_gradients(found, tensors, results, wanted, deltas, bounds)

    return run


def packing_of(tensors: Tensors, variant: Variant) -> tuple[Packing, Bounds | None]:
    if tensors.cu_seqlens_q is None:
        return Packing(), None
    bounds = screen(tensors, variant)
    return Packing(bounds.owners(len(tensors.q)), bounds.q, bounds.k), bounds


def finish_gradients(
    found: Gradients, tensors: Tensors, results: Results, wanted: Wanted, deltas: Tensor,
    bounds: Bounds | None,
) -> Gradients:  # fmt: skip
    """Marks faulty sequences, rounds the sums, and adds the sinks' gradient."""
    if bounds is not None:
        for x, side in (found.q, bounds.q), (found.k, bounds.k), (found.v, bounds.k):
            if x is not None:
                x.masked_fill_(faulty_tokens(side, bounds.faulty, len(x))[:, None, None], torch.nan)
    d_sinks = None
    if wanted.sinks and tensors.sinks is not None:
        d_sinks = sinks_gradient(tensors.sinks, results.statistics[0], deltas)
    d_k, d_v = (None if x is None else x.to(tensors.q.dtype) for x in (found.k, found.v))
    return Gradients(found.q, d_k, d_v, sinks=d_sinks)


def zero_sums(x: Tensor) -> Tensor:
    return torch.zeros_like(empty_gradient(x.to("meta")), dtype=torch.float32, device=x.device)


def with_indices_as_read(tensors: Tensors) -> Tensors:
    """Kernels take packed indices as one item."""
    if tensors.indices is None or tensors.indices.dim() == 4:
        return tensors
    return tensors._replace(indices=tensors.indices.transpose(0, 1)[None])


@functools.cache
def _kernel() -> Kernel:
    from heedful._backends.triton.kernels.by_tokens import backward_by_tokens

    operands = {
        **dict.fromkeys(("q", "k", "v", "d_out", "d_q"), TENSOR),
        **dict.fromkeys(("d_k", "d_v"), RESULT),
        "deltas": Operand((torch.float32,), (2, 3), contiguous=True),
        "packing": Packing(INDEX, INDEX, INDEX),
        "masks": MASK_TENSORS,
        "scores": SCORE_TENSORS,
    }
    return Kernel(backward_by_tokens, operands)
