"""Reads packing where a model is called, since many models tell neither mask nor attention of it.

`register` wraps the `forward` of every model class. Under any other attention it does nothing.
"""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin, PreTrainedModel

from heedful.integrations.transformers._batching import is_batched
from heedful.integrations.transformers._boundaries import NAMES
from heedful.integrations.transformers._current import Pass, current
from heedful.integrations.transformers._history import has_history
from heedful.integrations.transformers._models import NAME, descendants
from heedful.integrations.transformers._packing import (
    Packing,
    cache_in,
    check_untold,
    is_given,
    names_documents,
    packing_of,
    refusal,
    tokens_in,
)
from heedful.integrations.transformers._sources import adapt_source_of
from heedful.integrations.transformers._traits import OWN_MASKS, _heedful_traits, traits_of

Method = Callable[..., Any]


@functools.cache
def watch_models() -> None:
    PreTrainedModel._heedful_traits = _heedful_traits  # type: ignore[attr-defined]
    for model_class in descendants(PreTrainedModel):
        _watch(model_class)
    announce = vars(PreTrainedModel)["__init_subclass__"].__func__

    def watch_subclass(model_class: type, **keywords: Any) -> None:
        announce(model_class, **keywords)
        _watch(model_class)

    wrapped = {
        "generate": _watch_generate(GenerationMixin.generate),
        "prepare_inputs_for_generation": _watch_preparation(
            GenerationMixin.prepare_inputs_for_generation
        ),
    }
    for name, method in wrapped.items():
        setattr(GenerationMixin, name, method)
    PreTrainedModel.__init_subclass__ = classmethod(watch_subclass)  # type: ignore[arg-type,assignment]


def _watch(model_class: Any) -> None:
    adapt_source_of(model_class)
    if inspect.isfunction(forward := vars(model_class).get("forward")):
        model_class.forward = _watch_forward(forward)


def _positional(method: Method) -> tuple[str, ...]:
    parameters = list(inspect.signature(method).parameters.values())[1:]
    return tuple(x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD)


def _is_ours(model: Any) -> bool:
    config = getattr(model, "config", None)
    return NAME in (
        getattr(config, "_attn_implementation", None),
        getattr(getattr(config, "text_config", None), "_attn_implementation", None),
    )


def _watch_forward(forward: Method) -> Method:
    names = _positional(forward)

    @functools.wraps(forward)
    def watched(self: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        if not _is_ours(self) or is_batched(kwargs):
            return forward(self, *args, **kwargs)
        outer = current().forward
        if outer is not None and outer.text == traits_of(self).text:
            output = forward(self, *args, **kwargs)
            outer.is_checked = True  # here the output is smaller than logits, and a loss follows it
            return _checked(self, outer, output)
        packing = _packing_for(self, dict(zip(names, args, strict=False)) | kwargs)
        if packing is None:
            return forward(self, *args, **kwargs)
        # Models hand boundaries on to their other towers, whose tokens they do not describe.
        changes = {x: None for x in NAMES if x in names} | (packing.supplied or {})
        placed = dict(zip(names, args, strict=False))
        args = (*(changes.get(x, y) for x, y in placed.items()), *args[len(placed) :])
        kwargs = {x: y for x, y in kwargs.items() if x not in NAMES}
        kwargs |= {x: y for x, y in changes.items() if x not in placed}
        current().forward = this = _pass_of(self, packing)
        try:
            output = forward(self, *args, **kwargs)
        finally:
            current().forward = outer
        return output if this.is_checked else _checked(self, this, output)

    # The compiler limits recompilations for each code object, so model classes must not share one.
    watched.__code__ = watched.__code__.replace(co_qualname=forward.__qualname__)  # type: ignore[attr-defined]
    return watched


def _packing_for(model: PreTrainedModel, arguments: dict[str, Any]) -> Packing | None:
    cache = cache_in(arguments)
    if current().counts_up and cache is not None:
        return None
    if not names_documents(arguments):
        if has_history(cache) and not is_given(arguments.get("attention_mask")):
            return Packing(faulty=check_untold(model, cache))
        return None
    tokens, traits = tokens_in(arguments), traits_of(model)
    if tokens is None or traits.text is None:
        return None
    return packing_of(model, traits, arguments, tokens)


def _pass_of(model: PreTrainedModel, packing: Packing) -> Pass:
    text, is_unpadded = traits_of(model).text, "attention_mask" in (packing.supplied or ())
    return Pass(text, packing.documents, packing.is_packed, packing.faulty, is_unpadded)


def _checked(model: PreTrainedModel, this: Pass, output: Any) -> Any:
    faulty = this.faulty
    if this.documents is not None and not this.is_masked:
        if not isinstance(this.is_packed, Tensor):
            raise refusal(model, OWN_MASKS)
        faulty = this.is_packed if faulty is None else this.is_packed | faulty
    return output if faulty is None else _with_nan(output, faulty)


def _with_nan(output: Any, rows: Tensor) -> Any:
    """As a factor, so that gradients have it too."""
    if isinstance(output, Tensor) and output.is_floating_point():
        by_row = rows.dim() == 1 and output.dim() > 0 and len(output) == len(rows)
        rows = rows.view(-1, *[1] * (output.dim() - 1)) if by_row else rows.any()
        return output * torch.where(rows, math.nan, 1.0).to(output)
    if type(output) in (tuple, list):
        return type(output)([_with_nan(x, rows) for x in output])
    if isinstance(output, dict):
        for name in list(output.keys()):
            output[name] = _with_nan(output[name], rows)
    return output


def _watch_generate(generate: Method) -> Method:
    @functools.wraps(generate)
    def watched(self: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        if not _is_ours(self):
            return generate(self, *args, **kwargs)
        is_told = names_documents(kwargs)
        if not is_told and has_history(cache := cache_in(kwargs)):
            check_untold(self, cache, may_wait=True)  # as `generate` does at every step
        outer, current().counts_up = current().counts_up, not is_told
        try:
            return generate(self, *args, **kwargs)
        finally:
            current().counts_up = outer

    return watched


def _watch_preparation(prepare: Method) -> Method:
    """For a static cache, `generate` makes the masks before it calls the model."""
    names = _positional(prepare)

    @functools.wraps(prepare)
    def watched(self: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        inputs = prepare(self, *args, **kwargs)
        if current().counts_up or not _is_ours(self) or not names_documents(inputs):
            return inputs
        padding = (dict(zip(names, args, strict=False)) | kwargs).get("attention_mask")
        if inputs.get("attention_mask") is padding:
            return inputs
        packing = _packing_for(self, inputs | {"attention_mask": padding})
        if packing is None or packing.documents is None:
            return inputs
        outer, current().forward = current().forward, _pass_of(self, packing)
        try:
            return prepare(self, *args, **kwargs)
        finally:
            current().forward = outer

    return watched
