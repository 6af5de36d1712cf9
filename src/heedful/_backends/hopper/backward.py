"""Plans for the Gluon backward kernel."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from heedful._backends import triton
from heedful._backends.base import BackwardPlan
from heedful._backends.common import segments
from heedful._backends.common.device_functions import DeviceFunctions, device_functions
from heedful._backends.common.mask_summary import is_key_mask
from heedful._backends.common.passes import (
    D_Q_SUMS,
    PASS_OPERANDS,
    Layouts,
    Pass,
    PassPlan,
    Work,
    group_heads_of,
    separate_passes,
    shared_strides_in,
    width_of,
)
from heedful._backends.common.records import Segment, Strides
from heedful._backends.common.resizing import Extent, Launches, extent_of, fitted
from heedful._backends.common.tiling import NO_EXTRAS, Layout, Tiling, score_scalars
from heedful._backends.hopper import bias_tiles
from heedful._backends.hopper.bias_tiles import BiasTiles
from heedful._backends.hopper.forward import COUNTER, DTYPES, WARPGROUP_ROWS
from heedful._backends.triton import backward
from heedful._runtime.choosing import plan_tuned
from heedful._runtime.descriptors import VECTOR, Descriptor
from heedful._runtime.gpu import gpu_of
from heedful._runtime.launcher import Kernel, Operand
from heedful._runtime.semaphores import counter_source, workspace_source
from heedful._runtime.shapes import cdiv, power_of_two_from
from heedful._runtime.tuning.keys import describe_attention
from heedful._runtime.tuning.space import Space
from heedful._spec.gradients import Request, Results
from heedful._spec.options import Tensors
from heedful._spec.problem import Problem

TILE = 2 * WARPGROUP_ROWS
MOST_SUMMED = 320
LEAST_SAVED_STEPS = 2  # a handoff takes more than one


class OutputStrides(NamedTuple):
    d_held: Strides
    d_held_v: Strides


class Deal(NamedTuple):
    """As `kernels.handoff` explains. Without a quota, all tiles stay whole."""

    rounds: int = 0  # of whole tiles
    steps: int = 0  # of a walk
    quota: int = 0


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
    held_stages: int  # a second lets a tile's last share of dQ fall to the next tile
    relays: bool  # whether one warpgroup sums dV and the other dK, for the same keys
    takes_turns: bool
    reads_rows_early: bool  # whether their statistics are read beside the first product
    d_weights_early: bool  # whether dO times V runs beside the exponentials
    sums_v_early: bool  # whether the product into dV runs beside the scores' gradients
    mods: DeviceFunctions | None


def plan(problem: Problem, results: Results, request: Request) -> BackwardPlan:
    wanted, width = request.wanted, width_of(problem)
    if width > 256:
        return triton.plan_backward(problem, results, request)
    # If dK and dV do not fit together, each warpgroup sums one, on tiles too low for a summary.
    together = _fit_together(problem) or device_functions(problem) is None
    together = together and problem.tensors.mask is None
    passes, sums_width = separate_passes(wanted, min(width, 128) if together else width), 0
    if width < 256 and wanted.q and wanted.k and not request.deterministic:
        # Five products where separate passes take seven, but dQ adds up in no fixed order.
        passes, sums_width = [Pass(True, True, wanted.v, True)], width
    return backward.plan(problem, results, request, passes, _plan_pass, sums_width, True)


def _fit_together(problem: Problem) -> bool:
    """Without their padding, dK and dV may fit in one warpgroup's registers."""
    return sum(map(_summed_width, (problem.dim, problem.v_dim))) <= MOST_SUMMED


def _summed_width(dim: int) -> int:
    """As `kernels.pieces` cuts it."""
    half = power_of_two_from(dim, 64) // 2
    return half + power_of_two_from(max(dim - half, 1), 16)


def _plan_pass(problem: Problem, layouts: Layouts, kind: Pass) -> PassPlan:
    best = _choose_config(problem, kind)
    values: dict[str, tuple[int, ...]] = {"stages": (2, 3), "v_stages": (2, 3)}
    if not kind.adds_d_queries:  # whose exchange fixes the block
        values["block_n"] = (32, 64, 128)
    else:
        values |= {"held_stages": (1, 2), "takes_turns": (0, 1)}
    if kind.sums and not best.relays:
        values["d_weights_early"] = (0, 1)
    if kind.sums and kind.sums_v and not best.relays:
        values["sums_v_early"] = (0, 1)
    defaults = [best] + [replace(best, held_stages=1)] * (best.held_stages > 1)
    return plan_tuned(
        "hopper_backward",
        problem,
        Space(defaults, values, [{"stages": 3, "v_stages": 3}]),
        functools.partial(segments.plan_pass, _plan_pass_with, problem, layouts, kind),
        lambda: [*describe_attention(problem), kind.name],
    )


def _plan_pass_with(
    problem: Problem, layouts: Layouts, kind: Pass, segment: Segment | None, config: Config
) -> PassPlan:
    q, processors = problem.tensors.q, gpu_of(problem).processors
    group_heads = group_heads_of(problem) if kind.by_keys else None
    tile = WARPGROUP_ROWS if config.relays else TILE
    tiling = Tiling(
        problem, tile, config.block_n, True, group_heads, segment=segment, mask_bits=True
    )
    launches = Launches(
        _kernel(),
        problem.device,
        {"group_heads": group_heads or 1, "scale": problem.scale, "CONFIG": config},
        {"num_warps": 4, "maxnreg": 168, "launch_pdl": True},
    )
    # Of the tensor that they are made from, resized descriptors keep only the rank and the dtype.
    widths = config.block_d, config.block_v
    blocks = [Descriptor(q, rows, width) for rows in (tile, config.block_n) for width in widths]
    if kind.adds_d_queries:
        sums = torch.empty(q.shape, dtype=torch.float32, device="meta")
        blocks.append(Descriptor(sums, WARPGROUP_ROWS, WARPGROUP_ROWS))
    bias = None
    if bias_tiles.suits(problem) and kind.adds_d_queries:
        bias = BiasTiles(problem, config.block_n, WARPGROUP_ROWS)
    get_counter, sums_tables = counter_source(problem), kind.adds_d_queries or not kind.by_keys
    sees_all, may_deal = _sees_all(problem, config), segment is None and _may_deal(problem, config)
    room = (processors - 1) * tile * (sum(widths) if kind.by_keys else config.block_d)
    get_workspace = workspace_source(problem.device, room, processors)
    may_keep = not problem.through_operator

    def fit(extent: Extent, layouts: Layouts) -> PassPlan:
        scalars, gather = tiling.scalars(extent), tiling.gatherer(extent)
        tiles = scalars.order.tiles
        counting = tiling.needs_counter(extent, tiles)
        deal = Deal() if may_deal else None
        if may_deal and tiling.are_equal:
            deal = _deal(tiles, cdiv(scalars.sizes.k_len, config.block_n), processors)
        hands_off = deal is not None and deal.quota > 0
        *inputs, d_held, d_held_v = kind.layouts(layouts)
        if kind.adds_d_queries:
            inputs.append(_sums_layout(layouts.q, config.block_d))
        descriptors = [x.resized(*layout) for x, layout in zip(blocks, inputs, strict=True)]
        descriptors += [bias.descriptor] if bias else []
        strides = OutputStrides(
            shared_strides_in(VECTOR, d_held), shared_strides_in(VECTOR, d_held_v)
        )
        launch = launches.sized(
            min(tiles, processors), descriptors,
            tiling=scalars, strides=strides, counting=int(counting), deal=deal, sees_all=sees_all,
        )  # fmt: skip

        def run(tensors: Tensors, work: Work) -> None:
            counter = get_counter(tensors.q) if counting else tensors.q  # unused then
            handed = work.terms  # likewise
            if hands_off:
                handed, arrivals = get_workspace(may_keep)
                counter = arrivals.view(counter.dtype)
            biases = bias and bias.of(tensors)
            extras = NO_EXTRAS if gather is None else gather(tensors, work.seed)
            launch(
                *kind.inputs(tensors, work.d_out), work.d_q_sums, biases, *kind.outputs(work),
                work.d_tables if sums_tables else None, counter, handed, work.terms, extras,
            )  # fmt: skip

        return run

    return fitted(fit, extent_of(problem), layouts)


def _sees_all(problem: Problem, config: Config) -> int | None:
    """Where every row sees every key, a pass by keys need not hide what lies past either end."""
    variant, tensors = problem.variant, problem.tensors
    is_plain = tensors.mask is None and config.mods is None
    has_registers = variant.softcap is None and variant.dropout == 0
    if not (config.by_keys and is_plain and has_registers):
        return None
    return int(variant.left is None and variant.right is None and tensors.documents is None)


def _may_deal(problem: Problem, config: Config) -> bool:
    """Whether the binary can. Causal calls share it, though their tiles are not equal."""
    tensors = problem.tensors
    is_plain = tensors.mask is None and tensors.documents is None and config.mods is None
    return is_plain and not problem.packed


def _deal(tiles: int, steps: int, processors: int) -> Deal:
    rounds, left = divmod(tiles, processors)
    quota = steps + cdiv(left * steps, processors)
    if rounds == 0 or left == 0 or 2 * steps - quota < LEAST_SAVED_STEPS:
        return Deal()
    return Deal(rounds - 1, steps, quota)


def _sums_layout(queries: Layout, width: int) -> Layout:
    """The sums of dQ lie as `lse` does, and are described in the queries' order of axes."""
    shape, _strides = queries
    if len(shape) == 3:
        tokens, heads, _ = shape
        return (tokens, heads, width), (width, tokens * width, 1)
    batch, heads, length, _ = shape
    return (batch, heads, length, width), (heads * length * width, length * width, width, 1)


def _choose_config(problem: Problem, kind: Pass) -> Config:
    width, masked = width_of(problem), problem.tensors.mask is not None
    masked = masked and not is_key_mask(problem)
    # The two warpgroups' halves of dQ are 64 by 64: its rows at width 64, and its columns at 128.
    block_d = width if kind.adds_d_queries else power_of_two_from(problem.dim, 64)
    block_v = power_of_two_from(problem.v_dim, 64)
    block_n = 128 if width == 64 or (width == 128 and not kind.by_keys and not masked) else 64
    if width == 256 and masked:
        block_n = 32
    # Measured on an H100. A tile of a dense mask, or capped scores, leave no registers for it.
    early = kind.sums and not masked and score_scalars(problem).tanh_scale is None
    mods = device_functions(problem)
    early = early and (mods is None or mods.score is None)
    has_bias = bias_tiles.suits(problem) and kind.adds_d_queries
    relays = kind.sums and kind.sums_v and not _fit_together(problem)
    is_crowded = block_d + block_v == 512 and kind.sums and not masked and not relays
    is_crowded = is_crowded or (width == 64 and has_bias)  # either fills the shared memory
    has_most_sums = kind.adds_d_queries if width == 128 else width == 256 and kind.sums_v
    # Then dO times V starts from `delta`, which dropout would have to follow.
    reads_rows_early = kind.adds_d_queries and early and problem.variant.dropout == 0
    # Otherwise starting it early gains 6% at head dim 64, and loses up to 4% at 128.
    d_weights_early = early and not has_most_sums and not reads_rows_early
    return Config(
        by_keys=kind.by_keys,
        needs_d_scores=kind.sums,
        sums_v=kind.sums_v,
        adds_d_queries=kind.adds_d_queries,
        block_n=block_n,
        block_d=block_d,
        block_v=block_v,
        dim=problem.dim,
        v_dim=problem.v_dim,
        stages=2,  # a third is up to 5% slower on an H100
        v_stages=1 if is_crowded else 2,
        held_stages=2 if kind.adds_d_queries and not masked and mods is None else 1,
        relays=relays,
        takes_turns=kind.adds_d_queries and not masked and not d_weights_early,
        reads_rows_early=reads_rows_early,
        d_weights_early=d_weights_early,
        sums_v_early=width > 64 or not kind.sums,
        mods=mods,
    )


@functools.cache
def _kernel() -> Kernel:
    from heedful._backends.hopper.kernels.backward import hopper_backward

    inputs = ("held", "held_v", "walked", "walked_v")
    return Kernel(
        hopper_backward,
        {
            **dict.fromkeys(inputs, Operand(DTYPES, (3, 4), alignment=16)),
            "d_q_sums": D_Q_SUMS,
            "bias": bias_tiles.OPERAND,
            **dict.fromkeys(("d_held", "d_held_v"), Operand(DTYPES, (3, 4), 16, optional=True)),
            "d_tables": Operand((torch.float32,), (1,), contiguous=True, optional=True),
            "counter": COUNTER,
            "handed": Operand((torch.float32,), (1, 3, 4), alignment=16),
            **PASS_OPERANDS,
        },
    )
