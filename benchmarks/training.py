"""What `heedful bench backward` leaves out on a GPU: whole steps, deterministic mode and memory."""

import dataclasses
import functools
import statistics
from collections.abc import Callable

import torch

from heedful._tools.bench import timing
from heedful._tools.bench.cases import Case
from heedful._tools.bench.contenders import CONTENDERS
from heedful._tools.bench.entries import entries_for
from heedful._tools.bench.suites import SUITES

DEVICE, DTYPE, ROUNDS = torch.device("cuda"), torch.bfloat16, 7


def step(provider: str, case: Case) -> timing.Call:
    """Forward and backward."""
    tensors = case.inputs(DEVICE, DTYPE)
    forward, d_out = CONTENDERS[provider](case, *tensors), torch.randn_like(tensors[0])
    return lambda: torch.autograd.grad(forward(), tensors, d_out)


def deterministically(call: Callable[[], object]) -> object:
    torch.use_deterministic_algorithms(True)
    try:
        return call()
    finally:
        torch.use_deterministic_algorithms(False)


def compare(case: Case) -> tuple[float, float]:
    """A step's speed-up over cuDNN's, and what deterministic mode costs the backward pass."""
    enter = functools.partial(entries_for(case, DEVICE, DTYPE), "heedful")
    entries = enter(), deterministically(enter)
    if not all(x.error <= x.limit for x in entries):
        raise SystemExit(f"wrong gradients on {case.shape}, {case.variant}")
    calls = {
        "ours": step("heedful", case),
        "cudnn": step("cudnn", case),
        "backward": entries[0].calls[0],
        "deterministic": functools.partial(deterministically, entries[1].calls[0]),
    }
    for call in calls.values():
        call()
    timers = {name: timing.make_timer([x], DEVICE, in_graph=False) for name, x in calls.items()}
    times = {name: statistics.median(x) for name, x in timing.race(timers, ROUNDS).items()}
    return times["cudnn"] / times["ours"], times["deterministic"] / times["backward"]


def report_times() -> None:
    rows = []
    for case in SUITES["backward"][0].cases:
        rows.append(compare(case))
        print(f"{case.shape}, {case.variant}: step {rows[-1][0]:.2f}, cost {rows[-1][1]:.2f}")
    speed_up, cost = map(statistics.geometric_mean, zip(*rows, strict=True))
    print(f"a step is {speed_up:.2f} times as fast as cuDNN's; deterministic mode costs {cost:.2f}")


def report_overheads() -> None:
    long = Case(1, 32, 32, 32768, 128, causal=True, backward=True)
    for case in (long, dataclasses.replace(long, kv_heads=8), dataclasses.replace(long, dim=64)):
        ours, flash = (timing.peak_memory(step(x, case), DEVICE) for x in ("heedful", "flash"))
        print(f"peak memory, {case.shape}: {ours / 2**20:,.0f} MiB, {ours / flash:.2f} of flash's")
    small = Case(1, 8, 8, 128, 128, causal=True, backward=True)
    calls = [step(provider, small) for provider in ("heedful", "sdpa")]
    rounds = [
        [statistics.median(timing.host_seconds(call, 10)) for call in calls] for _ in range(25)
    ]
    ours, sdpa = (statistics.median(times) * 1e6 for times in zip(*rounds, strict=True))
    print(f"host time of a step: {ours:.0f} us, against SDPA's {sdpa:.0f} us")


if __name__ == "__main__":
    report_times()
    report_overheads()
