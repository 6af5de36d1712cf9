"""Standing in for `torch.nn.functional.scaled_dot_product_attention`, in all threads."""

import contextlib
import threading
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from heedful._dispatch import scope


class _Patch:
    """Counts its users, so that threads may leave in any order."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.users = 0
        self.blocks = 0  # those users that are blocks of `patch_sdpa`, and not recomputations
        self.is_open = False  # compiled code guards this, and would recompile for each count
        self.original = self.stand_in = torch.nn.functional.scaled_dot_product_attention


state = _Patch()


def holds() -> bool:
    """Whether the running code's calls are ours."""
    patched = scope.current().patched
    return state.is_open if patched is None else patched


@contextlib.contextmanager
def standing_in(stand_in: Callable[..., Tensor], is_block: bool) -> Iterator[None]:
    with state.lock:
        if state.users == 0:
            state.original = torch.nn.functional.scaled_dot_product_attention
            torch.nn.functional.scaled_dot_product_attention = state.stand_in = stand_in
        _count(1, is_block)
    try:
        yield
    finally:
        with state.lock:
            _count(-1, is_block)
            if state.users == 0:
                torch.nn.functional.scaled_dot_product_attention = state.original


def _count(change: int, is_block: bool) -> None:
    state.users += change
    state.blocks += change * is_block
    state.is_open = state.blocks > 0
