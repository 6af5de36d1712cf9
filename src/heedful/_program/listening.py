"""Telling the open watches of attention that does not reach us."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

T = TypeVar("T")


class _Listening:
    listener: Callable[[str, Tensor, Tensor | None, Callable[[], Any]], Any] | None = None


class _Thread(threading.local):
    is_counted = False  # inside a call that is being listed, whose own steps are no news


state, thread = _Listening(), _Thread()


def leave_to_pytorch(reason: str, q: Tensor, k: Tensor | None, call: Callable[[], T]) -> T:
    listener = state.listener
    return call() if listener is None or thread.is_counted else listener(reason, q, k, call)
