"""A comparison in words: its rows, and a comment for a pull request."""

import re
from collections import Counter
from collections.abc import Sequence

from heedful._tools.results.comparison import Change

HEADINGS = ("verdict", "provider", "variant", "shape", "dtype", "metric")
FIGURES = ("old", "new", "new / old", "95% interval")
MOST_CHARACTERS = 60_000  # GitHub refuses a comment of more than 65,536
_QUIET = ("same", "not run")


def summary(changes: Sequence[Change]) -> str:
    failing = sum(x.fails for x in changes)
    counts = ", ".join(f"{n:,} {x}" for x, n in Counter(x.verdict for x in changes).most_common())
    excused = any(x.verdict == "slower" and not x.fails for x in changes)
    note = " Host time and first-call time never fail." * excused
    if any(x.verdict == "missing" and x.fails for x in changes):
        note += " --allow-missing lets missing rows pass."
    return f"{f'Regressions: {failing:,}' if failing else 'No regression'} ({counts}).{note}"


def cells(x: Change) -> list[str]:
    figures = [
        "" if y is None else f"{y:,.{0 if y >= 1000 else 3}f}" for y in (x.old, x.new, x.ratio)
    ]
    interval = "" if x.interval is None else "{:.3f} to {:.3f}".format(*x.interval)
    return [x.verdict, *x.key, *figures, interval, x.note]


def render(changes: Sequence[Change], title: str) -> str:
    """Regressions first. Rows that did not change are only counted."""
    shown = sorted((x for x in changes if x.verdict not in _QUIET), key=lambda x: not x.fails)
    lines = [f"### {_code(title)}", "", summary(changes), ""]
    if shown:
        lines += [
            "| " + " | ".join([*HEADINGS, *FIGURES, "note"]) + " |",
            "|" + "---|" * len(HEADINGS) + "--:|" * len(FIGURES) + "---|",
        ]
    room = MOST_CHARACTERS
    for number, change in enumerate(shown):
        row = cells(change)
        row = [row[0], *map(_code, row[1:6]), *row[6:10], _code(row[10])]
        if (room := room - len(line := "| " + " | ".join(row) + " |")) < 0:
            lines += ["", f"{len(shown) - number:,} more rows are left out."]
            break
        lines.append(line)
    return "\n".join(lines) + "\n"


def _code(text: str) -> str:
    """In a code span nothing is markup, a link or a mention."""
    text = " ".join(text.split())[:300]
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    escaped = re.sub(r"(\\*)\|", r"\1\1\\|", text)
    return f"{fence} {escaped} {fence}" if text else ""
