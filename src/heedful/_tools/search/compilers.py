"""Processes that compile candidates side by side, each binary once."""

import queue
import threading
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from heedful._tools.bench.processes import Worker
from heedful._tools.search.compiling import Recipe, Resources, compile_recipe, load_compiler

PATIENCE = 120


class Compilers:
    def __init__(self, count: int) -> None:
        self._workers = [Worker(PATIENCE, survives_errors=True) for _ in range(count)]
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()  # a warm one is reused first
        for worker in self._workers:
            self._idle.put(worker)
        self._threads, self._lock = ThreadPoolExecutor(count), threading.Lock()
        self._results: dict[str, Future[Resources | None]] = {}

    def warm_up(self) -> None:
        """Start every process now, while the one that measures starts too."""
        for worker in self._workers:
            self._threads.submit(worker.ask, load_compiler)

    def start(self, recipes: Iterable[Recipe]) -> None:
        with self._lock:
            for recipe in recipes:
                if (identity := recipe.identity) not in self._results:
                    self._results[identity] = self._threads.submit(self._compile, recipe)

    def result(self, recipe: Recipe) -> Resources | None:
        """Once started. None if it does not fit; raises `FailedError` if it does not compile."""
        return self._results[recipe.identity].result()

    def close(self) -> None:
        for worker in self._workers:
            worker.close()

    def _compile(self, recipe: Recipe) -> Resources | None:
        worker = self._idle.get()
        try:
            return worker.ask(compile_recipe, recipe)
        finally:
            self._idle.put(worker)
