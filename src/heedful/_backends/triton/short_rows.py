"""Plans for many rows of few keys, which memory bounds: small tiles, and one backward launch."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from heedful._backends.base import BackwardPlan
from heedful._backends.common.layouts import MIN_BLOCK, launch_options, overlaps_launches
from heedful._backends.common.mask_summary import MaskView
from heedful._backends.common.passes import (
    STATISTICS,
    Layouts,
    contiguous_layout,
    gradient_layout,
    is_ordinary,
    width_of,
)
from heedful._backends.common.records import Strides
from heedful._backends.common.resizing import extent_of
from heedful._backends.common.tiling import (
    EXTRAS,
    NO_EXTRAS,
    SHORT_WALK,
    Layout,
    Tiling,
    strides_in,
)
from heedful._backends.triton import group_sums, tiles
from heedful._backends.triton.hints import is_measured
from heedful._backends.triton.operands import TENSOR, describe, layout_of, slice_width
from heedful._runtime.choosing import plan_tuned
from heedful._runtime.gpu import gpu_of
from heedful._runtime.launcher import Kernel, Launch, Operand
from heedful._runtime.memory import empty
from heedful._runtime.shapes import cdiv, is_traced, power_of_two_from
from heedful._runtime.tuning.keys import bucket
from heedful._runtime.tuning.space import Space
from heedful._spec.gradients import Gradients, Results, Wanted
from heedful._spec.options import FLOATS, Tensors
from heedful._spec.problem import Problem

MOST_KEYS = 128
MOST_FLOAT32_KEYS = 32
MOST_FORWARD_KEYS = 64
MOST_DIM = 128
LEAST_ROWS = 2**14  # a smaller call keeps to the kernels that serve every length


class ShortStrides(NamedTuple):
    q: Strides
    k: Strides
    v: Strides
    d_out: Strides
    d_q: Strides
    d_k: Strides
    d_v: Strides


class Shares(NamedTuple):
    runs: int  # programs that share the items of a head
    parts: int  # programs that share the rows of a KV head


@dataclass(frozen=True)
class Tile:
    block_m: int
    block_n: int
    warps: int
    stages: int
    programs: int  # for each processor


@dataclass(frozen=True)
class Config:
    """What the kernel is compiled for."""

    block_m: int
    block_n: int
    block_d: int
    block_v: int
    dim: int
    v_dim: int
    align: int
    precision: str
    fast_tanh: bool
    overlaps: bool
    cuts_below: bool
    walks_items: bool
    shares_mask: bool  # between items


def suits_forward(problem: Problem) -> bool:
    """Whether the portable kernel serves it best, in small tiles. Measured on an H200."""
    if not is_many(problem) or (width := width_of(problem)) > MOST_DIM:
        return False
    has_mask = problem.tensors.mask is not None
    if problem.k_len > MOST_FORWARD_KEYS:  # small tiles have no summary
        is_float32 = problem.dtype.itemsize == 4
        return is_float32 and width == 64 and not has_mask and problem.k_len <= SHORT_WALK
    if problem.q_len <= MOST_FORWARD_KEYS or problem.dtype.itemsize == 4:
        return True
    return width == 64 and (has_mask or problem.k_len <= 32 or problem.v_dim % 16 > 0)


def suits_backward(problem: Problem) -> bool:
    tensors, width = problem.tensors, width_of(problem)
    if tensors.alibi is not None or tensors.sinks is not None or problem.variant.return_lse:
        return False  # their gradients take `delta`
    # The registers must hold the keys' sums.
    most_keys = (MOST_KEYS if problem.dtype.itemsize == 2 else MOST_FLOAT32_KEYS) * 64 // width
    return is_many(problem) and width <= MOST_DIM and problem.k_len <= most_keys


def needs_remainder(problem: Problem) -> bool:
    """The short backward pass does not read the output. An operator returns one anyway."""
    return not problem.forward_only and (problem.through_operator or not suits_backward(problem))


def is_many(problem: Problem) -> bool:
    """Whether the rows fill the GPU. It goes by powers of two, as the plans of a family do."""
    if not is_measured(problem) or is_traced(problem.tensors.q):
        return False
    if problem.packed or problem.cache is not None or problem.rare_options:
        return False
    return fills_gpu(problem.batch, problem.heads, problem.q_len)


def fills_gpu(batch: int, heads: int, q_len: int) -> bool:
    return bucket(batch) * heads * max(bucket(q_len), MOST_KEYS) >= LEAST_ROWS


def forward_tile(problem: Problem) -> tiles.Config:
    rows, keys = (power_of_two_from(x, MIN_BLOCK) for x in (problem.q_len, problem.k_len))
    rows = min(rows, 64)
    if problem.dtype.itemsize == 4 and keys > 32:
        return tiles.Config(rows, 32, rows // MIN_BLOCK, 2 if width_of(problem) == 64 else 1)
    return tiles.Config(rows, keys, rows // MIN_BLOCK, 1)


def _choose_tile(problem: Problem) -> Tile:
    keys = power_of_two_from(problem.k_len, MIN_BLOCK)
    warps = keys // MIN_BLOCK
    programs = 16 // warps if warps < 4 else 8 // warps
    return Tile(keys, keys, warps, 2 if problem.dtype.itemsize == 2 else 1, programs)


def plan_backward(problem: Problem, results: Results, wanted: Wanted) -> BackwardPlan:
    best = _choose_tile(problem)
    space = Space([best, replace(best, stages=1), replace(best, block_m=32, stages=1)], {})
    d_out = layout_of(results.d_out) if is_ordinary(results.d_out) else None
    plan_with = functools.partial(_plan_with, problem, d_out, wanted)
    return plan_tuned("short_backward", problem, space, plan_with, lambda: None)


def _plan_with(problem: Problem, d_out: Layout | None, wanted: Wanted, tile: Tile) -> BackwardPlan:
    """Without a layout, dO is copied."""
    tensors = problem.tensors
    q, k, v = tensors.qkv
    batch, heads, kv_heads = problem.batch, problem.heads, problem.kv_heads
    steps = cdiv(problem.q_len, tile.block_m) * heads // kv_heads
    programs = tile.programs * gpu_of(problem).processors
    if steps == 1:
        # One program too many would take a second wave, as long as the first.
        shares = Shares(min(max(programs // heads, 1), batch), 1)
    else:
        shares = Shares(batch, min(max(programs // (batch * kv_heads), 1), steps))
    shares_mask = steps == 1 and tensors.mask is not None and MaskView(problem).shape[0] == 1

    copies, lanes = d_out is None, kv_heads * shares.parts
    layouts = Layouts(
        layout_of(q), layout_of(k), layout_of(v),
        d_out or contiguous_layout((*q.shape[:3], problem.v_dim)),
        gradient_layout(q, heads), gradient_layout(k, lanes), gradient_layout(v, lanes),
    )  # fmt: skip
    facts, variant = describe(problem, layouts), problem.variant
    has_floor = variant.left is not None or tensors.documents is not None
    config = Config(
        tile.block_m, tile.block_n, facts["BLOCK_D"], slice_width(problem, problem.v_dim),
        problem.dim, problem.v_dim, facts["ALIGN"], facts["PRECISION"], facts["FAST_TANH"],
        overlaps_launches(problem), has_floor, steps == 1, shares_mask,
    )  # fmt: skip
    tiling = Tiling(problem, tile.block_m, tile.block_n, training=True, summarises=False)
    extent = extent_of(problem)
    arguments = {
        "tiling": tiling.scalars(extent),
        "strides": ShortStrides._make(strides_in(config.align, x) for x in layouts),
        "shares": shares,
        "scale": problem.scale,
        "CONFIG": config,
    }
    options = launch_options(problem, tile.warps) | {"num_stages": tile.stages}
    launch = Launch(_kernel(), problem.device, shares.runs * lanes, arguments, options)
    gather = tiling.gatherer(extent)
    add_parts = group_sums.plan(problem, layouts, lanes) if shares.parts > 1 else None
    part_dtype = problem.dtype if add_parts is None else torch.float32
    mask_shape = shares.runs if shares_mask else batch, heads, problem.q_len, problem.k_len

    def run(tensors: Tensors, results: Results) -> Gradients:
        q, mask, d_out = tensors.q, tensors.mask, results.d_out
        d_out = d_out.clone(memory_format=torch.contiguous_format) if copies else d_out
        d_q = empty(q, q.dtype, *layouts.d_q)
        d_k: Tensor | None = empty(q, part_dtype, *layouts.d_k)
        d_v: Tensor | None = empty(q, part_dtype, *layouts.d_v)
        d_mask = None
        if wanted.mask and mask is not None:
            is_whole = mask.shape == mask_shape and mask.dtype != torch.float64
            d_mask = empty(q, mask.dtype if is_whole else torch.float32, mask_shape)
        extras = NO_EXTRAS if gather is None else gather(tensors, results.seed)
        statistics = results.statistics.contiguous()
        launch(q, tensors.k, tensors.v, d_out, d_q, d_k, d_v, d_mask, statistics, extras)
        if add_parts is not None:
            d_k, d_v = add_parts(d_k, d_v)
        if d_mask is not None and mask is not None:
            d_mask = d_mask.sum_to_size(mask.shape).to(mask.dtype)
        return Gradients(
            d_q if wanted.q else None, d_k if wanted.k else None, d_v if wanted.v else None, d_mask
        )

    return run


@functools.cache
def _kernel() -> Kernel:
    from heedful._backends.triton.kernels.short_backward import short_backward

    tensors = dict.fromkeys(("q", "k", "v", "d_out", "d_q", "d_k", "d_v"), TENSOR)
    d_mask = Operand(FLOATS, (4,), contiguous=True, optional=True)
    return Kernel(
        short_backward, {**tensors, "d_mask": d_mask, "statistics": STATISTICS, "extras": EXTRAS}
    )
