"""The options of a call: their public form, the two records that hold them, and their checks.

The operators' schemas and the plans' keys follow from the records' fields.
"""

import math
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor

Window = tuple[int | None, int | None]
# A public function's other arguments as it received them. They are parsed only when they are new.
Settings = tuple[Any, ...]
PLAIN_NUMBERS = (float, int)
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
PRECISIONS = ("int8", "fp8")
INTEGERS = (torch.int32, torch.int64, torch.int16, torch.int8, torch.uint8)


class Options(TypedDict, total=False):
    mask: Tensor | None
    causal: bool
    window: Window | None
    prefix: int | Tensor | None
    documents: Tensor | None
    alibi: Tensor | None
    softcap: float | None
    sinks: Tensor | None
    scale: float | Tensor | None
    dropout: float
    indices: Tensor | None
    index_block: int
    score_mod: Callable[..., Any] | None
    mask_mod: Callable[..., Any] | None
    precision: str | None
    invariant: bool


# The dtypes and shapes of the options that are tensors, in a problem's sizes. A mask broadcasts.
TENSOR_OPTIONS: dict[str, tuple[tuple[torch.dtype, ...], list[tuple[str | int, ...]]]] = {
    "prefix": (INTEGERS, [("batch",), (1,), ()]),
    "documents": (INTEGERS, [("batch", "k_len"), (1, "k_len")]),
    "alibi": (FLOATS, [("heads",), ("batch", "heads"), (1, "heads")]),
    "sinks": (FLOATS, [("heads",)]),
    "tree": ((torch.bool,), [("batch", "q_len", "q_len"), (1, "q_len", "q_len")]),
}


class Tensors(NamedTuple):
    """Every tensor of a call."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None = None
    prefix: Tensor | None = None
    documents: Tensor | None = None
    alibi: Tensor | None = None
    sinks: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    indices: Tensor | None = None
    tree: Tensor | None = None
    tables: Tensor | None = None  # the floating-point tensors that `mods` reads, end to end
    lookups: Tensor | None = None  # the others

    @property
    def qkv(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.q, self.k, self.v

    @property
    def has_options(self) -> bool:
        return any(x is not None for x in self[3:])

    @property
    def has_sized_options(self) -> bool:
        """Whether an option's shape may follow the lengths."""
        return not (
            self.mask is self.documents is self.indices is self.tree is None
            and self.tables is self.lookups is None
        )


class Variant(NamedTuple):
    """Everything else. Causal is a window whose right side is 0."""

    left: int | None = None
    right: int | None = None
    top_left: bool = False
    scale: float | None = None
    dropout: float = 0.0
    shared_prefix: int | None = None
    softcap: float | None = None
    return_lse: bool = False
    max_seqlen_q: int = 0
    max_seqlen_k: int = 0
    follows_tf32: bool = False  # PyTorch's switch, which the kernels that we stand in for ignore
    index_block: int = 1
    precision: str | None = None
    invariant: bool = False
    mods: str | None = None  # the users' score and mask functions, as a traced program
    mod_integers: Sequence[int] = ()  # the numbers that the program takes as it runs
    mod_floats: Sequence[float] = ()


class Mods(NamedTuple):
    """What tracing the users' functions gives: these fields of `Tensors` and of `Variant`."""

    tables: Tensor | None = None
    lookups: Tensor | None = None
    text: str | None = None
    integers: Sequence[int] = ()
    floats: Sequence[float] = ()


NO_MODS = Mods()


def parse_variant(
    causal: bool = False,
    window: Window | None = None,
    prefix: int | None = None,
    has_prefix: bool = False,
    softcap: float | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
    return_lse: bool = False,
    rare: Settings = (),
    max_seqlen_q: int = 0,
    max_seqlen_k: int = 0,
) -> Variant:
    """Check the public functions' arguments that are not tensors.

    `rare` holds the fields of `Variant` from `index_block` on, which are checked already.
    """
    left, right = (None, None) if window is None else _window(window)
    if flag("causal", causal):
        right = 0
    elif has_prefix:
        raise ValueError("prefix: expected causal=True with a prefix, found causal=False")
    if softcap is not None and number("softcap", softcap) <= 0:
        raise ValueError(f"softcap: expected a positive number or None, found {softcap}")
    return Variant(
        left,
        right,
        False,
        None if scale is None else number("scale", scale),
        probability("dropout", dropout),
        None if prefix is None else count("prefix", prefix),
        None if softcap is None else float(softcap),
        flag("return_lse", return_lse),
        max_seqlen_q,
        max_seqlen_k,
        False,
        *rare,
    )


def parse_own_variant(*settings: Any) -> Variant:
    """For the functions that stand in for no other library's."""
    return parse_variant(*settings)._replace(follows_tf32=True)


def split_options(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    prefix: int | Tensor | None = None,
    documents: Tensor | None = None,
    alibi: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    scale: float | Tensor | None = None,
    dropout: float = 0.0,
    return_lse: bool = False,
    indices: Tensor | None = None,
    index_block: int = 1,
    precision: str | None = None,
    invariant: bool = False,
    mods: Mods | None = None,
    tree: Tensor | None = None,
) -> tuple[Tensors, Settings]:
    """Sort the public arguments into tensors and the settings for `parse_variant`."""
    prefixes = None
    if prefix is not None and isinstance(prefix, Tensor):
        prefixes, prefix = prefix, None
    has_prefix = prefix is not None or prefixes is not None
    sides = tuple(window) if isinstance(window, list) else window
    rare: Settings = ()
    tables = lookups = None
    is_usual = indices is None and precision is None and invariant is False and mods is None
    if not (is_usual and type(index_block) is int and index_block == 1):
        tables, lookups, *traced = mods or NO_MODS
        rare = *_check_rare(indices, index_block, precision, invariant), *traced
    settings = causal, sides, prefix, has_prefix, softcap, scale, dropout, return_lse, rare
    # In a plan's key True, 1 and 1.0 are the same, so unusual types are checked at every call.
    if not (
        type(causal) is type(return_lse) is bool
        and type(dropout) in PLAIN_NUMBERS
        and (scale is None or type(scale) in PLAIN_NUMBERS)
        and (softcap is None or type(softcap) in PLAIN_NUMBERS)
        and (prefix is None or type(prefix) is int)
        and (sides is None or _is_plain_window(sides))
    ):
        parse_variant(*settings)  # type: ignore[arg-type]
    return Tensors(
        q, k, v, mask, prefixes, documents, alibi, sinks, None, None, indices, tree, tables, lookups
    ), settings


def with_mods(tensors: Tensors, settings: Settings, mods: Mods) -> tuple[Tensors, Settings]:
    """What `split_options` would have given with these too."""
    *usual, rare = settings
    rare = *(rare[:3] or (1, None, False)), *mods[2:]
    return tensors._replace(tables=mods.tables, lookups=mods.lookups), (*usual, rare)


def _check_rare(
    indices: Tensor | None, index_block: int, precision: str | None, invariant: bool
) -> Settings:
    if (index_block := positive("index_block", index_block)) != 1 and indices is None:
        raise ValueError("index_block: expected indices with it, found None")
    if precision is not None and precision not in PRECISIONS:
        raise ValueError(f"precision: expected 'int8', 'fp8' or None, found {precision!r}")
    if flag("invariant", invariant) and precision is not None:
        raise ValueError("invariant: expected no precision with it, whose scales follow the batch")
    return index_block, precision, invariant


_BOUNDARIES = Tensors._fields.index("cu_seqlens_q")
CAUSAL: Settings = (True,)  # and no other option


def pack(
    tensors: Tensors, settings: Settings, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
    max_seqlen_q: int, max_seqlen_k: int,
) -> tuple[Tensors, Settings]:  # fmt: skip
    """The same call, over packed sequences."""
    boundaries = tensor("cu_seqlens_q", cu_seqlens_q), tensor("cu_seqlens_k", cu_seqlens_k)
    longest = count("max_seqlen_q", max_seqlen_q), count("max_seqlen_k", max_seqlen_k)
    packed = tensors[:_BOUNDARIES] + boundaries + tensors[_BOUNDARIES + 2 :]
    return Tensors._make(packed), (*settings, *longest)


def check_are_tensors(tensors: Tensors) -> None:
    for place, value in enumerate(tensors):
        if value is not None or place < 3:
            tensor(Tensors._fields[place], value)


def tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name}: expected a tensor, found {type(value).__name__}")
    if value.is_nested or value.layout is not torch.strided:
        raise TypeError(f"{name}: expected a dense tensor, found a nested or sparse one")
    return value


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name}: expected True or False, found {type(value).__name__}")
    return value


def count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt, Integral)):
        raise TypeError(f"{name}: expected an integer, found {type(value).__name__}")
    if value < 0:
        raise ValueError(f"{name}: expected an integer of 0 or more, found {value}")
    return value if isinstance(value, (int, torch.SymInt)) else int(value)  # type: ignore[return-value]


def positive(name: str, value: Any) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool) and int(value) < 1:
        raise ValueError(f"{name}: expected an integer of 1 or more, found {value}")
    return count(name, value)


def number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, torch.SymFloat, Real)):
        raise TypeError(f"{name}: expected a number, found {type(value).__name__}")
    result = float(value)
    if not -math.inf < result < math.inf:
        raise ValueError(f"{name}: expected a finite number, found {result}")
    return result


def probability(name: str, value: object) -> float:
    result = number(name, value)
    if not 0 <= result <= 1:
        raise ValueError(f"{name}: expected a probability from 0 to 1, found {result}")
    return result


def _is_plain_window(window: object) -> bool:
    if type(window) is not tuple or len(window) != 2:
        return False
    left, right = window
    return (left is None or type(left) is int) and (right is None or type(right) is int)


def _window(window: object) -> Window:
    if not isinstance(window, tuple) or len(window) != 2:
        raise TypeError(f"window: expected a (left, right) pair, found {window!r}")
    left, right = window
    return (
        None if left is None else count("window's left side (None is unbounded)", left),
        None if right is None else count("window's right side (None is unbounded)", right),
    )
