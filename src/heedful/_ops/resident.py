"""Calls on a cache that lives on a Vulkan device.

Its `k` and `v` are meta tensors, which give its sizes and make any other back end fail. Its lengths
are on the host, so a lack of room always raises.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self, TypeVar, cast

import torch
from torch import Tensor

from heedful._backends import torch as torch_backend
from heedful._backends import vulkan
from heedful._backends.base import Result
from heedful._backends.vulkan.adapters import check_storage, chosen, current_adapter, named_adapter
from heedful._backends.vulkan.calls import Call, Write
from heedful._backends.vulkan.device import open_device
from heedful._backends.vulkan.pool import Pool
from heedful._backends.vulkan.work import Work
from heedful._cache.contents import Contents
from heedful._cache.store import check_range, check_values, mark_faults
from heedful._cache.turns import Undo, save
from heedful._dispatch import plans
from heedful._dispatch.choice import choose
from heedful._dispatch.scope import forced
from heedful._ops.cache_calls import CacheCalls, Known, Tokens
from heedful._ops.cache_ops import CACHED_ATTENTION
from heedful._ops.value_checks import check_for_nan
from heedful._spec import torch_private as private
from heedful._spec.cache_problem import check_addition, check_cached_call, refuse_gradients
from heedful._spec.errors import UnsupportedError
from heedful._spec.kv_source import Addition, Cache, Reading, Rows, Store
from heedful._spec.options import Settings, Tensors, Variant, parse_variant, tensor
from heedful._spec.problem import Problem

F = TypeVar("F", bound=Callable[..., Any])
_ON_HOST = ("lengths", "overflowed", "centres", "starts", "counts")


def _eager(function: F) -> F:
    """`torch.compile` breaks its graph here. The wrapper imports the compiler, so it is spared."""
    hidden = private.disable_dynamo(function)

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        return (hidden if torch.compiler.is_compiling() else function)(*arguments, **keywords)

    return cast(F, call)


def is_vulkan(device: object) -> bool:
    return isinstance(device, (str, torch.device)) and torch.device(device).type == "vulkan"


@_eager
def allocate(
    device: torch.device, storage: str | None, batch: int, heads: int, reading: Reading,
    dtype: torch.dtype,
) -> "ResidentCalls":  # fmt: skip
    storage = chosen.storage if storage is None else check_storage(storage)
    if reason := vulkan.why_not_held(dtype, max(reading.dim, reading.v_dim)):
        raise UnsupportedError(vulkan.PREFIX + reason)
    adapter = current_adapter() if device.index is None else named_adapter("device", device.index)
    pool = Pool(open_device(adapter), storage, batch, heads, reading, dtype)
    with torch.inference_mode(False):
        lengths = torch.zeros(batch, dtype=torch.int32, device="cpu")
    keys, values = (
        Rows(torch.empty(batch, heads, reading.capacity, dim, dtype=dtype, device="meta"))
        for _, dim in reading.sides
    )
    calls = ResidentCalls(Contents.around(keys, values, lengths, reading, dtype), dtype, False)
    calls.pool = pool
    return calls


class ResidentCalls(CacheCalls):
    pool: Pool

    @property
    def device(self) -> torch.device:
        return torch.device("vulkan", self.pool.device.adapter.index)

    @property
    def nbytes(self) -> int:
        return super().nbytes + self.pool.nbytes

    def problem_of(self, tensors: Tensors, variant: Variant) -> Problem:
        return _problem_of(tensors, variant, self.cache)

    @_eager
    def attend(
        self, undo: Undo, tensors: Tensors, cache: Cache, settings: Settings,
        new: Tokens | None = None, known: Known = None, weights: bool = False,
    ) -> Result:  # fmt: skip
        (store, reading), new = cache, new and (self.cast(new[0]), self.cast(new[1]))
        call = settings, forced.backend, weights
        signed = plain_tensors((*tensors, *(new or ())))
        serve = plans.require(_plan, (call, reading), signed, tensors, cache, new, call)
        if tensors.q.numel() == 0 and new is not None:
            self.append(undo, new, cache, known)
            new = None
        lengths, write = self._after(undo, cache, new)
        counts, starts = (None if x is None else x.tolist() for x in (store.counts, store.starts))
        if starts is not None:
            starts = [min(max(x, 0), n) for x, n in zip(starts, lengths, strict=True)]
            lengths = [n - x for x, n in zip(starts, lengths, strict=True)]
        out, lse = serve(self.pool, tensors, store.centres, lengths, counts, starts, write)
        self._advance(store, new)
        # Compiled code may have given a count, a row's number or a limit that was out of range.
        if starts or counts or any(self.contents.overflowed.tolist()):
            mark_faults(tensors.q, tensors.k, store, reading, out, lse)
        if private.count_dispatch_modes() and not weights:
            self._tell_tuner(tensors, cache, settings)
        check_for_nan(out, tensors, unread=("k", "v"))
        return out, lse

    @_eager
    def append(self, undo: Undo, new: Tokens, cache: Cache, known: Known) -> None:
        pool, new = self.pool, (self.cast(new[0]), self.cast(new[1]))
        data = _on_host(self.contents.k), _on_host(self.contents.v)
        problem = check_addition(*data, cache, Addition(*new))
        plain_tensors(new)
        choose(replace(problem, resident=True), forced.backend)
        _, write = self._after(undo, cache, new)
        assert write is not None
        with pool.device.lock:
            pool.write(work := Work(pool.device), problem.store.centres, *write)
            if work.dispatches:
                work.submit()
        self._advance(problem.store, new)

    @_eager
    def dequantize(self, _: Undo) -> Tokens:
        return self.pool.read(self._lengths(), self.contents.store.centres)

    def attend_step(self, *_: Any) -> Result:
        raise UnsupportedError(vulkan.PREFIX + "takes no packed step")

    def keep(self, *_: Any) -> None:
        raise UnsupportedError(vulkan.PREFIX + "cannot move tokens, as `keep` does")

    def copy_rows(self, origin: Self, rows: Tensor, live: slice) -> None:
        self.pool.copy_rows(origin.pool, rows.tolist(), origin._lengths())
        super().copy_rows(origin, rows, live)

    @_eager
    def _move_elsewhere(self, undo: Undo, sources: Any) -> None:
        sources, lengths = list(map(int, sources)), self._lengths()
        if undo is not None:
            replaced = [row for row, source in enumerate(sources) if source != row]
            undo.append(self.pool.save_rows(replaced, lengths))
        self.pool.copy_rows(self.pool, sources, lengths)

    def _lengths(self) -> list[int]:
        lengths = self.contents.lengths.tolist()
        if min(lengths) < 0 or max(lengths) > self.contents.reading.capacity:
            check_values(self.contents.k, *self.cache, 0)  # the caller may have changed them
        return lengths

    def _after(
        self, undo: Undo, cache: Cache, new: Tokens | None
    ) -> tuple[list[int], Write | None]:
        """The lengths once any new tokens are in, and the write that puts them there."""
        (store, reading), lengths = cache, self._lengths()
        if new is None:
            return lengths, None
        counts = [new[0].shape[2]] * len(lengths)
        if store.counts is not None:
            check_range("counts", store.counts, 0, counts[0])  # a compiler hides them until now
            counts = store.counts.tolist()
        stops = [length + count for length, count in zip(lengths, counts, strict=True)]
        if max(stops) > reading.capacity:
            self.room.admit(lambda ledger: ledger.appended(counts))
        save(undo, self.contents.lengths)
        return stops, (*new, lengths, counts)

    def _advance(self, store: Store, new: Tokens | None) -> None:
        if new is not None:
            self.contents.lengths.add_(new[0].shape[2] if store.counts is None else store.counts)

    def _tell_tuner(self, tensors: Tensors, cache: Cache, settings: Settings) -> None:
        """It notes operators, so it gets the one that a cache on the CPU would have called."""
        store, reading = cache
        like = Contents.allocate(len(tensors.k), tensors.k.shape[1], reading, self.dtype, "meta")
        store = like.store._replace(**{name: getattr(store, name) for name in _ON_HOST})
        call = *tensors._replace(k=like.k, v=like.v), *parse_variant(*settings)
        recorder: Any = private.dispatch_modes()[-1]
        recorder.note(CACHED_ATTENTION, (*call, *store, *reading, "vulkan"), self.pool)


def _problem_of(tensors: Tensors, variant: Variant, cache: Cache) -> Problem:
    on_host = tensors._replace(k=_on_host(tensors.k), v=_on_host(tensors.v))
    return replace(check_cached_call(on_host, variant, cache), resident=True)


def _plan(
    _: plans.Keep, tensors: Tensors, cache: Cache, new: Tokens | None, call: tuple[Any, ...]
) -> plans.AnyPlan:
    settings, backend, weights = call
    problem = _problem_of(tensors, parse_variant(*settings), cache)
    (_q, k, v), variant = problem.tensors.qkv, problem.variant
    if new is not None:
        check_addition(k, v, cache, Addition(*new))
    choose(problem, backend)
    if not problem.is_empty:
        return Call(problem, weights).over_pool
    formula = torch_backend.weights if weights else torch_backend.attend_by_formula
    return lambda _, tensors, *rest: formula(tensors._replace(k=k, v=v), variant)


def plain_tensors(tensors: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
    """Raises for any recorder but the tuner's, since it could not see the device's work."""
    modes = private.dispatch_modes() if private.count_dispatch_modes() else ()
    recorded = private.is_jit_tracing() or not all(hasattr(x, "note") for x in modes)
    if plans.signature_of(tensors) is None:
        for name, x in zip((*Tensors._fields, "k", "v"), tensors, strict=False):
            if x is not None:
                tensor(name, x)
        tensors = [None if x is None else x.resolve_neg() for x in tensors]
        recorded |= plans.signature_of(tensors) is None
    refuse_gradients(tensors)
    if recorded:
        raise UnsupportedError(
            "this call on Vulkan takes plain tensors, and cannot be traced, exported or vmapped"
        )
    return tensors


def _on_host(x: Tensor) -> Tensor:
    """For the checks, which want it on the inputs' device."""
    return torch.zeros((), dtype=x.dtype, device="cpu").expand(x.shape)
