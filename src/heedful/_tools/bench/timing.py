"""Time contenders in turn, so that drift in clocks and load falls on all of them."""

import itertools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import torch

from heedful._spec import torch_private as private

ROUND_SECONDS = 0.015
# Without a pause, each contender would inherit the last one's heat and lowered clock.
PAUSE_SECONDS = 0.02
CALLS_PER_GRAPH = 4  # or more, to go evenly round a contender's calls
HOST_CALLS = 4  # so few that the launch queue cannot fill and make the host wait
COPY_BYTES = 2**29
HOLD_CYCLES = 5e9  # for each second of queueing: about twice a GPU's clock
MOST_HOLD_SECONDS = 0.05

Call = Callable[[], object]
Timer = Callable[[int], float]  # repetitions -> seconds per call


class CaptureError(RuntimeError):
    """A broken capture can leave PyTorch's stream and generator unfit for any later call."""


def race(
    timers: Mapping[str, Timer],
    rounds: int,
    announce: Callable[[str], None] = lambda name: None,
    round_seconds: float = ROUND_SECONDS,
) -> dict[str, list[float]]:
    """Seconds per call, in each round."""
    repetitions = dict.fromkeys(timers, 1)
    samples: dict[str, list[float]] = {name: [] for name in timers}
    for turn in range(rounds + 1):
        for name, timer in timers.items():
            announce(name)
            seconds = timer(repetitions[name])
            if turn == 0:
                repetitions[name] = max(1, int(round_seconds / seconds))
            else:
                samples[name].append(seconds)
    return samples


def make_timer(
    calls: Sequence[Call], device: torch.device, in_graph: bool = True, pause: float = PAUSE_SECONDS
) -> Timer:
    """The calls are made in turn. A CUDA graph's replays are free of host time."""
    if device.type != "cuda":
        return _clock_timer(calls)

    def run_all() -> None:
        for call in calls:
            call()

    if not in_graph:
        return _event_timer(run_all, len(calls), pause, held=True)
    laps = -(-CALLS_PER_GRAPH // len(calls))
    graph = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.graph(graph):
            for _ in range(laps):
                run_all()
    except Exception as error:
        # Ending a broken capture raises too, and says less.
        raise CaptureError(f"in a CUDA graph: {error.__context__ or error}") from error

    # The graph holds bare addresses, so this keeps the calls' tensors alive.
    def replay(calls: Sequence[Call] = calls) -> None:
        graph.replay()

    return _event_timer(replay, laps * len(calls), pause)


def wall_timer(call: Call, device: torch.device) -> Timer:
    """What a user waits for: host and device together, after a call that is not timed."""

    def timer(repetitions: int) -> float:
        call()
        wait_for(device)
        start = time.perf_counter()
        for _ in range(repetitions):
            call()
        wait_for(device)
        return (time.perf_counter() - start) / repetitions

    return timer


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def host_seconds(call: Call, rounds: int) -> list[float]:
    """How long a call keeps the host, while the GPU works behind it."""
    timer, samples = _clock_timer([call]), []
    for _ in range(rounds):
        samples.append(timer(HOST_CALLS))
        torch.cuda.synchronize()
    return samples


def peak_memory(call: Call, device: torch.device) -> int:
    """The most bytes that PyTorch's allocator holds during a call, beyond those before it."""
    if device.type == "cuda":
        # A cached block may be 1 MiB larger than was asked for, depending on earlier cases.
        kind = "requested" if torch.cuda.get_allocator_backend() == "native" else "allocated"
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_stats(device)[f"{kind}_bytes.all.current"]
        call()
        return int(torch.cuda.memory_stats(device)[f"{kind}_bytes.all.peak"] - before)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    events = sorted(profile.kineto_results.events(), key=lambda x: x.start_ns())
    changes = (x.nbytes() for x in events if x.name() == "[memory]")
    return int(max(itertools.accumulate(changes, initial=0)))


def copy_rate(device: torch.device) -> float:
    """Bytes a second, read and written together, when the device copies a large tensor."""
    source, target = torch.zeros(2, COPY_BYTES // 4, device=device)
    # In a graph, `copy_` reaches only four fifths of this rate.
    return 2 * COPY_BYTES / _median_seconds(lambda: torch.neg(source, out=target), device)


def product_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOPs a second in a large matrix product."""
    size = 8192 if device.type == "cuda" else 512
    a, b = torch.randn(2, size, size, device=device, dtype=dtype)
    return 2 * size**3 / _median_seconds(lambda: a @ b, device)


def _median_seconds(call: Call, device: torch.device) -> float:
    call()
    return statistics.median(race({"": make_timer([call], device)}, 5)[""])


def _clock_timer(calls: Sequence[Call]) -> Timer:
    turns = itertools.cycle(calls)

    def timer(repetitions: int) -> float:
        start = time.perf_counter()
        for call in itertools.islice(turns, repetitions):
            call()
        return (time.perf_counter() - start) / repetitions

    return timer


def _event_timer(run: Call, calls_per_run: int, pause: float, held: bool = False) -> Timer:
    """With `held`, the device spins until the runs are queued, so it never waits for the host."""

    def timer(repetitions: int) -> float:
        runs = max(1, repetitions // calls_per_run)
        start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
        time.sleep(pause)
        queueing = _clock_timer([run])(1)  # keeps the device busy while the timed runs are queued
        if held:
            runs = min(runs, HOST_CALLS)
            private.spin_gpu(int(HOLD_CYCLES * min(runs * queueing, MOST_HOLD_SECONDS)))
        start.record()
        for _ in range(runs):
            run()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / runs / calls_per_run

    return timer
