"""What lets calls on one cache take turns, and lets a call that fails leave no trace."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from heedful._spec import torch_private as private
from heedful._spec.kv_source import RECEIPT_COLUMNS, VOID

# The steps that undo a call so far. None in compiled or captured code, which the host cannot undo.
Undo = list[Callable[[], object]] | None


class Turns:
    """One for each tensor of lengths. Hold `lock`, and call `begin` first."""

    def __init__(self, lengths: Tensor) -> None:
        self.lock = threading.RLock()
        self.receipts: tuple[Tensor, ...] = ()
        self._gpu = lengths.get_device() if lengths.is_cuda else None
        self._last: tuple[int, int] | None = None  # the thread and its stream

    def begin(self) -> bool:
        """Queue this call after another thread's. False in a capture, where nothing runs yet."""
        if self._gpu is None:
            return True
        if private.is_capturing():
            return False
        now = threading.get_ident(), private.current_stream(self._gpu)
        if self._last is not None and self._last[0] != now[0] and self._last[1] != now[1]:
            earlier = torch.cuda.default_stream(self._gpu)
            if self._last[1] != earlier.cuda_stream:
                earlier = torch.cuda.ExternalStream(self._last[1], self._gpu)
            torch.cuda.current_stream(self._gpu).wait_stream(earlier)
        self._last = now
        return True

    def make_receipts(self, lengths: Tensor) -> tuple[Tensor, ...]:
        shape = len(lengths), RECEIPT_COLUMNS
        with torch.inference_mode(False):
            self.receipts = tuple(lengths.new_full(shape, VOID, dtype=torch.int64) for _ in "ab")
        return self.receipts


_by_address: weakref.WeakValueDictionary[tuple[Any, ...], Turns] = weakref.WeakValueDictionary()
_lock = threading.Lock()


def turns_of(lengths: Tensor) -> Turns:
    """By address, so that an operator finds those of the cache that its tensors come from."""
    key = lengths.device, lengths.data_ptr(), lengths.shape
    with _lock:
        if (turns := _by_address.get(key)) is None:
            turns = _by_address[key] = Turns(lengths)
        return turns


def save(undo: Undo, x: Tensor, index: Any = None) -> None:
    """Call this before `x`, or `x[index]`, changes."""
    if undo is None:
        return
    if index is None:
        undo.append(functools.partial(x.copy_, x.clone()))
    else:
        old = x[index].clone() if isinstance(index, int) else x[index]
        undo.append(functools.partial(x.__setitem__, index, old))


def roll_back(undo: list[Callable[[], object]]) -> None:
    while undo:
        with contextlib.suppress(KeyboardInterrupt):  # an impatient second one; steps can repeat
            undo[-1]()
            undo.pop()
