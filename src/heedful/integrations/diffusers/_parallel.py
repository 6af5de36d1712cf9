"""diffusers' context parallelism. Tensors are `[batch, tokens, heads, dim]`.

Ulysses trades a share of the tokens for a share of the heads. The ring gathers all keys, as
diffusers' own does, so one call sees them all and any mask applies.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# Each rank holds its text and then its image, so positions and heads are not the model's.
_SERVED = ("precision", "softcap", "invariant")
_TOKENS, _HEADS = 1, 2


def attend(
    native: Callable[..., Tensor], options: dict[str, Any], *, query: Tensor, key: Tensor,
    value: Tensor, attn_mask: Tensor | None, _parallel_config: Any, **call: Any,
) -> Tensor:  # fmt: skip
    for name in [*options, *["is_causal"] * bool(call.get("is_causal"))]:
        if name not in _SERVED:
            raise ValueError(f"{name}: expected none under diffusers' context parallelism")
    config = _parallel_config.context_parallel_config
    if config.ulysses_anything:  # it has no backward pass, so it stays within the module's call
        return native(query, key, value, attn_mask, _parallel_config=_parallel_config, **call)
    ring, ulysses = config._ring_mesh.get_group(), config._ulysses_mesh.get_group()
    for name, x in (("query", query), ("key", key)):
        if x.shape[_HEADS] % ulysses.size():
            raise ValueError(
                f"ulysses_degree: expected a divisor of the {name}'s {x.shape[_HEADS]} heads, "
                f"found {ulysses.size()}"
            )
    rows, keys = (_lengths(x, ring, ulysses, config.ring_anything) for x in (query, key))
    if attn_mask is not None:
        attn_mask = _mask_for(attn_mask, query, key, rows, keys, ring, ulysses)
    q, k, v = (_trade(x, _HEADS, _TOKENS, ulysses) for x in (query, key, value))
    k, v = (_gather(x, _TOKENS, keys, ring) for x in (k, v))
    return _trade(native(q, k, v, attn_mask, **call), _TOKENS, _HEADS, ulysses)


def _lengths(x: Tensor, ring: Any, ulysses: Any, may_differ: bool) -> list[int]:
    """The tokens that each rank of the ring has after the trade."""
    lengths = [x.shape[_TOKENS] * ulysses.size()] * ring.size()
    if not may_differ:
        return lengths
    return _Exchange.apply(torch.tensor(lengths, device=x.device), ring).tolist()  # type: ignore[no-any-return]


def _mask_for(
    mask: Tensor, q: Tensor, k: Tensor, rows: list[int], keys: list[int], ring: Any, ulysses: Any
) -> Tensor:
    """A side of the mask may cover this rank's tokens or all of them."""
    is_padding = mask.dim() == 2 and mask.shape[0] == q.shape[0]
    mask = mask[:, None, None] if is_padding else mask[(None,) * (4 - mask.dim())]
    _, heads, height, width = mask.shape
    if height == 1 and width == k.shape[_TOKENS]:
        mask = _gather(_gather(mask, 3, [width] * ulysses.size(), ulysses), 3, keys, ring)
    elif width not in (1, sum(keys)) or height not in (1, q.shape[_TOKENS], sum(rows)):
        raise ValueError(
            f"attn_mask: expected one row for this rank's {k.shape[_TOKENS]} keys, or rows for all "
            f"{sum(keys)}, found shape {list(mask.shape)}"
        )
    elif height == sum(rows):
        mask = mask.split(rows, 2)[ring.rank()]
    elif height > 1:
        mask = _gather(mask, 2, [height] * ulysses.size(), ulysses)
    return mask if heads == 1 else mask.chunk(ulysses.size(), 1)[ulysses.rank()]


def _trade(x: Tensor, split: int, joined: int, group: Any) -> Tensor:
    if group.size() == 1:
        return x
    shares = _Exchange.apply(x.unflatten(split, (group.size(), -1)).movedim(split, 0), group)
    return shares.movedim(0, joined).flatten(joined, joined + 1)  # type: ignore[no-any-return]


def _gather(x: Tensor, axis: int, lengths: list[int], group: Any) -> Tensor:
    """Each rank sends the same to all, so autograd sums the gradients that come back."""
    if group.size() == 1:
        return x
    if missing := max(lengths) - x.shape[axis]:
        x = torch.nn.functional.pad(x, (0, 0) * (x.dim() - 1 - axis) + (0, missing))
    shares = _Exchange.apply(x.expand(group.size(), *x.shape), group)
    return torch.cat([x.narrow(axis, 0, n) for x, n in zip(shares, lengths, strict=True)], axis)


class _Exchange(torch.autograd.Function):
    """Entry `r` of the first dimension goes to rank `r`, and is replaced by what that sends."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return _all_to_all(x, group)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Any:
        return _all_to_all(d_out, ctx.group), None


def _all_to_all(x: Tensor, group: Any) -> Tensor:
    received = torch.empty_like(x, memory_format=torch.contiguous_format)
    dist.all_to_all_single(received, x.contiguous(), group=group)
    return received
