"""The launches that summarise a dense mask, so that attention can skip its empty tiles."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from heedful._backends.common.layouts import launch_options, overlaps_launches
from heedful._backends.common.records import MaskSizes, MaskStrides
from heedful._runtime.choosing import AmdKnobs, plan_tuned, vendor_values
from heedful._runtime.gpu import gpu_of
from heedful._runtime.launcher import Kernel, Launch, Operand
from heedful._runtime.memory import empty
from heedful._runtime.shapes import axis_strides, cdiv, is_symbol, is_traced, larger, surely
from heedful._runtime.tuning.keys import bucket, describe_mask
from heedful._runtime.tuning.space import Space
from heedful._runtime.wide import Wide
from heedful._spec.masks import cast_mask, compact_mask
from heedful._spec.options import FLOATS
from heedful._spec.problem import Problem

MASK = Operand((torch.uint8, torch.bool, *FLOATS), (4,), optional=True)
SUMMARY = Operand((torch.int32,), (4,), contiguous=True, optional=True)
MOST_TILE_ENTRIES = 2**14  # the kernel counts them in 15 bits
_BLOCKS_FOR_ONE_LAUNCH = 4
_ENTRIES_PER_THREAD = 64
_WARPS_FOR_SPANS = 256  # for each processor; with so many, programs can afford to be longer


@dataclass(frozen=True)
class Config(AmdKnobs):
    span: int  # the blocks of a program, or 0 for a whole row, which it then lists too
    warps: int


class MaskView:
    """The masks of one signature as kernels read them: in four dimensions, none expanded."""

    def __init__(self, problem: Problem) -> None:
        assert problem.tensors.mask is not None
        mask = compact_mask(problem.tensors.mask)
        self.shape, self._view_strides = tuple(mask.shape), mask.stride()
        self._traced, keys = is_traced(mask), self.shape[3]
        strides = self._view_strides
        if mask.dtype == torch.float64:  # they read a copy
            heads, rows = self.shape[1:3]
            strides = heads * rows * keys, rows * keys, keys, 1
        key_stride = int(surely(problem.k_len == 1)) if surely(keys == 1) else strides[3]
        batch, head, row = map(Wide, axis_strides(self.shape, strides))
        key = None if surely(key_stride == 1) else Wide(key_stride)
        self.strides = MaskStrides(batch, head, row, key)

    def of(self, mask: Tensor) -> Tensor:
        if mask.shape != self.shape:
            mask = mask.as_strided(self.shape, self._view_strides)
        if mask.dtype == torch.float64:  # the kernels' own cast would overflow to minus infinity
            return cast_mask(mask.detach(), torch.float32).contiguous()
        # Inductor cannot view booleans, so a traced launch casts their pointer.
        return mask.view(torch.uint8) if mask.dtype == torch.bool and not self._traced else mask


def is_key_mask(problem: Problem) -> bool:
    """Whether the call has a mask that all rows share, such as padding."""
    mask = problem.tensors.mask
    if mask is None or surely(problem.q_len == 1):
        return False
    _, _, rows, keys = compact_mask(mask).shape
    return surely(rows == 1) and surely(keys == problem.k_len)


def is_worth_summarising(problem: Problem) -> bool:
    """Not a bias with an entry for every score, which takes as long to read as attention does."""
    assert problem.tensors.mask is not None
    mask = compact_mask(problem.tensors.mask)
    is_whole = surely(mask.shape[0] == problem.batch) and surely(mask.shape[1] > 1)
    return not (is_whole and mask.is_floating_point()) or is_key_mask(problem)


def _skips_faint(problem: Problem) -> bool:
    """See `kernels.summary`. float16's least number is not beyond the reach of scores."""
    tensors, variant = problem.tensors, problem.variant
    rules = variant.left, variant.right, variant.mods, tensors.documents, tensors.cu_seqlens_q
    assert tensors.mask is not None
    is_wide = tensors.mask.dtype in (torch.bfloat16, torch.float32, torch.float64)
    return is_wide and all(x is None for x in rules) and problem.cache is None


class MaskSummary:
    """Summarises the masks of one signature, or their transposes, in [tile_rows, block_n] tiles.

    A key mask has None for the stride of its rows. Unless `wanted`, the summary is None.
    """

    def __init__(
        self, problem: Problem, tile_rows: int, block_n: int, by_keys: bool, wanted: bool = True
    ) -> None:
        self._view, of_keys = MaskView(problem), is_key_mask(problem)
        self.strides = self._view.strides._replace(row=None) if of_keys else self._view.strides  # type: ignore[arg-type]
        self.summary_strides: MaskStrides | None = None
        if not (wanted and is_worth_summarising(problem)):
            return
        batch, heads, rows, keys = self._view.shape
        height, length = (keys, problem.q_len) if by_keys else (rows, problem.k_len)
        row_tiles, blocks = cdiv(height, tile_rows), cdiv(length, block_n)
        # The kernel counts a tile's rows in 8 bits.
        skips_faint = _skips_faint(problem) and (of_keys or max(tile_rows, block_n) < 256)
        width = (3 if skips_faint and not of_keys else 2) * (blocks + 1)
        # Inductor would take an axis that has one entry in its example to have one always.
        allocated = larger(row_tiles, 2) if is_symbol(row_tiles) else row_tiles
        self._summary_shape = (batch, heads, allocated, width)
        strides = (heads * row_tiles * width, row_tiles * width, width, 1)
        self.summary_strides = MaskStrides(*map(Wide, axis_strides(self._summary_shape, strides)))
        arguments = {
            "sizes": MaskSizes(heads, height, length),
            "strides": self.strides,
            "BLOCK_M": tile_rows,
            "BLOCK_N": block_n,
            "BY_KEYS": by_keys,
            "SKIPS_FAINT": skips_faint,
            "OVERLAPS": overlaps_launches(problem),
        }
        gpu, tile_rows_in_all = gpu_of(problem), batch * heads * row_tiles
        self._run: Callable[[Tensor, Tensor], None]
        if of_keys:
            options = launch_options(problem, 4)
            self._run = Launch(_keys_kernel(), problem.device, tile_rows_in_all, arguments, options)
            return
        reads_other_rows = skips_faint and by_keys
        # Left alone, the compiler takes so many that too few loads are in flight.
        registers = {"maxnreg": 64} if gpu.vendor == "nvidia" else {}

        def plan_with(config: Config) -> Callable[[Tensor, Tensor], None]:
            passes = [(1, blocks, 1)]
            if span := config.span or int(reads_other_rows):
                passes = [(cdiv(blocks, span), span, 0), (1, 0, 1)]
            launches = [
                Launch(
                    summary_kernel(),
                    problem.device,
                    tile_rows_in_all * parts,
                    arguments | {"span": span, "listing": listing},
                    launch_options(problem, config.warps) | config.amd_options | registers,
                )
                for parts, span, listing in passes
            ]

            def run(mask: Tensor, summary: Tensor) -> None:
                for launch in launches:
                    launch(mask, summary)

            return run

        def describe() -> list[str]:
            facts = describe_mask(problem), f"length {bucket(length)}", f"{tile_rows} by {block_n}"
            return [*facts, "by keys" if by_keys else "by rows"]

        warps = min(max(tile_rows * block_n // _ENTRIES_PER_THREAD, 64), 256) // gpu.wave
        is_large = surely(tile_rows_in_all * blocks * warps >= _WARPS_FOR_SPANS * gpu.processors)
        span = 0 if surely(blocks <= _BLOCKS_FOR_ONE_LAUNCH) else 2 if is_large else 1
        best = Config(span, warps)
        values = {"span": (0, 1, 2, 4, 8, 16), **vendor_values(gpu, has_products=False)}
        space = Space([best], values, [{"span": 4, "warps": 4}, {"span": 1, "warps": 2}])
        self._run = plan_tuned("summarise_mask", problem, space, plan_with, describe)

    def summarise(self, mask: Tensor) -> tuple[Tensor, Tensor | None]:
        mask = self._view.of(mask)
        if self.summary_strides is None:
            return mask, None
        summary = empty(mask, torch.int32, self._summary_shape)
        self._run(mask, summary)
        return mask, summary


@functools.cache
def summary_kernel() -> Kernel:
    from heedful._backends.common.kernels.summary import summarise_mask

    return Kernel(summarise_mask, {"mask": MASK, "summary": SUMMARY})


@functools.cache
def _keys_kernel() -> Kernel:
    from heedful._backends.common.kernels.summary import summarise_keys

    return Kernel(summarise_keys, {"mask": MASK, "summary": SUMMARY})
