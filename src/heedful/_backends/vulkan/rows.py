"""From tensors to the bytes of stored rows, and back."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from heedful._backends.vulkan.shaders import RowLayout
from heedful._cache.centres import EXACT_KEYS, restore_keys
from heedful._cache.formats import FORMATS, dequantize, pairs_of, stored_dim
from heedful._spec.kv_source import Rows


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def own_layout(storage: str, dtype: torch.dtype, dim: int, name: str | None) -> RowLayout:
    """For what `formats.quantize` gives."""
    if name is None:
        return RowLayout(storage, name_of(dtype), dim)
    form, codes = FORMATS[name], stored_dim(dim)
    return RowLayout(storage, name_of(dtype), dim, form.code, codes, codes // (form.group or codes))


def layout_of(storage: str, rows: Rows, dim: int, name: str | None) -> RowLayout:
    if name is None or rows.scales is None:
        return own_layout(storage, rows.data.dtype, dim, None)
    form = FORMATS[name]
    codes = rows.data.shape[3] * form.per_word
    groups = codes // form.group if form.group else rows.scales.shape[3]
    return RowLayout(storage, name_of(rows.scales.dtype), dim, form.code, codes, groups)


def encode(rows: Rows, name: str | None, layout: RowLayout) -> Tensor:
    """`[..., a row's bytes]`, in some dtype. Padding is zero."""
    texel = 4 * layout.texel_words
    body = _padded(rows.data, layout.body_texels * texel)
    if name is None:
        return body
    pairs = torch.stack(pairs_of(rows, FORMATS[name]), -1)[..., : layout.groups, :]
    header = _padded(pairs, layout.pair_texels * texel).flatten(-2)
    return torch.cat([body, header.contiguous().view(torch.int16)], -1)


def decode(stored: Tensor, name: str | None, layout: RowLayout, table: Tensor | None) -> Tensor:
    """The values that a head's first rows of bytes stand for. Keys may have a table of centres."""
    dtype = getattr(torch, layout.dtype)
    if name is None:
        return stored.view(dtype)[..., : layout.dim]
    body = 4 * layout.texel_words * layout.body_texels
    pairs = stored[..., body:].contiguous().view(dtype).unflatten(-1, (layout.groups, -1))
    rows = Rows(stored[..., :body].view(torch.int16), pairs[..., :2])
    values = dequantize(rows, name, layout.dim, dtype)
    if table is None:
        return values
    slots = torch.arange(len(values), device="cpu").clamp(max=EXACT_KEYS)
    return restore_keys(values, pairs[None, None], table[slots])[0, 0]


def _padded(x: Tensor, size: int) -> Tensor:
    spare = size // x.itemsize - x.shape[-1]
    return pad(x, (0, spare)) if spare else x
