"""The launch that summarises a mask function; `kernels/function_summary.py` has the format."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from heedful._backends.common.layouts import launch_options, overlaps_launches
from heedful._backends.common.mask_summary import MOST_TILE_ENTRIES, SUMMARY
from heedful._backends.common.records import MaskStrides, ScoreAxes, Sizes
from heedful._mods.block_masks import is_lasting
from heedful._mods.bounds import is_scanned
from heedful._mods.program import from_text
from heedful._runtime.gpu import gpu_of
from heedful._runtime.launcher import Kernel, Launch, Operand, Operands
from heedful._runtime.memory import empty, lasting
from heedful._runtime.semaphores import workspace_source
from heedful._runtime.shapes import axis_strides, cdiv
from heedful._runtime.wide import Wide
from heedful._spec import torch_private as private
from heedful._spec.problem import Problem

SPAN, SCANNED_SPAN = 32, 4  # the blocks that a program bounds at once
PROGRAMS_PER_PROCESSOR = 8
LONGEST_PART = 256
WARPS, PIECES = 4, 2
WORDS_PER_ROW, LINE = 4, 32
MOST_TILES = 2**26  # half a gigabyte, which only many packed sequences beside a long one reach
MOST_KEPT, MOST_KEPT_BYTES = 16, 2**20  # summaries, and the size of each
_kept: dict[tuple[Any, int, int], tuple[Tensor, Tensor | None]] = {}
_SEMAPHORES = Operand((torch.int32,), (1,), contiguous=True)


class SummaryPlan(NamedTuple):
    parts: int  # the programs that share a row of tiles
    width: int  # of a row of the summary
    first_bits: int  # their place in a row
    quota: int | None  # the tiles whose bits a program has room for


def has_mask_function(problem: Problem) -> bool:
    return problem.variant.mods is not None and from_text(problem.variant.mods).keep is not None


def mask_depends_on(problem: Problem, argument: str) -> bool:
    program = None if problem.variant.mods is None else from_text(problem.variant.mods)
    return program is not None and program.uses(argument, program.keep)


def shape_of_summary(
    problem: Problem, tile_rows: int, block_n: int, by_keys: bool
) -> ScoreAxes | None:
    """In tiles. None for a call without one, whose kernel asks the function about every score."""
    if not has_mask_function(problem) or problem.tensors.mask is not None or problem.cache:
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


def room_for_bits(problem: Problem) -> int:
    """In bytes. The attention kernel works out those of any further tiles, for each head."""
    return max(2**25, problem.tensors.q.numel() * problem.dtype.itemsize // 2)


class FunctionSummary:
    """`operands` declares the tensors that the function needs; `arguments` has its other needs."""

    def __init__(
        self, problem: Problem, shape: ScoreAxes, operands: Operands, arguments: dict[str, Any],
        keeps_bits: bool,
    ) -> None:  # fmt: skip
        batch, heads, row_tiles, blocks = shape
        program = from_text(problem.variant.mods)
        rows, gpu = batch * heads * row_tiles, gpu_of(problem)
        wanted = cdiv(PROGRAMS_PER_PROCESSOR * gpu.processors, max(rows, 1))
        # An odd count shares out the mixed blocks of a pattern that repeats at a power of two.
        parts = max(min(wanted, blocks), cdiv(blocks, LONGEST_PART)) | 1
        width = 2 * (blocks + 1)
        first_bits, quota = cdiv(width, LINE) * LINE, 0
        if keeps_bits:
            words, room = arguments["BLOCK_M"] * WORDS_PER_ROW, room_for_bits(problem) // 4
            quota = min(cdiv(blocks, parts), room // max(rows * parts * words, 1))
            width = first_bits + parts * quota * words + cdiv(blocks, LINE) * LINE
        self._shape = batch, heads, row_tiles, width
        strides = heads * row_tiles * width, row_tiles * width, width, 1
        self.strides = MaskStrides(*map(Wide, (*axis_strides(self._shape, strides)[:2], width)))
        lengths = (problem.q_len, problem.k_len)[:: -1 if arguments["BY_KEYS"] else 1]
        arguments = arguments | {
            "sizes": Sizes(batch, heads, 1, *lengths),
            "shape": shape,
            "plan": SummaryPlan(parts, width, first_bits, quota if keeps_bits else None),
            "SPAN": SCANNED_SPAN if is_scanned(program) else SPAN,
            "PIECES": PIECES,
            "OVERLAPS": overlaps_launches(problem),
        }
        kernel = Kernel(_kernel(), {"summary": SUMMARY, "semaphores": _SEMAPHORES, **operands})
        options = launch_options(problem, WARPS)
        self._launch = Launch(kernel, problem.device, rows * parts, arguments, options)
        self._workspace = workspace_source(problem.device, 1, rows)
        self._may_keep = not problem.through_operator
        self._looks_up, reads_table = (program.uses(x, program.keep) for x in ("lookup", "table"))
        is_small = problem.device.type == "cuda" and 4 * rows * width <= MOST_KEPT_BYTES
        self._may_last = is_small and self._may_keep and not (reads_table or problem.packed)

    def summarise(self, q: Tensor, scoring: tuple[Any, ...], *boundaries: Any) -> Tensor:
        """A small call is bound by the host, and keeps its summary if that cannot change."""
        key, lookups = None, scoring[-1] if self._looks_up else None
        if self._may_last and (lookups is None or is_lasting(lookups)):
            device = q.get_device()
            if device == private.current_gpu() and not private.is_capturing():
                key = self, private.current_stream(device), id(lookups)
                if (kept := _kept.get(key)) is not None:
                    return kept[0]
        allocate = functools.partial(empty, q, torch.int32, self._shape)
        summary = allocate() if key is None else lasting(q.device, allocate)
        self._launch(summary, self._workspace(self._may_keep).semaphores, scoring, *boundaries)
        if key is not None:
            if len(_kept) >= MOST_KEPT:
                _kept.clear()
            _kept[key] = summary, lookups  # which thus keep their id
        return summary


@functools.cache
def _kernel() -> Any:
    from heedful._backends.common.kernels.function_summary import summarise_function

    return summarise_function
