"""The order of choice: an explicit config, the user's cache, the heuristic."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from heedful._runtime.tuning import store
from heedful._runtime.tuning.keys import Key
from heedful._runtime.tuning.space import C, Knobs, Space

Choices = dict[Key, tuple[Space[Any], Any]]  # each with the config that it got

explicit: dict[str, Knobs] = {}  # by kernel, for the whole process
_trial: tuple[Mapping[Key, Knobs], Choices] | None = None


def choose(kernel: str, space: Space[C], make_key: Callable[[], Key | None]) -> list[C]:
    """The configs to try in turn until one fits. A call with no key is never tuned."""
    if kernel in explicit:
        return [_configure(kernel, space, explicit[kernel])]
    entries = store.user_entries() if _trial is None else {}
    if (_trial is None and not entries) or (key := make_key()) is None:
        return list(space.defaults)
    configs = _look_up(key, space, entries)
    if _trial is not None:
        candidates, choices = _trial
        configs = [_configure(kernel, space, candidates[key])] if key in candidates else configs
        choices[key] = space, configs[0]
    return configs


def _look_up(key: Key, space: Space[C], entries: store.Entries) -> list[C]:
    if key in entries and (knobs := entries[key].config) is not None:
        try:
            return list(dict.fromkeys([space.configure(knobs), *space.defaults]))
        except ValueError as error:
            store.warn_once(key, f"heedful passes over a tuned config of {key.kernel}: {error}")
    return list(space.defaults)


@contextlib.contextmanager
def trying(candidates: Mapping[Key, Knobs]) -> Iterator[Choices]:
    """Plan with these in place of the user's cache. Yields the choices that planning comes upon."""
    global _trial
    previous, _trial = _trial, (candidates, {})
    try:
        yield _trial[1]
    finally:
        _trial = previous


def _configure(kernel: str, space: Space[C], knobs: Knobs) -> C:
    try:
        return space.configure(knobs)
    except ValueError as error:
        raise ValueError(f"config of {kernel}: {error}") from None
