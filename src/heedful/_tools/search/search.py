"""A whole search: a few calls at a time, within a budget, with each result saved as it comes."""

import os
import pickle
import tempfile
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import torch

from heedful._dispatch.plans import forget_plans
from heedful._runtime.tuning import store
from heedful._runtime.tuning.keys import Key
from heedful._runtime.tuning.store import Entry
from heedful._tools.bench.processes import ClosedError, FailedError, Worker
from heedful._tools.search import measuring
from heedful._tools.search.calls import Call
from heedful._tools.search.cases import CaseTask, record_case
from heedful._tools.search.compilers import Compilers
from heedful._tools.search.descent import Descent
from heedful._tools.search.saving import save

BUDGET = 100.0
MOST_JOBS = 16
PATIENCE = 60  # for one question to the process that measures

Task = Call | CaseTask


@dataclass
class Findings:
    entries: dict[Key, Entry] = field(default_factory=dict)
    earlier: set[Key] = field(default_factory=set)  # those that were finished before
    counts: Counter[str] = field(default_factory=Counter)
    faults: list[str] = field(default_factory=list)  # of candidates
    failures: list[str] = field(default_factory=list)  # of whole calls
    done: int = 0  # tasks
    saved: bool = True


class Search:
    """`findings` hold what is known so far, however `run` ends."""

    def __init__(self, again: bool, jobs: int | None) -> None:
        self.findings, self._again = Findings(), again
        # An error may leave a GPU's context unusable.
        self._measurer = Worker(PATIENCE, survives_errors=False)
        self._compilers = Compilers(jobs or min(os.cpu_count() or 1, MOST_JOBS))
        self._lock = threading.Lock()
        self._claimed: set[Key] = set()

    def run(self, tasks: Sequence[Task], budget: float, advance: Callable[[], None]) -> None:
        store.user_entries.cache_clear()
        self.findings.saved = save({})
        deadline = threading.Timer(budget, self._close)
        with tempfile.TemporaryDirectory() as folder:
            threads = ThreadPoolExecutor(measuring.OPEN_CALLS)
            try:
                deadline.start()
                if any(torch.device(task.device).type == "cuda" for task in tasks):
                    self._compilers.warm_up()
                for future in [threads.submit(self._serve, x, folder, advance) for x in tasks]:
                    future.result()
            except ClosedError:
                pass
            finally:
                deadline.cancel()
                self._close()
                threads.shutdown(cancel_futures=True)
                forget_plans()

    def _close(self) -> None:
        self._measurer.close()
        self._compilers.close()

    def _serve(self, task: Task, folder: str, advance: Callable[[], None]) -> None:
        try:
            for call in [task] if isinstance(task, Call) else self._measurer.ask(record_case, task):
                (path := Path(folder, uuid.uuid4().hex)).write_bytes(pickle.dumps(call))
                for key in filter(self._claim, self._measurer.ask(measuring.survey, path)):
                    self._descend(Descent(path, key, self._measurer, self._compilers))
                path.unlink()
        except FailedError as error:
            self.findings.failures.append(f"{_name_of(task)}: {error}")
        with self._lock:
            self.findings.done += 1
        advance()

    def _claim(self, key: Key) -> bool:
        """Whether its search is still to be made."""
        with self._lock:
            if key in self._claimed:
                return False
            self._claimed.add(key)
            known = store.user_entries().get(key)
            if known is not None and known.finished and not self._again:
                self.findings.entries[key] = known
                self.findings.earlier.add(key)
            return key not in self.findings.earlier

    def _descend(self, descent: Descent) -> None:
        key, findings = descent.key, self.findings
        known = store.user_entries().get(key)
        try:
            for entry in descent.steps(known.config if known else None):
                with self._lock:
                    findings.entries[key] = entry
                    findings.saved &= save({key: entry})
        finally:
            with self._lock:
                findings.counts += descent.counts
                findings.faults += [f"{key.kernel} with {fault}" for fault in descent.faults]


def _name_of(task: Task) -> str:
    if isinstance(task, CaseTask):
        return f"{task.case.shape}, {task.case.variant}"
    return f"{task.operator} on {list(next(iter(task.arguments.values())).shape)}"
