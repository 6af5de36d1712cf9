"""The strides of a backward kernel that reads all the inputs and gives all their gradients."""

from typing import NamedTuple

from heedful._backends.common.records import Strides


class GradientStrides(NamedTuple):
    q: Strides
    k: Strides
    v: Strides
    d_out: Strides
    d_q: Strides
    d_k: Strides
    d_v: Strides
    out: Strides | None = None
