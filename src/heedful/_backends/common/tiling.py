"""The host's half of `common.kernels`: the arguments that every attention kernel takes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from heedful._backends.common.boundaries import Screen, plan_screen
from heedful._backends.common.device_functions import device_functions, mod_scalars
from heedful._backends.common.function_summary import (
    FunctionSummary,
    has_mask_function,
    shape_of_summary,
)
from heedful._backends.common.mask_summary import MASK, SUMMARY, MaskSummary, is_worth_summarising
from heedful._backends.common.records import (
    Extras,
    MaskScalars,
    MaskStrides,
    MaskTensors,
    Order,
    RowStrides,
    ScoreScalars,
    ScoreTensors,
    Segment,
    Sizes,
    Strides,
    TilingScalars,
)
from heedful._backends.common.resizing import Extent, extent_of
from heedful._mods.program import from_text
from heedful._runtime.gpu import MAX_LENGTH, gpu_of
from heedful._runtime.launcher import Operand, Operands
from heedful._runtime.memory import empty
from heedful._runtime.shapes import axis_strides, cdiv, is_traced, larger, surely
from heedful._runtime.wide import Wide
from heedful._spec.dropout import boost_of, threshold_of
from heedful._spec.gradients import PLANES, has_remainder
from heedful._spec.masks import document_bounds
from heedful._spec.options import FLOATS, INTEGERS, Tensors
from heedful._spec.problem import Problem

OPTION_INDEX = Operand(INTEGERS, (0, 1, 2), contiguous=True, optional=True)
FACTORS = Operand(FLOATS, (1, 2), contiguous=True, optional=True)
SEED = Operand((torch.int32,), (1,), contiguous=True, optional=True)
MASK_TENSORS = MaskTensors(
    MASK, SUMMARY, OPTION_INDEX, OPTION_INDEX, OPTION_INDEX,
    indices=Operand(INTEGERS[:2], (4,), contiguous=True, optional=True),
    tree=Operand((torch.bool,), (3,), contiguous=True, optional=True),
    depths=OPTION_INDEX,
)  # fmt: skip
LOOKUPS = Operand(INTEGERS, (1,), contiguous=True, optional=True)
SCORE_TENSORS = ScoreTensors(FACTORS, FACTORS, SEED, FACTORS, LOOKUPS)
EXTRAS = Extras(MASK_TENSORS, SCORE_TENSORS, OPTION_INDEX, OPTION_INDEX)
REMAINDER = Operand((torch.int8,), (3, 4), optional=True)
COMMON_OPERANDS: Operands = {
    "lse": Operand((torch.float32,), (2, 3, 4), contiguous=True, optional=True),
    "remainder": REMAINDER,
    "extras": EXTRAS,
}
_SUMMARISED = {"scores": SCORE_TENSORS, "cu_seqlens_q": OPTION_INDEX, "cu_seqlens_k": OPTION_INDEX}
_NO_MASK, _NO_SCORING = (None,) * len(MASK_TENSORS), (None,) * len(SCORE_TENSORS)
NO_EXTRAS = (_NO_MASK, _NO_SCORING, None, None)
_ONE = Wide(1)
SHORT_WALK = 256

Layout = tuple[tuple[int, ...], tuple[int, ...]]  # shape and strides
Gather = Callable[[Tensors, Tensor | None], tuple[Any, ...]]  # `extras`, given dropout's seed


def strides_in(entries: int, layout: Layout) -> Strides:
    """Counted in so many entries."""
    shape, strides = layout
    batch, head, token = axis_strides(shape, strides)
    is_dense = (one := strides[-1] == 1) is True or shape[-1] == 1 or surely(one)
    dim = None if is_dense else Wide(strides[-1])
    return Strides(Wide(batch // entries), Wide(head // entries), Wide(token // entries), dim)


def count_row_tiles(problem: Problem, tile_rows: int) -> int:
    extent = extent_of(problem)
    return _row_tiles(problem.packed, extent.batch, extent.q_tokens, tile_rows)


def _row_tiles(packed: bool, batch: int, tokens: int, tile_rows: int) -> int:
    return tokens // tile_rows + batch + 2 if packed else (tokens + tile_rows - 1) // tile_rows


def count_heads(problem: Problem) -> int:
    return problem.heads * (1 if problem.packed else problem.batch)


def tiles_are_equal(problem: Problem) -> bool:
    unbounded = problem.variant.left is None and problem.variant.right is None
    plain = problem.tensors.mask is None or not is_worth_summarising(problem)
    plain = plain and problem.tensors.documents is None and not has_mask_function(problem)
    return unbounded and plain and not problem.packed and problem.cache is None


class Tiling:
    """A family's calls cut into tiles: the kernel's common scalars, and its common tensors.

    In `training`, the statistics take the place of `lse`. With `group_heads`, the tiles are of
    keys, each serves so many query heads, and keys and queries change places throughout.
    A launch that is `padded` has tiles only up to packed sequences' stated maximum lengths.
    Unless it `summarises` a dense mask, every block reads that. With `mask_bits`, a mask
    function's summary holds its results for the mixed tiles.
    """

    def __init__(
        self, problem: Problem, tile_rows: int, block_n: int, training: bool = False,
        group_heads: int | None = None, padded: bool = False, segment: Segment | None = None,
        summarises: bool = True, mask_bits: bool = False,
    ) -> None:  # fmt: skip
        tensors, variant, gpu = problem.tensors, problem.variant, gpu_of(problem)
        self.are_equal = tiles_are_equal(problem)
        self._tile_rows, self._segment, self._training = tile_rows, segment, training
        self._packed, self._by_keys = problem.packed, group_heads is not None
        self._query_heads, self._heads = problem.heads, problem.heads // (group_heads or 1)
        self._group = self._heads // problem.kv_heads
        self._has_lse = training or variant.return_lse
        self._processors, self._l2_share = gpu.processors, gpu.l2_bytes * 2 // 3
        # What a tile walks: K and V, or else Q and dO and as much again for the sums of dQ.
        self._token_bytes = (problem.dim + problem.v_dim) * problem.dtype.itemsize
        self._token_bytes *= 1 if group_heads is None else 2 * group_heads
        self._larger: Callable[[int, int], int] = larger if is_traced(tensors.q) else max
        options = tensors.mask, tensors.prefix, tensors.documents, tensors.alibi, tensors.sinks
        self._has_options = any(x is not None for x in options) or variant.dropout > 0
        self._has_only_functions = variant.mods is not None and not self._has_options
        self._has_options |= variant.mods is not None
        self._summary = self._screen = self._function_summary = None
        tiles = shape_of_summary(problem, tile_rows, block_n, self._by_keys)
        if tensors.mask is not None:
            self._summary = MaskSummary(problem, tile_rows, block_n, self._by_keys, summarises)
        if problem.packed:
            # These two options are sized by the stated maximum lengths, and must not be overrun.
            padded = padded or tensors.mask is not None or tensors.documents is not None
            self._screen = plan_screen(problem, self._by_keys, padded or tiles is not None)
        strides = (self._summary.strides, self._summary.summary_strides) if self._summary else ()
        self._mask, self._scoring = mask_scalars(problem, *strides), score_scalars(problem)
        if tiles is not None:
            fixed: dict[str, Any] = {
                "BLOCK_M": tile_rows,
                "BLOCK_N": block_n,
                "BY_KEYS": self._by_keys,
            }
            fixed |= {
                "mask": self._mask,
                "scalars": self._scoring,
                "MODS": device_functions(problem),
            }
            self._function_summary = FunctionSummary(problem, tiles, _SUMMARISED, fixed, mask_bits)
            self._mask = self._mask._replace(summary_strides=self._function_summary.strides)

    def count_tiles(self, extent: Extent, tile_rows: int) -> tuple[int, int]:
        """The tiles of one head, and the heads."""
        batch, packed = extent.batch, self._packed
        tokens = extent.k_tokens if self._by_keys else extent.q_tokens
        return _row_tiles(packed, batch, tokens, tile_rows), self._heads * (1 if packed else batch)

    def needs_counter(self, extent: Extent, tiles: int) -> bool:
        """Whether a persistent kernel draws its tiles. That would take longer than a short walk."""
        walked = extent.q_len if self._by_keys else extent.k_len
        is_short = walked <= SHORT_WALK and not self._packed
        return tiles > self._processors and not (self.are_equal or is_short)

    def scalars(self, extent: Extent, tile_rows: int | None = None) -> TilingScalars:
        """Without a summary for each row of tiles, the tiles may be of another height."""
        batch, q_len, k_len, q_tokens, k_tokens = extent
        tile_rows = tile_rows or self._tile_rows
        (row_tiles, heads), band = self.count_tiles(extent, tile_rows), 1
        if not self.are_equal:
            group, walked = (1, q_len) if self._by_keys else (self._group, k_len)
            fitting = self._larger(1, self._l2_share // (walked * self._token_bytes))
            if self._by_keys:  # these tiles are long, so a band must fill the GPU to end evenly
                fitting = max(fitting, self._processors // row_tiles)
            # Equal bands: a narrow last one would leave its long tiles for the end.
            groups = heads // group
            band = group * cdiv(groups, cdiv(groups, fitting))
        lse_strides = None
        if self._has_lse:
            item = self._query_heads * q_tokens
            between, plane = (0, item) if self._packed else (item, batch * item)
            planes = Wide(plane) if self._training else None
            lse_strides = RowStrides(Wide(between), Wide(q_tokens), _ONE, planes)
        held, others = (k_tokens, q_tokens) if self._by_keys else (q_tokens, k_tokens)
        return TilingScalars(
            Sizes(batch, self._heads, self._group, held, others),
            Order(tile_rows, row_tiles, band, row_tiles * heads, self._segment),
            self._mask,
            self._scoring,
            lse_strides,
        )

    def lse_shape(self, extent: Extent) -> tuple[int, ...] | None:
        if not self._has_lse:
            return None
        rows = self._query_heads, extent.q_tokens
        shape = rows if self._packed else (extent.batch, *rows)
        return (PLANES, *shape) if self._training else shape

    def gatherer(self, extent: Extent) -> Gather | None:
        """None if `extras` is always `NO_EXTRAS`."""
        if self._screen is None and self._has_only_functions:
            return self._gather_functions
        if self._screen is None:
            return self._gather if self._has_options else None
        screen = self._screen(extent)
        if self._has_options:
            return lambda tensors, seed: self._gather(tensors, seed, screen)
        return lambda tensors, seed: (_NO_MASK, _NO_SCORING, *screen(tensors))

    def _gather_functions(self, tensors: Tensors, seed: Tensor | None) -> tuple[Any, ...]:
        """`_gather`, in a third of its time."""
        scoring, summary = (None, None, None, *captured(tensors)), self._function_summary
        dense = None, summary and summary.summarise(tensors.q, scoring, None, None)
        return dense + _NO_MASK[2:], scoring, None, None

    def _gather(
        self, tensors: Tensors, seed: Tensor | None, screen: Screen | None = None
    ) -> tuple[Any, ...]:
        mask, documents, summary = tensors.mask, tensors.documents, self._summary
        dense: tuple[Any, Any] = None, None
        if summary is not None and mask is not None:
            dense = summary.summarise(mask)
        bounds: tuple[Any, Any] = (None, None) if documents is None else document_bounds(documents)
        scoring = _contiguous(tensors.alibi), _contiguous(tensors.sinks), _contiguous(seed)
        others = (
            (*scoring, *captured(tensors)),
            *((None, None) if screen is None else screen(tensors)),
        )
        if self._function_summary is not None:
            dense = None, self._function_summary.summarise(tensors.q, *others)
        return MaskTensors(*dense, _contiguous(tensors.prefix), *bounds), *others


def captured(tensors: Tensors) -> tuple[Tensor | None, Tensor | None]:
    """What the users' functions read, as kernels take it."""
    tables, lookups = tensors.tables, tensors.lookups
    if lookups is not None:
        lookups = lookups.contiguous()
        lookups = lookups.view(torch.uint8) if lookups.dtype is torch.bool else lookups
    return tables if tables is None else tables.contiguous(), lookups


def allocate_statistics(
    out: Tensor, layout: tuple[tuple[int, ...], tuple[int, ...]], lse_shape: tuple[int, ...],
    keeps_remainder: bool,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """`lse` or the statistics, and the output's remainder."""
    remainder = empty(out, torch.int8, *layout) if keeps_remainder and has_remainder(out) else None
    return empty(out, torch.float32, lse_shape), remainder


def _contiguous(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def mask_scalars(
    problem: Problem, dense: MaskStrides | None = None, summary: MaskStrides | None = None
) -> MaskScalars:
    variant, tensors = problem.variant, problem.tensors
    prefixes, documents = tensors.prefix, tensors.documents
    left, right = (
        MAX_LENGTH if side is None else min(side, MAX_LENGTH)
        for side in (variant.left, variant.right)
    )
    return MaskScalars(
        left,
        right,
        int(variant.top_left),
        None if variant.shared_prefix is None else min(variant.shared_prefix, MAX_LENGTH),
        None if prefixes is None else int(not surely(prefixes.numel() == 1)),
        None if documents is None else 0 if surely(documents.shape[0] == 1) else problem.k_len,
        dense,
        summary,
        *_index_scalars(tensors.indices),
        None if tensors.tree is None else problem.q_len,
    )


def _index_scalars(indices: Tensor | None) -> tuple[MaskStrides | None, int | None]:
    """For a contiguous copy."""
    if indices is None:
        return None, None
    items, heads, rows, chosen = indices.shape
    head = 0 if surely(heads == 1) else rows * chosen
    item = 0 if surely(items == 1) else heads * rows * chosen
    return MaskStrides(Wide(item), Wide(head), Wide(chosen)), chosen


def score_scalars(problem: Problem) -> ScoreScalars:
    softcap, mask, alibi = problem.variant.softcap, problem.tensors.mask, problem.tensors.alibi
    scale, tanh_scale, rescale = problem.scale, None, None
    if softcap is not None:
        scale, tanh_scale = softcap, problem.scale / softcap
    mods = None if problem.variant.mods is None else mod_scalars(problem, scale)
    if problem.variant.mods is not None and from_text(problem.variant.mods).score is not None:
        scale = 1.0
    # A mask may hold the largest floats, which no other scale has room for.
    elif (mask is not None and mask.is_floating_point()) or not 1e-9 < scale < 1e9:
        scale, rescale = 1.0, scale
    alibi_stride = None
    if alibi is not None:
        alibi_stride = 0 if surely(alibi.numel() == problem.heads) else problem.heads
    rate = problem.variant.dropout
    dropout: tuple[Any, Any] = (threshold_of(rate), boost_of(rate)) if rate > 0 else (None, None)
    return ScoreScalars(scale, tanh_scale, rescale, alibi_stride, *dropout, mods)
