"""Adding a result to the user's cache, beside whatever other processes have added."""

import os
import stat
from pathlib import Path

from filelock import FileLock

from heedful._runtime.tuning import store
from heedful._runtime.tuning.store import Entries
from heedful._tools.results.files import InputError, write_atomically

LOCK_SECONDS = 60


def save(entries: Entries) -> bool:
    """Warns, once, if they cannot be kept. This process uses them either way."""
    store.user_entries().update(entries)
    path = store.cache_path()
    try:
        store.read(path)  # so that not even a lock is left beside another program's file
        if reason := why_read_only(path):
            raise InputError(f"{path}: {reason}")
        if entries:
            _merge(path.resolve(), entries)
    except (store.UnusableError, InputError, OSError) as error:
        store.warn_unusable(path, error)
        return False
    return True


def why_read_only(path: Path) -> str | None:
    nearest = next(x for x in path.parents if os.path.exists(x))
    if not nearest.is_dir():
        return f"{nearest} is not a folder"
    for x in (nearest, path):
        # Root may write anything, and renaming ignores a file's own mode, but both were meant.
        if os.path.exists(x) and not (os.access(x, os.W_OK) and x.stat().st_mode & stat.S_IWUSR):
            return "read-only" if x is path else "its folder is read-only"
    return None


def _merge(path: Path, entries: Entries) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock", LOCK_SECONDS):
        text = store.as_text(store.read(path) | entries)
        if len(text) > store.MOST_BYTES:
            raise InputError(f"{path}: full, at {store.MOST_BYTES // 2**20} MiB")
        write_atomically(path, text)
