"""Other processes, so that a crash or a hang costs one question.

`multiprocessing` would import the user's script again in each of them, and run their model.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from heedful._bench.run import describe

T = TypeVar("T")


class FailedError(Exception):
    """The function raised, or its process was lost."""


class LostError(FailedError):
    """The process crashed or hung."""


class ClosedError(Exception):
    pass


class Worker:
    """One process, started when it is needed. Threads that share it take turns."""

    def __init__(self, patience: float, survives_errors: bool) -> None:
        self._patience, self._survives_errors = patience, survives_errors
        self._process: subprocess.Popen[bytes] | None = None
        self._turn, self._starting, self._closed = threading.Lock(), threading.Lock(), False

    def ask(self, function: Callable[..., T], *arguments: Any) -> T:
        with self._turn:
            process = self._start()
            assert process.stdin is not None and process.stdout is not None
            alarm = threading.Timer(self._patience, process.kill)
            alarm.start()
            try:
                pickle.dump((function, arguments), process.stdin)
                process.stdin.flush()
                result: T
                result, failure = pickle.load(process.stdout)
            except (EOFError, OSError, pickle.UnpicklingError):
                self._stop()
                if self._closed:
                    raise ClosedError from None
                raise LostError(
                    f"it crashed, or gave no answer within {self._patience:g} s"
                ) from None
            finally:
                alarm.cancel()
            if failure is None:
                return result
            if not self._survives_errors:
                self._stop()
            raise FailedError(failure)

    def close(self) -> None:
        """From any thread. A question that is under way raises `ClosedError`."""
        with self._starting:
            self._closed = True
            if (process := self._process) is not None:
                process.kill()
        with self._turn:
            self._stop()

    def _start(self) -> subprocess.Popen[bytes]:
        with self._starting:
            if self._closed:
                raise ClosedError
            self._process = self._process or subprocess.Popen(
                [sys.executable, "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,  # a compiler prints pages about each failure
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
            return self._process

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with contextlib.suppress(OSError), process:
                process.kill()


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # so that nothing prints among them
    while True:  # until the parent kills it, or is gone and this raises
        function, arguments = pickle.load(sys.stdin.buffer)
        try:
            answer: tuple[Any, str | None] = function(*arguments), None
        except Exception as error:
            answer = None, describe(error)
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    _serve()
