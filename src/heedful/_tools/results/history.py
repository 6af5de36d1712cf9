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
    is_confirmed: bool  # the newest one or two runs may yet prove to be outliers


def find_steps(latencies: Sequence[float]) -> list[Step]:
    """Changes of level in positive latencies that last, or that have lasted to the newest run."""
    if len(latencies) <= SHORTEST_LEVEL:
        return []
    logs = np.log(latencies)
    noise = max(float(np.median(np.abs(np.diff(logs)))) / _MEDIAN_GAP, LEAST_NOISE)
    edges = _partition(_without_outliers(logs, noise), 4 * noise**2 * math.log(len(logs)))
    levels = [float(np.median(logs[start:end])) for start, end in pairwise(edges)]
    while (weakest := _weakest_step(edges, levels, noise)) is not None:
        del edges[weakest + 1]
        merged = logs[edges[weakest] : edges[weakest + 1]]
        levels[weakest : weakest + 2] = [float(np.median(merged))]
    return [
        Step(edge, math.exp(before), math.exp(after), len(logs) - edge >= SHORTEST_LEVEL)
        for edge, (before, after) in zip(edges[1:-1], pairwise(levels), strict=True)
    ]


def _weakest_step(edges: list[int], levels: list[float], noise: float) -> int | None:
    """Among those that are too small, or that begin or end a blip."""
    changes, lengths = np.diff(levels), np.diff(edges)
    weak = set()
    for n, change in enumerate(changes):
        shorter = min(lengths[n], lengths[n + 1])
        by_chance = 4 * noise / math.sqrt(shorter) if shorter < SHORTEST_LEVEL else 0
        if abs(change) < max(SMALLEST_STEP, by_chance):
            weak.add(n)
        # A short level counts only as a stair between the two beside it.
        if lengths[n] < SHORTEST_LEVEL and (n == 0 or changes[n - 1] * change < 0):
            weak |= {n, max(n - 1, 0)}
    return min(weak, key=lambda n: abs(changes[n]), default=None)


def _without_outliers(logs: NDArray[np.float64], noise: float) -> NDArray[np.float64]:
    """A running median keeps steps sharp, and drops what is too short to be a level."""
    typical = median_filter(logs, size=2 * SHORTEST_LEVEL - 1, mode="reflect")
    # Reflection counts the first runs twice, so that two outliers there would pass for a level.
    typical[: SHORTEST_LEVEL - 1] = typical[SHORTEST_LEVEL - 1]
    # Nothing speaks against the newest run, and only that one against the run before it.
    typical[-2:] = np.median([typical[-3], *logs[-2:]]), logs[-1]
    # Next to a step, a value may belong to either level.
    nearby = sliding_window_view(np.pad(typical, 1, mode="edge"), 3)
    return np.where(np.abs(logs[:, None] - nearby).min(axis=1) > 3 * noise, typical, logs)


def _partition(values: NDArray[np.float64], penalty: float) -> list[int]:
    """The edges of the levels with the least squared error, where each level costs `penalty`.

    A level may be of any length, since padding a short one would blame the run beside it.
    """
    sums = np.concatenate([[0], np.cumsum(values - values.mean())])
    costs = np.zeros(len(sums))
    best_starts = [0] * len(sums)
    for end in range(1, len(sums)):
        # The sum of squares is the same for every partition, so it is left out.
        options = costs[:end] - (sums[end] - sums[:end]) ** 2 / np.arange(end, 0, -1)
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
