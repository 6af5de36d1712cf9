"""Time contenders in turn, so that drift in clocks and load falls on all of them."""

import itertools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import torch

ROUNDS = 7
ROUND_SECONDS = 0.015
# Without a pause, each contender would inherit the last one's heat and lowered clock.
PAUSE_SECONDS = 0.02
CALLS_PER_GRAPH = 4  # or more, to go evenly round a contender's calls
COPY_BYTES = 2**29

Calls = Sequence[Callable[[], object]]  # made in turn
Timer = Callable[[int], float]  # repetitions -> seconds per call


def race(calls: Mapping[str, Calls], device: torch.device) -> dict[str, float]:
    """Median seconds per call. On a GPU these are CUDA-graph replays, free of host time."""
    make_timer = _graph_timer if device.type == "cuda" else _clock_timer
    timers = {name: make_timer(own) for name, own in calls.items()}
    repetitions = {name: max(1, int(ROUND_SECONDS / timer(1))) for name, timer in timers.items()}
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, timer in timers.items():
            samples[name].append(timer(repetitions[name]))
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def copy_rate(device: torch.device) -> float:
    """Bytes a second, read and written together, when the device copies a large tensor."""
    source, target = torch.zeros(2, COPY_BYTES // 4, device=device)
    # In a graph, `copy_` would become a node for the copy engines, which are slower than a kernel.
    return 2 * COPY_BYTES / race({"copy": [lambda: torch.neg(source, out=target)]}, device)["copy"]


def _clock_timer(calls: Calls) -> Timer:
    turns = itertools.cycle(calls)

    def timer(repetitions: int) -> float:
        start = time.perf_counter()
        for call in itertools.islice(turns, repetitions):
            call()
        return (time.perf_counter() - start) / repetitions

    return timer


def _graph_timer(calls: Calls) -> Timer:
    calls = [*calls] * -(-CALLS_PER_GRAPH // len(calls))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()

    def timer(repetitions: int) -> float:
        replays = max(1, repetitions // len(calls))
        start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
        time.sleep(PAUSE_SECONDS)
        graph.replay()  # keeps the device busy while the timed replays are queued
        start.record()
        for _ in range(replays):
            graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / replays / len(calls)

    return timer
