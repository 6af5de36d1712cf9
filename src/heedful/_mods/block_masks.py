"""FlexAttention's `BlockMask` as a mask function, so that its block size need not be a tile's."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from heedful._spec import torch_private as private

EMPTY, PARTIAL, FULL = 0, 1, 2
WHOLE = 1 << 30  # the block size of the mask that PyTorch makes where there is none

Function = Callable[..., Any]
Sort = Callable[[Any], Tensor]  # as `kinds_of`


class Form(NamedTuple):
    sizes: tuple[int, int]  # of a block
    shape: tuple[int, ...]  # of the mask
    counts: tuple[int, ...]  # of the blocks, by `[batch, heads, rows, keys]`
    device: torch.device


class Blocks(NamedTuple):
    kinds: Tensor  # without a batch or heads of one
    flat: Tensor
    form: Form


_known: weakref.WeakKeyDictionary[Any, tuple[Any, Any, Blocks | None]] = weakref.WeakKeyDictionary()


def blocks_of(block_mask: Any, sort: Sort) -> Blocks | None:
    """None if its function decides everywhere."""
    rows, keys = block_mask.BLOCK_SIZE
    if rows == keys == WHOLE:
        return None
    whole = sort(block_mask)
    items, heads = (slice(None) if size > 1 else 0 for size in whole.shape[:2])
    form = Form((rows, keys), tuple(block_mask.shape), tuple(whole.shape), whole.device)
    return Blocks(whole[items, heads], whole.flatten(), form)


def kept_blocks_of(block_mask: Any, sort: Sort) -> Blocks | None:
    """They serve until the mask's lists change."""
    lists = counts, indices, full_counts, full_indices = lists_of(block_mask)
    try:
        versions: tuple[int, ...] = counts._version, indices._version
        if full_counts is not None:
            versions += full_counts._version, full_indices._version
    except RuntimeError:  # inference tensors do not count their changes
        return blocks_of(block_mask, sort)
    stream = private.current_stream(device) if (device := counts.get_device()) >= 0 else None
    ids = id(counts), id(indices), id(full_counts), id(full_indices)
    state = versions, ids, block_mask.BLOCK_SIZE, block_mask.seq_lengths, stream
    known = _known.get(block_mask)
    if known is None or known[0] != state:
        with torch.inference_mode(False):  # a later call may save them for its backward pass
            blocks = blocks_of(block_mask, sort)
        if blocks is not None:
            blocks.flat.heedful_lasts = True  # type: ignore[attr-defined]
        known = _known[block_mask] = state, lists, blocks  # the lists keep their ids
    return known[2]


def is_lasting(lookups: Tensor) -> bool:
    """Whether they are kept kinds. Those never change, so what follows from them may be kept."""
    return hasattr(lookups, "heedful_lasts")


def as_function(blocks: Blocks, own: Function, q: Tensor, k: Tensor) -> Function:
    """As in the compiled FlexAttention, only partial blocks ask the mask's own function."""
    kinds, _, form = blocks
    _check(form, q, k)
    (rows, keys), by_item, by_head = form.sizes, bool(form.counts[0] > 1), bool(form.counts[1] > 1)

    def keeps(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        planes = ((b,) if by_item else ()) + ((h,) if by_head else ())
        kind = q_idx.tape.index(kinds, (*planes, q_idx // rows, kv_idx // keys), True)
        return (kind == FULL) | ((kind == PARTIAL) & own(b, h, q_idx, kv_idx))

    return keeps


def _check(form: Form, q: Tensor, k: Tensor) -> None:
    *planes, q_len, k_len = form.shape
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
    if form.device != q.device:
        raise ValueError(f"block_mask: expected device {q.device}, found {form.device}")


def lists_of(block_mask: Any) -> tuple[Any, ...]:
    mask = block_mask
    return mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices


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
