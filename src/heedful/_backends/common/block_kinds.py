"""`_mods.block_masks.kinds_of` in one launch, where PyTorch's operations take fifteen."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from heedful._mods import block_masks
from heedful._runtime import gpu
from heedful._runtime.launcher import Kernel, Launch, Operand
from heedful._runtime.shapes import cdiv

_LIST = Operand((torch.int32,), (1, 2, 3, 4), contiguous=True, optional=True)


def kinds_of(block_mask: Any) -> Tensor:
    counts, indices, full_counts, full_indices = lists = block_masks.lists_of(block_mask)
    if not _suits(*lists):
        return block_masks.kinds_of(block_mask)
    shape, width = counts.shape, cdiv(block_mask.shape[-1], block_mask.BLOCK_SIZE[1])
    kinds: Tensor = counts.new_empty((*[1] * (3 - len(shape)), *shape, width), dtype=torch.int8)
    lengths = indices.shape[-1], None if full_counts is None else full_indices.shape[-1]
    launch = _launch(counts.device, math.prod(shape), width, *lengths)
    launch(kinds, *(x if x is None else x.contiguous() for x in lists))
    return kinds


def _suits(counts: Tensor, indices: Tensor, full_counts: Any, full_indices: Any) -> bool:
    pairs = [(counts, indices)] + [(full_counts, full_indices)] * (full_counts is not None)
    return (
        gpu.describe(counts.device) is not None
        and gpu.has_triton()
        and 1 <= counts.dim() <= 3
        and 0 < counts.numel() < 2**31
        and (full_counts is None) == (full_indices is None)
        and all(x.shape == y.shape[:-1] == counts.shape for x, y in pairs)
        and all(
            type(x) is Tensor and x.dtype == torch.int32 and x.device == counts.device
            for pair in pairs
            for x in pair
        )
    )


@functools.lru_cache(256)
def _launch(device: torch.device, rows: int, width: int, listed: int, full: int | None) -> Launch:
    from heedful._backends.common.kernels.block_kinds import sort_blocks

    lists = dict.fromkeys(("counts", "indices", "full_counts", "full_indices"), _LIST)
    kernel = Kernel(sort_blocks, {"kinds": Operand((torch.int8,), (4,)), **lists})
    scalars = {"width": width, "listed": listed, "full_listed": full}
    return Launch(kernel, device, rows, scalars, {"num_warps": 4})
