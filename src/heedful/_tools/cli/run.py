"""Run a Python script with its attention served by heedful."""

import argparse
import json
import os
import subprocess
import sys

from heedful._spec.options import PRECISIONS
from heedful._tools.cli.startup import sitecustomize
from heedful._tools.results.files import InputError


def add_command(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--watch] [--check] [--precision P] (SCRIPT | -m MODULE) [ARGS ...]"
    add = parser.add_argument
    add("--watch", action="store_true", help="print a table of the attention calls at the end")
    add("--check", action="store_true", help="also compare them with float64, and time PyTorch's")
    add("--precision", choices=PRECISIONS, help="round the products' operands to 8 bits")
    add("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    add("command", nargs=argparse.REMAINDER, metavar="SCRIPT", help="and then its own arguments")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    """Python itself runs the script, so its traceback, signals and exit status are untouched."""
    command = arguments.command[arguments.command[:1] == ["--"] :]
    if not command:
        raise InputError("expected a script to run, as in: heedful run script.py")
    settings = {
        "watch": arguments.watch or arguments.check,
        "check": arguments.check,
        "precision": arguments.precision,
        "prefix": sys.prefix,
        "process": os.getpid(),
    }
    folders = os.path.dirname(sitecustomize.__file__), os.environ.get("PYTHONPATH")
    environment = os.environ | {
        sitecustomize.SETTINGS: json.dumps(settings),
        "PYTHONPATH": os.pathsep.join(filter(None, folders)),
    }
    command = [sys.executable, *["-m"] * arguments.is_module, *command]
    if os.name != "posix":  # where exec would return to the shell at once
        return subprocess.call(command, env=environment)
    os.execve(sys.executable, command, environment)
