"""Attention in autograd's graph. First derivatives are fused; higher ones follow the formula."""

import functools
import operator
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
from heedful._spec.call import Tensors, Variant
from heedful._spec.dropout import draw_seed
from heedful._spec.gradients import Gradients, Request, Results, Wanted, statistics_of

_PLACES = [Tensors._fields.index(name) for name in Wanted._fields]
_pick_wanted = operator.itemgetter(*_PLACES)


@dataclass
class Setting:
    """Not a tuple, which `torch.func` would take apart."""

    variant: Variant
    backend: str | None
    deterministic: bool
    plan: TrainingPlan | None = None  # of the forward pass, if nothing is watching the call


def attend(setting: Setting, tensors: Tensors) -> Result:
    seed = draw_seed(tensors.q.device) if setting.variant.dropout > 0 else None
    apply = _Attention.apply if setting.plan is None else _apply_directly
    out, lse, _, _ = apply(*tensors, seed, setting)
    if setting.plan is None and out.requires_grad and not _Witness.can_watch(out):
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
    """From a call's tensors, a seed and a setting to the output, `lse` and what backward needs."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor | None, ...]:
        *given, seed, setting = arguments
        tensors, variant = Tensors(*given), setting.variant
        if setting.plan is None:
            out, statistics, rest = training_ops.forward(tensors, variant, seed, setting.backend)
        else:
            out, statistics, rest = setting.plan(tensors, seed)
        return out, statistics[0].clone() if variant.return_lse else None, statistics, rest

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        *tensors, setting = inputs
        out, _, statistics, remainder = output
        ctx.setting, ctx.witness = setting, None
        if _Witness.can_watch(out):
            ctx.witness = _Witness(out)
            out = out.data
        ctx.mark_non_differentiable(statistics)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors, out, statistics, remainder)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, *_: None) -> Any:
        *given, seed, out, statistics, remainder = ctx.saved_tensors
        tensors, setting = Tensors(*given), ctx.setting
        if ctx.witness is None:
            out = out.detach()
        elif ctx.witness.saw_change():
            out = attend_part(tensors, setting.variant, seed, setting.backend)[0]
        d_out = torch.zeros_like(out) if d_out is None else d_out
        results = Results(seed, out, statistics, remainder, d_out, d_lse)
        wanted = Wanted(*_pick_wanted(ctx.needs_input_grad))
        request = Request(wanted, setting.deterministic)
        if not (torch.is_grad_enabled() or private.is_transformed() or private.is_forward_mode()):
            q, k, v, mask, alibi, sinks = training_ops.backward(
                tensors, setting.variant, results, request, setting.backend
            )
            return *Tensors(q, k, v, mask, alibi=alibi, sinks=sinks), None, None  # type: ignore[arg-type]
        differentiate = _gradients_by_formula if private.is_forward_mode() else _Gradients.apply
        gradients = differentiate(*tensors, *results, _Asked(setting, request))
        return _spread(gradients, _wanted_places(wanted), len(tensors) + 2)


_apply_directly = private.bare_apply(_Attention)


@dataclass
class _Asked:
    setting: Setting
    request: Request


class _Witness:
    """Tells whether a tensor was changed in place, without keeping its memory.

    A caller may change the output, which the backward pass needs. It is then computed again.
    """

    def __init__(self, x: Tensor) -> None:
        self._shell, self._version = x.detach(), x._version
        self._shell.data = _nothing_on(x.device)

    @staticmethod
    def can_watch(x: Tensor) -> bool:
        traced = private.count_dispatch_modes() or private.is_jit_tracing()
        return type(x) is Tensor and not (traced or private.is_transformed() or x.is_inference())

    def saw_change(self) -> bool:
        return self._shell._version != self._version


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
