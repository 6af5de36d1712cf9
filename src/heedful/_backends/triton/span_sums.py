"""Plans for dK and dV where a GQA group is shared out, and each span leaves a sum of its own."""

import functools
from collections.abc import Callable

from torch import Tensor

from heedful._backends.common.layouts import MIN_BLOCK
from heedful._backends.common.passes import gradient_layout
from heedful._backends.triton import rows
from heedful._backends.triton.operands import RESULT, describe
from heedful._runtime.choosing import plan_tuned
from heedful._runtime.gpu import gpu_of
from heedful._runtime.launcher import Kernel
from heedful._runtime.shapes import power_of_two_from
from heedful._runtime.tuning.keys import bucket, describe_rows
from heedful._spec.problem import Problem, lse_shape

Pair = tuple[Tensor | None, Tensor | None]  # dK and dV, where they are wanted


def plan(problem: Problem, spans: int) -> Callable[..., Pair] | None:
    """A plan is given dK and dV with a head for each of the `spans`. Only GQA needs one."""
    heads, (k, v), gpu = problem.kv_heads, problem.tensors[1:3], gpu_of(problem)
    if heads == problem.heads:
        return None
    layouts = [gradient_layout(x, count) for x in (k, v) for count in (spans, heads)]
    columns = power_of_two_from(max(problem.dim, problem.v_dim), MIN_BLOCK)
    arguments = describe(problem, **dict(zip(("k_parts", "d_k", "v_parts", "d_v"), layouts))) | {
        "parts": spans // heads
    }

    def plan_with(config: rows.Config) -> Callable[..., Pair]:
        launch = rows.launch_over(_kernel(), problem, k, arguments, config, turns=2)

        def run(k_spans: Tensor | None, v_spans: Tensor | None) -> Pair:
            if spans == heads:
                launch.prepare((k_spans, v_spans) * 2)  # so that a shorter call compiles nothing
                return k_spans, v_spans
            d_k = None if k_spans is None else k_spans.new_empty_strided(*layouts[1])
            d_v = None if v_spans is None else v_spans.new_empty_strided(*layouts[3])
            launch(k_spans, v_spans, d_k, d_v)
            return d_k, d_v

        return run

    def describe_sums() -> list[str] | None:
        length = lse_shape(k)[-1]
        return None if spans == heads else [*describe_rows(problem), f"keys {bucket(length)}"]

    best = rows.Config(rows.reduced_rows(gpu, columns), 4, columns)
    space = rows.space_around(gpu, best, columns)
    return plan_tuned(_kernel().name, problem, space, plan_with, describe_sums)


@functools.cache
def _kernel() -> Kernel:
    from heedful._backends.common.kernels.by_row import add_span_rows

    return Kernel(add_span_rows, dict.fromkeys(("k_parts", "v_parts", "d_k", "d_v"), RESULT))
