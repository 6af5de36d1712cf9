"""Which keys a call attends to, from each form of cache and of mask that a model may hand over."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from heedful._api.kv_cache import KVCache
from heedful._spec.kv_source import Reading
from heedful.integrations.transformers._keywords import window_of
from heedful.integrations.transformers._masks import is_served_on_host
from heedful.integrations.transformers._pattern import Pattern, PatternMask, pattern_of
from heedful.integrations.transformers._ring import is_ring
from heedful.integrations.transformers._stored import Stored


class Keys(NamedTuple):
    """Keys and values, with all that has an entry for each key."""

    k: Tensor
    v: Tensor
    pattern: Pattern
    mask: Tensor | None
    bias: Tensor | None
    cache: KVCache | None = None  # if `k` and `v` are its data
    latent: Reading | None = None  # if `k` and `v` are the front and the tail of latent vectors

    @property
    def width(self) -> int:
        """The number of keys, of which a ring holds only the latest."""
        cache = self.cache
        return cache.capacity if cache is not None and is_ring(cache) else self.k.shape[2]

    def in_tensor(self) -> Tensor:
        """The keys, in a copy if they are a cache's."""
        if self.cache is not None:
            return self.cache.dequantize()[0][:, :, : self.width]
        return self.k if self.latent is None else self.latent.join_latent(self.k, self.v)

    def expanded(self, expand: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]) -> "Keys":
        """From latent vectors to each head's keys and values."""
        front, tail = self.k, self.v
        if self.cache is not None:
            whole, rank = self.in_tensor(), self.cache._calls.contents.reading.v_dim
            front, tail = whole[..., :rank], whole[..., rank:]
        return Keys(*expand(front, tail), self.pattern, self.mask, self.bias)

    def first(self, count: int) -> "Keys":
        """These alone, all of them live."""
        kept, mask, bias = (
            None if x is None else x[..., :count] for x in (self.pattern.kept, self.mask, self.bias)
        )
        k, v = self.k[:, :, :count], self.v[:, :, :count]
        return Keys(
            k, v, Pattern(self.pattern.window, kept, documents=self.pattern.documents), mask, bias
        )

    def whole_mask(self, visible: Tensor | None = None) -> Tensor | None:
        """The mask and the bias, within what is visible: by default, all but the padding."""
        if visible is None and self.pattern.kept is not None:
            visible = self.pattern.kept[:, None, None]
        return _combine(_combine(visible, self.mask), self.bias)


def gather_keys(
    query: Tensor, key: Any, value: Any, mask: Tensor | Pattern | None, causal: bool,
    keywords: dict[str, Any], shares_keys: bool,
) -> Keys:  # fmt: skip
    """A layer that shares another's keys may have only the last of its queries."""
    q_len, bias, pattern = query.shape[2], keywords.get("position_bias"), Pattern()
    width = mask.shape[-1] if isinstance(mask, Tensor) else key.shape[2]
    if isinstance(mask, Pattern):
        pattern, mask = mask, None
    elif isinstance(mask, PatternMask):
        # A pattern does not broadcast as its mask would.
        fits = mask.shape[0] == query.shape[0] and mask.shape[2] == q_len
        if fits and mask.dense is None and (isinstance(key, Stored) or width == key.shape[2]):
            pattern, mask = pattern_of(mask), None
        elif mask.lengths is not None and not isinstance(key, Stored) and width > key.shape[2]:
            raise ValueError(
                f"the model gives a mask for a cache's {width} slots to a layer with other keys, "
                "so it takes neither a HeedfulCache nor a StaticCache"
            )
        else:
            mask = mask.view(mask.shape)  # any operation gives the dense mask
    elif mask is None:
        pattern = Pattern(window_of(keywords, causal))
        if causal and q_len > 1 and not isinstance(key, Stored):
            pattern = _from_top_left(pattern, q_len, width)

    keys = Keys(key, value, pattern, mask, bias)
    if isinstance(key, Stored):
        count = key.new[0].shape[2]
        _check_stored(key, value, count == q_len or (shares_keys and q_len < count), width)
        if key.before == 0:  # the prefill kernel is the faster one, and these keys are exact
            return Keys(*key.new, pattern, mask, bias).first(count)
        keys = _in_cache(keys, key, width)
    elif pattern.was_empty:
        return keys.first(q_len)

    lengths = keys.pattern.lengths
    if lengths is None or torch.compiler.is_compiling() or not is_served_on_host(query.device):
        return keys
    quantized = not (keys.k.is_floating_point() and keys.v.is_floating_point())
    resident = keys.cache is not None and keys.cache._calls.contents.k.is_meta
    if quantized or resident or (live := int(lengths[0])) > keys.k.shape[2]:
        return keys
    return keys.first(live)


def _from_top_left(pattern: Pattern, q_len: int, k_len: int) -> Pattern:
    """What no mask means for several causal queries: later keys are a cache's empty slots."""
    left, _ = pattern.window or (None, None)
    shift = q_len - k_len if q_len > k_len else 0
    return Pattern((None if left is None else left - shift, shift), was_empty=k_len > q_len)


def _check_stored(key: Stored, value: object, has_its_queries: bool, width: int) -> None:
    if value is not key or not has_its_queries:
        raise ValueError(
            "a HeedfulCache serves self-attention alone: for an encoder-decoder model, pass "
            "EncoderDecoderCache(HeedfulCache(...), DynamicCache())"
        )
    if not (least := (key.before or 0) + key.new[0].shape[2]) <= width <= key.cache.capacity:
        raise ValueError(
            f"attention_mask: expected from {least} to {key.cache.capacity} keys, found {width}"
        )


def _in_cache(keys: Keys, stored: Stored, width: int) -> Keys:
    cache = stored.cache
    keys = Keys(
        cache._calls.contents.k, cache._calls.contents.v, keys.pattern, keys.mask, keys.bias
    )
    if width != cache.capacity:  # a mask may be sized for the live keys alone
        keys = _padded(keys, cache.capacity - width) if is_ring(cache) else keys.first(width)
    keys = keys._replace(pattern=keys.pattern._replace(lengths=cache.lengths), cache=cache)
    return keys if stored.window is None else _within(keys, stored.window, stored.new[0].shape[2])


def _padded(keys: Keys, more: int) -> Keys:
    kept, mask, bias = (
        None if x is None else pad(x, (0, more)) for x in (keys.pattern.kept, keys.mask, keys.bias)
    )
    return keys._replace(pattern=keys.pattern._replace(kept=kept), mask=mask, bias=bias)


def _within(keys: Keys, window: int, q_len: int) -> Keys:
    """Whatever the mask says, a sliding layer has forgotten older keys, as in transformers."""
    pattern, (left, right) = keys.pattern, keys.pattern.window or (None, None)
    if q_len == 1 or (left, right) == (None, 0):
        left = window - 1 if left is None else min(left, window - 1)
        return keys._replace(pattern=pattern._replace(window=(left, 0)))
    if left is not None and left < window:
        return keys
    assert pattern.lengths is not None
    places = torch.arange(keys.width, device=pattern.lengths.device)
    kept = places > pattern.lengths[:, None] - (q_len + window)
    kept = kept if pattern.kept is None else kept & pattern.kept
    return keys._replace(pattern=pattern._replace(kept=kept, starts=None))


def _combine(mask: Tensor | None, other: Tensor | None) -> Tensor | None:
    if mask is None or other is None:
        return other if mask is None else mask
    if mask.dtype != torch.bool:
        return mask + other
    return mask & other if other.dtype == torch.bool else torch.where(mask, other, -math.inf)
