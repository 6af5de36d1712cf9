"""Attention in autograd's graph. First derivatives are fused; higher ones follow the formula."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from heedful._backends import torch as torch_backend
from heedful._backends.base import Result, TrainingPlan
from heedful._ops import training_ops
from heedful._ops.library import unflatten
from heedful._spec import torch_private as private
from heedful._spec.dropout import draw_seed
from heedful._spec.gradients import Gradients, Request, Results, Wanted, statistics_of
from heedful._spec.options import Tensors, Variant

_PLACES = [Tensors._fields.index(name) for name in Wanted._fields]


@dataclass(eq=False)
class Setting:
    """Not a tuple, which `torch.func` would take apart."""

    variant: Variant
    backend: str | None
    deterministic: bool
    plan: TrainingPlan | None = None  # of the forward pass, if nothing is watching the call
    given: int = len(Tensors._fields)  # the tensors after so many are None


def attend(setting: Setting, tensors: Tensors) -> Result:
    seed = draw_seed(tensors.q.device) if setting.variant.dropout > 0 else None
    if setting.plan is not None:
        return _apply_directly(*tensors[: setting.given], seed, setting)  # type: ignore[no-any-return]
    out, lse, *_ = _Transformable.apply(*tensors, seed, setting)
    if out.requires_grad and not _can_watch(out):
        out = out.clone()  # compilers drop this unless the caller changes it
    return out, lse


def attend_part(
    tensors: Tensors, variant: Variant, seed: Tensor | None, backend: str | None
) -> tuple[Tensor, Tensor]:
    """The output and `lse`, outside the graph."""
    with torch.no_grad():
        out, statistics, _ = training_ops.forward(tensors, variant, seed, backend)
        return out, statistics[0]


def differentiate_part(
    tensors: Tensors, variant: Variant, seed: Tensor | None, backend: str | None,
    out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None, wanted: Wanted,
) -> Gradients:  # fmt: skip
    """What the keys in `tensors` add to the gradients, given the results merged over all keys."""
    with torch.no_grad():
        results = Results(seed, out, statistics_of(lse), None, d_out, d_lse)
        request = Request(wanted, merged=True)
        return training_ops.backward(tensors, variant, results, request, backend)


class _Attention(torch.autograd.Function):
    """From a call's tensors, a seed and a setting to the output and `lse`."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Result:
        *given, seed, setting = arguments
        out, statistics, remainder = setting.plan(Tensors(*given), seed)
        _save(ctx, arguments, out, statistics, remainder, watches=not out.is_inference())
        if private.saved_tensors_hook() is None:
            ctx.addresses = _addresses(given)
        return out, statistics[0].clone() if setting.variant.return_lse else None

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, *_: None) -> Any:
        *given, seed, out, statistics, remainder = ctx.saved_tensors
        tensors, setting, witness = Tensors(*given), ctx.setting, ctx.witness
        # Unless hooks or the caller have exchanged them, these are laid out as they were.
        is_as_saved = ctx.addresses and ctx.addresses == _addresses(given)
        if witness is None:
            out = out.detach()
        elif witness._version != ctx.version:
            out = attend_part(tensors, setting.variant, seed, setting.backend)[0]
        d_out = torch.zeros_like(out) if d_out is None else d_out
        results = Results(seed, out, statistics, remainder, d_out, d_lse)
        request = _request_for(ctx.needs_input_grad[: len(given)], setting.deterministic)
        if not (torch.is_grad_enabled() or private.is_transformed() or private.is_forward_mode()):
            q, k, v, mask, alibi, sinks, tables = training_ops.backward(
                tensors, setting.variant, results, request, setting.backend,
                setting if is_as_saved else None,
            )  # fmt: skip
            by_place = q, k, v, mask, None, None, alibi, sinks, None, None, None, None, tables, None
            return *by_place[: len(given)], None, None
        differentiate = _gradients_by_formula if private.is_forward_mode() else _Gradients.apply
        gradients = differentiate(*tensors, *results, _Asked(setting, request))
        return _spread(gradients, _wanted_places(request.wanted), len(given) + 2)


_apply_directly = private.bare_apply(_Attention)


class _Transformable(_Attention):
    """The same in the form that `torch.func` needs, which takes longer. It also serves tracers."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Any:
        *given, seed, setting = arguments
        variant = setting.variant
        out, statistics, rest = training_ops.forward(
            Tensors(*given), variant, seed, setting.backend
        )
        return out, statistics[0].clone() if variant.return_lse else None, statistics, rest

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        out, _, statistics, remainder = output
        ctx.mark_non_differentiable(statistics)
        _save(ctx, inputs, out, statistics, remainder, _can_watch(out))


def _save(
    ctx: Any, arguments: tuple[Any, ...], out: Tensor, statistics: Tensor, remainder: Tensor | None,
    watches: bool,
) -> None:  # fmt: skip
    """A caller may change the output in place, and the backward pass then computes it again.

    The witness tells of such a change. It shares the output's version, but not its memory.
    """
    *tensors, ctx.setting = arguments
    ctx.witness = ctx.addresses = None
    if watches:
        ctx.witness = witness = out.detach()
        ctx.version, witness.data, out = out._version, _nothing_on(out.device), out.data
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors, out, statistics, remainder)


def _addresses(tensors: Sequence[Tensor | None]) -> list[int | None]:
    return [x if x is None else x.data_ptr() for x in tensors]


def _can_watch(x: Tensor) -> bool:
    traced = private.count_dispatch_modes() or private.is_jit_tracing()
    return type(x) is Tensor and not (traced or private.is_transformed() or x.is_inference())


@functools.cache
def _request_for(needed: tuple[bool, ...], deterministic: bool) -> Request:
    return Request(Wanted(*(x < len(needed) and needed[x] for x in _PLACES)), deterministic)


@dataclass
class _Asked:
    setting: Setting
    request: Request


@functools.cache
def _nothing_on(device: torch.device) -> Tensor:
    return torch.empty(0, device=device)


class _Gradients(torch.autograd.Function):
    """The backward pass where it is differentiated in turn: from its inputs to the gradients."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        tensors, results, asked = unflatten(arguments, Tensors, Results)
        setting, request = asked.setting, asked.request
        found = training_ops.backward(tensors, setting.variant, results, request, setting.backend)
        return tuple(x for x in found if x is not None)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        *tensors, ctx.asked = inputs
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        arguments = (*ctx.saved_tensors, ctx.asked)
        places = [place for place, needed in enumerate(ctx.needs_input_grad) if needed]
        pull_back = _pull_back(_gradients_by_formula, arguments, places)[1]
        return _spread(pull_back(cotangents), places, len(arguments))


def _gradients_by_formula(*arguments: Any) -> tuple[Tensor, ...]:
    """`_Gradients.forward`, in operations that have derivatives of their own."""
    tensors, results, asked = unflatten(arguments, Tensors, Results)

    def by_formula(*tensors: Any) -> Result:
        variant = asked.setting.variant._replace(return_lse=True)
        return torch_backend.attend_by_formula(Tensors(*tensors), variant, results.seed)

    (_, lse), pull_back = _pull_back(by_formula, tensors, _wanted_places(asked.request.wanted))
    d_lse = torch.zeros_like(lse) if results.d_lse is None else results.d_lse
    return tuple(pull_back((results.d_out, d_lse)))


def _wanted_places(wanted: Wanted) -> list[int]:
    return [place for place, needed in zip(_PLACES, wanted, strict=True) if needed]


def _pull_back(function: Callable[..., Any], arguments: Sequence[Any], places: list[int]) -> Any:
    """`torch.func.vjp` by the arguments in some places."""

    def by_chosen(*chosen: Tensor) -> Any:
        given = dict(zip(places, chosen, strict=True))
        return function(*(given.get(place, x) for place, x in enumerate(arguments)))

    return torch.func.vjp(by_chosen, *(arguments[place] for place in places))


def _spread(values: Sequence[Tensor], places: list[int], count: int) -> tuple[Tensor | None, ...]:
    return tuple(map(dict(zip(places, values, strict=True)).get, range(count)))
