"""FlexAttention's `BlockMask` as a mask function, so that its block size need not be a tile's."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from heedful._mods.symbols import read_in_range
from heedful._mods.tape import make_lasting
from heedful._spec import torch_private as private

EMPTY, PARTIAL, FULL = 0, 1, 2
WHOLE = 1 << 30  # the block size of the mask that PyTorch makes where there is none

Function = Callable[..., Any]
Sort = Callable[[Any], Tensor]  # as `kinds_of`

_known: weakref.WeakKeyDictionary[Any, tuple[Any, Any, Function]] = weakref.WeakKeyDictionary()


def as_function(block_mask: Any, q: Tensor, k: Tensor, may_keep: bool, sort: Sort) -> Function:
    """As in the compiled FlexAttention, only partial blocks ask the mask's own function.

    With `may_keep`, what is worked out from the mask's lists serves until they change.
    """
    if not hasattr(block_mask, "kv_num_blocks"):
        raise TypeError(f"block_mask: expected a BlockMask, found {type(block_mask).__name__}")
    if not may_keep:
        return _as_function(block_mask, q, k, sort, False)
    lists = lists_of(block_mask)
    try:
        versions = [x if x is None else (id(x), x._version) for x in lists]
    except RuntimeError:  # inference tensors do not count their changes
        return _as_function(block_mask, q, k, sort, False)
    stream = private.current_stream(q.get_device()) if q.is_cuda else None
    state = (
        versions, block_mask.BLOCK_SIZE, block_mask.seq_lengths, block_mask.mask_mod, q.shape,
        k.shape, q.device, stream, torch.is_inference_mode_enabled(),
    )  # fmt: skip
    known = _known.get(block_mask)
    if known is None or known[0] != state:
        function = _as_function(block_mask, q, k, sort, True)
        known = _known[block_mask] = state, lists, function  # the lists keep their ids
    return known[2]


def _as_function(block_mask: Any, q: Tensor, k: Tensor, sort: Sort, lasts: bool) -> Function:
    own: Function = block_mask.mask_mod
    rows, keys = block_mask.BLOCK_SIZE
    if rows == keys == WHOLE:
        return own
    _check(block_mask, q, k)
    whole = sort(block_mask)
    by_item, by_head = bool(whole.shape[0] > 1), bool(whole.shape[1] > 1)
    kinds = whole[slice(None) if by_item else 0, slice(None) if by_head else 0]
    if lasts:
        make_lasting(kinds, whole.flatten())

    def keeps(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        planes = ((b,) if by_item else ()) + ((h,) if by_head else ())
        kind = read_in_range(kinds, (*planes, q_idx // rows, kv_idx // keys))
        return (kind == FULL) | ((kind == PARTIAL) & own(b, h, q_idx, kv_idx))

    return keeps


def _check(block_mask: Any, q: Tensor, k: Tensor) -> None:
    *planes, q_len, k_len = block_mask.shape
    if q_len != q.shape[2] or k_len != k.shape[2]:
        raise ValueError(
            f"block_mask: expected one made for {q.shape[2]} queries and {k.shape[2]} keys, "
            f"found one for {q_len} and {k_len}"
        )
    sizes = zip(planes[::-1], (q.shape[1], q.shape[0]), strict=False)
    if len(planes) > 2 or any(size != 1 and size != full for size, full in sizes):
        raise ValueError(
            f"block_mask: expected batch and heads that broadcast to {list(q.shape[:2])}, "
            f"found {planes}"
        )
    if block_mask.kv_indices.device != q.device:
        raise ValueError(
            f"block_mask: expected device {q.device}, found {block_mask.kv_indices.device}"
        )


def lists_of(block_mask: Any) -> tuple[Any, ...]:
    partial = block_mask.kv_num_blocks, block_mask.kv_indices
    return *partial, block_mask.full_kv_num_blocks, block_mask.full_kv_indices


def kinds_of(block_mask: Any) -> Tensor:
    """Of every block: `[batch, heads, rows, keys]`."""
    counts, indices, full_counts, full_indices = lists_of(block_mask)
    size = block_mask.BLOCK_SIZE[1]
    width = (block_mask.shape[-1] + size - 1) // size
    # The last column takes the entries that name no block.
    kinds: Tensor = indices.new_full((*indices.shape[:-1], width + 1), EMPTY, dtype=torch.int8)
    for kind, count, listed in ((PARTIAL, counts, indices), (FULL, full_counts, full_indices)):
        if count is not None:
            is_live = torch.arange(listed.shape[-1], device=listed.device) < count[..., None]
            is_live = is_live & (listed >= 0) & (listed < width)
            kinds = kinds.scatter(-1, torch.where(is_live, listed, width).long(), kind)
    return kinds[(None,) * (4 - kinds.dim())]
