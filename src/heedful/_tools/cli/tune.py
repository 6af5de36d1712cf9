"""Search for the kernels' quickest configs on this machine, and keep them."""

import argparse
import warnings

import torch

from heedful._api.functions import explain
from heedful._backends.vulkan.adapters import current_adapter
from heedful._tools.bench.contenders import forcing
from heedful._tools.bench.workloads import Workload
from heedful._tools.cli.jobs import add_case_arguments, choose_config, device_for, make_schedule
from heedful._tools.cli.terminal import make_console, positive_integer, positive_number, warn
from heedful._tools.results.files import InputError
from heedful._tools.search.cases import CaseTask
from heedful._tools.search.search import BUDGET, MOST_JOBS
from heedful._tools.search.showing import search_and_show


def add_command(parser: argparse.ArgumentParser) -> None:
    add_case_arguments(parser)
    add = parser.add_argument
    add(
        "--budget", type=positive_number, default=BUDGET, metavar="SECONDS",
        help=f"stop after so long; a later run goes on from there; default: {BUDGET:g}",
    )  # fmt: skip
    add("--again", action="store_true", help="also search for the calls that were tuned before")
    add(
        "--jobs", type=positive_integer, metavar="N",
        help=f"processes that compile; default: one for each core, up to {MOST_JOBS}",
    )  # fmt: skip
    parser.set_defaults(run=_run, provider=None)


def _run(arguments: argparse.Namespace) -> int:
    device = device_for(arguments.backend)
    probe = torch.zeros(1, 1, 1, 64, dtype=torch.float16, device=device)
    with forcing(arguments.backend):
        serving = explain(probe, probe, probe).backend
    if serving == "torch":
        raise InputError("the torch back end has nothing to tune; heedful doctor lists the others")
    on_gpu = current_adapter().kind != "software" if serving == "vulkan" else device.type == "cuda"
    config = choose_config(arguments, device, scaled_down=not on_gpu)
    tasks = [
        CaseTask(job.case, job.device, job.dtype, job.backend)
        for _, jobs in make_schedule(arguments, config, device, 1)
        for job in jobs
        if not (serving == "vulkan" and job.case.backward)
        and (arguments.suite or not isinstance(job.case, Workload))
    ]
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: warn(str(message))
        findings = search_and_show(
            tasks, arguments.budget, arguments.again, arguments.jobs, make_console()
        )
    return int(bool(findings.failures) or not findings.saved)
