"""Calls with users' functions. One lookup finds their trace and their plan together."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from heedful._backends.base import Result
from heedful._dispatch import plans
from heedful._dispatch.scope import forced
from heedful._mods import block_masks, guards, tape
from heedful._mods.block_masks import Blocks
from heedful._ops import attention_ops
from heedful._ops.library import is_watched
from heedful._spec.autocast import autocast
from heedful._spec.options import Settings, Tensors, Variant, with_mods

# The score function, the mask function, and a `BlockMask`'s blocks if the latter is its own.
Functions = tuple[Any, Any, Blocks | None]


def attention(
    tensors: Tensors, parse: Callable[..., Variant], settings: Settings, functions: Functions
) -> Result:
    """`attention_ops.attention`, for tensors and settings that lack the functions so far."""
    score_mod, mask_mod, blocks = functions
    seen: list[Tensor] = []
    key = None if is_watched() or tensors.q is None else guards.key_of((score_mod, mask_mod), seen)
    if key is not None:
        tensors, call = autocast(tensors), (parse, settings, forced.backend)
        given = call, key, blocks and blocks.form
        if plan := plans.find(_plan, given, (*tensors, *seen), tensors, call, functions, seen):
            return plan(tensors, functions, seen)  # type: ignore[no-any-return]
    return _trace_and_attend(tensors, parse, settings, functions)


def _trace_and_attend(
    tensors: Tensors, parse: Callable[..., Variant], settings: Settings, functions: Functions
) -> Result:
    mods = tape.trace(*_within_blocks(tensors, functions), tensors.q)
    tensors, settings = with_mods(tensors, settings, mods)
    return attention_ops.attention(tensors, parse, settings)


def _within_blocks(tensors: Tensors, functions: Functions) -> tuple[Any, Any]:
    score_mod, mask_mod, blocks = functions
    if blocks is not None:
        mask_mod = block_masks.as_function(blocks, mask_mod, tensors.q, tensors.k)
    return score_mod, mask_mod


def _plan(
    keep: plans.Keep, tensors: Tensors, call: tuple[Any, ...], functions: Functions,
    seen: list[Tensor],
) -> Callable[..., Result]:  # fmt: skip
    parse, settings, backend = call
    known = seen if functions[2] is None else [*seen, functions[2].kinds]
    mods, reads = tape.trace_reads(*_within_blocks(tensors, functions), tensors.q, known)
    if reads is None:
        return lambda tensors, functions, _: _trace_and_attend(tensors, parse, settings, functions)
    whole, own_settings = with_mods(tensors, settings, mods)
    plan = attention_ops.plan_call(keep, whole, (parse, own_settings, backend, False, False))
    tables, lookups = reads
    if tables is None and lookups is None:
        return lambda tensors, functions, seen: plan(tensors)

    def run(tensors: Tensors, functions: Functions, seen: list[Tensor]) -> Result:
        if (blocks := functions[2]) is not None:
            seen.append(blocks.flat)
        read = tables and tables(seen), lookups and lookups(seen)
        return plan(tuple.__new__(Tensors, tensors[:-2] + read))

    return run
