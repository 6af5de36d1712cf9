"""The `heedful` command."""

import argparse
from collections.abc import Sequence

from heedful._cli import bench
from heedful._core.errors import UnsupportedError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="heedful", description="Exact, fused attention.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    bench.add_command(commands.add_parser("bench", help=bench.__doc__, description=bench.__doc__))
    arguments = parser.parse_args(argv)
    try:
        status: int = arguments.run(arguments)
    except UnsupportedError as refusal:
        parser.exit(2, f"heedful: {refusal}\n")
    except KeyboardInterrupt:
        return 130
    return status
