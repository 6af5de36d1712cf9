"""Turning a folder of result files into one page. See docs/dashboard.md."""

import json
import os
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path
from string import Template
from typing import Any, NamedTuple, NoReturn

from plotly.offline import get_plotlyjs

from heedful._results import history, records
from heedful._results.comparison import pool
from heedful._results.files import InputError
from heedful._results.records import Key, Measurement, Setting

MOST_FILES = 5000
MOST_BYTES = 2**30
PASSES = {"forward latency": "forward", "backward latency": "backward"}
SCRIPTS = ("data", "view", "elements", "plots", "speedup", "throughput", "history", "main")


class Result(NamedTuple):
    outcome: float | tuple[str, str]  # a median latency, or a status and its reason
    flops: float | None
    bytes: float | None


class Run(NamedTuple):
    file: str
    setting: Setting
    results: dict[Key, Result]


def build_page(folder: Path) -> str:
    runs = [run for path in _result_files(folder) for run in _read_runs(path, folder)]
    if not runs:
        raise InputError(f"{folder}: no file holds a forward or backward latency")
    by_device = defaultdict(list)
    for run in sorted(runs, key=_run_order):
        by_device[run.setting.device].append(run)
    # The page opens on the first device, which is the one measured last.
    newest_first = sorted(by_device.values(), key=lambda x: _run_order(x[-1]), reverse=True)
    data = json.dumps([_describe_device(x) for x in newest_first], separators=(",", ":"))
    return Template(_page_file("index.html")).substitute(
        style=_page_file("style.css"),
        data=data.replace("<", "\\u003c"),  # no name can end the script element
        plotly=get_plotlyjs(),
        script="\n".join(_page_file(f"{name}.js") for name in SCRIPTS),
    )


def _page_file(name: str) -> str:
    return (resources.files("heedful._results") / "page" / name).read_text("utf-8")


def _result_files(folder: Path) -> list[Path]:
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


def _read_runs(path: Path, folder: Path) -> Iterator[Run]:
    """One run, unless the file mixes devices."""
    by_device = defaultdict(list)
    for x in records.read(path):
        if x.key.metric in PASSES:
            by_device[x.setting.device].append(x)
    for found in by_device.values():
        results = {key: _summarize(x) for key, x in pool(found).items()}
        yield Run(path.relative_to(folder).as_posix(), found[0].setting, results)


def _summarize(x: Measurement) -> Result:
    if x.status != "ok":
        return Result((x.status, x.reason), x.flops, x.bytes)
    median = _rounded(statistics.median(x.samples))
    return Result(median or ("failed", "a latency of zero"), x.flops, x.bytes)


def _rounded(value: float) -> float:
    return float(f"{value:.5g}")


def _run_order(run: Run) -> tuple[int, str]:
    """By time, then by name, where run2 comes before run10."""
    return run.setting.timestamp, re.sub("[0-9]+", lambda x: x[0].zfill(20), run.file)


def _describe_device(runs: Sequence[Run]) -> dict[str, Any]:
    by_key: dict[Key, dict[int, Result]] = defaultdict(dict)
    for number, run in enumerate(runs):
        for key, result in run.results.items():
            by_key[key][number] = result
    changes = history.version_changes(run.setting.versions for run in runs)
    return {
        "name": runs[0].setting.device,
        "runs": [_describe_run(*pair) for pair in zip(runs, changes, strict=True)],
        "series": [_describe_series(key, results) for key, results in by_key.items()],
    }


def _describe_run(run: Run, version_changes: list[str]) -> dict[str, Any]:
    setting = run.setting
    return {
        "file": run.file,
        "commit": setting.commit,
        "branch": setting.branch,
        "timestamp": setting.timestamp,
        "versions": [f"{name} {version}" for name, version in setting.versions.items() if version],
        "versionChanges": version_changes,
        "copyRate": setting.copy_rate,
        "productRate": setting.product_rate,
    }


def _describe_series(key: Key, results: dict[int, Result]) -> dict[str, Any]:
    timed = {run: x.outcome for run, x in results.items() if isinstance(x.outcome, float)}
    timed_runs = list(timed)
    work: list[dict[str, float | None]] = []  # listed only where it changes
    for run, x in results.items():
        if not work or (work[-1]["flops"], work[-1]["bytes"]) != (x.flops, x.bytes):
            work.append({"since": run, "flops": x.flops, "bytes": x.bytes})
    return {
        "provider": key.provider,
        "variant": key.variant,
        "shape": key.shape,
        "dtype": key.dtype,
        "pass": PASSES[key.metric],
        "runs": list(results),
        "outcomes": [x.outcome for x in results.values()],
        "work": work,
        "steps": [
            {
                "run": timed_runs[x.position],
                "before": _rounded(x.before),
                "after": _rounded(x.after),
            }
            for x in history.find_steps(list(timed.values()))
        ],
    }
