"""Attention in autograd's graph. First derivatives are fused; higher ones follow the formula."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from heedful._backends import torch as torch_backend
from heedful._backends.base import Result
from heedful._ops import training_ops
from heedful._spec.call import Tensors, Variant
from heedful._spec.dropout import draw_seed
from heedful._spec.gradients import Gradients, Request, Results, Wanted, statistics_of

__all__ = ["attend", "attend_part", "differentiate_part", "draw_seed"]

_COUNT = len(Tensors._fields)
_PLACES = [Tensors._fields.index(name) for name in Wanted._fields]


@dataclass(frozen=True)
class _Setting:
    """Not a tuple, which `torch.func` would take apart."""

    variant: Variant
    backend: str | None
    deterministic: bool
    wanted: Wanted


def attend(tensors: Tensors, variant: Variant, backend: str | None, deterministic: bool) -> Result:
    seed = draw_seed(tensors.q.device) if variant.dropout > 0 else None
    setting = _Setting(variant, backend, deterministic, Wanted())
    out, lse, *_ = _Attention.apply(*tensors, seed, setting)
    if out.requires_grad and not _Witness.can_watch(out):
        out = out.clone()  # compilers drop this unless the caller changes it
    return out, lse if variant.return_lse else None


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
        *tensors, seed, setting = arguments
        variant, backend = setting.variant, setting.backend
        out, statistics, remainder = training_ops.forward(Tensors(*tensors), variant, seed, backend)
        lse = statistics[0].clone() if variant.return_lse else statistics.new_empty(0)
        return out, lse, statistics, remainder

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        *tensors, ctx.setting = inputs
        out, _, statistics, remainder = output
        ctx.witness = None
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
        if ctx.witness is not None and ctx.witness.saw_change():
            out = attend_part(tensors, setting.variant, seed, setting.backend)[0]
        d_out = torch.zeros_like(out) if d_out is None else d_out
        d_lse = d_lse if setting.variant.return_lse else None
        wanted = Wanted(*(ctx.needs_input_grad[place] for place in _PLACES))
        results = Results(seed, out.detach(), statistics, remainder, d_out, d_lse)
        arguments = (*tensors, *results, replace(setting, wanted=wanted))
        if forward_ad._current_level >= 0:
            gradients = _gradients_by_formula(*arguments)
        elif torch.is_grad_enabled() or torch._C._are_functorch_transforms_active():
            gradients = _Gradients.apply(*arguments)
        else:
            gradients = _Gradients.forward(*arguments)
        return _spread(gradients, _wanted_places(wanted), _COUNT + 2)


class _Witness:
    """Tells whether a tensor was changed in place, without keeping its memory.

    A caller may change the output, which the backward pass needs. It is then computed again.
    """

    def __init__(self, x: Tensor) -> None:
        self._shell, self._version = x.detach(), x._version
        self._shell.data = x.new_empty(0)

    @staticmethod
    def can_watch(x: Tensor) -> bool:
        traced = torch._C._len_torch_dispatch_stack() or torch._C._is_tracing()
        transformed = torch._C._are_functorch_transforms_active()
        return type(x) is Tensor and not (traced or transformed or x.is_inference())

    def saw_change(self) -> bool:
        return self._shell._version != self._version


class _Gradients(torch.autograd.Function):
    """From a call's tensors, its `Results` and a setting to the wanted gradients."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        tensors, results, setting = _parse(arguments)
        request = Request(setting.wanted, setting.deterministic)
        found = training_ops.backward(tensors, setting.variant, results, request, setting.backend)
        return tuple(x for x in found if x is not None)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        *tensors, ctx.setting = inputs
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        arguments = (*ctx.saved_tensors, ctx.setting)
        places = [place for place, needed in enumerate(ctx.needs_input_grad) if needed]
        pull_back = _pull_back(_gradients_by_formula, arguments, places)[1]
        return _spread(pull_back(cotangents), places, len(arguments))


def _gradients_by_formula(*arguments: Any) -> tuple[Tensor, ...]:
    """`_Gradients.forward`, in operations that have derivatives of their own."""
    tensors, results, setting = _parse(arguments)

    def by_formula(*tensors: Any) -> Result:
        variant = setting.variant._replace(return_lse=True)
        return torch_backend.attend_by_formula(Tensors(*tensors), variant, results.seed)

    (_, lse), pull_back = _pull_back(by_formula, tensors, _wanted_places(setting.wanted))
    d_lse = torch.zeros_like(lse) if results.d_lse is None else results.d_lse
    return tuple(pull_back((results.d_out, d_lse)))


def _parse(arguments: tuple[Any, ...]) -> tuple[Tensors, Results, _Setting]:
    *given, setting = arguments
    return Tensors(*given[:_COUNT]), Results(*given[_COUNT:]), setting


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
