"""Quantized keys, stored as their difference from a centre.

Many models' keys have a large constant part, which would use up the codes' range. So each row and
head has a table: its first EXACT_KEYS keys as they came, and then their centre. The token in slot
`s` goes with entry `min(s, EXACT_KEYS)`, and negative scales say that it is to be added. A key that
is no nearer to the centre than to zero is stored whole. What is stored depends only on the token
and on those before it, so it is the same however the tokens arrive.

It mirrors `_backends/triton/kernels/centres.py`.
"""

import torch
from torch import Tensor

from heedful._cache.formats import FORMATS, quantize, range_of
from heedful._spec.host import is_free_to_read
from heedful._spec.kv_source import Rows

EXACT_KEYS = 16
NEARER = 0.75  # the share of a key's square that its difference from the centre must stay under


def allocate(batch: int, heads: int, dim: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros(batch, heads, EXACT_KEYS + 1, dim, dtype=dtype, device=device)


def entries(table: Tensor, slots: Tensor) -> Tensor:
    """For `[batch, n]` slots."""
    return _pick(table, slots.clamp(0, EXACT_KEYS))


def take_keys(
    table: Tensor | None, keys: Tensor, firsts: Tensor, counts: Tensor, name: str | None
) -> Rows:
    """The rows to store for keys from slots `firsts` on. The table takes `counts` of each row's."""
    if table is None or name is None:
        return quantize(keys, name)
    table.copy_(_with_new_keys(table, keys, firsts, counts))
    slots = firsts[:, None] + torch.arange(keys.shape[2], device=keys.device)
    return _quantize(keys, entries(table, slots), (slots < EXACT_KEYS)[:, None, :, None], name)


def take_packed_keys(
    table: Tensor, keys: Tensor, firsts: Tensor, counts: Tensor, starts: Tensor, owners: Tensor,
    name: str,
) -> Rows:  # fmt: skip
    """`take_keys` for `[tokens, heads, 1, dim]`. Row `r` owns the tokens from `starts[r]` on."""
    tokens, leading = (torch.arange(n, device=keys.device) for n in (keys.shape[0], EXACT_KEYS))
    heads_of_rows = keys[(starts[:, None] + leading).clamp(max=keys.shape[0] - 1), :, 0]
    table.copy_(_with_new_keys(table, heads_of_rows.transpose(1, 2), firsts, counts))
    slots = (firsts - starts)[owners] + tokens
    entry = table[owners, :, slots.clamp(0, EXACT_KEYS)][:, :, None]
    return _quantize(keys, entry, (slots < EXACT_KEYS)[:, None, None, None], name)


def restore_keys(stored: Tensor, scales: Tensor, entry: Tensor) -> Tensor:
    """From `[batch, heads, n, dim]` dequantized rows to the keys."""
    return torch.where(scales.flatten(3)[..., :1] < 0, stored + entry, stored)


def _with_new_keys(table: Tensor, keys: Tensor, firsts: Tensor, counts: Tensor) -> Tensor:
    tokens = torch.arange(EXACT_KEYS, device=table.device) - firsts[:, None]
    is_new = ((tokens >= 0) & (tokens < counts[:, None]))[:, None, :, None]
    exact = torch.where(is_new, _pick(keys, tokens.clamp(0, keys.shape[2] - 1)), table[:, :, :-1])
    # Without each channel's extremes, since a first token is often unlike all others.
    low, high = exact.float().aminmax(dim=2, keepdim=True)
    centre = (exact.float().sum(2, keepdim=True) - low - high) * (1 / (EXACT_KEYS - 2))
    centre = torch.where(is_new[:, :, -1:], centre.to(table.dtype), table[:, :, -1:])
    return torch.cat([exact, centre], 2)


def _quantize(keys: Tensor, entry: Tensor, is_exact: Tensor, name: str) -> Rows:
    whole, centre = keys.float(), entry.float()
    difference = centre - whole  # the negative scales turn it round
    reach = (whole.abs() + centre.abs()).amax(-1, keepdim=True)
    is_near = _square(difference) < NEARER * _square(whole)
    is_near &= (reach < range_of(FORMATS[name], keys.dtype).limit / 2) & ~is_exact
    stored = torch.where(is_near, difference, whole.masked_fill(is_exact, 0))
    is_idle = is_free_to_read(is_near) and not is_near.any()
    guide = None if is_idle else centre.masked_fill(~is_near, 0)
    data, scales, offsets = quantize(stored, name, keys.dtype, guide)
    assert scales is not None
    is_centred = is_near | is_exact
    if offsets is None:
        is_centred = is_centred[..., None]
    return Rows(data, torch.where(is_centred, -scales, scales), offsets)


def _pick(x: Tensor, tokens: Tensor) -> Tensor:
    return x[torch.arange(x.shape[0], device=x.device)[:, None], :, tokens].transpose(1, 2)


def _square(x: Tensor) -> Tensor:
    return x.square().sum(-1, keepdim=True)
