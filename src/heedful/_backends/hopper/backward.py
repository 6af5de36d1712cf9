"""Plans for the Gluon backward kernel."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from heedful._backends.base import BackwardPlan
from heedful._backends.common import segments
from heedful._backends.common.passes import (
    PASS_OPERANDS,
    Pass,
    PassPlan,
    Work,
    output_layouts,
    separate_passes,
    span_of,
    width_of,
)
from heedful._backends.common.records import Segment, Strides
from heedful._backends.common.tiling import Tiling, score_scalars, tiles_are_equal
from heedful._backends.hopper.forward import COUNTER, DTYPES, WARPGROUP_ROWS
from heedful._backends.triton import backward
from heedful._runtime.choosing import plan_tuned
from heedful._runtime.descriptors import VECTOR, Descriptor
from heedful._runtime.gpu import gpu_of
from heedful._runtime.launcher import Kernel, Launch, Operand
from heedful._runtime.semaphores import counter_source
from heedful._runtime.shapes import axis_strides, power_of_two_from
from heedful._runtime.tuning.keys import describe_attention
from heedful._runtime.tuning.space import Space
from heedful._runtime.wide import Wide
from heedful._spec.call import Tensors
from heedful._spec.gradients import Request, Results
from heedful._spec.problem import Problem, lse_shape

TILE = 2 * WARPGROUP_ROWS


class OutputStrides(NamedTuple):
    d_held: Strides
    d_held_v: Strides


@dataclass(frozen=True)
class Config:
    """What the kernel is compiled for. Lengths play no part, so a new one compiles nothing."""

    by_keys: bool
    needs_d_scores: bool
    sums_v: bool
    adds_d_queries: bool
    block_n: int
    block_d: int
    block_v: int
    dim: int
    v_dim: int
    stages: int
    v_stages: int
    d_weights_early: bool  # whether dO times V runs beside the exponentials
    sums_v_early: bool  # whether the product into dV runs beside the scores' gradients


def plan(problem: Problem, results: Results, request: Request) -> BackwardPlan:
    wanted, width = request.wanted, width_of(problem)
    passes, sums_width = separate_passes(wanted, width), 0
    if width < 256 and wanted.q and wanted.k and not request.deterministic:
        # Five products where separate passes take seven, but dQ adds up in no fixed order.
        passes, sums_width = [Pass(True, True, wanted.v, True)], width
    return backward.plan(problem, results, request, passes, _plan_pass, sums_width)


def _plan_pass(problem: Problem, d_out: Tensor, kind: Pass) -> PassPlan:
    best = _choose_config(problem, kind)
    values: dict[str, tuple[int, ...]] = {"stages": (2, 3), "v_stages": (2, 3)}
    if not kind.adds_d_queries:  # whose exchange fixes the block
        values["block_n"] = (32, 64, 128)
    if kind.sums:
        values["d_weights_early"] = (0, 1)
    if kind.sums and kind.sums_v:
        values["sums_v_early"] = (0, 1)
    return plan_tuned(
        "hopper_backward",
        problem,
        Space([best], values, [{"stages": 3, "v_stages": 3}]),
        functools.partial(segments.plan_pass, _plan_pass_with, problem, d_out, kind),
        lambda: [*describe_attention(problem), kind.name],
    )


def _plan_pass_with(
    problem: Problem, d_out: Tensor, kind: Pass, segment: Segment | None, config: Config
) -> PassPlan:
    processors = gpu_of(problem).processors
    span = span_of(problem) if kind.by_keys else None
    tiling = Tiling(problem, TILE, config.block_n, training=True, span=span, segment=segment)
    counting = tiling.order.tiles > processors and not tiles_are_equal(problem)
    strides = OutputStrides._make(
        Strides(*(Wide(stride // VECTOR) for stride in axis_strides(*layout)))
        for layout in output_layouts(problem, kind.by_keys)
    )
    blocks = [
        (rows, x) for rows in (TILE, config.block_n) for x in (config.block_d, config.block_v)
    ]
    inputs = zip(kind.inputs(problem.tensors, d_out), blocks, strict=True)
    descriptors = [Descriptor(x, *block) for x, block in inputs]
    if kind.adds_d_queries:
        sums = torch.empty(
            *lse_shape(problem.tensors.q), config.block_d, dtype=torch.float32, device="meta"
        )
        by_token = sums.transpose(0, 1) if problem.packed else sums
        descriptors.append(Descriptor(by_token, WARPGROUP_ROWS, WARPGROUP_ROWS))
    launch = Launch(
        _kernel(),
        problem.device,
        min(tiling.order.tiles, processors),
        {
            "tiling": tiling.scalars,
            "strides": strides,
            "counting": int(counting),
            "group_heads": span or 1,
            "scale": problem.scale,
            "CONFIG": config,
        },
        {"num_warps": 4, "maxnreg": 168, "launch_pdl": True},
        descriptors,
    )
    get_counter = counter_source(problem)

    def run(tensors: Tensors, work: Work) -> None:
        counter = get_counter(tensors.q) if counting else tensors.q  # unused then
        launch(
            *kind.inputs(tensors, work.d_out), work.d_q_sums, *kind.outputs(work), counter,
            work.terms, tiling.extras(tensors, work.seed),
        )  # fmt: skip

    return run


def _choose_config(problem: Problem, kind: Pass) -> Config:
    width, masked = width_of(problem), problem.tensors.mask is not None
    # The two warpgroups' halves of dQ are 64 by 64: its rows at width 64, and its columns at 128.
    block_d = width if kind.adds_d_queries else power_of_two_from(problem.dim, 64)
    block_n = 128 if width == 64 or (width == 128 and not kind.by_keys and not masked) else 64
    if width == 256 and masked:
        block_n = 32
    # Measured on an H100. A tile of a dense mask, or capped scores, leave no registers for it.
    early = kind.sums and not masked and score_scalars(problem).tanh_scale is None
    return Config(
        by_keys=kind.by_keys,
        needs_d_scores=kind.sums,
        sums_v=kind.sums_v,
        adds_d_queries=kind.adds_d_queries,
        block_n=block_n,
        block_d=block_d,
        block_v=power_of_two_from(problem.v_dim, 64),
        dim=problem.dim,
        v_dim=problem.v_dim,
        stages=2,
        v_stages=1 if width == 256 and kind.sums and not masked else 2,
        d_weights_early=early and not (width == 128 and kind.adds_d_queries),
        sums_v_early=width > 64 or not kind.sums,
    )


@functools.cache
def _kernel() -> Kernel:
    from heedful._backends.hopper.kernels.backward import hopper_backward

    inputs = ("held", "held_v", "walked", "walked_v")
    return Kernel(
        hopper_backward,
        {
            **dict.fromkeys(inputs, Operand(DTYPES, (3, 4), alignment=16)),
            "d_q_sums": Operand((torch.float32,), (3, 4), 16, contiguous=True, optional=True),
            **dict.fromkeys(("d_held", "d_held_v"), Operand(DTYPES, (3, 4), 16, optional=True)),
            "counter": COUNTER,
            **PASS_OPERANDS,
        },
    )
