"""Marks on the integer arguments that are passed in 64 bits. Any other must fit in 32."""

from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class WideSymbol:
    size: torch.SymInt


class Wide(int):
    def __new__(cls, value: int) -> Any:
        if type(value) is not int and isinstance(value, torch.SymInt):
            return WideSymbol(value)  # as an `int` it would be fixed at the traced value
        return int.__new__(cls, value)
