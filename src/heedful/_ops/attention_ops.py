"""The way from a call to a plan: directly, or through an operator that tracers can see."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from heedful._backends import torch as torch_backend
from heedful._backends.base import Plan, Result, TrainingPlan
from heedful._dispatch import plans
from heedful._dispatch.choice import backend_for, choose
from heedful._dispatch.scope import forced
from heedful._ops import autograd, training_ops
from heedful._ops.library import CALL, as_pair, define, is_watched, library, unflatten
from heedful._ops.value_checks import check_readable_numbers, with_checks
from heedful._spec import torch_private as private
from heedful._spec.autocast import autocast
from heedful._spec.dropout import draw_seed
from heedful._spec.errors import UnsupportedError
from heedful._spec.options import Settings, Tensors, Variant, check_are_tensors
from heedful._spec.problem import check_call, lse_shape, needs_gradients, output_layout, wide_dtype
from heedful._spec.scale import check_scale, fold_scale


def attention(
    tensors: Tensors, parse: Callable[..., Variant], settings: Settings, tokens_first: bool = False,
    casts: bool = True, deterministic: bool = False,
) -> Result:  # fmt: skip
    """`tokens_first` asks for that order in the output's memory, where it is free.

    `casts` follows autocast. `deterministic` is for the backward pass, whatever PyTorch's switch.
    """
    backend = forced.backend
    if casts and private.is_any_autocast_enabled():
        tensors = autocast(tensors)
    # A call that nothing is watching saves the host time of the operator and of parsing.
    if not is_watched() and tensors.q is not None:
        call = parse, settings, backend, tokens_first, deterministic
        if (plan := plans.find(_plan, call, tensors, tensors, call)) is not None:
            return plan(tensors)  # type: ignore[no-any-return]
    check_are_tensors(tensors)
    variant = parse(*settings)
    _check_eight_bit(tensors, variant)
    if _is_transformed_eagerly() if is_watched() else needs_gradients(tensors):
        return autograd.attend(autograd.Setting(variant, backend, deterministic), tensors)
    out, lse = ATTENTION(*tensors, *variant, backend, deterministic)
    return out, lse if variant.return_lse else None


def _plan(keep: plans.Keep, tensors: Tensors, call: tuple[Any, ...]) -> Plan:
    """The operator's settings are parsed already, so its `parse` is `Variant` itself."""
    parse, settings, backend, tokens_first, deterministic = call
    variant, through_operator = parse(*settings), parse is Variant
    if tensors.k is None or tensors.v is None:
        check_are_tensors(tensors)
    _check_eight_bit(tensors, variant)
    if (differentiable := needs_gradients(tensors)) or variant.dropout > 0:
        forward = training_ops.plan_forward(
            keep, tensors, variant, backend, through_operator, forward_only=not differentiable
        )
        if differentiable:
            given = max(place for place, x in enumerate(tensors, 1) if x is not None)
            setting = autograd.Setting(variant, backend, deterministic, forward, given)
            return functools.partial(autograd.attend, setting)
        return functools.partial(_run_with_dropout, forward, variant)

    def plan_anew() -> Plan:
        problem = check_call(tensors, variant)
        problem = replace(problem, through_operator=through_operator, tokens_first=tokens_first)
        return backend_for(problem, backend).plan(problem)

    facts = _plan, backend, through_operator, tokens_first
    return with_checks(plans.of_family(keep, facts, plan_anew, variant, tensors), tensors, variant)


def _run_with_dropout(plan: TrainingPlan, variant: Variant, tensors: Tensors) -> Result:
    out, statistics, _ = plan(tensors, draw_seed(tensors.q.device))
    return out, statistics[0].clone() if variant.return_lse else None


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


def _check_eight_bit(tensors: Tensors, variant: Variant) -> None:
    """A traced call asks its back end only when it runs, and by then autograd is out of sight."""
    if variant.precision is not None and (needs_gradients(tensors) or variant.dropout > 0):
        raise UnsupportedError(
            f"precision={variant.precision!r} is for inference, and has neither gradients nor "
            "dropout: use torch.no_grad() and dropout=0"
        )


def _is_transformed_eagerly() -> bool:
    """`torch.func` cannot follow an autograd function that it meets inside an operator."""
    if torch.compiler.is_compiling() or private.is_forward_mode():
        return False
    transforms = private.transforms()
    return bool(transforms) and "Functionalize" not in transforms


def _attention(*arguments: Any) -> tuple[Tensor, Tensor]:
    tensors, variant, backend, *_ = unflatten(arguments, Tensors, Variant)
    call = Variant, variant, backend, False, False
    return as_pair(plans.require(_plan, call, tensors, tensors, call)(tensors))


def _attention_autograd(*arguments: Any) -> Any:
    tensors, variant, backend, *deterministic = unflatten(arguments, Tensors, Variant)
    # Dropout is traced through too, so that compilers see that it is random.
    if not needs_gradients(tensors) and variant.dropout == 0:
        with private.below_autograd():
            return ATTENTION(*arguments)
    _check_eight_bit(tensors, variant)
    if private.is_forward_mode() or private.is_transformed():
        # Every transform can follow the formula's operations.
        choose(replace(check_call(tensors, variant), needs_formula=True), backend)
        check_readable_numbers(tensors, variant)
        return as_pair(torch_backend.attend_by_formula(tensors, variant))
    setting = autograd.Setting(variant, backend, any(deterministic))
    return as_pair(autograd.attend(setting, tensors))


def attention_fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    tensors, variant, *_ = unflatten(arguments, Tensors, Variant)
    q = tensors.q
    out = q.new_empty_strided(*output_layout(q, check_call(tensors, variant).v_dim))
    lse = q.new_empty(lse_shape(q), dtype=wide_dtype(q.dtype)) if variant.return_lse else None
    return as_pair((out, lse))


def _attention_weights(*arguments: Any) -> tuple[Tensor, Tensor]:
    tensors, variant = unflatten(arguments, Tensors, Variant)
    for name in ("precision", "invariant"):
        if name in check_call(tensors, variant).rare_options:
            raise UnsupportedError(f"attention_weights takes no {name}")
    return as_pair(torch_backend.weights(tensors, variant))


ATTENTION = define(
    f"attention({CALL}, str? backend, bool deterministic=False) -> (Tensor, Tensor)",
    _attention,
    attention_fake,
)
library.impl("attention", _attention_autograd, "Autograd")
library.define(f"attention_weights({CALL}) -> (Tensor, Tensor)")
library.impl("attention_weights", _attention_weights, "CompositeImplicitAutograd")
library.define("merge(Tensor[] outputs, Tensor[] lses) -> (Tensor, Tensor)")
library.impl("merge", torch_backend.merge, "CompositeImplicitAutograd")
