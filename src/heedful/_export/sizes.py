"""Keeping a trace true for all sizes. A package does not check what its trace assumed."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from heedful._backends.shapes import is_symbol, larger
from heedful._core.errors import UnsupportedError

_BELOW_LIMITS = 2**16  # the back ends' own limits narrow a size's range, but never to this


@contextlib.contextmanager
def keeping_sizes_dynamic(arguments: Sequence[Any]) -> Iterator[None]:
    tensors = (x for x in arguments if isinstance(x, Tensor))
    sizes = [size for x in tensors for size in x.shape if is_symbol(size)]
    before = [(str(size), _range_of(size)) for size in sizes]
    with _RoomyScratch(sizes):
        yield
    for size, (symbol, wanted) in zip(sizes, before, strict=True):
        if (served := _range_of(size)) != wanted:
            raise UnsupportedError(
                f"a standalone program would serve the size {symbol} only "
                f"from {served[0]} to {served[1]}"
            )


def _range_of(size: Any) -> tuple[int, int]:
    bounds = size.node.shape_env.bound_sympy(size.node.expr)
    return bounds.lower, min(bounds.upper, _BELOW_LIMITS)


class _RoomyScratch(TorchFunctionMode):
    """Gives two entries to a new buffer's axis that has one only in the example, such as its tiles.

    Inductor would take that axis to have one always, and so the length to fit one tile. Kernels
    know their scratch by its address alone. Results have the inputs' sizes, which are kept.
    """

    def __init__(self, kept: Sequence[Any]) -> None:
        self._kept = {size.node.expr for size in kept}

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if function in (Tensor.new_empty, Tensor.new_zeros):
            arguments = torch.fx.node.map_aggregate(arguments, self._widened)
        return function(*arguments, **(keywords or {}))

    def _widened(self, size: Any) -> Any:
        if not is_symbol(size) or size.node.expr.is_number or size.node.expr in self._kept:
            return size
        return larger(size, 2) if size.node.hint == 1 else size
