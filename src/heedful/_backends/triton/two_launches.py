"""Plans for small decoding calls in a standalone program.

It has nowhere to keep semaphores, and clearing them takes a launch. A second launch that merges the
splits costs no more, and spares the first one its dealing and its atomics. Every static integer is
compiled in. On an H100 all this saves over 2 us of 7 or 8, of which the integers save 0.2. Loading
Q beside the keys, and a form without a loop, gained nothing.
"""

import functools
from dataclasses import replace

import torch
from torch import Tensor

from heedful._backends.base import Plan, Result
from heedful._backends.common import split_k
from heedful._backends.common.dealing import Dealing, Shape
from heedful._backends.common.kv_source import NO_STORE, cache_of
from heedful._backends.common.layouts import INDEX
from heedful._backends.common.split_k import INPUTS, OPERANDS
from heedful._backends.common.tiling import FACTORS
from heedful._runtime.gpu import gpu_of
from heedful._runtime.launcher import Kernel, Launch
from heedful._runtime.shapes import cdiv, is_symbol, is_traced, power_of_two_from
from heedful._spec.kv_source import Store
from heedful._spec.options import Tensors
from heedful._spec.problem import Problem, lse_shape, output_layout

MOST_ROWS = 16
MOST_MERGED = 2**15  # entries in all the splits of one row
MERGED_BY_THREAD = 128  # few warps merge soonest


def suits(problem: Problem) -> bool:
    store, reading = cache_of(problem)
    if not is_traced(problem.tensors.q) or any(map(is_symbol, (problem.batch, problem.q_len))):
        return False
    # Rows of unequal lengths need their keys dealt out on the device.
    is_even = problem.batch == 1 or (store.lengths is None and store.starts is None)
    is_fixed = problem.rare_options or reading.splits or reading.keeps_parts
    is_small = problem.batch * problem.kv_heads <= gpu_of(problem).processors
    return is_even and is_small and not is_fixed and _count_rows(problem) <= MOST_ROWS


def _count_rows(problem: Problem) -> int:
    return problem.heads // problem.kv_heads * problem.q_len


def _cut(problem: Problem, shape: Shape) -> tuple[int, Shape]:
    """A tile's splits: a block of keys each, up to two programs for each processor."""
    gpu, tiles = gpu_of(problem), problem.batch * problem.kv_heads
    splits = min(2 * gpu.processors // tiles, MOST_MERGED // power_of_two_from(problem.v_dim, 128))
    if not is_symbol(problem.k_len):
        splits = min(splits, cdiv(problem.k_len, shape.block_n))
    block_bytes = shape.block_n * (problem.dim + problem.v_dim) * problem.dtype.itemsize
    crowded = 2 * max(shape.stages - 1, 1) * block_bytes > gpu.shared_bytes
    halves = tiles * splits > gpu.processors and crowded and shape.block_n > 32
    return splits, replace(shape, block_m=MOST_ROWS, block_n=shape.block_n // (1 + halves))


def plan(problem: Problem, shape: Shape) -> Plan:
    tiles, rows = problem.batch * problem.kv_heads, _count_rows(problem)
    splits, shape = _cut(problem, shape)
    config, scalars, mask = split_k.describe_launch(problem, shape, Dealing(splits, 0, 0, 0.0))
    constants = {"CONFIG": config, "ROWS": rows, "SPLITS": splits}
    attending, merging = _kernels()
    attend = Launch(
        attending,
        problem.device,
        tiles * splits,
        constants | {"scalars": scalars},
        {"num_warps": shape.warps, "num_stages": 1},
    )
    block_splits = power_of_two_from(splits, 2)
    threads = block_splits * config.out.block // MERGED_BY_THREAD
    merge_scalars = {
        "q_len": problem.q_len,
        "softmax_scale": scalars.scoring.softmax_scale,
        "out_strides": scalars.out_strides,
    }
    merge = Launch(
        merging,
        problem.device,
        tiles * rows,
        constants | merge_scalars | {"BLOCK_SPLITS": block_splits},
        {"num_warps": max(threads // gpu_of(problem).wave, 1), "num_stages": 1},
    )

    def run(tensors: Tensors, store: Store = NO_STORE) -> Result:
        q, (masks, scores) = tensors.q, split_k.options_of(tensors, mask, problem.batch)
        partials = q.new_empty(tiles * splits, rows, config.partial_width, dtype=torch.float32)
        attend(q, tensors.k, tensors.v, store, masks, scores, partials)
        out = q.new_empty_strided(*output_layout(q, problem.v_dim))
        lse: Tensor | None = None
        if problem.variant.return_lse:
            lse = q.new_empty(lse_shape(q), dtype=torch.float32)
        merge(partials, out, lse, scores.sinks, store.counts)
        return out, lse

    return run


@functools.cache
def _kernels() -> tuple[Kernel, Kernel]:
    from heedful._backends.triton.kernels.two_launches import attend_part, merge_parts

    inputs = {**INPUTS, "partials": OPERANDS["partials"]}
    results = {x: OPERANDS[x] for x in ("partials", "out", "lse")}
    return (
        Kernel(attend_part, inputs, folds_integers=True),
        Kernel(merge_parts, results | {"sinks": FACTORS, "counts": INDEX}, folds_integers=True),
    )
