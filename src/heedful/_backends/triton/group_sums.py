"""Plans for dK and dV where a GQA group is shared out, and each head group leaves its own sum."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from heedful._backends.common.layouts import MIN_BLOCK
from heedful._backends.common.passes import Layouts, gradient_layout, shared_strides_in
from heedful._backends.common.records import Strides
from heedful._backends.common.resizing import fitted
from heedful._backends.common.tiling import Layout
from heedful._backends.triton import rows
from heedful._backends.triton.operands import RESULT, describe
from heedful._runtime.choosing import plan_tuned
from heedful._runtime.gpu import gpu_of
from heedful._runtime.launcher import Kernel
from heedful._runtime.shapes import power_of_two_from
from heedful._runtime.tuning.keys import bucket, describe_rows
from heedful._spec.options import Tensors
from heedful._spec.problem import Problem, lse_shape

Pair = tuple[Tensor | None, Tensor | None]  # dK and dV, where they are wanted
SumsPlan = Callable[..., Pair]


class SumStrides(NamedTuple):
    k_parts: Strides
    d_k: Strides
    v_parts: Strides
    d_v: Strides


def plan(problem: Problem, layouts: Layouts, head_groups: int) -> SumsPlan | None:
    """A plan is given dK and dV with a head for each head group. Only GQA needs one."""
    heads, gpu = problem.kv_heads, gpu_of(problem)
    if heads == problem.heads == head_groups:
        return None

    def layouts_of(tensors: Tensors, parts: Layouts) -> tuple[Layout, ...]:
        d_k, d_v = gradient_layout(tensors.k, heads), gradient_layout(tensors.v, heads)
        return parts.d_k, d_k, parts.d_v, d_v

    columns = power_of_two_from(max(problem.dim, problem.v_dim), MIN_BLOCK)
    fixed = describe(problem, layouts_of(problem.tensors, layouts))
    fixed["parts"] = head_groups // heads
    new = functools.partial(Tensor.new_empty_strided, dtype=problem.dtype)

    def plan_with(config: rows.Config) -> SumsPlan:
        fit_launch = rows.plan_over(_kernel(), problem, fixed, config, turns=2)

        def fit(tensors: Tensors, parts: Layouts) -> SumsPlan:
            _, k_layout, _, v_layout = each = layouts_of(tensors, parts)
            strides = SumStrides(*[shared_strides_in(fixed["ALIGN"], x) for x in each])
            launch = fit_launch(lse_shape(tensors.k), strides)

            def run(k_parts: Tensor | None, v_parts: Tensor | None) -> Pair:
                if head_groups == heads:
                    launch.prepare((k_parts, v_parts) * 2)  # so a shorter call compiles nothing
                    return k_parts, v_parts
                d_k = None if k_parts is None else new(k_parts, *k_layout)
                d_v = None if v_parts is None else new(v_parts, *v_layout)
                launch(k_parts, v_parts, d_k, d_v)
                return d_k, d_v

            return run

        first = fitted(fit, problem.tensors, layouts)
        return fitted(lambda *sizes: first) if head_groups == heads else first

    def describe_sums() -> list[str] | None:
        keys = bucket(lse_shape(problem.tensors.k)[-1])
        return None if head_groups == heads else [*describe_rows(problem), f"keys {keys}"]

    best = rows.Config(rows.reduced_rows(gpu, columns), 4, columns)
    space = rows.space_around(gpu, best, columns)
    return plan_tuned(_kernel().name, problem, space, plan_with, describe_sums)


@functools.cache
def _kernel() -> Kernel:
    from heedful._backends.common.kernels.by_row import add_span_rows

    return Kernel(add_span_rows, dict.fromkeys(("k_parts", "v_parts", "d_k", "d_v"), RESULT))
