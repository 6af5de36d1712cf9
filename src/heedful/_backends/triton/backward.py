"""A whole backward call on either kernel back end: its passes, and the small steps around them."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from heedful._backends.base import BackwardPlan
from heedful._backends.common.growth import lasting_signature
from heedful._backends.common.layouts import MIN_BLOCK
from heedful._backends.common.passes import (
    D_LSE,
    D_Q_SUMS,
    STATISTICS,
    Layouts,
    Pass,
    PassPlan,
    Work,
    contiguous_layout,
    gradient_layout,
    group_heads_of,
    is_ordinary,
    plan_head_groups,
    shared_strides_in,
)
from heedful._backends.common.records import Strides
from heedful._backends.common.resizing import Extent, fitted, refitted, resizable
from heedful._backends.common.tiling import REMAINDER, Layout
from heedful._backends.triton import bias_gradient, group_sums, rows, short_rows, wide_backward
from heedful._backends.triton import passes as portable_passes
from heedful._backends.triton.operands import TENSOR, describe, layout_of
from heedful._runtime.choosing import plan_tuned
from heedful._runtime.gpu import gpu_of
from heedful._runtime.launcher import Kernel
from heedful._runtime.memory import empty
from heedful._runtime.shapes import power_of_two_from
from heedful._runtime.tuning.keys import describe_rows
from heedful._spec.gradients import (
    PLANES,
    Gradients,
    Request,
    Results,
    has_remainder,
    sinks_gradient,
)
from heedful._spec.options import Tensors
from heedful._spec.problem import Problem, lse_shape

MOST_COLUMNS = 256  # at a time

PassPlanner = Callable[[Problem, Layouts, Pass], PassPlan]


class RowStepStrides(NamedTuple):
    out: Strides
    d_out: Strides
    d_q: Strides
    remainder: Strides | None = None


def plan(
    problem: Problem, results: Results, request: Request, passes: list[Pass],
    plan_pass: PassPlanner, sums_width: int = 0, interleaved: bool = False,
) -> BackwardPlan:  # fmt: skip
    """`sums_width` is that of dQ's float32 sums, if a pass adds to them."""
    group_heads = plan_head_groups(problem)
    heads, v_dim, packed = problem.heads, problem.v_dim, problem.packed

    def choices(extent: Extent, results: Results) -> Hashable:
        """A family says nothing of the results."""
        seed, out, statistics, remainder, d_out, d_lse = results
        batch, tokens = extent.batch, extent.q_tokens
        rows = (heads, tokens) if packed else (batch, heads, tokens)
        shape = (tokens, heads, v_dim) if packed else (*rows, v_dim)
        remainder = remainder if has_remainder(out) else None
        if out.shape != shape or d_out.shape != shape or statistics.shape != (PLANES, *rows):
            return None
        if (remainder is not None and remainder.shape != shape) or (
            d_lse is not None and d_lse.shape != rows
        ):
            return None
        return (
            group_heads(extent), lasting_signature(out, shape), lasting_signature(d_out, shape),
            None if remainder is None else lasting_signature(remainder, shape),
            _read_as(statistics), _read_as(d_lse), _read_as(seed),
        )  # fmt: skip

    plan_call = functools.partial(_plan_call, request, passes, plan_pass, sums_width, interleaved)
    return resizable(problem, plan_call, results, choices=choices)


def _read_as(x: Tensor | None) -> Hashable:
    """Of a tensor that is made contiguous."""
    return None if x is None else (x.dtype, x.device, x.is_contiguous() and x.data_ptr() & 15)


def _plan_call(
    request: Request, passes: list[Pass], plan_pass: PassPlanner, sums_width: int,
    interleaved: bool, problem: Problem, results: Results,
) -> BackwardPlan:  # fmt: skip
    if short_rows.suits_backward(problem) and results.d_lse is None and not request.merged:
        return short_rows.plan_backward(problem, results, request.wanted)
    if wide_backward.suits(problem):
        passes, plan_pass, sums_width = wide_backward.PASSES, wide_backward.plan_pass, 0
    elif sums_width and portable_passes.has_few_rows(problem):
        plan_pass, interleaved = portable_passes.plan, False
    wanted, heads = request.wanted, problem.heads
    head_groups = heads // group_heads_of(problem)
    copies, with_remainder = not is_ordinary(results.d_out), has_remainder(results.out)
    # An entry of a table may sum millions of terms one by one.
    table_dtype = torch.float64 if problem.dtype == torch.float32 else torch.float32

    def layouts_of(tensors: Tensors, results: Results) -> tuple[Layouts, list[Layout]]:
        """Those of the passes, and those of `RowStepStrides`."""
        q, k, v, d_out = tensors.q, tensors.k, tensors.v, results.d_out
        layouts = Layouts(
            layout_of(q), layout_of(k), layout_of(v),
            contiguous_layout(d_out.shape) if copies else layout_of(d_out),
            gradient_layout(q, heads), gradient_layout(k, head_groups),
            gradient_layout(v, head_groups),
        )  # fmt: skip
        by_row = [layout_of(results.out), layouts.d_out, layouts.d_q]
        if with_remainder and results.remainder is not None:
            by_row.append(layout_of(results.remainder))
        return layouts, by_row

    layouts, by_row = layouts_of(problem.tensors, results)
    fixed = describe(problem, by_row) | {"scale": problem.scale, "SUMS_WIDTH": sums_width}
    fixed["INTERLEAVED"] = interleaved

    def row_sizes(q: Tensor, by_row: list[Layout]) -> tuple[tuple[int, ...], RowStepStrides]:
        return lse_shape(q), RowStepStrides(*[shared_strides_in(fixed["ALIGN"], x) for x in by_row])

    row_shape, _strides = sizes = row_sizes(problem.tensors.q, by_row)
    first_prepare = plan_rows(problem, fixed, sizes, loops=True)
    first_finish = plan_rows(problem, fixed, sizes, loops=False) if sums_width else None
    first_passes = [plan_pass(problem, layouts, x) for x in passes]
    of_mask, of_slopes = (
        bias_gradient.plan(problem, layouts, slopes, request.merged) if needed else None
        for slopes, needed in ((False, wanted.mask), (True, wanted.alibi))
    )
    first_add = group_sums.plan(problem, layouts, head_groups) if wanted.k or wanted.v else None

    def assemble(
        layouts: Layouts, row_shape: tuple[int, ...], prepare: Any, finish: Any,
        launches: list[PassPlan], add_parts: Any,
    ) -> BackwardPlan:  # fmt: skip
        terms_shape, sums_shape = (PLANES, *row_shape), (*row_shape, sums_width)

        def run(tensors: Tensors, results: Results) -> Gradients:
            q = tensors.q
            seed, out, statistics, remainder, d_out, d_lse = results
            d_out = d_out.clone(memory_format=torch.contiguous_format) if copies else d_out
            d_lse = None if d_lse is None else d_lse.contiguous()
            statistics = statistics.contiguous()
            terms = empty(q, torch.float32, terms_shape)
            sums = empty(q, torch.float32, sums_shape) if sums_width else None
            remainder = remainder if with_remainder else None
            prepare(out, remainder, d_out, d_lse, statistics, terms, sums)
            d_q = empty(q, q.dtype, *layouts.d_q) if wanted.q or wanted.tables else None
            d_k = empty(q, q.dtype, *layouts.d_k) if wanted.k else None
            d_v = empty(q, q.dtype, *layouts.d_v) if wanted.v else None
            tables = tensors.tables if wanted.tables else None
            d_tables = None if tables is None else q.new_zeros(1 + len(tables), dtype=table_dtype)
            work = Work(seed, d_out, d_lse, terms, d_q, d_k, d_v, sums, d_tables)
            for launch in launches:
                launch(tensors, work)
            if finish is not None:
                finish(sums, terms, d_q)
            if add_parts is not None:
                d_k, d_v = add_parts(d_k, d_v)
            sinks = tensors.sinks if wanted.sinks else None
            return Gradients(
                d_q if wanted.q else None,
                d_k,
                d_v,
                None if of_mask is None else of_mask(tensors, work),
                None if of_slopes is None else of_slopes(tensors, work),
                None if sinks is None else sinks_gradient(sinks, statistics[0], terms[0]),
                None if d_tables is None else (d_tables[1:] + d_tables[0]).to(tables.dtype),  # type: ignore[union-attr]
            )

        return run

    def refit(extent: Extent, tensors: Tensors, results: Results) -> BackwardPlan | None:
        layouts, by_row = layouts_of(tensors, results)
        shape, strides = row_sizes(tensors.q, by_row)
        prepare = refitted(first_prepare, shape, strides)
        finish = first_finish and refitted(first_finish, shape, strides)
        launches = [refitted(x, extent, layouts) for x in first_passes]
        add_parts = first_add and refitted(first_add, tensors, layouts)
        if (first_finish and not finish) or (first_add and not add_parts):
            return None
        if prepare is None or None in launches:
            return None
        return assemble(layouts, shape, prepare, finish, launches, add_parts)

    first = assemble(layouts, row_shape, first_prepare, first_finish, first_passes, first_add)
    if of_mask is None and of_slopes is None:
        first.refit = refit  # type: ignore[attr-defined]
    return first


def plan_rows(
    problem: Problem, fixed: dict[str, Any], sizes: tuple[Any, ...], loops: bool
) -> Callable[..., None]:
    """The step before the passes, which `loops` over a row, or the one after them."""
    prepare, finish = _kernels()
    kernel, gpu, sums_width = prepare if loops else finish, gpu_of(problem), fixed["SUMS_WIDTH"]
    width = power_of_two_from(problem.v_dim, MIN_BLOCK) if loops else sums_width
    columns = min(width, MOST_COLUMNS)
    best = rows.Config(rows.reduced_rows(gpu, max(columns, sums_width)), 4, columns)
    return plan_tuned(
        kernel.name,
        problem,
        rows.space_around(gpu, best, width, loops),
        lambda config: fitted(rows.plan_over(kernel, problem, fixed, config), *sizes),
        lambda: describe_rows(problem) + ["sums of dQ"] * (sums_width > 0),
    )


@functools.cache
def _kernels() -> tuple[Kernel, Kernel]:
    from heedful._backends.common.kernels.by_row import finish_rows, prepare_rows

    given = {"out": TENSOR, "remainder": REMAINDER, "d_out": TENSOR, "d_lse": D_LSE}
    by_row = {"statistics": STATISTICS, "terms": STATISTICS}
    return (
        Kernel(prepare_rows, {**given, **by_row, "d_q_sums": D_Q_SUMS}),
        Kernel(finish_rows, {"d_q_sums": D_Q_SUMS, "terms": STATISTICS, "d_q": TENSOR}),
    )
