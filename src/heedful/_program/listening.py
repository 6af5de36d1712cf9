"""Telling the open watches of attention that did not reach us."""

import contextlib
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager

from torch import Tensor

Listener = Callable[[str, Tensor, Tensor | None], AbstractContextManager[object]]
_NOTHING = contextlib.nullcontext()


class _Listening:
    listener: Listener | None = None


class _Thread(threading.local):
    is_counted = False  # inside a call that has been listed, whose own steps are no news


state, thread = _Listening(), _Thread()


def left_to_pytorch(reason: str, q: Tensor, k: Tensor | None) -> AbstractContextManager[object]:
    """A block around the call."""
    listener = state.listener
    return _NOTHING if listener is None or thread.is_counted else listener(reason, q, k)
