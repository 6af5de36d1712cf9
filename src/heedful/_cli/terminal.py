"""What the commands share: their console, and the types of their arguments."""

import argparse
import sys
from contextlib import AbstractContextManager, nullcontext

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

WIDEST_CELL = 48  # longer text is folded, where a table does not fit


def make_console() -> Console:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 240  # a log has no edge to fold a table at
    return console


def print_whole(console: Console, table: Table) -> None:
    """rich would cut numbers short to fit a narrow terminal. Here the gaps and text give way."""
    usual, columns = console.width, table.columns
    cells = [max(map(cell_len, map(str, x.cells)), default=0) for x in columns]
    headings = [str(x.header) for x in columns]
    if sum(max(a, cell_len(b)) + 2 for a, b in zip(cells, headings, strict=True)) >= usual:
        for column, widest, heading in zip(columns, cells, headings, strict=True):
            column.width = max([min(widest, WIDEST_CELL), *map(cell_len, heading.split())])
            column.no_wrap, column.overflow = False, "fold"
        needed = sum((x.width or 0) + 2 for x in columns) + 1
        if needed > usual:
            table.padding, needed = 0, needed - len(columns)
        console.width = max(usual, needed)
    console.print(table)
    console.width = usual


def working_on(step: str) -> AbstractContextManager[object]:
    """Progress, on standard error: a spinner in a terminal, and a line in a log."""
    console = Console(stderr=True)
    if console.is_interactive:
        return console.status(Text(step))
    print(step, file=sys.stderr)
    return nullcontext()


def warn(message: str) -> None:
    print(f"heedful: {printable(message)}", file=sys.stderr)


def printable(text: str) -> str:
    """One line, with nothing in it that a terminal would obey."""
    return "".join(x if x.isprintable() else " " for x in text)


def positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected an integer of 1 or more, found {text!r}")
    return int(text)


def positive_number(text: str) -> float:
    if not 0 < (value := float(text)) < 1e6:
        raise argparse.ArgumentTypeError(f"expected a number above 0 and below 1e6, found {text!r}")
    return value
