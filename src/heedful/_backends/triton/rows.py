"""How the pointwise and row-wise kernels share rows among programs."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from heedful._backends.common.layouts import launch_options, overlaps_launches
from heedful._backends.common.records import RowSizes
from heedful._backends.common.resizing import Launches
from heedful._runtime.choosing import AmdKnobs, vendor_values
from heedful._runtime.gpu import Gpu, gpu_of
from heedful._runtime.launcher import Kernel, Launch
from heedful._runtime.shapes import cdiv, surely
from heedful._runtime.tuning.space import Space, doublings
from heedful._runtime.wide import Wide
from heedful._spec.problem import Problem

MOST_STEP_TOKENS = 16
STEP_ENTRIES = 128  # of a program of one warp, since a decoding step waits for the slowest thread
REDUCED_ENTRIES = 1024  # of a program
MOST_ROWS = 512
MOST_ENTRIES = 128  # of a thread
INTERPRETED_ENTRIES = 2**16  # the interpreter's time goes by programs, not by entries


@dataclass(frozen=True)
class Config(AmdKnobs):
    rows: int
    warps: int
    columns: int  # at a time: a kernel loops over a row that is wider

    def options(self, problem: Problem) -> dict[str, int]:
        return launch_options(problem, self.warps) | self.amd_options


def plan_over(
    kernel: Kernel, problem: Problem, fixed: Mapping[str, Any], config: Config, turns: int = 1
) -> Callable[[Sequence[int], tuple[Any, ...]], Launch]:
    """A kernel of `kernels.by_row`, with so many programs for each tile of rows.

    The result makes its launch from the shape of the rows, as `lse` has it, and its `strides`.
    """
    tile = {"ROWS": config.rows, "COLUMNS": config.columns, "OVERLAPS": overlaps_launches(problem)}
    launches = Launches(kernel, problem.device, {**fixed, **tile}, config.options(problem))

    def fit(shape: Sequence[int], strides: tuple[Any, ...]) -> Launch:
        heads, length = shape[-2:]
        planes = math.prod(shape[:-1])
        sizes = RowSizes(heads, length, Wide(planes * length))
        programs = turns * planes * cdiv(length, config.rows)
        return launches.sized(programs, (), sizes=sizes, strides=strides)

    return fit


def pointwise_space(problem: Problem, width: int, prompt_entries: int) -> Space[Config]:
    """A prompt's programs take so many entries each. The sizes were measured on an H100."""
    gpu, entries, warps = gpu_of(problem), STEP_ENTRIES, 1
    if surely(problem.q_len > MOST_STEP_TOKENS):
        entries, warps = prompt_entries, 128 // gpu.wave
    entries = INTERPRETED_ENTRIES if gpu.vendor == "interpreter" else entries
    return space_around(gpu, Config(max(entries // width, 1), warps, width), width)


def reduced_rows(gpu: Gpu, width: int) -> int:
    """How many rows a program of a reduction takes."""
    entries = INTERPRETED_ENTRIES if gpu.vendor == "interpreter" else REDUCED_ENTRIES
    return min(entries // width, 64)


def space_around(gpu: Gpu, best: Config, width: int, loops: bool = False) -> Space[Config]:
    values = {"rows": doublings(1, MOST_ROWS), **vendor_values(gpu, has_products=False)}
    if loops:
        values["columns"] = doublings(16, width)
    # Entries of a program, with its warps: the tiny one, then those that stream best.
    seeds = [_seed(width, 256, 1), _seed(width, 2048, 4), _seed(width, 8192, 8)]
    if gpu.vendor == "amd":
        seeds += [
            _seed(width, 8192, 4) | {"waves_per_eu": 2},
            _seed(width, 4096, 4),
            _seed(width, 2048, 8) | {"waves_per_eu": 1},
        ]

    def is_promising(config: Config) -> bool:
        return config.rows * config.columns <= MOST_ENTRIES * config.warps * gpu.wave

    return Space([best], values, seeds, is_promising=is_promising)


def _seed(width: int, entries: int, warps: int) -> dict[str, int]:
    return {"rows": min(max(entries // width, 1), MOST_ROWS), "warps": warps}
