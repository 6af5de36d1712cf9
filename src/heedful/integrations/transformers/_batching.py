"""Continuous batching: attention over the pools of transformers' `PagedAttentionCache`.

A step of single tokens comes with a table of pages, which the kernels follow. For any other step
the cache gathers its requests' keys, one request after another.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.generation.continuous_batching import cache, continuous_api, initialization

from heedful._ops import attention_ops, cache_ops
from heedful._spec.kv_source import Addition, Reading, Store
from heedful._spec.options import pack, parse_variant, split_options
from heedful.integrations.transformers._boundaries import NAMES
from heedful.integrations.transformers._keywords import refuse_others
from heedful.integrations.transformers._latent import Latent
from heedful.integrations.transformers._models import NAME
from heedful.integrations.transformers._precision import precision_of

PAGED_NAME = f"paged|{NAME}"
# In 5.17 and its like, attention has a name of its own here, and updates the cache itself.
_HAS_PAGED_NAMES = "kwargs" not in inspect.signature(cache.PagedAttentionCache.update).parameters
_RENAMED = {
    "cu_seq_lens_k": "cu_seq_lens_k",
    "max_seqlen_q": "max_length_q",
    "max_seqlen_k": "max_length_k",
}
_REFUSED = ("block_indices", "indices", "position_bias")


def is_batched(keywords: dict[str, Any]) -> bool:
    return "read_index" in keywords


def attend_to_requests(
    module: Any, query: Tensor, key: Any, value: Any, options: dict[str, Any],
    keywords: dict[str, Any],
) -> Tensor:  # fmt: skip
    """`query` is `[1, heads, tokens, dim]`, and the result `[1, tokens, heads, dim]`."""
    for name in _REFUSED:
        if keywords.get(name) is not None:
            raise ValueError(f"{name}: heedful cannot honour this in continuous batching")
    window, absorbed = _window_of(module), None
    if isinstance(key, Latent):
        is_gathered = keywords.get("block_table") is None
        if is_gathered and key.is_worth_absorbing(keywords["max_length_q"], key.shape[2]):
            query, absorbed, key = key.absorb(query), key, torch.cat(key.parts, 3)
            value = key[..., : absorbed.reading.v_dim]
        else:
            key, value = key.expand(*key.parts)
    if (pools := keywords.pop("cache", None)) is not None:
        key, value = _update(pools, module.layer_idx, window, key, value, keywords)
    refuse_others(module, keywords)
    options["precision"] = precision_of(module, keywords["max_length_q"])
    options |= {"causal": True, "window": None if window is None else (window - 1, 0)}
    if keywords.get("block_table") is not None:
        q, k, v = (x.transpose(0, 2) for x in (query, key, value))
        return _attend_to_pages(q, k, v, options, keywords).permute(2, 0, 1, 3)
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    tensors, settings = pack(*split_options(q, k, v, **options), *[keywords[x] for x in NAMES])
    out = attention_ops.attention(tensors, parse_variant, settings)[0][None]
    return out if absorbed is None else absorbed.to_values(out.transpose(1, 2)).transpose(1, 2)


def _window_of(module: Any) -> int | None:
    """By the rule with which transformers sorts layers into pools."""
    kinds = getattr(module.config, "layer_types", None)
    slides = kinds is None or kinds[module.layer_idx] == "sliding_attention"
    return getattr(module.config, "sliding_window", None) if slides else None


def _update(
    pools: Any, layer: int, window: int | None, key: Tensor, value: Tensor, keywords: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """What the model does itself in later versions, with the keywords as those leave them."""
    if not hasattr(pools, "key_cache"):
        raise ValueError("cache: heedful does not know how this version of transformers pages it")
    kind = "full_attention" if window is None else "sliding_attention"
    for old, new in _RENAMED.items():
        found = keywords[old]
        keywords[new] = found[kind] if isinstance(found, dict) else found
    if keywords.get("block_table") is None:
        k, v = pools.update(key, value, layer, keywords["read_index"], keywords["write_index"])
        return k.transpose(0, 1)[None], v.transpose(0, 1)[None]
    group, place = pools.layer_index_to_group_indices[layer]
    keywords["block_table"] = keywords["block_table"][group]
    for name, held in (("k_cache", pools.key_cache), ("v_cache", pools.value_cache)):
        keywords[name] = held[place].unflatten(0, (-1, pools.block_size))
    return key, value


def _attend_to_pages(
    q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], keywords: dict[str, Any]
) -> Tensor:
    """Each row is a request with one new token, or padding with none."""
    keys, values = (keywords[x].transpose(1, 2) for x in ("k_cache", "v_cache"))
    table = keywords["block_table"]
    if values.storage_offset() - keys.storage_offset() == keys.stride(0) and not _HAS_PAGED_NAMES:
        # Pages of keys and of values alternate, and each of the two views has them all.
        keys, values, table = keys[::2], values[::2], table // 2
    counts, lengths = keywords["cu_seq_lens_q"].diff(), keywords["cu_seq_lens_k"].diff()
    store = Store(lengths=lengths, page_table=table, counts=counts)
    reading = Reading(table.shape[1] * keys.shape[2], keys.shape[3], values.shape[3])
    before = store._replace(lengths=lengths - counts)
    cache_ops.append(keys, values, (before, reading), Addition(k.to(keys), v.to(values)))
    tensors, settings = split_options(q.to(keys), keys, values, **options)
    return cache_ops.attend(tensors, (store, reading), settings)[0]


@functools.cache
def admit_to_batching(attend: Callable[..., Any]) -> None:
    """transformers knows attentions by name, so it is told to treat ours as it treats flash's."""
    if _HAS_PAGED_NAMES:
        AttentionInterface.register(PAGED_NAME, attend)
    manager: Any = continuous_api.ContinuousBatchingManager
    switch = manager.switch_to_cb_friendly_attn

    @functools.wraps(switch)
    def keep_ours(self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if model.config._attn_implementation != NAME:
            switch(self, model, *args, **kwargs)
        elif _HAS_PAGED_NAMES:
            model.set_attn_implementation(PAGED_NAME)
            self._original_attn_impl = NAME

    manager.switch_to_cb_friendly_attn = keep_ours
    if create := vars(manager).get("_create_batch_processor"):
        manager._create_batch_processor = _with_inputs_cleared(create)
    for source in (initialization, cache):
        if is_flash := vars(source).get("is_flash_attention_requested"):
            vars(source)["is_flash_attention_requested"] = _or_ours(is_flash)
    for name in ("ensure_block_table_is_available", "ensure_decode_fast_path_is_available"):
        if ensure := vars(initialization).get(name):
            vars(initialization)[name] = _with_page_tables(ensure)


def _is_ours(config: Any) -> bool:
    return getattr(config, "_attn_implementation", None) in (NAME, PAGED_NAME)


def _or_ours(is_flash: Callable[..., bool]) -> Callable[..., bool]:
    """Without a version, it decides on masks, CUDA graphs and overlapped batches."""

    def needs_no_mask(config: Any = None, *args: Any, **kwargs: Any) -> bool:
        return (_is_ours(config) and not args and not kwargs) or is_flash(config, *args, **kwargs)

    return needs_no_mask


def _with_page_tables(ensure: Callable[..., None]) -> Callable[..., None]:
    """The cache itself still declines them for sliding and latent layers."""

    def ensure_unless_ours(config: Any, cb_config: Any, *args: Any, **kwargs: Any) -> None:
        if not _is_ours(config):
            ensure(config, cb_config, *args, **kwargs)
        elif cb_config.use_cuda_graph is None and _has_experts(config):
            cb_config.use_cuda_graph = False  # as under sdpa: routing may wait for the device

    return ensure_unless_ours


def _with_inputs_cleared(create: Callable[..., Any]) -> Callable[..., Any]:
    """5.17 clears its inputs on one stream, and copies the first batch into them on another.

    On a GPU that is busy the copy comes first, and that batch's requests get wrong tokens.
    """

    def create_and_wait(manager: Any) -> Any:
        processor = create(manager)
        if _is_ours(manager.model.config) and manager.model.device.type == "cuda":
            torch.cuda.current_stream(manager.model.device).synchronize()
        return processor

    return create_and_wait


def _has_experts(config: Any) -> bool:
    return any(size for name, size in vars(config).items() if name.endswith("_experts"))
