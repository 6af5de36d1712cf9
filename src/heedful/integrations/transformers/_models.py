"""Which conventions a model follows. transformers lets any model load under our name."""

import functools
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedModel

NAME = "heedful"
# They claim to support `sdpa`, under which they are causal only if there is padding.
_CAUSAL_BY_MASK_ALONE = frozenset({"aimv2_text_model"})


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def masks_known_to(config_class: type) -> str:
    """The kind that its models were written for. With another they may be wrong, without error.

    - "sdpa": boolean, and None leaves it to the layer whether attention is causal.
    - "flash": handed on untouched, but a layer's `is_causal` is not to be relied on.
    - "eager": added to the scores, and None means no mask.
    """
    return _masks_known_to(config_class)


@functools.cache
def _masks_known_to(config_class: type) -> str:
    models = _models_of(config_class)
    sources = [getattr(sys.modules.get(x.__module__), "__dict__", {}) for x in models]
    calls_us = any("ALL_ATTENTION_FUNCTIONS" in x for x in sources)
    if not calls_us and any(map(tables_in, sources)):
        return "eager"  # they have warned when they were built
    if getattr(config_class, "model_type", None) in _CAUSAL_BY_MASK_ALONE:
        return "flash"
    if all(x._supports_sdpa for x in models):
        return "sdpa"
    if all(x._supports_sdpa or x._supports_flash_attn for x in models):
        return "flash"
    if not calls_us:
        warn_of_own_attention(f"models of {config_class.__name__}")
    return "eager"


def warn_of_own_attention(subject: str) -> None:
    warnings.warn(
        f"{subject} compute attention themselves: "
        "their results are right, but heedful takes no part in them",
        stacklevel=3,
    )


def tables_in(names: dict[str, Any]) -> list[dict[str, Any]]:
    """Of a Python module, those that give a class of layer for each attention's name."""
    found = (x for name, x in names.items() if name.endswith("ATTENTION_CLASSES"))
    return [x for x in found if isinstance(x, dict) and "eager" in x]


def _models_of(config_class: type) -> list[type[PreTrainedModel]]:
    """A part of a model may have a config that no class names, beside one that is named."""
    models = [x for x in descendants(PreTrainedModel) if x.config_class is not None]
    for base in config_class.__mro__:
        if base.__module__ == "transformers.configuration_utils":
            break
        found = [x for x in models if x.config_class is base] or [
            x for x in models if getattr(x.config_class, "__module__", None) == base.__module__
        ]
        if found:
            return found
    return []


def descendants(parent: type[PreTrainedModel]) -> Iterator[type[PreTrainedModel]]:
    for child in parent.__subclasses__():
        yield child
        yield from descendants(child)
