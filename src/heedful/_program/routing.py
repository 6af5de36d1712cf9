"""The way of one call of PyTorch's attention: to us, or on to PyTorch."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from heedful._api import sdpa, subclasses
from heedful._program import listening, verdicts
from heedful._spec import torch_private as private

_MATH, _EFFICIENT = SDPBackend.MATH.value, SDPBackend.EFFICIENT_ATTENTION.value


def serve(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, dropout_p: float = 0.0,
    is_causal: bool = False, scale: float | None = None, enable_gqa: bool = False,
    *, pytorchs: Callable[..., Tensor] = private.pytorchs_sdpa,
) -> Tensor:  # fmt: skip
    call = query, key, value, attn_mask, dropout_p, is_causal
    is_plain = type(query) is type(key) is type(value) is Tensor and not query.is_nested
    is_plain = is_plain and (attn_mask is None or type(attn_mask) is Tensor or _is_bias(attn_mask))
    # A traced program may be meant for another process, so it keeps PyTorch's operator.
    if private.is_recording() if is_plain else is_traced(*call[:4]):
        return pytorchs(*call, scale=scale, enable_gqa=enable_gqa)
    reason = verdicts.why_not_now(dropout_p)
    if reason is None and not is_plain:
        reason = subclasses.why_not(*call)
    if reason is None and min(query.dim(), value.dim()) < 2:
        reason = "its tensors have fewer than two dimensions"
    if (reason := reason or verdicts.why_not_here(query, value)) is None:
        try:
            if is_plain:
                return _attend(*call, scale, enable_gqa)
            if query.is_nested:
                precision = verdicts.precision_for(query, key, value, None, dropout_p)
                return subclasses.attend_jagged(*call[:3], dropout_p, is_causal, scale, precision)
            return subclasses.attend(_attend, *call, scale, enable_gqa)
        except (TypeError, ValueError) as refusal:  # PyTorch has its own answer, or its own error
            reason = f"heedful refuses {refusal}"
    theirs = functools.partial(pytorchs, *call, scale=scale, enable_gqa=enable_gqa)
    return listening.leave_to_pytorch(reason, query, key, theirs)


def in_front_of(pytorchs: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For a function that a subclass has in place of PyTorch's operator."""

    @functools.wraps(pytorchs)
    def stand_in(*arguments: Any, **options: Any) -> Tensor:
        if torch.compiler.is_compiling():
            return pytorchs(*arguments, **options)
        return serve(*arguments, **options, pytorchs=pytorchs)

    return stand_in


def is_traced(*tensors: Any) -> bool:
    return private.is_recording() or any(isinstance(x, private.TRACED_TYPES) for x in tensors)


def _is_bias(mask: Any) -> bool:
    return type(mask).__name__ == "CausalBias"


def _attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Any, dropout: float, causal: bool, scale: float | None,
    grouped: bool,
) -> Tensor:  # fmt: skip
    """The output lies in memory as PyTorch's would, since the program may view it."""
    dense_mask = mask if type(mask) is Tensor else None
    choice = private.sdpa_choice(
        q, k, v, dense_mask, dropout, causal, scale=scale, enable_gqa=grouped
    )
    precision = verdicts.precision_for(q, k, v, dense_mask, dropout)
    tokens_first = choice == _EFFICIENT
    out = sdpa.attend(q, k, v, mask, dropout, causal, scale, grouped, precision, tokens_first)
    if choice == _MATH:
        return out.contiguous()
    if out.dim() == 3:
        return in_order(out, (1, 0, 2) if tokens_first else q.dim_order())
    if tokens_first:
        return out if out.stride(1) < out.stride(2) else in_order(out, (0, 2, 1, 3))
    items, heads, tokens, _ = q.stride()
    return in_order(out, q.dim_order()) if items < heads or items < tokens else out


def in_order(x: Tensor, order: tuple[int, ...]) -> Tensor:
    """With its dimensions in this order in memory, outermost first."""
    return x.permute(order).contiguous().permute([order.index(n) for n in range(len(order))])
