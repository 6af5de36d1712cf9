"""The files of the code that is measured, found without importing any of it."""

import hashlib
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import heedful
from heedful._tools.results.programs import output_of

CODE_SUFFIXES = (".py", ".so", ".pyd", ".c", ".cpp", ".h", ".hpp", ".cu", ".cuh", ".wgsl")


def module_files(providers: Iterable[str]) -> list[Path]:
    """Where each `module:function` among them may be defined."""
    modules = [x.partition(":")[0].replace(".", "/") for x in providers if ":" in x]
    places = (f"{x}{ending}" for x in modules for ending in (".py", "/__init__.py"))
    paths = (Path(root, x) for x in places for root in (os.getcwd(), *sys.path))
    return [x for x in paths if os.path.isfile(x)]


def fingerprint(providers: Iterable[str]) -> str:
    """Changes with an edit to a tracked file, to heedful, or to code near a provider's."""
    folders = {x.parent for x in (Path(heedful.__file__), *module_files(providers))}
    untracked = output_of("git", "ls-files", "-z", "--others", "--exclude-standard", ":/")
    paths = {*untracked.split("\0"), *(x for folder in folders for x in _files_below(folder))}
    code = sorted(x for x in paths if x.endswith(CODE_SUFFIXES) and os.path.isfile(x))
    stamps = [(x, os.path.getmtime(x), os.path.getsize(x)) for x in code]
    changes = output_of("git", "diff", "--no-ext-diff", "HEAD")
    return hashlib.sha256(repr([stamps, changes]).encode()).hexdigest()


def _files_below(folder: Path) -> Iterator[str]:
    for parent, inner, names in os.walk(folder):
        inner[:] = [x for x in inner if not x.startswith(".") and x != "site-packages"]
        yield from (os.path.join(parent, x) for x in names)
