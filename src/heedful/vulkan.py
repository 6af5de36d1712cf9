"""Vulkan adapters, and attention weights from the device. docs/vulkan.md is the manual."""

import contextlib
from collections.abc import Iterator
from typing import Any, Unpack

from torch import Tensor

from heedful._api import functions
from heedful._api.kv_cache import KVCache
from heedful._backends.vulkan import adapters as _adapters
from heedful._backends.vulkan.adapters import Adapter
from heedful._backends.vulkan.calls import Call
from heedful._dispatch.choice import choose
from heedful._ops import resident
from heedful._spec.options import Options
from heedful._spec.problem import check_call

__all__ = ["Adapter", "adapters", "attention_weights", "use"]


def adapters() -> list[Adapter]:
    """Every Vulkan device. If there is none, `UnsupportedError` says what to install."""
    return list(_adapters.all_adapters())


@contextlib.contextmanager
def use(
    adapter: Adapter | int | str | None = None, *, storage: str | None = None
) -> Iterator[None]:
    """Choose where this thread's or task's Vulkan calls run, and its new caches live.

    It forces no back end. An argument that is None leaves that choice as it is.

    Args:
        adapter: One of `adapters()`, or its index, its kind, or a part of its name.
        storage: `"buffer"` or `"texture"`: how the device holds queries, keys and values.
    """
    chosen = _adapters.chosen
    previous = chosen.adapter, chosen.storage
    chosen.adapter, chosen.storage = (
        chosen.adapter if adapter is None else _adapters.named_adapter("adapter", adapter),
        chosen.storage if storage is None else _adapters.check_storage(storage),
    )
    try:
        yield
    finally:
        chosen.adapter, chosen.storage = previous


def attention_weights(
    q: Tensor,
    k: Tensor | KVCache,
    *,
    return_lse: bool = False,
    **options: Unpack[Options],
) -> Any:
    """`heedful.attention_weights`, computed by a shader from the keys as the device holds them.

    Over a cache it is causal unless `causal=False`, and has a column for each slot.
    """
    name = "attention_weights"
    if isinstance(k, KVCache):
        if not isinstance(calls := k._calls, resident.ResidentCalls):
            raise ValueError(f"k: expected a tensor or a cache on Vulkan, found one on {k.device}")
        tensors, settings = functions.split_cached(name, q, k, return_lse, options)
        weights, lse = calls.whole(calls.attend, tensors, calls.cache, settings, None, None, True)
        return weights if lse is None else (weights, lse)
    problem = check_call(
        *functions._parse(*functions._split_dense(name, q, k, k, return_lse, options))
    )
    choose(problem, "vulkan")
    if problem.is_empty:
        return functions.attention_weights(q, k, return_lse=return_lse, **options)
    resident.plain_tensors(problem.tensors)
    weights, lse = Call(problem, weights=True)(problem.tensors)
    return weights if lse is None else (weights, lse)
