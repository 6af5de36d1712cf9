"""The tables that `heedful bench` prints."""

import statistics
from collections import defaultdict
from collections.abc import Sequence

from rich import box
from rich.table import Table

from heedful._tools.bench.run import CLOCK_TIME, Job, Outcome


def median_times(job: Job, outcome: Outcome, by_clock: bool = False) -> dict[str, float]:
    """Of the providers that have a time."""
    metric = CLOCK_TIME if by_clock else job.latency
    timed = {name: x.samples[metric] for name, x in outcome.items() if metric in x.samples}
    return {name: statistics.median(x) for name, x in timed.items()}


def make_table(title: str, rows: Sequence[tuple[Job, Outcome]], copied: float | None) -> Table:
    """The first provider against the others. With `copied`, the copy rate, work is in bytes."""
    first, *peers = rows[0][0].providers
    table = _empty_table(title, "B, Hq/Hkv, L, D", "case", "back end")
    rates = ("GB/s", "of copy") if copied else ("TFLOP/s",)
    for heading in ("error / limit", "us" if first == "heedful" else f"{first} us", *rates):
        table.add_column(heading, justify="right")
    clocks = _clocks(rows)
    for peer in peers:
        for heading in (f"{peer} us", *clocks.values()):
            table.add_column(heading, justify="right")

    is_mixed = len({_kind(job) for job, _ in rows}) > 1
    for job, outcome in rows:
        times = median_times(job, outcome)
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
            cells.append(_us(times[peer]) if peer in times else "-")
            cells += [_mean(_speedups([(job, outcome)], peer, x)) for x in clocks]
        table.add_row(*cells)
    last_cells = [""] * (4 + len(rates))
    for peer in peers:
        last_cells += ["", *(_mean(_speedups(rows, peer, x)) for x in clocks)]
    if peers:
        table.add_row("geometric mean", *last_cells, style="bold")
    return table


def make_summary(title: str, rows: Sequence[tuple[Job, Outcome]]) -> Table:
    """A row for each variant and peer, with the case on which the first provider does worst."""
    table, clocks = _empty_table(title, "kind", "against"), _clocks(rows)
    for heading in ("timed", *clocks.values(), "lowest", "on B, Hq/Hkv, L, D"):
        table.add_column(heading, justify="right", no_wrap=True)
    by_kind = defaultdict(list)
    for row in rows:
        by_kind[row[0].case.variant].append(row)
    for kind, some in (*by_kind.items(), ("all", list(rows))):
        for peer in rows[0][0].providers[1:]:
            timed = [(x, row[0].case.shape) for row in some for x in _speedups([row], peer, False)]
            worst = (f"{min(timed)[0]:.2f}", min(timed)[1]) if timed else ("-", "-")
            means = (_mean(_speedups(some, peer, x)) for x in clocks)
            table.add_row(kind, peer, f"{len(timed)} of {len(some)}", *means, *worst)
    return table


def _empty_table(title: str, *headings: str) -> Table:
    table = Table(title=title, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in headings:
        table.add_column(heading, no_wrap=True)
    return table


def _clocks(rows: Sequence[tuple[Job, Outcome]]) -> dict[bool, str]:
    """The heading of each speed-up, by whether it counts the host's time."""
    return {False: "speed-up", True: "by clock"} if rows[0][0].by_clock else {False: "speed-up"}


def _speedups(rows: Sequence[tuple[Job, Outcome]], peer: str, by_clock: bool) -> list[float]:
    first = rows[0][0].providers[0]
    times = (median_times(*row, by_clock) for row in rows)
    return [x[peer] / x[first] for x in times if x.get(peer) and x.get(first)]


def _mean(speedups: list[float]) -> str:
    return f"{statistics.geometric_mean(speedups):.2f}" if speedups else "-"


def _kind(job: Job) -> str:
    return "decode" if job.case.decoding else "backward" if job.case.backward else "prefill"


def _label(job: Job) -> str:
    """In a table of several kinds of call."""
    if job.case.variant in ("none", "plain"):
        return _kind(job)
    return job.case.variant if _kind(job) == "prefill" else f"{_kind(job)}, {job.case.variant}"


def _us(time: float) -> str:
    return f"{time:,.{1 if time < 100 else 0}f}"
