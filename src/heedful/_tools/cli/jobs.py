"""From a suite or a config, and the arguments that narrow it, to jobs."""

import argparse
import difflib
import re
from dataclasses import replace
from pathlib import Path

import torch

from heedful._dispatch.choice import BACKENDS
from heedful._tools.bench.config import DTYPES, Config, provider_name, read_config
from heedful._tools.bench.peers import is_missing
from heedful._tools.bench.recording import key_of
from heedful._tools.bench.run import Job
from heedful._tools.bench.sections import Section
from heedful._tools.bench.suites import BY_NAME_ONLY, SUITES
from heedful._tools.bench.workloads import Workload
from heedful._tools.cli.terminal import warn
from heedful._tools.results.files import InputError

Schedule = list[tuple[Section, list[Job]]]  # by table


def add_case_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "suite", nargs="?", metavar="SUITE | CONFIG",
        help=f"{', '.join([*BY_NAME_ONLY, *SUITES])}, or a YAML or JSON file; "
        f"default: every suite but {' and '.join(BY_NAME_ONLY)}",
    )  # fmt: skip
    add("--filter", metavar="REGEX", help="keep the cases whose line in bench --dry-run matches")
    add("--backend", choices=BACKENDS, help="default: the best for each case")
    add(
        "--dtype", choices=DTYPES,
        help="default: bfloat16 on a GPU that has it, float16 on others, float32 on the CPU",
    )  # fmt: skip


def device_for(backend: str | None) -> torch.device:
    """Where the cases' tensors lie."""
    return torch.device("cuda" if torch.cuda.is_available() and backend != "vulkan" else "cpu")


def usual_dtype(device: torch.device) -> str:
    if device.type != "cuda":
        return "float32"
    with torch.cuda.device(device):
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"


def choose_config(arguments: argparse.Namespace, device: torch.device, scaled_down: bool) -> Config:
    name, known = arguments.suite, BY_NAME_ONLY | SUITES
    if name is not None and name not in known:
        if not Path(name).exists():
            nearest = difflib.get_close_matches(name, known, 1, 0)[0]
            raise InputError(f"{name}: no such file or suite; the nearest suite is {nearest}")
        return read_config(Path(name), arguments.dtype, warn)
    sections = [x for suite in ([name] if name else SUITES) for x in known[suite]]
    if scaled_down:
        cause = "with tensors on the CPU" if arguments.backend == "vulkan" else "with no GPU"
        warn(f"{cause}, the suites' larger cases are scaled down")
        sections = [replace(x, cases=[case.reduced() for case in x.cases]) for x in sections]
    return Config(sections, arguments.dtype or usual_dtype(device))


def make_schedule(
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
        peers = tuple(x for x in peers if not is_missing(x))
        providers = chosen or tuple(dict.fromkeys(("heedful", *peers)))
        jobs = []
        for case in section.cases:
            is_free = device.type == "cuda" and not arguments.dtype
            dtype = (isinstance(case, Workload) and is_free and case.dtype) or config.dtype
            job = Job(case, providers, device.type, dtype, arguments.backend, rounds)
            if wanted.search(line_of(job)) and job not in seen:
                seen.add(job)
                jobs.append(job)
        schedule += [(section, jobs)] if jobs else []
    if not schedule:
        raise InputError(f"--filter: {arguments.filter!r} matches no case; --dry-run lists them")
    return schedule


def line_of(job: Job) -> str:
    key = key_of(job, "")
    return f"{job.passes} {key.variant} {key.shape}"
