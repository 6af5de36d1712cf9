"""How the pointwise and row-wise kernels share rows among programs."""

from dataclasses import dataclass

from heedful._backends.choosing import AmdKnobs, vendor_values
from heedful._backends.gpu import Gpu
from heedful._tuning.space import Space, doublings

MOST_ROWS = 512
MOST_ENTRIES = 128  # of a thread


@dataclass(frozen=True)
class Config(AmdKnobs):
    rows: int
    warps: int
    columns: int  # at a time: a kernel loops over a row that is wider

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, **self.amd_options}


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
