"""The attention function: from what a model hands over to one call of ours."""

import math
from typing import Any

import torch
from torch import Tensor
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
from heedful.integrations.transformers._keys import Keys, gather_keys
from heedful.integrations.transformers._keywords import are_idle, refuse_others
from heedful.integrations.transformers._models import masks_known_to
from heedful.integrations.transformers._stored import Stored


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor | Stored,
    value: Tensor | Stored,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    causal = bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    if attention_mask is None and isinstance(key, Tensor) and are_idle(keywords):
        batch, _, length, _ = query.shape
        # Eager decoders and encoders are bound by the host, so they take the shortest way.
        if (length == 1 or not causal) and batch == key.shape[0]:
            tensors = Tensors(query, key, value)  # type: ignore[arg-type]
            out, _ = attention_ops.attention(tensors, _parse_plain, (scaling, dropout), True)
            return out.transpose(1, 2).contiguous(), None
    sinks = keywords.get("sinks") if keywords.get("s_aux") is None else keywords["s_aux"]
    by_row = sinks is not None and sinks.dim() > 1
    options: dict[str, Any] = {
        "softcap": keywords.get("softcap") or None,
        "sinks": None if by_row else sinks,
        "scale": scaling,
    }
    if is_batched(keywords):
        options["sinks"] = sinks
        return attend_to_requests(module, query, key, value, options, keywords), None
    refuse_others(module, keywords)
    if attention_mask is None and masks_known_to(type(getattr(module, "config", None))) == "eager":
        causal = False
    if query.shape[0] == 1 and key.shape[0] != 1:
        query = query.expand(key.shape[0], -1, -1, -1)  # learned queries are shared by the batch
    shares_keys = isinstance(key, Stored) and getattr(module, "is_kv_shared_layer", False)
    keys = gather_keys(query, key, value, attention_mask, causal, keywords, shares_keys)
    options["documents"], faulty = keys.pattern.documents, None
    if keywords.get("cu_seq_lens_q") is not None:
        options["documents"], faulty = documents_between(keywords, query, keys.width)
    out, lse = _attend(query, keys, options | {"dropout": dropout, "return_lse": by_row})
    if faulty is not None:
        out = out * torch.where(faulty, math.nan, 1.0).to(out)
    weights = None
    if keywords.get("output_attentions"):
        weights = attention_weights(query, keys.in_tensor(), **_as_options(query, keys), **options)
        weights = pad(weights, (0, key.shape[2] - keys.width))
    if lse is not None:
        share = _share_beside(sinks, lse)
        out = (out * share).to(out.dtype)
        weights = None if weights is None else (weights * share).to(weights.dtype)
    return out.transpose(1, 2).contiguous(), weights


def _parse_plain(scale: float | None, dropout: float) -> Variant:
    return parse_variant(scale=scale, dropout=dropout)


def _attend(query: Tensor, keys: Keys, options: dict[str, Any]) -> Result:
    has_spans = keys.pattern.lengths is not None or keys.pattern.starts is not None
    if keys.cache is not None or (
        has_spans
        and options["dropout"] == 0
        and not needs_gradients((query, keys.k, keys.v, keys.bias, options["sinks"]))
    ):
        return _attend_to_live_keys(query, keys, options)
    tensors, settings = split_options(query, keys.k, keys.v, **_as_options(query, keys), **options)
    return attention_ops.attention(tensors, parse_variant, settings, tokens_first=True)


def _share_beside(sinks: Any, lse: Tensor) -> Tensor:
    """What is left for the keys, where each row has sinks of its own."""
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
    else:
        calls = keys.cache._calls
        query, (store, reading) = calls.cast(query), calls.cache
        if width != reading.capacity:
            store = store.first_slots(width)
            reading = reading._replace(capacity=width)
    mask = None
    # Starts spare the kernels the padding, but would shift whatever else is indexed by key.
    by_key = keys.bias, options["documents"], store.page_table
    if pattern.starts is not None and all(x is None for x in by_key):
        store = store._replace(starts=pattern.starts)
    else:
        mask = keys.whole_mask()
    tensors, settings = split_options(query, k, v, mask, window=pattern.window, **options)
    if keys.cache is not None:
        return calls.whole(calls.attend, tensors, (store, reading), settings)
    return cache_ops.attend(tensors, (store, reading), settings)
