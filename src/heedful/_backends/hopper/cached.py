"""Plans for the Gluon kernel that serves packed steps and long queries over any cache."""

import functools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from heedful._backends.base import Plan, Result
from heedful._backends.common import layouts, split_k
from heedful._backends.common.dealing import GRAIN, Dealing, Shape, reach_of
from heedful._backends.common.mask_summary import MaskView
from heedful._backends.common.segments import LONGEST_CHAIN
from heedful._backends.common.tiling import MASK_TENSORS
from heedful._backends.hopper import decode
from heedful._backends.triton import dense_copy
from heedful._runtime.descriptors import (
    VECTOR,
    Descriptor,
    GroupDescriptor,
    as_packed,
    is_describable,
    row_distance,
)
from heedful._runtime.gpu import gpu_of
from heedful._runtime.launcher import Kernel, Launch, Operand
from heedful._runtime.memory import empty
from heedful._runtime.shapes import cdiv, power_of_two_from
from heedful._spec.errors import UnsupportedError
from heedful._spec.kv_source import Store
from heedful._spec.options import FLOATS, Tensors
from heedful._spec.problem import Problem, lse_shape, output_layout

OPTIONS = {"packed step", "invariant", "tree", "engine's fp8 pool"}  # of the rare ones
TILE_ROWS, WARPGROUP_ROWS = 128, 64
STRIP = 64  # as in `kernels/page_feed.py`
HEADER, ENTRY = 64, 16  # as in `kernels/agenda.py`
MOST_STAGED_DIM = 128
SWIZZLE_ROWS = 8  # the fewest that TMA can put into a tile
STAGING_BYTES = {128: 56 * 1024, 64: 28 * 1024}  # what the tiles leave, by the keys of a block
MOST_CLEARING_PROGRAMS = 64
MOST_SEQUENCES = 2048  # the agenda compares each with all others


@dataclass(frozen=True)
class Config(split_k.Config):
    """It is never tuned, since an invariant call's bits depend on it."""

    dim: int
    v_dim: int
    scores_during_pv: bool
    queries_in_registers: bool
    run: int  # keys that are copied together
    staged_runs: int  # or 0 where TMA brings the keys
    warpgroups: int = 2


class Planning(NamedTuple):
    programs: int
    slots: int  # each for one warpgroup's sums over one split
    l2_blocks: int  # of one head each


class Distances(NamedTuple):
    """From one page or item to the next, in tokens, for the tensors that have descriptors."""

    k: int | None = None
    v: int | None = None
    out: int | None = None


def suits(problem: Problem) -> bool:
    """Measured on an H200. Split-K starts sooner, and is quicker to dequantize a few rows' keys."""
    if not can_serve(problem):
        return False
    if problem.variant.invariant or problem.batch > MOST_SEQUENCES:
        return problem.variant.invariant
    if problem.tensors.tree is not None:
        return True
    rows = problem.heads // problem.kv_heads * problem.q_len
    is_large = problem.batch * problem.kv_heads > 2 * gpu_of(problem).processors
    if decode.space_for(problem) is not None:
        return problem.is_step and is_large and suits_tma(problem)
    return problem.is_step or rows > (WARPGROUP_ROWS if is_large else 2 * TILE_ROWS)


def can_serve(problem: Problem) -> bool:
    if problem.cache is None or problem.is_empty or problem.reading.splits:
        return False
    tensors, variant = problem.tensors, problem.variant
    if not set(problem.rare_options) <= OPTIONS:
        return False
    # Split-K skips the keys that a mask hides, and cuts long chains of sums.
    skips = tensors.mask is not None or problem.k_len > LONGEST_CHAIN[problem.dtype]
    by_depth = variant.left, variant.shared_prefix, tensors.prefix, tensors.alibi
    needs_depths = tensors.tree is not None and any(x is not None for x in by_depth)
    if needs_depths or (skips and not variant.invariant):
        return False
    if _lacks_registers(problem) and not variant.invariant:
        return False
    return suits_tma(problem) or decode.row_bytes_of(problem) is not None


def _lacks_registers(problem: Problem) -> bool:
    """Beside the warps that stage keys, a thread has too few for the sums of wider values."""
    is_staged = not (suits_tma(problem) or dense_copy.suits(problem))
    return is_staged and problem.v_dim > MOST_STAGED_DIM


def suits_tma(problem: Problem) -> bool:
    tensors, reading = problem.tensors, problem.reading
    if problem.store.page_table is not None and tensors.k.shape[2] % SWIZZLE_ROWS:
        return False
    is_plain = reading.k_format is None and reading.v_format is None
    return is_plain and _is_packable(tensors.k) and _is_packable(tensors.v)


def _is_packable(x: Tensor) -> bool:
    """Whether its pages or rows can be read as packed sequences."""
    if not is_describable(x) or x.stride(2) == 0 or (len(x) > 1 and x.stride(0) % x.stride(2)):
        return False
    return len(x) * row_distance(x) + x.shape[2] < 2**31


def _describe(problem: Problem) -> tuple[Config, split_k.Scalars, MaskView | None]:
    width = power_of_two_from(max(problem.dim, problem.v_dim), STRIP)
    block_n, by_tma = 64 if width == 256 else 128, suits_tma(problem)
    is_roomy = by_tma and width <= 128
    # A block of pages takes long to ask for, so the keys have a third stage if it fits.
    shape = Shape(TILE_ROWS, block_n, 4, 2 + is_roomy, 1, 8 if width == 256 else 16, 4)
    dealing = Dealing(0, 0, reach_of(problem), 0.0)
    common, scalars, mask = split_k.describe_launch(problem, shape, dealing, STRIP)
    # These follow the sizes, and would only cause compilations.
    common = replace(common, scan=0, many_tiles=True, prefetch=False, sums_by_block=False)
    run, staged_runs = math.gcd(common.page or block_n, block_n), 0
    if not by_tma:
        rows = STAGING_BYTES[block_n] // (decode.row_bytes_of(problem, STRIP) or 1)
        run = 8192 // width
        while 3 * run > rows and run > GRAIN:
            run //= 2
        staged_runs = min(max(rows // run, 1), 8)
    config = Config(
        **vars(common), dim=problem.dim, v_dim=problem.v_dim, scores_during_pv=mask is None,
        queries_in_registers=is_roomy and mask is None, run=run, staged_runs=staged_runs,
    )  # fmt: skip
    return config, scalars, mask


def _describe_tensors(problem: Problem, config: Config) -> tuple[list[Descriptor], Distances]:
    """Of the keys, the values and the output, as far as TMA moves them."""
    if config.staged_runs:
        return [], Distances()
    q, k, v = problem.tensors.qkv
    descriptors = [Descriptor(as_packed(x), config.run, STRIP) for x in (k, v)]
    out = torch.empty_strided(*output_layout(q, problem.v_dim), dtype=q.dtype, device="meta")
    if config.block_n < 128 or WARPGROUP_ROWS % config.group or not _is_packable(out):
        return descriptors, Distances(row_distance(k), row_distance(v))
    tiles = GroupDescriptor(as_packed(out), WARPGROUP_ROWS // config.group, config.group, STRIP)
    return [*descriptors, tiles], Distances(*map(row_distance, (k, v, out)))


def plan(problem: Problem) -> Plan:
    gpu, tensors, batch = gpu_of(problem), problem.tensors, problem.batch
    # Handing it to `triton` would change the bits between one capacity and another.
    if problem.variant.invariant and problem.k_len > (most := LONGEST_CHAIN[problem.dtype]):
        raise UnsupportedError(
            f"back end hopper gives invariant bits for up to {most:,} keys in {problem.dtype}, "
            f"found room for {problem.k_len:,}: make all invariant calls under "
            'use_backend("triton")'
        )
    if _lacks_registers(problem):
        raise UnsupportedError(
            f"back end hopper gives invariant bits over a quantized cache or pages of fewer than "
            f"{SWIZZLE_ROWS} tokens up to head dim {MOST_STAGED_DIM}, found {problem.v_dim}: make "
            'all invariant calls under use_backend("triton")'
        )
    if not _is_in_vectors(tensors.q):
        attend_to_copy = plan(replace(problem, tensors=_with_new_queries(tensors)))
        return lambda tensors, store: attend_to_copy(_with_new_queries(tensors), store)
    if not suits_tma(problem) and dense_copy.suits(problem):
        return dense_copy.plan(problem, plan)

    config, scalars, mask = _describe(problem)
    descriptors, distances = _describe_tensors(problem, config)
    block_bytes = config.block_n * (problem.dim + problem.v_dim) * problem.dtype.itemsize
    slots = 1 if config.invariant else 4 * gpu.processors
    planning = Planning(gpu.processors, slots, gpu.l2_bytes * 2 // 3 // block_bytes)
    clearing = min(cdiv(scalars.q_len, 4), MOST_CLEARING_PROGRAMS) if problem.is_step else 0
    arguments = {"scalars": scalars, "plan": planning, "distances": distances, "CONFIG": config}
    (agenda_kernel, kernel), options = _kernels(), layouts.launch_options(problem, 4)
    write_agenda = Launch(agenda_kernel, problem.device, batch + clearing, arguments, options)
    options = options | {"maxnreg": 128 if config.staged_runs else 168}
    attend = Launch(kernel, problem.device, gpu.processors, arguments, options, descriptors)

    out_layout = output_layout(tensors.q, problem.v_dim)
    lse_size = lse_shape(tensors.q) if problem.variant.return_lse else None
    agenda_size = (HEADER + batch * ENTRY + slots,)
    partials_size = (slots * WARPGROUP_ROWS * config.partial_width,)
    tree_size = batch, problem.q_len, (problem.q_len + 62) // 32  # as in `kernels/tree_bits.py`

    def run(tensors: Tensors, store: Store) -> Result:
        q, k, v, tree = tensors.q, tensors.k, tensors.v, tensors.tree
        out = empty(q, q.dtype, *out_layout)
        lse = None if lse_size is None else empty(q, torch.float32, lse_size)
        agenda, partials = (
            empty(q, torch.int32, agenda_size),
            empty(q, torch.float32, partials_size),
        )
        masks, scores = split_k.options_of(tensors._replace(tree=None), mask, batch)
        given, bits = masks, None
        if tree is not None:
            bits = empty(q, torch.int32, tree_size)
            given = masks._replace(tree=tree.expand(batch, -1, -1).contiguous())
            masks = masks._replace(tree=bits)
        write_agenda(k, v, store, given, scores, out, lse, agenda, bits)
        tiles = None if distances.out is None else out
        attend(k, v, tiles, q, store, masks, scores, out, lse, partials, agenda)
        return out, lse

    return run


def _is_in_vectors(q: Tensor) -> bool:
    return is_describable(q) and q.stride(2) % VECTOR == 0


def _with_new_queries(tensors: Tensors) -> Tensors:
    q = tensors.q
    return tensors._replace(q=q.new_empty_strided(*output_layout(q, q.shape[3])).copy_(q))


@functools.cache
def _kernels() -> tuple[Kernel, Kernel]:
    from heedful._backends.hopper.kernels.agenda import write_agenda
    from heedful._backends.hopper.kernels.cached import hopper_cached

    words = Operand((torch.int32,), (1, 3), alignment=16, contiguous=True, optional=True)
    tiles = Operand(FLOATS, (4,), alignment=16, optional=True)
    known = {**split_k.OPERANDS, "out_tiles": tiles, "agenda": words, "tree_bits": words}
    with_bits = known | {"masks": MASK_TENSORS._replace(tree=words)}
    return (
        Kernel(write_agenda, {x: known[x] for x in write_agenda.arg_names if x in known}),
        Kernel(hopper_cached, {x: with_bits[x] for x in hopper_cached.arg_names if x in known}),
    )
