"""Time contenders in turn, so that drift in clocks and load falls on all of them."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch

ROUNDS = 7
ROUND_SECONDS = 0.015
# Without a pause, each contender would inherit the last one's heat and lowered clock.
PAUSE_SECONDS = 0.02
CALLS_PER_GRAPH = 4

Timer = Callable[[int], float]  # repetitions -> seconds per call


def race(calls: Mapping[str, Callable[[], object]], device: torch.device) -> dict[str, float]:
    """Median seconds per call. On a GPU these are CUDA-graph replays, free of host time."""
    make_timer = _graph_timer if device.type == "cuda" else _clock_timer
    timers = {name: make_timer(call) for name, call in calls.items()}
    repetitions = {name: max(1, int(ROUND_SECONDS / timer(1))) for name, timer in timers.items()}
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, timer in timers.items():
            samples[name].append(timer(repetitions[name]))
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def _clock_timer(call: Callable[[], object]) -> Timer:
    def timer(repetitions: int) -> float:
        start = time.perf_counter()
        for _ in range(repetitions):
            call()
        return (time.perf_counter() - start) / repetitions

    return timer


def _graph_timer(call: Callable[[], object]) -> Timer:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(CALLS_PER_GRAPH):
            call()

    def timer(repetitions: int) -> float:
        replays = max(1, repetitions // CALLS_PER_GRAPH)
        start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
        time.sleep(PAUSE_SECONDS)
        graph.replay()  # keeps the device busy while the timed replays are queued
        start.record()
        for _ in range(replays):
            graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / replays / CALLS_PER_GRAPH

    return timer
