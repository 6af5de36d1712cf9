"""Check and race `gqa_attn_splitk` against FBGEMM's own binary, on a GPU.

It needs fbgemm-gpu-genai, built for the installed PyTorch: release 1.6 goes with PyTorch 2.11.
It exits with 1 if results differ, and with 3 if a cell is slower or the mean is below the bar.
"""

import argparse
import functools
import importlib
import statistics
import sys
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from heedful._tools.bench import timing
from heedful.compat.fbgemm import gqa_attn_splitk

HEADS, DIM = 8, 128
# Each form's `cache_logical_dtype_int` and groups.
FORMS = {"bf16": (0, 1), "fp8": (1, 1), "int4": (2, 1), "int4, 4 groups": (2, 4)}
MOST_ERROR = 0.01  # both libraries round keys, values and weights to 16 bits
MEAN_BAR = 1.5
Operator = Callable[..., tuple[Tensor, ...]]


class Best(NamedTuple):
    seconds: float
    splits: int


def make_cache(batch: int, keys: int, form: str, device: torch.device) -> tuple[Tensor, Tensor]:
    """Rows in FBGEMM's bytes, and the float64 values of the first sequence."""
    (kind, groups), shape = FORMS[form], (batch, keys, 1)
    if kind == 0:
        rows = torch.randn(*shape, DIM, device=device, dtype=torch.bfloat16)
        return rows, rows[0, :, 0].double()
    if kind == 1:
        data = torch.randn(*shape, DIM, device=device, dtype=torch.half).to(torch.float8_e4m3fn)
        codes, line = data[0].double(), [1.0, 0.0]
    else:
        data = torch.randint(256, (*shape, DIM // 2), device=device, dtype=torch.uint8)
        codes, line = torch.stack([data[0] & 15, data[0] >> 4], -1).double(), [0.2, -1.5]
    noise = 0.05 * torch.rand(*shape, groups, 2, device=device)
    header = (torch.tensor(line, device=device) + noise).half()
    scale, shift = header[0, :, 0].double().split(1, -1)
    rows = torch.cat([header.flatten(3).view(torch.uint8), data.view(torch.uint8)], 3)
    return rows, (codes.view(keys, groups, -1) * scale + shift).flatten(1)


def error_of(found: Tensor, expected: Tensor) -> float:
    error = (found.double() - expected.double()).norm() / expected.double().norm()
    return float(error.nan_to_num(torch.inf))


def measure(
    theirs: Operator, batch: int, keys: int, form: str, splits: list[int], device: torch.device
) -> tuple[Best, Best, float]:
    """FBGEMM's best time, ours, and the largest error of ours against it or against float64."""
    q = torch.randn(batch, 1, HEADS, DIM, device=device, dtype=torch.bfloat16)
    (cache_k, k), (cache_v, v) = (make_cache(batch, keys, form, device) for _ in range(2))
    live, (kind, groups) = keys - 1, FORMS[form]
    positions = torch.full((batch,), live - 1, device=device, dtype=torch.int32)
    truth = (q[0, 0].double() @ k[:live].T * DIM**-0.5).softmax(1) @ v[:live]
    timers, errors = {}, []
    for count in splits:
        given = q, cache_k, cache_v, positions, DIM**-0.5, count, groups, True, kind
        calls = [functools.partial(operator, *given) for operator in (theirs, gqa_attn_splitk)]
        expected, found = (call() for call in calls)
        errors += [error_of(found[0][0, 0], truth), *map(error_of, found, expected)]
        for side, call in enumerate(calls):
            timers[f"{side} {count}"] = timing.make_timer([call], device)
    times = timing.race(timers, rounds=7)
    their_best, our_best = (
        min(Best(statistics.median(times[f"{side} {count}"]), count) for count in splits)
        for side in range(2)
    )
    return their_best, our_best, max(errors)


def report(
    theirs: Operator, batches: list[int], keys: int, splits: list[int], device: torch.device
) -> int:
    print("| batch | cache | FBGEMM | heedful | speed-up | error |", "|---" * 6 + "|", sep="\n")
    ratios, errors = [], []
    for batch in batches:
        for form in FORMS:
            *best, error = measure(theirs, batch, keys, form, splits, device)
            ratios.append(best[0].seconds / best[1].seconds)
            errors.append(error)
            cells = [f"{x.seconds * 1e6:,.0f} us, {x.splits} splits" for x in best]
            print(f"| {batch}", form, *cells, f"{ratios[-1]:.2f}", f"{error:.2%} |", sep=" | ")
    mean = statistics.geometric_mean(ratios)
    print(f"speed-up: {mean:.2f} in the geometric mean, {min(ratios):.2f} at least")
    if max(errors) > MOST_ERROR:
        print(f"results differ by more than {MOST_ERROR:.0%}")
        return 1
    return 0 if min(ratios) >= 1 and mean >= MEAN_BAR else 3


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--library", help="FBGEMM's .so file, if its package is not installed")
    parser.add_argument("--batches", type=int, nargs="+", default=[32, 512])
    parser.add_argument("--keys", type=int, default=8192)
    parser.add_argument("--splits", type=int, nargs="+", default=[2, 4, 8, 16, 32])
    given = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("FBGEMM's operator needs a GPU")
    try:
        if given.library:
            torch.ops.load_library(given.library)
        else:
            importlib.import_module("fbgemm_gpu.experimental.gen_ai")
        theirs = torch.ops.fbgemm.gqa_attn_splitk
    except (ImportError, OSError, AttributeError) as error:
        parser.error(f"cannot load FBGEMM's gqa_attn_splitk: {error}")
    print(f"{torch.cuda.get_device_name()}, {HEADS}/1 heads of {DIM}, {given.keys:,} keys")
    torch.manual_seed(0)
    return report(theirs, given.batches, given.keys, given.splits, torch.device("cuda"))


if __name__ == "__main__":
    sys.exit(main())
