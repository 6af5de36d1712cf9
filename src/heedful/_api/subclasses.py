"""The drop-in for `DTensor`, jagged tensors and other subclasses, by way of their plain tensors."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from heedful._ops import attention_ops
from heedful._spec import torch_private as private
from heedful._spec.options import pack, parse_variant, split_options

_PLAIN = (Tensor, torch.nn.Parameter, *private.TRACED_TYPES)
_BATCH, _HEADS = 0, 1


def is_special(x: Any) -> bool:
    if type(x) in _PLAIN:
        return bool(x.is_nested)
    return hasattr(type(x), "__torch_function__")


def is_distributed(x: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import
    return module is not None and isinstance(x, module.DTensor)


def why_not(q: Any, k: Any, v: Any, mask: Any, dropout: float, causal: bool) -> str | None:
    """The reason that only PyTorch can serve a call with such tensors."""
    given = [x for x in (q, k, v, mask) if x is not None]
    if not all(isinstance(x, Tensor) for x in (q, k, v, *given)):
        return "its arguments are not all tensors"
    if any(is_distributed(x) for x in given):
        return _why_not_sharded(q, k, v, mask, dropout)
    if any(x.is_nested for x in given):
        return _why_not_jagged(q, k, v, mask, causal)
    for x in given:
        if type(x) not in _PLAIN and (private.has_torch_dispatch(x) or _has_own_functions(x)):
            return f"{type(x).__name__} handles PyTorch's operations itself"
    return None


def attend(dense: Callable[..., Tensor], q: Any, k: Any, v: Any, mask: Any, *rest: Any) -> Tensor:
    """`dense` takes the drop-in's arguments."""
    if is_distributed(q):
        return attend_sharded(dense, q, k, v, mask, *rest)
    if q.is_nested:
        return attend_jagged(q, k, v, *rest[:3])
    if torch.overrides.has_torch_function((q, k, v, mask)):  # which gives the result its class
        given = q, k, v, mask
        return torch.overrides.handle_torch_function(dense, given, *given, *rest)
    return dense(*(x if x is None else x.as_subclass(Tensor) for x in (q, k, v, mask)), *rest)


def _has_own_functions(x: Tensor) -> bool:
    """Unless they have seen the call already, and passed it on."""
    kinds = type(x).__mro__
    inherited = next(y for y in kinds if "__torch_function__" in vars(y)) is Tensor
    return not inherited and torch.overrides.has_torch_function((x,))


def _why_not_sharded(q: Any, k: Any, v: Any, mask: Any, dropout: float) -> str | None:
    given = [x for x in (q, k, v, mask) if x is not None]
    if not all(is_distributed(x) and x.device_mesh == q.device_mesh for x in given):
        return "its tensors are not all DTensors on one mesh"
    if dropout:
        return "DTensor keeps its own random state for dropout"
    if not (q.dim() == k.dim() == v.dim() == 4 and q.placements == k.placements == v.placements):
        return "its DTensors are not four-dimensional and placed alike"
    parts = [1, 1]
    for axis, placement in enumerate(q.placements):
        if placement.is_shard(_BATCH) or placement.is_shard(_HEADS):
            parts[placement.dim] *= q.device_mesh.size(axis)
        elif not placement.is_replicate():
            return f"its DTensors are placed by {placement!r}, not by batch or heads"
        if mask is not None and not _goes_with(mask, mask.placements[axis], placement, q):
            return "its mask is not sharded like its queries"
    if any(x.shape[axis] % parts[axis] for x in (q, k, v) for axis in (_BATCH, _HEADS)):
        return "its DTensors are sharded unevenly"
    return None


def _goes_with(mask: Any, own: Any, theirs: Any, q: Any) -> bool:
    if theirs.is_replicate():
        return bool(own.is_replicate())
    axis = theirs.dim - 4 + mask.dim()
    if axis < 0 or mask.shape[axis] == 1:  # each rank would have only its part of a gradient
        return bool(own.is_replicate() and not mask.requires_grad)
    return bool(own.is_shard(axis) and mask.shape[axis] == q.shape[theirs.dim])


def attend_sharded(
    dense: Callable[..., Tensor], q: Any, k: Any, v: Any, mask: Any, *rest: Any
) -> Tensor:
    """Each rank has whole sequences and whole groups of heads, so it needs no other."""
    out = dense(
        q.to_local(), k.to_local(), v.to_local(), mask if mask is None else mask.to_local(), *rest
    )
    return torch.distributed.tensor.DTensor.from_local(out, q.device_mesh, q.placements)


def _why_not_jagged(q: Any, k: Any, v: Any, mask: Any, causal: bool) -> str | None:
    if mask is not None or any(x.layout is not torch.jagged for x in (q, k, v)):
        return "its nested tensors have a mask, or are not all jagged"
    if torch.compiler.is_compiling() or type(q.offsets()) is not Tensor or q.is_meta:
        return "its nested tensors are being traced"
    for x in (q, k, v):
        if x.dim() != 4 or private.jagged_facts(x)[0] != 2 or x.lengths() is not None:
            return "its nested tensors have holes, or are not [batch, heads, ragged, dim]"
    if q.shape[:2] != k.shape[:2] or k.shape[:3] != v.shape[:3]:
        return "its nested tensors differ in their batches or heads, or keys and values in length"
    if causal and q.shape[2] != k.shape[2]:
        return "PyTorch's kernels differ on is_causal for nested tensors of unequal lengths"
    return None


def attend_jagged(
    q: Any, k: Any, v: Any, dropout: float, causal: bool, scale: float | None,
    precision: str | None = None,
) -> Tensor:  # fmt: skip
    (_, shortest, longest), (_, _, longest_k) = private.jagged_facts(q), private.jagged_facts(k)
    queries, keys, values = (x.transpose(1, 2).values() for x in (q, k, v))
    call = split_options(
        queries, keys, values, causal=causal, scale=scale, dropout=dropout, precision=precision
    )
    tensors, settings = pack(*call, q.offsets(), k.offsets(), longest, longest_k)
    out, _lse = attention_ops.attention(tensors, parse_variant, settings)
    return torch.nested.nested_tensor_from_jagged(
        out, q.offsets(), min_seqlen=shortest, max_seqlen=longest
    ).transpose(1, 2)
