"""What a `HeedfulCache` hands to a model in place of keys and values."""

import math
from typing import Any, NoReturn

from torch import Tensor

from heedful._api.kv_cache import KVCache

_NOT_A_TENSOR = (
    'a HeedfulCache can be read only by attn_implementation="heedful", and only in models that '
    "hand their keys and values straight to it; use a StaticCache or a DynamicCache otherwise"
)


class Opaque:
    """Says why it cannot be used as the tensor that it stands for."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape

    def numel(self) -> int:
        return math.prod(self.shape)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{name}: {_NOT_A_TENSOR}")

    def __getitem__(self, index: object) -> NoReturn:
        raise TypeError(_NOT_A_TENSOR)

    @classmethod
    def __torch_function__(cls, *call: Any, **keywords: Any) -> NoReturn:
        raise TypeError(_NOT_A_TENSOR)


class Stored(Opaque):
    """Stands for a layer's keys and values, on their way from the cache to attention."""

    def __init__(
        self, cache: KVCache, keys: Tensor, values: Tensor, before: int | None, window: int | None
    ) -> None:
        super().__init__((*keys.shape[:2], cache.capacity, keys.shape[3]))
        self.cache, self.new, self.window = cache, (keys, values), window
        self.before = before  # the length without the new tokens, if the host knows it
        self.dtype, self.device = cache.dtype, keys.device

    def to(self, device: object) -> "Stored":
        """Layers that share another's keys ask for them on their own device."""
        if device != self.device:
            raise TypeError(_NOT_A_TENSOR)
        return self
