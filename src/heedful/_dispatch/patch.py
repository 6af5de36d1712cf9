"""Whether PyTorch's own attention calls are ours, in all threads."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from heedful._dispatch import scope


class _Patch:
    """Counts its users, so that threads may leave in any order."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.users = 0
        self.blocks = 0  # those users that open it, which recomputations and watches do not
        self.is_open = False  # compiled code guards this, and would recompile for each count
        self.precision: str | None = None
        # A layer above supplies this. It puts our kernels into PyTorch, or takes them out.
        self.intercept: Callable[[bool], None] = lambda _: None


state = _Patch()


def holds() -> bool:
    """Whether the running code's calls are ours."""
    patched = scope.current().patched
    return state.is_open if patched is None else patched


@contextlib.contextmanager
def standing_in(is_block: bool) -> Iterator[None]:
    count(1, is_block)
    try:
        yield
    finally:
        count(-1, is_block)


def count(change: int, is_block: bool) -> None:
    with state.lock:
        state.intercept(state.users + change > 0)
        state.users += change
        state.blocks += change * is_block
        state.is_open = state.blocks > 0
