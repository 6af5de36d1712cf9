"""Plans for the split-K kernel, which serves caches and short queries."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from heedful._backends.base import Plan, Result
from heedful._backends.common import layouts, split_merge
from heedful._backends.common.dealing import GRAIN, Dealing, Shape, deal, deal_step, settle
from heedful._backends.common.device_functions import DeviceFunctions, device_functions
from heedful._backends.common.growth import SHORT_QUERY, has_family
from heedful._backends.common.kv_source import (
    NO_STORE,
    SOURCE,
    Form,
    SideStrides,
    SourceScalars,
    block_of,
    cache_of,
    describe_source,
)
from heedful._backends.common.layouts import Layout, OuterStrides
from heedful._backends.common.mask_summary import MaskView
from heedful._backends.common.records import MaskScalars, MaskTensors, ScoreScalars, ScoreTensors
from heedful._backends.common.segments import LONGEST_CHAIN
from heedful._backends.common.tiling import (
    MASK_TENSORS,
    SCORE_TENSORS,
    captured,
    mask_scalars,
    score_scalars,
)
from heedful._runtime.choosing import plan_tuned
from heedful._runtime.gpu import gpu_of
from heedful._runtime.launcher import Kernel, Launch, Operand, Operands
from heedful._runtime.memory import empty
from heedful._runtime.semaphores import workspace_source
from heedful._runtime.shapes import cdiv, is_symbol, is_traced, surely
from heedful._runtime.tuning.keys import describe_attention
from heedful._runtime.tuning.space import Space
from heedful._spec.kv_source import Reading, Store
from heedful._spec.masks import depths_in, document_bounds
from heedful._spec.options import FLOATS, Tensors
from heedful._spec.problem import Problem, lse_shape, output_layout

INPUTS: Operands = {
    "q": Operand(FLOATS, (4,)),
    **SOURCE,
    "masks": MASK_TENSORS,
    "scores": SCORE_TENSORS,
}
OPERANDS: Operands = {
    **INPUTS,
    "out": Operand(FLOATS, (4,)),
    "lse": Operand((torch.float32,), (3,), contiguous=True, optional=True),
    "partials": Operand((torch.float32,), (1, 3), alignment=16, contiguous=True),
    "semaphores": Operand((torch.int32,), (1,), alignment=16),
}
_OPTIONS = ("mask", "prefix", "documents", "alibi", "sinks", "indices", "tree", "tables", "lookups")


@dataclass(frozen=True)
class Config:
    """What the kernel is compiled for."""

    q: Layout
    out: Layout
    keys: Form
    values: Form
    page: int | None
    kv_heads: int
    group: int
    many_tiles: bool
    grain: int
    block_m: int
    block_n: int
    stages: int
    scan: int
    merge_rows: int
    merge_parts: int
    partial_width: int
    keeps_partials: bool
    fast_tanh: bool
    overlaps: bool
    prefetch: bool
    # Only the portable kernel has these.
    packed: bool
    invariant: bool
    sums_by_block: bool  # where a row that is never split is too long for one chain of sums
    index_block: int
    latent: bool
    q_tail: Layout | None  # what follows `q`, in a latent call
    mods: DeviceFunctions | None


class Scalars(NamedTuple):
    batch: int
    q_len: int
    dealing: Dealing
    source: SourceScalars
    mask: MaskScalars
    scoring: ScoreScalars
    q_strides: OuterStrides
    out_strides: OuterStrides


def suits(problem: Problem) -> bool:
    """Whether a call is served by splitting its keys."""
    if problem.cache is not None:
        return True
    sees_only_first_keys = problem.variant.top_left and problem.variant.right is not None
    short = surely(problem.q_len <= SHORT_QUERY) and not surely(problem.q_len >= problem.k_len)
    return short and not problem.packed and not sees_only_first_keys


def plan(problem: Problem, space: Space[Shape], kernel: Kernel) -> Plan:
    store, reading = cache_of(problem)

    def describe() -> list[str] | None:
        # An invariant call's bits must not follow a tuning cache, and no search knows the others.
        if problem.rare_options:
            return None
        facts = describe_attention(problem, with_length=not has_family(problem.tensors, store))
        return facts + [f"{reading.splits} splits"] * (reading.splits > 0)

    plan_with = functools.partial(_plan_with, problem, kernel)
    run = plan_tuned(kernel.name, problem, space, plan_with, describe)
    if _serves_family(problem):
        run.resized = lambda variant, tensors: run  # type: ignore[attr-defined]
    return run


def _serves_family(problem: Problem) -> bool:
    store, _ = cache_of(problem)
    return not is_traced(problem.tensors.q) and has_family(problem.tensors, store)


def registers_of(shape: Shape) -> int:
    """The most for each thread on NVIDIA GPUs, if so many programs are to be resident."""
    return min(2048 // (shape.resident * shape.warps) // 8 * 8, 255)


def _plan_with(problem: Problem, kernel: Kernel, shape: Shape) -> Plan:
    gpu, tensors, traced = gpu_of(problem), problem.tensors, is_traced(problem.tensors.q)
    store, reading = cache_of(problem)
    # Kernels rely on a paged cache's blocks starting at multiples of GRAIN.
    assert store.page_table is None or (store.starts is None and not reading.keeps_parts)
    assert reading.splits or not reading.keeps_parts
    group = problem.heads // problem.kv_heads
    tokens = tensors.q.shape[2]  # of one sequence, or of all in a packed step
    rows = shape.block_m if is_symbol(tokens) else min(group * tokens, shape.block_m)
    row_tiles = cdiv(group * tokens, shape.block_m)
    may_merge_later = is_tall = False
    if problem.is_step:
        programs, slots, dealing = deal_step(problem, shape, row_tiles, rows)
    else:
        all_tiles = problem.batch * problem.kv_heads * row_tiles
        programs, slots, dealing = deal(problem, reading, shape, all_tiles, rows)
        if split_merge.is_possible(problem):
            dealing = settle(problem, programs, dealing, all_tiles)
            programs = all_tiles * dealing.splits or programs
            may_merge_later = split_merge.suits(dealing, programs, all_tiles, rows)
            is_tall = rows > split_merge.FEW_ROWS and not problem.variant.invariant
    if may_merge_later and is_tall:
        dealing = dealing._replace(merge_cost=split_merge.TALL_MERGE_COST)

    config, scalars, mask = describe_launch(problem, shape, dealing)
    out_layout = output_layout(tensors.q, problem.v_dim)
    arguments = {"scalars": scalars, "most_left": 0, "CONFIG": config}
    options = layouts.launch_options(problem, shape.warps) | {"num_stages": 1} | shape.amd_options
    if gpu.vendor == "nvidia":
        options["maxnreg"] = registers_of(shape)
    launch = Launch(kernel, problem.device, programs, arguments, options)

    partial_shape = (slots, rows, config.partial_width)
    scratch = 1 if config.keeps_partials else slots * rows * config.partial_width
    merges = not surely(dealing.splits == 1)
    semaphore_count = slots if merges else 1
    lse_size = lse_shape(tensors.q) if problem.variant.return_lse else None
    # Without options these are all None, at every call.
    has_options = any(getattr(tensors, name) is not None for name in _OPTIONS)
    no_options = None if has_options else options_of(tensors, None, problem.batch)
    v_dim, may_keep = problem.v_dim, not problem.through_operator
    is_step, batch = problem.is_step, problem.batch
    workspace = None if traced else workspace_source(problem.device, scratch, semaphore_count)

    in_family, capacity, device = _serves_family(problem), reading.capacity, problem.device

    def by_keys(first: Launch) -> Callable[[Tensor, Tensor], Launch]:
        if not in_family:
            return lambda k, v: first
        launch_for = _family_launches(first, scalars, tensors, config)
        return lambda k, v: launch_for(k.shape, k.stride(), v.stride())

    attend_and_merge = by_keys(launch)
    if may_merge_later or is_tall:
        first_merge = split_merge.plan(problem, launch, arguments, rows)
        attend = by_keys(launch.with_scalars(most_left=split_merge.most_splits(rows)))
        merge = by_keys(first_merge)

    def run(tensors: Tensors, store: Store = NO_STORE) -> Result:
        q, k, v = tensors.q, tensors.k, tensors.v
        out = empty(q, q.dtype, *out_layout)
        lse = None if lse_size is None else q.new_empty(lse_size, dtype=torch.float32)
        if is_step:
            fill_idle_rows(out, lse, tensors.sinks)
        keys = k.shape[2] if in_family else capacity
        later = may_merge_later and split_merge.pays(rows, keys, device)
        if workspace is None:
            partials = q.new_empty(partial_shape, dtype=torch.float32)
            # Zeros take a launch of their own.
            semaphores = (q.new_zeros if merges else q.new_empty)(
                semaphore_count, dtype=torch.int32
            )
        else:
            partials, semaphores = workspace(may_keep)
            if config.keeps_partials or later:  # another thread may launch between the two
                partials = q.new_empty(partial_shape, dtype=torch.float32)
        masks, scores = no_options or options_of(tensors, mask, batch)
        first = (attend if later else attend_and_merge)(k, v)
        first(q, k, v, store, masks, scores, out, lse, partials, semaphores)
        if later:
            merge(k, v)(out, lse, partials, store, scores.sinks)
        elif is_tall:  # so that a call of another length compiles nothing
            first_merge.prepare((out, lse, partials, store, scores.sinks))
        if not config.keeps_partials:
            return out, lse
        by_tile = partials.view(q.shape[0], config.kv_heads, row_tiles, dealing.splits, rows, -1)
        return out, _by_head(by_tile, config, v_dim, scalars.scoring.softmax_scale)

    return run


def describe_launch(
    problem: Problem, shape: Shape, dealing: Dealing, least_block: int = 1
) -> tuple[Config, Scalars, MaskView | None]:
    """The kernel's `CONFIG` and `scalars`, and how it reads the mask."""
    gpu, tensors, traced = gpu_of(problem), problem.tensors, is_traced(problem.tensors.q)
    (_, reading), group = cache_of(problem), problem.heads // problem.kv_heads
    row_tiles = cdiv(group * problem.q_len, shape.block_m)
    source = describe_source(problem, least_block)
    block_d, block_v = (block_of(dim, name, least_block) for name, dim in reading.sides)
    q, q_strides = layouts.describe_tensor(tensors.q, block_d)
    q_tail = None
    if reading.latent:
        q, q_tail, q_strides = _split_query(tensors.q, reading, q, q_strides, block_v)
        block_v = block_d
    out_layout = output_layout(tensors.q, problem.v_dim)
    out, out_strides = layouts.describe(*out_layout, problem.dtype.itemsize, block_v)
    mask = None if tensors.mask is None else MaskView(problem)
    config = Config(
        q, out, source.keys, source.values, source.page,
        kv_heads=problem.kv_heads,
        group=group,
        many_tiles=not surely(row_tiles == 1) or shape.block_m == 64 or problem.is_step,
        grain=1 if reading.keeps_parts else GRAIN,
        block_m=shape.block_m,
        block_n=shape.block_n,
        stages=shape.stages,
        scan=32 if surely(problem.batch <= 32) else 128 * shape.warps,
        merge_rows=min(shape.merge_rows, shape.block_m),  # more would be the next tile's
        merge_parts=shape.merge_parts,
        partial_width=block_v + 8,
        keeps_partials=reading.keeps_parts,
        fast_tanh=gpu.vendor == "nvidia" and problem.dtype != torch.float32,
        prefetch=gpu.vendor == "nvidia" and not traced and not problem.rare_options,
        overlaps=layouts.overlaps_launches(problem),
        packed=problem.is_step,
        invariant=problem.variant.invariant,
        sums_by_block=problem.variant.invariant or (problem.is_step and _is_very_long(problem)),
        index_block=problem.variant.index_block,
        latent=reading.latent,
        q_tail=q_tail,
        mods=device_functions(problem),
    )  # fmt: skip
    scalars = Scalars(
        problem.batch, tensors.q.shape[2], dealing, source.scalars,
        mask_scalars(problem, None if mask is None else mask.strides), score_scalars(problem),
        q_strides, out_strides,
    )  # fmt: skip
    return config, scalars, mask


def _is_very_long(problem: Problem) -> bool:
    return not surely(problem.k_len <= LONGEST_CHAIN[problem.dtype])


def _split_query(
    q: Tensor, reading: Reading, whole: Layout, strides: OuterStrides, tail_block: int
) -> tuple[Layout, Layout | None, OuterStrides]:
    """The layouts of a latent query's front and tail, which share their strides."""
    align, tail = math.gcd(whole.align, reading.v_dim), reading.dim - reading.v_dim
    return (
        replace(whole, width=reading.v_dim, align=align),
        Layout(tail, tail_block, whole.slot_stride, align) if tail else None,
        layouts.outer_strides(q.shape, q.stride(), align, strides.dim),
    )


def fill_idle_rows(out: Tensor, lse: Tensor | None, sinks: Tensor | None) -> None:
    """No tile holds the tokens of a packed step that are outside every sequence."""
    out.zero_()
    if lse is not None and sinks is not None:
        lse.copy_(sinks[:, None])
    elif lse is not None:
        lse.fill_(-math.inf)


def _family_launches(
    first: Launch, scalars: Scalars, tensors: Tensors, config: Config
) -> Callable[..., Launch]:
    """By the keys' shape, their strides and the values' strides."""
    first_layout, latest = (tensors.k.shape, tensors.k.stride(), tensors.v.stride()), first

    def restrided(
        old: SideStrides, form: Form, shape: torch.Size, strides: Sequence[int]
    ) -> SideStrides:
        return SideStrides(layouts.outer_strides(shape, strides, form.data.align, old.data.dim))

    @functools.lru_cache(8)  # a model's layers may be at several lengths
    def launch_for(shape: torch.Size, k_strides: Sequence[int], v_strides: Sequence[int]) -> Launch:
        nonlocal latest  # which has been launched, while `first` may never be
        if (shape, k_strides, v_strides) == first_layout:
            return first
        source = scalars.source._replace(
            capacity=shape[2],
            k_strides=restrided(scalars.source.k_strides, config.keys, shape, k_strides),
            v_strides=restrided(scalars.source.v_strides, config.values, shape, v_strides),
        )
        latest = launch = latest.with_scalars(scalars=scalars._replace(source=source))
        return launch

    return launch_for


def _by_head(by_tile: Tensor, config: Config, v_dim: int, softmax_scale: float) -> Tensor:
    """The kernel's splits in the form of `Reading.keeps_parts`."""
    if by_tile.shape[2] > 1:
        by_tile = by_tile.flip(2)
    splits = by_tile.permute(0, 3, 1, 2, 4, 5).flatten(3, 4)[:, :, :, : config.group]
    stats = splits[..., config.out.block :]
    row_max, row_sum = stats[..., :1] * softmax_scale, stats[..., 1:2]
    return torch.cat([splits[..., :v_dim], row_max, row_sum], 4).flatten(2, 3)


def options_of(
    tensors: Tensors, mask: MaskView | None, batch: int
) -> tuple[MaskTensors, ScoreTensors]:
    prefix, alibi, sinks = (
        None if x is None else x.contiguous()
        for x in (tensors.prefix, tensors.alibi, tensors.sinks)
    )
    dense = None if mask is None or tensors.mask is None else mask.of(tensors.mask)
    starts, stops = (
        (None, None) if tensors.documents is None else document_bounds(tensors.documents)
    )
    indices = None if tensors.indices is None else tensors.indices.contiguous()
    tree = None if tensors.tree is None else tensors.tree.expand(batch, -1, -1).contiguous()
    depths = None if tree is None else depths_in(tree)
    return MaskTensors(dense, None, prefix, starts, stops, indices, tree, depths), ScoreTensors(
        alibi, sinks, None, *captured(tensors)
    )
