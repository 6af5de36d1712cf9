"""TMA descriptors for the Hopper kernels, made once per plan and bound to a tensor per call."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from heedful._runtime.shapes import axis_strides

VECTOR = 8  # 16-bit elements in the 16 bytes to which TMA aligns
PACKED_SPAN = 2**30
MOST_ENCODED = 1024  # for each tensor of a binary


def is_describable(x: Tensor) -> bool:
    strides = axis_strides(tuple(x.shape), x.stride())
    aligned = x.data_ptr() % 16 == 0 and all(stride % VECTOR == 0 for stride in strides)
    return aligned and x.stride(-1) == 1


def row_distance(x: Tensor) -> int:
    """From one row or page of a cache to the next, in tokens."""
    return 0 if len(x) == 1 else x.stride(0) // max(x.stride(2), 1)


def as_packed(x: Tensor) -> Tensor:
    """A cache's rows or pages as packed sequences, which start `row_distance` apart."""
    items, heads, slots, dim = x.shape
    tokens = (items - 1) * row_distance(x) + slots
    return x.as_strided((tokens, heads, dim), (x.stride(2), x.stride(1), 1))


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

        shape, strides = self._axes = _axes(x.shape, x.stride())
        block = [1] * (len(shape) - 2) + [rows, width]
        swizzle = min(width * x.itemsize, 128)
        layout = NVMMASharedLayout(swizzle, element_bitwidth=8 * x.itemsize, rank=len(shape))
        self._type = TensorDescriptor
        self._fields = vars(TensorDescriptor(x, shape, strides, block, layout)) | {"base": None}

    def resized(self, shape: Sequence[int], strides: Sequence[int]) -> "Descriptor":
        """For a tensor of the same rank and dtype, whose layout is known to be describable."""
        other = object.__new__(Descriptor)
        other._type, other._fields, other._axes = self._type, self._fields, _axes(shape, strides)
        return other

    def __call__(self, x: Any) -> Any:
        # The constructor would repeat its checks, which the plan's signature has settled.
        descriptor = object.__new__(self._type)
        descriptor.__dict__ = self._fields.copy()
        descriptor.base = x
        descriptor.shape, descriptor.strides = self._axes
        return descriptor


class GroupDescriptor(Descriptor):
    """Blocks of [tokens, heads, width] of packed sequences, so those two axes change places."""

    def __init__(self, x: Tensor, tokens: int, heads: int, width: int) -> None:
        super().__init__(x, tokens * heads, width)
        shape, strides = ([axes[n] for n in (0, 1, 3, 2, 4)] for axes in self._axes)
        self._axes = shape, strides
        self._fields["block_shape"] = [1, 1, tokens, heads, width]


def _axes(shape: Sequence[int], strides: Sequence[int]) -> tuple[list[int], list[int]]:
    """A descriptor's shape and strides, from its tensor's."""
    batch_stride, head_stride, token_stride = axis_strides(shape, strides)
    if len(shape) == 4:
        return list(shape), [batch_stride, head_stride, token_stride, 1]
    tokens, heads, dim = shape
    return (
        [PACKED_SPAN + 1, tokens + 1, heads, PACKED_SPAN, dim],
        [2**64 // PACKED_SPAN - token_stride, token_stride, head_stride, token_stride, 1],
    )


Descriptors = Sequence[Descriptor | None]  # of a kernel's first tensors; None for one that is None


def described(descriptors: Descriptors, tensors: Sequence[Any]) -> list[Any]:
    """A kernel's operands as Triton takes them."""
    pairs = itertools.zip_longest(descriptors, tensors)
    return [x if descriptor is None else descriptor(x) for descriptor, x in pairs]


def encoder_for(metadata: Any) -> Callable[[Descriptor, int], list[Any]]:
    """From a descriptor and an address to what stands for them in a launch.

    Triton encodes each descriptor at every launch, which takes a fifth of a call's host time. An
    encoding depends only on the address, and a model's tensors keep returning to the same few.
    """
    from triton.backends.nvidia.driver import make_tensordesc_arg

    unused = [None] * (make_tensordesc_arg.__code__.co_argcount - 2)  # newer releases take one

    @functools.lru_cache(MOST_ENCODED)
    def encode(descriptor: Descriptor, address: int) -> list[Any]:
        return make_tensordesc_arg(descriptor(_Address(address)), metadata, *unused)  # type: ignore[no-any-return]

    return encode


class _Address(int):
    data_ptr = int.__int__
