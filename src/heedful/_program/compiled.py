"""PyTorch's attention under `torch.compile`.

The choice is made while Dynamo traces, and not in the dispatcher below it. So it is guarded, and
the graph says whose attention it has, which keeps the two apart in the compiler's caches on disk.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from heedful._api import sdpa, subclasses
from heedful._dispatch import patch
from heedful._dispatch.scope import forced
from heedful._program import routing, verdicts
from heedful._spec import torch_private as private
from heedful._spec.autocast import autocast
from heedful._spec.options import Tensors

# The constants that `_attend` takes: the precision, the output's order, and whether it is sharded.
Way = tuple[str | None, tuple[int, ...], bool]


def _handle_sdpa(call: private.DynamoCall) -> Any:
    if torch.compiler.is_exporting() or not call.ask(_is_ours)[0]:
        return None
    try:
        way = call.rehearse(_find_way)
    except (TypeError, ValueError, RuntimeError):  # PyTorch has its own answer, or its own error
        return None
    return None if way is None else call.trace(_attend, *way)


def _handle_multi_head(call: private.DynamoCall) -> Any:
    """Dynamo would put this function into its graph whole, with PyTorch's attention inside."""
    if torch.compiler.is_exporting() or not call.ask(_holds):
        return None
    return call.trace(_MULTI_HEAD)


def _holds(*_: Any, **__: Any) -> bool:
    return patch.holds()


def _is_ours(
    query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: float = 0.0,
    *_: Any, **__: Any,
) -> tuple[bool, str | None, str | None]:  # fmt: skip
    """The other results are there to be guarded, since `_find_way` depends on them."""
    if verdicts.why_not_now(dropout_p) is not None:
        return False, None, None
    return True, patch.state.precision, forced.backend


def _find_way(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, dropout_p: float = 0.0,
    is_causal: bool = False, *, scale: float | None = None, enable_gqa: bool = False,
) -> Way | None:  # fmt: skip
    tensors: list[Any] = [query, key, value, attn_mask]
    is_sharded = subclasses.is_distributed(query)
    if (
        is_sharded
        and subclasses.why_not(query, key, value, attn_mask, dropout_p, is_causal) is None
    ):
        tensors = [x if x is None else x.to_local() for x in tensors]
    if any(x is not None and subclasses.is_special(x) for x in tensors):
        return None
    q, k, v, mask, *_ = autocast(Tensors(*tensors))
    if verdicts.why_not_here(q, v) is not None:
        return None
    settings = dropout_p, is_causal
    theirs = private.pytorchs_sdpa(q, k, v, mask, *settings, scale=scale, enable_gqa=enable_gqa)
    precision = verdicts.precision_for(q, k, v, mask, dropout_p)
    sdpa.attend(q, k, v, mask, *settings, scale, enable_gqa, precision)
    return precision, tuple(theirs.dim_order()), is_sharded


def _attend(
    precision: str | None, order: tuple[int, ...], is_sharded: bool, query: Tensor, key: Tensor,
    value: Tensor, attn_mask: Any = None, dropout_p: float = 0.0, is_causal: bool = False, *,
    scale: float | None = None, enable_gqa: bool = False,
) -> Tensor:  # fmt: skip
    def dense(*tensors: Any) -> Tensor:
        q, k, v, mask = tensors
        out = sdpa.attend(q, k, v, mask, dropout_p, is_causal, scale, enable_gqa, precision)
        return routing.in_order(out, order)

    given = query, key, value, attn_mask
    return subclasses.attend_sharded(dense, *given) if is_sharded else dense(*given)


_MULTI_HEAD = torch.nn.functional.multi_head_attention_forward
HANDLERS: dict[Any, Callable[[private.DynamoCall], Any]] = {
    private.SDPA: _handle_sdpa,
    _MULTI_HEAD: _handle_multi_head,
}
