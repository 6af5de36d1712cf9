"""Reading an 8-bit cache's own codes, for `eight_bit.attend`."""

import torch
from torch import Tensor

from heedful._backends.torch.rules import Rules
from heedful._cache import centres
from heedful._cache.formats import dequantize
from heedful._cache.store import gather
from heedful._spec.eight_bit import KEY_UNIT, Rounded
from heedful._spec.eight_bit_stored import StoredKeys, usable_codes
from heedful._spec.kv_source import Cache, Rows
from heedful._spec.options import Tensors

Stored = tuple[StoredKeys | None, Rounded | None]


def read(
    tensors: Tensors, cache: Cache, items: slice, starts: Tensor, lengths: Tensor, rules: Rules
) -> Stored:
    """The keys and values of these sequences, with zeros past their lengths."""
    store, reading = cache
    k_code, v_code = usable_codes(cache, tensors, rules.variant.precision)
    if k_code is None and v_code is None:
        return None, None
    tokens = torch.arange(rules.k_len, device=starts.device)
    k_rows, v_rows = store.sides(tensors.k, tensors.v)
    sequences = torch.arange(items.start, items.stop, device=tokens.device)
    slots = (starts[items, None] + tokens).clamp(max=reading.capacity - 1)
    live = (tokens < lengths[items, None])[:, None, :, None]

    def parts(rows: Rows, code: str, dim: int) -> list[Tensor]:
        """The codes, scales and shifts."""
        words, pairs, _ = gather(rows, store, sequences, slots)
        assert pairs is not None
        scales, shifts = pairs.float().unbind(-1)
        ones = torch.stack([torch.ones_like(scales), torch.zeros_like(scales)], -1)
        codes = dequantize(Rows(words, ones), code, dim, torch.float32)
        return [x.where(live, 0) for x in (codes, scales, shifts)]

    keys = None
    if k_code is not None:
        codes, scales, shifts = parts(k_rows, k_code, reading.dim)
        rest = shifts.expand_as(codes)
        if store.centres is not None:
            table = store.centres[sequences if store.items is None else store.items[sequences]]
            rest = centres.restore_keys(rest, scales, centres.entries(table, slots))
        keys = StoredKeys(k_code, Rounded(codes, scales * KEY_UNIT), rest)
    return keys, None if v_code is None else Rounded(*parts(v_rows, v_code, reading.v_dim)[:2])
