"""Plans for small decoding calls in a standalone program.

It has nowhere to keep tickets, and clearing them takes a launch. A second launch that merges the
parts costs no more, and spares the first one its dealing and its atomics.
"""

import functools
from dataclasses import replace

import torch
from torch import Tensor

from heedful._backends.base import Plan, Result
from heedful._backends.common import split_k
from heedful._backends.common.layouts import INDEX
from heedful._backends.common.split_k import NO_STORE, OPERANDS, Dealing, Shape
from heedful._backends.common.tiling import FACTORS, score_scalars
from heedful._runtime.gpu import gpu_of
from heedful._runtime.launcher import Kernel, Launch
from heedful._runtime.shapes import cdiv, is_symbol, is_traced, power_of_two_from
from heedful._spec.call import Tensors
from heedful._spec.kv_source import Store
from heedful._spec.problem import Problem, lse_shape, output_layout

MOST_ROWS = 16
MOST_MERGED = 2**15  # entries in all the parts of one row
MERGED_BY_THREAD = 128  # few warps merge soonest


def suits(problem: Problem) -> bool:
    store, reading = split_k.cache_of(problem)
    if not is_traced(problem.tensors.q) or any(map(is_symbol, (problem.batch, problem.q_len))):
        return False
    # Rows of unequal lengths need their keys dealt out on the device.
    is_even = problem.batch == 1 or (store.lengths is None and store.starts is None)
    is_fixed = reading.invariant or reading.splits or reading.keeps_parts
    is_small = problem.batch * problem.kv_heads <= gpu_of(problem).processors
    return is_even and is_small and not is_fixed and _count_rows(problem) <= MOST_ROWS


def _count_rows(problem: Problem) -> int:
    return problem.heads // problem.kv_heads * problem.q_len


def _cut(problem: Problem, shape: Shape) -> tuple[int, Shape]:
    """A unit's parts: a block of keys each, up to two programs for each processor."""
    gpu, units = gpu_of(problem), problem.batch * problem.kv_heads
    parts = min(2 * gpu.processors // units, MOST_MERGED // power_of_two_from(problem.v_dim, 128))
    if not is_symbol(problem.k_len):
        parts = min(parts, cdiv(problem.k_len, shape.block_n))
    block_bytes = shape.block_n * (problem.dim + problem.v_dim) * problem.dtype.itemsize
    crowded = 2 * max(shape.stages - 1, 1) * block_bytes > gpu.shared_bytes
    halves = units * parts > gpu.processors and crowded and shape.block_n > 32
    return parts, replace(shape, block_m=MOST_ROWS, block_n=shape.block_n // (1 + halves))


def plan(problem: Problem, shape: Shape) -> Plan:
    units, rows = problem.batch * problem.kv_heads, _count_rows(problem)
    parts, shape = _cut(problem, shape)
    config, scalars, mask = split_k.describe_launch(problem, shape, Dealing(parts, 0, 0, 0.0))
    constants = {"CONFIG": config, "ROWS": rows, "PARTS": parts}
    attending, merging = _kernels()
    attend = Launch(
        attending,
        problem.device,
        units * parts,
        constants | {"scalars": scalars},
        {"num_warps": shape.warps, "num_stages": 1},
    )
    block_parts, out_strides = power_of_two_from(parts, 2), scalars[-1][1]
    threads = block_parts * config.out.block // MERGED_BY_THREAD
    merge_scalars = problem.q_len, score_scalars(problem).softmax_scale, out_strides
    merge = Launch(
        merging,
        problem.device,
        units * rows,
        constants | {"scalars": merge_scalars, "BLOCK_PARTS": block_parts},
        {"num_warps": max(threads // gpu_of(problem).wave, 1), "num_stages": 1},
    )

    def run(tensors: Tensors, store: Store = NO_STORE) -> Result:
        (q, k, v), extras = tensors[:3], split_k.extras_of(tensors, mask)
        partials = q.new_empty(units * parts, rows, config.partial_width, dtype=torch.float32)
        attend(q, partials, (k, *store[:2]), (v, *store[2:4]), store[4:], extras)
        out = q.new_empty_strided(*output_layout(q, problem.v_dim))
        lse: Tensor | None = None
        if problem.variant.return_lse:
            lse = q.new_empty(lse_shape(q), dtype=torch.float32)
        merge(partials, out, lse, extras[-1], store.counts)
        return out, lse

    return run


@functools.cache
def _kernels() -> tuple[Kernel, Kernel]:
    from heedful._backends.triton.kernels.two_launches import attend_part, merge_parts

    inputs = {x: OPERANDS[x] for x in ("q", "partials", "keys", "values", "places", "extras")}
    results = {x: OPERANDS[x] for x in ("partials", "out", "lse")}
    return (
        Kernel(attend_part, inputs, folds_integers=True),
        Kernel(merge_parts, results | {"sinks": FACTORS, "counts": INDEX}, folds_integers=True),
    )
