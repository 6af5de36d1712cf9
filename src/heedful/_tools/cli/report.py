"""Build a dashboard page from a folder of result files."""

import argparse
from pathlib import Path

from heedful._tools.results.files import check_output, write_atomically


def add_command(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", type=Path, metavar="FOLDER", help="result files, one for each run"
    )
    parser.add_argument(
        "--out", type=Path, required=True, metavar="FILE.html", help="the page to write"
    )
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    from heedful._tools.results import report, runs  # needs the `bench` extra

    check_output(arguments.out, runs.result_files(arguments.folder))
    write_atomically(arguments.out, report.build_page(arguments.folder))
    print(f"Wrote {arguments.out}")
    return 0
