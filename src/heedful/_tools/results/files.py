"""Reading and writing users' files."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path


class InputError(Exception):
    """Something that a command cannot use. The message is one line that names it and the cause."""


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """The system's errors in reading and writing do not say which file they are about."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error


def read_bytes(path: Path, most: int) -> bytes:
    with naming(path), path.open("rb") as file:
        content = file.read(most + 1) if os.fstat(file.fileno()).st_size <= most else None
    if content is None or len(content) > most:
        raise InputError(f"{path}: larger than the limit of {most // 2**20} MiB")
    return content


def check_output(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Before the work, so that a long run does not fail at its end."""
    target = Path(os.path.realpath(path))
    exists = os.path.lexists(target)
    is_free = not exists or (target.is_file() and os.access(target, os.W_OK))
    if not (is_free and target.parent.is_dir() and os.access(target.parent, os.W_OK)):
        raise InputError(f"{path}: expected the name of a file that can be written")
    for x in inputs:
        if exists and os.path.exists(x) and target.samefile(x):
            raise InputError(f"{path}: would overwrite the input {x}")


def write_atomically(path: Path, text: str) -> None:
    """A symbolic link is written through, and a file that exists keeps its permissions."""
    target = Path(os.path.realpath(path))
    with naming(path), tempfile.TemporaryDirectory(dir=target.parent, prefix=".heedful-") as folder:
        draft = Path(folder, "draft")
        draft.write_text(text, "utf-8", "backslashreplace", newline="")
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
