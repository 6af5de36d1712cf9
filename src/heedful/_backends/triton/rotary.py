"""Plans for rotary embedding."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from heedful._backends.common import layouts
from heedful._backends.common.kv_source import block_of
from heedful._backends.common.layouts import INDEX, Layout, OuterStrides
from heedful._backends.triton import rows
from heedful._backends.triton.operands import TENSOR
from heedful._runtime.choosing import plan_tuned
from heedful._runtime.launcher import Kernel, Launch, Operand
from heedful._runtime.shapes import cdiv, power_of_two_from
from heedful._runtime.tuning.keys import describe_rows
from heedful._spec.options import FLOATS
from heedful._spec.problem import Problem
from heedful._spec.rotary import Rotation

PROMPT_ENTRIES = 2048  # of a program


@dataclass(frozen=True)
class Config:
    source: Layout
    out: Layout
    pairs: int
    pair_block: int
    cos_stride: int
    sin_stride: int
    interleaved: bool
    tokens_adjacent: bool  # rather than heads: programs take the rows in memory's order
    rows: int
    overlaps: bool


class Scalars(NamedTuple):
    batch: int
    heads: int
    tokens: int
    step: int
    positions: int
    x_strides: OuterStrides
    out_strides: OuterStrides


def plan(problem: Problem, rotation: Rotation) -> Callable[[Rotation], Tensor]:
    """The problem has the rotated tensor as its queries."""
    width = block_of(problem.dim, None)
    order = "interleaved" if rotation.interleaved else "in halves"
    return plan_tuned(
        "rotate_rows",
        problem,
        rows.pointwise_space(problem, width, PROMPT_ENTRIES),
        functools.partial(_plan_with, problem, rotation),
        lambda: [*describe_rows(problem), f"{rotation.cos.shape[1]} pairs {order}"],
    )


def _plan_with(
    problem: Problem, rotation: Rotation, chosen: rows.Config
) -> Callable[[Rotation], Tensor]:
    x, cos, sin = rotation.x, rotation.cos, rotation.sin
    positions, pairs = cos.shape
    out_layout = x.shape, torch.empty_like(x, device="meta").stride()
    source, source_strides = layouts.describe_tensor(x, chosen.columns)
    out, out_strides = layouts.describe(*out_layout, x.itemsize, chosen.columns)
    tokens_adjacent = problem.q_len > rows.MOST_STEP_TOKENS and x.stride(2) < x.stride(1)
    config = Config(
        source, out, pairs, power_of_two_from(pairs, 1), cos.stride(0), sin.stride(0),
        rotation.interleaved, tokens_adjacent, chosen.rows, layouts.overlaps_launches(problem),
    )  # fmt: skip
    sizes = problem.batch, problem.heads, problem.q_len, rotation.step, positions
    arguments = {"scalars": Scalars(*sizes, source_strides, out_strides), "CONFIG": config}
    programs = cdiv(problem.batch * problem.heads * problem.q_len, chosen.rows)
    launch = Launch(_kernel(), problem.device, programs, arguments, chosen.options(problem))

    def run(rotation: Rotation) -> Tensor:
        rotated = rotation.x.new_empty_strided(*out_layout)
        launch(rotation.x, rotated, rotation.cos, rotation.sin, rotation.firsts.contiguous())
        return rotated

    return run


@functools.cache
def _kernel() -> Kernel:
    from heedful._backends.triton.kernels.rotary import rotate_rows

    tables = dict.fromkeys(("cos", "sin"), Operand(FLOATS, (2,)))
    return Kernel(rotate_rows, {"x": TENSOR, "out": TENSOR, **tables, "firsts": INDEX})
