"""Plans for the backward pass of calls with `indices` and many heads."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from heedful._backends.base import BackwardPlan
from heedful._backends.common.layouts import INDEX, MIN_BLOCK
from heedful._backends.common.records import MaskScalars, Strides
from heedful._backends.common.split_k import options_of
from heedful._backends.common.tiling import (
    MASK_TENSORS,
    mask_scalars,
    strides_in,
)
from heedful._backends.triton.by_tokens import (
    Packing,
    finish_gradients,
    packing_of,
    with_indices_as_read,
    zero_sums,
)
from heedful._backends.triton.operands import TENSOR, describe, layout_of
from heedful._runtime.gpu import gpu_of
from heedful._runtime.launcher import Kernel, Launch, Operand
from heedful._runtime.shapes import cdiv, is_traced, power_of_two_from
from heedful._spec.gradients import Gradients, Request, Results, empty_gradient
from heedful._spec.kv_source import is_front_of
from heedful._spec.options import Tensors
from heedful._spec.problem import Problem, lse_shape

FEWEST_HEADS, MOST_HEADS = 16, 128  # for each KV head
CHUNK_BYTES = 2**29
SHARED_BYTES = 160 * 1024
# Dims or keys of a step, the width of a slice, warps and stages.
SHAPES = {"score": (64, 0, 8, 3), "d_q": (64, 128, 8, 6), "share": (64, 128, 4, 3)}


@dataclass(frozen=True)
class Config:
    block_m: int
    block_n: int
    kv_heads: int
    group: int
    dim: int
    v_dim: int
    latent: bool
    align: int
    index_block: int
    step: int = 64
    slice_width: int = 0


class AllStrides(NamedTuple):
    q: Strides
    k: Strides
    v: Strides
    out: Strides
    d_out: Strides
    d_q: Strides
    d_k: Strides
    d_v: Strides


class Scalars(NamedTuple):
    q_tokens: int
    k_tokens: int
    blocks: int  # of a unit's keys
    scale: float
    mask: MaskScalars
    strides: AllStrides


class Side(NamedTuple):
    source: Strides
    sums: Strides
    scale: float


def suits(problem: Problem) -> bool:
    tensors, gpu = problem.tensors, gpu_of(problem)
    if tensors.indices is None or not tensors.indices.numel() or is_traced(tensors.q):
        return False
    is_plain = tensors.mask is None and tensors.alibi is None and problem.variant.softcap is None
    fits = gpu.vendor == "interpreter" or gpu.shared_bytes >= SHARED_BYTES
    group = problem.heads // problem.kv_heads
    fewest = 1 if problem.deterministic else FEWEST_HEADS
    return is_plain and fits and problem.dtype.itemsize == 2 and fewest <= group <= MOST_HEADS


def plan(problem: Problem, results: Results, request: Request) -> BackwardPlan:
    (q, k, v), variant, wanted = problem.tensors.qkv, problem.variant, request.wanted
    sums = (empty_gradient(x.to("meta")) for x in (q, k, v))
    layouts = [layout_of(x) for x in (q, k, v, results.out, results.d_out, *sums)]
    constants, group = describe(problem, layouts), problem.heads // problem.kv_heads
    config = Config(
        power_of_two_from(group, MIN_BLOCK), 128, problem.kv_heads, group, problem.dim,
        problem.v_dim, problem.v_dim % 64 == 0 and is_front_of(v, k, may_be_whole=True),
        constants["ALIGN"], variant.index_block,
    )  # fmt: skip
    as_read = with_indices_as_read(problem.tensors)
    assert as_read.indices is not None
    blocks = cdiv(as_read.indices.shape[3] * variant.index_block, config.block_n)
    axis, strides = 0 if problem.packed else 2, AllStrides(*(strides_in(config.align, x) for x in layouts))
    scalars = Scalars(
        q.shape[axis], k.shape[axis], blocks, problem.scale,
        mask_scalars(replace(problem, tensors=as_read), None), strides,
    )  # fmt: skip
    units, keys = q.shape[:-1].numel() // group, blocks * config.block_n
    width = max(problem.dim, problem.v_dim) * request.deterministic  # of the shares that are kept
    chunk = min(max(CHUNK_BYTES // (4 * keys * (config.block_m + width)), 1), units)

    def launch_of(name: str, shape: tuple[int, ...], **others: object) -> Launch:
        step, slice_width, warps, stages = shape
        own = replace(config, step=step, slice_width=slice_width)
        arguments = {"first": 0, "scalars": scalars, "CONFIG": own, **others}
        options = {"num_warps": warps if config.block_m > 64 else 4, "num_stages": stages}
        return Launch(_kernels()[name], problem.device, 1, arguments, options)

    list_keys, mend = (launch_of(x, (64, 0, 4, 1)) for x in ("list_keys", "mend_heavy_keys"))
    score, sum_d_q = launch_of("score_keys", SHAPES["score"]), launch_of("sum_d_queries", SHAPES["d_q"])
    add_k, add_v = (
        launch_of("add_shares", SHAPES["share"], side=side, DIM=dim)
        for side, dim in (
            (Side(strides.q, strides.d_k, problem.scale), problem.dim),
            (Side(strides.d_out, strides.d_v, 1.0), problem.v_dim),
        )
    )
    q_slices = cdiv(problem.dim, SHAPES["d_q"][1])
    k_slices, v_slices = (cdiv(x, SHAPES["share"][1]) for x in (problem.dim, problem.v_dim))
    batch = problem.batch

    def run(tensors: Tensors, results: Results) -> Gradients:
        (q, k, v), d_out = tensors.qkv, results.d_out
        d_q = empty_gradient(q) if wanted.q else None
        d_k, d_v = (zero_sums(x) if needed else None for x, needed in ((k, wanted.k), (v, wanted.v)))
        lse, deltas = results.statistics[0].contiguous(), q.new_empty(lse_shape(q), dtype=torch.float32)
        d_lse = None if results.d_lse is None else results.d_lse.contiguous()
        packing, bounds = packing_of(tensors, variant)
        masks, _ = options_of(with_indices_as_read(tensors), None, batch)
        slots = q.new_empty(chunk * keys, dtype=torch.int32)
        weights, d_scores = q.new_empty(2, chunk * keys * config.block_m)
        notes = deltas.new_empty(chunk * blocks * 2 * config.block_m)
        shares = deltas.new_empty(chunk * keys * width) if width else None
        owners = q.new_empty(chunk * keys, dtype=torch.int64) if width else None
        for first in range(0, units, chunk):
            count = min(chunk, units - first)
            on = functools.partial(_launch_on, first, count)
            on(list_keys, 1, results.out, d_out, deltas, slots, packing, masks)
            on(score, blocks, q, k, v, d_out, lse, d_lse, deltas, slots, weights, d_scores, notes)
            on(mend, 1, deltas, weights, d_scores, notes)
            if d_q is not None:
                on(sum_d_q, q_slices, k, d_q, lse, slots, d_scores)
            for add, slices, by_dim, by_key, sums in (
                (add_k, k_slices, q, d_scores, d_k),
                (add_v, v_slices, d_out, weights, d_v),
            ):
                if sums is not None:
                    on(add, slices, by_dim, by_key, slots, sums, shares, owners)
                    if shares is not None and owners is not None:
                        _add_in_order(sums, shares, owners[: count * keys])
        if d_lse is not None:
            deltas -= d_lse
        return finish_gradients(Gradients(d_q, d_k, d_v), tensors, results, wanted, deltas, bounds)

    return run


def _add_in_order(sums: Tensor, shares: Tensor, owners: Tensor) -> None:
    """On a GPU, PyTorch sorts the owners and adds up each one's shares in turn."""
    dim = sums.shape[-1]
    rows = sums.as_strided((sums.numel() // dim, dim), (dim, 1))
    rows.index_put_((owners,), shares[: len(owners) * dim].view(-1, dim), accumulate=True)


def _launch_on(first: int, units: int, launch: Launch, parts: int, *tensors: object) -> None:
    """The launch itself goes first, so that its copies share the binary."""
    if first == 0:
        launch.programs = units * parts
        launch(*tensors)
    else:
        launch.resized(units * parts, (), first=first)(*tensors)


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
