"""Judge a target in another process, so that a crash or a hang costs one case."""

import faulthandler
import os
import sys
import time
from typing import Any

from heedful._bench.processes import FailedError, LostError, Worker
from heedful._check import memory_cases, value_cases
from heedful._check.judging import Trial, Verdict, judge
from heedful._check.targets import Target
from heedful._results.files import InputError

CASES = [*value_cases.CASES, *memory_cases.CASES]
START_SECONDS = 300  # for importing PyTorch and the target, which no case's time includes


class Runner:
    """A process for one target alone, since its code may change PyTorch's settings."""

    def __init__(self, target: Target, timeout: float) -> None:
        self._target, self._timeout = target, timeout
        self._worker: Worker | None = None

    def start(self) -> Worker:
        if self._worker is None:
            self._worker = Worker(START_SECONDS + self._timeout, survives_errors=False)
            try:
                self._worker.ask(_load, self._target)
            except FailedError as error:
                raise InputError(f"{self._target.name}: cannot be loaded: {error}") from error
        return self._worker

    def run(self, trial: Trial) -> Verdict:
        worker, start = self.start(), time.monotonic()
        try:
            verdict = worker.ask(_judge_in_time, trial, self._timeout)
        except FailedError as error:
            self.close()
            reason = "the process crashed" if isinstance(error, LostError) else str(error)
            if time.monotonic() - start >= self._timeout:
                reason = f"no answer within {self._timeout:g} s"
            return Verdict("fail", reason, trial.script(trial.steps()))
        if verdict.raised and trial.device != "cpu":
            self.close()
        return verdict

    def close(self) -> None:
        if self._worker is not None:
            self._worker.close()
            self._worker = None


def _load(target: Target) -> None:
    sys.path.insert(0, os.getcwd())
    names: dict[str, Any] = {}
    exec(target.header, names)
    if not callable(names["sdpa"]):
        raise TypeError(f"expected a function, found {type(names['sdpa']).__name__}")


def _judge_in_time(trial: Trial, seconds: float) -> Verdict:
    # This watchdog needs no lock of the interpreter's, so it also ends a hang in native code.
    faulthandler.dump_traceback_later(seconds, exit=True, file=2)
    try:
        return judge(trial)
    finally:
        faulthandler.cancel_dump_traceback_later()
