"""The way from a call on a cache to a plan: through an operator if it is watched, or directly."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from heedful import _dispatch
from heedful._backends.base import AppendPlan, Plan, Result
from heedful._cache.overlap import check_apart
from heedful._cache.store import check_values
from heedful._cache.turns import turns_of
from heedful._ops.library import CALL, TAGS, as_pair, is_watched, library, unflatten
from heedful._spec.cache_problem import check_addition, check_cached_call
from heedful._spec.call import Settings, Tensors, Variant
from heedful._spec.errors import UnsupportedError
from heedful._spec.kv_source import TOKENS_AND_PAGES, Addition, Cache, Reading, Store
from heedful._spec.problem import DEBUG, lse_shape, needs_gradients, output_layout, wide_dtype

T = TypeVar("T")

# The fields of `Store`, with a place for a mark on those that an append writes; then of `Reading`.
_STORE = (
    "Tensor{}? k_scales, Tensor{}? k_offsets, Tensor{}? v_scales, Tensor{}? v_offsets, "
    "Tensor{}? lengths, Tensor{}? page_table, Tensor{}? overflowed, Tensor{}? centres, "
    "Tensor? items, Tensor? starts, Tensor? counts, "
    "SymInt capacity, SymInt dim, SymInt v_dim, str? k_format, str? v_format, SymInt added, "
    "int least_length, bool invariant, int splits, bool keeps_parts"
)
library.define(
    f"cached_attention({CALL}, {_STORE.replace('{}', '')}, str? backend) -> (Tensor, Tensor)",
    tags=TAGS,
)
library.define(
    "append(Tensor(a!) k, Tensor(b!) v, Tensor new_k, Tensor new_v, "
    "Tensor? free, Tensor(c!)? free_count, "
    f"{_STORE.format(*(f'({alias}!)' for alias in 'defghijk'))}, str? backend) -> ()",
    tags=TAGS,
)


def attend(
    tensors: Tensors,
    cache: Cache,
    parse: Callable[..., Variant],
    settings: Settings,
    before: Callable[[], None] | None = None,
) -> Result:
    """`before` runs once the call is known to be valid, so a refused call writes nothing."""
    backend = _dispatch.forced.backend
    if not is_watched() and (signature := _dispatch.signature_of((*tensors, *cache[0]))):
        key = (parse, settings, cache[1], backend, *signature)
        return _attend(key, tensors, cache, parse, settings, backend, before)
    variant = parse(*settings)
    check_cached_call(tensors, variant, cache)
    refuse_gradients(tensors)
    if before is not None:
        before()
    out, lse = torch.ops.heedful.cached_attention.default(
        *tensors, *variant, *cache[0], *cache[1], backend
    )
    return out, lse if variant.return_lse or cache[1].keeps_parts else None


def append(
    k: Tensor, v: Tensor, cache: Cache, new: Addition, before: Callable[[bool], None] | None = None
) -> None:
    """`before` runs as in `attend`, and is told whether the receipts will be filled in."""
    backend, given = _dispatch.forced.backend, new[:TOKENS_AND_PAGES]
    if not is_watched() and (signature := _dispatch.signature_of((k, v, *given, *cache[0]))):
        _append((cache[1], backend, *signature), k, v, cache, new, backend, True, before)
        return
    check_addition(k, v, cache, new)
    refuse_gradients(new[:2])
    if before is not None:
        before(False)
    torch.ops.heedful.append.default(k, v, *given, *cache[0], *cache[1], backend)


def refuse_gradients(tensors: tuple[Tensor | None, ...]) -> None:
    if needs_gradients(tensors):
        raise UnsupportedError(
            "a cache carries no gradients, and an input requires them: use torch.no_grad()"
        )


def _attend(
    key: tuple[Any, ...], tensors: Tensors, cache: Cache, parse: Callable[..., Variant],
    settings: Settings, backend: str | None, before: Callable[[], None] | None = None,
) -> Result:  # fmt: skip
    plan = known = _dispatch.find_plan(key)
    family = None
    if plan is None and cache[1].capacity == tensors.k.shape[2]:
        family = _dispatch.family_key((parse, settings, backend, cache[1][1:]), tensors, cache[0])
        plan = _dispatch.find_plan(family)
    if plan is None:
        plan, serves_family = _plan_attention(
            tensors, cache, parse(*settings), backend, parse is Variant
        )
        family = family if serves_family else None
    if before is not None:
        before()
    result: Result = plan(tensors, cache[0])
    if known is None:
        _dispatch.keep_plan(key, plan, family)
    return result


def _append(
    key: tuple[Any, ...], k: Tensor, v: Tensor, cache: Cache, new: Addition, backend: str | None,
    is_direct: bool, before: Callable[[bool], None] | None = None,
) -> None:  # fmt: skip
    known = _dispatch.find_plan(key)
    plan = known or _plan_append(k, v, cache, new, backend)
    if cache[0].centres is None and new.free is None:  # else the tensors are the cache's own
        check_apart(("the cache's k", "the cache's v"), k, v)
    if before is not None:
        before(True)
    # A cache that hands out its own pages has checked that it has room.
    if _raises(k, is_direct) and new.free is None and _dispatch.is_readable(k):
        check_values(k, *cache, new.k.shape[2])
    plan(k, v, cache[0], new)
    if known is None:
        _dispatch.keep_plan(key, plan)


def _plan_attention(
    tensors: Tensors, cache: Cache, variant: Variant, backend: str | None, through_operator: bool
) -> tuple[Plan, bool]:
    problem = replace(check_cached_call(tensors, variant, cache), through_operator=through_operator)
    serving = _dispatch.backend_for(problem, backend)
    plan: Plan = serving.plan(problem)
    if _raises(tensors.q, not through_operator):
        plan = functools.partial(_attend_with_checks, plan, cache[1])
    return plan, _dispatch.splits_keys(serving, problem)


def _plan_append(
    k: Tensor, v: Tensor, cache: Cache, new: Addition, backend: str | None
) -> AppendPlan:
    problem = check_addition(k, v, cache, new)
    plan: AppendPlan = _dispatch.backend_for(problem, backend).plan_append(problem, new)
    return plan


def _raises(x: Tensor, is_direct: bool) -> bool:
    """Whether numbers out of range raise. In a compiled program they give NaN on every device."""
    return DEBUG or (x.is_cpu and is_direct)


def _attend_with_checks(plan: Plan, reading: Reading, tensors: Tensors, store: Store) -> Result:
    if _dispatch.is_readable(tensors.k):
        if store.page_table is None:  # a family's plan serves other capacities than its first
            reading = reading._replace(capacity=tensors.k.shape[2])
        check_values(tensors.k, store, reading, 0)
    out, lse = plan(tensors, store)
    _dispatch.check_for_nan(out, tensors._replace(k=None, v=None))  # type: ignore[arg-type]
    return out, lse


def _unflatten_cache(arguments: tuple[Any, ...]) -> Cache:
    split = len(Store._fields)
    return Store(*arguments[:split]), Reading(*arguments[split:])


def unflatten_call(arguments: tuple[Any, ...]) -> tuple[Tensors, Variant, Cache]:
    tensors, variant, rest = unflatten(arguments)
    return tensors, variant, _unflatten_cache(rest[:-1])


def unflatten_addition(arguments: tuple[Any, ...]) -> tuple[Addition, Cache]:
    return Addition(*arguments[:TOKENS_AND_PAGES]), _unflatten_cache(arguments[TOKENS_AND_PAGES:-1])


def _in_turn(store: Store, call: Callable[..., T], *arguments: Any) -> T:
    if store.overflowed is None or store.lengths is None:  # no `KVCache`
        return call(*arguments)
    turns = turns_of(store.lengths)
    with turns.lock:
        turns.begin()
        return call(*arguments)


def _cached_attention(*arguments: Any) -> tuple[Tensor, Tensor]:
    tensors, variant, cache = unflatten_call(arguments)
    with torch.no_grad():
        signature = _dispatch.plain_signature((*tensors, *cache[0]))
        key = (Variant, variant, cache[1], arguments[-1], *signature)
        return as_pair(
            _in_turn(cache[0], _attend, key, tensors, cache, Variant, variant, arguments[-1])
        )


def cached_attention_fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    tensors, variant, (_, reading) = unflatten_call(arguments)
    q, lse = tensors.q, None
    if reading.keeps_parts:
        shape = (q.shape[0], reading.splits, q.shape[1], reading.v_dim + 2)
        lse = q.new_empty(shape, dtype=wide_dtype(q.dtype))
    elif variant.return_lse:
        lse = q.new_empty(lse_shape(q), dtype=wide_dtype(q.dtype))
    return as_pair((q.new_empty_strided(*output_layout(q, reading.v_dim)), lse))


def _append_operator(k: Tensor, v: Tensor, *arguments: Any) -> None:
    new, cache = unflatten_addition(arguments)
    with torch.no_grad():
        signature = _dispatch.plain_signature((k, v, *new[:TOKENS_AND_PAGES], *cache[0]))
        key = (cache[1], arguments[-1], *signature)
        _in_turn(cache[0], _append, key, k, v, cache, new, arguments[-1], False)


library.impl("cached_attention", _cached_attention, "CompositeExplicitAutograd")
library.impl("append", _append_operator, "CompositeExplicitAutograd")
torch.library.register_fake("heedful::cached_attention", cached_attention_fake, lib=library)
torch.library.register_fake("heedful::append", lambda *arguments: None, lib=library)
