"""Tile counters for persistent kernels, which find theirs at zero and leave it at zero."""

import torch
from torch import Tensor

_by_stream: dict[tuple[int, int, torch.dtype], Tensor] = {}


def new_counter(like: Tensor) -> Tensor:
    """Four bytes in the dtype of `like`, so that any tensor can stand in where none is needed."""
    return like.new_zeros(4 // like.itemsize)


def stream_counter(like: Tensor) -> Tensor:
    """Launches on one stream take turns, so they can share a counter and save zeroing it."""
    device = like.get_device()
    # A graph may be replayed on any stream, beside any other launch.
    if device != torch._C._cuda_getDevice() or torch._C._cuda_isCurrentStreamCapturing():
        return new_counter(like)
    key = (device, torch._C._cuda_getCurrentRawStream(device), like.dtype)
    if (counter := _by_stream.get(key)) is None:
        counter = _by_stream[key] = new_counter(like)
    return counter
