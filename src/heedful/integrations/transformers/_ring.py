"""A `KVCache` with fewer slots than its capacity: token `t` lies in slot `t % slots`.

Each row has one page, which every entry of its page table names. So lengths, masks and the centres
of quantized keys count tokens as in any cache, and a window keeps readers from what was replaced.
"""

from typing import NamedTuple

import torch

from heedful._api.kv_cache import KVCache, Quant
from heedful._ops.cache_calls import CacheCalls
from heedful._spec.kv_source import rebuilt


class Shape(NamedTuple):
    """What stays the same while a layer's storage is replaced."""

    heads: int
    dim: int
    value_dim: int
    dtype: torch.dtype
    device: torch.device | str
    quant: Quant
    latent: bool

    def allocate(self, batch: int, capacity: int, slots: int) -> KVCache:
        """With a slot for every token it is a dense cache."""
        dense = KVCache(
            batch, self.heads, min(slots, capacity), self.dim, value_dim=self.value_dim,
            dtype=self.dtype, device=self.device, quant=self.quant, latent=self.latent,
        )  # fmt: skip
        if slots >= capacity:
            return dense
        contents = dense._calls.contents
        with torch.inference_mode(False):
            rows = torch.arange(batch, dtype=torch.int32, device=self.device)
            table = rows[:, None].repeat(1, -(-capacity // slots))
        store = rebuilt(contents.store, page_table=table)
        reading = rebuilt(contents.reading, capacity=capacity)
        contents = rebuilt(contents, store=store, reading=reading)
        return KVCache._of(CacheCalls(contents, self.dtype, is_own=True))


def is_ring(cache: KVCache) -> bool:
    return cache._calls.contents.store.page_table is not None


def slots_of(cache: KVCache) -> int:
    return cache._calls.contents.k.shape[2]


def copy_latest(source: KVCache, target: KVCache) -> None:
    """As many tokens as both have slots for. Only the device needs to know the length."""
    theirs, ours = source._calls.contents, target._calls.contents
    count = min(slots_of(source), slots_of(target))
    # In a shorter row, those before its start fall on slots past its length.
    tokens = torch.arange(-count, 0, device=theirs.lengths.device) + theirs.lengths[:1]
    read, written = tokens % slots_of(source), tokens % slots_of(target)
    latest = [x.index_select(2, read) for x in theirs.by_token()]  # whatever can run out of memory
    for x, rows in zip(ours.by_token(), latest, strict=True):
        x.index_copy_(2, written, rows)
    if ours.store.centres is not None and theirs.store.centres is not None:
        ours.store.centres.copy_(theirs.store.centres)
    ours.lengths.copy_(theirs.lengths)
    ours.overflowed.copy_(theirs.overflowed)
