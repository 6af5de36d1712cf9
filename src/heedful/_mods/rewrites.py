"""ATen's operations in terms of the few that kernels have.

They apply below autograd, so derivatives come from PyTorch's formula for the operation itself.
A rewrite returns `NotImplemented` for the forms that it leaves as they are.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from heedful._spec import torch_private as private

aten = torch.ops.aten
# PyTorch counts these among its core operations, and has decompositions of them all the same.
_ALSO_DECOMPOSED = ("gelu", "leaky_relu", "hardtanh", "elu", "relu", "logaddexp", "sign", "isinf")


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    return private.decompositions([getattr(aten, name) for name in _ALSO_DECOMPOSED])


def _are_whole(*operands: Any) -> bool:
    return not any(
        x.is_floating_point() if isinstance(x, Tensor) else isinstance(x, float) for x in operands
    )


def _scaled(operation: Callable[..., Tensor]) -> Callable[..., Any]:
    return lambda x, y, alpha=1: NotImplemented if alpha == 1 else operation(x, y * alpha)


def _divide(x: Any, y: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return NotImplemented
    if rounding_mode == "floor":
        return torch.floor_divide(x, y)
    if _are_whole(x, y):
        return torch.floor_divide(x - torch.fmod(x, y), y)
    return torch.trunc(x / y)


def _floor_divide(x: Any, y: Any) -> Any:
    return NotImplemented if _are_whole(x, y) else torch.round((x - torch.remainder(x, y)) / y)


def _remainder(x: Any, y: Any) -> Any:
    if _are_whole(x, y):
        return NotImplemented
    rest = torch.fmod(x, y)
    return torch.where((rest != 0) & ((rest < 0) != (y < 0)), rest + y, rest)


def _fmod(x: Any, y: Any) -> Any:
    if not _are_whole(x, y):
        return NotImplemented
    rest = torch.remainder(x, y)
    return torch.where((rest != 0) & ((x < 0) != (y < 0)), rest - y, rest)


def _power(x: Any, exponent: Any) -> Any:
    if isinstance(exponent, Tensor):
        return NotImplemented
    x = x if _are_whole(x, exponent) else x.float()
    if exponent < 0:
        return 1 / torch.pow(x, -exponent)
    if exponent == 0.5:
        return x.sqrt()
    if exponent not in range(5):
        return NotImplemented
    return functools.reduce(torch.mul, [x] * int(exponent)) if exponent else torch.ones_like(x)


def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    for limit, choose in ((min, torch.maximum), (max, torch.minimum)):
        x = x if limit is None else choose(x, torch.as_tensor(limit))
    return x


def _round(x: Tensor, decimals: int = 0) -> Tensor:
    if decimals:
        return torch.round(x * 10.0**decimals) / 10.0**decimals
    below = x.floor()
    is_odd = (below * 0.5).floor() * 2 != below
    return below + ((x - below > 0.5) | ((x - below == 0.5) & is_odd))


def _log1p(x: Tensor) -> Tensor:
    """The quotient makes up for what rounding the sum drops."""
    total = x + 1.0
    precise = torch.where(total == 1, x, total.log() * (x / (total - 1)))
    return torch.where(x.abs() < 0.5, precise, total.log())


def _expm1(x: Tensor) -> Tensor:
    power = x.exp()
    precise = torch.where(power == 1, x, (power - 1) * (x / power.log()))
    return torch.where(x.abs() < 0.5, precise, power - 1)


REWRITES: dict[str, Callable[..., Any]] = {
    "add": _scaled(torch.add),
    "sub": _scaled(torch.sub),
    "rsub": lambda x, y, alpha=1: torch.sub(torch.as_tensor(y), x, alpha=alpha),
    "div": _divide,
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "fmod": _fmod,
    "pow": _power,
    "gt": lambda x, y: torch.lt(torch.as_tensor(y), x),
    "ge": lambda x, y: torch.le(torch.as_tensor(y), x),
    "logical_and": lambda x, y: x.bool() & y.bool(),
    "logical_or": lambda x, y: x.bool() | y.bool(),
    "logical_xor": lambda x, y: x.bool() ^ y.bool(),
    "logical_not": lambda x: ~x.bool(),
    "__lshift__": torch.bitwise_left_shift,
    "__rshift__": torch.bitwise_right_shift,
    "masked_fill": lambda x, hidden, fill: torch.where(hidden, torch.as_tensor(fill).to(x), x),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, most: _clamp(x, None, most),
    "floor": lambda x: NotImplemented if x.is_floating_point() else x,
    "ceil": lambda x: -(-x).floor(),
    "trunc": lambda x: torch.where(x < 0, x.ceil(), x.floor()),
    "round": _round,
    "isnan": lambda x: x != x,
    "reciprocal": lambda x: torch.div(torch.as_tensor(1.0), x),
    "rsqrt": lambda x: 1 / x.sqrt(),
    "sigmoid": lambda x: 1 / (1 + (-x).exp()),
    "log10": lambda x: x.log() / math.log(10),
    "log1p": _log1p,
    "expm1": _expm1,
    "tan": lambda x: x.sin() / x.cos(),
    "sinh": lambda x: (x.expm1() - (-x).expm1()) * 0.5,
    "cosh": lambda x: (x.exp() + (-x).exp()) * 0.5,
}
