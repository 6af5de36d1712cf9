"""The attention function: from what a model hands over to one call of ours."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask
from torch.nn.functional import pad

from heedful._api.functions import attention_weights
from heedful._backends.base import Result
from heedful._ops import attention_ops, cache_ops
from heedful._spec.autocast import autocast
from heedful._spec.kv_source import Reading, Store
from heedful._spec.options import Tensors, Variant, parse_variant, split_options
from heedful._spec.problem import needs_gradients
from heedful.integrations.transformers._batching import attend_to_requests, is_batched
from heedful.integrations.transformers._boundaries import documents_between
from heedful.integrations.transformers._chosen import Blocks, TopK, take_chosen
from heedful.integrations.transformers._flex import attend_within_blocks
from heedful.integrations.transformers._keys import Keys, gather_keys
from heedful.integrations.transformers._keywords import are_idle, refuse_others
from heedful.integrations.transformers._latent import Latent
from heedful.integrations.transformers._models import masks_known_to
from heedful.integrations.transformers._pattern import Pattern
from heedful.integrations.transformers._precision import precision_of
from heedful.integrations.transformers._stored import Stored


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Any,
    value: Any,
    attention_mask: Tensor | Pattern | TopK | BlockMask | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    """`key` and `value` are tensors, or both the same `Stored` or `Latent`."""
    causal = bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    batch, _, length, dim = query.shape
    precision = precision_of(module, length)
    is_plain = attention_mask is None and precision is None and (length == 1 or not causal)
    # Eager decoders and encoders are bound by the host, so they take the shortest way.
    if is_plain and isinstance(key, Tensor) and batch == key.shape[0] and are_idle(keywords):
        tensors = Tensors(query, key, value)
        out, _ = attention_ops.attention(tensors, _parse_plain, (scaling, dropout), True)
        return out.transpose(1, 2).contiguous(), None
    if isinstance(attention_mask, TopK):  # the indices say it all
        keywords["indices"], attention_mask = attention_mask.indices, Pattern()
    sinks = keywords.get("sinks") if keywords.get("s_aux") is None else keywords["s_aux"]
    options: dict[str, Any] = {
        "softcap": keywords.get("softcap") or None,
        "sinks": sinks,
        "scale": dim**-0.5 if scaling is None and isinstance(key, Latent) else scaling,
    }
    if is_batched(keywords):
        return attend_to_requests(module, query, key, value, options, keywords), None
    is_flex, weights = isinstance(attention_mask, BlockMask), None
    if is_apart := sinks is not None and (is_flex or sinks.dim() > 1):
        options["sinks"] = None
    modes = {"dropout": dropout, "return_lse": is_apart, "precision": precision}
    if batch == 1 and key.shape[0] != 1:
        query = query.expand(key.shape[0], -1, -1, -1)  # learned queries are shared by the batch
    if is_flex:
        out, lse = attend_within_blocks(
            module, query, key, value, attention_mask, options | modes, keywords
        )
    else:
        (out, lse), weights = _attend_to_keys(
            module, query, key, value, attention_mask, causal, options, modes, keywords
        )
    if lse is not None:
        share = _share_beside(sinks, lse)
        out = (out * share).to(out.dtype)
        weights = None if weights is None else (weights * share).to(weights.dtype)
    return out.transpose(1, 2).contiguous(), weights


def _attend_to_keys(
    module: torch.nn.Module, query: Tensor, key: Any, value: Any, mask: Any, causal: bool,
    options: dict[str, Any], modes: dict[str, Any], keywords: dict[str, Any],
) -> tuple[Result, Tensor | None]:  # fmt: skip
    """Also returns the weights, if they are asked for. `modes` do not apply to those."""
    q_len, k_len = query.shape[2], key.shape[2]
    if isinstance(blocks := keywords.get("block_indices"), Blocks):
        mask = blocks.pattern(q_len, k_len)
    chosen = take_chosen(module, keywords)
    refuse_others(module, keywords)
    if not causal and type(module).__module__.startswith("transformers.models."):
        # Under "eager" and "sdpa" their windows are in their masks, so no mask means no window.
        keywords.pop("sliding_window", None)
    if mask is None and masks_known_to(type(getattr(module, "config", None))) == "eager":
        causal = False
    shares_keys = isinstance(key, Stored) and getattr(module, "is_kv_shared_layer", False)
    latent = key if isinstance(key, Latent) else None
    key, value = (key, value) if latent is None else latent.parts
    keys = gather_keys(query, key, value, mask, causal, keywords, shares_keys)
    if latent is not None and latent.is_worth_absorbing(q_len, keys.width, chosen is not None):
        query, keys = latent.absorb(query), keys._replace(latent=latent.reading)
    elif latent is not None:
        keys, latent = keys.expanded(latent.expand), None
    options["documents"], faulty, weights = keys.pattern.documents, None, None
    if keywords.get("cu_seq_lens_q") is not None:
        options["documents"], faulty = documents_between(keywords, query, keys.width)
    if chosen is not None:
        options |= chosen.among(keys)
    out, lse = _attend(query, keys, options | modes)
    if latent is not None:
        out = latent.to_values(out)
    if faulty is not None:
        out = out * torch.where(faulty, math.nan, 1.0).to(out)
    if keywords.get("output_attentions"):
        weights = attention_weights(query, keys.in_tensor(), **_as_options(query, keys), **options)
        weights = pad(weights, (0, k_len - keys.width))
    return (out, lse), weights


def _parse_plain(scale: float | None, dropout: float) -> Variant:
    return parse_variant(scale=scale, dropout=dropout)


def _attend(query: Tensor, keys: Keys, options: dict[str, Any]) -> Result:
    has_spans = keys.pattern.lengths is not None or keys.pattern.starts is not None
    # As a cache, the two parts of latent vectors are read where they lie.
    is_step = keys.latent is not None and query.shape[2] < keys.width
    if keys.cache is not None or (
        (has_spans or is_step)
        and options["dropout"] == 0
        and not needs_gradients((query, keys.k, keys.v, keys.bias, options["sinks"]))
    ):
        return _attend_to_live_keys(query, keys, options)
    k, v = keys.k, keys.v
    if keys.latent is not None:
        k = keys.in_tensor()
        v = k[..., : keys.latent.v_dim]
    tensors, settings = split_options(query, k, v, **_as_options(query, keys), **options)
    return attention_ops.attention(tensors, parse_variant, settings, tokens_first=True)


def _share_beside(sinks: Any, lse: Tensor) -> Tensor:
    """What is left for the keys, beside sinks that the kernel has not seen."""
    if sinks.dim() == 1:
        sinks = sinks.view(1, -1, 1, 1)
    if sinks.dim() != 4:
        raise ValueError(
            f"sinks: expected [heads] or [batch, heads, queries, sinks], found {list(sinks.shape)}"
        )
    return torch.sigmoid(lse[..., None] - sinks.to(lse.dtype).logsumexp(3, keepdim=True))


def _as_options(query: Tensor, keys: Keys) -> dict[str, Any]:
    """For `attention`, which takes every key to be live."""
    pattern = keys.pattern
    if pattern.lengths is not None:
        visible = pattern.spelt_out(query.shape[2], keys.width, query.device)
        return {"mask": keys.whole_mask(visible)}
    return {"mask": keys.whole_mask(), "window": pattern.window}


def _attend_to_live_keys(query: Tensor, keys: Keys, options: dict[str, Any]) -> Result:
    pattern, k, v, width = keys.pattern, keys.k, keys.v, keys.width
    if keys.cache is None:
        query, k, v = autocast(Tensors(query, k, v)).qkv
        store, reading = Store(lengths=pattern.lengths), Reading(width, k.shape[3], v.shape[3])
        if keys.latent is not None:
            reading = keys.latent._replace(capacity=width)
            v = v if v.shape[3] else reading.split_latent(k)[1]
    else:
        calls = keys.cache._calls
        query, (store, reading) = calls.cast(query), calls.cache
        if width != reading.capacity:
            store = store.first_slots(width)
            reading = reading._replace(capacity=width)
    mask = None
    # Starts spare the kernels the padding, but would shift whatever else is indexed by key.
    by_key = keys.bias, options["documents"], options.get("indices"), store.page_table
    if pattern.starts is not None and all(x is None for x in by_key):
        store = store._replace(starts=pattern.starts)
    else:
        mask = keys.whole_mask()
    tensors, settings = split_options(query, k, v, mask, window=pattern.window, **options)
    if keys.cache is not None:
        return calls.whole(calls.attend, tensors, (store, reading), settings)
    return cache_ops.attend(tensors, (store, reading), settings)
