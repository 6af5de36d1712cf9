"""The drop-in for `torch.nn.attention.flex_attention.flex_attention`."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from heedful._backends.common import block_kinds
from heedful._dispatch.scope import forced
from heedful._mods import block_masks
from heedful._mods.block_masks import Blocks
from heedful._ops import attention_ops, function_calls
from heedful._ops.function_calls import Functions
from heedful._ops.library import is_watched
from heedful._spec import torch_private as private
from heedful._spec.options import Settings, Tensors, Variant, flag, parse_own_variant, tensor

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
    if not (
        type(query) is type(key) is type(value) is Tensor
        and type(enable_gqa) is type(return_lse) is bool
        and (scale is None or type(scale) is float)
        and not (query.is_nested or key.is_nested or value.is_nested)
        and len(shape := query.shape) == len(keys := key.shape) == len(values := value.shape) == 4
        and (enable_gqa or shape[1] == keys[1])
        and shape[0] == keys[0] == values[0]
        and query.dtype is key.dtype is value.dtype
    ):
        _check(query, key, value, scale, enable_gqa, return_lse)
        key, value = (_beside(query, x) for x in (key, value))
    if return_lse and return_aux is not None:
        raise ValueError("return_lse: expected False with return_aux, found True")
    mask_mod, blocks = (None, None) if block_mask is None else _take_apart(block_mask, query)
    with_lse = return_lse or (return_aux is not None and bool(return_aux.lse))
    out, lse = _attend(query, key, value, scale, with_lse, (score_mod, mask_mod, blocks))
    if return_aux is None:
        return (out, lse) if return_lse else out
    from torch.nn.attention.flex_attention import AuxOutput

    def sharpened(score: Any, *places: Any) -> Any:
        return (score if score_mod is None else score_mod(score, *places)) * SHARPNESS

    max_scores = None
    if return_aux.max_scores:
        with torch.no_grad():
            functions = sharpened, mask_mod, blocks
            max_scores = _attend(query, key, value, scale, True, functions)[1] / SHARPNESS
    return out, AuxOutput(lse=lse, max_scores=max_scores)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, scale: Any, return_lse: bool, functions: Functions
) -> tuple[Tensor, Any]:
    tensors, settings = Tensors(q, k, v), (scale, return_lse, ())
    if functions[0] is None and functions[1] is None:
        return attention_ops.attention(tensors, _parse_variant, settings)
    return function_calls.attention(tensors, _parse_variant, settings, functions)


def _take_apart(block_mask: Any, query: Tensor) -> tuple[Function, Blocks | None]:
    if not hasattr(block_mask, "kv_num_blocks"):
        raise TypeError(f"block_mask: expected a BlockMask, found {type(block_mask).__name__}")
    if is_watched():
        return block_mask.mask_mod, block_masks.blocks_of(block_mask, block_masks.kinds_of)
    sort = block_masks.kinds_of if query.dtype is torch.float64 else _sort
    if query.is_cuda and private.is_capturing():
        return block_mask.mask_mod, block_masks.blocks_of(block_mask, sort)
    return block_mask.mask_mod, block_masks.kept_blocks_of(block_mask, sort)


def _sort(block_mask: Any) -> Tensor:
    sort = block_masks.kinds_of if forced.backend == "torch" else block_kinds.kinds_of
    return sort(block_mask)


def _check(query: Any, key: Any, value: Any, scale: Any, enable_gqa: Any, return_lse: Any) -> None:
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
    _parse_variant(scale, flag("return_lse", return_lse), ())


def _beside(query: Tensor, x: Tensor) -> Tensor:
    """Keys and values may be in 8-bit floats, and one batch item of them may serve all queries."""
    if x.dtype != query.dtype and x.is_floating_point() and x.element_size() == 1:
        x = x.to(query.dtype)
    return x.expand(query.shape[0], -1, -1, -1) if x.shape[0] == 1 != query.shape[0] else x


def _parse_variant(scale: Any, return_lse: bool, rare: Settings) -> Variant:
    settings = False, None, None, False, None, scale, 0.0, return_lse, rare
    return parse_own_variant(*settings)._replace(top_left=True)
