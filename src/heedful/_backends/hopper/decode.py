"""Plans for the Gluon split-K kernel, which serves tiles of a few rows."""

import functools
from dataclasses import replace

from heedful._backends.common import split_k
from heedful._backends.common.dealing import Shape
from heedful._backends.common.kv_source import block_of, cache_of, describe_source
from heedful._backends.common.segments import LONGEST_CHAIN
from heedful._runtime.gpu import gpu_of
from heedful._runtime.launcher import Kernel
from heedful._runtime.shapes import cdiv
from heedful._runtime.tuning.space import Space
from heedful._spec.problem import Problem

MOST_ROWS = 16
MOST_SUMS = 2048  # of a warp: more would spill
BUFFER_BYTES = 200 * 1024
BYTES_IN_FLIGHT = 144 * 1024  # more than this hides no more of the memory's latency
LEAST_IN_FLIGHT = 72 * 1024  # enough for int4, whose time goes into unpacking
LEAST_NARROW_HEADS = 32
FEW_SPLITS = 8
COPY_BYTES = 4  # the least that an asynchronous copy moves
_VALUES = {
    "block_m": (8, 16),
    "block_n": (64, 128, 256),
    "warps": (4, 8),
    "stages": (2, 3, 4, 5, 6),
    "resident": (1, 2),
    "merge_rows": (4, 8, 16),
    "merge_parts": (4, 8, 16),
}
_SEEDS = [{"block_n": 64, "warps": 4, "stages": 3, "resident": x} for x in (1, 2)]


def space_for(problem: Problem) -> Space[Shape] | None:
    """Measured on an H100. None if the portable kernel serves the problem better, or alone."""
    if set(problem.rare_options) - {"packed step", "engine's fp8 pool"}:
        return None
    if problem.is_step and problem.k_len > LONGEST_CHAIN[problem.dtype]:
        return None
    rows = problem.heads // problem.kv_heads * problem.q_len
    store, reading = cache_of(problem)
    quantized = reading.k_format is not None
    # One sequence with few heads is cut into many splits. Two tiles of half the height and half as
    # many splits merge sooner, and run side by side, so the second finds its keys in L2.
    lone = problem.batch == 1 and problem.kv_heads <= 8
    lone &= not (quantized or reading.splits)
    block_m = 8 if rows <= 8 or lone else 16
    width = max(block_of(dim, name) for name, dim in reading.sides)
    if rows > MOST_ROWS or block_m * width > MOST_SUMS or not (row_bytes := row_bytes_of(problem)):
        return None

    # FBGEMM's long rows are copied four bytes at a time, which takes many warps.
    if reading.keeps_parts and quantized and block_m == 8 and width <= 128 and row_bytes > 200:
        return _around(Shape(block_m, 64, 4, 2, 4), problem, width, row_bytes)
    if reading.keeps_parts:  # many short programs, so two take turns on a processor
        block_n, warps, resident = 128, 4, 2
    elif quantized:
        has_registers = block_m == 8 or problem.tensors.mask is None
        # Finding a block's pages takes the same time whatever its size.
        is_lean = block_m == 8 and problem.tensors.mask is None
        most_bytes = 300 if is_lean and store.page_table is not None else 200
        block_n, warps, resident = 256 if row_bytes <= most_bytes and has_registers else 128, 8, 1
    elif (resident := _residents_for_heads(problem, block_m, width)) > 1:
        block_n, warps = 64, 4
    else:
        block_n, warps = 128, 4 if block_m == 8 else 8
    while 3 * resident * block_n * row_bytes > BUFFER_BYTES and block_n > 64:
        block_n //= 2
    warps = min(warps, block_n // 16)
    # Narrow rows take a fourth stage too, or two programs could land on one processor.
    has_room = 4 * resident * block_n * row_bytes <= BYTES_IN_FLIGHT
    stages = 4 if has_room and (quantized or resident == 1) else 3
    if quantized and block_n == 256 and 2 * block_n * row_bytes >= LEAST_IN_FLIGHT:
        stages = 2
    best = Shape(block_m, block_n, warps, stages, resident)
    return _around(_with_merge(best, problem, rows, width), problem, width, row_bytes)


def _with_merge(shape: Shape, problem: Problem, rows: int, width: int) -> Shape:
    """Each step of a merge waits for L2, so it takes as many rows as its splits leave room for."""
    tiles = problem.batch * problem.kv_heads * cdiv(rows, shape.block_m)
    splits = gpu_of(problem).processors * shape.resident // tiles
    lacks_registers = shape.resident > 2 or (shape.block_m, shape.resident) == (16, 2)
    parts = FEW_SPLITS if 2 <= splits <= FEW_SPLITS or lacks_registers else 2 * FEW_SPLITS
    merge_rows = shape.warps * shape.block_m // 8
    if width <= 64 or (width == 128 and parts == FEW_SPLITS and rows > 4):
        merge_rows = max(merge_rows, 8)
    return replace(shape, merge_rows=merge_rows, merge_parts=parts)


def _around(best: Shape, problem: Problem, width: int, row_bytes: int) -> Space[Shape]:
    def allows(shape: Shape) -> bool:
        return shape.block_m * width <= MOST_SUMS and 16 * shape.warps <= shape.block_n

    def is_promising(shape: Shape) -> bool:
        buffers = shape.resident * shape.stages * shape.block_n * row_bytes
        return buffers <= gpu_of(problem).shared_bytes

    return Space([best], _VALUES, _SEEDS, allows, is_promising)


def _residents_for_heads(problem: Problem, block_m: int, width: int) -> int:
    """With many heads a program starts many tiles, and others hide those waits. From an H200."""
    heads, processors = problem.batch * problem.kv_heads, gpu_of(problem).processors
    if width not in (64, 128) or cache_of(problem)[0].page_table is not None:
        return 1
    # Between three and four heads to a processor, two programs take two whole tiles each.
    if width == 64 and (cdiv(heads, processors) == 3 or heads > 4 * processors):
        return 3
    least = LEAST_NARROW_HEADS if (block_m, width) == (8, 64) else processors + 1
    return 2 if heads >= least else 1


def row_bytes_of(problem: Problem, least_block: int = 1) -> int | None:
    """Of one key and value in shared memory. None if they cannot be copied or unpacked there."""
    (store, _), source = cache_of(problem), describe_source(problem, least_block)
    keys, values = store.sides(problem.tensors.k, problem.tensors.v)
    total = 0
    for side, form, strides in (
        (keys, source.keys, source.scalars.k_strides),
        (values, source.values, source.scalars.v_strides),
    ):
        if form.scales is not None and not (form.use_ptx or form.is_static):
            return None
        stored = zip(side, (form.data, form.scales, form.offsets), strides, strict=True)
        for x, layout, steps in stored:
            if x is not None and layout is not None and steps is not None:
                if steps.dim is not None or layout.align * x.itemsize < COPY_BYTES:
                    return None
                total += layout.block * x.itemsize
    return total


@functools.cache
def kernel() -> Kernel:
    from heedful._backends.hopper.kernels.decode import hopper_decode

    return Kernel(hopper_decode, split_k.OPERANDS)
