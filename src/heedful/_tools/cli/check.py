"""Run inputs that have broken attention kernels through any function with SDPA's signature."""

import argparse
import collections
import contextlib
import json
import re
from pathlib import Path

import torch
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table

from heedful import __version__
from heedful._dispatch.choice import BACKENDS
from heedful._tools.bench.config import DTYPES
from heedful._tools.bench.sources import module_files
from heedful._tools.check.case import Case
from heedful._tools.check.judging import STATUSES, Trial, Verdict
from heedful._tools.check.running import CASES, Runner
from heedful._tools.check.targets import BUILT_IN, Target, find_target
from heedful._tools.cli.jobs import device_for, usual_dtype
from heedful._tools.cli.terminal import make_console, positive_number, printable
from heedful._tools.results.files import InputError, check_output, write_atomically

FORMAT = 1
Verdicts = dict[str, dict[Case, Verdict]]  # by the target's name


def add_command(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "targets", nargs="*", default=["heedful"], metavar="TARGET",
        help=f"module:function, or one of {', '.join(BUILT_IN)}; default: heedful",
    )  # fmt: skip
    add("--backend", choices=BACKENDS, help="the one that the target heedful must use")
    add("--device", help="cpu, cuda or cuda:N; default: the GPU, if there is one")
    add("--dtype", choices=DTYPES, help="default: float32 on the CPU, 16 bits on a GPU")
    add("--filter", default="", metavar="REGEX", help="keep the cases whose 'kind: name' matches")
    add(
        "--timeout", type=positive_number, default=300.0, metavar="SECONDS",
        help="after so long in one case, a target has hung; default: 300",
    )  # fmt: skip
    add("--json", type=Path, metavar="FILE", help="write the results here")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    targets = _choose_targets(arguments.targets, arguments.backend)
    cases = _choose_cases(arguments.filter)
    on_vulkan = BUILT_IN["heedful-vulkan"] in targets
    device = _choose_device(arguments.device or device_for("vulkan" if on_vulkan else None).type)
    dtype = arguments.dtype or usual_dtype(torch.device(device))
    if arguments.json:
        check_output(arguments.json, module_files(arguments.targets))
    verdicts = _judge_all(targets, cases, device, dtype, arguments.timeout)

    name = "CPU" if device == "cpu" else torch.cuda.get_device_name(device)
    console = make_console()
    console.print(f"{name}; torch {torch.__version__}; heedful {__version__}; {dtype}")
    console.print(_make_table(cases, verdicts))
    _explain(verdicts)
    if arguments.json:
        _write(arguments.json, name, dtype, verdicts)
    statuses = {x.status for column in verdicts.values() for x in column.values()}
    if not statuses & {"pass", "fail"}:
        raise InputError("nothing was checked: every case was unsupported or not run")
    return int("fail" in statuses)


def _choose_targets(names: list[str], backend: str | None) -> list[Target]:
    if backend and "heedful" not in names:
        raise InputError("--backend: it applies to the target heedful, which is not among these")
    targets = []
    for name in names:
        target = find_target(f"heedful-{backend}" if backend and name == "heedful" else name)
        if target is None:
            raise InputError(f"{name}: expected module:function, or one of {', '.join(BUILT_IN)}")
        targets.append(target)
    return list(dict.fromkeys(targets))


def _choose_cases(pattern: str) -> list[Case]:
    try:
        cases = [case for case in CASES if re.search(pattern, case.title)]
    except re.error as error:
        raise InputError(f"--filter: {error}") from error
    if not cases:
        kinds = ", ".join(dict.fromkeys(case.kind for case in CASES))
        raise InputError(f"--filter: {pattern!r} matches no case; the kinds are {kinds}")
    return cases


def _choose_device(name: str) -> str:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present = ["cpu", "cuda", *gpus] if gpus else ["cpu"]
    if name not in present:
        raise InputError(f"--device: expected {' or '.join(present)} here, found {name!r}")
    return name


def _judge_all(
    targets: list[Target], cases: list[Case], device: str, dtype: str, timeout: float
) -> Verdicts:
    verdicts: Verdicts = {}
    with contextlib.ExitStack() as stack:
        runners = [stack.enter_context(contextlib.closing(Runner(x, timeout))) for x in targets]
        for target, runner in zip(targets, runners, strict=True):
            if target.name not in BUILT_IN:
                runner.start()  # so that a wrong name does not end a long run
        for target, runner in zip(targets, runners, strict=True):
            stderr = Console(stderr=True)
            shown = track(
                cases, target.name, console=stderr, transient=True, disable=not stderr.is_terminal
            )
            verdicts[target.name] = {x: runner.run(Trial(x, target, device, dtype)) for x in shown}
            runner.close()
    return verdicts


def _make_table(cases: list[Case], verdicts: Verdicts) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in ("case", *verdicts):
        table.add_column(heading, overflow="fold")
    for case in cases:
        statuses = (column[case].status for column in verdicts.values())
        table.add_row(case.title, *("FAIL" if x == "fail" else x for x in statuses))
    return table


def _explain(verdicts: Verdicts) -> None:
    """With `print`, since a console would fold the lines that are to be pasted."""
    for name, column in verdicts.items():
        for case, x in column.items():
            if x.reproduction:
                print(printable(f"# {name} fails '{case.title}': {x.reason}"))
                print(x.reproduction, end="\n\n")
    for name, column in verdicts.items():
        counts = collections.Counter(x.status for x in column.values())
        print(f"{name}: {', '.join(f'{counts[x]} {x}' for x in STATUSES if counts[x])}")
        left_out = (x for x in column.values() if x.status not in ("pass", "fail"))
        for x, count in collections.Counter(left_out).items():
            print(printable(f"  {count} {x.status}: {x.reason}"))


def _write(path: Path, device: str, dtype: str, verdicts: Verdicts) -> None:
    results = [
        {
            "target": name, "kind": case.kind, "case": case.name, "dtype": case.dtype or dtype,
            "status": x.status, "reason": x.reason, "reproduction": x.reproduction,
        }
        for name, column in verdicts.items()
        for case, x in column.items()
    ]  # fmt: skip
    versions = {"heedful": __version__, "torch": torch.__version__}
    content = {"format": FORMAT, "device": device, "versions": versions, "results": results}
    write_atomically(path, json.dumps(content, indent=1) + "\n")
