"""Allocating results, which on a GPU takes PyTorch's public functions as long as a launch."""

import contextlib
import functools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from heedful._spec.torch_private import current_gpu, empty_on_current_gpu

_is_direct = True


def empty(
    like: Tensor, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...] | None = None
) -> Tensor:
    """On a GPU it is never filled, where PyTorch's deterministic mode would spend a launch."""
    if _is_direct and type(like) is Tensor and like.is_cuda and like.get_device() == current_gpu():
        shape = tuple(shape)  # it takes no subclass, such as `torch.Size`
        strides = _dense_strides(shape) if strides is None else tuple(strides)
        return empty_on_current_gpu(shape, strides, dtype)  # type: ignore[no-any-return]
    if strides is None:
        return like.new_empty(shape, dtype=dtype)
    return like.new_empty_strided(shape, strides, dtype=dtype)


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
