"""Plans for dK and dV where a GQA group is shared out, and each span leaves a sum of its own."""

import functools
import math
from collections.abc import Callable

from torch import Tensor

from heedful._backends.choosing import plan_tuned
from heedful._backends.gpu import gpu_of
from heedful._backends.launcher import Kernel, Launch
from heedful._backends.layouts import MIN_BLOCK, overlaps_launches
from heedful._backends.passes import gradient_layout
from heedful._backends.shapes import cdiv, power_of_two_from
from heedful._backends.triton import rows
from heedful._backends.triton.operands import TENSOR, describe
from heedful._backends.wide import Wide
from heedful._core.problem import Problem, lse_shape
from heedful._tuning.keys import bucket, describe_rows


def plan(problem: Problem, source: Tensor, spans: int) -> Callable[..., Tensor]:
    """`source` is `k` or `v`. What is given to the plan has a head for each of the `spans`."""
    heads, width, gpu = problem.kv_heads, source.shape[-1], gpu_of(problem)
    if heads == problem.heads:
        return lambda by_span: by_span
    *planes, length = lse_shape(source)
    layout, columns = gradient_layout(source, heads), power_of_two_from(width, MIN_BLOCK)
    arguments = describe(problem, [gradient_layout(source, spans), layout]) | {
        "sizes": (heads, length, Wide(math.prod(planes) * length)),
        "spans": spans // heads,
        "WIDTH": width,
        "COLUMNS": columns,
        "OVERLAPS": overlaps_launches(problem),
    }

    def plan_with(config: rows.Config) -> Callable[[Tensor], Tensor]:
        programs = math.prod(planes) * cdiv(length, config.rows)
        given = arguments | {"ROWS": config.rows}
        launch = Launch(_kernel(), problem.device, programs, given, config.options(problem))

        def run(by_span: Tensor) -> Tensor:
            if spans == heads:
                launch.prepare((by_span, by_span))  # so that a shorter call compiles nothing
                return by_span
            total = by_span.new_empty_strided(*layout)
            launch(by_span, total)
            return total

        return run

    def describe_sums() -> list[str] | None:
        facts = [f"keys {bucket(length)}", f"width {width}"]
        return None if spans == heads else describe_rows(problem) + facts

    best = rows.Config(rows.reduced_rows(gpu, columns), 4, columns)
    space = rows.space_around(gpu, best, columns)
    return plan_tuned(_kernel().name, problem, space, plan_with, describe_sums)


@functools.cache
def _kernel() -> Kernel:
    from heedful._kernels.portable.by_row import add_span_rows

    return Kernel(add_span_rows, {"by_span": TENSOR, "total": TENSOR})
