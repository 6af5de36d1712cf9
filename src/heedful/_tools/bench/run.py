"""Run one case: check each provider against float64, then time those that are right."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch

from heedful._spec import torch_private as private
from heedful._spec.errors import UnsupportedError
from heedful._tools.bench import timing, vulkan
from heedful._tools.bench.contenders import forcing
from heedful._tools.bench.contests import Entry
from heedful._tools.bench.entries import entries_for
from heedful._tools.bench.sections import AnyCase
from heedful._tools.bench.workloads import Workload

CLOCK_TIME = "clock time"


@dataclass(frozen=True)
class Job:
    case: AnyCase
    providers: tuple[str, ...]
    device: str
    dtype: str
    backend: str | None
    rounds: int

    @property
    def passes(self) -> str:
        if isinstance(self.case, Workload):
            return self.case.passes
        return "backward" if self.case.backward else "forward"

    @property
    def latency(self) -> str:
        return f"{self.passes} latency"

    @property
    def by_clock(self) -> bool:
        """On the CPU, the latency is the time by the clock."""
        return isinstance(self.case, Workload) and self.case.by_clock and self.device == "cuda"


@dataclass(frozen=True)
class Result:
    """One provider's, on one case. `samples` are by metric, in the units of result files."""

    status: str  # "ok", "wrong", "unsupported" or "failed"
    reason: str = ""
    samples: dict[str, list[float]] = field(default_factory=dict)
    backend: str = ""
    error_share: float | None = None  # of the limit
    flops: int | None = None
    bytes: int | None = None


Outcome = dict[str, Result]  # by provider


def run_job(job: Job, announce: Callable[[str], None] = lambda name: None) -> Outcome:
    """`announce` is told each provider before it runs, so that a crash can be laid at its door."""
    device = torch.device(job.device)
    with _conditions(job):
        enter = entries_for(job.case, device, getattr(torch, job.dtype))
        outcome: Outcome = {}
        timers: dict[str, timing.Timer] = {}
        clocks: dict[str, timing.Timer] = {}
        for name in job.providers:
            announce(name)
            try:
                with warnings.catch_warnings(record=True, action="always") as warned:
                    entry = enter(name)
                    outcome[name], timer = _admit(job, entry, device)
            except timing.CaptureError:
                raise  # the others need a new process
            except Exception as error:  # a provider may be anyone's code
                # Vulkan is expected to refuse some cases, and any back end some workloads.
                may_refuse = job.backend == "vulkan" or isinstance(job.case, Workload)
                if isinstance(error, UnsupportedError) and name == "heedful" and not may_refuse:
                    raise
                timing.wait_for(device)  # raises if it left the GPU unusable
                outcome[name] = result_of_error(error, [str(x.message) for x in warned])
            else:
                timers |= {name: timer} if timer else {}
                if timer and job.by_clock:
                    clocks[name] = timing.wall_timer(entry.calls[0], device)
        for metric, racing in ((job.latency, timers), (CLOCK_TIME, clocks)):
            for name, seconds in timing.race(racing, job.rounds, announce).items():
                outcome[name].samples[metric] = [x * 1e6 for x in seconds]
    return outcome


def compile_job(job: Job) -> None:
    """Make each provider's call once, which fills the compilers' caches on disk."""
    with _conditions(job):
        enter = entries_for(job.case, torch.device(job.device), getattr(torch, job.dtype))
        for name in job.providers:
            with contextlib.suppress(Exception):  # the run itself reports it
                enter(name)


@contextlib.contextmanager
def _conditions(job: Job) -> Iterator[None]:
    if "flex" in job.providers:
        torch.compiler.reset()  # past a few recompilations it would silently run unfused
    # A backward pass is repeated, so a compiled one must not overwrite what was saved for it.
    repeatable = private.partitioner_config().patch(donated_buffer=False)
    with forcing(job.backend), repeatable, warnings.catch_warnings(action="ignore"):
        yield


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {_first_line(error)}"


def _admit(job: Job, entry: Entry, device: torch.device) -> tuple[Result, timing.Timer | None]:
    share = entry.error / entry.limit if entry.limit else None
    reason = f"an error of {entry.error:.1e} against a limit of {entry.limit:.1e}"
    if not entry.error <= entry.room * entry.limit:
        return Result("wrong", reason, {}, entry.backend, share), None
    samples = {
        "first-call time": [entry.first_seconds],
        "peak memory": [float(timing.peak_memory(entry.calls[0], device))],
    }
    if device.type == "cuda":
        samples["host time"] = [x * 1e6 for x in timing.host_seconds(entry.calls[0], job.rounds)]
    # Autograd runs on a thread of its own, outside a graph's capture.
    timer = timing.make_timer(entry.calls, device, in_graph=not job.case.backward)
    if entry.backend == "vulkan":
        samples["host time"] = [timer(1) * 1e6 for _ in range(job.rounds)]
        timer = vulkan.device_timer(entry.calls)
    note = f"less exact, but timed: {reason}" if entry.error > entry.limit else ""
    return Result("ok", note, samples, entry.backend, share, entry.flops, entry.bytes), timer


def result_of_error(error: Exception, warned: list[str]) -> Result:
    if str(error).startswith(("No available kernel", "No viable backend")):
        # SDPA warns of its reason, among headings and notes on the back ends that are off.
        notes = (" ".join(x.partition("(Triggered internally")[0].split()) for x in warned)
        reasons = [x for x in notes if not x.endswith(("because:", "runtime disabled."))]
        return Result("unsupported", _first_line(reasons[-1] if reasons else error))
    if isinstance(error, (NotImplementedError, UnsupportedError, ModuleNotFoundError)):
        return Result("unsupported", _first_line(error))
    return Result("failed", describe(error))


def _first_line(error: BaseException | str) -> str:
    return str(error).strip().partition("\n")[0][:200]
