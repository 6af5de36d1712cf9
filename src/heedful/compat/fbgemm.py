"""FBGEMM's `torch.ops.fbgemm.gqa_attn_splitk`, on caches in FBGEMM's own bytes."""

import math
import warnings

import torch
from torch import Tensor

from heedful._backends.torch.cached import scaled_products
from heedful._ops import cache_ops
from heedful._spec.autocast import without_autocast
from heedful._spec.cache_problem import check_index
from heedful._spec.kv_source import Reading, Rows, Store
from heedful._spec.options import count, flag, number, positive, split_options
from heedful._spec.problem import check_dtype
from heedful.compat._layout import check_alike, heads_first, tokens_first

__all__ = ["gqa_attn_splitk"]

_FP8 = 1  # as `cache_logical_dtype_int`, where 0 is bfloat16 and 2 is INT4
_FP8_FORMATS = {torch.float8_e4m3fn: "fp8-with-nan", torch.float8_e4m3fnuz: "fp8-fnuz"}
_HEADER_BYTES = 4  # a float16 scale and shift for each group
_MOST_SPLITS = 1024


@torch.no_grad()
def gqa_attn_splitk(
    XQ: Tensor,
    cache_K: Tensor,
    cache_V: Tensor,
    seq_positions: Tensor,
    qk_scale: float,
    num_split_ks: int,
    kv_cache_quant_num_groups: int = 1,
    use_tensor_cores: bool = True,
    cache_logical_dtype_int: int = 0,
    *,
    fp8_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Attention of one query token over the keys 0 to `seq_positions[b]`, inclusive.

    `XQ` is `[B, 1, H, D]` and the caches `[B, T, Hkv, row]`. A uint8 cache holds FP8 rows if
    `cache_logical_dtype_int` is 1, and otherwise INT4 rows. `fp8_dtype` is their encoding:
    `torch.float8_e4m3fn`, the default, or `torch.float8_e4m3fnuz`, which gfx942 uses.

    Returns the output, `[B, 1, H, D]`; each split's unnormalised output, `[B, splits, H, D]`; and
    each split's highest score and sum of exponentials, `[B, 2, splits, H]`. Without
    `use_tensor_cores` the last two are the probabilities and the unscaled products, `[B, H, T]`.
    """
    q, k, v = (
        heads_first("XQ", XQ),
        heads_first("cache_K", cache_K),
        heads_first("cache_V", cache_V),
    )
    if q.shape[2] != 1:
        raise ValueError(f"XQ: expected one token, found shape {list(XQ.shape)}")
    check_alike("cache_V", v, k)
    if positive("num_split_ks", num_split_ks) > _MOST_SPLITS:
        raise ValueError(f"num_split_ks: expected at most {_MOST_SPLITS}, found {num_split_ks}")
    if count("cache_logical_dtype_int", cache_logical_dtype_int) > 2:
        raise ValueError(
            f"cache_logical_dtype_int: expected 0, 1 or 2, found {cache_logical_dtype_int}"
        )
    if fp8_dtype not in (None, *_FP8_FORMATS):
        expected = " or ".join(map(str, _FP8_FORMATS))
        raise TypeError(f"fp8_dtype: expected {expected}, found {fp8_dtype!r}")
    dim, name = q.shape[3], None
    if k.dtype == torch.uint8:
        name = _fp8_format(fp8_dtype, k) if cache_logical_dtype_int == _FP8 else "int4"
        check_dtype("XQ", q, (torch.bfloat16, torch.float16, torch.float32))
    keys, values = (
        _rows(label, x, dim, name, kv_cache_quant_num_groups)
        for label, x in (("cache_K", k), ("cache_V", v))
    )
    positions = check_index("seq_positions", seq_positions, (len(k),), k).contiguous()
    store = Store(*keys[1:], *values[1:], positions)
    reading = Reading(
        k.shape[2], dim, dim, name, name, added=1, least_length=-1, splits=num_split_ks,
        keeps_parts=flag("use_tensor_cores", use_tensor_cores),
    )  # fmt: skip
    tensors, settings = split_options(q, keys.data, values.data, scale=number("qk_scale", qk_scale))
    out, parts = cache_ops.attend(tensors, (store, reading), settings)
    if parts is not None:
        return (
            tokens_first(out),
            parts[..., :dim].contiguous(),
            parts[..., dim:].movedim(3, 1).contiguous(),
        )
    with without_autocast(q):
        products = scaled_products(tensors, store, reading, 1.0)
    dead = torch.arange(k.shape[2], device=k.device) > positions[:, None, None]
    dead = dead & ~products.isnan()  # a position out of range makes its whole row NaN
    weights = (products * qk_scale).masked_fill(dead, -math.inf).softmax(2).masked_fill(dead, 0)
    return tokens_first(out), weights, products


def _fp8_format(dtype: torch.dtype | None, cache: Tensor) -> str:
    on_rocm = dtype is None and cache.is_cuda and torch.version.hip
    if on_rocm and torch.cuda.get_device_capability(cache.device) == (9, 4):
        warnings.warn(
            "the cache is read as float8_e4m3fn, but FBGEMM's builds for this GPU write "
            "float8_e4m3fnuz: pass fp8_dtype to say which it holds",
            stacklevel=4,
        )
    return _FP8_FORMATS[dtype or torch.float8_e4m3fn]


def _rows(label: str, cache: Tensor, dim: int, name: str | None, groups: int) -> Rows:
    """Views of the codes, and of the headers before them."""
    header, size = 0, dim
    if name is not None:
        allowed = (1, 2, 4, 8) if name == "int4" else (1,)
        if groups not in allowed:
            raise ValueError(
                f"kv_cache_quant_num_groups: expected one of {allowed}, found {groups}"
            )
        if dim % 8 or (groups > 1 and (dim & (dim - 1) or dim < 64)):
            raise ValueError(
                "XQ: expected a head dim that is a multiple of 8, and with several groups a power "
                f"of two from 64, found {dim}"
            )
        header = _HEADER_BYTES * groups
        size = header + (dim // 2 if name == "int4" else dim)
    if cache.shape[3] != size:
        raise ValueError(
            f"{label}: expected rows of {size} entries for this head dim, format and number of "
            f"groups, found {cache.shape[3]}"
        )
    if name is None:
        return Rows(cache)
    if cache.stride(3) != 1 or any(x % 2 for x in (*cache.stride()[:3], cache.storage_offset())):
        raise ValueError(f"{label}: expected contiguous rows at even addresses")
    pairs = cache[..., :header].view(torch.float16).unflatten(3, (groups, 2))
    return Rows(cache[..., header:].view(torch.int16), pairs)
