"""heedful against SDPA on the CPU: the everyday calls, steps over each kind of cache, short calls.

It exits with 1 if one of our results is wrong, or if a call that takes SDPA over 1 ms runs at under
0.9 times its speed. `heedful bench everyday` times the first of these groups with more rounds.
"""

import argparse
import re
import statistics
import time
from collections.abc import Iterator
from dataclasses import replace

import torch

from heedful._tools.bench.decode import DecodeCase
from heedful._tools.bench.entries import entries_for
from heedful._tools.bench.everyday import EverydayCase
from heedful._tools.bench.everyday_shapes import MODELS, WIDE_MODELS

CPU = torch.device("cpu")
TARGET, SHORTEST_JUDGED, ROUND_SECONDS = 0.9, 1e-3, 0.01
STEPS = [
    DecodeCase(1, 20, 20, 1500, 64),  # Whisper
    DecodeCase(8, 12, 12, 512, 64),  # GPT-2
    DecodeCase(1, 32, 8, 4096, 128),  # Llama
    DecodeCase(2, 8, 1, 8192, 128),
    DecodeCase(1, 9, 3, 200, 64),  # SmolLM2
]
CACHES = [{}, {"page_size": 16}, *({"quant": x} for x in ("fp8", "int8", "int4"))]
SHORT = [
    EverydayCase(1, 4, 4, 16, 32, "short"),
    EverydayCase(1, 8, 8, 64, 64, "short, causal", causal=True),
    EverydayCase(2, 8, 8, 48, 64, "short, padded", mask="padding"),
]


def cases() -> Iterator[tuple[str, EverydayCase | DecodeCase]]:
    for passes in ("forward", "training"):
        for case in (*MODELS, *WIDE_MODELS, *SHORT):
            yield passes, replace(case.reduced(), passes=passes)
    for case in STEPS:
        for form in CACHES:
            yield "step", replace(case, **form)


def race(calls, clock, rounds):
    """The median time of each, and of the second over the first in the same round."""

    def seconds(call, count):
        start = clock()
        for _ in range(count):
            call()
        return (clock() - start) / count

    first = [seconds(call, 1) for call in calls]
    count = int(ROUND_SECONDS / max(first))
    times = [] if count else [first]
    times += [[seconds(x, count or 1) for x in calls] for _ in range(rounds - len(times))]
    own, theirs = map(statistics.median, zip(*times, strict=True))
    return own, theirs, statistics.median(b / a for a, b in times)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--dtype", default="float32", choices=("float32", "bfloat16", "float16"))
    add("--filter", default="", metavar="REGEX", help="keep the lines that match")
    add("--rounds", type=int, default=5)
    add("--busy", action="store_true", help="on a busy machine: one thread, and its CPU time")
    arguments = parser.parse_args()
    if arguments.busy:
        torch.set_num_threads(1)
    clock = time.process_time if arguments.busy else time.perf_counter
    judged: dict[str, list[float]] = {}
    is_wrong = False
    for group, case in cases():
        if not re.search(arguments.filter, line := f"{group} {case.variant} ({case.shape})"):
            continue
        ours, sdpa = map(
            entries_for(case, CPU, getattr(torch, arguments.dtype)), ("heedful", "sdpa")
        )
        own, theirs, speed = race([ours.calls[0], sdpa.calls[0]], clock, arguments.rounds)
        if theirs > SHORTEST_JUDGED:
            judged.setdefault(group, []).append(speed)
        is_wrong |= not ours.error <= ours.limit
        print(
            f"{line:62} {own * 1e3:8.3f} ms, SDPA {theirs * 1e3:8.3f}, speed {speed:5.2f}; "
            f"error / limit {ours.error / ours.limit:.2f}, SDPA {sdpa.error / ours.limit:.2f}",
            flush=True,
        )
    for group, speeds in judged.items():
        print(
            f"{group}, over 1 ms: geometric mean {statistics.geometric_mean(speeds):.2f}, lowest "
            f"{min(speeds):.2f}; {sum(x < TARGET for x in speeds)} of {len(speeds)} under {TARGET}"
        )
    return int(is_wrong or any(min(x) < TARGET for x in judged.values()))


if __name__ == "__main__":
    raise SystemExit(main())
