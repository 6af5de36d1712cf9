"""Plans for the Gluon kernel of latent keys, which serves caches, plain calls and `indices`."""

import functools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from heedful._backends.base import Plan, Result
from heedful._backends.common import layouts, split_k
from heedful._backends.common.dealing import Dealing, Shape, deal, deal_step
from heedful._backends.common.kv_source import NO_STORE, block_of, cache_of
from heedful._backends.common.layouts import INDEX
from heedful._backends.common.segments import LONGEST_CHAIN
from heedful._backends.common.tiling import SCORE_TENSORS
from heedful._backends.hopper.forward import DTYPES
from heedful._runtime.descriptors import VECTOR
from heedful._runtime.gpu import gpu_of
from heedful._runtime.launcher import Kernel, Launch
from heedful._runtime.memory import empty
from heedful._runtime.shapes import cdiv, is_traced, power_of_two_from
from heedful._runtime.wide import Wide
from heedful._spec.kv_source import Store
from heedful._spec.options import Tensors
from heedful._spec.problem import Problem, lse_shape, output_layout

ROWS, KEYS = 64, 64  # as in `kernels/latent_feed.py`
FEW_ROWS = 32  # of a short tile
FORMATS = (None, "fp8", "int8")
LARGEST_TEAM = 4
FRONTS = (256, 512)
WIDEST_TAIL = 64
ENTRY = 8  # as in `kernels/latent_merge.py`
MERGING_PROGRAMS = 512  # for all tiles together
MERGE_COST = 1 / 16  # low, since all processors share the merging
_SERVED = {"latent cache", "indices", "packed step", "tree"}


@dataclass(frozen=True)
class Config(split_k.Config):
    """`stages` counts the blocks that may be under way."""

    height: int  # of a program's part of a tile
    team: int


class Merges(NamedTuple):
    """The list of the tiles that were split."""

    start: Wide  # in the room for their sums
    entries: int
    by_tile: int  # or else each team lists the one tile that it may start and not end
    programs: int  # that merge each


def suits(problem: Problem) -> bool:
    """For a call whose keys are latent."""
    tensors, reading, tail = problem.tensors, problem.reading, problem.dim - problem.v_dim
    if is_traced(tensors.q) or problem.dtype not in DTYPES or reading.k_format not in FORMATS:
        return False
    if not _SERVED.issuperset(problem.rare_options) or tensors.mask is not None or reading.splits:
        return False
    by_position = tensors.alibi is not None or tensors.tree is not None
    if tensors.indices is not None and (by_position or not tensors.indices.numel()):
        return False
    if tensors.indices is None and problem.k_len > LONGEST_CHAIN[problem.dtype]:
        return False  # the portable kernel cuts long chains of sums
    fits = block_of(problem.v_dim, None) in FRONTS and tail <= WIDEST_TAIL
    fits &= problem.heads // problem.kv_heads <= LARGEST_TEAM * ROWS
    read = tensors.qkv if tail else tensors.qkv[:2]
    fits &= problem.v_dim % (VECTOR * (2 if reading.k_format else 1)) == tail % VECTOR == 0
    if reading.k_format is not None and cache_of(problem)[0].page_table is not None:
        fits &= all(x.stride(0) * x.itemsize < 2**31 for x in tensors.qkv[1:])
    return fits and all(map(_is_aligned, read))


def _is_aligned(x: Tensor) -> bool:
    *outer, inner = x.stride()
    return inner == 1 and x.data_ptr() % 16 == 0 and all(step % VECTOR == 0 for step in outer)


def plan(problem: Problem) -> Plan:
    """For a latent cache."""
    q, group = problem.tensors.q, problem.heads // problem.kv_heads
    block_m = _tile_rows(problem)
    is_quantized = problem.reading.k_format is not None
    height = min(power_of_two_from(block_m, 16), FEW_ROWS if is_quantized else ROWS)
    team, rows = cdiv(block_m, height), min(group * q.shape[2], block_m)
    stages = 4 if is_quantized else 3
    shape = Shape(block_m, KEYS, 4, stages, resident=1, merge_rows=math.gcd(block_m, 4))
    teams, slots, tiles, dealing = _deal(problem, shape, team, rows)
    shared, scalars, _ = split_k.describe_launch(problem, shape, dealing)
    config = Config(**vars(shared), height=height, team=team)

    by_tile = not problem.is_step and (tiles <= teams or dealing.splits > 0)
    entries = 0 if dealing.splits == 1 else tiles if by_tile else teams
    programs = min(max(MERGING_PROGRAMS // max(entries, 1), 8), 4 * rows)
    merges = Merges(Wide(slots * rows * config.partial_width), entries, int(by_tile), programs)
    options = layouts.launch_options(problem, 4)
    arguments = {
        "scalars": scalars, "merges": merges, "CONFIG": config, "q_len": scalars.q_len,
        "softmax_scale": scalars.scoring.softmax_scale, "out_strides": scalars.out_strides,
    }  # fmt: skip
    attend, merge = (
        Launch(kernel, problem.device, count, arguments, options)
        for kernel, count in zip(_kernels(), (teams * team, entries * programs), strict=True)
    )
    room, out_layout = (merges.start + entries * ENTRY,), output_layout(q, problem.v_dim)
    lse_size = lse_shape(q) if problem.variant.return_lse else None
    is_step, batch = problem.is_step, problem.batch

    def run(tensors: Tensors, store: Store = NO_STORE) -> Result:
        q, k, v = tensors.qkv
        out, partials = empty(q, q.dtype, *out_layout), empty(q, torch.float32, room)
        lse = None if lse_size is None else empty(q, torch.float32, lse_size)
        if is_step:
            split_k.fill_idle_rows(out, lse, tensors.sinks)
        masks, scores = split_k.options_of(tensors, None, batch)
        attend(q, k, v, store, masks, scores, out, lse, partials)
        if entries:
            merge(store.counts, store.token_starts, scores.sinks, out, lse, partials)
        return out, lse

    return run


def _tile_rows(problem: Problem) -> int:
    group = problem.heads // problem.kv_heads
    if problem.tensors.indices is not None:  # each token has keys of its own
        return group
    most = ROWS if problem.reading.k_format is None else FEW_ROWS
    rows = max(group, most) if problem.is_step else group * problem.q_len
    return 16 * cdiv(rows, 16) if rows <= FEW_ROWS else most * min(cdiv(rows, most), LARGEST_TEAM)


def _deal(problem: Problem, shape: Shape, team: int, rows: int) -> tuple[int, int, int, Dealing]:
    """The numbers of teams, of slots for their splits and of tiles, and how the keys are shared."""
    row_tiles = cdiv(problem.heads // problem.kv_heads * problem.tensors.q.shape[2], shape.block_m)
    tiles = problem.batch * problem.kv_heads * row_tiles
    if problem.is_step:
        teams, slots, dealing = deal_step(problem, shape, row_tiles, rows, team)
    else:
        if (indices := problem.tensors.indices) is not None:
            problem = replace(problem, k_len=indices.shape[3] * problem.variant.index_block)
        teams, slots, dealing = deal(problem, problem.reading, shape, tiles, rows, team)
    teams = min(teams, gpu_of(problem).processors // team)
    return teams, slots, tiles, dealing._replace(merge_cost=MERGE_COST)


@functools.cache
def _kernels() -> tuple[Kernel, Kernel]:
    from heedful._backends.hopper.kernels.latent import hopper_latent
    from heedful._backends.hopper.kernels.latent_merge import merge_latent

    results = {name: split_k.OPERANDS[name] for name in ("out", "lse", "partials")}
    books = {"counts": INDEX, "token_starts": INDEX, "sinks": SCORE_TENSORS.sinks}
    attend = Kernel(hopper_latent, {**split_k.INPUTS, **results})
    return attend, Kernel(merge_latent, books | results)
