"""Keeping a trace true for all sizes. A package does not check what its trace assumed."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from heedful._runtime.shapes import is_symbol
from heedful._spec.errors import UnsupportedError

_BELOW_LIMITS = 2**16  # the back ends' own limits narrow a size's range, but never to this


@contextlib.contextmanager
def keeping_sizes_dynamic(arguments: Sequence[Any]) -> Iterator[None]:
    tensors = (x for x in arguments if isinstance(x, Tensor))
    sizes = [size for x in tensors for size in x.shape if is_symbol(size)]
    before = [(str(size), _range_of(size)) for size in sizes]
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
