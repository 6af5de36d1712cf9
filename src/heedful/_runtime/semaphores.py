"""Counters that kernels find at zero and leave at zero, so that no launch has to clear them.

Beside a stream's semaphores lies room for the split-K kernel's sums, which spares an allocation.
"""

import threading
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from heedful._runtime.memory import lasting
from heedful._spec import torch_private as private
from heedful._spec.problem import Problem


class Workspace(NamedTuple):
    sums: Tensor  # float32
    semaphores: Tensor  # int32 zeros


_by_stream: dict[tuple[int, int, torch.dtype], Tensor] = {}

STREAM_SEMAPHORES = 2**13
STREAM_SUMS = 2**19
RESERVED_SEMAPHORES = 2**18
_workspaces: dict[tuple[int, int], Workspace] = {}  # by device and stream
_reserves: dict[int, Tensor] = {}  # by device: what no captured launch has taken yet
_stocked: set[int] = set()  # the devices where that is at least half
_taken: dict[tuple[int, int, int], Tensor] = {}  # by device, address of the sums, and count
_lock = threading.Lock()


def counter_source(problem: Problem) -> Callable[[Tensor], Tensor]:
    # torch.compile's CUDA graphs refuse memory that is kept from a warm-up call.
    keeps = problem.device.type == "cuda" and not problem.through_operator
    return _stream_counter if keeps else _new_counter


def _new_counter(like: Tensor) -> Tensor:
    """Four bytes in the dtype of `like`, so that any tensor can stand in where none is needed."""
    return like.new_zeros(4 // like.itemsize)


def _stream_counter(like: Tensor) -> Tensor:
    """Launches on one stream take turns, so they can share a counter and save zeroing it."""
    device = like.get_device()
    # A graph may be replayed on any stream, beside any other launch.
    if device != private.current_gpu() or private.is_capturing():
        return _new_counter(like)
    key = (device, private.current_stream(device), like.dtype)
    if (counter := _by_stream.get(key)) is None:
        counter = _by_stream[key] = lasting(like.device, lambda: _new_counter(like))
    return counter


def workspace_source(device: torch.device, sums: int, count: int) -> Callable[[bool], Workspace]:
    """Each call gives at least `sums` entries and `count` semaphores, for the next launch alone.

    It is told whether new memory may outlive the call.
    """
    index, is_small = device.index, sums <= STREAM_SUMS

    def fresh(may_keep: bool) -> Workspace:
        return Workspace(_room(sums, device), _zeros(count, device))

    def shared(may_keep: bool) -> Workspace:
        if index != private.current_gpu():
            return fresh(may_keep)
        if private.is_capturing():
            room = _room(sums, device)
            taken = _take_reserved(index, room.data_ptr(), count)
            return Workspace(room, _zeros(count, device) if taken is None else taken)
        kept = _workspaces.get(key := (index, private.current_stream(index)))
        if may_keep and (kept is None or index not in _stocked):
            reserve_semaphores(device)
            if kept is None:
                kept = _workspaces.setdefault(key, lasting(device, lambda: _for_stream(device)))
        if kept is None:
            return fresh(may_keep)
        return kept if is_small else Workspace(_room(sums, device), kept.semaphores)

    return shared if device.type == "cuda" and count <= STREAM_SEMAPHORES else fresh


def reserve_semaphores(device: torch.device) -> None:
    """Set zeros aside for CUDA graphs, where clearing them would add a node to every replay."""
    capturing = device.type != "cuda" or torch.cuda.is_current_stream_capturing()
    if not capturing and device.index not in _stocked:
        with _lock:
            _reserves[device.index] = lasting(device, lambda: _zeros(RESERVED_SEMAPHORES, device))
            _stocked.add(device.index)


def _take_reserved(index: int, address: int, count: int) -> Tensor | None:
    """Graphs hold bare addresses, and nothing says when one is dropped, so these are never freed.

    But launches whose sums lie at one address never run side by side, so they share theirs.
    """
    with _lock:
        if (taken := _taken.get(key := (index, address, count))) is not None:
            return taken
        if (reserve := _reserves.pop(index, None)) is None:
            return None
        count += -count % 4  # keeps the rest aligned
        if len(reserve) - count >= STREAM_SEMAPHORES:
            _reserves[index] = reserve[count:]
        if len(reserve) - count < RESERVED_SEMAPHORES // 2:
            _stocked.discard(index)
        _taken[key] = reserve
        return reserve


def _for_stream(device: torch.device) -> Workspace:
    return Workspace(_room(STREAM_SUMS, device), _zeros(STREAM_SEMAPHORES, device))


def _zeros(count: int, device: torch.device) -> Tensor:
    return torch.zeros(count, dtype=torch.int32, device=device)


def _room(count: int, device: torch.device) -> Tensor:
    return torch.empty(count, dtype=torch.float32, device=device)
