"""The launches that summarise a mask function, so that attention can skip its empty tiles."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from heedful._backends.common.mask_summary import MOST_TILE_ENTRIES, SUMMARY
from heedful._backends.common.records import MaskStrides, ScoreAxes, Sizes
from heedful._mods.program import from_text
from heedful._runtime.launcher import Kernel, Launch, Operands
from heedful._runtime.shapes import axis_strides, cdiv
from heedful._runtime.wide import Wide
from heedful._spec.problem import Problem

SPAN = 32  # the blocks of a program
MOST_TILES = 2**26  # half a gigabyte, which only many packed sequences beside a long one reach


def mask_depends_on(problem: Problem, argument: str) -> bool:
    program = None if problem.variant.mods is None else from_text(problem.variant.mods)
    return program is not None and program.uses(argument, program.keep)


def shape_of_summary(
    problem: Problem, tile_rows: int, block_n: int, by_keys: bool
) -> ScoreAxes | None:
    """In tiles. None for a call without one, whose kernel asks the function about every score."""
    if problem.variant.mods is None or from_text(problem.variant.mods).keep is None:
        return None
    if problem.tensors.mask is not None or problem.cache is not None:
        return None
    height, length = (problem.k_len, problem.q_len) if by_keys else (problem.q_len, problem.k_len)
    shape = ScoreAxes(
        problem.batch if problem.packed or mask_depends_on(problem, "b") else 1,
        problem.heads if mask_depends_on(problem, "h") else 1,
        cdiv(height, tile_rows),
        cdiv(length, block_n),
    )
    fits = math.prod(shape) <= MOST_TILES and tile_rows * block_n <= MOST_TILE_ENTRIES
    return shape if fits else None


class FunctionSummary:
    """`operands` declares the kernel's tensors after the first; `arguments` has the rest."""

    def __init__(
        self, problem: Problem, shape: ScoreAxes, operands: Operands, arguments: dict[str, Any]
    ) -> None:
        batch, heads, row_tiles, blocks = shape
        width, rows = 2 * (blocks + 1), batch * heads * row_tiles
        self._shape = batch, heads, row_tiles, width
        strides = heads * row_tiles * width, row_tiles * width, width, 1
        self.strides = MaskStrides(*map(Wide, axis_strides(self._shape, strides)))
        lengths = (problem.q_len, problem.k_len)[:: -1 if arguments["BY_KEYS"] else 1]
        arguments = arguments | {"sizes": Sizes(batch, heads, 1, *lengths), "shape": shape}
        sorting, listing = _kernels()
        self._sort = Launch(
            Kernel(sorting, {"summary": SUMMARY, **operands}),
            problem.device,
            rows * cdiv(blocks, SPAN),
            arguments | {"SPAN": SPAN},
            {"num_warps": 4},
        )
        self._list = Launch(listing, problem.device, rows, {"blocks": blocks}, {"num_warps": 4})

    def summarise(self, q: Tensor, *tensors: Any) -> Tensor:
        summary = q.new_empty(self._shape, dtype=torch.int32)
        self._sort(summary, *tensors)
        self._list(summary)
        return summary


@functools.cache
def _kernels() -> tuple[Any, Kernel]:
    from heedful._backends.common.kernels.function_summary import list_summary, summarise_function

    return summarise_function, Kernel(list_summary, {"summary": SUMMARY})
