"""The KV cache. docs/cache.md is its manual."""

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from heedful._backends.base import Result
from heedful._backends.vulkan.pool import Pool
from heedful._cache import centres, formats, pages
from heedful._cache.ledger import Ledger
from heedful._cache.store import find_faults, read_tokens
from heedful._cache.turns import Turns, Undo, roll_back, save, turns_of
from heedful._ops import cache_ops, resident
from heedful._runtime.gpu import MAX_LENGTH
from heedful._runtime.semaphores import reserve_semaphores
from heedful._spec.cache_problem import check_index, check_page_table
from heedful._spec.call import Settings, Tensors, count, parse_variant, positive, tensor
from heedful._spec.errors import CacheFullError, UnsupportedError
from heedful._spec.kv_source import HAD_OVERFLOWED, HELD, VOID, Addition, Cache, Reading, Store
from heedful._spec.problem import FLOATS, check_device, check_dtype

Quant = str | tuple[str | None, str | None] | None
PerRow = Sequence[int] | Tensor
T = TypeVar("T")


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

    _resident: Pool | None = None  # the keys and values, if they are on a Vulkan device
    _turns: Turns | None = None  # found by the first call that is not compiled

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
        shape, table, pool = (batch, kv_heads, capacity), None, None
        if page_size is None and pages is not None:
            raise ValueError("pages: expected a page_size with it, found None")
        if device is not None and resident.is_vulkan(device):
            if page_size is not None:
                raise UnsupportedError("page_size: a cache on a Vulkan device has no pages")
            self._move_in(torch.device(device), storage, shape, reading, dtype)
            return
        if storage is not None:
            raise ValueError(f"storage: expected device='vulkan' with it, found {device!r}")
        # Outside inference mode, so that the cache can be changed both inside and outside it.
        with torch.inference_mode(False):
            if page_size is not None:
                if positive("page_size", page_size) & (page_size - 1):
                    raise ValueError(f"page_size: expected a power of two, found {page_size}")
                width = -(-capacity // page_size)
                pages = batch * width if pages is None else positive("pages", pages)
                shape = (pages, kv_heads, page_size)
                table = torch.full((batch, width), -1, dtype=torch.int32, device=device)
                pool = (
                    torch.arange(pages, dtype=torch.int32, device=device),
                    table.new_full((), pages),
                )
            lengths = torch.zeros(batch, dtype=torch.int32, device=device)
            keys, values = (
                formats.allocate(shape, dim, name, dtype, lengths.device)
                for name, dim in reading.sides
            )
        store = _new_store(lengths, kv_heads, reading, dtype, table, (*keys[1:], *values[1:]))
        self._adopt(keys.data, values.data, store, reading, dtype, pool)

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
        cache = cls.__new__(cls)
        store = _new_store(lengths, k.shape[1], reading, k.dtype, page_table)
        cache._adopt(k, v, store, reading, k.dtype, None)
        cache._ledger = cache._ledger.appended(known or [0] * batch)
        return cache

    def _move_in(
        self, device: torch.device, storage: str | None, shape: tuple[int, int, int],
        reading: Reading, dtype: torch.dtype,
    ) -> None:  # fmt: skip
        self._resident = resident.allocate(device, storage, *shape[:2], reading, dtype)
        with torch.inference_mode(False):
            lengths = torch.zeros(shape[0], dtype=torch.int32, device="cpu")
        k, v = (torch.empty(*shape, dim, dtype=dtype, device="meta") for _, dim in reading.sides)
        self._adopt(k, v, _new_store(lengths, shape[1], reading, dtype), reading, dtype, None)

    def _adopt(
        self, k: Tensor, v: Tensor, store: Store, reading: Reading, dtype: torch.dtype,
        pool: tuple[Tensor, Tensor] | None,
    ) -> None:  # fmt: skip
        assert store.lengths is not None and store.overflowed is not None
        self._k, self._v, self._store, self._reading = k, v, store, reading
        self._lengths, self._dtype, self._pool = store.lengths, dtype, pool
        self._overflowed, batch, table = store.overflowed, len(store.lengths), store.page_table
        scarce = pool is not None and table is not None and len(k) < table.numel()
        self._ledger = Ledger(
            reading.capacity, k.shape[2], len(k) if scarce else None, [0] * batch, [()] * batch
        )
        # Appends to every row alike are only counted, for as long as they surely fit.
        self._room = self._uncounted = 0
        if not torch.compiler.is_compiling():
            reserve_semaphores(k.device)
        if self._is_concrete():
            self._turns = turns_of(self._lengths)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_turns": None}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = type(self).__new__(type(self))
        with torch.inference_mode(False):
            vars(twin).update(self._whole(lambda _: copy.deepcopy(self.__getstate__(), memo)))
        return twin

    @property
    def lengths(self) -> Tensor:
        """`[batch]`, on the device. It stays the same tensor, so a CUDA graph follows it."""
        return self._lengths

    @property
    def overflowed(self) -> Tensor:
        """Boolean `[batch]`: the rows that lost a token, and so give NaN."""
        return self._overflowed

    @property
    def free_pages(self) -> Tensor | None:
        """A number on the device, or None if the cache has no pool of its own."""
        return None if self._pool is None else self._pool[1].clone()

    @property
    def capacity(self) -> int:
        return self._reading.capacity

    @property
    def dtype(self) -> torch.dtype:
        return self._dtype

    @property
    def device(self) -> torch.device:
        if self._resident is not None:
            return torch.device("vulkan", self._resident.device.adapter.index)
        return self._k.device

    @property
    def nbytes(self) -> int:
        """Of the keys, the values, their scales and the keys' centres."""
        held = sum(x.nbytes for x in (*self._tensors(), self._store.centres) if x is not None)
        return held if self._resident is None else held + self._resident.nbytes

    def __repr__(self) -> str:
        sizes = (len(self._lengths), self._k.shape[1], self.capacity, self._reading.dim)
        quant = tuple(name and formats.FORMATS[name].code for name, _ in self._reading.sides)
        page_size = None if self._store.page_table is None else self._k.shape[2]
        storage = "" if self._resident is None else f", storage='{self._resident.storage}'"
        return (
            f"KVCache({', '.join(map(str, sizes))}, dtype={self.dtype}, device='{self.device}', "
            f"quant={quant if any(quant) else None}, page_size={page_size}{storage})"
        )

    def append(self, k: Tensor, v: Tensor, counts: PerRow | None = None) -> None:
        """Add `[batch, kv_heads, n, dim]` tokens, or with `counts` the first so many of each row.

        Raises `CacheFullError`, and writes nothing, if the host knows that they do not fit.
        Otherwise a row without room takes none of them, is marked in `overflowed`, and gives NaN.
        """
        self._whole(self._append, k, v, *self._counts(counts, "k", k))

    def truncate(self, lengths: int | PerRow) -> None:
        """Keep at most so many tokens in each row, and free the pages after them.

        A row that lost a token is sound again if it is cut to what it holds, or to less.
        """
        batch, beyond = len(self._lengths), self.capacity + 1
        if isinstance(lengths, Tensor) and lengths.dim() == 0:
            lengths = lengths.expand(batch)
        if isinstance(lengths, (Tensor, Sequence)):
            limits, known = _per_row("lengths", lengths, batch, beyond, self._lengths, _capped)
        else:
            known = [_capped("lengths", lengths, beyond)] * batch
            limits = torch.full_like(self._lengths, known[0])
        self._whole(self._cut, limits, known)

    def reorder(self, rows: PerRow) -> None:
        """Make row `i` what row `rows[i]` was. Rows may repeat, and then share their full pages."""
        batch = len(self._lengths)
        self._whole(self._move, None, *_per_row("rows", rows, batch, batch - 1, self._lengths))

    def fork(self, source: int, target: int) -> None:
        """Make row `target` a copy of row `source`. In a paged cache they share its full pages."""
        known = list(range(len(self._lengths)))
        source, target = (
            _at_most(*x, len(known) - 1) for x in (("source", source), ("target", target))
        )
        known[target] = source
        self._whole(self._move, target, source, known)

    def reset(self, row: int | None = None) -> None:
        """Empty one row, or all of them, and clear `overflowed` there."""
        self._whole(
            self._empty, row if row is None else _at_most("row", row, len(self._lengths) - 1)
        )

    def dequantize(self) -> tuple[Tensor, Tensor]:
        """New `[batch, kv_heads, capacity, dim]` keys and values, zero past the lengths.

        A row whose length or one of whose pages is out of range is all NaN.
        """
        return self._whole(self._dequantize)

    def _whole(self, call: Callable[..., T], *arguments: Any) -> T:
        """Make a call in its turn, and undo it if it fails. Its first argument is an `Undo`."""
        if not self._is_concrete():
            return call(None, *arguments)
        if (turns := self._turns) is None:
            turns = self._turns = turns_of(self._lengths)
        with turns.lock:
            if not turns.begin():
                return call(None, *arguments)
            undo: list[Callable[[], object]] = []
            known = self._ledger, self._room, self._uncounted
            try:
                return call(undo, *arguments)
            except BaseException:
                self._ledger, self._room, self._uncounted = known
                roll_back(undo)
                raise

    def _dequantize(self, _: Undo) -> tuple[Tensor, Tensor]:
        store, reading = self._store, self._reading
        if self._resident is not None:
            return resident.read(self._resident, self._k, (store, reading))
        sequences = torch.arange(len(self._lengths), device=self.device)
        tokens = torch.arange(self.capacity, device=self.device).expand(len(sequences), -1)
        dead = (tokens >= self._lengths[:, None])[:, None, :, None]
        faulty = find_faults(self._k, store._replace(overflowed=None), reading, dead)
        sides = zip(
            store.sides(self._k, self._v), reading.sides, (store.centres, None), strict=True
        )
        k, v = (
            read_tokens(rows, *form, table, store, sequences, tokens, self.dtype)
            .masked_fill(dead, 0)
            .masked_fill_(faulty[:, None, None, None], torch.nan)
            .contiguous()
            for rows, form, table in sides
        )
        return k, v

    def _state(self) -> dict[str, Tensor | None]:
        if self._resident is not None:
            raise UnsupportedError("a cache on a Vulkan device has no tensors to export")
        free, free_count = self._pool or (None, None)
        held = {name: getattr(self._store, name) for name in HELD}
        return {"k": self._k, "v": self._v, **held, "free": free, "free_count": free_count}

    def _over(self, state: dict[str, Any]) -> Self:
        """This cache, or if these are other tensors than its own, one like it in them."""
        if all(state[name] is x for name, x in self._state().items()):
            return self
        k, v, *stored, free, free_count = state.values()
        store = Store(*stored)
        dtype = (k if store.k_scales is None else store.k_scales).dtype
        cache = type(self).__new__(type(self))
        cache._adopt(
            k, v, store, self._reading, dtype, None if free is None else (free, free_count)
        )
        return cache

    def _tensors(self) -> list[Tensor]:
        if self._resident is not None:
            return []
        return [x for x in (self._k, self._v, *self._store[:4]) if x is not None]

    def _attend(
        self, undo: Undo, tensors: Tensors, cache: Cache, settings: Settings,
        new: tuple[Tensor, Tensor] | None = None, known: list[int] | None = None,
    ) -> Result:  # fmt: skip
        """With `new` tokens, whose counts may be `known`, append first."""
        if self._resident is None:
            before = new and functools.partial(self._append, undo, *new, cache, known)
            return cache_ops.attend(tensors, cache, parse_variant, settings, before)
        if new is not None:
            save(undo, self._lengths)
            new = self._cast(new[0]), self._cast(new[1])
        return resident.attend(self._resident, tensors, cache, settings, new)

    def _counts(
        self, counts: PerRow | None, name: str, tokens: Tensor
    ) -> tuple[Cache, list[int] | None]:
        """The records for a call with these counts, and the counts if the host knows them."""
        if counts is None:
            return (self._store, self._reading), None
        # A tensor of another shape is refused later.
        most = tokens.shape[2] if tensor(name, tokens).dim() == 4 else self.capacity
        on_device, known = _per_row("counts", counts, len(self._lengths), most, self._lengths)
        return (self._store._replace(counts=on_device.contiguous()), self._reading), known

    def _cast(self, x: Tensor) -> Tensor:
        """Under autocast, to the cache's own dtype."""
        if torch._C._is_any_autocast_enabled() and isinstance(x, Tensor) and x.is_floating_point():
            return x.to(self._dtype)
        return x

    def _append(
        self, undo: Undo, k: Tensor, v: Tensor, cache: Cache, known: list[int] | None
    ) -> None:
        if self._resident is not None:
            save(undo, self._lengths)
            tokens = self._cast(k), self._cast(v)
            resident.append(self._resident, self._k, self._v, cache, tokens)
            return
        turns = self._turns
        receipts: tuple[Tensor, ...] = ()
        if undo is not None and turns is not None:
            receipts = turns.receipts or turns.make_receipts(self._lengths)

        def make_room(fills_in_receipts: bool) -> None:
            if cache[0].counts is None:
                self._admit_evenly(k.shape[2])
            elif known is not None:
                self._admit(lambda ledger: ledger.appended(known))
            if undo is None or turns is None or not fills_in_receipts:
                self._save_books(undo)
            else:  # copies of the books would cost launches at every step
                undo.append(functools.partial(self._take_back, *receipts))
                turns.receipts = receipts[::-1]

        pool = self._pool or (None, None)
        new = Addition(self._cast(k), self._cast(v), *pool, *receipts)
        cache_ops.append(self._k, self._v, cache, new, make_room)

    def _take_back(self, receipt: Tensor, next_receipt: Tensor) -> None:
        states, lengths = receipt[:, 0], receipt[:, 1]
        self._lengths.copy_(torch.where(states == VOID, self._lengths, lengths))
        self._overflowed.logical_and_((states == VOID) | (states == HAD_OVERFLOWED))
        self._settle(None, ())
        receipt.fill_(VOID)
        next_receipt.fill_(VOID)

    def _cut(self, undo: Undo, limits: Tensor, known: list[int] | None) -> None:
        self._admit(lambda ledger: ledger.truncated(known) if known else ledger.forgotten())
        self._save_books(undo)
        self._overflowed.copy_((self._overflowed & (limits > self._lengths)) | (limits < 0))
        self._lengths.copy_(self._lengths.minimum(limits.clamp(min=0)))
        self._settle(undo, self._tensors())

    def _empty(self, undo: Undo, row: int | None) -> None:
        limits = [0 if row in (None, x) else self.capacity for x in range(len(self._lengths))]
        self._admit(lambda ledger: ledger.truncated(limits))
        self._save_books(undo)
        for x in (self._lengths, self._overflowed):
            (x if row is None else x[row]).zero_()
        self._settle(undo, self._tensors())

    def _move(self, undo: Undo, target: int | None, source: Any, known: list[int] | None) -> None:
        """One row `source` to row `target`, or a tensor of sources to all rows."""
        table = self._store.page_table
        if table is not None and self._pool is None:
            raise ValueError("the page table is the caller's, so the cache cannot move its rows")
        self._admit(lambda ledger: ledger.reordered(known) if known else ledger.forgotten())
        self._save_books(undo)
        given = source
        if known is None:
            source = source.clamp(0, len(self._lengths) - 1)
        if self._resident is not None:
            cache = self._store, self._reading
            resident.move(self._resident, self._k, cache, known or source, undo)
        by_row = self._tensors() if table is None else [table]
        for x in (self._lengths, self._overflowed, self._store.centres, *by_row):
            if x is not None:
                _copy_rows(undo, x, target, source)
        if known is None:
            self._overflowed.logical_or_(given != source)
            self._lengths.masked_fill_(given != source, 0)
        self._settle(undo, self._tensors())

    def _save_books(self, undo: Undo) -> None:
        pool = () if self._pool is None else (self._store.page_table, *self._pool)
        for x in (self._lengths, self._overflowed, *pool):
            save(undo, x)

    def _settle(self, undo: Undo, pools: Sequence[Tensor]) -> None:
        if self._pool is not None and self._store.page_table is not None:
            books = (self._store.page_table, self._lengths, self._overflowed, *self._pool)
            pages.settle(*books, pools, self._k.shape[2], undo)

    def _admit_evenly(self, tokens: int) -> None:
        if not self._takes_effect_now():
            return
        if tokens <= self._room:
            self._room -= tokens
            self._uncounted += tokens
        else:
            self._admit(lambda ledger: ledger.appended([tokens] * len(ledger.lengths)))

    def _admit(self, change: Callable[[Ledger], Ledger]) -> None:
        """Enter a change in the ledger, or raise if the cache has no room for it."""
        if not self._takes_effect_now():
            return
        after = change(self._known())
        # Graphs and the caller may have moved the lengths, so only the device can confirm an error.
        if after.complaint() and (complaint := (after := change(self._read())).complaint()):
            raise CacheFullError(f"the cache is full: {complaint}")
        self._ledger, self._uncounted = after, 0
        self._room = 0 if self._k.is_cpu else after.room()

    def _is_concrete(self) -> bool:
        if torch.compiler.is_compiling():
            return False
        return type(self._lengths) is Tensor and not self._lengths.is_meta

    def _takes_effect_now(self) -> bool:
        if not self._is_concrete() or self._resident is not None:
            return False
        return not (self._k.is_cuda and torch.cuda.is_current_stream_capturing())

    def _known(self) -> Ledger:
        if self._k.is_cpu:
            return self._read()
        return self._ledger.appended([self._uncounted] * len(self._lengths))

    def _read(self) -> Ledger:
        ledger = replace(self._ledger, lengths=self._lengths.tolist())
        if ledger.pages is None or self._store.page_table is None:
            return ledger
        return replace(ledger, named=self._store.page_table.tolist()).truncated(ledger.lengths)


def check_capacity(value: int) -> int:
    return _at_most("capacity", positive("capacity", value), MAX_LENGTH)


def _at_most(name: str, value: object, most: int) -> int:
    number = count(name, value)
    if number > most:
        raise ValueError(f"{name}: expected at most {most:,}, found {number:,}")
    return number


def _capped(name: str, value: object, most: int) -> int:
    return min(count(name, value), most)


def _new_store(
    lengths: Tensor, heads: int, reading: Reading, dtype: torch.dtype, table: Tensor | None = None,
    scales: Sequence[Tensor | None] = (None,) * 4,
) -> Store:  # fmt: skip
    batch, device = len(lengths), lengths.device
    with torch.inference_mode(False):
        overflowed = torch.zeros(batch, dtype=torch.bool, device=device)
        of_keys = None
        if reading.k_format is not None:
            of_keys = centres.allocate(batch, heads, reading.dim, dtype, device)
    return Store._make((*scales, lengths, table, overflowed, of_keys, None, None, None))


def _copy_rows(undo: Undo, x: Tensor, target: int | None, source: Any) -> None:
    if target is not None:
        save(undo, x, target)
        x[target] = x[source]
    elif undo is None:
        x.copy_(x.index_select(0, source))
    else:
        undo.append(functools.partial(x.copy_, old := x.clone()))
        torch.index_select(old, 0, source, out=x)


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
