"""TMA descriptors for the Hopper kernels, made once per plan and bound to a tensor per call."""

import copy
import functools
import inspect
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from heedful._runtime.shapes import axis_strides

VECTOR = 8  # 16-bit elements in the 16 bytes to which TMA aligns
PACKED_SPAN = 2**30
MOST_ENCODED = 4096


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

        shape, strides = self._axes = _axes(x.shape, x.stride())
        block = [1] * (len(shape) - 2) + [rows, width]
        layout = NVMMASharedLayout(128, element_bitwidth=8 * x.itemsize, rank=len(shape))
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


def described(descriptors: Sequence[Descriptor], tensors: Sequence[Any]) -> list[Any]:
    """A kernel's operands as Triton takes them. Those with descriptors come first."""
    return [*map(Descriptor.__call__, descriptors, tensors), *tensors[len(descriptors) :]]


def addresses(tensors: Sequence[Any]) -> list[Any]:
    """What a launch is given in place of tensors, which `Launch` has checked already.

    Triton would ask the driver about each tensor's memory. That takes time, and fails for memory
    that `cudaMallocAsync` hands out while a graph is captured.
    """
    return [
        x if x is None else tuple(addresses(x)) if isinstance(x, tuple) else x.data_ptr()
        for x in tensors
    ]


def described_addresses(descriptors: Sequence[Descriptor], tensors: Sequence[Any]) -> list[Any]:
    count = len(descriptors)
    return described(descriptors, [*tensors[:count], *addresses(tensors[count:])])


def launcher_of(
    binary: Any, descriptors: Sequence[Descriptor]
) -> tuple[Callable[..., None], Callable[[Sequence[Any]], list[Any]]]:
    """A loaded kernel's entry, and the function that makes its operands.

    Triton encodes each descriptor at every launch, which takes a fifth of a call's host time. An
    encoding depends only on the address, and a model's tensors keep returning to the same few. So
    encodings are kept, and go to the launcher that lies behind Triton's encoding.
    """
    if not descriptors:
        return binary.run, addresses
    encoding = binary.run.launch
    inner = inspect.getclosurevars(encoding).nonlocals if inspect.isfunction(encoding) else {}
    if "launcher" not in inner:  # a Triton that is built otherwise
        return binary.run, functools.partial(described_addresses, descriptors)
    entry = copy.copy(binary.run)
    entry.launch = inner["launcher"]
    forms = zip(descriptors, binary.metadata.tensordesc_meta, strict=True)
    encoders, count = [functools.partial(_encode, *form) for form in forms], len(descriptors)

    def operands(tensors: Sequence[Any]) -> list[Any]:
        flat: list[Any] = []
        for place, encoder in enumerate(encoders):
            flat += _encoded(encoder, tensors[place].data_ptr())
        flat += addresses(tensors[count:])
        return flat

    return entry, operands


@functools.lru_cache(MOST_ENCODED)
def _encoded(encoder: Callable[[int], list[Any]], address: int) -> list[Any]:
    return encoder(address)


def _encode(descriptor: Descriptor, metadata: Any, address: int) -> list[Any]:
    from triton.backends.nvidia.driver import make_tensordesc_arg

    unused = [None] * (make_tensordesc_arg.__code__.co_argcount - 2)  # newer releases take one
    bound = descriptor(SimpleNamespace(data_ptr=lambda: address))
    return list(make_tensordesc_arg(bound, metadata, *unused))
