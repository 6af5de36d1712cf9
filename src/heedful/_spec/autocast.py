"""Autocast, applied as PyTorch applies it to its own attention."""

import contextlib

import torch
from torch import Tensor

from heedful._spec import torch_private as private
from heedful._spec.options import Tensors, check_are_tensors


def autocast(tensors: Tensors) -> Tensors:
    """Cast q, k and v. A mask is left as it is, since back ends read it in any dtype."""
    if not private.is_any_autocast_enabled():
        return tensors
    check_are_tensors(tensors)
    device_type = tensors.q.device.type
    if device_type == "meta" or not torch.is_autocast_enabled(device_type):
        return tensors
    dtype = torch.get_autocast_dtype(device_type)
    q, k, v, *options = tensors
    return Tensors(_cast(q, dtype), _cast(k, dtype), _cast(v, dtype), *options)


def without_autocast(x: Tensor) -> contextlib.AbstractContextManager[object]:
    if private.is_any_autocast_enabled() and not x.is_meta:
        return torch.autocast(x.device.type, enabled=False)
    return contextlib.nullcontext()


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x
