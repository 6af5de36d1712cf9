"""Arguments with an integer for each row, which come as lists or as tensors on any device."""

from collections.abc import Callable, Sequence
from numbers import Integral

import torch
from torch import Tensor

from heedful._runtime.gpu import MAX_LENGTH
from heedful._spec.cache_problem import check_index
from heedful._spec.options import count, positive

PerRow = Sequence[int] | Tensor


def check_capacity(value: int) -> int:
    return at_most("capacity", positive("capacity", value), MAX_LENGTH)


def signed(name: str, value: object, most: int) -> int:
    """For numbers that their user checks, and that may be negative."""
    if isinstance(value, Integral) and int(value) < 0:
        return -at_most(name, -int(value), most)
    return at_most(name, value, most)


def at_most(name: str, value: object, most: int) -> int:
    number = count(name, value)
    if number > most:
        raise ValueError(f"{name}: expected at most {most:,}, found {number:,}")
    return number


def capped(name: str, value: object, most: int) -> int:
    return min(count(name, value), most)


def per_row(
    name: str, values: PerRow, batch: int, most: int, like: Tensor,
    parse: Callable[[str, object, int], int] = at_most,
) -> tuple[Tensor, list[int] | None]:  # fmt: skip
    """One integer for each row: on the cache's device, and on the host if it has them for free."""
    if isinstance(values, Tensor):
        if values.device == like.device or not values.is_cpu:
            check_index(name, values, (batch,), like)
            if not values.is_cpu or torch.compiler.is_compiling():
                return values, None
            return values, [parse(name, x, most) for x in values.tolist()]
        values = values.tolist()
    if not isinstance(values, Sequence) or isinstance(values, str):
        raise TypeError(f"{name}: expected a list or a tensor, found {type(values).__name__}")
    if len(values) != batch:
        raise ValueError(f"{name}: expected {batch} values, one for each row, found {len(values)}")
    known = [parse(name, x, most) for x in values]
    on_host = torch.tensor(known, dtype=torch.int32, device="cpu")
    return on_host.to(like.device, non_blocking=True), known
