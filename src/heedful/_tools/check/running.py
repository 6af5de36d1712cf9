"""Judge a target in another process, so that a crash or a hang costs one case."""

import os
import sys
from typing import Any

from heedful._tools.bench.processes import FailedError, Worker
from heedful._tools.check import memory_cases, value_cases
from heedful._tools.check.judging import Trial, Verdict, judge
from heedful._tools.check.targets import Target
from heedful._tools.results.files import InputError

CASES = [*value_cases.CASES, *memory_cases.CASES]
START_SECONDS = 300  # for importing PyTorch and the target, which no case's time includes


class Runner:
    """A process for one target alone, since its code may change PyTorch's settings."""

    def __init__(self, target: Target, timeout: float) -> None:
        self._target, self._timeout = target, timeout
        self._worker: Worker | None = None

    def start(self) -> Worker:
        if self._worker is None:
            self._worker = Worker(START_SECONDS, survives_errors=False)
            try:
                self._worker.ask(_load, self._target)
            except FailedError as error:
                raise InputError(f"{self._target.name}: cannot be loaded: {error}") from error
            self._worker.patience = self._timeout
        return self._worker

    def run(self, trial: Trial) -> Verdict:
        try:
            verdict = self.start().ask(judge, trial)
        except FailedError as error:
            self.close()
            return Verdict("fail", str(error), trial.script(trial.steps()))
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
