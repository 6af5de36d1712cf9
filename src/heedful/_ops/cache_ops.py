"""The way from a call on a cache to a plan: through an operator if it is watched, or directly."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from torch import Tensor

from heedful._backends.base import Plan, Result, StepPlan
from heedful._cache.overlap import check_apart
from heedful._cache.store import check_values
from heedful._cache.turns import turns_of
from heedful._dispatch import plans
from heedful._dispatch.choice import backend_for
from heedful._dispatch.scope import forced
from heedful._ops import value_checks
from heedful._ops.library import CALL, as_pair, define, is_watched, schema_of, unflatten
from heedful._spec.cache_problem import check_addition, check_cached_call
from heedful._spec.kv_source import HELD, Addition, Cache, Reading, Store
from heedful._spec.options import Settings, Tensors, Variant, parse_variant
from heedful._spec.problem import DEBUG, lse_shape, output_layout, wide_dtype
from heedful._spec.steps import Step, screen_step

T = TypeVar("T")
# Runs once a call is known to be valid, so that a refused one writes nothing. It is told whether
# the append will fill in the receipts.
Before = Callable[[bool], None] | None

# What the operator takes of an `Addition`, after the cache's data.
APPENDED = {
    **dict.fromkeys(("k", "v", "new_k", "new_v"), Tensor),
    **dict.fromkeys(("free", "free_count"), Tensor | None),
}
WRITTEN = ("k", "v", "free_count", *HELD)


def attend(
    tensors: Tensors, cache: Cache, settings: Settings, new: Addition | None = None,
    before: Before = None, layout: str | None = None,
) -> Result:  # fmt: skip
    """With `new`, append first. A `layout` stands for the signature of a cache's own tensors."""
    (store, reading), backend = cache, forced.backend
    if not is_watched():
        if layout is None:
            signed = tensors + store + (new or ())
        else:
            q, _, _, *options = tensors
            signed = (q, *options, store.counts, *((new.k, new.v) if new else ()))
        call = parse_variant, settings, backend, layout
        if plan := plans.find(_plan_call, (call, reading), signed, tensors, cache, new, call):
            return plan(tensors, store, new, before)  # type: ignore[no-any-return]
    variant = parse_variant(*settings)
    check_cached_call(tensors, variant, cache)
    if new is not None:
        append(tensors.k, tensors.v, (store, _for_append(reading)), new, before)
    out, lse = CACHED_ATTENTION(*tensors, *variant, *store, *reading, backend)
    return out, lse if variant.return_lse or reading.keeps_parts else None


def append(
    k: Tensor, v: Tensor, cache: Cache, new: Addition, before: Before = None,
    layout: str | None = None,
) -> None:  # fmt: skip
    (store, reading), backend = cache, forced.backend
    if not is_watched():
        signed = (k, v, *new, *store) if layout is None else (new.k, new.v, store.counts)
        call = backend, layout, True
        if plan := plans.find(_plan_append, (call, reading), signed, k, v, cache, new, *call):
            plan(k, v, store, new, before)
            return
    check_addition(k, v, cache, new)
    if before is not None:
        before(False)
    APPEND(k, v, new.k, new.v, new.free, new.free_count, *store, *reading, backend)


def screen(
    tensors: Tensors, cache: Cache, settings: Settings, given: Tensor, rows: Tensor | None
) -> Step:
    """A packed step's boundaries and rows. Its settings end with its longest sequence."""
    (store, _), backend = cache, forced.backend
    assert store.lengths is not None
    sizes = tensors.q.shape[2], settings[-1], store.lengths.shape[0]
    if not is_watched():
        signed = (*tensors, given, rows, store.lengths, store.overflowed)
        call = tensors, cache, settings, backend, (given, rows, *sizes)
        if plan := plans.find(_plan_screen, (settings, backend, cache[1]), signed, *call):
            return plan(given, rows)  # type: ignore[no-any-return]
    return screen_step(given, rows, *sizes)


def _plan_screen(
    _: plans.Keep, tensors: Tensors, cache: Cache, settings: Settings, backend: str | None,
    step: tuple[Any, ...],
) -> StepPlan:  # fmt: skip
    """By the back end that will attend."""
    (store, reading), row_count = cache, step[-1]
    screened = screen_step(*step).for_attention(store), reading
    problem = check_cached_call(tensors, parse_variant(*settings), screened)
    return backend_for(problem, backend).plan_step(problem, row_count)


def _plan_call(
    keep: plans.Keep, tensors: Tensors, cache: Cache, new: Addition | None, call: tuple[Any, ...]
) -> Plan:
    (parse, settings, backend, layout), (store, reading) = call, cache
    variant, is_direct = parse(*settings), parse is not Variant

    def plan_anew() -> Plan:
        problem = replace(
            check_cached_call(tensors, variant, cache), through_operator=not is_direct
        )
        return backend_for(problem, backend).plan(problem)

    if reading.capacity == tensors.k.shape[2] and not any(x.requires_grad for x in tensors.qkv):
        facts = _plan_call, backend, is_direct, reading._replace(capacity=0)
        attend = plans.of_family(keep, facts, plan_anew, variant, tensors, store=store)
    else:
        attend = plan_anew()
    if _raises(tensors.q, is_direct):
        attend = functools.partial(_attend_with_checks, attend, variant, reading)
    if new is None:
        return lambda tensors, store, *_: attend(tensors, store)
    written = store, _for_append(reading)
    write = _plan_append(keep, tensors.k, tensors.v, written, new, backend, layout, is_direct)

    def run(tensors: Tensors, store: Store, new: Addition, before: Before) -> Result:
        write(tensors.k, tensors.v, store, new, before)
        return attend(tensors, store)  # type: ignore[no-any-return]

    return run


def _plan_append(
    _: plans.Keep, k: Tensor, v: Tensor, cache: Cache, new: Addition, backend: str | None,
    layout: str | None, is_direct: bool,
) -> plans.AnyPlan:  # fmt: skip
    problem = check_addition(k, v, cache, new)
    plan, reading = backend_for(problem, backend).plan_append(problem, new), problem.reading
    # A cache that hands out its own pages has checked that it has room.
    checks_values = _raises(k, is_direct) and new.free is None

    def run(k: Tensor, v: Tensor, store: Store, new: Addition, before: Before) -> None:
        if layout is None:
            check_apart(("the cache's k", "the cache's v"), k, v)
        if before is not None:
            before(True)
        if checks_values and value_checks.is_readable(k):
            check_values(k, store, reading, new.k.shape[2])
        plan(k, v, store, new)

    return run


def _for_append(reading: Reading) -> Reading:
    return reading._replace(added=0, splits=0)


def _raises(x: Tensor, is_direct: bool) -> bool:
    """Whether numbers out of range raise. In a compiled program they give NaN on every device."""
    return DEBUG or (x.is_cpu and is_direct)


def _attend_with_checks(
    plan: Plan, variant: Variant, reading: Reading, tensors: Tensors, store: Store
) -> Result:
    value_checks.check_readable_cache(tensors, variant, store, reading)
    out, lse = plan(tensors, store)
    value_checks.check_for_nan(out, tensors, unread=("k", "v"))
    return out, lse


def unflatten_append(arguments: tuple[Any, ...]) -> tuple[Tensor, Tensor, Cache, Addition, Any]:
    k, v, new_k, new_v, free, free_count, *rest = arguments
    store, reading, backend = unflatten(rest, Store, Reading)
    return k, v, (store, reading), Addition(new_k, new_v, free, free_count), backend


def _in_turn(store: Store, plan: Callable[..., T], *arguments: Any) -> T:
    if store.overflowed is None or store.lengths is None:  # no `KVCache`
        return plan(*arguments)
    turns = turns_of(store.lengths)
    with turns.lock:
        turns.begin()
        return plan(*arguments)


def _cached_attention(*arguments: Any) -> tuple[Tensor, Tensor]:
    tensors, variant, *cache, backend = unflatten(arguments, Tensors, Variant, Store, Reading)
    (store, reading), call = cache, (Variant, variant, backend, None)
    given = tensors, (store, reading), None, call
    plan = plans.require(_plan_call, (call, reading), tensors + store, *given)
    return as_pair(_in_turn(store, plan, tensors, store))


def cached_attention_fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    tensors, variant, _, reading, _ = unflatten(arguments, Tensors, Variant, Store, Reading)
    q, lse = tensors.q, None
    if reading.keeps_parts:
        shape = (q.shape[0], reading.splits, q.shape[1], reading.v_dim + 2)
        lse = q.new_empty(shape, dtype=wide_dtype(q.dtype))
    elif variant.return_lse:
        lse = q.new_empty(lse_shape(q), dtype=wide_dtype(q.dtype))
    return as_pair((q.new_empty_strided(*output_layout(q, reading.v_dim)), lse))


def _append(*arguments: Any) -> None:
    k, v, cache, new, backend = unflatten_append(arguments)
    (store, reading), call = cache, (backend, None, False)
    plan = plans.require(
        _plan_append, (call, reading), (k, v, *new, *store), k, v, cache, new, *call
    )
    _in_turn(store, plan, k, v, store, new, None)


CACHED_ATTENTION = define(
    f"cached_attention({CALL}, {schema_of(Store, Reading)}, str? backend) -> (Tensor, Tensor)",
    _cached_attention,
    cached_attention_fake,
)
APPEND = define(
    f"append({schema_of(APPENDED, Store, Reading, mutated=WRITTEN)}, str? backend) -> ()",
    _append,
    lambda *arguments: None,
)
