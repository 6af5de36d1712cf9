"""The way from a call to a plan: directly, or through an operator that tracers can see."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from heedful import _dispatch
from heedful._backends import torch as torch_backend
from heedful._backends.base import Result
from heedful._ops import autograd
from heedful._ops.library import CALL, TAGS, as_pair, is_watched, library, unflatten
from heedful._spec.autocast import autocast
from heedful._spec.call import Settings, Tensors, Variant, check_are_tensors
from heedful._spec.problem import check_call, lse_shape, needs_gradients, output_layout, wide_dtype
from heedful._spec.scale import check_scale, fold_scale

library.define(
    f"attention({CALL}, str? backend, bool deterministic=False) -> (Tensor, Tensor)", tags=TAGS
)
library.define(f"attention_weights({CALL}) -> (Tensor, Tensor)")
library.define("merge(Tensor[] outputs, Tensor[] lses) -> (Tensor, Tensor)")


def attention(
    tensors: Tensors, parse: Callable[..., Variant], settings: Settings, tokens_first: bool = False,
    casts: bool = True, deterministic: bool = False,
) -> Result:  # fmt: skip
    """`tokens_first` asks for that order in the output's memory, where it is free.

    `casts` follows autocast. `deterministic` is for the backward pass, whatever PyTorch's switch.
    """
    backend = _dispatch.forced.backend
    if casts:
        tensors = autocast(tensors)
    watched = is_watched()
    # A call that nothing is watching saves the host time of the operator and of parsing.
    if not watched and (signature := _dispatch.signature_of(tensors)) is not None:
        return _dispatch.run(tensors, signature, parse, settings, backend, tokens_first)
    check_are_tensors(tensors)
    variant = parse(*settings)
    if _is_transformed_eagerly() if watched else needs_gradients(tensors):
        return autograd.attend(tensors, variant, backend, deterministic)
    out, lse = torch.ops.heedful.attention.default(*tensors, *variant, backend, deterministic)
    return out, lse if variant.return_lse else None


def take_scale(
    tensors: Tensors, scale: Tensor, waits: bool = False
) -> tuple[Tensor, Tensor, float]:
    """The queries, keys and number that stand for a scale in a tensor. Apply autocast first.

    It is read if no one needs it as a tensor, and reading is free or the caller `waits` anyway.
    """
    check_are_tensors(tensors)
    scale = check_scale(scale)
    if not is_watched() and not needs_gradients((scale,)):
        on_gpu = waits and scale.is_cuda and not torch.cuda.is_current_stream_capturing()
        if scale.is_cpu or on_gpu:
            return tensors.q, tensors.k, float(scale)
    return *fold_scale(tensors.q, tensors.k, scale), 1.0


def attention_weights(tensors: Tensors, variant: Variant) -> Result:
    weights, lse = torch.ops.heedful.attention_weights.default(*tensors, *variant)
    return weights, lse if variant.return_lse else None


def merge(outputs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    out, lse = torch.ops.heedful.merge.default(outputs, lses)
    return out, lse


def _is_transformed_eagerly() -> bool:
    """`torch.func` cannot follow an autograd function that it meets inside an operator."""
    if torch.compiler.is_compiling() or forward_ad._current_level >= 0:
        return False
    transforms = {x.key().name for x in torch._C._functorch.get_interpreter_stack() or ()}
    return bool(transforms) and "Functionalize" not in transforms


def _attention(*arguments: Any) -> tuple[Tensor, Tensor]:
    tensors, variant, (backend, *_) = unflatten(arguments)
    with torch.no_grad():
        signature = _dispatch.plain_signature(tensors)
        return as_pair(_dispatch.run(tensors, signature, Variant, variant, backend))


def _attention_autograd(*arguments: Any) -> Any:
    tensors, variant, (backend, *deterministic) = unflatten(arguments)
    # Dropout is traced through too, so that compilers see that it is random.
    if not needs_gradients(tensors) and variant.dropout == 0:
        with torch._C._AutoDispatchBelowAutograd():
            return torch.ops.heedful.attention.default(*arguments)
    if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        return as_pair(_dispatch.run_by_formula(tensors, variant, backend))
    return as_pair(autograd.attend(tensors, variant, backend, any(deterministic)))


def attention_fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    tensors, variant, _ = unflatten(arguments)
    q = tensors.q
    out = q.new_empty_strided(*output_layout(q, check_call(tensors, variant).v_dim))
    lse = q.new_empty(lse_shape(q), dtype=wide_dtype(q.dtype)) if variant.return_lse else None
    return as_pair((out, lse))


def _attention_weights(*arguments: Any) -> tuple[Tensor, Tensor]:
    tensors, variant, _ = unflatten(arguments)
    check_call(tensors, variant)
    return as_pair(torch_backend.weights(tensors, variant))


library.impl("attention", _attention, "CompositeExplicitAutograd")
library.impl("attention", _attention_autograd, "Autograd")
torch.library.register_fake("heedful::attention", attention_fake, lib=library)
library.impl("attention_weights", _attention_weights, "CompositeImplicitAutograd")
library.impl("merge", torch_backend.merge, "CompositeImplicitAutograd")
