"""A cache's contents in the caller's own tensors."""

import torch
from torch import Tensor

from heedful._api.per_row import PerRow, check_capacity, per_row
from heedful._cache.contents import Contents
from heedful._spec.cache_problem import check_index, check_page_table
from heedful._spec.kv_source import Reading, Rows, is_front_of, rebuilt
from heedful._spec.options import FLOATS, number, positive, tensor
from heedful._spec.problem import check_device, check_dtype, check_shape

Scale = float | Tensor | None
FP8 = torch.float8_e4m3fn


def wrap(
    k: Tensor, v: Tensor, lengths: PerRow | None, page_table: Tensor | None,
    scales: tuple[Scale, Scale], dtype: torch.dtype | None,
) -> tuple[Contents, torch.dtype, list[int] | None]:  # fmt: skip
    """Also the dtype of the cache's calls, and the lengths if the host knows them."""
    for name, x in (("k", k), ("v", v)):
        check_dtype(name, tensor(name, x), (*FLOATS, FP8) if name == "k" else (k.dtype,))
        check_device(name, x, k.device)
        if x.dim() != 4 or x.shape[:3] != k.shape[:3] or x.numel() == 0:
            raise ValueError(
                f"{name}: expected [batch or pages, heads, tokens, dim], with no empty axis "
                f"and the first three alike in k and v, found shape {list(x.shape)}"
            )
    batch, capacity = len(k), k.shape[2]
    if page_table is not None:
        check_page_table("page_table", page_table, k)
        batch, capacity = positive("batch", len(page_table)), capacity * page_table.shape[1]
    reading = Reading(check_capacity(capacity), k.shape[3], v.shape[3], latent=is_front_of(v, k))
    if reading.latent:
        k, v = reading.split_latent(k)
    with torch.inference_mode(False):
        given = [capacity] * batch if lengths is None else lengths
        # A copy would not follow the caller's changes.
        if (
            isinstance(given, Tensor)
            and not check_index("lengths", given, (batch,), k).is_contiguous()
        ):
            raise ValueError(f"lengths: expected stride 1, found {given.stride(0)}")
        lengths, known = per_row("lengths", given, batch, capacity, k)
        if k.dtype != FP8:
            if any(x is not None for x in scales) or dtype not in (None, k.dtype):
                raise ValueError(f"k: expected {FP8} with scales or a dtype, found {k.dtype}")
            return (
                Contents.around(Rows(k), Rows(v), lengths, reading, k.dtype, page_table),
                k.dtype,
                known,
            )
        if dtype is None or dtype not in FLOATS:
            raise TypeError(f"dtype: expected that of the queries with an fp8 pool, found {dtype}")
        if reading.latent and scales[1] is not None:
            raise ValueError("v_scale: expected None, since v is the front of k and shares k_scale")
        keys = _fp8_rows("k", k, scales[0])
        values = _fp8_rows("v", v, scales[0 if reading.latent else 1])
    reading = rebuilt(reading, k_format="fp8-static", v_format="fp8-static")
    return Contents.around(keys, values, lengths, reading, dtype, page_table), dtype, known


def _fp8_rows(name: str, pool: Tensor, scale: Scale) -> Rows:
    """Views, so that the cache follows the engine's changes of its scales."""
    *outer, inner = pool.stride()
    if inner != 1 or pool.shape[3] % 16 or any(x % 2 for x in (*outer, pool.storage_offset())):
        raise ValueError(
            f"{name}: expected an fp8 pool of contiguous rows, whose head dim is a multiple of 16, "
            f"found shape {list(pool.shape)} and strides {pool.stride()}"
        )
    name = f"{name}_scale"
    if not isinstance(scale, Tensor):
        if number(name, scale) <= 0:
            raise ValueError(f"{name}: expected a positive number, found {scale}")
        scale = torch.tensor(scale, dtype=torch.float32, device=pool.device)
    check_dtype(name, scale, (torch.float32,))
    check_device(name, scale, pool.device)
    check_shape(name, scale, [(), (1,), pool.shape[1:2]])
    return Rows(pool.view(torch.int16), scale.detach().view(-1, 1, 1).expand(*pool.shape[:3], 1))
