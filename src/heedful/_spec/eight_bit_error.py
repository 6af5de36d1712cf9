"""The error rule of 8-bit products. It shares no code with the rounding that it judges.

The error is the norm of the difference from float64, over the norm of the truth. It may reach the
precision's bar, or twice what it is when the inputs are rounded plainly, whichever is more.
"""

import math

import torch
from torch import Tensor

BARS = {"int8": 0.015, "fp8": 0.04}


def round_plainly(q: Tensor, k: Tensor, v: Tensor, precision: str) -> tuple[Tensor, Tensor, Tensor]:
    """In float64, after rounding with one scale for each token. Any layout with the dims last."""
    return _as_int8(q), _as_int8(k), _as_e4m3(v) if precision == "fp8" else v.double()


def error_and_limit(
    result: Tensor, truth: Tensor, plain: Tensor, precision: str
) -> tuple[float, float]:
    """`truth` is the reference on the inputs, and `plain` the reference on `round_plainly`'s."""
    plain_error = relative_error(plain.where(plain.isfinite(), truth), truth)
    return relative_error(result, truth), max(BARS[precision], 2 * plain_error)


def relative_error(result: Tensor, truth: Tensor) -> float:
    """Infinite unless the two are finite in the same places."""
    finite = truth.isfinite()
    if not torch.equal(result.isfinite(), finite):
        return math.inf
    truth = truth.double().where(finite, 0)
    difference = (result.double().where(finite, 0) - truth).norm()
    return 0.0 if difference == 0 else float(difference / truth.norm())


def _as_int8(x: Tensor) -> Tensor:
    step = _step(x, 127)
    return (x / step).round() * step


def _as_e4m3(x: Tensor) -> Tensor:
    step = _step(x, 448)
    return (x / step).to(torch.float8_e4m3fn).double() * step


def _step(x: Tensor, largest_code: int) -> Tensor:
    largest = x.double().abs().amax(-1, keepdim=True)
    return largest.masked_fill(largest == 0, 1) / largest_code
