"""A whole backward call on either kernel back end: its passes, and the small steps around them."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from heedful._backends.base import BackwardPlan
from heedful._backends.common.layouts import MIN_BLOCK
from heedful._backends.common.passes import (
    D_LSE,
    STATISTICS,
    Pass,
    PassPlan,
    Work,
    gradient_layout,
    span_of,
)
from heedful._backends.common.tiling import REMAINDER
from heedful._backends.triton import bias_gradient, rows, span_sums
from heedful._backends.triton.operands import TENSOR, describe, layout_of
from heedful._runtime.choosing import plan_tuned
from heedful._runtime.gpu import gpu_of
from heedful._runtime.launcher import Kernel, Operand
from heedful._runtime.shapes import axis_strides, power_of_two_from
from heedful._runtime.tuning.keys import describe_rows
from heedful._spec.call import Tensors
from heedful._spec.gradients import Gradients, Request, Results, has_remainder, sinks_gradient
from heedful._spec.problem import Problem, lse_shape

MOST_COLUMNS = 256  # at a time

Allocator = Callable[[Tensor, Sequence[int], Sequence[int]], Tensor]


def plan(
    problem: Problem, results: Results, request: Request, passes: list[Pass],
    plan_pass: Callable[[Problem, Tensor, Pass], PassPlan], sums_width: int = 0,
) -> BackwardPlan:  # fmt: skip
    """`sums_width` is that of dQ's float32 sums, if a pass adds to them."""
    wanted, merged = request.wanted, request.merged
    copies = not _is_ordinary(results.d_out)
    d_out = _copy(results.d_out) if copies else results.d_out
    plan_rows = functools.partial(_plan_rows, problem, results._replace(d_out=d_out), sums_width)
    prepare = plan_rows(_kernels()[0], loops=True)
    finish = plan_rows(_kernels()[1], loops=False) if sums_width else None
    launches = [plan_pass(problem, d_out, x) for x in passes]
    of_mask = bias_gradient.plan(problem, d_out, False, merged) if wanted.mask else None
    of_slopes = bias_gradient.plan(problem, d_out, True, merged) if wanted.alibi else None
    q, k, v = problem.tensors[:3]
    spans = problem.heads // span_of(problem)
    layouts = (
        gradient_layout(q, problem.heads),
        gradient_layout(k, spans),
        gradient_layout(v, spans),
    )
    add_spans = span_sums.plan(problem, spans) if wanted.k or wanted.v else None
    row_shape = lse_shape(q)
    new_result: Allocator = Tensor.new_empty_strided
    new_temporary = _unfilled if request.deterministic else new_result
    allocators = new_result, *[new_temporary if spans > problem.kv_heads else new_result] * 2

    def run(tensors: Tensors, results: Results) -> Gradients:
        q = tensors.q
        d_out = _copy(results.d_out) if copies else results.d_out
        d_lse = None if results.d_lse is None else results.d_lse.contiguous()
        statistics = results.statistics.contiguous()
        terms = new_temporary(statistics, statistics.shape, statistics.stride())
        sums = statistics.new_empty((*row_shape, sums_width)) if sums_width else None
        prepare(results.out, _remainder_of(results), d_out, d_lse, statistics, terms, sums)
        d_q, d_k, d_v = (
            new(q, *layout) if needed else None
            for new, layout, needed in zip(allocators, layouts, wanted[:3], strict=True)
        )
        work = Work(results.seed, d_out, d_lse, terms, d_q, d_k, d_v, sums)
        for launch in launches:
            launch(tensors, work)
        if finish is not None:
            finish(sums, terms, d_q)
        if add_spans is not None:
            d_k, d_v = add_spans(d_k, d_v)
        sinks = tensors.sinks if wanted.sinks else None
        return Gradients(
            d_q,
            d_k,
            d_v,
            None if of_mask is None else of_mask(tensors, work),
            None if of_slopes is None else of_slopes(tensors, work),
            None if sinks is None else sinks_gradient(sinks, statistics[0], terms[0]),
        )

    return run


def _unfilled(like: Tensor, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    """For a dense layout. In deterministic mode, `empty` spends a launch on filling it with NaN."""
    storage = torch.UntypedStorage(math.prod(shape) * like.itemsize, device=like.device)
    return like.new_empty(0).set_(storage, 0, shape, strides)


def _remainder_of(results: Results) -> Tensor | None:
    return results.remainder if has_remainder(results.out) else None


def _is_ordinary(d_out: Tensor) -> bool:
    """The gradient of a sum, for one, is a single value expanded, which no kernel reads well."""
    vector = math.gcd(16 // d_out.itemsize, d_out.shape[-1])
    aligned = all(x % vector == 0 for x in axis_strides(*layout_of(d_out)))
    return aligned and d_out.stride(-1) == 1 and d_out.data_ptr() % 16 == 0


def _copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _plan_rows(
    problem: Problem, results: Results, sums_width: int, kernel: Kernel, loops: bool
) -> Callable[..., None]:
    q, gpu = problem.tensors.q, gpu_of(problem)
    layouts = {"out": layout_of(results.out), "d_out": layout_of(results.d_out)}
    layouts["d_q"] = gradient_layout(q, problem.heads)
    if (remainder := _remainder_of(results)) is not None:
        layouts["remainder"] = layout_of(remainder)
    arguments = describe(problem, **layouts) | {"scale": problem.scale, "SUMS_WIDTH": sums_width}
    width = power_of_two_from(problem.v_dim, MIN_BLOCK) if loops else sums_width
    columns = min(width, MOST_COLUMNS)
    best = rows.Config(rows.reduced_rows(gpu, max(columns, sums_width)), 4, columns)
    return plan_tuned(
        kernel.name,
        problem,
        rows.space_around(gpu, best, width, loops),
        functools.partial(rows.launch_over, kernel, problem, q, arguments),
        lambda: describe_rows(problem) + ["sums of dQ"] * (sums_width > 0),
    )


@functools.cache
def _kernels() -> tuple[Kernel, Kernel]:
    from heedful._backends.common.kernels.by_row import finish_rows, prepare_rows

    sums = Operand((torch.float32,), (3, 4), alignment=16, contiguous=True, optional=True)
    given = {"out": TENSOR, "remainder": REMAINDER, "d_out": TENSOR, "d_lse": D_LSE}
    by_row = {"statistics": STATISTICS, "terms": STATISTICS}
    return (
        Kernel(prepare_rows, {**given, **by_row, "d_q_sums": sums}),
        Kernel(finish_rows, {"d_q_sums": sums, "terms": STATISTICS, "d_q": TENSOR}),
    )
