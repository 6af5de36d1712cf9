"""Run jobs in another process, so that a crash or a hang costs one provider one case."""

import contextlib
import os
import queue
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch

from heedful._spec.errors import UnsupportedError
from heedful._tools.bench.processes import FailedError, Worker
from heedful._tools.bench.run import Job, Outcome, Result, compile_job, run_job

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


def compile_all(jobs: Sequence[Job], processes: int, patience: float) -> None:
    """Compilers use one core each, and a run compiles for longer than it measures."""
    workers = [Worker(START_SECONDS + patience, survives_errors=False) for _ in range(processes)]
    idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def compile_one(job: Job) -> None:
        worker = idle.get()
        try:
            with contextlib.suppress(FailedError):  # the run itself reports it
                worker.ask(_compile, job)
        finally:
            idle.put(worker)

    pool = ThreadPoolExecutor(processes)
    try:
        list(pool.map(compile_one, jobs))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.close()


def _compile(job: Job) -> None:
    _prepare_process(threads=1)
    compile_job(job)
    torch.cuda.empty_cache()  # the processes share a GPU


def _prepare_process(threads: int) -> None:
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())  # for `module:function`
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the memory profiler logs its every start
    torch.set_num_threads(threads)


def _run(job: Job, threads: int, announce: Callable[[str], None]) -> Outcome | UnsupportedError:
    _prepare_process(threads)
    try:
        return run_job(job, announce)
    except UnsupportedError as refusal:
        return refusal
