"""Exact, fused attention for PyTorch."""

from heedful import _flops
from heedful._api import (
    attention,
    attention_weights,
    cached_attention,
    explain,
    merge,
    varlen_attention,
)
from heedful._cache import KVCache
from heedful._core.errors import CacheFullError, UnsupportedError
from heedful._dispatch import use_backend
from heedful._sdpa import patch_sdpa, scaled_dot_product_attention

_flops.count_operators()

__version__ = "0.1.0"

__all__ = [
    "CacheFullError",
    "KVCache",
    "UnsupportedError",
    "attention",
    "attention_weights",
    "cached_attention",
    "explain",
    "merge",
    "patch_sdpa",
    "scaled_dot_product_attention",
    "use_backend",
    "varlen_attention",
]
