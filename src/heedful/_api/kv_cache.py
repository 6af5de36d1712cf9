"""The KV cache. docs/cache.md is its manual."""

from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor

from heedful._cache import formats
from heedful._cache.contents import Contents
from heedful._ops import resident
from heedful._ops.cache_calls import CacheCalls, Known
from heedful._runtime.gpu import MAX_LENGTH
from heedful._spec.cache_problem import check_index, check_page_table
from heedful._spec.errors import UnsupportedError
from heedful._spec.kv_source import Cache, Reading, Rows
from heedful._spec.options import FLOATS, count, positive, tensor
from heedful._spec.problem import check_device, check_dtype

Quant = str | tuple[str | None, str | None] | None
PerRow = Sequence[int] | Tensor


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
        if page_size is None and pages is not None:
            raise ValueError("pages: expected a page_size with it, found None")
        if device is not None and resident.is_vulkan(device):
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
        cls, k: Tensor, v: Tensor, lengths: PerRow | None = None, page_table: Tensor | None = None
    ) -> Self:
        """A cache in the caller's own tensors, which are not copied.

        Args:
            k: `[batch, heads, capacity, dim]` with any strides, or with a page table
                `[pages, heads, page size, dim]`.
            v: The same, with a head dim of its own.
            lengths: A tensor on that device is used and updated in place. The default is full rows.
            page_table: `[batch, pages of a row]`. The cache reads it and never changes it.
        """
        for name, x in (("k", k), ("v", v)):
            check_dtype(name, tensor(name, x), FLOATS if name == "k" else (k.dtype,))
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
        reading = Reading(check_capacity(capacity), k.shape[3], v.shape[3])
        with torch.inference_mode(False):
            given = [capacity] * batch if lengths is None else lengths
            # A copy would not follow the caller's changes.
            if (
                isinstance(given, Tensor)
                and not check_index("lengths", given, (batch,), k).is_contiguous()
            ):
                raise ValueError(f"lengths: expected stride 1, found {given.stride(0)}")
            lengths, known = _per_row("lengths", given, batch, capacity, k)
        contents = Contents.around(Rows(k), Rows(v), lengths, reading, k.dtype, page_table)
        cache = cls._of(CacheCalls(contents, k.dtype, is_own=False))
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
        return (
            f"KVCache({', '.join(map(str, sizes))}, dtype={self.dtype}, device='{self.device}', "
            f"quant={quant if any(quant) else None}, page_size={page_size}{on_vulkan or ''})"
        )

    def append(self, k: Tensor, v: Tensor, counts: PerRow | None = None) -> None:
        """Add `[batch, kv_heads, n, dim]` tokens, or with `counts` the first so many of each row.

        Raises `CacheFullError`, and writes nothing, if the host knows that they do not fit.
        Otherwise a row without room takes none of them, is marked in `overflowed`, and gives NaN.
        """
        new = tensor("k", k), tensor("v", v)
        self._calls.whole(self._calls.append, new, *self._with_counts(counts, k))

    def truncate(self, lengths: int | PerRow) -> None:
        """Keep at most so many tokens in each row, and free the pages after them.

        A row that lost a token is sound again if it is cut to what it holds, or to less.
        """
        batch, beyond = len(self.lengths), self.capacity + 1
        if isinstance(lengths, Tensor) and lengths.dim() == 0:
            lengths = lengths.expand(batch)
        if isinstance(lengths, (Tensor, Sequence)):
            limits, known = _per_row("lengths", lengths, batch, beyond, self.lengths, _capped)
        else:
            known = [_capped("lengths", lengths, beyond)] * batch
            limits = torch.full_like(self.lengths, known[0])
        self._calls.whole(self._calls.truncate, limits, known)

    def reorder(self, rows: PerRow) -> None:
        """Make row `i` what row `rows[i]` was. Rows may repeat, and then share their full pages."""
        batch = len(self.lengths)
        sources, known = _per_row("rows", rows, batch, batch - 1, self.lengths)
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
        return _at_most(name, row, len(self.lengths) - 1)

    def _with_counts(self, counts: PerRow | None, tokens: Tensor) -> tuple[Cache, Known]:
        """The records for a call with these counts, and the counts if the host knows them."""
        if counts is None:
            return self._calls.cache, None
        store, reading = self._calls.cache
        # A tensor of another shape is refused later.
        most = tokens.shape[2] if tokens.dim() == 4 else self.capacity
        on_device, known = _per_row("counts", counts, len(self.lengths), most, self.lengths)
        return (store._replace(counts=on_device.contiguous()), reading), known


def check_capacity(value: int) -> int:
    return _at_most("capacity", positive("capacity", value), MAX_LENGTH)


def _at_most(name: str, value: object, most: int) -> int:
    number = count(name, value)
    if number > most:
        raise ValueError(f"{name}: expected at most {most:,}, found {number:,}")
    return number


def _capped(name: str, value: object, most: int) -> int:
    return min(count(name, value), most)


def _per_row(
    name: str, values: PerRow, batch: int, most: int, like: Tensor,
    parse: Callable[[str, object, int], int] = _at_most,
) -> tuple[Tensor, list[int] | None]:  # fmt: skip
    """One integer for each row: on the cache's device, and on the host if it has them for free."""
    if isinstance(values, Tensor):
        if values.device == like.device or not values.is_cpu:
            check_index(name, values, (batch,), like)
            if not values.is_cpu or torch.compiler.is_compiling():
                return values, None
            return values, [parse(name, x, most) for x in values.tolist()]
        values = values.tolist()
    if not isinstance(values, Sequence) or isinstance(values, str):
        raise TypeError(f"{name}: expected a list or a tensor, found {type(values).__name__}")
    if len(values) != batch:
        raise ValueError(f"{name}: expected {batch} values, one for each row, found {len(values)}")
    known = [parse(name, x, most) for x in values]
    on_host = torch.tensor(known, dtype=torch.int32, device="cpu")
    return on_host.to(like.device, non_blocking=True), known
