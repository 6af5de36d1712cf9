"""Check attention against float64 and time it beside PyTorch's."""

import argparse
import contextlib
import difflib
import re
from dataclasses import replace
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import track

from heedful._bench.config import DTYPES, Config, provider_name, read_config
from heedful._bench.recording import Journal, describe_setting, key_of, measurements
from heedful._bench.run import Job, Outcome
from heedful._bench.suites import SUITES
from heedful._bench.worker import Worker
from heedful._cli.bench_tables import make_table
from heedful._cli.terminal import make_console, positive_integer, positive_number, printable, warn
from heedful._dispatch import BACKENDS
from heedful._results import records, spreadsheet
from heedful._results.files import InputError, check_writable

ROUNDS = 7
RECORDED_ROUNDS = 15  # enough for a rank test to single out one case among thousands

Schedule = list[tuple[str, list[Job]]]  # by table


def add_command(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "suite", nargs="?", metavar="SUITE | CONFIG",
        help=f"{', '.join(SUITES)}, or a YAML or JSON file; default: every suite",
    )  # fmt: skip
    add("--out", type=Path, metavar="FILE", help="write the results here, as JSON")
    add("--csv", type=Path, metavar="FILE", help="write a summary of them here")
    add(
        "--provider", action="append", metavar="NAME",
        help="a built-in one or module:function; repeat it; the first is set against the rest",
    )  # fmt: skip
    add("--filter", metavar="REGEX", help="keep the cases whose line in --dry-run matches")
    add("--dry-run", action="store_true", help="list the cases and their count")
    add("--backend", choices=BACKENDS, help="default: the best for each case")
    add(
        "--dtype", choices=DTYPES,
        help="default: bfloat16 on a GPU that has it, float16 on others, float32 on the CPU",
    )  # fmt: skip
    add(
        "--rounds", type=positive_integer, metavar="N",
        help=f"samples of each time; default: {ROUNDS}, or {RECORDED_ROUNDS} if they are written",
    )  # fmt: skip
    add(
        "--timeout", type=positive_number, default=600.0, metavar="SECONDS",
        help="after so long in one step of one case, a provider has hung; default: 600",
    )  # fmt: skip
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    device = device_for(arguments.backend)
    config = _choose_config(arguments, device)
    out, csv = (
        given or (Path(named) if named else None)
        for given, named in ((arguments.out, config.out), (arguments.csv, config.csv))
    )
    rounds = arguments.rounds or (RECORDED_ROUNDS if out else ROUNDS)
    schedule = _schedule(arguments, config, device, rounds)
    jobs = [job for _, table in schedule for job in table]
    if arguments.dry_run:
        print(*map(_line, jobs), _count(jobs), sep="\n")
        return 0
    for path in filter(None, (out, csv)):
        check_writable(path)
    if out and csv and out.resolve() == csv.resolve():
        raise InputError(f"{out}: cannot hold both the results and their CSV")

    console = make_console()
    needs_rates = bool(out) or any(job.case.decoding for job in jobs)
    setting = describe_setting(device, getattr(torch, config.dtype), needs_rates, arguments.backend)
    setting = replace(setting, name=config.name or setting.name)
    console.print(f"{setting.device}; torch {torch.__version__}; {config.dtype}; {_count(jobs)}")
    if setting.copy_rate:
        console.print(f"A large copy reads and writes {setting.copy_rate / 1e9:,.0f} GB/s.")
    journal = Journal(kept, setting) if (kept := out or csv) else None
    if journal and (done := sum(journal.find(job) is not None for job in jobs)):
        console.print(f"Resuming from {journal.path}, which holds {done:,} of {len(jobs):,}.")
    rows = _run_tables(schedule, journal, arguments.timeout, console, setting.copy_rate)

    found = [x for row in rows for x in measurements(*row, setting)]
    if out:
        records.write(out, found)
    if csv:
        spreadsheet.write(csv, found)
    if journal:
        journal.path.unlink()
    return int(any(x[job.providers[0]].status in ("wrong", "failed") for job, x in rows))


def device_for(backend: str | None) -> torch.device:
    """Where the cases' tensors lie."""
    return torch.device("cuda" if torch.cuda.is_available() and backend != "vulkan" else "cpu")


def _choose_config(arguments: argparse.Namespace, device: torch.device) -> Config:
    name, on_gpu = arguments.suite, device.type == "cuda"
    if name is not None and name not in SUITES:
        if not Path(name).exists():
            nearest = difflib.get_close_matches(name, SUITES, 1, 0)[0]
            raise InputError(f"{name}: no such file or suite; the nearest suite is {nearest}")
        return read_config(Path(name), arguments.dtype, warn)
    sections = [x for suite in ([name] if name else SUITES) for x in SUITES[suite]]
    dtype = "float32"
    if on_gpu:
        dtype = "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    else:
        cause = "with tensors on the CPU" if arguments.backend == "vulkan" else "with no GPU"
        warn(f"{cause}, the suites' larger cases are scaled down")
        sections = [replace(x, cases=[case.reduced() for case in x.cases]) for x in sections]
    return Config(sections, arguments.dtype or dtype, None, None, None)


def _schedule(
    arguments: argparse.Namespace, config: Config, device: torch.device, rounds: int
) -> Schedule:
    try:
        chosen = tuple(dict.fromkeys(map(provider_name, arguments.provider or ())))
    except ValueError as error:
        raise InputError(f"--provider: {error}") from error
    try:
        wanted = re.compile(arguments.filter or "")
    except re.error as error:
        raise InputError(f"--filter: {error}") from error
    schedule, seen = [], set()
    for section in config.sections:
        peers = section.gpu_peers if device.type == "cuda" else section.cpu_peers
        providers = chosen or tuple(dict.fromkeys(("heedful", *peers)))
        jobs = []
        for case in section.cases:
            job = Job(case, providers, device.type, config.dtype, arguments.backend, rounds)
            if wanted.search(_line(job)) and job not in seen:
                seen.add(job)
                jobs.append(job)
        schedule += [(section.title, jobs)] if jobs else []
    if not schedule:
        raise InputError(f"--filter: {arguments.filter!r} matches no case; --dry-run lists them")
    return schedule


def _line(job: Job) -> str:
    key = key_of(job, "")
    return f"{job.latency.split()[0]} {key.variant} {key.shape}"


def _count(jobs: list[Job]) -> str:
    backward = sum(job.case.backward for job in jobs)
    forward = len(jobs) - backward
    return f"{forward:,} case{'s' * (forward != 1)}" + f", and {backward:,} backward" * bool(
        backward
    )


def _run_tables(
    schedule: Schedule, journal: Journal | None, patience: float, console: Console,
    copied: float | None,
) -> list[tuple[Job, Outcome]]:  # fmt: skip
    finished = []
    with contextlib.closing(Worker(patience)) as worker:
        for title, jobs in schedule:
            rows = []
            for job in track(jobs, title, console=Console(stderr=True), transient=True):
                if (outcome := journal.find(job) if journal else None) is None:
                    outcome = worker.run(job)
                    if journal:
                        journal.add(job, outcome)
                rows.append((job, outcome))
            console.print(make_table(title, rows, copied if jobs[0].case.decoding else None))
            for job, outcome in rows:
                for name, x in outcome.items():
                    if x.status != "ok":
                        where = f"{name} on {job.case.shape}, {job.case.variant}"
                        console.print(printable(f"{where}: {x.status}: {x.reason}"))
            finished += rows
    return finished
