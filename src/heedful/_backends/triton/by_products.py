"""Plans for the backward pass of calls with `indices` and many heads."""

import functools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from heedful._backends.base import BackwardPlan
from heedful._backends.common.layouts import INDEX, MIN_BLOCK
from heedful._backends.common.records import MaskScalars, Strides
from heedful._backends.common.resizing import extent_of
from heedful._backends.common.split_k import options_of
from heedful._backends.common.tiling import MASK_TENSORS, mask_scalars, strides_in
from heedful._backends.triton.by_tokens import (
    Packing,
    finish_gradients,
    packing_of,
    with_indices_as_read,
    zero_sums,
)
from heedful._backends.triton.gradient_strides import GradientStrides
from heedful._backends.triton.operands import TENSOR, describe, layout_of
from heedful._runtime.gpu import gpu_of
from heedful._runtime.launcher import Kernel, Launch, Operand
from heedful._runtime.shapes import cdiv, is_traced, power_of_two_from
from heedful._spec.gradients import Gradients, Request, Results, empty_gradient
from heedful._spec.kv_source import is_front_of
from heedful._spec.options import Tensors
from heedful._spec.problem import Problem

FEWEST_HEADS, MOST_HEADS = 16, 128  # for each KV head
CHUNK_BYTES = 2**29  # for the weights and all else that goes through memory
SHARED_BYTES = 160 * 1024


@dataclass(frozen=True)
class Config:
    block_m: int
    kv_heads: int
    group: int
    dim: int
    v_dim: int
    latent: bool
    align: int
    index_block: int
    block_n: int = 128
    step: int = 64  # dims or keys that a product sums over at a time
    slice_width: int = 128  # of a program's gradient


class Scalars(NamedTuple):
    q_tokens: int
    k_tokens: int
    blocks: int  # of a unit's keys
    scale: float
    mask: MaskScalars
    strides: GradientStrides


class Side(NamedTuple):
    source: Strides
    sums: Strides
    scale: float


class Step:
    """One kernel's launches over the chunks, with so many programs for each unit."""

    def __init__(self, launch: Launch, programs: int) -> None:
        self._launch, self._programs = launch, programs

    def __call__(self, chunk: range, *tensors: Any) -> None:
        launch = self._launch  # which goes first, so that its copies have its binary
        if chunk.start > 0:
            launch = launch.resized(len(chunk) * self._programs, (), first=chunk.start)
        launch(*tensors)


def suits(problem: Problem) -> bool:
    tensors, gpu = problem.tensors, gpu_of(problem)
    if tensors.indices is None or not tensors.indices.numel() or is_traced(tensors.q):
        return False
    is_plain = tensors.mask is None and tensors.alibi is None and problem.variant.softcap is None
    fits = gpu.vendor == "nvidia" and gpu.shared_bytes >= SHARED_BYTES
    fewest = 1 if problem.deterministic else FEWEST_HEADS
    return (
        is_plain
        and (fits or gpu.vendor == "interpreter")
        and problem.dtype.itemsize == 2
        and fewest <= problem.heads // problem.kv_heads <= MOST_HEADS
    )


def plan(problem: Problem, results: Results, request: Request) -> BackwardPlan:
    config, scalars = _describe(problem, results)
    variant, wanted, batch = problem.variant, request.wanted, problem.batch
    units = problem.tensors.q.shape[:-1].numel() // config.group
    keys, strides = scalars.blocks * config.block_n, scalars.strides
    share_width = max(problem.dim, problem.v_dim) if request.deterministic else 0
    size = min(max(CHUNK_BYTES // (4 * keys * (config.block_m + share_width)), 1), units)
    chunks = [range(first, min(first + size, units)) for first in range(0, units, size)]

    def step_of(name: str, programs: int, warps: int = 4, stages: int = 1, **others: Any) -> Step:
        arguments = {"first": 0, "scalars": scalars, "CONFIG": config, **others}
        options = {"num_warps": warps, "num_stages": stages}
        launch = Launch(_kernels()[name], problem.device, size * programs, arguments, options)
        return Step(launch, programs)

    def add_of(dim: int, side: Side) -> Step:
        return step_of("add_shares", cdiv(dim, config.slice_width), 4, 3, side=side, DIM=dim)

    warps = 8 if config.block_m > 64 else 4
    list_keys, mend = step_of("list_keys", 1), step_of("mend_heavy_keys", 1)
    score = step_of("score_keys", scalars.blocks, warps, 3)
    sum_d_q = step_of("sum_d_queries", cdiv(problem.dim, config.slice_width), warps, 6)
    add_k = add_of(problem.dim, Side(strides.q, strides.d_k, problem.scale))
    add_v = add_of(problem.v_dim, Side(strides.d_out, strides.d_v, 1.0))

    def run(tensors: Tensors, results: Results) -> Gradients:
        (q, k, v), d_out = tensors.qkv, results.d_out
        d_q = empty_gradient(q) if wanted.q else None
        d_k, d_v = zero_sums(k) if wanted.k else None, zero_sums(v) if wanted.v else None
        lse = results.statistics[0].contiguous()
        d_lse = None if results.d_lse is None else results.d_lse.contiguous()
        packing, bounds = packing_of(tensors, variant)
        masks, _ = options_of(with_indices_as_read(tensors), None, batch)
        deltas, slots = torch.empty_like(lse), q.new_empty(size * keys, dtype=torch.int32)
        weights, d_scores = q.new_empty(2, size * keys * config.block_m)
        notes = lse.new_empty(size * scalars.blocks * 2 * config.block_m)
        shares = lse.new_empty(size * keys * share_width) if share_width else None
        owners = q.new_empty(size * keys, dtype=torch.int64) if share_width else None
        for chunk in chunks:
            list_keys(chunk, results.out, d_out, deltas, slots, packing, masks)
            score(chunk, q, k, v, d_out, lse, d_lse, deltas, slots, weights, d_scores, notes)
            mend(chunk, deltas, weights, d_scores, notes)
            if d_q is not None:
                sum_d_q(chunk, k, d_q, lse, slots, d_scores)
            for add, sums, *factors in (add_k, d_k, q, d_scores), (add_v, d_v, d_out, weights):
                if sums is not None:
                    add(chunk, *factors, slots, sums, shares, owners)
                    if shares is not None and owners is not None:
                        _add_in_order(sums, shares, owners[: len(chunk) * keys])
        if d_lse is not None:
            deltas -= d_lse
        return finish_gradients(Gradients(d_q, d_k, d_v), tensors, results, wanted, deltas, bounds)

    return run


def _describe(problem: Problem, results: Results) -> tuple[Config, Scalars]:
    (q, k, v), group = problem.tensors.qkv, problem.heads // problem.kv_heads
    sums = (empty_gradient(x.to("meta")) for x in (q, k, v))
    layouts = [layout_of(x) for x in (q, k, v, results.d_out, *sums, results.out)]
    is_latent = problem.v_dim % Config.step == 0 and is_front_of(v, k, may_be_whole=True)
    config = Config(
        power_of_two_from(group, MIN_BLOCK), problem.kv_heads, group, problem.dim, problem.v_dim,
        is_latent, describe(problem, layouts)["ALIGN"], problem.variant.index_block,
    )  # fmt: skip
    mask = mask_scalars(replace(problem, tensors=with_indices_as_read(problem.tensors)))
    assert mask.chosen is not None
    blocks, extent = cdiv(mask.chosen * config.index_block, config.block_n), extent_of(problem)
    strides = GradientStrides(*(strides_in(config.align, x) for x in layouts))
    return config, Scalars(extent.q_tokens, extent.k_tokens, blocks, problem.scale, mask, strides)


def _add_in_order(sums: Tensor, shares: Tensor, owners: Tensor) -> None:
    """On a GPU, PyTorch sorts the owners and adds up each one's shares in turn."""
    dim = sums.shape[-1]
    rows = sums.as_strided((sums.numel() // dim, dim), (dim, 1))
    rows.index_put_((owners,), shares[: len(owners) * dim].view(-1, dim), accumulate=True)


@functools.cache
def _kernels() -> dict[str, Kernel]:
    from heedful._backends.triton.kernels import by_products as kernels

    by_row = Operand((torch.float32,), (2, 3), contiguous=True)
    operands = {
        **dict.fromkeys(("q", "k", "v", "out", "d_out", "d_q", "by_dim", "sums"), TENSOR),
        **dict.fromkeys(("weights", "d_scores", "by_key"), Operand(TENSOR.dtypes, (1,), 16)),
        "lse": by_row,
        "deltas": by_row,
        "d_lse": replace(by_row, optional=True),
        "notes": Operand((torch.float32,), (1,), 16),
        "slots": INDEX,
        "shares": Operand((torch.float32,), (1,), 16, optional=True),
        "owners": INDEX,
        "packing": Packing(INDEX, INDEX, INDEX),
        "masks": MASK_TENSORS,
    }
    names = ("list_keys", "score_keys", "mend_heavy_keys", "sum_d_queries", "add_shares")
    functions = {name: getattr(kernels, name) for name in names}
    return {
        name: Kernel(x, {own: operands[own] for own in x.arg_names if own in operands})
        for name, x in functions.items()
    }
