"""Tile sizes for the portable kernels, and stepping down until one fits in shared memory."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from heedful._backends.gpu import gpu_of
from heedful._backends.launcher import DoesNotFitError
from heedful._core.problem import Problem

T = TypeVar("T")


@dataclass(frozen=True)
class Config:
    block_m: int
    block_n: int
    warps: int
    stages: int

    @property
    def constants(self) -> dict[str, int]:
        return {"BLOCK_M": self.block_m, "BLOCK_N": self.block_n}

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


_SMALLER = [
    Config(128, 64, 8, 2),
    Config(64, 64, 4, 2),
    Config(64, 32, 4, 2),
    Config(32, 32, 4, 2),
    Config(32, 16, 2, 2),
]


def ladder(problem: Problem, best: Config, held_width: int, walked_width: int) -> list[Config]:
    """The best first, then ever smaller. Lengths play no part, so a new one compiles nothing."""
    gpu = gpu_of(problem)
    smaller = [x for x in _SMALLER if x.block_m <= best.block_m and x.block_n <= best.block_n]
    # Triton 3.6 cannot share a 16 by 16 product between AMD waves.
    smallest = Config(16, 16, 1 if gpu.vendor == "amd" else 4, 1)

    def may_fit(config: Config) -> bool:
        buffers = max(config.stages - 1, 1) * config.block_n * walked_width
        return (config.block_m * held_width + buffers) * problem.dtype.itemsize <= gpu.shared_bytes

    return [*filter(may_fit, dict.fromkeys([best, *smaller])), smallest]


def first_that_fits(
    plan_with: Callable[[Any], Callable[..., T]], configs: list[Any]
) -> Callable[..., T]:
    """Only the compiler knows what fits in shared memory, so the first call may step down."""
    untried = [functools.partial(plan_with, config) for config in configs]
    current = untried.pop(0)()

    def run(*call: Any) -> T:
        nonlocal current
        while untried:
            try:
                result = current(*call)
            except DoesNotFitError:
                current = untried.pop(0)()
            else:
                untried.clear()  # they hold the problem's tensors
                return result
        return current(*call)

    return run
