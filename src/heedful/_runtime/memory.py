"""Allocating on a GPU: results, quickly, and the memory that is kept between calls."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import Tensor

from heedful._spec.threads import in_new_thread
from heedful._spec.torch_private import current_gpu, empty_on_current_gpu

T = TypeVar("T")
_is_direct = True


def empty(
    like: Tensor, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...] | None = None
) -> Tensor:
    """PyTorch's public functions take as long as a launch, and in deterministic mode add one."""
    if _is_direct and type(like) is Tensor and like.is_cuda and like.get_device() == current_gpu():
        shape = tuple(shape)  # it takes no subclass, such as `torch.Size`
        strides = _dense_strides(shape) if strides is None else tuple(strides)
        return empty_on_current_gpu(shape, strides, dtype)  # type: ignore[no-any-return]
    if strides is None:
        return like.new_empty(shape, dtype=dtype)
    return like.new_empty_strided(shape, strides, dtype=dtype)


def lasting(device: torch.device, allocate: Callable[[], T]) -> T:
    """Outside any `use_mem_pool`, which holds for one thread.

    Callers warm up inside the pool of their CUDA graphs, and each replay of an earlier graph
    overwrites what lies there.
    """
    stream = torch.cuda.current_stream(device)

    def on_stream() -> T:
        with torch.cuda.stream(stream):
            return allocate()

    try:
        future = in_new_thread(on_stream)
    except RuntimeError:  # no thread can start while Python shuts down
        return allocate()
    return future.result()


@contextlib.contextmanager
def allocating_publicly() -> Iterator[None]:
    """In every thread, so that a `TorchFunctionMode` sees each allocation."""
    global _is_direct
    previous, _is_direct = _is_direct, False
    try:
        yield
    finally:
        _is_direct = previous


@functools.lru_cache(1024)
def _dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
