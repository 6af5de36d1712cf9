"""Plans for the Gluon split-K kernel, which serves tiles of a few rows."""

import functools

from heedful._backends.common import split_k
from heedful._backends.common.dealing import Shape
from heedful._backends.common.kv_source import block_of, cache_of, describe_source
from heedful._backends.common.segments import LONGEST_CHAIN
from heedful._runtime.gpu import gpu_of
from heedful._runtime.launcher import Kernel
from heedful._runtime.tuning.space import Space
from heedful._spec.problem import Problem

MOST_ROWS = 16
MOST_SUMS = 2048  # of a warp: more would spill
BUFFER_BYTES = 200 * 1024
BYTES_IN_FLIGHT = 144 * 1024  # more than this hides no more of the memory's latency
LEAST_IN_FLIGHT = 72 * 1024  # enough for int4, whose time goes into unpacking
LEAST_NARROW_HEADS = 32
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
    _, reading = cache_of(problem)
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
        block_n, warps, resident = 256 if row_bytes <= 200 and has_registers else 128, 8, 1
    elif block_m == 8 and _has_many_heads(problem, width):
        block_n, warps, resident = 64, 4, 2
    else:
        block_n, warps, resident = 128, 4 if block_m == 8 else 8, 1
    while 3 * resident * block_n * row_bytes > BUFFER_BYTES and block_n > 64:
        block_n //= 2
    warps = min(warps, block_n // 16)
    stages = 4 if quantized and 4 * resident * block_n * row_bytes <= BYTES_IN_FLIGHT else 3
    if quantized and block_n == 256 and 2 * block_n * row_bytes >= LEAST_IN_FLIGHT:
        stages = 2
    best = Shape(block_m, block_n, warps, stages, resident, merge_rows=warps * block_m // 8)
    return _around(best, problem, width, row_bytes)


def _around(best: Shape, problem: Problem, width: int, row_bytes: int) -> Space[Shape]:
    def allows(shape: Shape) -> bool:
        return shape.block_m * width <= MOST_SUMS and 16 * shape.warps <= shape.block_n

    def is_promising(shape: Shape) -> bool:
        buffers = shape.resident * shape.stages * shape.block_n * row_bytes
        return buffers <= gpu_of(problem).shared_bytes

    return Space([best], _VALUES, _SEEDS, allows, is_promising)


def _has_many_heads(problem: Problem, width: int) -> bool:
    """Then a program starts many tiles, and a second one hides those waits. Measured on an H200."""
    least = {64: LEAST_NARROW_HEADS, 128: gpu_of(problem).processors + 1}.get(width)
    is_dense = cache_of(problem)[0].page_table is None
    return is_dense and least is not None and problem.batch * problem.kv_heads >= least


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
