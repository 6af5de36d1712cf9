"""What the commands share: their console, and the types of their arguments."""

import argparse
import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

from rich.cells import cell_len
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

LONGEST_WORD = 18  # that is never folded; any number is shorter


def make_console() -> Console:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 240  # a log has no edge to fold a table at
    return console


def print_whole(console: Console, table: Table) -> None:
    """rich would cut numbers short to fit a narrow terminal. Here gaps shrink, then text folds."""
    usual, columns = console.width, table.columns
    natural = sum(_widest([str(x.header), *map(str, x.cells)]) + 2 for x in columns) + 1
    if natural > usual:
        widths = [_widest([*str(x.header).split(), *map(str, x.cells)]) for x in columns]
        floors = [
            x if y.no_wrap else _longest_word(y) for x, y in zip(widths, columns, strict=True)
        ]
        room = usual - len(columns) - 1
        while sum(widths) > room and widths != floors:
            widths[max(range(len(widths)), key=lambda n: widths[n] - floors[n])] -= 1
        for column, width in zip(columns, widths, strict=True):
            column.width, column.no_wrap, column.overflow = width, False, "fold"
        table.padding, console.width = 0, max(usual, sum(widths) + len(columns) + 1)
    console.print(table)
    console.width = usual


def _widest(texts: Iterable[str]) -> int:
    return max(map(cell_len, texts), default=0)


def _longest_word(column: Column) -> int:
    words = (word for x in (column.header, *column.cells) for word in str(x).split())
    return min(_widest(words), LONGEST_WORD)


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
