"""The host's half of `_kernels.shared`: the arguments that every attention kernel takes.

The records here are passed to kernels as plain tuples, in this order of fields.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from heedful._backends.gpu import MAX_LENGTH, gpu_of
from heedful._backends.launcher import Operand, Operands, Wide
from heedful._backends.mask_summary import MASK, SUMMARY, MaskSummary
from heedful._backends.shapes import cdiv
from heedful._core.call import Tensors
from heedful._core.masks import document_bounds
from heedful._core.problem import (
    FLOATS,
    INTEGERS,
    Problem,
    assert_lengths_fit,
    lse_shape,
    output_layout,
)

OPTION_INDEX = Operand(INTEGERS, (0, 1, 2), contiguous=True, optional=True)
FACTORS = Operand(FLOATS, (1, 2), contiguous=True, optional=True)
_EXTRAS = {
    "mask": MASK,
    "summary": SUMMARY,
    "prefixes": OPTION_INDEX,
    "document_starts": OPTION_INDEX,
    "document_stops": OPTION_INDEX,
    "alibi": FACTORS,
    "sinks": FACTORS,
    "cu_seqlens_q": OPTION_INDEX,
    "cu_seqlens_k": OPTION_INDEX,
}
COMMON_OPERANDS: Operands = {
    "lse": Operand((torch.float32,), (2, 3), contiguous=True, optional=True),
    "extras": _EXTRAS,
}
_NO_EXTRAS = (None,) * len(_EXTRAS)


class Sizes(NamedTuple):
    batch: int
    heads: int
    group: int
    q_len: int  # all tokens, if packed
    k_len: int


class Order(NamedTuple):
    tile_rows: int
    row_tiles: int
    band: int
    tiles: int


class Limits(NamedTuple):
    left: int
    right: int
    top_left: int
    prefix: int | None
    prefix_stride: int | None
    documents_stride: int | None


class Scoring(NamedTuple):
    """score = unit * (rescale * tanh(prescale * product) - slope / unit * distance + mask)"""

    unit: float
    prescale: float | None
    softcap: float | None
    rescale: float | None
    alibi_stride: int | None


def count_row_tiles(problem: Problem, tile_rows: int) -> int:
    if problem.packed:
        return len(problem.tensors.q) // tile_rows + problem.batch + 2
    return cdiv(problem.q_len, tile_rows)


def count_heads(problem: Problem) -> int:
    return problem.heads * (1 if problem.packed else problem.batch)


def tiles_are_equal(problem: Problem) -> bool:
    unbounded = problem.variant.left is None and problem.variant.right is None
    plain = problem.tensors.mask is None and problem.tensors.documents is None
    return unbounded and plain and not problem.packed and problem.cache is None


class Tiling:
    """One problem cut into tiles: the kernel's common scalars, and each call's common tensors."""

    def __init__(self, problem: Problem, tile_rows: int, block_n: int) -> None:
        tensors = problem.tensors
        self.order = _order(problem, tile_rows)
        self.out_shape, self.out_strides = output_layout(tensors.q, problem.v_dim)
        self._lse_shape = lse_shape(tensors.q) if problem.variant.return_lse else None
        self._variant = problem.variant
        self._has_options = any(x is not None for x in tensors[3:])
        self._mask = None if tensors.mask is None else MaskSummary(problem, tile_rows, block_n)
        token_axis = 0 if problem.packed else 2
        q_len, k_len = tensors.q.shape[token_axis], tensors.k.shape[token_axis]
        group = problem.heads // problem.kv_heads
        lse_strides = Wide(0 if problem.packed else problem.heads * q_len), Wide(q_len), Wide(1)
        self.scalars = (
            tuple(Sizes(problem.batch, problem.heads, group, q_len, k_len)),
            tuple(self.order),
            tuple(limits_of(problem)),
            tuple(scoring_of(problem)),
            self._mask and self._mask.strides,
            self._mask and self._mask.summary_strides,
            self._lse_shape and lse_strides,
        )

    def allocate(self, q: Tensor) -> tuple[Tensor, Tensor | None]:
        out = q.new_empty_strided(self.out_shape, self.out_strides)
        if self._lse_shape is None:
            return out, None
        return out, q.new_empty(self._lse_shape, dtype=torch.float32)

    def extras(self, tensors: Tensors) -> tuple[Tensor | None, ...]:
        """The operand `extras`."""
        if not self._has_options:
            return _NO_EXTRAS
        mask, documents = tensors.mask, tensors.documents
        if mask is not None or documents is not None:
            # These two are sized by the stated maximum lengths, and must not be overrun.
            assert_lengths_fit(tensors, self._variant)
        prefix, *others = (
            None if x is None else x.contiguous() for x in (tensors.prefix, *tensors[6:])
        )
        return (
            *((None, None) if self._mask is None or mask is None else self._mask.summarise(mask)),
            prefix,
            *((None, None) if documents is None else document_bounds(documents)),
            *others,
        )


def _order(problem: Problem, tile_rows: int) -> Order:
    row_tiles, heads = count_row_tiles(problem, tile_rows), count_heads(problem)
    band = 1
    if not tiles_are_equal(problem):
        head_bytes = problem.k_len * (problem.dim + problem.v_dim) * problem.dtype.itemsize
        group = problem.heads // problem.kv_heads
        fitting = max(1, gpu_of(problem).l2_bytes * 2 // 3 // head_bytes)
        # Equal bands: a narrow last one would leave its long tiles for the end.
        band = group * cdiv(heads // group, cdiv(heads // group, fitting))
    return Order(tile_rows, row_tiles, band, row_tiles * heads)


def limits_of(problem: Problem) -> Limits:
    variant, tensors = problem.variant, problem.tensors
    prefixes, documents = tensors.prefix, tensors.documents
    left, right = (
        MAX_LENGTH if side is None else min(side, MAX_LENGTH)
        for side in (variant.left, variant.right)
    )
    return Limits(
        left,
        right,
        int(variant.top_left),
        None if variant.shared_prefix is None else min(variant.shared_prefix, MAX_LENGTH),
        None if prefixes is None else int(prefixes.numel() > 1),
        None if documents is None else problem.k_len * (len(documents) > 1),
    )


def scoring_of(problem: Problem) -> Scoring:
    softcap, mask, alibi = problem.variant.softcap, problem.tensors.mask, problem.tensors.alibi
    unit, prescale, rescale = problem.scale, None, None
    if softcap is not None:
        unit, prescale = softcap, problem.scale / softcap
    # A mask may hold the largest floats, which no other unit has room for.
    if (mask is not None and mask.is_floating_point()) or not 1e-9 < unit < 1e9:
        unit, rescale = 1.0, unit
    alibi_stride = None if alibi is None else problem.heads * (alibi.numel() > problem.heads)
    return Scoring(unit, prescale, softcap, rescale, alibi_stride)
