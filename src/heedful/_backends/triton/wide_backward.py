"""Plans for the backward pass of wide heads, in chunks of scores that cross memory."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from heedful._backends.common.passes import (
    PASS_OPERANDS,
    Layouts,
    Pass,
    PassPlan,
    Work,
    group_heads_of,
    width_of,
)
from heedful._backends.common.records import Strides
from heedful._backends.common.resizing import Launches, extent_of
from heedful._backends.common.segments import LONGEST_CHAIN
from heedful._backends.common.tiling import NO_EXTRAS, Tiling, strides_in
from heedful._backends.triton import short_rows
from heedful._backends.triton.bias_gradient import InputStrides
from heedful._backends.triton.hints import is_measured
from heedful._backends.triton.operands import DTYPES, TENSOR, describe
from heedful._runtime.choosing import plan_tuned
from heedful._runtime.gpu import gpu_of
from heedful._runtime.launcher import Kernel, Launch, Operand
from heedful._runtime.memory import empty
from heedful._runtime.shapes import cdiv, is_traced, power_of_two_from
from heedful._runtime.tuning.keys import bucket
from heedful._runtime.tuning.space import Space
from heedful._spec.dropout import boost_of
from heedful._spec.options import Tensors
from heedful._spec.problem import Problem

PASSES = [Pass(True, True, True, True)]
CHUNK_BYTES = 2**28  # of the weights, and again of the gradients
MOST_FLOAT32_KEYS = 4096  # with more, a chunk has too few rows to fill the processors
LEAST_HEADS = 16  # a smaller call keeps to the kernels that serve every length


@dataclass(frozen=True)
class Config:
    tile: int  # rows, and keys
    width: int  # dims of a gradient's tile
    step: int  # terms of a sum at a time
    warps: int
    stages: int


class Chunk(NamedTuple):
    """Some tiles of rows, of some planes. A plane is one head of one item."""

    first_plane: int
    planes: int
    first_row_tile: int
    row_tiles: int
    key_tiles: int


class ProductStrides(NamedTuple):
    factors: Strides
    result: Strides


def suits(problem: Problem) -> bool:
    """It goes by powers of two, as the plans of a family do."""
    tensors, width, is_half = problem.tensors, width_of(problem), problem.dtype.itemsize == 2
    # With these, the rows that see a tile of keys are not one run.
    others = tensors.cu_seqlens_q, tensors.documents, tensors.prefix, problem.variant.shared_prefix
    if not is_measured(problem) or problem.rare_options or any(x is not None for x in others):
        return False
    keys, rows = bucket(problem.k_len), bucket(problem.q_len) * group_heads_of(problem)
    if max(keys, rows) > LONGEST_CHAIN[problem.dtype] or is_traced(tensors.q):
        return False
    if width > 256:
        return True
    if not is_half:  # whose products take so long that memory does not count
        is_wide = min(problem.dim, problem.v_dim) > 32
        return is_wide and keys <= MOST_FLOAT32_KEYS and short_rows.is_many(problem)
    return width == 256 and _is_small(problem)


def _is_small(problem: Problem) -> bool:
    """Whether a fused pass, with its tiles of 128 keys, would leave processors idle for long."""
    heads = bucket(problem.batch) * problem.heads
    tiles, processors = cdiv(bucket(problem.k_len), 128), gpu_of(problem).processors
    most = 2 * processors if tiles <= 2 and problem.q_len <= 256 else processors // 2
    return heads >= LEAST_HEADS and heads * tiles <= most


def _choose_config(problem: Problem) -> Config:
    """Measured on an H200."""
    if problem.dtype.itemsize == 4:
        is_small = width_of(problem) == 64 or problem.k_len <= 64
        return Config(64, 64, 32, 4, 2) if is_small else Config(128, 128, 32, 8, 3)
    return Config(128, 256, 64, 8, 4) if width_of(problem) > 256 else Config(64, 64, 64, 4, 3)


def plan_pass(problem: Problem, layouts: Layouts, kind: Pass) -> PassPlan:
    best = _choose_config(problem)
    space = Space([best, replace(best, stages=1)], {})
    plan_with = functools.partial(_plan_with, problem, layouts)
    return plan_tuned("wide_backward", problem, space, plan_with, lambda: None)


def _plan_with(problem: Problem, layouts: Layouts, config: Config) -> PassPlan:
    tile = config.tile
    group_heads, extent = group_heads_of(problem), extent_of(problem)
    tiling = Tiling(problem, tile, tile, training=True, summarises=False)
    fixed = describe(problem, layouts)
    fixed |= {"tiling": tiling.scalars(extent), "TILE": tile, "STEP": config.step}
    align, gather = fixed["ALIGN"], tiling.gatherer(extent)
    chunks = list(_cut(problem, group_heads, tile))

    def launches_of(kernel: Kernel, **arguments: Any) -> Launches:
        options = {"num_warps": config.warps, "num_stages": config.stages}
        return Launches(kernel, problem.device, fixed | arguments, options)

    def plan_product(factors: Any, result: Any, scale: float, by_keys: bool) -> list[Launch]:
        dim, heads = result[0][-1], group_heads if by_keys else 1
        width = min(power_of_two_from(dim, 16), config.width)
        launches = launches_of(
            _kernels()[1],
            strides=ProductStrides(strides_in(align, factors), strides_in(align, result)),
            group_heads=heads, scale=scale, DIM=dim, WIDTH=width, BY_KEYS=by_keys,
        )  # fmt: skip
        return [
            launches.sized(
                x.planes // heads * (x.key_tiles if by_keys else x.row_tiles) * cdiv(dim, width),
                (), chunk=x,
            )
            for x in chunks
        ]  # fmt: skip

    inputs = layouts.q, layouts.k, layouts.v, layouts.d_out
    strides = InputStrides._make(strides_in(align, x) for x in inputs)
    writing = launches_of(_kernels()[0], strides=strides)
    steps = zip(
        [writing.sized(x.planes * x.row_tiles * x.key_tiles, (), chunk=x) for x in chunks],
        plan_product(layouts.k, layouts.d_q, problem.scale, False),
        plan_product(layouts.q, layouts.d_k, problem.scale, True),
        plan_product(layouts.d_out, layouts.d_v, boost_of(problem.variant.dropout), True),
        strict=True,
    )
    by_chunk = list(zip(chunks, steps, strict=True))
    entries = chunks[0].planes * chunks[0].row_tiles * chunks[0].key_tiles * tile * tile
    cuts_rows = any(x.first_row_tile for x in chunks)

    def run(tensors: Tensors, work: Work) -> None:
        q, k, v = tensors.qkv
        weights, d_scores = empty(q, q.dtype, (entries,)), empty(q, q.dtype, (entries,))
        given = work.terms, NO_EXTRAS if gather is None else gather(tensors, work.seed)
        by_keys = [x for x in (work.d_k, work.d_v) if x is not None] if cuts_rows else []
        totals = [torch.zeros_like(x, dtype=torch.float32) for x in by_keys]
        for chunk, (write, to_d_q, to_d_k, to_d_v) in by_chunk:
            write(q, work.d_out, k, v, weights, d_scores, *given)
            if work.d_q is not None:
                to_d_q(d_scores, k, work.d_q, *given)
            if work.d_k is not None:
                to_d_k(d_scores, q, work.d_k, *given)
            if work.d_v is not None:
                to_d_v(weights, work.d_out, work.d_v, *given)
            for total, x in zip(totals, by_keys, strict=True):
                at = divmod(chunk.first_plane // group_heads, x.shape[1])
                total[at].add_(x[at])
        for total, x in zip(totals, by_keys, strict=True):
            x.copy_(total)

    return run


def _cut(problem: Problem, group_heads: int, tile: int) -> Iterator[Chunk]:
    """Whole head groups if one fits, or else the rows of one at a time."""
    row_tiles, key_tiles = cdiv(problem.q_len, tile), cdiv(problem.k_len, tile)
    groups = problem.batch * problem.heads // group_heads
    line = group_heads * key_tiles * tile * tile * problem.dtype.itemsize
    lines = max(CHUNK_BYTES // line, 1)
    # Equal chunks, since a small last one would leave processors idle.
    height = cdiv(row_tiles, cdiv(row_tiles, lines))
    together = cdiv(groups, cdiv(groups, max(lines // row_tiles, 1)))
    for group in range(0, groups, together):
        planes = min(together, groups - group) * group_heads
        for first in range(0, row_tiles, height):
            rows = min(height, row_tiles - first)
            yield Chunk(group * group_heads, planes, first, rows, key_tiles)


@functools.cache
def _kernels() -> tuple[Kernel, Kernel]:
    from heedful._backends.triton.kernels.wide_backward import multiply_scores, write_scores

    scores = Operand(DTYPES, (1,), alignment=16, contiguous=True)
    inputs = dict.fromkeys(("q", "d_out", "k", "v"), TENSOR)
    written = {"weights_out": scores, "d_scores_out": scores}
    product = {"scores": scores, "factors": TENSOR, "result": TENSOR}
    return (
        Kernel(write_scores, {**inputs, **written, **PASS_OPERANDS}),
        Kernel(multiply_scores, {**product, **PASS_OPERANDS}),
    )
