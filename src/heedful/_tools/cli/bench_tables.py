"""The tables that `heedful bench` prints."""

import statistics
from collections.abc import Sequence

from rich import box
from rich.table import Table

from heedful._tools.bench.run import Job, Outcome


def make_table(title: str, rows: Sequence[tuple[Job, Outcome]], copied: float | None) -> Table:
    """The first provider against the others. With `copied`, the copy rate, work is in bytes."""
    first, *peers = rows[0][0].providers
    table = Table(title=title, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    rates = ("GB/s", "of copy") if copied else ("TFLOP/s",)
    for heading in ("B, Hq/Hkv, L, D", "case", "back end"):
        table.add_column(heading, no_wrap=True)
    for heading in ("error / limit", "us" if first == "heedful" else f"{first} us", *rates):
        table.add_column(heading, justify="right")
    for peer in peers:
        table.add_column(f"{peer} us", justify="right")
        table.add_column("speed-up", justify="right")

    is_mixed = len({_kind(job) for job, _ in rows}) > 1
    speedups: dict[str, list[float]] = {peer: [] for peer in peers}
    for job, outcome in rows:
        times = {
            name: statistics.median(x.samples[job.latency])
            for name, x in outcome.items()
            if x.status == "ok"
        }
        result, ours = outcome[first], times.get(first)
        cells = [job.case.shape, _label(job) if is_mixed else job.case.variant, result.backend]
        cells.append("-" if result.error_share is None else f"{result.error_share:.2f}")
        if not ours:
            cells += [result.status.upper(), *["-"] * len(rates)]
        elif copied:
            rate = (result.bytes or 0) / ours * 1e6
            cells += [_us(ours), f"{rate / 1e9:,.1f}", f"{rate / copied:.0%}"]
        else:
            cells += [_us(ours), f"{(result.flops or 0) / ours / 1e6:.3g}"]
        for peer in peers:
            theirs = times.get(peer)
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


def _kind(job: Job) -> str:
    return "decode" if job.case.decoding else "backward" if job.case.backward else "prefill"


def _label(job: Job) -> str:
    """In a table of several kinds of call."""
    if job.case.variant in ("none", "plain"):
        return _kind(job)
    return job.case.variant if _kind(job) == "prefill" else f"{_kind(job)}, {job.case.variant}"


def _us(time: float) -> str:
    return f"{time:,.{1 if time < 100 else 0}f}"
