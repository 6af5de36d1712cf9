"""Search for the kernels' quickest configs on this machine, and keep them."""

import argparse
import warnings

import torch

from heedful._api import explain
from heedful._bench.config import DTYPES
from heedful._bench.suites import SUITES
from heedful._cli.bench import _choose_config, _schedule
from heedful._cli.terminal import make_console, positive_integer, positive_number, warn
from heedful._dispatch import BACKENDS
from heedful._results.files import InputError
from heedful._search.cases import CaseTask
from heedful._search.search import BUDGET, MOST_JOBS
from heedful._search.showing import search_and_show


def add_command(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "suite", nargs="?", metavar="SUITE | CONFIG",
        help=f"{', '.join(SUITES)}, or a YAML or JSON file; default: every suite",
    )  # fmt: skip
    add(
        "--budget", type=positive_number, default=BUDGET, metavar="SECONDS",
        help=f"stop after so long; a later run goes on from there; default: {BUDGET:g}",
    )  # fmt: skip
    add("--again", action="store_true", help="also search for the calls that were tuned before")
    add("--filter", metavar="REGEX", help="keep the cases whose line in bench --dry-run matches")
    add("--backend", choices=BACKENDS, help="default: the best for each case")
    add("--dtype", choices=DTYPES, help="default: as in bench")
    add(
        "--jobs", type=positive_integer, metavar="N",
        help=f"processes that compile; default: one for each core, up to {MOST_JOBS}",
    )  # fmt: skip
    parser.set_defaults(run=_run, provider=None)


def _run(arguments: argparse.Namespace) -> int:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    probe = torch.zeros(1, 1, 1, 64, dtype=torch.float16, device=device)
    if (arguments.backend or explain(probe, probe, probe).backend) == "torch":
        raise InputError("the torch back end has nothing to tune; heedful doctor lists the others")
    config = _choose_config(arguments, device)
    tasks = [
        CaseTask(job.case, job.device, job.dtype, job.backend)
        for _, jobs in _schedule(arguments, config, device, 1)
        for job in jobs
    ]
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: warn(str(message))
        findings = search_and_show(
            tasks, arguments.budget, arguments.again, arguments.jobs, make_console()
        )
    return int(bool(findings.failures) or not findings.saved)
