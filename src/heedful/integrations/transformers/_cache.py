"""`HeedfulCache`: a `KVCache` for each layer, behind transformers' interface."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.cache_utils import (
    Cache,
    CacheLayerMixin,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
)

from heedful._api.kv_cache import KVCache, Quant, check_capacity
from heedful._cache.formats import parse_quant
from heedful._ops.resident import is_vulkan
from heedful._spec import torch_private as private
from heedful._spec.errors import CacheFullError

_NOT_A_TENSOR = (
    'a HeedfulCache can be read only by attn_implementation="heedful", and only in models that '
    "hand their keys and values straight to it; use a StaticCache or a DynamicCache otherwise"
)


class HeedfulCache(Cache):
    """A cache of fixed size for `generate`, whose cost follows its live length.

    Args:
        config: The model's.
        capacity: The most tokens in a row: the padded prompt and all new ones.
        quant: As for `heedful.KVCache`.
        device: `"vulkan"` or `"vulkan:N"` keeps the cache there, for a model on the CPU.
    """

    def __init__(
        self, config: PreTrainedConfig, capacity: int, quant: Quant = None, *,
        device: torch.device | str | None = None,
    ) -> None:  # fmt: skip
        if not isinstance(config, PreTrainedConfig):
            raise TypeError(f"config: expected a model's config, found {type(config).__name__}")
        capacity = check_capacity(capacity)
        parse_quant(quant)
        if device is not None and not is_vulkan(device):
            raise ValueError(
                f"device: expected 'vulkan', or None for the model's, found {device!r}"
            )
        layers = DynamicCache(config=config).layers
        attending = [place for place, x in enumerate(layers) if isinstance(x, CacheLayerMixin)]
        for place in attending:
            if type(layers[place]) not in (DynamicLayer, DynamicSlidingWindowLayer):
                raise ValueError(
                    f"config: expected layers that keep only keys and values, "
                    f"found that layer {place} needs a {type(layers[place]).__name__}"
                )
            window = getattr(layers[place], "sliding_window", None)
            first = None if place == attending[0] else layers[attending[0]]
            layers[place] = _Layer(capacity, quant, device, window, first)
        super().__init__(layers=layers)

    @property
    def nbytes(self) -> int:
        """Of all keys, values and scales, which are allocated by the first forward pass."""
        return sum(x.held.nbytes for x in self.layers if isinstance(x, _Layer) and x.is_initialized)


class Stored:
    """Stands for a layer's keys and values, on their way from the cache to attention."""

    def __init__(
        self, cache: KVCache, keys: Tensor, values: Tensor, before: int | None, window: int | None
    ) -> None:
        self.cache, self.new, self.window = cache, (keys, values), window
        self.before = before  # the length without the new tokens, if the host knows it
        self.shape = (*keys.shape[:2], cache.capacity, keys.shape[3])
        self.dtype, self.device = cache.dtype, keys.device

    def to(self, device: object) -> "Stored":
        """Layers that share another's keys ask for them on their own device."""
        if device != self.device:
            raise TypeError(_NOT_A_TENSOR)
        return self

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{name}: {_NOT_A_TENSOR}")

    def __getitem__(self, index: object) -> NoReturn:
        raise TypeError(_NOT_A_TENSOR)

    @classmethod
    def __torch_function__(cls, *call: Any, **keywords: Any) -> NoReturn:
        raise TypeError(_NOT_A_TENSOR)


class _Layer(CacheLayerMixin):
    """Every row has the same length, padding included, as in transformers' own caches."""

    is_compileable = True
    is_croppable = True

    held: KVCache

    def __init__(
        self,
        capacity: int,
        quant: Quant,
        device: torch.device | str | None,
        window: int | None,
        first: Any,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._capacity, self._quant, self._device = capacity, quant, device
        # It keeps every key all the same. Masks are sized by a layer of their own kind.
        self.sliding_window, self.is_sliding = window, window is not None
        self._length: int | None = 0  # None once compiled code has changed it on the device
        self._first: _Layer | None = first  # the model's first layer, unless this is it
        self._before: int | None = None  # the length before the last update
        self._in_cuda_graph = False  # whose replays the host does not see

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.batch_size, heads, _, dim = key_states.shape
        self.held = KVCache(
            self.batch_size, heads, self._capacity, dim, value_dim=value_states.shape[3],
            dtype=value_states.dtype, device=self._device or key_states.device, quant=self._quant,
        )  # fmt: skip
        if not torch.compiler.is_compiling() and self._device is None:
            for x in self.held._calls.contents.by_name().values():
                if x is not None:  # CUDA graphs may write only to tensors that stay where they are
                    private.mark_static_address(x)
        self.is_initialized = True

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        length = self._known_length()
        if length is not None:
            self._check_room(length + key_states.shape[2])
            if self._first is not None and self._first._before not in (None, length):
                raise RuntimeError(
                    f"this layer holds {length:,} tokens and the first {self._first._before:,}, "
                    "since an earlier forward pass failed halfway: reset the cache"
                )
        self._before = length
        if not self.is_initialized or (length == 0 and len(key_states) != self.batch_size):
            self.lazy_initialization(key_states, value_states)
        self.held.append(key_states, value_states)
        if _is_capturing(self.held):
            self._in_cuda_graph = True
        unseen = torch.compiler.is_compiling()
        self._length = None if unseen or length is None else length + key_states.shape[2]
        stored = Stored(self.held, key_states, value_states, length, self.sliding_window)
        return stored, stored

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        length = self._known_length()
        if length is not None:
            self._check_room(length + query_length)
        return query_length if length == 0 else self._capacity, 0

    def get_seq_length(self) -> Any:
        length = self._known_length()
        return self.held.lengths[0].long() if length is None else length

    def get_max_length(self) -> int:
        return self._capacity

    def reset(self) -> None:
        if self.is_initialized:
            self.held.reset()
        self._length = 0

    def crop(self, tokens_to_remove: int) -> None:
        """A negative number removes so many tokens, and a positive one keeps so many."""
        if self.is_initialized and (amount := int(tokens_to_remove)):
            length = self.get_seq_length()
            self._length = min(amount, length) if amount > 0 else max(length + amount, 0)
            self.held.truncate(self._length)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.is_initialized:
            self._keep_rows(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.is_initialized:
            self._keep_rows(torch.arange(self.batch_size, device=self.held.lengths.device)[indices])

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.is_initialized:
            self._keep_rows(torch.arange(self.batch_size).repeat_interleave(repeats))

    def _keep_rows(self, rows: Tensor) -> None:
        """It copies only the live tokens, where `KVCache.reorder` cannot know which those are."""
        old, live = self.held, slice(self._known_length())
        if len(rows) != self.batch_size:
            k, reading = old._calls.contents.k, old._calls.contents.reading
            shapes = ((len(rows), k.shape[1], 0, dim) for _, dim in reading.sides)
            self.lazy_initialization(*(old.lengths.new_empty(x, dtype=old.dtype) for x in shapes))
            self.held.lengths.copy_(old.lengths[0])
        self.held._calls.copy_rows(old._calls, rows, live)

    def _known_length(self) -> int | None:
        """None where the host may not ask: compiled and captured code must serve every length."""
        if not self.is_initialized:
            return 0
        if torch.compiler.is_compiling() or _is_capturing(self.held):
            return None
        if self._length is None or self._in_cuda_graph:
            if self.held.overflowed.any():
                raise CacheFullError(
                    f"the cache is full: compiled steps passed its capacity of {self._capacity:,} "
                    "tokens, and gave NaN from there on"
                )
            self._length = int(self.held.lengths[0])
        return self._length

    def _check_room(self, length: int) -> None:
        if length > self._capacity:
            raise CacheFullError(
                f"the cache is full: its rows would hold {length:,} tokens, padding included, "
                f"and its capacity is {self._capacity:,}"
            )


def _is_capturing(cache: KVCache) -> bool:
    on_gpu = not torch.compiler.is_compiling() and cache.device.type == "cuda"
    return on_gpu and torch.cuda.is_current_stream_capturing()
