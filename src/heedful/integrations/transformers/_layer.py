"""One layer of a `HeedfulCache`: its length, its growth, and the window that it keeps."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

from heedful._api.kv_cache import KVCache, Quant
from heedful._spec import torch_private as private
from heedful._spec.errors import CacheFullError
from heedful.integrations.transformers._ring import Shape, copy_latest, is_ring, slots_of
from heedful.integrations.transformers._sources import LATENT_PACKAGES
from heedful.integrations.transformers._stored import Opaque, Stored

LEAST_GROWTH = 256  # tokens


class Form(NamedTuple):
    """What all layers of a cache have in common."""

    capacity: int | None  # None if it grows
    quant: Quant
    device: torch.device | str | None
    packages: tuple[str, ...]  # those that define the config's class and its bases


class Layer(CacheLayerMixin):
    """Every row has the same length, padding included, as in transformers' own caches."""

    is_croppable = True

    held: KVCache

    def set_up(self, form: Form, window: int | None, first: "Layer | None") -> None:
        self._form, self.is_compileable = form, form.capacity is not None
        self.sliding_window, self.is_sliding = window, window is not None
        self._length: int | None = 0  # None once compiled code has changed it on the device
        self._first = first  # the model's first layer, unless this is it
        self._before: int | None = None  # the length before the last update
        self._in_cuda_graph = False  # whose replays the host does not see
        self._oldest = 0  # a sliding layer has let go of the tokens before this one
        self.record_past = False  # then it keeps what a crop back to `_recorded_from` would need
        self._recorded_from: int | None = None

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.batch_size, heads, count, dim = key_states.shape
        (capacity, quant, device, packages), value_dim = self._form, value_states.shape[3]
        # Such a model hands over the front and the tail of its latent vectors.
        if latent := heads == 1 and any(x in LATENT_PACKAGES for x in packages):
            dim, value_dim = dim + value_dim, dim
        self._shape = Shape(
            heads, dim, value_dim, value_states.dtype, device or key_states.device, quant, latent
        )
        capacity = capacity or _room_for(count)
        self._hold(self._shape.allocate(self.batch_size, capacity, self._least_slots(capacity)))
        self.is_initialized = True

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self.is_compileable and torch.compiler.is_compiling():
            return _outside_the_graph(Layer.update, self, key_states, value_states)
        length, count = self._known_length(), key_states.shape[2]
        if length is not None:
            self._check_room(length + count)
            if self._first is not None and self._first._before not in (None, length):
                raise RuntimeError(
                    f"this layer holds {length:,} tokens and the first {self._first._before:,}, "
                    "since an earlier forward pass failed halfway: reset the cache"
                )
        if _is_capturing(key_states.device):
            if not self.is_compileable:
                raise ValueError("capacity: a CUDA graph needs a HeedfulCache of fixed size")
            self._in_cuda_graph = True
        self._before = length
        if not self.is_initialized or (length == 0 and len(key_states) != self.batch_size):
            self.lazy_initialization(key_states, value_states)
        unseen = torch.compiler.is_compiling()
        if length is not None and not unseen and not self._in_cuda_graph:
            self._make_room(length, count)
        step = self.held if count == 1 else self._with_room_for(length, count)
        if self._shape.latent:
            step.append(torch.cat([key_states, value_states], 3))
        else:
            step.append(key_states, value_states)
        if step is not self.held:
            copy_latest(step, self.held)
        self._length = None if unseen or length is None else length + count
        stored = Stored(step, key_states, value_states, length, self.sliding_window)
        return stored, stored

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        """Masks count from a row's first token, in sliding layers too."""
        length = self._known_length()
        if length is None:
            return self.held.capacity, 0
        self._check_room(length + query_length)
        return query_length if length == 0 else self._capacity_for(length + query_length), 0

    def get_seq_length(self) -> Any:
        length = self._known_length()
        return self.held.lengths[0].long() if length is None else length

    def get_max_length(self) -> int:
        return self._form.capacity or -1

    def activate_past_recording(self, **kwargs: Any) -> None:
        if not self.record_past:
            self.record_past, self._recorded_from = True, None

    def expect(self, count: int) -> None:
        """Before a step that may be compiled, and then could not widen a sliding layer for good."""
        is_free = self.record_past and self.is_sliding and not self._in_cuda_graph
        if is_free and (length := self._known_length()):
            self._make_room(length, count)

    def reset(self) -> None:
        if self.is_initialized and self._form.capacity is None:
            self.is_initialized = False
            del self.held
        elif self.is_initialized:
            self.held.reset()
        self._length, self._oldest, self.record_past = 0, 0, False

    def length_after(self, crop: int) -> int:
        """A negative number removes so many tokens, and a positive one keeps so many."""
        length = self.get_seq_length()
        kept: int = min(crop, length) if crop > 0 else max(length + crop, 0)
        if self.is_initialized and self.sliding_window is not None and kept:
            oldest = max(self._oldest, length - slots_of(self.held))
            if oldest > max(kept - self.sliding_window + 1, 0):
                raise ValueError(
                    f"crop: expected to keep {oldest + self.sliding_window - 1:,} tokens or more, "
                    f"found {kept:,}; sliding layers hold only their window, unless "
                    "activate_past_recording() is called before the tokens are added"
                )
        return kept

    def crop(self, tokens_to_remove: int) -> None:
        if self.is_initialized and (amount := int(tokens_to_remove)):
            kept = self.length_after(amount)
            lost = self.get_seq_length() - slots_of(self.held)
            self._length, self._oldest = kept, max(self._oldest, lost) if kept else 0
            self.held.truncate(kept)
        self._recorded_from = None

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
            self._hold(self._shape.allocate(len(rows), old.capacity, slots_of(old)))
            self.batch_size = len(rows)
            self.held.lengths.copy_(old.lengths[0])
        self.held._calls.copy_rows(old._calls, rows, live)

    def _hold(self, cache: KVCache) -> None:
        self.held, contents = cache, cache._calls.contents
        # Mllama asks every layer whether its keys are empty.
        self.keys, self.values = (Opaque(x.shape) for x in (contents.k, contents.v))  # type: ignore[assignment]
        if self.is_compileable and not torch.compiler.is_compiling() and self._form.device is None:
            for x in contents.by_name().values():
                if x is not None:  # CUDA graphs may write only to tensors that stay where they are
                    private.mark_static_address(x)

    def _least_slots(self, capacity: int) -> int:
        """A Vulkan device has no pages to make a ring of."""
        window = self.sliding_window
        return capacity if window is None or self._form.device is not None else window

    def _capacity_for(self, length: int) -> int:
        return self.held.capacity if length <= self.held.capacity else _room_for(length)

    def _make_room(self, length: int, count: int) -> None:
        """Grow, and follow what a sliding layer is asked to keep beyond its window."""
        held, capacity = self.held, self._capacity_for(length + count)
        if capacity == held.capacity and not self.is_sliding:
            return
        slots = window = self._least_slots(capacity)
        if self.record_past:
            if self._recorded_from is None:
                self._recorded_from = length
            needed = length + count - max(self._recorded_from - window + 1, 0)
            # Room for two windows is kept once it is there, or each draft would be copied twice.
            slots = _doubled(window, max(needed, min(slots_of(held), 2 * window)))
        if capacity != held.capacity or min(slots, capacity) != slots_of(held):
            other = self._shape.allocate(self.batch_size, capacity, slots)
            copy_latest(held, other)
            self._oldest = max(self._oldest, length - min(slots_of(held), slots))
            self._hold(other)

    def _with_room_for(self, length: int | None, count: int) -> KVCache:
        """A wider copy for one step, if its later tokens would replace what its first ones see."""
        held, window = self.held, self.sliding_window
        if window is None or not is_ring(held):
            return held
        slots = slots_of(held)
        if count + (window - 1 if length is None else min(length, window - 1)) <= slots:
            return held
        wider = self._shape.allocate(self.batch_size, held.capacity, _doubled(slots, slots + count))
        copy_latest(held, wider)
        return wider

    def _known_length(self) -> int | None:
        """None where the host may not ask: compiled and captured code must serve every length."""
        if not self.is_initialized:
            return 0
        if not self.is_compileable:
            return self._length
        if torch.compiler.is_compiling() or _is_capturing(self.held.device):
            return None
        if self._length is None or self._in_cuda_graph:
            if self.held.overflowed.any():
                raise CacheFullError(
                    "the cache is full: compiled steps passed its capacity of "
                    f"{self.held.capacity:,} tokens, and gave NaN from there on"
                )
            self._length = int(self.held.lengths[0])
        return self._length

    def _check_room(self, length: int) -> None:
        if (capacity := self._form.capacity) is not None and length > capacity:
            raise CacheFullError(
                f"the cache is full: its rows would hold {length:,} tokens, padding included, "
                f"and its capacity is {capacity:,}"
            )


def _room_for(length: int) -> int:
    """The next of four sizes in each doubling, so that less than a fifth is spare."""
    step = max(LEAST_GROWTH, 1 << max(length.bit_length() - 3, 0))
    return (length // step + 1) * step


def _doubled(slots: int, least: int) -> int:
    """Kernels are compiled for each size of page, so there are few sizes."""
    while slots < least:
        slots *= 2
    return slots


@torch.compiler.disable(reason="only a HeedfulCache of fixed capacity can be compiled")  # type: ignore[untyped-decorator]
def _outside_the_graph(call: Callable[..., Any], *arguments: Any) -> Any:
    return call(*arguments)


def _is_capturing(device: torch.device) -> bool:
    on_gpu = not torch.compiler.is_compiling() and device.type == "cuda"
    return on_gpu and torch.cuda.is_current_stream_capturing()
