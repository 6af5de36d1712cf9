"""Check attention against float64 and time it beside PyTorch's."""

import argparse
import contextlib
import itertools
from dataclasses import replace
from pathlib import Path

import torch
from rich.console import Console

from heedful._tools.bench.recording import Journal, describe_setting, measurements
from heedful._tools.bench.run import Job, Outcome
from heedful._tools.bench.runner import Runner, compile_all
from heedful._tools.bench.sources import fingerprint, module_files
from heedful._tools.bench.suites import SUITES
from heedful._tools.cli.bench_tables import make_summary, make_table
from heedful._tools.cli.bench_targets import describe_target
from heedful._tools.cli.jobs import (
    Schedule,
    add_case_arguments,
    choose_config,
    device_for,
    line_of,
    make_schedule,
)
from heedful._tools.cli.terminal import (
    make_console,
    positive_integer,
    positive_number,
    print_whole,
    printable,
    working_on,
)
from heedful._tools.results import records, spreadsheet
from heedful._tools.results.files import InputError, check_output

ROUNDS = 7
RECORDED_ROUNDS = 15  # enough for a rank test to single out one case among thousands


def add_command(parser: argparse.ArgumentParser) -> None:
    add_case_arguments(parser)
    add = parser.add_argument
    add("--out", type=Path, metavar="FILE", help="write the results here, as JSON")
    add("--csv", type=Path, metavar="FILE", help="write a summary of them here")
    add(
        "--provider", action="append", metavar="NAME",
        help="a built-in one or module:function; repeat it; the first is set against the rest",
    )  # fmt: skip
    add("--dry-run", action="store_true", help="list the cases and their count")
    add(
        "--rounds", type=positive_integer, metavar="N",
        help=f"samples of each time; default: {ROUNDS}, or {RECORDED_ROUNDS} if they are written",
    )  # fmt: skip
    add(
        "--timeout", type=positive_number, default=600.0, metavar="SECONDS",
        help="after so long in one step of one case, a provider has hung; default: 600",
    )  # fmt: skip
    add(
        "--jobs", type=positive_integer, metavar="N",
        help="first compile every case in so many processes, which share the GPU's memory",
    )  # fmt: skip
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    device = device_for(arguments.backend)
    config = choose_config(arguments, device, scaled_down=device.type != "cuda")
    out, csv = (
        given or (Path(named) if named else None)
        for given, named in ((arguments.out, config.out), (arguments.csv, config.csv))
    )
    rounds = arguments.rounds or (RECORDED_ROUNDS if out else ROUNDS)
    schedule = make_schedule(arguments, config, device, rounds)
    jobs = [job for _, table in schedule for job in table]
    if arguments.dry_run:
        print(*map(line_of, jobs), _count(jobs), sep="\n")
        return 0
    providers = {name for job in jobs for name in job.providers}
    partial = Path(f"{out or csv}.partial") if out or csv else None
    outputs = [x for x in (out, csv, partial) if x]
    for path in outputs:
        check_output(path, [*filter(None, [config.path]), *module_files(providers)])
    if len({x.resolve() for x in outputs}) < len(outputs):
        raise InputError(f"{csv}: cannot hold both the results and their CSV")

    console = make_console()
    needs_rates = bool(out) or any(table[0].case.decoding for _, table in schedule)
    setting = describe_setting(device, getattr(torch, config.dtype), needs_rates, arguments.backend)
    setting = replace(setting, name=config.name or setting.name)
    console.print(f"{setting.device}; torch {torch.__version__}; {config.dtype}; {_count(jobs)}")
    if setting.copy_rate:
        console.print(f"A large copy reads and writes {setting.copy_rate / 1e9:,.0f} GB/s.")
    journal = Journal(partial, setting, fingerprint(providers)) if partial else None
    if journal and (done := sum(journal.find(job) is not None for job in jobs)):
        console.print(f"Resuming from {partial}, which holds {done:,} of {len(jobs):,}.")
    elif journal and not journal.is_empty:
        console.print(f"Measuring again: the code or the cases have changed since {partial}.")
    if arguments.jobs:
        waiting = [job for job in jobs if not (journal and journal.find(job))]
        with working_on(f"compiling in {arguments.jobs} processes"):
            compile_all(waiting, arguments.jobs, arguments.timeout)
    with contextlib.closing(Runner(arguments.timeout)) as runner:
        rows = _run_tables(schedule, runner, journal, console, setting.copy_rate)

    found = [x for row in rows for x in measurements(*row, setting)]
    if out:
        records.write(out, found)
    if csv:
        spreadsheet.write(csv, found)
    if journal:
        journal.path.unlink()
    if arguments.suite == "quick":
        console.print(f"The full suites take minutes: {', '.join(SUITES)}.")
        console.print('Run one with `make bench ARGS="prefill"`, or all with `heedful bench`.')
    return int(any(x[job.providers[0]].status in ("wrong", "failed") for job, x in rows))


def _count(jobs: list[Job]) -> str:
    backward = sum(job.case.backward for job in jobs)
    forward = len(jobs) - backward
    return f"{forward:,} case{'s' * (forward != 1)}" + f", and {backward:,} backward" * bool(
        backward
    )


def _run_tables(
    schedule: Schedule, runner: Runner, journal: Journal | None, console: Console,
    copied: float | None,
) -> list[tuple[Job, Outcome]]:  # fmt: skip
    finished, numbers, total = [], itertools.count(1), sum(len(jobs) for _, jobs in schedule)
    for section, jobs in schedule:
        rows = []
        for job in jobs:
            number = next(numbers)
            if (outcome := journal.find(job) if journal else None) is None:
                with working_on(f"[{number}/{total}] {line_of(job)}"):
                    outcome = runner.run(job)
                if journal:
                    journal.add(job, outcome)
            rows.append((job, outcome))
        rate = copied if jobs[0].case.decoding else None
        if section.by_kind and len(jobs[0].providers) > 1:
            print_whole(console, make_summary(section.title, rows))
        else:
            print_whole(console, make_table(section.title, rows, rate))
        for target in section.targets if jobs[0].device == "cuda" else ():
            if "heedful" in jobs[0].providers and (line := describe_target(target, rows)):
                console.print(line)
        for job, outcome in rows:
            for name, x in outcome.items():
                if note := x.reason if x.status == "ok" else f"{x.status}: {x.reason}":
                    where = f"{name} on {job.case.shape}, {job.case.variant}"
                    console.print(printable(f"{where}: {note}"))
        finished += rows
    return finished
