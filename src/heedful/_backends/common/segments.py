"""Very long walks, cut into segments that are added up in float32.

Tensor cores round towards zero each time they add to a sum, so a sum's error grows with the number
of its terms. Each segment is a launch of the usual kernel, and starts its sums from zero.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from heedful._backends.base import ForwardPlan
from heedful._backends.common.layouts import MIN_BLOCK
from heedful._backends.common.passes import (
    STATISTICS,
    Layouts,
    Pass,
    PassPlan,
    Work,
    group_heads_of,
)
from heedful._backends.common.records import RowSizes, Segment
from heedful._backends.common.tiling import FACTORS, REMAINDER, score_scalars, strides_in
from heedful._runtime.gpu import MAX_LENGTH, gpu_of
from heedful._runtime.launcher import Kernel, Launch, Operand
from heedful._runtime.shapes import alignment, axis_strides, cdiv, is_symbol, power_of_two_from
from heedful._runtime.tuning.keys import bucket
from heedful._runtime.wide import Wide
from heedful._spec.gradients import PLANES
from heedful._spec.options import Tensors
from heedful._spec.problem import Problem, lse_shape, output_layout

# The most terms of one sum. In 16 bits their bias is then about a quarter of the result's last
# place. float32 has no bias, but its roundings add up to as much as plain PyTorch's.
LONGEST_CHAIN = {torch.bfloat16: 2**20, torch.float16: 2**17, torch.float32: 2**15}
# dQ is smaller than its terms by the root of the number of keys, and takes on the output's bias
# through `delta`. So in training, a segment's length times that root stays below this.
TRAINING_BUDGET = {torch.bfloat16: 2**25, torch.float16: 2**22}
SHORTEST_CHAIN = 4096
JOINED_ENTRIES = 2048  # of a program

T = TypeVar("T")


def plan_forward(
    plan_with: Callable[[Problem, bool, Segment | None, Any], ForwardPlan], problem: Problem,
    training: bool, config: Any,
) -> ForwardPlan:  # fmt: skip
    def longest(keys: int) -> int | None:
        chain = LONGEST_CHAIN.get(problem.dtype)
        if chain is None or not training or keys == 0 or problem.dtype not in TRAINING_BUDGET:
            return chain
        affordable = int(TRAINING_BUDGET[problem.dtype] / math.sqrt(keys))
        return min(chain, max(affordable, SHORTEST_CHAIN))

    keys = _reach(problem, problem.k_len)
    segments = _cut(keys, longest(keys), config.block_n)
    if len(segments) == 1:
        return _uncut(plan_with(problem, training, None, config), keys, longest(bucket(keys)))

    without_sinks = replace(problem, tensors=problem.tensors._replace(sinks=None))
    parts = [plan_with(without_sinks, True, x, config) for x in segments]
    q, return_lse = problem.tensors.q, problem.variant.return_lse
    layout = output_layout(q, problem.v_dim, tokens_first=problem.tokens_first)
    join, finish = _plan_join(problem, *layout), _plan_join(problem, *layout)
    shape = (PLANES, *lse_shape(q))

    def run(tensors: Tensors, extra: Any = None) -> tuple[Tensor | None, ...]:
        sinks = None if tensors.sinks is None else tensors.sinks.contiguous()
        tensors = tensors._replace(sinks=None)
        joined = tensors.q.new_empty_strided(*layout, dtype=torch.float32)
        statistics = joined.new_full(shape, math.inf)  # as of rows that saw no key
        for part in parts:
            own, own_statistics, own_remainder = part(tensors, extra)
            given = own, own_remainder, own_statistics, joined, statistics
            if part is not parts[-1]:
                join(*given, None, None, None)
        out, remainder = (x if x is None else torch.empty_like(x) for x in (own, own_remainder))
        finish(*given, out, remainder, sinks)
        if training:
            return out, statistics, remainder
        return out, statistics[0].clone() if return_lse else None

    return run


def plan_pass(
    plan_with: Callable[[Problem, Layouts, Pass, Segment | None, Any], PassPlan], problem: Problem,
    layouts: Layouts, kind: Pass, config: Any,
) -> PassPlan:  # fmt: skip
    longest = LONGEST_CHAIN.get(problem.dtype)
    if longest is not None and kind.by_keys:
        longest //= group_heads_of(problem)  # one sum runs through all these heads
    length = _reach(problem, problem.q_len if kind.by_keys else problem.k_len, kind.by_keys)
    parts = [
        plan_with(problem, layouts, kind, x, config) for x in _cut(length, longest, config.block_n)
    ]
    if len(parts) == 1:
        return _uncut(parts[0], length, longest)

    def run(tensors: Tensors, work: Work) -> None:
        outputs = [x for x in kind.outputs(work) if x is not None]
        totals = [torch.zeros_like(x, dtype=torch.float32) for x in outputs]
        for part in parts:
            part(tensors, work)
            for total, x in zip(totals, outputs, strict=True):
                total.add_(x)
        for total, x in zip(totals, outputs, strict=True):
            x.copy_(total)

    return run


def _uncut(plan: T, length: int, longest: int | None) -> T:
    """A `refit` serves up to the next power of two, so it goes if that might be cut."""
    if longest is not None and bucket(length) > longest:
        plan.refit = None  # type: ignore[attr-defined]
    return plan


def _reach(problem: Problem, length: int, by_keys: bool = False) -> int:
    """How many of so many tokens one token can meet. A dynamic length is not cut, and gives 0."""
    left, right, prefix = problem.variant.left, problem.variant.right, problem.variant.shared_prefix
    if any(map(is_symbol, (length, left, right, prefix))):
        return 0
    if left is None or right is None or problem.tensors.prefix is not None or (by_keys and prefix):
        return length
    return min(length, left + right + 1 + (prefix or 0))


def _cut(length: int, longest: int | None, block_n: int) -> list[Segment | None]:
    """Equal segments. The last is open, so that all steps are taken whatever the true length."""
    if longest is None or length <= longest:
        return [None]
    blocks = cdiv(length, block_n)
    steps = cdiv(blocks, cdiv(length, max(longest, block_n)))
    *starts, last = range(0, blocks, steps)
    return [*(Segment(x, steps) for x in starts), Segment(last, MAX_LENGTH)]


def _plan_join(problem: Problem, shape: tuple[int, ...], strides: tuple[int, ...]) -> Launch:
    *planes, length = lse_shape(problem.tensors.q)
    columns, outer = power_of_two_from(problem.v_dim, MIN_BLOCK), axis_strides(shape, strides)
    rows = 64 if gpu_of(problem).vendor == "interpreter" else JOINED_ENTRIES // columns
    align = alignment(8, problem.v_dim, *outer)
    arguments = {
        "sizes": RowSizes(planes[-1], length, Wide(math.prod(planes) * length)),
        "strides": strides_in(align, (shape, strides)),
        "softmax_scale": score_scalars(problem).softmax_scale,
        "V_DIM": problem.v_dim,
        "ALIGN": align,
        "ROWS": rows,
        "COLUMNS": columns,
    }
    programs = math.prod(planes) * cdiv(length, rows)
    return Launch(_kernel(), problem.device, programs, arguments, {"num_warps": 4})


@functools.cache
def _kernel() -> Kernel:
    from heedful._backends.common.kernels.join import join_segment

    result = Operand(tuple(LONGEST_CHAIN), (3, 4), optional=True)
    part = {"part": result, "part_remainder": REMAINDER, "part_statistics": STATISTICS}
    so_far = {"joined": Operand((torch.float32,), (3, 4)), "statistics": STATISTICS}
    last = {"out": result, "remainder": REMAINDER, "sinks": FACTORS}
    return Kernel(join_segment, {**part, **so_far, **last})
