"""Exact, fused attention for PyTorch."""

from heedful._api.flex import flex_attention
from heedful._api.functions import (
    attention,
    attention_weights,
    cached_attention,
    explain,
    merge,
    varlen_attention,
)
from heedful._api.kv_cache import KVCache
from heedful._api.sdpa import scaled_dot_product_attention
from heedful._api.serving import varlen_cached_attention
from heedful._dispatch.choice import use_backend
from heedful._ops import flops
from heedful._program.switch import disable, enable, patch_sdpa
from heedful._program.watching import watch
from heedful._spec.errors import CacheFullError, UnsupportedError

flops.count_operators()

__version__ = "0.1.0"

__all__ = [
    "CacheFullError",
    "KVCache",
    "UnsupportedError",
    "attention",
    "attention_weights",
    "cached_attention",
    "disable",
    "enable",
    "explain",
    "flex_attention",
    "merge",
    "patch_sdpa",
    "scaled_dot_product_attention",
    "use_backend",
    "varlen_attention",
    "varlen_cached_attention",
    "watch",
]
