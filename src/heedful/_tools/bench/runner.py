"""Run jobs in another process, so that a crash or a hang costs one provider one case."""

import os
import sys
from collections.abc import Callable
from dataclasses import replace

import torch

from heedful._spec.errors import UnsupportedError
from heedful._tools.bench.processes import FailedError, Worker
from heedful._tools.bench.run import Job, Outcome, Result, run_job

START_SECONDS = 300  # for importing PyTorch and working out the reference


class Runner:
    """`patience` is how many seconds a provider may take over one step of one case."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._worker = Worker(patience, survives_errors=False, quiet=False)

    def run(self, job: Job) -> Outcome:
        outcome: Outcome = {}
        while rest := tuple(name for name in job.providers if name not in outcome):
            outcome |= self._attempt(replace(job, providers=rest))
        return {name: outcome[name] for name in job.providers}

    def close(self) -> None:
        self._worker.finish()

    def _attempt(self, job: Job) -> Outcome:
        """Every provider's result, or the failure of the one that stopped the process."""
        blamed = job.providers
        self._worker.patience = max(START_SECONDS, self._patience)

        def blame(name: str) -> None:
            nonlocal blamed
            blamed, self._worker.patience = (name,), self._patience

        try:
            outcome = self._worker.ask(_run, job, torch.get_num_threads(), hear=blame)
        except FailedError as error:
            return dict.fromkeys(blamed, Result("failed", str(error)))
        if isinstance(outcome, UnsupportedError):
            raise outcome
        return outcome


def _run(job: Job, threads: int, announce: Callable[[str], None]) -> Outcome | UnsupportedError:
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())  # for `module:function`
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the memory profiler logs its every start
    torch.set_num_threads(threads)
    try:
        return run_job(job, announce)
    except UnsupportedError as refusal:
        return refusal
