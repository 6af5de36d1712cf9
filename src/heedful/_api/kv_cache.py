"""The KV cache. docs/cache.md is its manual."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from heedful._api import wrapping
from heedful._api.kept import Kept, parse_kept
from heedful._api.per_row import PerRow, at_most, capped, check_capacity, per_row
from heedful._cache import formats
from heedful._cache.contents import Contents
from heedful._ops import resident
from heedful._ops.cache_calls import CacheCalls, Known, Tokens
from heedful._spec.errors import UnsupportedError
from heedful._spec.kv_source import Cache, Reading, rebuilt
from heedful._spec.options import FLOATS, flag, positive, tensor

Quant = str | tuple[str | None, str | None] | None


class KVCache:
    """Keys and values for `cached_attention`. Each row has a length of its own, on the device.

    Args:
        batch: The number of rows.
        kv_heads: The number of KV heads.
        capacity: The most tokens that one row can hold.
        head_dim: Of the keys, and of the values unless `value_dim` is given.
        dtype: Of the keys, values and queries. The default is PyTorch's.
        device: The default is PyTorch's. On `"vulkan"` or `"vulkan:N"`, calls take CPU tensors.
        quant: `"fp8"`, `"int8"` or `"int4"`, or a `(keys, values)` pair of these or None.
        page_size: A power of two. Rows then take pages from one pool as they grow.
        pages: The size of that pool. The default lets every row reach `capacity`.
        latent: Hold only keys, whose first `value_dim` entries are the values.
        storage: On Vulkan, `"buffer"` or `"texture"`. The default is that of the inputs.
    """

    _calls: CacheCalls

    def __init__(
        self,
        batch: int,
        kv_heads: int,
        capacity: int,
        head_dim: int,
        *,
        dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None,
        quant: Quant = None,
        page_size: int | None = None,
        pages: int | None = None,
        value_dim: int | None = None,
        latent: bool = False,
        storage: str | None = None,
    ) -> None:
        batch, kv_heads = positive("batch", batch), positive("kv_heads", kv_heads)
        capacity, head_dim = check_capacity(capacity), positive("head_dim", head_dim)
        value_dim = head_dim if value_dim is None else positive("value_dim", value_dim)
        dtype = torch.get_default_dtype() if dtype is None else dtype
        if dtype not in FLOATS:
            raise TypeError(
                f"dtype: expected {' or '.join(map(str, FLOATS))}, found {dtype!r}; "
                "`quant` chooses a smaller format"
            )
        reading = Reading(capacity, head_dim, value_dim, *formats.parse_quant(quant))
        if flag("latent", latent):
            reading = _as_latent(reading, quant)
        if page_size is None and pages is not None:
            raise ValueError("pages: expected a page_size with it, found None")
        if device is not None and resident.is_vulkan(device):
            if latent:
                raise UnsupportedError("latent: a cache on a Vulkan device cannot be latent")
            if page_size is not None:
                raise UnsupportedError("page_size: a cache on a Vulkan device has no pages")
            self._calls = resident.allocate(
                torch.device(device), storage, batch, kv_heads, reading, dtype
            )
            return
        if storage is not None:
            raise ValueError(f"storage: expected device='vulkan' with it, found {device!r}")
        if page_size is not None and positive("page_size", page_size) & (page_size - 1):
            raise ValueError(f"page_size: expected a power of two, found {page_size}")
        pages = None if pages is None else positive("pages", pages)
        contents = Contents.allocate(batch, kv_heads, reading, dtype, device, page_size, pages)
        self._calls = CacheCalls(contents, dtype, is_own=True)

    @classmethod
    def wrap(
        cls,
        k: Tensor,
        v: Tensor,
        lengths: PerRow | None = None,
        page_table: Tensor | None = None,
        *,
        k_scale: float | Tensor | None = None,
        v_scale: float | Tensor | None = None,
        dtype: torch.dtype | None = None,
    ) -> Self:
        """A cache in the caller's own tensors, which are not copied.

        Args:
            k: `[batch, heads, capacity, dim]` with any strides, or with a page table
                `[pages, heads, page size, dim]`.
            v: The same, with a head dim of its own. `k[..., :n]` makes the cache latent.
            lengths: A tensor on that device is used and updated in place. The default is full rows.
            page_table: `[batch, pages of a row]`. The cache reads it and never changes it.
            k_scale: What multiplies the keys of an fp8 pool: one number, or one for each head.
            v_scale: The same for its values.
            dtype: Of the queries and new tokens that go with an fp8 pool.
        """
        contents, dtype, known = wrapping.wrap(k, v, lengths, page_table, (k_scale, v_scale), dtype)
        cache, lengths = cls._of(CacheCalls(contents, dtype, is_own=False)), contents.lengths
        if known is not None and not lengths.is_cpu and not torch.compiler.is_compiling():
            cache._calls.room.admit(lambda ledger: ledger.appended(known))
        return cache

    @classmethod
    def _of(cls, calls: CacheCalls) -> Self:
        cache = cls.__new__(cls)
        cache._calls = calls
        return cache

    @property
    def lengths(self) -> Tensor:
        """`[batch]`, on the device. It stays the same tensor, so a CUDA graph follows it."""
        return self._calls.contents.lengths

    @property
    def overflowed(self) -> Tensor:
        """Boolean `[batch]`: the rows that lost a token, and so give NaN."""
        return self._calls.contents.overflowed

    @property
    def free_pages(self) -> Tensor | None:
        """A number on the device, or None if the cache has no pool of its own."""
        pages = self._calls.contents.pages
        return None if pages is None else pages.free_count.clone()

    @property
    def capacity(self) -> int:
        return self._calls.contents.reading.capacity

    @property
    def dtype(self) -> torch.dtype:
        return self._calls.dtype

    @property
    def device(self) -> torch.device:
        return self._calls.device

    @property
    def nbytes(self) -> int:
        """Of the keys, the values, their scales and the keys' centres."""
        return self._calls.nbytes

    def __repr__(self) -> str:
        calls, (store, reading), k = self._calls, self._calls.cache, self._calls.contents.k
        sizes = (len(self.lengths), k.shape[1], self.capacity, reading.dim)
        quant = tuple(name and formats.FORMATS[name].code for name, _ in reading.sides)
        page_size = None if store.page_table is None else k.shape[2]
        on_vulkan = (
            isinstance(calls, resident.ResidentCalls) and f", storage='{calls.pool.storage}'"
        )
        latent = f", value_dim={reading.v_dim}, latent=True" if reading.latent else ""
        return (
            f"KVCache({', '.join(map(str, sizes))}, dtype={self.dtype}, device='{self.device}', "
            f"quant={quant if any(quant) else None}, page_size={page_size}{latent}"
            f"{on_vulkan or ''})"
        )

    def append(self, k: Tensor, v: Tensor | None = None, counts: PerRow | None = None) -> None:
        """Add `[batch, kv_heads, n, dim]` tokens, or with `counts` the first so many of each row.

        Raises `CacheFullError`, and writes nothing, if the host knows that they do not fit.
        Otherwise a row without room takes none of them, is marked in `overflowed`, and gives NaN.
        """
        self._calls.whole(self._calls.append, self._new_tokens(k, v), *self._with_counts(counts, k))

    def truncate(self, lengths: int | PerRow) -> None:
        """Keep at most so many tokens in each row, and free the pages after them.

        A row that lost a token is sound again if it is cut to what it holds, or to less.
        """
        batch, beyond = len(self.lengths), self.capacity + 1
        if isinstance(lengths, Tensor) and lengths.dim() == 0:
            lengths = lengths.expand(batch)
        if isinstance(lengths, (Tensor, Sequence)):
            limits, known = per_row("lengths", lengths, batch, beyond, self.lengths, capped)
        else:
            known = [capped("lengths", lengths, beyond)] * batch
            limits = torch.full_like(self.lengths, known[0])
        self._calls.whole(self._calls.truncate, limits, known)

    def keep(self, start: int | PerRow, indices: Kept) -> None:
        """Of each row's tokens from `start` on, keep those at `indices`, and close the gaps.

        Args:
            start: One number, or one for each row.
            indices: `[batch, n]`, counted from `start`. A row's rise, and then are -1.
        """
        lengths, batch = self.lengths, len(self.lengths)
        if isinstance(start, Tensor) and start.dim() == 0:
            start = start.expand(batch)
        given = start if isinstance(start, (Tensor, Sequence)) else [start] * batch
        starts, known = per_row("start", given, batch, self.capacity, lengths)
        kept, counts = parse_kept(indices, starts, lengths)
        self._calls.whole(self._calls.keep, starts, kept, known, counts)

    def reorder(self, rows: PerRow) -> None:
        """Make row `i` what row `rows[i]` was. Rows may repeat, and then share their full pages."""
        batch = len(self.lengths)
        sources, known = per_row("rows", rows, batch, batch - 1, self.lengths)
        self._calls.whole(self._calls.move, None, sources, known)

    def fork(self, source: int, target: int) -> None:
        """Make row `target` a copy of row `source`. In a paged cache they share its full pages."""
        known = list(range(len(self.lengths)))
        source, target = self._row("source", source), self._row("target", target)
        known[target] = source
        self._calls.whole(self._calls.move, target, source, known)

    def reset(self, row: int | None = None) -> None:
        """Empty one row, or all of them, and clear `overflowed` there."""
        self._calls.whole(self._calls.reset, None if row is None else self._row("row", row))

    def dequantize(self) -> tuple[Tensor, Tensor]:
        """New `[batch, kv_heads, capacity, dim]` keys and values, zero past the lengths.

        A row whose length or one of whose pages is out of range is all NaN.
        """
        return self._calls.whole(self._calls.dequantize)

    def _row(self, name: str, row: int) -> int:
        return at_most(name, row, len(self.lengths) - 1)

    def _new_tokens(self, k: Tensor | None, v: Tensor | None) -> Tokens:
        """What the cache's two sides take."""
        k, reading = tensor("k", k), self._calls.contents.reading
        if not reading.latent:
            return k, tensor("v", v)
        if v is not None:
            raise ValueError("v: expected None, since a latent cache's values are its keys' front")
        if k.shape[-1:] != (reading.dim,):
            raise ValueError(f"k: expected head dim {reading.dim}, found shape {list(k.shape)}")
        return reading.split_latent(k)

    def _with_counts(self, counts: PerRow | None, tokens: Tensor) -> tuple[Cache, Known]:
        """The records for a call with these counts, and the counts if the host knows them."""
        if counts is None:
            return self._calls.cache, None
        store, reading = self._calls.cache
        # A tensor of another shape is refused later.
        most = tokens.shape[2] if tokens.dim() == 4 else self.capacity
        on_device, known = per_row("counts", counts, len(self.lengths), most, self.lengths)
        return (store._replace(counts=on_device.contiguous()), reading), known


def _as_latent(reading: Reading, quant: Quant) -> Reading:
    if reading.v_dim > reading.dim:
        raise ValueError(
            f"value_dim: expected at most head_dim, {reading.dim}, in a latent cache, "
            f"found {reading.v_dim}"
        )
    if isinstance(quant, (tuple, list)):
        raise ValueError(f"quant: expected one format for a latent cache, found {quant!r}")
    # The tail holds the rotated channels, whose rounding would show in every score.
    return rebuilt(reading, v_format=None, latent=True)
