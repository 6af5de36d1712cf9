"""ExecuTorch's `torch.ops.llama` attention operators. Tensors are `[batch, tokens, heads, dim]`.

The keyword `drpout_p` is spelt as it is there.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from heedful._cache.overlap import check_apart
from heedful._cache.store import check_range
from heedful._dispatch.choice import choose
from heedful._dispatch.scope import forced
from heedful._ops import cache_ops
from heedful._ops.value_checks import is_readable
from heedful._spec.cache_problem import check_index
from heedful._spec.kv_source import Reading, Store
from heedful._spec.options import count, flag, parse_variant, split_options, tensor
from heedful._spec.problem import check_call, check_device, check_dtype, check_shape
from heedful.compat._calls import attend
from heedful.compat._layout import check_alike, heads_first, tokens_first

__all__ = [
    "custom_quantized_sdpa",
    "custom_sdpa",
    "sdpa_with_kv_cache",
    "update_cache",
    "update_cache_with_indices",
]


@torch.no_grad()
def sdpa_with_kv_cache(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    start_pos: int,
    seq_len: int,
    attn_mask: Tensor | None = None,
    drpout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """Write `key` and `value` at `start_pos`, then do `custom_sdpa`."""
    targets = (
        _target(("key", "key_cache"), key, key_cache, start_pos),
        _target(("value", "value_cache"), value, value_cache, start_pos),
    )
    _stop("seq_len", start_pos, count("seq_len", seq_len), key_cache.shape[1])
    q, k, v = _heads_first(query, key_cache, value_cache)
    stop, options = _options(q, k, start_pos, attn_mask, drpout_p, is_causal, scale)
    k, v = k[:, :, :stop], v[:, :, :stop]
    if not torch.compiler.is_compiling():
        # A bad call is refused before anything is written.
        tensors, settings = split_options(q, k, v, **options)
        problem = check_call(tensors, parse_variant(*settings))
        choose(problem, forced.backend)
    if key_cache is value_cache:
        raise ValueError("value_cache: expected memory of its own to write to, found key_cache")
    if not torch.compiler.is_compiling() and type(key_cache) is Tensor and not key_cache.is_meta:
        check_apart(("key_cache", "value_cache"), key_cache, value_cache)
    for target, source in zip(targets, (key, value), strict=True):
        target.copy_(source)
    return tokens_first(attend(q, k, v, options)[0])


@torch.no_grad()
def custom_sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    start_pos: int,
    attn_mask: Tensor | None = None,
    drpout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """Attend to the keys up to the last query, or with a mask to all of them."""
    q, k, v = _heads_first(query, key, value)
    stop, options = _options(q, k, start_pos, attn_mask, drpout_p, is_causal, scale)
    return tokens_first(attend(q, k[:, :, :stop], v[:, :, :stop], options)[0])


@torch.no_grad()
def custom_quantized_sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    start_pos: int,
    attn_mask: Tensor | None = None,
    drpout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    q_zero_points: Tensor | None = None,
    q_scales: Tensor | None = None,
    k_zero_points: Tensor | None = None,
    k_scales: Tensor | None = None,
    v_zero_points: Tensor | None = None,
    v_scales: Tensor | None = None,
    is_seq_at_dim_2: bool = False,
) -> Tensor:
    """`custom_sdpa` on int8 codes, each `(code - zero_point) * scale`. The output is float32."""
    transposed = not flag("is_seq_at_dim_2", is_seq_at_dim_2)
    q, q_scale, q_zero = _quantized("query", query, q_scales, q_zero_points, transposed)
    keys = _quantized("key", key, k_scales, k_zero_points, transposed)
    values = _quantized("value", value, v_scales, v_zero_points, transposed)
    check_alike("value", values[0], keys[0])
    stop, options = _options(q, keys[0], start_pos, attn_mask, drpout_p, is_causal, scale)
    k, *k_factors = (x[:, :, :stop] for x in keys)
    v, *v_factors = (x[:, :, :stop] for x in values)
    tensors, settings = split_options(
        (q.float() - q_zero) * q_scale, _words(k), _words(v), **options
    )
    reading = Reading(stop, k.shape[3], v.shape[3], "int8-zero-point", "int8-zero-point")
    cache = Store(*k_factors, *v_factors), reading
    out, _ = cache_ops.attend(tensors, cache, settings)
    return tokens_first(out) if transposed else out.contiguous()


@torch.no_grad()
def update_cache(value: Tensor, cache: Tensor, start_pos: int) -> Tensor:
    """Write `value` at `start_pos`. As in ExecuTorch, the result means nothing."""
    _target(("value", "cache"), value, cache, start_pos).copy_(value)
    return value.new_zeros(1)


@torch.no_grad()
def update_cache_with_indices(
    value: Tensor, cache: Tensor, start_pos: int, indices: Tensor
) -> Tensor:
    """Write token `(b, s)` to slot `indices[b, s]`. Of tokens for one slot, the last wins."""
    _check_update(("value", "cache"), value, cache)
    batch, tokens = value.shape[:2]
    slots = check_index("indices", indices, (batch, tokens), cache).long()
    if not torch.compiler.is_compiling() and is_readable(slots):
        check_range("indices", slots, 0, cache.shape[1] - 1)
    # Every token for a slot writes the winner's row, so the order of the writes cannot matter.
    order = torch.arange(tokens, device=cache.device).expand(batch, -1)
    winners = (
        slots.new_zeros(cache.shape[:2]).scatter_reduce_(1, slots, order, "amax").gather(1, slots)
    )
    rows = torch.arange(batch, device=cache.device)[:, None]
    cache[rows, slots] = value[rows, winners]
    return value.new_zeros(1)


def _heads_first(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = heads_first("query", query), heads_first("key", key), heads_first("value", value)
    check_alike("value", v, k)
    return q, k, v


def _options(
    q: Tensor, k: Tensor, start_pos: int, mask: Tensor | None, dropout: float, causal: bool,
    scale: float | None,
) -> tuple[int, dict[str, Any]]:  # fmt: skip
    """How many keys take part, and the keywords of `attention`."""
    if dropout != 0:
        raise ValueError(f"drpout_p: expected 0, since ExecuTorch applies none, found {dropout}")
    if mask is None:
        stop = _stop("query", start_pos, q.shape[2], k.shape[2])
        return stop, {"causal": flag("is_causal", causal), "scale": scale}
    if flag("is_causal", causal):
        raise ValueError("is_causal: expected False with attn_mask, found True")
    check_shape("attn_mask", tensor("attn_mask", mask), [(q.shape[2], k.shape[2])])
    return k.shape[2], {"mask": mask, "scale": scale}


def _stop(name: str, start_pos: int, tokens: int, capacity: int) -> int:
    stop = count("start_pos", start_pos) + tokens
    if stop > capacity:
        raise ValueError(
            f"start_pos: expected room for {name}'s {tokens} tokens in the cache's {capacity}, "
            f"found {start_pos}"
        )
    return stop


def _check_update(names: tuple[str, str], value: Tensor, cache: Tensor) -> None:
    batch, heads, _, dim = heads_first(names[1], cache).shape
    check_shape(names[0], value, [(batch, heads_first(names[0], value).shape[2], heads, dim)])
    check_dtype(names[0], value, (cache.dtype,))
    check_device(names[0], value, cache.device)


def _target(names: tuple[str, str], value: Tensor, cache: Tensor, start_pos: int) -> Tensor:
    _check_update(names, value, cache)
    return cache[:, start_pos : _stop(names[0], start_pos, value.shape[1], cache.shape[1])]


def _quantized(
    name: str, codes: Tensor, scales: Tensor | None, zero_points: Tensor | None, transposed: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Codes, scales and zero points, heads first."""
    heads_first(name, codes)
    check_dtype(name, codes, (torch.int8,))
    found = [codes]
    for kind, given, dtype in (
        ("scales", scales, torch.float32),
        ("zero_points", zero_points, torch.int8),
    ):
        x = tensor(label := f"{name[0]}_{kind}", given)
        check_dtype(label, x, (dtype,))
        check_shape(label, x, [(*codes.shape[:3], 1)])
        check_device(label, x, codes.device)
        found.append(x)
    codes, scales, zero_points = (x.transpose(1, 2) if transposed else x for x in found)
    return codes, scales, zero_points


def _words(codes: Tensor) -> Tensor:
    """Pairs of codes. Only rows that start at odd addresses are copied."""
    if codes.stride(3) != 1 or any(
        x % 2 for x in (*codes.stride()[:3], codes.shape[3], codes.storage_offset())
    ):
        codes = pad(codes, (0, codes.shape[3] % 2)).clone(memory_format=torch.contiguous_format)
    return codes.view(torch.int16)
