"""The drop-in for `torch.nn.functional.scaled_dot_product_attention`."""

import math
from typing import Any

import torch
from torch import Tensor

from heedful._api import subclasses
from heedful._ops import attention_ops
from heedful._spec import torch_private as private
from heedful._spec.autocast import autocast
from heedful._spec.options import (
    PLAIN_NUMBERS,
    Settings,
    Tensors,
    Variant,
    flag,
    number,
    probability,
    tensor,
)
from heedful._spec.problem import check_head_counts, check_mask

_PYTORCH_NAMES = {"q": "query", "k": "key", "v": "value", "mask": "attn_mask"}


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | Tensor | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """PyTorch's function of this name, with its meaning: `is_causal` aligns to the top left.

    Tiles that `attn_mask` hides are skipped.
    """
    call = query, key, value, attn_mask, dropout_p, is_causal
    if (type(query) is type(key) is type(value) is Tensor and not query.is_nested) or not any(
        subclasses.is_special(x) for x in call[:3]
    ):
        return attend(*call, scale, enable_gqa)
    if subclasses.why_not(*call) is None:
        return subclasses.attend(scaled_dot_product_attention, *call, scale, enable_gqa)
    return private.SDPA(*call, scale=scale, enable_gqa=enable_gqa)  # type: ignore[arg-type]


def attend(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, dropout_p: float,
    is_causal: bool, scale: float | Tensor | None, enable_gqa: bool, precision: str | None = None,
    tokens_first: bool = False,
) -> Tensor:  # fmt: skip
    """For dense tensors."""
    try:
        q_shape, k_shape, v_shape = query.shape, key.shape, value.shape
    except (AttributeError, RuntimeError):
        _check_inputs(query, key, value)
        raise
    top_left = True
    if attn_mask is not None and type(tensor("attn_mask", attn_mask)).__name__ == "CausalBias":
        if is_causal:
            raise ValueError("is_causal: expected False with a CausalBias, found True")
        _check_inputs(query, key, value)
        top_left = _aligns_top_left(attn_mask, q_shape[-2], k_shape[-2])
        attn_mask, is_causal = None, True
    if scale is not None and type(scale) is not float:
        if isinstance(scale, Tensor):
            _check_inputs(query, key, value)
            inputs = autocast(Tensors(query, key, value))
            query, key, scale = attention_ops.take_scale(inputs, scale, waits=True)
        else:
            number("scale", scale)
    # In a plan's key True, 1 and 1.0 are the same, so unusual types are checked at every call.
    if not (type(is_causal) is type(enable_gqa) is bool and type(dropout_p) in PLAIN_NUMBERS):
        flag("enable_gqa", enable_gqa)
        _parse_variant(dropout_p, is_causal, None, top_left, None)
    tensors, settings = (
        Tensors(query, key, value, attn_mask),
        (dropout_p, is_causal, scale, top_left, precision),
    )
    if (
        len(q_shape) == len(k_shape) == len(v_shape) == 4
        and q_shape[0] == k_shape[0] == v_shape[0]
        and k_shape[1] == v_shape[1]
        and (enable_gqa or q_shape[1] == k_shape[1])
    ):
        return _attend(tensors, settings, tokens_first)
    _check_inputs(query, key, value)
    # Cast first: a cast after broadcasting would copy what is expanded.
    return _attend_broadcast(*autocast(tensors)[:4], settings, enable_gqa)


def _check_inputs(query: Tensor, key: Tensor, value: Tensor) -> None:
    for name, x in (("query", query), ("key", key), ("value", value)):
        if tensor(name, x).dim() < 2:
            raise ValueError(f"{name}: expected 2 or more dimensions, found shape {list(x.shape)}")


def _attend(tensors: Tensors, settings: Settings, tokens_first: bool = False) -> Tensor:
    try:
        return attention_ops.attention(tensors, _parse_variant, settings, tokens_first)[0]
    except (TypeError, ValueError) as error:
        name, colon, complaint = str(error).partition(":")
        if name not in _PYTORCH_NAMES:
            raise
        raise type(error)(_PYTORCH_NAMES[name] + colon + complaint) from None


def _parse_variant(
    dropout: float, causal: bool, scale: float | None, top_left: bool, precision: str | None
) -> Variant:
    return Variant(
        right=0 if flag("is_causal", causal) else None,
        top_left=top_left,
        scale=None if scale is None else number("scale", scale),
        dropout=probability("dropout_p", dropout),
        precision=precision,
    )


def _aligns_top_left(bias: Any, q_len: int, k_len: int) -> bool:
    """As in PyTorch, a square bias means `is_causal`, at any lengths."""
    if bias.variant.name == "UPPER_LEFT" or bias.seq_len_q == bias.seq_len_kv:
        return True
    if bias.seq_len_q != q_len or bias.seq_len_kv != k_len:
        raise ValueError(
            f"attn_mask: expected causal_lower_right({q_len}, {k_len}), the lengths of query and "
            f"key, found causal_lower_right({bias.seq_len_q}, {bias.seq_len_kv})"
        )
    return False


def _attend_broadcast(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, settings: Settings, grouped: bool
) -> Tensor:
    rank = max(q.dim(), k.dim(), v.dim())
    padded_rank = max(rank, 4)
    q, k, v = (x[(None,) * (padded_rank - x.dim())] for x in (q, k, v))
    if grouped:
        k, v = _share_head_count(q.shape[-3], k, v)
    batch = _broadcast([x.shape[:-3] for x in (q, k, v)], "batch dimensions")
    (kv_heads,) = _broadcast([k.shape[-3:-2], v.shape[-3:-2]], "numbers of heads")
    heads = q.shape[-3]
    if not grouped:
        (heads,) = _broadcast([(heads,), (kv_heads,)], "numbers of heads (without enable_gqa)")
    shape = (*batch, heads, q.shape[-2])
    if mask is not None:
        check_mask("attn_mask", mask, (*shape, k.shape[-2])[-rank:])
        mask = mask[(None,) * (padded_rank - mask.dim())]
    q = q.expand(*batch, heads, -1, -1)
    k, v = k.expand(*batch, kv_heads, -1, -1), v.expand(*batch, kv_heads, -1, -1)
    return _attend_batches(q, k, v, mask, settings).reshape((*shape, v.shape[-1])[-rank:])


def _share_head_count(heads: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """PyTorch lets keys and values be grouped differently, and only then is one repeated."""
    k_heads, v_heads = k.shape[-3], v.shape[-3]
    check_head_counts("key", heads, k_heads)
    check_head_counts("value", heads, v_heads)
    if k_heads == v_heads or k_heads == 1 or v_heads == 1:
        return k, v
    common = math.lcm(k_heads, v_heads)
    return k.repeat_interleave(common // k_heads, -3), v.repeat_interleave(common // v_heads, -3)


def _broadcast(shapes: list[Any], what: str) -> tuple[int, ...]:
    result = []
    for sizes in zip(*shapes, strict=True):
        real = [size for size in sizes if size != 1] or [1]
        if any(size != real[0] for size in real):
            found = " and ".join(str(list(shape)) for shape in shapes)
            raise ValueError(f"query, key, value: expected {what} that broadcast, found {found}")
        result.append(real[0])
    return tuple(result)


def _attend_batches(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, settings: Settings
) -> Tensor:
    """Several batch dimensions become one, unless that would copy what is broadcast."""
    inputs = [q, k, v] if mask is None else [q, k, v, mask.expand(*q.shape[:-3], -1, -1, -1)]
    if q.dim() == 4 or q.numel() == 0 or not any(is_partly_broadcast(x) for x in inputs):
        tensors = Tensors(*[x.flatten(0, -4) for x in inputs])
        return _attend(tensors, settings)
    masks = [None] * len(q) if mask is None else inputs[3]
    items = zip(q, k, v, masks, strict=True)
    return torch.cat([_attend_batches(*item, settings) for item in items])


def is_partly_broadcast(x: Tensor) -> bool:
    axes = range(x.dim() - 3)
    broadcast = [x.stride(axis) == 0 for axis in axes if x.shape[axis] > 1]
    return any(broadcast) and not all(broadcast)
