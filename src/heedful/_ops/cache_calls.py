"""The calls on one cache. Each takes its turn, and is undone if it fails."""

import copy
import functools
from collections.abc import Callable
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from heedful._backends.base import Result
from heedful._backends.torch.keep import keep
from heedful._cache.contents import Contents
from heedful._cache.ledger import Ledger, Room
from heedful._cache.turns import Turns, Undo, roll_back, turns_of
from heedful._dispatch import plans
from heedful._ops import cache_ops
from heedful._runtime.semaphores import reserve_semaphores
from heedful._spec import torch_private as private
from heedful._spec.cache_problem import check_cached_call
from heedful._spec.kv_source import Addition, Cache
from heedful._spec.options import Settings, Tensors, Variant
from heedful._spec.problem import Problem

T = TypeVar("T")
Known = list[int] | None  # a number for each row, if the host has them
Tokens = tuple[Tensor, Tensor]


class CacheCalls:
    """Every method that takes an `Undo` is called through `whole`."""

    # The first call that is not compiled sets these two.
    _turns: Turns | None = None
    _layout: str | None = None

    def __init__(self, contents: Contents, dtype: torch.dtype, is_own: bool) -> None:
        """A cache's own tensors never change their shapes, which spares each call their checks."""
        self.contents, self.dtype, self._is_own = contents, dtype, is_own
        self.cache: Cache = contents.store, contents.reading
        self.room = Room(contents)
        if not torch.compiler.is_compiling():
            reserve_semaphores(contents.k.device)
            self._prepare()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_turns": None, "_layout": None}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        other = memo[id(self)] = type(self).__new__(type(self))
        with torch.inference_mode(False):
            vars(other).update(self.whole(lambda _: copy.deepcopy(self.__getstate__(), memo)))
        return other

    @property
    def device(self) -> torch.device:
        return self.contents.k.device

    @property
    def nbytes(self) -> int:
        held = *self.contents.by_token(), self.contents.store.centres
        return sum(x.nbytes for x in held if x is not None)

    def whole(self, call: Callable[..., T], *arguments: Any) -> T:
        """Make a call in its turn, and undo it if it fails."""
        if torch.compiler.is_compiling() or (turns := self._turns or self._prepare()) is None:
            return call(None, *arguments)
        with turns.lock:
            if not turns.begin():
                return call(None, *arguments)
            undo: list[Callable[[], object]] = []
            known = self.room.known
            try:
                return call(undo, *arguments)
            except BaseException:
                self.room.known = known
                roll_back(undo)
                raise

    def cast(self, x: Tensor) -> Tensor:
        """Under autocast, to the cache's own dtype."""
        if private.is_any_autocast_enabled() and isinstance(x, Tensor) and x.is_floating_point():
            return x.to(self.dtype)
        return x

    def problem_of(self, tensors: Tensors, variant: Variant) -> Problem:
        return check_cached_call(tensors, variant, self.cache)

    def attend(
        self, undo: Undo, tensors: Tensors, cache: Cache, settings: Settings,
        new: Tokens | None = None, known: Known = None,
    ) -> Result:  # fmt: skip
        """With `new` tokens, whose counts may be `known`, append first."""
        is_whole = tensors.k is self.contents.k and cache[0].starts is None
        layout = self._layout if is_whole else None
        if new is None:
            return cache_ops.attend(tensors, cache, settings, None, None, layout)
        return cache_ops.attend(
            tensors, cache, settings, *self._add(undo, new, cache, known), layout
        )

    def append(self, undo: Undo, new: Tokens, cache: Cache, known: Known) -> None:
        k, v = self.contents.k, self.contents.v
        cache_ops.append(k, v, cache, *self._add(undo, new, cache, known), self._layout)

    def attend_step(
        self, undo: Undo, tensors: Tensors, boundaries: Tensor, rows: Tensor | None,
        settings: Settings, new: Tokens | None, known: Known,
    ) -> Result:  # fmt: skip
        """The tokens of all sequences lie in one item. `known` counts them by row."""
        store, reading = self.cache
        step = cache_ops.screen(tensors, self.cache, settings, boundaries, rows)
        if new is not None:
            written = step.for_append(store), reading
            added = self._add(undo, new, written, known)
            cache_ops.append(self.contents.k, self.contents.v, written, *added)
        return cache_ops.attend(tensors, (step.for_attention(store), reading), settings)

    def keep(
        self, undo: Undo, starts: Tensor, indices: Tensor, known: Known, least_kept: list[int]
    ) -> None:
        self._admit(
            undo,
            lambda ledger: (ledger.truncated(known) if known else ledger.forgotten()).appended(
                least_kept
            ),
        )
        keep(undo, self.contents, starts, indices)

    def dequantize(self, _: Undo) -> Tokens:
        return self.contents.dequantize(self.dtype)

    def truncate(self, undo: Undo, limits: Tensor, known: Known) -> None:
        self._admit(undo, lambda ledger: ledger.truncated(known) if known else ledger.forgotten())
        self.contents.cut(undo, limits)

    def reset(self, undo: Undo, row: int | None) -> None:
        batch, capacity = len(self.contents.lengths), self.contents.reading.capacity
        limits = [0 if row in (None, other) else capacity for other in range(batch)]
        self._admit(undo, lambda ledger: ledger.truncated(limits))
        self.contents.empty(undo, row)

    def move(self, undo: Undo, target: int | None, source: Any, known: Known) -> None:
        """One row `source` to row `target`, or a tensor of sources to all rows."""
        contents, lost = self.contents, None
        if contents.store.page_table is not None and contents.pages is None:
            raise ValueError("the page table is the caller's, so the cache cannot move its rows")
        self._admit(undo, lambda ledger: ledger.reordered(known) if known else ledger.forgotten())
        if known is None:
            given, source = source, source.clamp(0, len(source) - 1)
            lost = given != source
        self._move_elsewhere(undo, known or source)
        contents.move(undo, target, source, lost)

    def copy_rows(self, origin: Self, rows: Tensor, live: slice) -> None:
        """The live tokens of these rows of a dense cache like this one, which it may be."""
        ours, theirs = self.contents, origin.contents
        for target, source in zip(ours.by_token(), theirs.by_token(), strict=True):
            target[:, :, live] = source[:, :, live].index_select(0, rows.to(source.device))
        if (centres := ours.store.centres) is not None and theirs.store.centres is not None:
            centres.copy_(theirs.store.centres.index_select(0, rows.to(centres.device)))

    def _move_elsewhere(self, undo: Undo, sources: Any) -> None:
        """The tokens that are not in `contents`."""

    def _prepare(self) -> Turns | None:
        contents = self.contents
        if type(contents.lengths) is Tensor and not contents.lengths.is_meta:
            if self._is_own:
                own = contents.k, contents.v, *contents.store, *(contents.pages or ())
                self._layout = str(plans.signature_of(own))
            self._turns = turns_of(contents.lengths)
        return self._turns

    def _admit(self, undo: Undo, change: Callable[[Ledger], Ledger]) -> None:
        if undo is not None:
            self.room.admit(change)

    def _add(
        self, undo: Undo, new: Tokens, cache: Cache, known: Known
    ) -> tuple[Addition, cache_ops.Before]:
        (k, v), pages, turns = new, self.contents.pages, self._turns
        if private.is_any_autocast_enabled():
            k, v = self.cast(k), self.cast(v)
        pool = (None, None) if pages is None else (pages.free, pages.free_count)
        if undo is None or turns is None:
            return Addition(k, v, *pool), None
        receipts = turns.receipts or turns.make_receipts(self.contents.lengths)

        def make_room(fills_in_receipts: bool) -> None:
            if cache[0].counts is None:
                self.room.admit_evenly(k.shape[2])
            elif known is not None:
                self.room.admit(lambda ledger: ledger.appended(known))
            if fills_in_receipts:  # copies of the books would cost launches at every step
                undo.append(functools.partial(self.contents.take_back, *receipts))
                turns.receipts = receipts[::-1]
            else:
                self.contents.save_books(undo)

        return Addition(k, v, *pool, *receipts), make_room
