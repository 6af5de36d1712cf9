"""What in a model bears on packing: masks keep documents apart in attention, and nowhere else."""

import inspect
import sys
import weakref
from typing import NamedTuple

import torch
from transformers import PreTrainedConfig, PreTrainedModel

CROSS_ATTENTION = "its cross-attention cannot tell which document a key belongs to"
OWN_MASKS = "it builds its masks itself, so the boundaries cannot reach its attention"
# Of a config's `layer_types`, those that mix tokens in masked attention alone.
_MASKED = frozenset({
    "attention", "chunked_attention", "full_attention", "mlp", "moe", "sliding_attention",
})  # fmt: skip


class Traits(NamedTuple):
    text: str | None  # the class of its text model's config, if it has one
    obstacle: str | None  # why it cannot keep documents apart
    is_causal: bool
    first_position: int | None  # None if it works its positions out from images as well
    longest: int | None  # the most tokens in a packed row


_known: weakref.WeakKeyDictionary[PreTrainedModel, Traits] = weakref.WeakKeyDictionary()


def traits_of(model: PreTrainedModel) -> Traits:
    return Traits(*model._heedful_traits())  # type: ignore[operator]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _heedful_traits(model: PreTrainedModel) -> tuple[object, ...]:
    """A method of every model: the compiler of PyTorch 2.11 takes no module as a constant."""
    if model not in _known:
        _known[model] = _examine(model)
    return tuple(_known[model])


def _examine(model: PreTrainedModel) -> Traits:
    try:
        config = model.config.get_text_config()
    except ValueError:  # it has several, and each is examined when it is called
        config = None
    if config is None or not hasattr(config, "vocab_size"):
        return Traits(None, None, False, None, None)
    towers = [
        x
        for x in model.modules()
        if isinstance(x, PreTrainedModel) and type(x.config) is type(config)
    ] or [model]
    layers = _own_layers(towers[0], config)
    # Llama 4 scales its queries by their place in the row, in steps of this many tokens.
    tuned = getattr(config, "attn_temperature_tuning", False)
    return Traits(
        type(config).__name__,
        CROSS_ATTENTION if model.config.is_encoder_decoder else _obstacle(config, towers, layers),
        any(getattr(x, "is_causal", False) is True for x in layers),
        _first_position(model, layers),
        config.floor_scale - 1 if tuned else None,
    )


def _own_layers(module: torch.nn.Module, config: PreTrainedConfig) -> list[torch.nn.Module]:
    """Those of other towers are left out."""
    if isinstance(module, PreTrainedModel) and type(module.config) is not type(config):
        return [x for child in module.children() if isinstance(child, PreTrainedModel)
                for x in _own_layers(child, config)]  # fmt: skip
    return [module, *(x for child in module.children() for x in _own_layers(child, config))]


def _obstacle(
    config: PreTrainedConfig, towers: list[PreTrainedModel], layers: list[torch.nn.Module]
) -> str | None:
    for layer in layers:
        for child in layer.children():
            if _slides_over_tokens(child):
                return f"the convolution in {type(layer).__name__} reaches across them"
    for kind in getattr(config, "layer_types", None) or ():
        if kind not in _MASKED:
            return f"its layers of type {kind} carry state across them"
    if getattr(config, "trigram_input", False):
        return "its embeddings take in each token's neighbours"
    if not any("position_ids" in inspect.signature(x.forward).parameters for x in towers):
        return "it takes no position_ids, so it cannot begin again within a row"
    names = [x for tower in towers for base in type(tower).__mro__ for x in _names_beside(base)]
    if not any(x.startswith("create_") and x.endswith("_mask") for x in names):
        return OWN_MASKS
    return None


def _slides_over_tokens(layer: torch.nn.Module) -> bool:
    if isinstance(layer, torch.nn.Conv2d):  # a square one is for images
        return layer.kernel_size[0] > layer.kernel_size[1] == 1
    return isinstance(layer, torch.nn.Conv1d) and layer.kernel_size[0] > 1


def _names_beside(model_class: type) -> list[str]:
    return [] if model_class is PreTrainedModel else dir(sys.modules.get(model_class.__module__))


def _first_position(model: PreTrainedModel, layers: list[torch.nn.Module]) -> int | None:
    if any(hasattr(x, "get_rope_index") for x in model.modules()):
        return None
    for layer in layers:
        counts_past_padding = "create_position_ids_from_inputs_embeds" in dir(layer)
        if counts_past_padding and isinstance(padding := getattr(layer, "padding_idx", None), int):
            return padding + 1
    return 0
