"""How a table's results stand against its targets."""

import math
import statistics
from collections.abc import Iterator, Sequence

from heedful._tools.bench.run import Job, Outcome
from heedful._tools.bench.sections import NEARLY_ALL, Target
from heedful._tools.cli.bench_tables import median_times


def describe_target(target: Target, rows: Sequence[tuple[Job, Outcome]]) -> str | None:
    """None if no case of it was run. A case with no time, on either side, is not counted."""
    rows = [x for x in rows if target.only in x[0].case.variant]
    speedups, rates = [], []
    for job, outcome in rows:
        times = median_times(job, outcome, target.by_clock)
        theirs = [times[peer] for peer in target.peers if peer in times]
        if ours := times.get("heedful"):
            rates.append((outcome["heedful"].flops or 0) / ours / 1e6)
            speedups += [min(theirs) / ours] if theirs else []
    if not rows:
        return None
    if not (timed := speedups if target.peers else rates):
        return f"Target not judged: no case has a time for {' and '.join(_sides(target))}."
    parts = [
        f"{name} {found:,.2f} ({'meets' if found >= aim else 'MISSES'} {round(aim, 2):,g})"
        for name, found, aim in _figures(target, sorted(speedups), rates)
        if aim is not None
    ]
    where = (
        target.only,
        target.peers and f"over {' or '.join(target.peers)}",
        target.by_clock and "by the clock",
        f"{len(timed)} of {len(rows)} cases",
    )
    return f"Target for an H100, {', '.join(x for x in where if x)}: {'; '.join(parts)}."


def _sides(target: Target) -> list[str]:
    return ["heedful", " or ".join(target.peers)] if target.peers else ["heedful"]


def _figures(
    target: Target, speedups: list[float], rates: list[float]
) -> Iterator[tuple[str, float, float | None]]:
    if speedups:
        yield "geometric mean", statistics.geometric_mean(speedups), target.mean
        yield "lowest", speedups[0], target.least
        reached = speedups[-math.ceil(NEARLY_ALL * len(speedups))]
        yield f"{NEARLY_ALL:.0%} reach", reached, target.nearly_all
    yield "TFLOP/s", min(rates), target.tflops
