"""The tile sizes that the portable forward and backward kernels may take."""

from dataclasses import dataclass, replace

from heedful._backends.common.mask_summary import MOST_TILE_ENTRIES
from heedful._runtime.choosing import AmdKnobs, vendor_values
from heedful._runtime.gpu import Gpu, gpu_of
from heedful._runtime.tuning.space import Space, doublings
from heedful._spec.problem import Problem

MOST_SUMS = 256  # of a thread: past this they spill


@dataclass(frozen=True)
class Config(AmdKnobs):
    block_m: int
    block_n: int
    warps: int
    stages: int

    @property
    def constants(self) -> dict[str, int]:
        return {"BLOCK_M": self.block_m, "BLOCK_N": self.block_n}

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages, **self.amd_options}


_SMALLER = [
    Config(128, 64, 8, 2),
    Config(64, 64, 4, 2),
    Config(64, 32, 4, 2),
    Config(32, 32, 4, 2),
    Config(32, 16, 2, 2),
]
_SEEDS = {
    "nvidia": [Config(128, 128, 8, 3), Config(128, 64, 8, 3), Config(64, 128, 4, 3)],
    "amd": [
        Config(128, 64, 4, 1, waves_per_eu=2),
        Config(64, 64, 4, 1, matrix_instr_nonkdim=16),
        Config(256, 64, 8, 1, waves_per_eu=2),
    ],
}


def space_around(
    problem: Problem, best: Config, held_width: int, walked_width: int, summed_width: int
) -> Space[Config]:
    """Lengths play no part, so a new one compiles nothing."""
    gpu = gpu_of(problem)
    smaller = [x for x in _SMALLER if x.block_m <= best.block_m and x.block_n <= best.block_n]
    smaller = [replace(x, stages=min(x.stages, best.stages)) for x in smaller]

    def may_fit(config: Config) -> bool:
        buffers = max(config.stages - 1, 1) * config.block_n * walked_width
        # AMD's compiler keeps the held tile in registers.
        held = 0 if gpu.vendor == "amd" else config.block_m * held_width
        return (held + buffers) * problem.dtype.itemsize <= gpu.shared_bytes

    def allows(config: Config) -> bool:
        entries = config.block_m * config.block_n
        summarisable = problem.tensors.mask is None or entries <= MOST_TILE_ENTRIES
        return summarisable and can_share(gpu, config.block_m, config.block_n, config.warps)

    def is_promising(config: Config) -> bool:
        sums = config.block_m * (summed_width + config.block_n) // (config.warps * gpu.wave)
        return may_fit(config) and sums <= MOST_SUMS and config.block_m >= min(best.block_m, 16)

    values = {"block_m": doublings(8, 256), "block_n": doublings(16, 128), "stages": (1, 2, 3, 4)}
    values |= vendor_values(gpu, has_products=True)
    seeds = [{name: getattr(x, name) for name in values} for x in _SEEDS.get(gpu.vendor, ())]
    smallest = Config(min(best.block_m, 16), 16, 4 if can_share(gpu, 16, 16, 4) else 1, 1)
    defaults = list(dict.fromkeys([*filter(may_fit, [best, *smaller]), smallest]))
    return Space(defaults, values, seeds, allows, is_promising)


def can_share(gpu: Gpu, rows: int, keys: int, warps: int) -> bool:
    """Triton 3.6 cannot share a 16 by 16 product between waves of 64 threads."""
    return gpu.wave < 64 or rows * keys > 256 or warps == 1
