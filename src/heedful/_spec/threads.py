"""Leaving behind whatever PyTorch keeps for the caller's thread."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def in_new_thread(work: Callable[[], T]) -> Future[T]:
    """It has none of the caller's tracers, transforms, hooks, autocast, grad mode or memory pool.

    The future is done. An executor would refuse work once the main thread has returned.
    """
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    (thread := threading.Thread(target=run)).start()
    thread.join()
    return future
