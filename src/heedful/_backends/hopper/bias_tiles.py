"""The host's half of `kernels.mask_feed`: a 16-bit additive mask as TMA reads it."""

import functools

import torch
from torch import Tensor

from heedful._backends.common.layouts import launch_options
from heedful._backends.common.mask_summary import MASK, MaskView, is_key_mask
from heedful._backends.common.records import MaskSizes
from heedful._runtime.descriptors import VECTOR, Descriptor, is_describable
from heedful._runtime.launcher import Kernel, Launch, Operand
from heedful._runtime.memory import empty
from heedful._runtime.shapes import axis_strides, cdiv
from heedful._spec.masks import compact_mask
from heedful._spec.options import Tensors
from heedful._spec.problem import Problem

DTYPES = (torch.float16, torch.bfloat16)
OPERAND = Operand(DTYPES, (4,), alignment=16, optional=True)
MOST_DIM = 128  # wider heads leave no shared memory
MOST_COPIED = 2**27  # entries
COPIED_VECTORS = 512  # of a program


def suits(problem: Problem) -> bool:
    mask = problem.tensors.mask
    if mask is None or mask.dtype not in DTYPES or problem.packed or problem.cache is not None:
        return False
    mask = compact_mask(mask)
    if mask.shape[2:] != (problem.q_len, problem.k_len) or is_key_mask(problem):
        return False
    is_readable = is_describable(mask) or mask.numel() <= MOST_COPIED
    return is_readable and max(problem.dim, problem.v_dim) <= MOST_DIM


class BiasTiles:
    """A mask whose rows do not start at multiples of 16 bytes is copied to rows that do."""

    def __init__(self, problem: Problem, rows: int, keys: int) -> None:
        assert problem.tensors.mask is not None
        mask, self._view = compact_mask(problem.tensors.mask), MaskView(problem)
        batch, heads, height, length = shape = self._view.shape
        self._strides = None
        if not is_describable(mask):
            width = cdiv(length, VECTOR) * VECTOR
            self._strides = heads * height * width, height * width, width, 1
            programs = batch * heads * cdiv(height * width, COPIED_VECTORS * VECTOR)
            arguments = {"sizes": MaskSizes(heads, height, length), "strides": self._view.strides}
            self._pad = Launch(
                _kernel(), problem.device, programs, arguments | {"VECTORS": COPIED_VECTORS},
                launch_options(problem, 4),
            )  # fmt: skip
        strides = *axis_strides(shape, self._strides or mask.stride()), 1
        scores = problem.batch, problem.heads, height, length
        like = torch.empty((1, 1, 1, VECTOR), dtype=mask.dtype, device="meta")
        self.descriptor = Descriptor(like, rows, keys).resized(scores, strides)

    def of(self, tensors: Tensors) -> Tensor:
        assert tensors.mask is not None
        mask = self._view.of(tensors.mask)
        if self._strides is None:
            return mask
        padded = empty(mask, mask.dtype, (len(mask) * self._strides[0],))
        self._pad(mask, padded)
        return padded.as_strided(mask.shape, self._strides)


@functools.cache
def _kernel() -> Kernel:
    from heedful._backends.hopper.kernels.padding import pad_rows

    return Kernel(pad_rows, {"mask": MASK, "padded": Operand(DTYPES, (1,), alignment=16)})
