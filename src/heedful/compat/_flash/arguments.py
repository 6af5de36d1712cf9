"""flash-attn's arguments as ours. Its bindings take any value that converts to a number."""

from typing import Any

import torch
from torch import Tensor

from heedful._spec import torch_private as private
from heedful._spec.options import count, tensor

_PLAIN = (int, float, bool, type(None))
_NO_SIDE = 2**31 - 1


def plain(name: str, value: Any) -> Any:
    """The Python number in a NumPy number or in a tensor of one entry."""
    if type(value) in _PLAIN or not hasattr(value, "item"):
        return value
    if any(size != 1 for size in value.shape):
        raise ValueError(f"{name}: expected one number, found shape {list(value.shape)}")
    return value.item()


def switch(name: str, value: Any) -> bool:
    if type(value) is bool:
        return value
    if (value := plain(name, value)) is not None and not isinstance(value, int):
        raise TypeError(f"{name}: expected True or False, found {type(value).__name__}")
    return bool(value)


def size(name: str, value: Any) -> int:
    """Compiled code may have read it from a tensor, and then checks its sign when it runs."""
    value = plain(name, value)
    if torch.compiler.is_compiling() and isinstance(value, (int, torch.SymInt)):
        private.assume(value >= 0)
    return count(name, value)


def options_of(
    scale: Any, causal: Any, window: Any, softcap: Any, alibi: Tensor | None = None
) -> dict[str, Any]:
    """A scale in a tensor stays one, so that it costs no wait and gets its gradient."""
    if not isinstance(window, (tuple, list)) and getattr(window, "shape", None) != (2,):
        raise TypeError(f"window_size: expected a (left, right) pair, found {window!r}")
    if len(window) != 2:
        raise TypeError(f"window_size: expected a (left, right) pair, found {len(window)} sides")
    return {
        "scale": scale if isinstance(scale, Tensor) else plain("softmax_scale", scale),
        "causal": switch("causal", causal),
        "window": (_side(window[0]), _side(window[1])),
        "softcap": plain("softcap", softcap) or None,
        "alibi": alibi,
    }


def _side(given: Any) -> Any:
    """A negative side is unbounded."""
    side = given if type(given) is int else plain("window_size", given)
    if side is None:
        return None
    if not torch.compiler.is_compiling():
        return None if side < 0 else side
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    if guard_or_false(side < 0):
        return None
    if not guard_or_false(side >= 0):  # its sign is known only when the program runs
        side = torch.sym_max(side, torch.sym_min(-side, 1) * _NO_SIDE)
        private.assume(side >= 0)
    return side


def unpack(name: str, x: Tensor, rank: int) -> tuple[Tensor, ...]:
    """The parts that the letters of `name` stand for."""
    if tensor(name, x).dim() != rank or x.shape[-3] != len(name):
        raise ValueError(
            f"{name}: expected {rank} dimensions that end in [{len(name)}, heads, dim], "
            f"found shape {list(x.shape)}"
        )
    return x.unbind(-3)


def head_counts(qkv: Tensor, q_heads: int | None) -> list[int]:
    """Of the queries, keys and values that lie side by side in `[batch, tokens, heads, dim]`."""
    if tensor("qkv", qkv).dim() != 4:
        raise ValueError(f"qkv: expected 4 or 5 dimensions, found shape {list(qkv.shape)}")
    q_heads = size("num_heads_q", q_heads)
    kv_heads, odd = divmod(qkv.shape[2] - q_heads, 2)
    if odd or kv_heads < 1:
        raise ValueError(
            f"num_heads_q: expected to leave equally many of qkv's {qkv.shape[2]} heads to the "
            f"keys and the values, found {q_heads}"
        )
    return [q_heads, kv_heads, kv_heads]
