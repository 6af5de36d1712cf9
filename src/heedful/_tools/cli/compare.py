"""Say, case by case, whether new results are faster, slower or the same."""

import argparse
import shlex
from pathlib import Path

from rich import box
from rich.table import Table

from heedful._tools.bench.sources import module_files
from heedful._tools.cli.revisions import alternate
from heedful._tools.cli.terminal import (
    make_console,
    positive_integer,
    positive_number,
    print_whole,
    printable,
)
from heedful._tools.results import markdown, records
from heedful._tools.results.comparison import compare, pool
from heedful._tools.results.files import InputError, check_output, write_atomically
from heedful._tools.results.records import Key, Measurement


def add_command(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("old", metavar="OLD", help="a result file, ours or PyTorch's; with --bench, a git revision")
    add("new", metavar="NEW")
    add("--markdown", type=Path, metavar="FILE", help="write a comment for a pull request here")
    add("--provider", action="append", metavar="NAME", help="compare only these; repeat it")
    add(
        "--threshold", type=positive_number, default=3.0, metavar="PERCENT",
        help="smaller changes are the same; default: 3",
    )  # fmt: skip
    add("--allow-missing", action="store_true", help="pass although NEW lacks rows that OLD has")
    add("--across-devices", action="store_true", help="compare although the devices differ")
    add("--bench", metavar="ARGUMENTS", help="run `heedful bench ARGUMENTS` on both revisions")
    add(
        "--repeats", type=positive_integer, default=2, metavar="N",
        help="with --bench, the runs of each revision; default: 2",
    )  # fmt: skip
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    names = arguments.old, arguments.new
    try:
        words = shlex.split(arguments.bench or "")
    except ValueError as error:
        raise InputError(f"--bench: {error}") from error
    if arguments.markdown:
        check_output(arguments.markdown, [*map(Path, (*names, *words)), *module_files(words)])
    if arguments.bench is None:
        old, new = (records.read(Path(x)) for x in names)
    else:
        old, new = alternate(names, words, arguments.repeats)
    devices = list(map(_device_of, names, (old, new)))
    if devices[0] != devices[1] and not arguments.across_devices:
        raise InputError(
            f"{names[0]} is from {devices[0]!r} and {names[1]} from {devices[1]!r}; "
            "--across-devices compares them anyway"
        )
    chosen = [records.PROVIDER_ALIASES.get(x, x) for x in arguments.provider or ()]
    if missing := set(chosen) - {x.key.provider for x in new}:
        raise InputError(f"{names[1]}: has no provider {min(missing)!r}")
    before, after = (
        pool(x for x in side if not chosen or x.key.provider in chosen) for side in (old, new)
    )
    if not before.keys() & after.keys():
        raise InputError(f"{names[0]} and {names[1]} have no case in common")
    _check_units(names, [x for x in old + new if x.key in before and x.key in after])
    changes = compare(before, after, arguments.threshold / 100, arguments.allow_missing)

    table = Table(*markdown.HEADINGS, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in markdown.FIGURES:
        table.add_column(heading, justify="right")
    table.add_column("note")
    for change in sorted(changes, key=lambda x: x.fails):
        table.add_row(*map(printable, markdown.cells(change)), style="red" * change.fails)
    console = make_console()
    print_whole(console, table)
    console.print(markdown.summary(changes))
    if arguments.markdown:
        title = f"{_label(names[0], old)} to {_label(names[1], new)} on {devices[1]}"
        write_atomically(arguments.markdown, markdown.render(changes, title))
    return int(any(x.fails for x in changes))


def _device_of(name: str, side: list[Measurement]) -> str:
    first, *others = dict.fromkeys(x.setting.device for x in side)
    if others:
        raise InputError(f"{name}: holds results of both {first!r} and {others[0]!r}")
    return first


def _check_units(names: tuple[str, str], measurements: list[Measurement]) -> None:
    """Of the metrics that are not ours, and so were not converted."""
    first: dict[Key, str] = {}
    for x in measurements:
        if x.unit and first.setdefault(x.key, x.unit).lower() != x.unit.lower():
            raise InputError(
                f"{names[0]} and {names[1]} give {x.key.metric!r} in both {first[x.key]!r} "
                f"and {x.unit!r}; convert one of them"
            )


def _label(name: str, side: list[Measurement]) -> str:
    return side[0].setting.commit[:10] or Path(name).name
