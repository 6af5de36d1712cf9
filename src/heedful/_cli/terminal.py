"""What the commands share: their console, and the types of their arguments."""

import argparse
import sys

from rich.console import Console


def make_console() -> Console:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 240  # a log has no edge to fold a table at
    return console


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
