"""The two passes of training, from a call to a plan: through an operator if it is watched."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from heedful import _dispatch
from heedful._ops.library import CALL, TAGS, is_watched, library, unflatten
from heedful._spec.call import Tensors, Variant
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
from heedful._spec.problem import check_call, lse_shape, output_layout, wide_dtype

Forward = tuple[Tensor, Tensor, Tensor | None]  # the output, the statistics and the remainder

library.define(
    f"attention_forward({CALL}, Tensor? seed, str? backend) -> (Tensor, Tensor, Tensor)", tags=TAGS
)
# After the call come the fields of `Results`, then those of `Request`.
library.define(
    f"attention_backward({CALL}, Tensor? seed, Tensor out, Tensor statistics, Tensor? remainder, "
    "Tensor d_out, Tensor? d_lse, bool[] wanted, bool deterministic, bool merged, str? backend) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    tags=TAGS,
)


def forward(
    tensors: Tensors, variant: Variant, seed: Tensor | None, backend: str | None
) -> Forward:
    """Call this, and `backward`, where autograd records nothing."""
    if not is_watched() and (signature := _dispatch.signature_of(tensors)) is not None:
        return _forward(signature, tensors, variant, seed, backend, False)
    found: Forward = torch.ops.heedful.attention_forward.default(*tensors, *variant, seed, backend)
    return found


def backward(
    tensors: Tensors, variant: Variant, results: Results, request: Request, backend: str | None
) -> Gradients:
    if not is_watched() and (signature := _dispatch.signature_of((*tensors, *results))):
        return _backward(signature, tensors, variant, results, request, backend, False)
    gradients = torch.ops.heedful.attention_backward.default(
        *tensors, *variant, *results, list(request.wanted), *request[1:], backend
    )
    pairs = zip(gradients, request.wanted, strict=True)
    return Gradients(*(x if wanted else None for x, wanted in pairs))


def _forward(
    signature: list[Any], tensors: Tensors, variant: Variant, seed: Tensor | None,
    backend: str | None, through_operator: bool,
) -> Forward:  # fmt: skip
    key = (_forward, variant, backend, through_operator, _dispatch.uses_tf32(tensors.q), *signature)
    plan = known = _dispatch.find_plan(key)
    if plan is None:
        problem = replace(check_call(tensors, variant), through_operator=through_operator)
        plan = _dispatch.backend_for(problem, backend).plan_training(problem)
    _dispatch.check_readable_boundaries(tensors, variant)
    out, statistics, remainder = plan(tensors, seed)
    if known is None:
        _dispatch.keep_plan(key, plan)
    _dispatch.check_for_nan(out, tensors)
    return out, statistics, remainder


def _backward(
    signature: list[Any], tensors: Tensors, variant: Variant, results: Results, request: Request,
    backend: str | None, through_operator: bool,
) -> Gradients:  # fmt: skip
    if torch.are_deterministic_algorithms_enabled():
        request = request._replace(deterministic=True)
    key = (request, variant, backend, through_operator, _dispatch.uses_tf32(tensors.q), *signature)
    plan = known = _dispatch.find_plan(key)
    if plan is None:
        problem = replace(check_call(tensors, variant), through_operator=through_operator)
        plan = _dispatch.backend_for(problem, backend).plan_backward(problem, results, request)
    gradients: Gradients = plan(tensors, results)
    if known is None:
        _dispatch.keep_plan(key, plan)
    return gradients


def _forward_operator(*arguments: Any) -> Forward:
    tensors, variant, (seed, backend) = unflatten(arguments)
    with torch.no_grad():
        signature = _dispatch.plain_signature(tensors)
        out, statistics, remainder = _forward(signature, tensors, variant, seed, backend, True)
        return out, statistics, empty_remainder(out).zero_() if remainder is None else remainder


def _forward_fake(*arguments: Any) -> Forward:
    tensors, variant, _ = unflatten(arguments)
    q = tensors.q
    out = q.new_empty_strided(*output_layout(q, check_call(tensors, variant).v_dim))
    return (
        out,
        q.new_empty((PLANES, *lse_shape(q)), dtype=wide_dtype(q.dtype)),
        empty_remainder(out),
    )


def _backward_operator(*arguments: Any) -> tuple[Tensor, ...]:
    tensors, variant, (*given, wanted, deterministic, merged, backend) = unflatten(arguments)
    results, request = Results(*given), Request(Wanted(*wanted), deterministic, merged)
    with torch.no_grad():
        signature = _dispatch.plain_signature((*tensors, *results))
        gradients = _backward(signature, tensors, variant, results, request, backend, True)
    return tuple(tensors.q.new_empty(0) if x is None else x for x in gradients)


def _backward_fake(*arguments: Any) -> tuple[Tensor, ...]:
    tensors, _, (*_, wanted, _, _, _) = unflatten(arguments)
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
        tensors, variant, _ = unflatten(arguments)
        if variant.dropout > 0 or any(x is not None for x in tensors[3:]):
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
    if operator is torch.ops.heedful.attention_forward.default:
        axes = 0, 1, 0
        return tuple(x.unflatten(axis, sizes) for x, axis in zip(results, axes, strict=True)), axes
    unfolded = tuple(x.unflatten(0, sizes) if x.dim() == 4 else x for x in results)
    return unfolded, tuple(0 if x.dim() == 4 else None for x in results)


for _name, _body, _fake in (
    ("attention_forward", _forward_operator, _forward_fake),
    ("attention_backward", _backward_operator, _backward_fake),
):
    _operator = getattr(torch.ops.heedful, _name).default
    library.impl(_name, _body, "CompositeExplicitAutograd")
    torch.library.register_fake(_operator, _fake, lib=library)
    torch.library.register_vmap(_operator, _batching_rule(_operator), lib=library)
