"""Calls on a cache that lives on a Vulkan device.

Its `k` and `v` are meta tensors, which give its sizes and make any other back end fail. Its lengths
are on the host, so a lack of room always raises.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from heedful import _dispatch
from heedful._backends import torch as torch_backend
from heedful._backends import vulkan
from heedful._backends.base import Result
from heedful._backends.vulkan.adapters import check_storage, chosen, current_adapter, named_adapter
from heedful._backends.vulkan.calls import Call, Write
from heedful._backends.vulkan.device import open_device
from heedful._backends.vulkan.pool import Pool
from heedful._backends.vulkan.work import Work
from heedful._cache import formats
from heedful._cache.ledger import Ledger
from heedful._cache.store import check_range, check_values, mark_faults
from heedful._cache.turns import Undo
from heedful._ops.cache_ops import refuse_gradients
from heedful._spec.cache_problem import check_addition, check_cached_call
from heedful._spec.call import Settings, Tensors, Variant, parse_variant, tensor
from heedful._spec.errors import CacheFullError, UnsupportedError
from heedful._spec.kv_source import Addition, Cache, Reading
from heedful._spec.problem import Problem

F = TypeVar("F", bound=Callable[..., Any])


def _eager(function: F) -> F:
    """`torch.compile` breaks its graph here. The wrapper imports the compiler, so it is spared."""
    hidden = _disable_dynamo(function)

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        return (hidden if torch.compiler.is_compiling() else function)(*arguments, **keywords)

    return cast(F, call)


def is_vulkan(device: object) -> bool:
    return isinstance(device, (str, torch.device)) and torch.device(device).type == "vulkan"


@_eager
def allocate(
    device: torch.device, storage: str | None, batch: int, kv_heads: int, reading: Reading,
    dtype: torch.dtype,
) -> Pool:  # fmt: skip
    storage = chosen.storage if storage is None else check_storage(storage)
    if reason := vulkan.why_not_held(dtype, max(reading.dim, reading.v_dim)):
        raise UnsupportedError(vulkan.PREFIX + reason)
    adapter = current_adapter() if device.index is None else named_adapter("device", device.index)
    return Pool(open_device(adapter), storage, batch, kv_heads, reading, dtype)


def problem_of(tensors: Tensors, variant: Variant, cache: Cache) -> Problem:
    on_host = tensors._replace(k=_on_host(tensors.k), v=_on_host(tensors.v))
    return replace(check_cached_call(on_host, variant, cache), resident=True)


@_eager
def attend(
    pool: Pool, tensors: Tensors, cache: Cache, settings: Settings,
    new: tuple[Tensor, Tensor] | None = None, weights: bool = False,
) -> Result:  # fmt: skip
    """With `new`, append first."""
    (store, reading), backend = cache, _dispatch.forced.backend
    key = (attend, settings, reading, backend, weights, *signature_of((*tensors, *(new or ()))))
    call = known = _dispatch.find_plan(key)
    if call is None:
        problem = problem_of(tensors, parse_variant(*settings), cache)
        if new is not None:
            check_addition(*problem.tensors[1:3], cache, Addition(*new))
        _dispatch.choose(problem, backend)
        if problem.is_empty:
            if new is not None:
                append(pool, *tensors[1:3], cache, new)
            nothing = tensors._replace(k=problem.tensors.k, v=problem.tensors.v)
            if weights:
                return torch_backend.weights(nothing, problem.variant)
            return torch_backend.attend_by_formula(nothing, problem.variant)
        call = Call(problem, weights)
    assert isinstance(call, Call)
    counts = None if store.counts is None else store.counts.tolist()
    lengths, write = _after(tensors.k, cache, new, counts)
    starts = None
    if store.starts is not None:
        starts = [min(max(x, 0), n) for x, n in zip(store.starts.tolist(), lengths, strict=True)]
        lengths = [n - x for x, n in zip(starts, lengths, strict=True)]
    result = call.over_pool(pool, tensors, store.centres, lengths, counts, starts, write)
    if write is not None:
        _advance(cache, write)
    if starts is not None or counts is not None or _has_overflowed(cache):
        mark_faults(tensors.q, tensors.k, store, reading, *result)
    if known is None:
        _dispatch.keep_plan(key, call)
    if torch._C._len_torch_dispatch_stack() and not weights:
        _tell_tuner(tensors, cache, settings, pool)
    _dispatch.check_for_nan(result[0], tensors._replace(k=None, v=None))  # type: ignore[arg-type]
    return result


@_eager
def append(pool: Pool, k: Tensor, v: Tensor, cache: Cache, new: tuple[Tensor, Tensor]) -> None:
    problem = check_addition(_on_host(k), _on_host(v), cache, Addition(*new))
    signature_of(new)
    _dispatch.choose(replace(problem, resident=True), _dispatch.forced.backend)
    counts = cache[0].counts
    _, write = _after(k, cache, new, None if counts is None else counts.tolist())
    assert write is not None
    with pool.device.lock:
        pool.write(work := Work(pool.device), cache[0].centres, *write)
        if work.dispatches:
            work.submit()
    _advance(cache, write)


@_eager
def read(pool: Pool, k: Tensor, cache: Cache) -> tuple[Tensor, Tensor]:
    return pool.read(_after(k, cache, None, None)[0], cache[0].centres)


@_eager
def move(pool: Pool, k: Tensor, cache: Cache, sources: Any, undo: Undo) -> None:
    """`sources` has a row for each row, and under a compiler may be a tensor."""
    sources = list(map(int, sources))
    lengths = _after(k, cache, None, None)[0]
    if undo is not None:
        replaced = [row for row, source in enumerate(sources) if source != row]
        undo.append(pool.save_rows(replaced, lengths))
    pool.copy_rows(pool, sources, lengths)


def _tell_tuner(tensors: Tensors, cache: Cache, settings: Settings, pool: Pool) -> None:
    """It notes operators, so it gets the one that a cache on the CPU would have called."""
    (store, reading), like = cache, tensors.k
    (k, *of_keys), (v, *of_values) = (
        formats.allocate(like.shape[:3], dim, name, like.dtype, like.device)  # type: ignore[arg-type]
        for name, dim in reading.sides
    )
    stored = *of_keys, *of_values, *store[4:]
    arguments = *tensors._replace(k=k, v=v), *parse_variant(*settings), *stored, *reading, "vulkan"
    recorder: Any = _get_current_dispatch_mode_stack()[-1]
    recorder.note(torch.ops.heedful.cached_attention.default, arguments, pool)


def _after(
    k: Tensor, cache: Cache, new: tuple[Tensor, Tensor] | None, counts: list[int] | None
) -> tuple[list[int], Write | None]:
    """The lengths once any new tokens are in, and the write that puts them there."""
    store, reading = cache
    assert store.lengths is not None
    lengths = store.lengths.tolist()
    if min(lengths) < 0 or max(lengths) > reading.capacity:  # the caller may have changed them
        check_values(k, store, reading, 0)
    if new is None:
        return lengths, None
    counts = counts or [new[0].shape[2]] * len(lengths)
    if min(counts) < 0 or max(counts) > new[0].shape[2]:  # a compiler hides them from the cache
        check_range("counts", torch.tensor(counts), 0, new[0].shape[2])
    stops = [length + count for length, count in zip(lengths, counts, strict=True)]
    if max(stops) > reading.capacity:
        complaint = Ledger(reading.capacity, reading.capacity, None, stops, ()).complaint()
        raise CacheFullError(f"the cache is full: {complaint}")
    return stops, (*new, lengths, counts)


def _advance(cache: Cache, write: Write) -> None:
    store = cache[0]
    assert store.lengths is not None
    store.lengths.add_(write[0].shape[2] if store.counts is None else store.counts)


def _has_overflowed(cache: Cache) -> bool:
    """It can, if compiled code gave a row's number or a limit that was out of range."""
    return cache[0].overflowed is not None and any(cache[0].overflowed.tolist())


def signature_of(tensors: Sequence[Tensor | None]) -> list[Any]:
    """Raises for any recorder but the tuner's, since it could not see the device's work."""
    modes = _get_current_dispatch_mode_stack() if torch._C._len_torch_dispatch_stack() else ()
    recorded = torch._C._is_tracing() or not all(hasattr(x, "note") for x in modes)
    signature = None if recorded else _dispatch.signature_of(tensors)
    if signature is not None and forward_ad._current_level < 0:
        return signature
    for name, x in zip((*Tensors._fields, "k", "v"), tensors, strict=False):
        if x is not None:
            tensor(name, x)
    refuse_gradients(tuple(tensors))
    resolved = [None if x is None else x.resolve_neg() for x in tensors]
    if recorded or (signature := _dispatch.signature_of(resolved)) is None:
        raise UnsupportedError(
            "this call on Vulkan takes plain tensors, and cannot be traced, exported or vmapped"
        )
    return signature


def _on_host(x: Tensor) -> Tensor:
    """For the checks, which want it on the inputs' device."""
    return torch.zeros((), dtype=x.dtype, device="cpu").expand(x.shape)
