"""Plans for the Gluon kernel of block indices, over plain and packed keys."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from heedful._backends import triton
from heedful._backends.base import BackwardPlan
from heedful._backends.common.growth import SHORT_QUERY
from heedful._backends.common.resizing import extent_of
from heedful._backends.common.segments import LONGEST_CHAIN
from heedful._backends.common.tiling import (
    COMMON_OPERANDS,
    EXTRAS,
    NO_EXTRAS,
    Tiling,
    allocate_statistics,
    strides_in,
)
from heedful._backends.hopper.forward import DTYPES
from heedful._backends.triton import by_blocks
from heedful._runtime.descriptors import VECTOR, Descriptor, is_describable
from heedful._runtime.launcher import Kernel, Launch, Operand
from heedful._runtime.memory import empty
from heedful._runtime.shapes import is_traced, power_of_two_from
from heedful._spec.gradients import Request, Results
from heedful._spec.options import INTEGERS, Tensors
from heedful._spec.problem import Problem, output_layout

KEYS, ROWS, WARPGROUPS = 64, 64, 3  # as in the kernel
MAX_DIM = 128
FEWEST_TOKEN_ROWS = 8  # which leaves a bit of an int32 for each of a tile's tokens
MOST_CHOSEN = 256  # a tile's choices are sorted in registers
STAGES = 6
BACKWARD = by_blocks.Shape(ROWS, KEYS, 4, 1, least_width=64, interleaves=True)


@dataclass(frozen=True)
class Config:
    dim: int
    v_dim: int
    block_d: int
    block_v: int
    group: int
    token_rows: int  # the group, padded
    index_block: int
    stages: int


def suits(problem: Problem) -> bool:
    tensors, variant = problem.tensors, problem.variant
    if tensors.indices is None or problem.rare_options != ["indices"] or problem.cache is not None:
        return False
    if is_traced(tensors.q) or problem.is_empty or problem.dtype not in DTYPES:
        return False
    chosen, keys = tensors.indices.shape[-1], variant.index_block
    return (
        tensors.mask is None
        and problem.q_len > SHORT_QUERY
        and problem.heads // problem.kv_heads <= ROWS
        and keys % KEYS == 0
        and 0 < chosen <= min(MOST_CHOSEN, LONGEST_CHAIN[problem.dtype] // keys)
        and all(x <= MAX_DIM and x % VECTOR == 0 for x in (problem.dim, problem.v_dim))
        and all(map(is_describable, tensors.qkv))
    )


def plan(problem: Problem, training: bool = False) -> Callable[..., Any]:
    (q, k, v), indices = problem.tensors.qkv, problem.tensors.indices
    assert indices is not None
    group, chosen = problem.heads // problem.kv_heads, indices.shape[-1]
    block_d, block_v = (power_of_two_from(x, 64) for x in (problem.dim, problem.v_dim))
    config = Config(
        problem.dim, problem.v_dim, block_d, block_v,
        group, power_of_two_from(group, FEWEST_TOKEN_ROWS), problem.variant.index_block, STAGES,
    )  # fmt: skip
    tokens, extent = WARPGROUPS * ROWS // config.token_rows, extent_of(problem)
    unchosen = replace(problem, tensors=problem.tensors._replace(indices=None))
    tiling = Tiling(unchosen, tokens, KEYS, training)
    by_head = tiling.scalars(extent)
    tiles = by_head.order.tiles // group
    scalars = by_head._replace(
        sizes=by_head.sizes._replace(heads=problem.kv_heads),
        order=by_head.order._replace(band=1, tiles=tiles),
    )
    layout = output_layout(q, problem.v_dim, None, problem.tokens_first)
    as_read = torch.empty(indices.shape, device="meta")
    arguments = {
        "tiling": scalars,
        "chosen": chosen,
        "index_strides": strides_in(1, (as_read.shape, as_read.stride())),
        "q_strides": strides_in(VECTOR, (q.shape, q.stride())),
        "out_strides": strides_in(VECTOR, layout),
        "TOKENS": power_of_two_from(tokens, 1),
        "CHOSEN": power_of_two_from(chosen, 16),
        "INDEX_BLOCK": config.index_block,
        "CONFIG": config,
    }
    list_kernel, kernel = _kernels()
    list_blocks = Launch(list_kernel, problem.device, tiles, arguments, {"num_warps": 4})
    descriptors = Descriptor(k, KEYS, config.block_d), Descriptor(v, KEYS, config.block_v)
    options = {"num_warps": 4, "maxnreg": 128}
    attend = Launch(kernel, problem.device, tiles, arguments, options, descriptors)
    lse_shape, gather = tiling.lse_shape(extent), tiling.gatherer(extent)

    def run(tensors: Tensors, seed: Tensor | None = None) -> tuple[Tensor | None, ...]:
        q, k, v = tensors.qkv
        assert tensors.indices is not None
        out, lse, remainder = empty(q, q.dtype, *layout), None, None
        if lse_shape is not None:
            lse, remainder = allocate_statistics(out, layout, lse_shape, training)
        extras = NO_EXTRAS if gather is None else gather(tensors, None)
        lists = empty(q, torch.int64, (tiles, 1 + tokens * chosen))
        list_blocks(tensors.indices.contiguous(), lists, extras)
        attend(k, v, q, out, lists, lse, remainder, extras)
        return (out, lse, remainder) if training else (out, lse)

    return run


def plan_backward(problem: Problem, results: Results, request: Request) -> BackwardPlan:
    is_readable = is_describable(results.d_out) and problem.dim % 16 == 0
    if not (is_readable and by_blocks.suits(problem)):
        return triton.plan_backward(problem, results, request)
    return by_blocks.plan_kernel(_backward_kernel(), problem, results, request, BACKWARD)


@functools.cache
def _backward_kernel() -> Kernel:
    from heedful._backends.hopper.kernels.by_blocks import hopper_by_blocks

    return Kernel(hopper_by_blocks, by_blocks.OPERANDS)


@functools.cache
def _kernels() -> tuple[Kernel, Kernel]:
    from heedful._backends.hopper.kernels.block_lists import list_blocks
    from heedful._backends.hopper.kernels.blocks import hopper_blocks

    indices, lists = Operand(INTEGERS[:2], (3, 4), contiguous=True), Operand((torch.int64,), (2,))
    by_row = dict.fromkeys(("k", "v", "q", "out"), Operand(DTYPES, (3, 4), alignment=16))
    return (
        Kernel(list_blocks, {"indices": indices, "lists": lists, "extras": EXTRAS}),
        Kernel(hopper_blocks, {**by_row, "lists": lists, **COMMON_OPERANDS}),
    )
