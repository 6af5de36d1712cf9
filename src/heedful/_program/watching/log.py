"""What a watch keeps: a tally for each kind of call in each layer. It keeps no tensor."""

import collections
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from heedful._program import listening

T = TypeVar("T")
Sizes = dict[str, int]  # those that differ within a kind, by their labels
EVENTS_KEPT = 16
TIMED_EVERY = 64  # calls on a GPU, after the first few: a pair of events costs several launches


class Kind(NamedTuple):
    is_ours: bool
    by: str  # our kernel, or the reason that it was not ours
    text: str  # with a place for each of the sizes
    scale: tuple[int, ...]  # the sizes' powers of two


def kind_of(is_ours: bool, by: str, text: str, sizes: Sizes) -> Kind:
    return Kind(is_ours, by, text, tuple((x - 1).bit_length() for x in sizes.values()))


class Tally:
    def __init__(self, sizes: Sizes) -> None:
        self.calls = 0
        self.seconds = 0.0  # on the host
        self.events: collections.deque[tuple[Any, Any]] = collections.deque(maxlen=EVENTS_KEPT)
        self.last = self.least = self.most = sizes
        self.error: float | None = None  # the largest

    def widen(self, sizes: Sizes) -> None:
        self.last = sizes
        self.least = {name: min(x, sizes[name]) for name, x in self.least.items()}
        self.most = {name: max(x, sizes[name]) for name, x in self.most.items()}


class Log:
    def __init__(self, checks: bool) -> None:
        self.checks = checks
        self.tallies: dict[tuple[Kind, str], Tally] = {}
        self.speedups: dict[Kind, float | None] = {}
        self.unchecked: set[str] = set()  # what kept calls from being compared
        self.fault: str | None = None
        self.has_eight_bits = False


open_logs: list[Log] = []


def count(
    kind: Kind, sizes: Sizes, layer: str, device: torch.device, call: Callable[..., T],
    *arguments: Any,
) -> T:  # fmt: skip
    """Make a call, and if it works, add it to the open logs."""
    logs, key, events = tuple(open_logs), (kind, layer), None
    is_gpu = device.type == "cuda"
    if is_gpu and logs and _is_due(logs[-1].tallies.get(key)):
        stream = torch.cuda.current_stream(device)
        events = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        events[0].record(stream)
    thread = listening.thread
    was_counted, thread.is_counted, start = thread.is_counted, True, time.perf_counter()
    try:
        result = call(*arguments)
    finally:
        thread.is_counted = was_counted
    seconds = 0.0 if is_gpu else time.perf_counter() - start
    if events is not None:
        events[1].record(stream)
    for log in logs:
        tally = log.tallies.get(key) or log.tallies.setdefault(key, Tally(sizes))
        tally.calls += 1
        tally.seconds += seconds
        if events is not None:
            tally.events.append(events)
        if sizes is not tally.last:
            tally.widen(sizes)
    return result


def _is_due(tally: Tally | None) -> bool:
    is_turn = tally is None or tally.calls < 3 or tally.calls % TIMED_EVERY == 0
    return is_turn and not torch.cuda.is_current_stream_capturing()
