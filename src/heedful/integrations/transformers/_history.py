"""What passes leave on a cache, which keeps no positions, for the passes that go on from it.

Each fact is a bool where the host has read it, and otherwise a tensor.
"""

from typing import Any, NamedTuple

from torch import Tensor


class History(NamedTuple):
    packed: Any = False  # some row holds more than one document
    uncounted: Any = False  # some position was not its token's rank in its document
    unseen: bool = False  # compiled code or a CUDA graph adds to it, and leaves no facts


def has_history(cache: Any) -> bool:
    return (
        getattr(cache, "_heedful_packed", False) is not False
        or getattr(cache, "_heedful_uncounted", False) is not False
    )


def history_of(cache: Any, past: int | Tensor, traced: bool) -> History:
    if not isinstance(past, Tensor) and past == 0:
        return History()
    packed = getattr(cache, "_heedful_packed", False)
    uncounted = getattr(cache, "_heedful_uncounted", False)
    if traced:  # a replay would outlive the tensors
        return History(packed is True, uncounted is True, True)
    return History(packed, uncounted, getattr(cache, "_heedful_unseen", False))


def remember(cache: Any, traced: bool, packed: Any = False, uncounted: Any = False) -> None:
    if cache is not None and traced:
        cache._heedful_unseen = True
    elif cache is not None:
        cache._heedful_packed, cache._heedful_uncounted = packed, uncounted
