"""The user's cache of tuned configs. docs/tuning.md has the format."""

import functools
import json
import math
import os
import warnings
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from heedful._runtime.tuning.keys import Key
from heedful._runtime.tuning.space import Knobs
from heedful._spec import torch_private as private

FORMAT = "heedful tuning"
VERSION = 1
MOST_BYTES = 2**24


class Entry(NamedTuple):
    config: Knobs | None  # None if nothing beat the default
    default_us: float
    tuned_us: float
    finished: bool  # False if the search ran out of time


Entries = dict[Key, Entry]
_warned: set[Hashable] = set()


class UnusableError(Exception):
    """The message is one line that names the file and the cause."""


def cache_path() -> Path:
    folder = os.environ.get("HEEDFUL_CACHE_DIR") or private.cache_folder_of("heedful")
    return Path(os.path.expanduser(folder), "tuning.json").absolute()


@functools.cache
def user_entries() -> Entries:
    """Read once for each process. A search adds to them as it goes."""
    path = cache_path()
    try:
        return read(path)
    except UnusableError as error:
        warn_unusable(path, error)
        return {}


def warn_unusable(path: Path, error: Exception) -> None:
    warn_once(path, f"{error}. The file is left as it is, and nothing that is tuned is saved.")


def warn_once(subject: Hashable, message: str) -> None:
    if subject not in _warned:
        _warned.add(subject)
        warnings.warn(message, stacklevel=2)


def read(path: Path) -> Entries:
    try:
        if path.stat().st_size > MOST_BYTES:
            raise ValueError(f"larger than the limit of {MOST_BYTES // 2**20} MiB")
        return _parse(json.loads(path.read_bytes()))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise UnusableError(f"{path}: {error.strerror}") from error
    except json.JSONDecodeError as error:
        raise UnusableError(f"{path}: cut short, or not JSON, at line {error.lineno}") from error
    except (ValueError, RecursionError, OverflowError) as error:
        raise UnusableError(f"{path}: {error}") from error


def as_text(entries: Mapping[Key, Entry]) -> str:
    lines = (json.dumps(key._asdict() | entries[key]._asdict()) for key in sorted(entries))
    listed = ",\n".join(lines)
    return f'{{"format": "{FORMAT}", "version": {VERSION}, "entries": [\n{listed}\n]}}\n'


def _parse(content: Any) -> Entries:
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise ValueError("not a tuning cache of heedful's")
    if (version := content.get("version")) != VERSION:
        newer = type(version) is int and version > VERSION
        raise ValueError(
            f"has format version {version}, from a newer heedful; this one reads {VERSION}"
            if newer
            else f"version: expected {VERSION}"
        )
    if not isinstance(content.get("entries"), list):
        raise ValueError("entries: expected a list")
    entries = {}
    for number, record in enumerate(content["entries"], 1):
        for name, (expected, is_right) in _FIELDS.items():
            if not (isinstance(record, dict) and name in record and is_right(record[name])):
                raise ValueError(f"entry {number}: {name}: expected {expected}")
        entries[Key(*map(record.get, Key._fields))] = Entry(*map(record.get, Entry._fields))
    return entries


def _is_config(x: Any) -> bool:
    return x is None or (isinstance(x, dict) and all(type(value) is int for value in x.values()))


def _is_time(x: Any) -> bool:
    return type(x) in (int, float) and 0 < float(x) < math.inf


_FIELDS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    **dict.fromkeys(Key._fields, ("text", lambda x: isinstance(x, str))),
    "config": ("null, or names with integers", _is_config),
    **dict.fromkeys(("default_us", "tuned_us"), ("a positive number", _is_time)),
    "finished": ("true or false", lambda x: isinstance(x, bool)),
}
