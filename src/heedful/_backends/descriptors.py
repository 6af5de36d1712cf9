"""TMA descriptors for the Hopper kernels, made once per plan and bound to a tensor per call."""

from typing import Any

from torch import Tensor

from heedful._backends.shapes import axis_strides

VECTOR = 8  # 16-bit elements in the 16 bytes to which TMA aligns
PACKED_SPAN = 2**30


def is_describable(x: Tensor) -> bool:
    strides = axis_strides(tuple(x.shape), x.stride())
    aligned = x.data_ptr() % 16 == 0 and all(stride % VECTOR == 0 for stride in strides)
    return aligned and x.stride(-1) == 1


class Descriptor:
    """Reads blocks of [rows, width] from one head. Whatever lies out of bounds reads as zero.

    Packed sequences end wherever the device says, so their descriptor is built to put that end at
    the bound of an axis: token t of a sequence is row PACKED_SPAN - length + t. A second axis
    with the same stride adds start + length. A third, always at PACKED_SPAN, takes PACKED_SPAN
    rows off again, since addresses wrap round at 2 ** 64.
    """

    def __init__(self, x: Tensor, rows: int, width: int) -> None:
        from triton.experimental.gluon.language import NVMMASharedLayout
        from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

        shape = list(x.shape)
        batch_stride, head_stride, token_stride = axis_strides(tuple(shape), x.stride())
        strides = [batch_stride, head_stride, token_stride, 1]
        if len(shape) == 3:
            tokens, heads, dim = shape
            shape = [PACKED_SPAN + 1, tokens + 1, heads, PACKED_SPAN, dim]
            strides = [2**64 // PACKED_SPAN - token_stride, token_stride, *strides[1:]]
        block = [1] * (len(shape) - 2) + [rows, width]
        layout = NVMMASharedLayout(128, element_bitwidth=8 * x.itemsize, rank=len(shape))
        self._type = TensorDescriptor
        self._fields = vars(TensorDescriptor(x, shape, strides, block, layout)) | {"base": None}

    def __call__(self, x: Tensor) -> Any:
        # The constructor would repeat its checks, which the plan's signature has settled.
        descriptor = object.__new__(self._type)
        descriptor.__dict__ = self._fields.copy()
        descriptor.base = x
        return descriptor
