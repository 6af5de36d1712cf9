"""Other processes, so that a crash or a hang costs one question.

`multiprocessing` would import the user's script again in each of them, and run their model.
"""

import contextlib
import functools
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from heedful._tools.bench.run import describe

T = TypeVar("T")
EXIT_SECONDS = 5


class FailedError(Exception):
    """The function raised, or its process crashed or hung."""


class ClosedError(Exception):
    pass


class Worker:
    """One process, started when it is needed. Threads that share it take turns.

    `patience` is in seconds, for one answer. A quiet process's output is dropped.
    """

    def __init__(self, patience: float, survives_errors: bool, quiet: bool = True) -> None:
        self.patience, self._survives_errors, self._quiet = patience, survives_errors, quiet
        self._process: subprocess.Popen[bytes] | None = None
        self._turn, self._starting, self._closed = threading.Lock(), threading.Lock(), False

    def ask(
        self, function: Callable[..., T], *arguments: Any, hear: Callable[[Any], None] | None = None
    ) -> T:
        """With `hear`, the function's last argument tells it news, which renews the patience."""
        with self._turn:
            kind, content = self._exchange((function, arguments, hear is not None))
            while hear is not None and kind == "news":
                hear(content)
                kind, content = self._exchange(None)
            if kind == "result":
                result: T = content
                return result
            if not self._survives_errors:
                self._stop()
            raise FailedError(content)

    def close(self) -> None:
        """From any thread. A question that is under way raises `ClosedError`."""
        with self._starting:
            self._closed = True
            if (process := self._process) is not None:
                process.kill()
        with self._turn:
            self._stop()

    def finish(self) -> None:
        """Give the process time to end by itself, and so to clean up after its compilers."""
        if (process := self._process) is not None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=EXIT_SECONDS)
        self.close()

    def _exchange(self, question: object) -> tuple[str, Any]:
        process = self._start()
        assert process.stdin is not None and process.stdout is not None
        deadline = time.monotonic() + self.patience
        alarm = threading.Timer(self.patience, process.kill)
        alarm.start()
        try:
            if question is not None:
                pickle.dump(question, process.stdin)
                process.stdin.flush()
            message: tuple[str, Any] = pickle.load(process.stdout)
            return message
        except (EOFError, OSError, pickle.UnpicklingError):
            is_late = time.monotonic() >= deadline
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(EXIT_SECONDS)  # for its own exit code
            self._stop()
            if self._closed:
                raise ClosedError from None
            if is_late:
                raise FailedError(f"no answer within {self.patience:g} s") from None
            raise FailedError(f"the process crashed with code {process.returncode}") from None
        finally:
            alarm.cancel()

    def _start(self) -> subprocess.Popen[bytes]:
        with self._starting:
            if self._closed:
                raise ClosedError
            self._process = self._process or subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],  # or the user's files could hide modules
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL if self._quiet else None,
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
    if sys.platform != "win32":  # a fork that kept the pipe open would hide this one's end
        os.register_at_fork(after_in_child=answers.close)

    def send(kind: str, content: Any) -> None:
        pickle.dump((kind, content), answers)
        answers.flush()

    with contextlib.suppress(EOFError, BrokenPipeError), answers:  # until the parent has finished
        while True:
            function, arguments, tells = pickle.load(sys.stdin.buffer)
            try:
                answer = "result", function(*arguments, *[functools.partial(send, "news")] * tells)
            except Exception as error:
                answer = "failure", describe(error)
            send(*answer)


if __name__ == "__main__":
    _serve()
