"""The two passes of training, from a call to a plan: through an operator if it is watched."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from heedful._backends.base import BackwardPlan, TrainingPlan
from heedful._dispatch import plans
from heedful._dispatch.choice import backend_for
from heedful._ops.library import CALL, define, is_watched, library, schema_of, unflatten
from heedful._ops.value_checks import with_checks
from heedful._spec.gradients import (
    PLANES,
    Gradients,
    Request,
    Results,
    Wanted,
    empty_gradient,
    empty_remainder,
    sources,
)
from heedful._spec.options import Tensors, Variant
from heedful._spec.problem import check_call, lse_shape, output_layout, wide_dtype

Forward = tuple[Tensor, Tensor, Tensor | None]  # the output, the statistics and the remainder


def forward(
    tensors: Tensors, variant: Variant, seed: Tensor | None, backend: str | None
) -> Forward:
    """Call this, and `backward`, where autograd records nothing."""
    call = variant, backend, False
    plan = None if is_watched() else plans.find(plan_forward, call, tensors, tensors, *call)
    found: Forward = plan(tensors, seed) if plan else FORWARD(*tensors, *variant, seed, backend)
    return found


def backward(
    tensors: Tensors, variant: Variant, results: Results, request: Request, backend: str | None,
    layout: Hashable = None,
) -> Gradients:  # fmt: skip
    """A `layout` stands for the signature of what the forward pass took and gave."""
    if not is_watched():
        signed = tensors + results if layout is None else (results.d_out, results.d_lse)
        call = variant, request, torch.are_deterministic_algorithms_enabled(), backend, False
        if plan := plans.find(_plan_backward, (call, layout), signed, tensors, results, call):
            return plan(tensors, results)  # type: ignore[no-any-return]
    wanted, deterministic, merged = request
    gradients = BACKWARD(*tensors, *variant, *results, list(wanted), deterministic, merged, backend)
    return Gradients(*(x if needed else None for x, needed in zip(gradients, wanted, strict=True)))


def plan_forward(
    keep: plans.Keep, tensors: Tensors, variant: Variant, backend: str | None,
    through_operator: bool, forward_only: bool = False,
) -> TrainingPlan:  # fmt: skip
    def plan_anew() -> TrainingPlan:
        problem = check_call(tensors, variant)
        problem = replace(problem, through_operator=through_operator, forward_only=forward_only)
        return backend_for(problem, backend).plan_training(problem)

    # A back end may serve a call's forward pass, and refuse its gradients.
    trains = any(x.requires_grad for x in tensors.qkv)
    facts = plan_forward, backend, through_operator, forward_only, trains
    return with_checks(plans.of_family(keep, facts, plan_anew, variant, tensors), tensors, variant)


def _plan_backward(
    keep: plans.Keep, tensors: Tensors, results: Results, call: tuple[Any, ...]
) -> BackwardPlan:
    variant, request, is_switched_on, backend, through_operator = call
    if is_switched_on:
        request = request._replace(deterministic=True)

    if variant.invariant:
        return _plan_with_usual_results(variant._replace(invariant=False), request, backend)

    def plan_anew() -> BackwardPlan:
        problem = check_call(tensors, variant)
        problem = replace(problem, through_operator=through_operator, request=request)
        return backend_for(problem, backend).plan_backward(problem, results, request)

    kinds = [x if x is None else (x.dtype, x.data_ptr() & 15) for x in results]
    facts = request, backend, through_operator, *kinds
    return plans.of_family(keep, facts, plan_anew, variant, tensors, results)


def _plan_with_usual_results(
    variant: Variant, request: Request, backend: str | None
) -> BackwardPlan:
    """An invariant pass leaves no statistics for a backward kernel, so the usual pass runs too."""

    def run(tensors: Tensors, results: Results) -> Gradients:
        usual = forward(tensors, variant, None, backend)
        results = Results(None, *usual, results.d_out, results.d_lse)
        return backward(tensors, variant, results, request, backend)

    return run


def _forward_operator(*arguments: Any) -> Forward:
    tensors, variant, seed, backend = unflatten(arguments, Tensors, Variant)
    call = variant, backend, True
    plan = plans.require(plan_forward, call, tensors, tensors, *call)
    out, statistics, remainder = plan(tensors, seed)
    return out, statistics, empty_remainder(out).zero_() if remainder is None else remainder


def _forward_fake(*arguments: Any) -> Forward:
    tensors, variant, *_ = unflatten(arguments, Tensors, Variant)
    q = tensors.q
    out = q.new_empty_strided(*output_layout(q, check_call(tensors, variant).v_dim))
    statistics = q.new_empty((PLANES, *lse_shape(q)), dtype=wide_dtype(q.dtype))
    return out, statistics, empty_remainder(out)


def _backward_operator(*arguments: Any) -> tuple[Tensor, ...]:
    tensors, variant, results, wanted, *rest, backend = unflatten(
        arguments, Tensors, Variant, Results
    )
    request = Request(Wanted(*wanted), *rest)
    call = variant, request, torch.are_deterministic_algorithms_enabled(), backend, True
    plan = plans.require(_plan_backward, call, tensors + results, tensors, results, call)
    return tuple(tensors.q.new_empty(0) if x is None else x for x in plan(tensors, results))


def _backward_fake(*arguments: Any) -> tuple[Tensor, ...]:
    tensors, _, _, wanted, *_ = unflatten(arguments, Tensors, Variant, Results)
    gradients = []
    for place, x in enumerate(sources(tensors)):
        if x is None or not wanted[place]:
            gradients.append(tensors.q.new_empty(0))
        else:
            gradients.append(empty_gradient(x) if place < 3 else x.new_empty(x.shape))
    return tuple(gradients)


def _batching_rule(operator: Any) -> Callable[..., Any]:
    """For vmap. Options and dropout count the batch's items, so with those each is a call."""

    def rule(info: Any, axes: tuple[Any, ...], *arguments: Any) -> Any:
        stacked = [
            _stacked(x, axis, info.batch_size) for x, axis in zip(arguments, axes, strict=True)
        ]
        tensors, variant, *_ = unflatten(arguments, Tensors, Variant)
        if variant.dropout > 0 or tensors.has_options or variant.mods is not None:
            calls = [
                operator(*(x[item] if isinstance(x, Tensor) else x for x in stacked))
                for item in range(info.batch_size)
            ]
            results = tuple(torch.stack(parts) for parts in zip(*calls, strict=True))
            return results, (0,) * len(results)
        return _as_one_batch(operator, stacked)

    return rule


def _stacked(x: Any, axis: int | None, size: int) -> Any:
    if not isinstance(x, Tensor):
        return x
    return x.expand(size, *x.shape) if axis is None else x.movedim(axis, 0)


def _as_one_batch(operator: Any, stacked: list[Any]) -> Any:
    sizes, names = stacked[0].shape[:2], (x.name for x in operator._schema.arguments)

    def fold(name: str, x: Any) -> Any:
        if name == "statistics":
            return x.transpose(0, 1).flatten(1, 2)
        return x.flatten(0, 1) if isinstance(x, Tensor) else x

    results = operator(*map(fold, names, stacked))
    if operator is FORWARD:
        axes = 0, 1, 0
        return tuple(x.unflatten(axis, sizes) for x, axis in zip(results, axes, strict=True)), axes
    unfolded = tuple(x.unflatten(0, sizes) if x.dim() == 4 else x for x in results)
    return unfolded, tuple(0 if x.dim() == 4 else None for x in results)


FORWARD = define(
    f"attention_forward({CALL}, Tensor? seed, str? backend) -> (Tensor, Tensor, Tensor)",
    _forward_operator,
    _forward_fake,
)
BACKWARD = define(
    f"attention_backward({CALL}, {schema_of(Results)}, bool[] wanted, bool deterministic, "
    f"bool merged, str? backend) -> ({', '.join(['Tensor'] * len(Wanted._fields))})",
    _backward_operator,
    _backward_fake,
)
for _operator in (FORWARD, BACKWARD):
    torch.library.register_vmap(_operator, _batching_rule(_operator), lib=library)
