"""A search as its user sees it: progress, then the times before and after."""

import functools
import statistics
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from heedful._runtime.tuning import store
from heedful._runtime.tuning.space import spell
from heedful._tools.search.search import Findings, Search, Task


def search_and_show(
    tasks: Sequence[Task], budget: float, again: bool, jobs: int | None, console: Console
) -> Findings:
    search = Search(again, jobs)
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn())
    try:
        with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
            bar = progress.add_task(f"tuning for up to {budget:g} s", total=len(tasks))
            search.run(tasks, budget, functools.partial(progress.advance, bar))
    finally:  # after Ctrl-C too
        if search.findings.entries:
            console.print(_table(search.findings))
        for line in _summary(search.findings, len(tasks)):
            console.print(line, markup=False, highlight=False)
    return search.findings


def _table(findings: Findings) -> Table:
    names = "default, us", "tuned, us", "speed-up"
    figures = (Column(name, justify="right", no_wrap=True) for name in names)
    table = Table("kernel, call and config", *figures, box=box.SIMPLE_HEAD)
    for key in sorted(findings.entries):
        config, default, tuned, finished = findings.entries[key]
        remark = " (from before)" if key in findings.earlier else "" if finished else " (so far)"
        times = f"{default:,.1f}", f"{tuned:,.1f}", f"{default / tuned:.2f}"
        chosen = spell(config) if config else "the default"
        table.add_row(Text(f"{key.kernel}: {key.call}\n  {chosen}{remark}"), *times)
    return table


def _summary(findings: Findings, tasks: int) -> list[str]:
    lines = []
    for kernel in sorted({key.kernel for key in findings.entries}):
        own = [x for key, x in findings.entries.items() if key.kernel == kernel]
        gain = statistics.geometric_mean(x.default_us / x.tuned_us for x in own)
        lines.append(f"{kernel}: {gain:.2f} times as fast, over {len(own)}")
    lines += [f"Passed over {fault}" for fault in findings.faults]
    lines += [f"Could not tune {failure}" for failure in findings.failures]
    if counts := findings.counts:
        lines.append(f"Candidates: {', '.join(f'{n} {kind}' for kind, n in counts.most_common())}.")
    if findings.done < tasks:
        lines.append(f"Stopped after {findings.done:,} of {tasks:,}. Run it again to go on.")
    elif not findings.entries and not findings.failures:
        lines.append("Nothing to tune: no call ran a kernel that has configs.")
    if findings.entries:
        lines.append(f"Kept in {store.cache_path()}" if findings.saved else "Not saved.")
    return lines
