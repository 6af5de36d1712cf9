"""Plans for the Gluon kernel with 8-bit products."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from heedful._backends.base import ForwardPlan
from heedful._backends.common.mask_summary import is_key_mask
from heedful._backends.common.records import Strides
from heedful._backends.common.resizing import Extent, Launches, extent_of, fitted, resizable
from heedful._backends.common.tiling import COMMON_OPERANDS, NO_EXTRAS, Tiling, strides_in
from heedful._backends.hopper.forward import COUNTER, DTYPES, WARPGROUP_ROWS, CacheRows
from heedful._backends.triton import eight_bit, eight_bit_cache
from heedful._backends.triton.operands import describe, layout_of
from heedful._runtime.descriptors import VECTOR, Descriptor
from heedful._runtime.gpu import gpu_of
from heedful._runtime.launcher import Kernel, Operand
from heedful._runtime.memory import empty
from heedful._runtime.semaphores import counter_source
from heedful._runtime.shapes import power_of_two_from
from heedful._spec.eight_bit import BLOCK, width_of
from heedful._spec.options import Tensors
from heedful._spec.problem import Problem, output_layout


class InputStrides(NamedTuple):
    q: Strides
    k: Strides
    v: Strides


@dataclass(frozen=True)
class Config:
    """What the kernel is compiled for. Lengths play no part, so a new one compiles nothing."""

    warpgroups: int
    block_v: int
    v_dim: int
    stages: int
    packed: bool
    coded_values: bool
    values_in_blocks: bool  # as the rounding lays them out, and not as they were given
    slices: int  # of the output's dims, which the PV product takes one after another
    regroups: bool  # whether shared memory has room to turn masks and outputs into vectors
    query_codes: int  # that add up to each query
    turn: int  # the keys whose weights a warpgroup takes before the next may begin; 0 for no turns


def why_not(problem: Problem) -> str | None:
    """Beside the reasons that hold for any call."""
    return eight_bit.why_not_rounded(problem)


def plan(problem: Problem) -> ForwardPlan:
    return resizable(problem, _plan, choices=eight_bit.resizing_choices)


def _plan(problem: Problem) -> ForwardPlan:
    config, tensors = _choose_config(problem), problem.tensors
    processors, tokens_first = gpu_of(problem).processors, problem.tokens_first
    tiling = Tiling(problem, 2 * WARPGROUP_ROWS, BLOCK)
    is_cache, shapes = problem.cache is not None, eight_bit.Shapes(problem, config.block_v)
    plain = tensors.qkv[: 1 if is_cache else 3]
    constants = describe(problem, map(layout_of, plain)) | {"BLOCK_V": config.block_v}
    rounding = None if is_cache else eight_bit.Rounding(problem, constants)
    launches = Launches(
        _kernel(),
        problem.device,
        {"cache": CacheRows(0, 0) if is_cache else None, "CONFIG": config},
        {"num_warps": 4, "maxnreg": 168 if config.warpgroups == 2 else 128, "launch_pdl": True},
    )
    width, get_counter = width_of(problem.dim), counter_source(problem)
    q_blocks = _describe(shapes.code, WARPGROUP_ROWS, width)
    k_blocks = _describe(shapes.code, BLOCK, width)
    v_matrix = (config.block_v, BLOCK) if config.coded_values else (BLOCK, config.block_v)
    if config.values_in_blocks:
        v_dtype = torch.float8_e4m3fn if config.coded_values else problem.dtype
        v_blocks = _describe(v_dtype, *v_matrix)
    else:
        v_blocks = Descriptor(tensors.v, BLOCK, config.block_v)

    def fit(extent: Extent, tensors: Tensors) -> ForwardPlan:
        scalars = tiling.scalars(extent, config.warpgroups * WARPGROUP_ROWS)
        tiles = scalars.order.tiles
        counting = tiles > processors and not tiling.are_equal
        out_shape, out_strides = layout = output_layout(tensors.q, config.v_dim, None, tokens_first)
        rows, blocks = shapes.count(extent)
        v_layout = _stack(blocks, *v_matrix) if config.values_in_blocks else layout_of(tensors.v)
        descriptors = (
            q_blocks.resized(*_stack(config.query_codes, rows, width)),
            k_blocks.resized(*_stack(blocks, BLOCK, width)),
            v_blocks.resized(*v_layout),
        )
        launch = launches.sized(
            min(tiles, processors), descriptors,
            tiling=scalars, out_strides=strides_in(VECTOR, layout), counting=int(counting),
        )  # fmt: skip
        lse_shape, gather = tiling.lse_shape(extent), tiling.gatherer(extent)
        q_strides = strides_in(constants["ALIGN"], layout_of(tensors.q))
        round_inputs: Callable[[Tensors, Any, Any], eight_bit.Codes]
        if rounding is None:
            round_inputs = eight_bit_cache.plan(problem, constants, extent, scalars, q_strides)
        else:
            k, v = (strides_in(constants["ALIGN"], layout_of(x)) for x in (tensors.k, tensors.v))
            round_plain = rounding.fit(extent, scalars, InputStrides(q_strides, k, v))

            def round_inputs(tensors: Tensors, extras: Any, _: Any) -> eight_bit.Codes:
                return round_plain(tensors, extras)

        def run(tensors: Tensors, store: Any = None) -> tuple[Tensor | None, ...]:
            q = tensors.q
            out = empty(q, q.dtype, out_shape, out_strides)
            lse = None if lse_shape is None else empty(q, torch.float32, lse_shape)
            counter = get_counter(q) if counting else out  # unused then, so any pointer will do
            extras = NO_EXTRAS if gather is None else gather(tensors, None)
            codes = round_inputs(tensors, extras, store)
            if is_cache:  # its lengths stand for the keys' boundaries
                extras = (*extras[:-1], codes.lengths)
            v = tensors.v if codes.v is None else codes.v
            launch(codes.q, codes.k, v, out, counter, lse, extras, codes)
            return out, lse

        return run

    extent = extent_of(problem)
    return fitted(fit, extent._replace(k_tokens=problem.k_len) if is_cache else extent, tensors)


def _describe(dtype: torch.dtype, rows: int, width: int) -> Descriptor:
    example = torch.empty(1, 1, rows, width, dtype=dtype, device="meta")
    return Descriptor(example, rows, width)


def _stack(count: int, rows: int, width: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The layout of so many matrices."""
    return (1, count, rows, width), (0, rows * width, width, 1)


def _choose_config(problem: Problem) -> Config:
    block_v, coded = power_of_two_from(problem.v_dim, 64), problem.variant.precision == "fp8"
    wide = max(block_v, width_of(problem.dim)) > 128
    has_mask = problem.tensors.mask is not None and not is_key_mask(problem)
    shapes = eight_bit.Shapes(problem, block_v)
    # The softmax takes longer than these products. A mask's summary has no tiles of 192 rows.
    groups = 2 if wide or has_mask or shapes.stored_keys else 3
    return Config(
        warpgroups=groups,
        block_v=block_v,
        v_dim=problem.v_dim,
        stages=2 if wide else 4 if coded or problem.tensors.mask is None else 3,
        packed=problem.packed,
        coded_values=coded,
        values_in_blocks=coded or problem.cache is not None,
        slices=2 if coded and block_v > 128 else 1,
        regroups=coded or not wide,
        query_codes=shapes.query_codes,
        turn=BLOCK if groups == 2 else BLOCK // 2 if block_v == 64 else 0 if coded else 96,
    )


@functools.cache
def _kernel() -> Kernel:
    from heedful._backends.hopper.kernels.eight_bit import hopper_eight_bit

    codes = eight_bit.CODES
    operands = {
        "q": codes.q,
        "k": codes.k,
        "v": Operand((*DTYPES, torch.float8_e4m3fn), (1, 3, 4), alignment=16),
        "out": Operand(DTYPES, (3, 4), alignment=16),
        "counter": COUNTER,
        "lse": COMMON_OPERANDS["lse"],
        "extras": COMMON_OPERANDS["extras"],
        "codes": codes,
    }
    return Kernel(hopper_eight_bit, operands)
