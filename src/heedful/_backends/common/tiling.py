"""The host's half of `common.kernels`: the arguments that every attention kernel takes."""

import math
from typing import Any

import torch
from torch import Tensor

from heedful._backends.common.boundaries import plan_screen
from heedful._backends.common.mask_summary import MASK, SUMMARY, MaskSummary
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
    TilingScalars,
)
from heedful._runtime.gpu import MAX_LENGTH, gpu_of
from heedful._runtime.launcher import Operand, Operands
from heedful._runtime.shapes import cdiv, larger, surely
from heedful._runtime.wide import Wide
from heedful._spec.call import Tensors
from heedful._spec.dropout import boost_of, threshold_of
from heedful._spec.gradients import PLANES, empty_remainder, has_remainder
from heedful._spec.masks import document_bounds
from heedful._spec.problem import FLOATS, INTEGERS, Problem, lse_shape, output_layout

OPTION_INDEX = Operand(INTEGERS, (0, 1, 2), contiguous=True, optional=True)
FACTORS = Operand(FLOATS, (1, 2), contiguous=True, optional=True)
SEED = Operand((torch.int32,), (1,), contiguous=True, optional=True)
MASK_TENSORS = MaskTensors(MASK, SUMMARY, OPTION_INDEX, OPTION_INDEX, OPTION_INDEX)
SCORE_TENSORS = ScoreTensors(FACTORS, FACTORS, SEED)
EXTRAS = Extras(MASK_TENSORS, SCORE_TENSORS, OPTION_INDEX, OPTION_INDEX)
REMAINDER = Operand((torch.int8,), (3, 4), optional=True)
COMMON_OPERANDS: Operands = {
    "lse": Operand((torch.float32,), (2, 3, 4), contiguous=True, optional=True),
    "remainder": REMAINDER,
    "extras": EXTRAS,
}
_NO_EXTRAS = ((None,) * len(MASK_TENSORS), (None,) * len(SCORE_TENSORS), None, None)


def count_row_tiles(problem: Problem, tile_rows: int, by_keys: bool = False) -> int:
    if problem.packed:
        tokens = (problem.tensors.k if by_keys else problem.tensors.q).shape[0]
        return tokens // tile_rows + problem.batch + 2
    return cdiv(problem.k_len if by_keys else problem.q_len, tile_rows)


def count_heads(problem: Problem) -> int:
    return problem.heads * (1 if problem.packed else problem.batch)


def tiles_are_equal(problem: Problem) -> bool:
    unbounded = problem.variant.left is None and problem.variant.right is None
    plain = problem.tensors.mask is None and problem.tensors.documents is None
    return unbounded and plain and not problem.packed and problem.cache is None


class Tiling:
    """One problem cut into tiles: the kernel's common scalars, and each call's common tensors.

    In `training`, the statistics take the place of `lse`. With a `span`, the tiles are of keys,
    each serves so many query heads, and keys and queries change places throughout.
    A launch that is `padded` has tiles only up to packed sequences' stated maximum lengths.
    """

    def __init__(
        self, problem: Problem, tile_rows: int, block_n: int, training: bool = False,
        span: int | None = None, padded: bool = False, segment: Segment | None = None,
    ) -> None:  # fmt: skip
        tensors, variant = problem.tensors, problem.variant
        self._by_keys = span is not None
        self.order = _order(problem, tile_rows, span, segment)
        self.out_shape, self.out_strides = output_layout(
            tensors.q, problem.v_dim, tokens_first=problem.tokens_first
        )
        self._has_remainder = training and has_remainder(tensors.q)
        self._has_options = any(x is not None for x in tensors[3:]) or variant.dropout > 0
        self._mask = None
        if tensors.mask is not None:
            self._mask = MaskSummary(problem, tile_rows, block_n, self._by_keys)
        self._screen = None
        if problem.packed:
            # These two options are sized by the stated maximum lengths, and must not be overrun.
            padded = padded or tensors.mask is not None or tensors.documents is not None
            self._screen = plan_screen(problem, self._by_keys, padded)

        q_len, k_len = (x.shape[0 if problem.packed else 2] for x in tensors[:2])
        rows = lse_shape(tensors.q)
        lse_strides = [0 if problem.packed else problem.heads * q_len, q_len, 1]
        self._lse_shape = (PLANES, *rows) if training else rows if variant.return_lse else None
        heads = problem.heads // (span or 1)
        lengths = (k_len, q_len) if self._by_keys else (q_len, k_len)
        plane = Wide(math.prod(rows)) if training else None
        strides = (self._mask.strides, self._mask.summary_strides) if self._mask else ()
        self.scalars = TilingScalars(
            Sizes(problem.batch, heads, heads // problem.kv_heads, *lengths),
            self.order,
            mask_scalars(problem, *strides),
            score_scalars(problem),
            self._lse_shape and RowStrides(*map(Wide, lse_strides), plane),
        )

    def allocate(self, q: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The output, `lse` and the output's remainder."""
        out = q.new_empty_strided(self.out_shape, self.out_strides)
        if self._lse_shape is None:
            return out, None, None
        remainder = empty_remainder(out) if self._has_remainder else None
        return out, q.new_empty(self._lse_shape, dtype=torch.float32), remainder

    def extras(self, tensors: Tensors, seed: Tensor | None = None) -> tuple[Any, ...]:
        """The operand `extras`."""
        if not self._has_options:
            return _NO_EXTRAS
        mask, documents = tensors.mask, tensors.documents
        prefix, alibi, sinks = (
            None if x is None else x.contiguous() for x in (tensors.prefix, *tensors[6:8])
        )
        dense = (None, None) if self._mask is None or mask is None else self._mask.summarise(mask)
        bounds = (None, None) if documents is None else document_bounds(documents)
        return (
            (*dense, prefix, *bounds),
            (alibi, sinks, None if seed is None else seed.contiguous()),
            *((None, None) if self._screen is None else self._screen(tensors)),
        )


def _order(problem: Problem, tile_rows: int, span: int | None, segment: Segment | None) -> Order:
    row_tiles = count_row_tiles(problem, tile_rows, span is not None)
    heads, band = count_heads(problem) // (span or 1), 1
    if not tiles_are_equal(problem):
        token_bytes = (problem.dim + problem.v_dim) * problem.dtype.itemsize
        head_bytes, group = problem.k_len * token_bytes, problem.heads // problem.kv_heads
        if span is not None:  # Q and dO, and as much again for the sums of dQ
            head_bytes, group = 2 * problem.q_len * token_bytes * span, 1
        fitting = larger(1, gpu_of(problem).l2_bytes * 2 // 3 // head_bytes)
        if span is not None:  # these tiles are long, so a band must fill the GPU to end evenly
            fitting = max(fitting, gpu_of(problem).processors // row_tiles)
        # Equal bands: a narrow last one would leave its long tiles for the end.
        band = group * cdiv(heads // group, cdiv(heads // group, fitting))
    return Order(tile_rows, row_tiles, band, row_tiles * heads, segment)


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
    )


def score_scalars(problem: Problem) -> ScoreScalars:
    softcap, mask, alibi = problem.variant.softcap, problem.tensors.mask, problem.tensors.alibi
    scale, tanh_scale, rescale = problem.scale, None, None
    if softcap is not None:
        scale, tanh_scale = softcap, problem.scale / softcap
    # A mask may hold the largest floats, which no other scale has room for.
    if (mask is not None and mask.is_floating_point()) or not 1e-9 < scale < 1e9:
        scale, rescale = 1.0, scale
    alibi_stride = None
    if alibi is not None:
        alibi_stride = 0 if surely(alibi.numel() == problem.heads) else problem.heads
    rate = problem.variant.dropout
    dropout = (threshold_of(rate), boost_of(rate)) if rate > 0 else (None, None)
    return ScoreScalars(scale, tanh_scale, rescale, alibi_stride, *dropout)
