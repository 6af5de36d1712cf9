"""When an 8-bit cache's own codes are the operands of 8-bit products, and how queries meet them.

A stored key is `codes * scale + rest`, where the rest is its shift and its centre. Only the codes
go through the product, as they are. The rest meets the query before that is rounded. No frame or
rotation applies, since the keys cannot follow. Stored values keep their codes too, and their
scales go into the weights.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from heedful._spec.eight_bit import KEY_UNIT, LARGEST_E4M3, TINY, Rounded, to_e4m3, to_int8
from heedful._spec.kv_source import Cache
from heedful._spec.options import Tensors

# For each KV head. A scale for each key slows the products, so more rows repay a new rounding.
MOST_ROWS = 2048
TERMS = 32  # the room that kernels have for a query's products with the keys' rests


class StoredKeys(NamedTuple):
    code: str  # "int8" or "fp8"
    rounded: Rounded
    rest: Tensor


def usable_codes(
    cache: Cache | None, tensors: Tensors, precision: str | None
) -> tuple[str | None, str | None]:
    """The formats of the keys and of the values, or None for a side that must be converted.

    Both precisions have an int8 product of keys, and only "fp8" has products in e4m3.
    """
    if cache is None or precision is None:
        return None, None
    (store, reading), (_, heads, rows, _) = cache, tensors.q.shape
    if heads * rows > MOST_ROWS * tensors.k.shape[1]:
        return None, None
    e4m3 = ("fp8",) if precision == "fp8" else ()

    def usable(name: str | None, scales: Tensor | None, *names: str) -> str | None:
        return name if name in names and scales is not None and scales.shape[3] == 1 else None

    return (
        usable(reading.k_format, store.k_scales, "int8", *e4m3),
        usable(reading.v_format, store.v_scales, *e4m3),
    )


def round_queries(q: Tensor, code: str) -> Rounded:
    """In e4m3 a query is the sum of two codes, since the first alone is four times as coarse."""
    reach = q.abs().amax(3, keepdim=True).clamp(min=TINY)
    if code == "int8":
        codes, scales = to_int8(q, reach)
    else:
        exact = (q * (LARGEST_E4M3 / reach)).where(reach.isfinite(), 0)
        codes = to_e4m3(exact) + to_e4m3(exact - to_e4m3(exact))
        scales = (reach / LARGEST_E4M3).where(reach.isfinite(), torch.nan)
    return Rounded(codes, scales / KEY_UNIT)
