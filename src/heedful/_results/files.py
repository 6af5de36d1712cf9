"""Reading and writing users' files."""

import os
import tempfile
from pathlib import Path


class InputError(Exception):
    """Something that a command cannot use. The message is one line that names it and the cause."""


def read_bytes(path: Path, most: int) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(most + 1) if os.fstat(file.fileno()).st_size <= most else None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    if content is None or len(content) > most:
        raise InputError(f"{path}: larger than the limit of {most // 2**20} MiB")
    return content


def check_writable(path: Path) -> None:
    """So that a long run does not fail at its end."""
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"{path}: expected the name of a file in a folder that can be written")


def write_atomically(path: Path, text: str) -> None:
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".heedful-") as folder:
            draft = Path(folder, "draft")
            draft.write_text(text, "utf-8", "backslashreplace", newline="")
            draft.replace(path)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
