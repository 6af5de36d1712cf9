"""When a second launch merges the splits of split-K attention, and the plan of that launch."""

from dataclasses import dataclass, fields
from typing import Any

import torch

from heedful._backends.common import layouts
from heedful._backends.common.dealing import EVEN_FILL, Dealing
from heedful._backends.common.layouts import Layout
from heedful._backends.common.tiling import FACTORS
from heedful._runtime.gpu import interpreting
from heedful._runtime.launcher import Kernel, Launch
from heedful._runtime.shapes import is_traced, power_of_two_from
from heedful._spec import torch_private as private
from heedful._spec.problem import Problem

FEW_ROWS = 16  # one program merges a taller tile very slowly
MANY_KEYS = 1024
MOST_TEAM = 16
MOST_SPLITS = 48  # as in `kernels/partials.py`
TALL_MERGE_COST = 0.25  # its rows merge side by side, as quickly as four do in one program


@dataclass(frozen=True)
class Config:
    """The part of `split_k.Config` that a merge depends on."""

    out: Layout
    kv_heads: int
    group: int
    many_tiles: bool
    block_m: int
    scan: int
    merge_parts: int
    partial_width: int
    overlaps: bool
    packed: bool


def is_possible(problem: Problem) -> bool:
    """A second launch is only quick if it can start before the first one ends."""
    if problem.is_step or is_traced(problem.tensors.q):
        return False
    return layouts.overlaps_launches(problem) or interpreting()


def suits(dealing: Dealing, programs: int, all_tiles: int, rows: int) -> bool:
    """If the batch is even. Where programs straddle tiles, other work hides a low tile's merge."""
    if dealing.splits or dealing.even_splits > 1:
        return dealing.splits != 1
    straddles = all_tiles % programs > 0 and not EVEN_FILL * programs <= all_tiles < programs
    return straddles and rows > FEW_ROWS


def pays(rows: int, keys: int, device: torch.device) -> bool:
    """It costs the host more than it saves the GPU, except in a graph or with much to merge."""
    if rows > FEW_ROWS and keys >= MANY_KEYS:
        return True
    return device.type == "cuda" and private.is_capturing()


def most_splits(rows: int) -> int:
    """Past these, one launch merges in teams. Tall tiles with so many always take two launches."""
    return MOST_SPLITS if rows <= FEW_ROWS else 2**30


def plan(problem: Problem, attend: Launch, arguments: dict[str, Any], rows: int) -> Launch:
    """It follows `attend`, which has these `arguments`."""
    from heedful._backends.common.kernels.split_merge import merge_splits

    shared = {x: attend.kernel.operands[x] for x in ("out", "lse", "partials", "store")}
    config = Config(*(getattr(arguments["CONFIG"], field.name) for field in fields(Config)))
    team = min(power_of_two_from(rows, 1), MOST_TEAM)
    own = {"scalars": arguments["scalars"], "most_left": most_splits(rows)}
    # With no limit given, ptxas spares registers by waiting for a few loads at a time.
    options = layouts.launch_options(problem, 1) | {"num_stages": 1, "maxnreg": 255}
    kernel = Kernel(merge_splits, shared | {"sinks": FACTORS})
    constants = {"CONFIG": config, "TEAM": team}
    return Launch(kernel, problem.device, attend.programs * team, own | constants, options)
