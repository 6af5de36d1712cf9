"""Turning a folder of result files into one page. See docs/results.md."""

import json
from collections import defaultdict
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from string import Template
from typing import Any

from plotly.offline import get_plotlyjs

from heedful._tools.results import history
from heedful._tools.results.records import Key
from heedful._tools.results.runs import PASSES, Result, Run, read_runs, rounded

SCRIPTS = (
    "data", "view", "elements", "plots", "speedup", "throughput", "history", "focus", "main",
)  # fmt: skip


def build_page(folder: Path) -> str:
    data = json.dumps([_describe_device(x) for x in read_runs(folder)], separators=(",", ":"))
    return Template(_page_file("index.html")).substitute(
        style=_page_file("style.css"),
        data=data.replace("<", "\\u003c"),  # no name can end the script element
        plotly=get_plotlyjs(),
        script="\n".join(_page_file(f"{name}.js") for name in SCRIPTS),
    )


def _page_file(name: str) -> str:
    return (resources.files("heedful._tools.results") / "page" / name).read_text("utf-8")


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
        "files": run.files,
        "commit": setting.commit,
        "isPlaced": setting.commit_rank is not None,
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
                "before": rounded(x.before),
                "after": rounded(x.after),
                "isConfirmed": x.is_confirmed,
            }
            for x in history.find_steps(list(timed.values()))
        ],
    }
