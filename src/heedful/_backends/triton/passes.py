"""Plans for the portable backward kernel."""

import functools

import torch

from heedful._backends.common import segments
from heedful._backends.common.layouts import MIN_BLOCK
from heedful._backends.common.passes import (
    D_Q_SUMS,
    PASS_OPERANDS,
    Layouts,
    Pass,
    PassPlan,
    PassStrides,
    Work,
    group_heads_of,
    shared_strides_in,
    width_of,
)
from heedful._backends.common.records import Segment
from heedful._backends.common.resizing import Extent, Launches, extent_of, fitted
from heedful._backends.common.tiling import NO_EXTRAS, Tiling
from heedful._backends.triton import short_rows
from heedful._backends.triton.hints import hinted_tile
from heedful._backends.triton.operands import (
    RESULT,
    TENSOR,
    describe,
    describe_products,
    slice_width,
)
from heedful._backends.triton.tiles import Config, space_around
from heedful._runtime.choosing import plan_tuned
from heedful._runtime.gpu import is_interpreted
from heedful._runtime.launcher import Kernel, Operand
from heedful._runtime.shapes import power_of_two_from
from heedful._runtime.tuning.keys import bucket
from heedful._spec.options import Tensors
from heedful._spec.problem import Problem

FEW_ROWS = 16
LEAST_KEYS = 512  # beside so few rows; a smaller call keeps to the kernels that serve every length


def has_few_rows(problem: Problem) -> bool:
    """Whether this kernel's low blocks of rows beat Hopper's, in a pass that also sums dQ."""
    is_plain = not (problem.packed or problem.rare_options)
    is_large = bucket(problem.k_len) >= LEAST_KEYS or short_rows.is_many(problem)
    return is_plain and problem.q_len <= FEW_ROWS and is_large


def plan(problem: Problem, layouts: Layouts, kind: Pass) -> PassPlan:
    widths = [power_of_two_from(dim, MIN_BLOCK) for dim in (problem.dim, problem.v_dim)]
    best = _best_config(problem, kind, max(widths))
    summed = widths[0] * kind.sums + widths[1] * kind.sums_v
    return plan_tuned(
        "portable_backward",
        problem,
        space_around(problem, best, sum(widths), sum(widths), summed),
        functools.partial(segments.plan_pass, _plan_with, problem, layouts, kind),
        lambda: [*describe_products(problem), kind.name],
    )


def _plan_with(
    problem: Problem, layouts: Layouts, kind: Pass, segment: Segment | None, config: Config
) -> PassPlan:
    group_heads = group_heads_of(problem) if kind.by_keys else None
    tiling = Tiling(problem, config.block_m, config.block_n, True, group_heads, segment=segment)
    fixed = describe(problem, kind.layouts(layouts)) | {
        "SUMS_WIDTH": width_of(problem),
        "group_heads": group_heads or 1,
        "scale": problem.scale,
        "BLOCK_V": slice_width(problem, problem.v_dim),
        "BY_KEYS": kind.by_keys,
    }
    launches = Launches(_kernel(), problem.device, fixed | config.constants, config.options)

    def fit(extent: Extent, layouts: Layouts) -> PassPlan:
        scalars, gather = tiling.scalars(extent), tiling.gatherer(extent)
        strides = PassStrides(
            *[shared_strides_in(fixed["ALIGN"], x) for x in kind.layouts(layouts)]
        )
        launch = launches.sized(scalars.order.tiles, (), tiling=scalars, strides=strides)

        def run(tensors: Tensors, work: Work) -> None:
            extras = NO_EXTRAS if gather is None else gather(tensors, work.seed)
            outputs = *kind.outputs(work), None if kind.by_keys else work.d_tables
            launch(*kind.inputs(tensors, work.d_out), *outputs, work.d_q_sums, work.terms, extras)

        return run

    return fitted(fit, extent_of(problem), layouts)


def _best_config(problem: Problem, kind: Pass, width: int) -> Config:
    if tile := hinted_tile(problem, "backward", width):
        return Config(*tile)
    if is_interpreted(problem):
        return Config(64, 64, 4, 1)
    # These were measured on an H100.
    if kind.adds_d_queries:
        return Config(64, FEW_ROWS, 4, 1)
    if problem.dtype == torch.float32:
        # With one wide and one narrow head dim, Triton 3.6's ptxas loses the address of an operand
        # in shared memory. Low tiles multiply from registers.
        if width > 128 or (width > 64 and min(problem.dim, problem.v_dim) <= 32):
            return Config(16, 16, 4, 1)
        return Config(64, 32, 4 if width <= 64 else 8, 2)
    if problem.tensors.tables is not None and width <= 128:
        return Config(64, 32, 4 if width <= 64 else 8, 2)  # not measured: larger tiles spill
    if width <= 64:
        return Config(64, 64, 4, 3)
    if width <= 128:
        return Config(128, 64, 8, 3)
    if width <= 256:
        return Config(128, 32, 8, 3) if kind.sums else Config(128, 64, 8, 2)
    return Config(32, 16, 8, 1)


@functools.cache
def _kernel() -> Kernel:
    from heedful._backends.triton.kernels.backward import portable_backward

    inputs = dict.fromkeys(("held", "held_v", "walked", "walked_v"), TENSOR)
    sums = Operand((torch.float32, torch.float64), (1,), contiguous=True, optional=True)
    outputs = {"d_held": RESULT, "d_held_v": RESULT, "d_tables": sums, "d_q_sums": D_Q_SUMS}
    return Kernel(portable_backward, {**inputs, **outputs, **PASS_OPERANDS})
