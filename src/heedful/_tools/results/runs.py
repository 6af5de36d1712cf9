"""From a folder of result files to each device's runs, in the order of their commits."""

import os
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, NoReturn

from heedful._tools.results import commits, records
from heedful._tools.results.comparison import pool
from heedful._tools.results.files import InputError
from heedful._tools.results.records import Key, Measurement, Setting

MOST_FILES = 5000
MOST_BYTES = 2**30
PASSES = {"forward latency": "forward", "backward latency": "backward", "training latency": "both"}


class Result(NamedTuple):
    outcome: float | tuple[str, str]  # a median latency, or a status and its reason
    flops: float | None
    bytes: float | None


@dataclass
class Run:
    files: list[str]
    setting: Setting
    results: dict[Key, Result]

    @property
    def commit(self) -> str:
        return self.setting.commit.removesuffix("-dirty")


def read_runs(folder: Path) -> list[list[Run]]:
    """Each device's. The device that was measured last comes first."""
    runs = [run for path in result_files(folder) for run in _read_file(path, folder)]
    if not runs:
        raise InputError(f"{folder}: no file holds a forward or backward latency")
    runs.sort(key=_time_order)
    ranks = _rank_commits(runs, folder)
    by_device: dict[str, list[Run]] = {run.setting.device: [] for run in reversed(runs)}
    for run in _join_suites(runs):
        run.setting = replace(run.setting, commit_rank=ranks.get(run.commit))
        by_device[run.setting.device].append(run)
    return [_in_commit_order(x) for x in by_device.values()]


def result_files(folder: Path) -> list[Path]:
    """Checks the limits before anything is read."""

    def refuse(error: OSError) -> NoReturn:
        raise InputError(f"{error.filename}: {error.strerror}") from error

    paths, size = [], 0
    for parent, _, names in os.walk(folder, onerror=refuse):
        # macOS keeps a file's attributes in `._NAME`, and Emacs its lock in `.#NAME`.
        wanted = (x for x in names if x.lower().endswith(".json") and x[:2] not in ("._", ".#"))
        for path in (Path(parent, name) for name in wanted):
            if not os.path.isfile(path):
                raise InputError(f"{path}: expected a regular file")
            paths.append(path)
            size += path.stat().st_size
            if len(paths) > MOST_FILES or size > MOST_BYTES:
                limit = f"{MOST_FILES} result files or {MOST_BYTES // 2**30} GiB"
                raise InputError(f"{folder}: holds more than the limit of {limit}")
    if not paths:
        raise InputError(f"{folder}: holds no result files (*.json)")
    return sorted(paths)


def rounded(value: float) -> float:
    return float(f"{value:.5g}")


def _read_file(path: Path, folder: Path) -> Iterator[Run]:
    """One run, unless the file mixes devices."""
    by_device = defaultdict(list)
    for x in records.read(path):
        if x.key.metric in PASSES:
            by_device[x.setting.device].append(x)
    for found in by_device.values():
        results = {key: _summarize(x) for key, x in pool(found).items()}
        yield Run([path.relative_to(folder).as_posix()], found[0].setting, results)


def _summarize(x: Measurement) -> Result:
    if x.status != "ok":
        return Result((x.status, x.reason), x.flops, x.bytes)
    median = rounded(statistics.median(x.samples))
    return Result(median or ("failed", "a latency of zero"), x.flops, x.bytes)


def _time_order(run: Run) -> tuple[int, str]:
    """By time, then by name, where run2 comes before run10."""
    return run.setting.timestamp, re.sub("[0-9]+", lambda x: x[0].zfill(20), run.files[0])


def _rank_commits(runs: Sequence[Run], folder: Path) -> dict[str, commits.Rank]:
    """As the files record it, or else as a repository at hand knows it."""
    ranks = {x.commit: x.setting.commit_rank for x in runs if x.commit and x.setting.commit_rank}
    for repository in (folder, Path()):
        if unknown := {x.commit for x in runs} - ranks.keys():
            ranks = commits.ranks(unknown, repository) | ranks
    return ranks


def _in_commit_order(runs: Sequence[Run]) -> list[Run]:
    """`runs` are in order of time. A commit with no rank stands where it was first measured."""
    firsts: dict[str, tuple[commits.Rank, int]] = {}
    places = []
    for number, run in enumerate(runs):
        place = run.setting.commit_rank or (run.setting.timestamp, 0), number
        places.append((firsts.setdefault(run.commit, place) if run.commit else place, number))
    return [runs[number] for _, number in sorted(places)]


def _join_suites(runs: Sequence[Run]) -> list[Run]:
    """A file adds its cases to the last run of the same code, unless it repeats that run."""
    joined: list[Run] = []
    latest: dict[object, Run] = {}
    for run in runs:
        code = run.setting.device, run.setting.commit, frozenset(run.setting.versions.items())
        if run.commit and code in latest and not _repeats(run, latest[code]):
            _add(latest[code], run)
        else:
            joined.append(run)
            latest[code] = run
    return joined


def _repeats(run: Run, earlier: Run) -> bool:
    """Suites share a few cases. In a dirty tree, the files may be from before and after an edit."""
    shared = len(run.results.keys() & earlier.results.keys())
    fewer = min(len(run.results), len(earlier.results))
    return 2 * shared > fewer if run.setting.commit.endswith("-dirty") else shared == fewer


def _add(run: Run, more: Run) -> None:
    """Of a case that both have, the later result stands, unless the earlier is broken."""
    broken = {
        key: x
        for key, x in run.results.items()
        if isinstance(x.outcome, tuple) and x.outcome[0] != "unsupported"
    }
    run.files += more.files
    run.results |= more.results | broken
