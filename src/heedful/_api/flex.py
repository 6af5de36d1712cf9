"""The drop-in for `torch.nn.attention.flex_attention.flex_attention`."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from heedful._backends.common import block_kinds
from heedful._dispatch.scope import forced
from heedful._mods import block_masks
from heedful._mods.tape import trace
from heedful._ops import attention_ops
from heedful._ops.library import is_watched
from heedful._spec import torch_private as private
from heedful._spec.options import Variant, flag, parse_own_variant, split_options, tensor

# The log-sum-exp of scores times this is their maximum times this, to within float32's rounding.
SHARPNESS = 2.0**40

Function = Callable[..., Any]


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Function | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: Any = None,
) -> Any:
    """PyTorch's function of this name, with its meaning: `q_idx` counts the queries from 0.

    It is fused without `torch.compile`, and has gradients on the CPU too. `kernel_options` only
    tune PyTorch's kernels, and have no effect.
    """
    for name, x in (("query", query), ("key", key), ("value", value)):
        if tensor(name, x).dim() != 4:
            raise ValueError(
                f"{name}: expected [batch, heads, length, dim], found shape {list(x.shape)}"
            )
    if not flag("enable_gqa", enable_gqa) and query.shape[1] != key.shape[1]:
        raise ValueError(
            f"key: expected the query's {query.shape[1]} heads, or enable_gqa=True, "
            f"found {key.shape[1]}"
        )
    if flag("return_lse", return_lse) and return_aux is not None:
        raise ValueError("return_lse: expected False with return_aux, found True")
    key, value = (_beside(query, x) for x in (key, value))
    mask_mod = None
    if block_mask is not None:
        watched = is_watched()
        is_replayed = watched or (query.is_cuda and private.is_capturing())
        in_torch = watched or forced.backend == "torch" or query.dtype == torch.float64
        sort = block_masks.kinds_of if in_torch else block_kinds.kinds_of
        mask_mod = block_masks.as_function(block_mask, query, key, not is_replayed, sort)

    def attend(score_mod: Any, return_lse: bool) -> tuple[Tensor, Any]:
        mods = None if score_mod is None and mask_mod is None else trace(score_mod, mask_mod, query)
        call = split_options(query, key, value, scale=scale, return_lse=return_lse, mods=mods)
        return attention_ops.attention(call[0], _parse_variant, call[1])

    out, lse = attend(score_mod, return_lse or (return_aux is not None and bool(return_aux.lse)))
    if return_aux is None:
        return (out, lse) if return_lse else out
    from torch.nn.attention.flex_attention import AuxOutput

    def sharpened(score: Any, *places: Any) -> Any:
        return (score if score_mod is None else score_mod(score, *places)) * SHARPNESS

    max_scores = None
    if return_aux.max_scores:
        with torch.no_grad():
            max_scores = attend(sharpened, True)[1] / SHARPNESS
    return out, AuxOutput(lse=lse, max_scores=max_scores)


def _beside(query: Tensor, x: Tensor) -> Tensor:
    """Keys and values may be in 8-bit floats, and one batch item of them may serve all queries."""
    if x.dtype != query.dtype and x.is_floating_point() and x.element_size() == 1:
        x = x.to(query.dtype)
    return x.expand(query.shape[0], -1, -1, -1) if x.shape[0] == 1 != query.shape[0] else x


def _parse_variant(*settings: Any) -> Variant:
    return parse_own_variant(*settings)._replace(top_left=True)
