"""`HeedfulCache`: a `KVCache` for each layer, behind transformers' interface."""

from typing import Any

import torch
from transformers import PreTrainedConfig, cache_utils
from transformers.cache_utils import (
    Cache,
    CacheLayerMixin,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
)

from heedful._api.kv_cache import Quant
from heedful._api.per_row import check_capacity
from heedful._cache.formats import parse_quant
from heedful._ops.resident import is_vulkan
from heedful.integrations.transformers._layer import Form, Layer

_WITH_INDEXER: Any = vars(cache_utils).get("DynamicIndexedLayer") or vars(cache_utils).get(
    "DynamicCompressedLayer"
)


class HeedfulCache(Cache):
    """A cache for `generate`, whose cost follows its live length.

    Args:
        config: The model's.
        capacity: The most tokens in a row: the padded prompt and all new ones. With it, steps can
            be compiled. Without it, the cache grows.
        quant: As for `heedful.KVCache`.
        device: `"vulkan"` or `"vulkan:N"` keeps the cache there, for a model on the CPU.
    """

    def __init__(
        self, config: PreTrainedConfig, capacity: int | None = None, quant: Quant = None, *,
        device: torch.device | str | None = None,
    ) -> None:  # fmt: skip
        if not isinstance(config, PreTrainedConfig):
            raise TypeError(f"config: expected a model's config, found {type(config).__name__}")
        capacity = None if capacity is None else check_capacity(capacity)
        parse_quant(quant)
        if device is not None and not is_vulkan(device):
            raise ValueError(
                f"device: expected 'vulkan', or None for the model's, found {device!r}"
            )
        if device is not None and capacity is None:
            raise ValueError("capacity: expected a number for a cache on Vulkan, found None")
        text, layers = config.get_text_config(decoder=True), DynamicCache(config=config).layers
        packages = tuple(x.__module__.rpartition(".")[0] for x in type(text).__mro__)
        form, first = Form(capacity, quant, device, packages), None
        # Mllama keeps an image's keys in these, and reads them back as tensors.
        crossing = getattr(text, "cross_attention_layers", None) or ()
        for place, theirs in enumerate(layers):
            if not isinstance(theirs, CacheLayerMixin) or place in crossing:
                continue
            if type(theirs) not in _LAYERS:
                raise ValueError(
                    f"config: expected layers that keep only keys and values, "
                    f"found that layer {place} needs a {type(theirs).__name__}"
                )
            layers[place] = ours = _LAYERS[type(theirs)]()
            ours.set_up(form, getattr(theirs, "sliding_window", None), first)
            first = ours if first is None else first
        super().__init__(layers=layers)

    @property
    def nbytes(self) -> int:
        """Of all keys, values and scales, which are allocated by the first forward pass."""
        return sum(x.held.nbytes for x in self.layers if isinstance(x, Layer) and x.is_initialized)

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        """`generate` makes its masks outside the steps that it compiles."""
        sizes = super().get_mask_sizes(query_length, layer_idx)
        if query_length > 1 and self.is_compileable:
            for layer in self.layers:
                if isinstance(layer, Layer):
                    layer.expect(query_length)
        return sizes

    def crop(self, tokens_to_remove: int) -> None:
        if amount := int(tokens_to_remove):
            for layer in self.layers:
                if isinstance(layer, Layer):
                    # It raises before any layer has changed. Indexers know only negative crops.
                    amount = layer.length_after(int(tokens_to_remove)) - layer.get_seq_length()
        super().crop(amount)


class _InPlaceOfDynamic(Layer, DynamicLayer):
    """Comes between a subclass of `DynamicLayer` and that class, and so holds its keys."""


class _IndexedLayer(_WITH_INDEXER, _InPlaceOfDynamic):  # type: ignore[misc]
    """The indexer's own keys stay as transformers keeps them: a tensor that grows at each step."""

    def set_up(self, form: Form, window: int | None, first: Layer | None) -> None:
        super().set_up(form, window, first)
        self.is_compileable = False

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        super().get_mask_sizes(query_length)
        return self.get_seq_length() + query_length, 0

    def reset(self) -> None:
        super().reset()
        self.is_indexer_initialized = False  # transformers 5.17 would keep its keys' length


_LAYERS: dict[type, type[Layer]] = {
    DynamicLayer: Layer,
    DynamicSlidingWindowLayer: Layer,
    _WITH_INDEXER: _IndexedLayer,
}
