"""Integer arithmetic on shapes. Triton's own helpers cost microseconds a call.

In an exported program a size may be a symbol, and a plan must then hold for all of its values.
So plans branch on sizes through `surely`, never take `len`, and have `smaller` and `larger`.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from heedful._spec import torch_private as private


def cdiv(total: int, size: int) -> int:
    return (total + size - 1) // size


def power_of_two_from(size: int, least: int) -> int:
    return max(least, 1 << (size - 1).bit_length())


def surely(condition: bool) -> bool:
    """Whether it holds for every value of its symbols."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # imports sympy

    return statically_known_true(condition)


def smaller(a: int, b: int) -> int:
    return torch.sym_min(a, b)  # type: ignore[return-value]


def larger(a: int, b: int) -> int:
    return torch.sym_max(a, b)  # type: ignore[return-value]


def is_symbol(size: Any) -> bool:
    return isinstance(size, torch.SymInt)


def is_traced(x: Tensor) -> bool:
    return isinstance(x, private.TRACED_TYPES)


def address_of(x: Tensor) -> int:
    """Good for alignment only. Compiled programs align their inputs and buffers."""
    return int(x.itemsize) * x.storage_offset() if is_traced(x) else x.data_ptr()  # type: ignore[return-value]


def alignment(most: int, *values: int) -> int:
    """The largest factor of `most`, a power of two, that surely divides all the values."""
    if not any(map(is_symbol, values)):
        return math.gcd(most, *values)
    while not all(surely(x % most == 0) for x in values):
        most //= 2
    return most


def axis_strides(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, int, int]:
    """Strides by (batch, head, token), with 0 for an axis that is absent or has one entry."""
    # Resizing a plan comes here often, and the usual answer takes no call.
    first = strides[0] if (one := shape[0] == 1) is False or not surely(one) else 0
    head = strides[1] if (one := shape[1] == 1) is False or not surely(one) else 0
    if len(shape) == 3:
        return 0, head, first
    return first, head, strides[2] if (one := shape[2] == 1) is False or not surely(one) else 0
