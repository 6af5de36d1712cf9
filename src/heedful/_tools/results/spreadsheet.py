"""Results as CSV: a row for each record."""

import csv
import io
import statistics
from collections.abc import Iterable
from pathlib import Path

from heedful._tools.results.files import write_atomically
from heedful._tools.results.records import Key, Measurement
from heedful._tools.results.units import unit_of

COLUMNS = ("device", "commit", *Key._fields, "unit", "status", "reason")
FIGURES = ("median", "least", "most", "samples", "TFLOP/s", "GB/s")


def write(path: Path, measurements: Iterable[Measurement]) -> None:
    text = io.StringIO()
    csv.writer(text).writerows([(*COLUMNS, *FIGURES), *map(_row, measurements)])
    write_atomically(path, text.getvalue())


def _row(x: Measurement) -> list[object]:
    names = (x.setting.device, x.setting.commit, *x.key, unit_of(x.key.metric), x.status, x.reason)
    if not x.samples:
        return [*map(_as_text, names), *[""] * len(FIGURES)]
    median = statistics.median(x.samples)
    rates = (x.flops and x.flops / median / 1e6, x.bytes and x.bytes / median / 1e3)
    return [*map(_as_text, names), median, min(x.samples), max(x.samples), len(x.samples), *rates]


def _as_text(cell: str) -> str:
    """A spreadsheet would run these as formulas."""
    return "'" + cell if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
