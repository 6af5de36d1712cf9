"""The `heedful` command."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from heedful._spec.errors import UnsupportedError
from heedful._tools.cli import bench, check, compare, doctor, report, run, tune
from heedful._tools.cli.terminal import printable
from heedful._tools.results.files import InputError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="heedful", description="Exact, fused attention.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (run, bench, compare, report, tune, check, doctor):
        name, summary = module.__name__.rpartition(".")[2], module.__doc__
        module.add_command(commands.add_parser(name, help=summary, description=summary))
    if isinstance(sys.stdout, io.TextIOWrapper):  # names from files may not fit its encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = parser.parse_args(argv)
    try:
        status: int = arguments.run(arguments)
        sys.stdout.flush()
    except (InputError, UnsupportedError) as refusal:
        parser.exit(2, f"heedful: {printable(str(refusal))}\n")
    except OSError as error:  # such as a full disk under the output or a temporary folder
        _flush_or_drop_output()
        place = f"{error.filename}: " if error.filename else ""
        parser.exit(2, f"heedful: {printable(f'{place}{error.strerror or error}')}\n")
    except ModuleNotFoundError as error:
        if (name := (error.name or "").partition(".")[0]) not in ("numpy", "plotly", "scipy"):
            raise
        parser.exit(2, f"heedful: this needs {name}; in a clone, run pip install '.[bench]'\n")
    except KeyboardInterrupt:
        return 130
    return status


def _flush_or_drop_output() -> None:
    """Python would try again as it exits, and put its own status in place of ours."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
