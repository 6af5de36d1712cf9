"""What a watch has seen, as records and as text."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from heedful._program.watching.layers import pattern_of
from heedful._program.watching.log import Kind, Log, Tally


@dataclass(frozen=True)
class Row:
    """One kind of call in one module, or in the layers of a model that repeat it."""

    module: str
    call: str  # its device, dtype, sizes and options
    calls: int
    by: str  # our kernel, or the reason that the call did not reach us
    seconds: float | None  # of all the calls; on a GPU it is estimated from some
    error: float | None = None  # the largest relative error of a sample
    speedup: float | None = None  # PyTorch's time over ours


class Watch:
    """It can be read during its block, and after it."""

    def __init__(self, log: Log) -> None:
        self._log = log

    @property
    def served(self) -> list[Row]:
        """In the order of their first calls."""
        return self._rows(True)

    @property
    def missed(self) -> list[Row]:
        """The attention that did not reach heedful."""
        return self._rows(False)

    @property
    def errors(self) -> dict[str, float]:
        """With `check`, each layer's largest relative error."""
        found: dict[str, float] = {}
        for (_, layer), tally in self._log.tallies.copy().items():
            if tally.error is not None:
                found[layer] = max(tally.error, found.get(layer, 0.0))
        return found

    @property
    def fault(self) -> str | None:
        """With `check`, a sentence on the first layer that was wrong or met a NaN."""
        return self._log.fault

    def __str__(self) -> str:
        served, missed, checks = self.served, self.missed, self._log.checks
        parts = []
        if served:
            titles = ["module", "call", "calls", "time", "kernel", *["error", "speed-up"] * checks]
            parts.append(_table("Served by heedful:", titles, served))
        else:
            parts.append("heedful served no call.")
        if missed:
            titles = ["module", "call", "calls", "time", "why"]
            parts.append(_table("Not served by heedful:", titles, missed))
        if checks and served:
            parts += self._findings()
        return "\n\n".join(parts)

    __repr__ = __str__

    def _findings(self) -> list[str]:
        log, errors, parts = self._log, self.errors, []
        if log.has_eight_bits:
            lines = [[name, f"{error:.2%}"] for name, error in errors.items()]
            parts.append(_align("Relative error of each layer:", lines))
        if log.unchecked:
            options = " or ".join(sorted(log.unchecked))
            parts.append(f"Calls with {options} were checked only for NaN.")
        if log.fault is not None:
            parts.append(f"First fault: {log.fault}.")
        elif errors:
            parts.append("No fault: every sampled row is within the error rule, and none is NaN.")
        return parts

    def _rows(self, ours: bool) -> list[Row]:
        groups: dict[tuple[Kind, str], dict[str, Tally]] = {}
        for (kind, layer), tally in self._log.tallies.copy().items():
            if kind.is_ours == ours:
                groups.setdefault((kind, pattern_of(layer)), {})[layer] = tally
        return [
            self._row(kind, pattern if len(x) > 1 else next(iter(x)), list(x.values()))
            for (kind, pattern), x in groups.items()
        ]

    def _row(self, kind: Kind, module: str, tallies: list[Tally]) -> Row:
        call = kind.text
        for name in tallies[0].least:
            least, most = min(x.least[name] for x in tallies), max(x.most[name] for x in tallies)
            call = call.replace(f"{{{name}}}", str(most) if least == most else f"{least}-{most}")
        calls = sum(x.calls for x in tallies)
        error = max((x.error for x in tallies if x.error is not None), default=None)
        seconds = _on_gpu(tallies, calls) or sum(x.seconds for x in tallies) or None
        return Row(module, call, calls, kind.by, seconds, error, self._log.speedups.get(kind))


def _on_gpu(tallies: list[Tally], calls: int) -> float | None:
    """The lower median leaves out a first call, which may have compiled its kernel."""
    times = []
    for start, end in [pair for x in tallies for pair in x.events.copy()]:
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3)
    return statistics.median_low(times) * calls if times else None


def _table(heading: str, titles: list[str], rows: list[Row]) -> str:
    def cells(row: Row) -> list[str]:
        error = "-" if row.error is None else f"{row.error:.1e}"
        speedup = "-" if row.speedup is None else f"{row.speedup:.2f}x"
        return [row.module, row.call, str(row.calls), _time(row.seconds), row.by, error, speedup]

    return _align(heading, [titles, *(cells(row)[: len(titles)] for row in rows)])


def _align(heading: str, lines: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    padded = ("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
    return "\n  ".join([heading, *padded])


def _time(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.2f} ms"
