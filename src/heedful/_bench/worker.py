"""Run jobs in another process, so that a crash or a hang costs one provider one case."""

import contextlib
import multiprocessing
import os
import signal
import sys
from dataclasses import replace
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

import torch

from heedful._bench.run import Job, Outcome, Result, describe, run_job
from heedful._core.errors import UnsupportedError

START_SECONDS = 300  # for importing PyTorch and working out the reference


class Worker:
    """`patience` is how many seconds a provider may take over one step of one case."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._running: tuple[BaseProcess, Connection] | None = None

    def run(self, job: Job) -> Outcome:
        outcome: Outcome = {}
        while rest := tuple(name for name in job.providers if name not in outcome):
            outcome |= self._attempt(replace(job, providers=rest))
        return {name: outcome[name] for name in job.providers}

    def close(self, grace: float = 5) -> None:
        """A process that ends by itself also cleans up after its compilers."""
        if self._running is not None:
            process, pipe = self._running
            self._running = None
            pipe.close()
            process.join(grace)
            process.kill()
            process.join()

    def _attempt(self, job: Job) -> Outcome:
        """Every provider's result, or the failure of the one that stopped the process."""
        process, pipe = self._running = self._running or _start()
        blamed, seconds = job.providers, max(START_SECONDS, self._patience)
        try:
            pipe.send(job)
            while pipe.poll(seconds):
                kind, content = pipe.recv()
                if kind == "done":
                    return dict(content)
                if kind == "refused":
                    raise UnsupportedError(content)
                if kind == "failed":
                    reason = content
                    break
                blamed, seconds = (content,), self._patience
            else:
                reason = f"no answer within {seconds:g} s"
        except (EOFError, ConnectionError):
            process.join(5)
            reason = f"the process ended with code {process.exitcode}"
        self.close(grace=0)
        return dict.fromkeys(blamed, Result("failed", reason))


def _start() -> tuple[BaseProcess, Connection]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, torch.get_num_threads()))
    process.start()
    theirs.close()
    return process, ours


def _serve(pipe: Connection, threads: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    sys.path.insert(0, os.getcwd())  # for `module:function`
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the memory profiler logs its every start
    torch.set_num_threads(threads)
    with contextlib.suppress(EOFError, ConnectionError):  # the parent has finished
        while True:
            job = pipe.recv()
            try:
                pipe.send(("done", run_job(job, lambda name: pipe.send(("running", name)))))
            except UnsupportedError as refusal:
                pipe.send(("refused", str(refusal)))
            except Exception as error:
                pipe.send(("failed", describe(error)))
