"""Masks and document ids in the forms that back ends read."""

import torch
from torch import Tensor

from heedful._spec import torch_private as private


def compact_mask(mask: Tensor) -> Tensor:
    """A 4-D view in which every broadcast dimension has size 1, also after `expand`."""
    if mask.dim() < 4:
        mask = mask[(None,) * (4 - mask.dim())]
    for axis, stride in enumerate(mask.stride()):
        if stride == 0 and mask.shape[axis] > 1 and not mask.requires_grad:
            mask = mask.narrow(axis, 0, 1)
    return mask


def cast_mask(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """An additive mask in another dtype. Only minus infinity hides a key, so none may arise."""
    if mask.dtype != torch.float64 or dtype == torch.float64:
        return mask.to(dtype)
    largest, fixed = torch.finfo(dtype).max, mask.detach()
    rounded = fixed.to(dtype)
    saturated = torch.where(fixed.isinf(), rounded, rounded.clamp(-largest, largest))
    if not mask.requires_grad and not private.is_forward_mode():
        return saturated
    return saturated + (mask - fixed).nan_to_num(0).to(dtype)  # zeros that carry the gradient


def document_bounds(documents: Tensor) -> tuple[Tensor, Tensor]:
    """For each token, where its run of equal ids starts and stops, as int32."""
    runs = (documents != documents.roll(1, -1)).cumsum(-1, dtype=torch.int32).contiguous()
    return (
        torch.searchsorted(runs, runs, out_int32=True),
        torch.searchsorted(runs, runs, out_int32=True, right=True),
    )


def depths_in(tree: Tensor) -> Tensor:
    """`[batch, tokens]`: how many of the earlier tokens each one sees."""
    return tree.tril(-1).sum(2)
