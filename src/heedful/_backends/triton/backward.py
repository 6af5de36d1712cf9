"""A whole backward call on either kernel back end: its passes, and the small steps around them."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from heedful._backends import BackwardPlan
from heedful._backends.launcher import Kernel, Launch, Operand
from heedful._backends.passes import (
    D_LSE,
    STATISTICS,
    Pass,
    PassPlan,
    Work,
    gradient_layout,
    span_of,
)
from heedful._backends.shapes import axis_strides, cdiv
from heedful._backends.triton import bias_gradient
from heedful._backends.triton.operands import TENSOR, describe, layout_of
from heedful._backends.wide import Wide
from heedful._core.call import Tensors
from heedful._core.gradients import Gradients, Request, Results, empty_gradient, sinks_gradient
from heedful._core.problem import Problem, lse_shape

ROW_TILE_ENTRIES = 4096


def plan(
    problem: Problem, results: Results, request: Request, passes: list[Pass],
    plan_pass: Callable[[Problem, Tensor, Pass], PassPlan], sums_width: int = 0,
) -> BackwardPlan:  # fmt: skip
    """`sums_width` is that of dQ's float32 sums, if a pass adds to them."""
    wanted, merged = request.wanted, request.merged
    copies = not _is_ordinary(results.d_out)
    d_out = _copy(results.d_out) if copies else results.d_out
    prepare, finish = _plan_rows(problem, results.out, d_out, sums_width)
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
    rows = lse_shape(q)

    def run(tensors: Tensors, results: Results) -> Gradients:
        q, k, v = tensors[:3]
        d_out = _copy(results.d_out) if copies else results.d_out
        d_lse = None if results.d_lse is None else results.d_lse.contiguous()
        statistics = results.statistics.contiguous()
        terms = torch.empty_like(statistics)
        sums = statistics.new_empty((*rows, sums_width)) if sums_width else None
        prepare(results.out, d_out, d_lse, statistics, terms, sums)
        d_q, d_k, d_v = (
            q.new_empty_strided(*layout) if needed else None
            for layout, needed in zip(layouts, wanted[:3], strict=True)
        )
        work = Work(results.seed, d_out, d_lse, terms, d_q, d_k, d_v, sums)
        for launch in launches:
            launch(tensors, work)
        if sums is not None:
            finish(sums, terms, d_q)
        sinks = tensors.sinks if wanted.sinks else None
        return Gradients(
            d_q,
            _sum_spans(d_k, k),
            _sum_spans(d_v, v),
            None if of_mask is None else of_mask(tensors, work),
            None if of_slopes is None else of_slopes(tensors, work),
            None if sinks is None else sinks_gradient(sinks, statistics[0], terms[0]),
        )

    return run


def _is_ordinary(d_out: Tensor) -> bool:
    """The gradient of a sum, for one, is a single value expanded, which no kernel reads well."""
    vector = math.gcd(16 // d_out.itemsize, d_out.shape[-1])
    aligned = all(x % vector == 0 for x in axis_strides(*layout_of(d_out)))
    return aligned and d_out.stride(-1) == 1 and d_out.data_ptr() % 16 == 0


def _copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _sum_spans(by_span: Tensor | None, source: Tensor) -> Tensor | None:
    if by_span is None or by_span.shape[1] == source.shape[1]:
        return by_span
    return torch.sum(by_span.unflatten(1, (source.shape[1], -1)), 2, out=empty_gradient(source))


def _plan_rows(
    problem: Problem, out: Tensor, d_out: Tensor, sums_width: int
) -> tuple[Launch, Launch]:
    q = problem.tensors.q
    *planes, length = lse_shape(q)
    arguments = describe(
        problem, [layout_of(out), layout_of(d_out), gradient_layout(q, problem.heads)]
    )
    height = min(ROW_TILE_ENTRIES // max(arguments["BLOCK_V"], sums_width), 64)
    arguments |= {
        "sizes": (problem.heads, length, Wide(math.prod(planes) * length)),
        "scale": problem.scale,
        "ROWS": height,
        "SUMS_WIDTH": sums_width,
    }
    programs = math.prod(planes) * cdiv(length, height)
    prepare, finish = (
        Launch(x, problem.device, programs, arguments, {"num_warps": 4}) for x in _kernels()
    )
    return prepare, finish


@functools.cache
def _kernels() -> tuple[Kernel, Kernel]:
    from heedful._kernels.portable.by_row import finish_rows, prepare_rows

    sums = Operand((torch.float32,), (3, 4), alignment=16, contiguous=True, optional=True)
    given = {"out": TENSOR, "d_out": TENSOR, "d_lse": D_LSE, "statistics": STATISTICS}
    return (
        Kernel(prepare_rows, {**given, "terms": STATISTICS, "d_q_sums": sums}),
        Kernel(finish_rows, {"d_q_sums": sums, "terms": STATISTICS, "d_q": TENSOR}),
    )
