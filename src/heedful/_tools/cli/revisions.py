"""Benchmark two git revisions in turn, so that the machine's drift falls on both."""

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from heedful._tools.results import records
from heedful._tools.results.files import InputError
from heedful._tools.results.records import Measurement


def alternate(
    revisions: tuple[str, str], words: list[str], repeats: int
) -> tuple[list[Measurement], list[Measurement]]:
    """Each runs in a clone of its own, whose root and `src` are first on the import path."""
    root = _git("rev-parse", "--show-toplevel")
    commits = [
        _git("rev-parse", "--verify", "--end-of-options", f"{x}^{{commit}}") for x in revisions
    ]
    # Both sides get the config as it is now.
    words = [str(Path(x).resolve()) if os.path.isfile(x) else x for x in words]
    inner = _git("rev-parse", "--show-prefix")
    found: tuple[list[Measurement], list[Measurement]] = ([], [])
    with tempfile.TemporaryDirectory() as folder:
        trees = [Path(folder, name) for name in ("old", "new")]
        for tree, commit in zip(trees, commits, strict=True):
            _git("clone", "--quiet", "--shared", "--no-checkout", root, str(tree))
            _git("-C", str(tree), "checkout", "--quiet", "--detach", commit)
            (tree / inner).mkdir(parents=True, exist_ok=True)
        for repeat in range(repeats):
            for side in (0, 1) if repeat % 2 == 0 else (1, 0):
                out = Path(folder, f"{side}-{repeat}.json")
                _bench(trees[side], inner, [*words, "--out", str(out)])
                if not out.exists():
                    raise InputError(f"{revisions[side]}: `heedful bench` gave no results there")
                found[side].extend(records.read(out))
    return found


def _bench(tree: Path, inner: str, words: list[str]) -> None:
    paths = filter(None, [str(tree / "src"), str(tree), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, "-m", "heedful", "bench", *words]
    subprocess.run(command, cwd=tree / inner, env=environment, stdout=subprocess.DEVNULL)


def _git(*words: str) -> str:
    try:
        result = subprocess.run(["git", *words], capture_output=True, text=True)
    except OSError as error:
        raise InputError(f"git: {error.strerror}") from error
    if result.returncode:
        raise InputError(f"git {shlex.join(words)}: {result.stderr.strip()}")
    return result.stdout.strip()
