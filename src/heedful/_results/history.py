"""Finding what changed in a sequence of runs: levels of latency, and versions."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy.ndimage import median_filter
from scipy.stats import norm

SHORTEST_LEVEL = 3  # runs
SMALLEST_STEP = math.log(1.05)
LEAST_NOISE = 0.015  # a few runs can agree by luck
# The median gap between neighbours, in standard deviations of normal noise.
_MEDIAN_GAP = math.sqrt(2) * float(norm.ppf(0.75))


class Step(NamedTuple):
    position: int  # of the first latency at the new level
    before: float
    after: float


def find_steps(latencies: Sequence[float]) -> list[Step]:
    """Lasting changes of level in positive latencies."""
    if len(latencies) < 2 * SHORTEST_LEVEL:
        return []
    logs = np.log(latencies)
    noise = max(float(np.median(np.abs(np.diff(logs)))) / _MEDIAN_GAP, LEAST_NOISE)
    edges = _partition(_without_outliers(logs, noise), 4 * noise**2 * math.log(len(logs)))
    levels = [float(np.median(logs[start:end])) for start, end in pairwise(edges)]
    while len(levels) > 1:
        changes = np.abs(np.diff(levels))
        weakest = int(np.argmin(changes))
        if changes[weakest] >= SMALLEST_STEP:
            break
        del edges[weakest + 1]
        merged = logs[edges[weakest] : edges[weakest + 1]]
        levels[weakest : weakest + 2] = [float(np.median(merged))]
    return [
        Step(edge, math.exp(before), math.exp(after))
        for edge, (before, after) in zip(edges[1:-1], pairwise(levels), strict=True)
    ]


def _without_outliers(logs: NDArray[np.float64], noise: float) -> NDArray[np.float64]:
    """A running median keeps steps sharp, and drops what is too short to be a level."""
    typical = median_filter(logs, size=2 * SHORTEST_LEVEL - 1, mode="reflect")
    # Reflection counts the ends twice, so that two outliers there would pass for a level.
    typical[:SHORTEST_LEVEL] = typical[SHORTEST_LEVEL - 1]
    typical[-SHORTEST_LEVEL:] = typical[-SHORTEST_LEVEL]
    # Next to a step, a value may belong to either level.
    nearby = sliding_window_view(np.pad(typical, 1, mode="edge"), 3)
    return np.where(np.abs(logs[:, None] - nearby).min(axis=1) > 3 * noise, typical, logs)


def _partition(values: NDArray[np.float64], penalty: float) -> list[int]:
    """The edges of the levels with the least squared error, where each level costs `penalty`."""
    sums = np.concatenate([[0], np.cumsum(values - values.mean())])
    costs = np.full(len(sums), np.inf)
    costs[0] = 0
    best_starts = [0] * len(sums)
    for end in range(SHORTEST_LEVEL, len(sums)):
        starts = np.arange(end - SHORTEST_LEVEL + 1)
        # The sum of squares is the same for every partition, so it is left out.
        options = costs[starts] - (sums[end] - sums[starts]) ** 2 / (end - starts)
        best_starts[end] = int(options.argmin())
        costs[end] = options[best_starts[end]] + penalty
    edges = [len(values)]
    while edges[-1]:
        edges.append(best_starts[edges[-1]])
    return edges[::-1]


def version_changes(runs: Iterable[Mapping[str, str]]) -> Iterator[list[str]]:
    """For each run, the versions that differ from the last ones known."""
    known: dict[str, str] = {}
    for versions in runs:
        stated = {name: version for name, version in versions.items() if version}
        yield [
            f"{name} {known[name]} → {version}"
            for name, version in stated.items()
            if known.get(name, version) != version
        ]
        known |= stated
