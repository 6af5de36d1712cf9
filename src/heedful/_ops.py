"""The `torch.library` operators, through which compilers and tracers see a call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from heedful import _dispatch
from heedful._backends import Result
from heedful._backends import torch as torch_backend
from heedful._core.autocast import autocast
from heedful._core.call import Settings, Tensors, Variant, check_are_tensors
from heedful._core.problem import check_call, lse_shape, needs_gradients, output_layout, wide_dtype

# The fields of `Tensors`, then those of `Variant`.
CALL = (
    "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? prefix, Tensor? documents, "
    "Tensor? alibi, Tensor? sinks, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, "
    "SymInt? left, SymInt? right, bool top_left, float? scale, float dropout, "
    "SymInt? shared_prefix, float? softcap, bool return_lse, "
    "SymInt max_seqlen_q, SymInt max_seqlen_k"
)
TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)

library = torch.library.Library("heedful", "DEF")
library.define(f"attention({CALL}, str? backend) -> (Tensor, Tensor)", tags=TAGS)
library.define(f"attention_weights({CALL}) -> (Tensor, Tensor)")
library.define("merge(Tensor[] outputs, Tensor[] lses) -> (Tensor, Tensor)")


def attention(tensors: Tensors, parse: Callable[..., Variant], settings: Settings) -> Result:
    backend = _dispatch.forced.backend
    tensors = autocast(tensors)
    # A call that nothing is watching saves the host time of the operator and of parsing.
    if not is_watched() and (signature := _dispatch.signature_of(tensors)) is not None:
        return _dispatch.run(tensors, signature, parse, settings, backend)
    check_are_tensors(tensors)
    variant = parse(*settings)
    out, lse = torch.ops.heedful.attention.default(*tensors, *variant, backend)
    return out, lse if variant.return_lse else None


def attention_weights(tensors: Tensors, variant: Variant) -> Result:
    weights, lse = torch.ops.heedful.attention_weights.default(*tensors, *variant)
    return weights, lse if variant.return_lse else None


def merge(outputs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    out, lse = torch.ops.heedful.merge.default(outputs, lses)
    return out, lse


def is_watched() -> bool:
    return bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
    )


def unflatten(arguments: tuple[Any, ...]) -> tuple[Tensors, Variant]:
    split = len(Tensors._fields)
    return Tensors(*arguments[:split]), Variant(*arguments[split:])


def as_pair(result: Result) -> tuple[Tensor, Tensor]:
    """An operator always returns `lse`: an empty one if it was not asked for."""
    out, lse = result
    return out, out.new_empty(0, dtype=wide_dtype(out.dtype)) if lse is None else lse


def _attention(*arguments: Any) -> tuple[Tensor, Tensor]:
    tensors, variant = unflatten(arguments[:-1])
    with torch.no_grad():
        signature = _dispatch.plain_signature(tensors)
        return as_pair(_dispatch.run(tensors, signature, Variant, variant, arguments[-1]))


def _attention_autograd(*arguments: Any) -> Any:
    tensors, variant = unflatten(arguments[:-1])
    # Dropout is traced through too, so that compilers see that it is random.
    if needs_gradients(tensors) or variant.dropout > 0:
        return as_pair(_dispatch.run_with_gradients(tensors, variant, arguments[-1]))
    with torch._C._AutoDispatchBelowAutograd():
        return torch.ops.heedful.attention.default(*arguments)


def _attention_fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    tensors, variant = unflatten(arguments[:-1])
    q = tensors.q
    out = q.new_empty_strided(*output_layout(q, check_call(tensors, variant).v_dim))
    lse = q.new_empty(lse_shape(q), dtype=wide_dtype(q.dtype)) if variant.return_lse else None
    return as_pair((out, lse))


def _attention_weights(*arguments: Any) -> tuple[Tensor, Tensor]:
    tensors, variant = unflatten(arguments)
    check_call(tensors, variant)
    return as_pair(torch_backend.weights(tensors, variant))


library.impl("attention", _attention, "CompositeExplicitAutograd")
library.impl("attention", _attention_autograd, "Autograd")
torch.library.register_fake("heedful::attention", _attention_fake, lib=library)
library.impl("attention_weights", _attention_weights, "CompositeImplicitAutograd")
library.impl("merge", torch_backend.merge, "CompositeImplicitAutograd")
