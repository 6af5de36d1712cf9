"""Check attention against float64 and time it beside PyTorch's."""

import argparse
import contextlib
import statistics
from collections.abc import Sequence

import torch
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table

from heedful._bench.run import Outcome, run_case
from heedful._bench.suites import SUITES
from heedful._bench.timing import copy_rate
from heedful._dispatch import BACKENDS, use_backend


def add_command(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("suite", nargs="?", choices=SUITES, help="default: all of them")
    parser.add_argument("--backend", choices=BACKENDS, help="default: the best for each case")
    parser.add_argument(
        "--dtype",
        choices=("bfloat16", "float16", "float32"),
        help="default: bfloat16 on a GPU that has it, float16 on others, float32 on the CPU",
    )
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda" if on_gpu else "cpu")
    dtype = getattr(torch, arguments.dtype or _default_dtype(on_gpu))
    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = 160  # a log has no edge to fold the table at
    machine = torch.cuda.get_device_name() if on_gpu else f"CPU, {torch.get_num_threads()} threads"
    console.print(f"{machine}; torch {torch.__version__}; {str(dtype).removeprefix('torch.')}")
    if not on_gpu:
        console.print("With no GPU, the larger cases are scaled down.")
    names = [arguments.suite] if arguments.suite else list(SUITES)
    copied = None
    if "decode" in names:
        copied = copy_rate(device)
        console.print(f"A large copy reads and writes {copied / 1e9:,.0f} GB/s.")

    all_right = True
    for name in names:
        for section in SUITES[name]:
            cases = section.cases if on_gpu else [case.reduced() for case in section.cases]
            peers = section.gpu_peers if on_gpu else section.cpu_peers
            progress = track(cases, section.title, console=Console(stderr=True), transient=True)
            with use_backend(arguments.backend) if arguments.backend else contextlib.nullcontext():
                outcomes = [run_case(case, peers, device, dtype) for case in progress]
            console.print(
                _table(section.title, outcomes, peers, copied if name == "decode" else None)
            )
            for outcome in outcomes:
                for contender, reason in outcome.failures.items():
                    case = outcome.case
                    console.print(f"{contender} on {case.shape}, {case.variant}: {reason}")
                all_right &= "heedful" not in outcome.failures
    return 0 if all_right else 1


def _default_dtype(on_gpu: bool) -> str:
    if not on_gpu:
        return "float32"
    return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"


def _table(
    title: str, outcomes: Sequence[Outcome], peers: Sequence[str], copied: float | None
) -> Table:
    """With `copied`, the device's copy rate, the work is in bytes."""
    table = Table(title=title, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    rates = ("GB/s", "of copy") if copied else ("TFLOP/s",)
    for heading in ("B, Hq/Hkv, L, D", "case" if copied else "mask", "back end"):
        table.add_column(heading, no_wrap=True)
    for heading in ("error / limit", "us", *rates):
        table.add_column(heading, justify="right")
    for peer in peers:
        table.add_column(f"{peer} us", justify="right")
        table.add_column("speed-up", justify="right")

    speedups: dict[str, list[float]] = {peer: [] for peer in peers}
    for outcome in outcomes:
        ours = outcome.seconds.get("heedful")
        cells = [outcome.case.shape, outcome.case.variant, outcome.backend]
        cells.append(f"{outcome.error / outcome.limit:.2f}")
        if ours:
            cells += [_us(ours), *_rates(outcome.work / ours, copied)]
        else:
            cells += ["WRONG", *["-"] * len(rates)]
        for peer in peers:
            theirs = outcome.seconds.get(peer)
            if ours and theirs:
                speedups[peer].append(theirs / ours)
            cells += [
                _us(theirs) if theirs else "-",
                f"{theirs / ours:.2f}" if ours and theirs else "-",
            ]
        table.add_row(*cells)
    means = (f"{statistics.geometric_mean(x):.2f}" if x else "-" for x in speedups.values())
    last_cells = [""] * (4 + len(rates)) + [cell for x in means for cell in ("", x)]
    table.add_row("geometric mean", *last_cells, style="bold")
    return table


def _rates(rate: float, copied: float | None) -> list[str]:
    return [f"{rate / 1e9:,.1f}", f"{rate / copied:.0%}"] if copied else [f"{rate / 1e12:.3g}"]


def _us(seconds: float) -> str:
    return f"{seconds * 1e6:,.{1 if seconds < 1e-4 else 0}f}"
