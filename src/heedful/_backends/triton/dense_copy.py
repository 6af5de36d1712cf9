"""Many queries over a paged or quantized cache, by way of a dense and plain copy of it.

Every tile of queries would otherwise look up and dequantize all keys again.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from heedful._backends.base import Plan, Result
from heedful._backends.common import layouts
from heedful._backends.common.kv_source import SOURCE, Form, block_of, describe_source
from heedful._runtime.launcher import Kernel, Launch, Operand
from heedful._runtime.shapes import cdiv, is_traced
from heedful._spec.kv_source import Reading, Store
from heedful._spec.options import FLOATS, Tensors
from heedful._spec.problem import Problem

# Query rows on each KV head. By an H100's rates of copying and of attending, half as many would
# just pay for the copy.
LEAST_ROWS = 1024
# The copy may take this much memory, or as much as the queries and the output together.
ALLOWED_BYTES = 256 << 20
ENTRIES = 8192  # of a program, on each side
WARPS = 4


@dataclass(frozen=True)
class Config:
    keys: Form
    values: Form
    page: int | None
    kv_heads: int
    dim: int
    v_dim: int
    tokens: int
    overlaps: bool


def suits(problem: Problem) -> bool:
    if problem.cache is None or is_traced(problem.tensors.q):
        return False
    if set(problem.rare_options) - {"packed step", "engine's fp8 pool"}:
        return False
    (store, reading), tensors = problem.cache, problem.tensors
    # These calls may skip most keys, whose pages then need not exist.
    skipping = problem.variant.left, tensors.mask, tensors.documents
    is_padded = store.counts is not None and not problem.is_step
    if reading.splits or is_padded or any(x is not None for x in skipping):
        return False
    token_bytes = (problem.dim + problem.v_dim) * problem.dtype.itemsize
    needed = problem.batch * problem.kv_heads * problem.k_len * token_bytes
    rows = math.prod(tensors.q.shape[:3])  # of all sequences and heads
    allowed = max(ALLOWED_BYTES, rows * token_bytes)
    return rows >= LEAST_ROWS * problem.batch * problem.kv_heads and needed <= allowed


def plan(problem: Problem, plan_dense: Callable[[Problem], Plan]) -> Plan:
    source, rows = describe_source(problem), (problem.batch, problem.kv_heads, problem.k_len)
    dim, v_dim = problem.dim, problem.v_dim
    tokens = ENTRIES // max(block_of(width, name) for name, width in problem.reading.sides)
    config = Config(
        source.keys, source.values, source.page, problem.kv_heads, dim, v_dim, tokens,
        layouts.overlaps_launches(problem),
    )  # fmt: skip
    copy = Launch(
        _kernel(),
        problem.device,
        problem.batch * problem.kv_heads * cdiv(problem.k_len, tokens),
        {"scalars": source.scalars, "CONFIG": config},
        layouts.launch_options(problem, WARPS),
    )

    def allocate(tensors: Tensors, store: Store) -> tuple[Tensors, Store]:
        q = tensors.q
        dense = tensors._replace(k=q.new_empty(*rows, dim), v=q.new_empty(*rows, v_dim))
        lengths = q.new_empty(rows[0], dtype=torch.int32)
        return dense, Store(lengths=lengths, counts=store.counts, token_starts=store.token_starts)

    example, books = allocate(problem.tensors, problem.store)
    cache = books, Reading(problem.k_len, dim, v_dim)
    attend = plan_dense(replace(problem, tensors=example, cache=cache))

    def run(tensors: Tensors, store: Store) -> Result:
        dense, books = allocate(tensors, store)
        stored = store._replace(counts=None, token_starts=None)
        copy(tensors.k, tensors.v, stored, dense.k, dense.v, books.lengths)
        return attend(dense, books)

    return run


@functools.cache
def _kernel() -> Kernel:
    from heedful._backends.triton.kernels.dense_copy import copy_dense

    dense = Operand(FLOATS, (4,), alignment=16, contiguous=True)
    copies = {"dense_k": dense, "dense_v": dense, "lengths": layouts.INDEX}
    return Kernel(copy_dense, {**SOURCE, **copies})
