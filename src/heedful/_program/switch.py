"""The public switches."""

import contextlib
from collections.abc import Iterator

from heedful._dispatch import checkpoints, patch
from heedful._program import interception
from heedful._spec.options import PRECISIONS

patch.state.intercept = interception.intercept
_is_enabled = False


def enable(*, precision: str | None = None) -> None:
    """Serve PyTorch's own attention calls in this process, until `disable()`.

    That is `scaled_dot_product_attention` under any name, and PyTorch's attention modules, in all
    threads and in compiled code. What heedful cannot serve goes to PyTorch, and `watch` lists it.

    Args:
        precision: `"int8"` or `"fp8"` rounds the products' operands to 8 bits. A call that has no
            such form, as one that needs gradients, stays exact, with a warning.
    """
    if precision is not None and precision not in PRECISIONS:
        raise ValueError(f"precision: expected 'int8', 'fp8' or None, found {precision!r}")
    checkpoints.follow()
    _switch(True, precision)


def disable() -> None:
    """Undo `enable()`, however often that was called. A `patch_sdpa` block holds to its end."""
    _switch(False, None)


@contextlib.contextmanager
def patch_sdpa() -> Iterator[None]:
    """`enable()` for the time of a block. It holds for all threads and tasks."""
    checkpoints.follow()
    with patch.standing_in(is_block=True):
        yield


def _switch(on: bool, precision: str | None) -> None:
    global _is_enabled
    with patch.state.lock:
        if on != _is_enabled:
            patch.count(1 if on else -1, is_block=True)
        _is_enabled, patch.state.precision = on, precision
