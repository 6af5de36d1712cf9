"""What the `torch.library` operators share: their namespace, and records as their arguments."""

import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from heedful._backends.base import Result
from heedful._spec import torch_private as private
from heedful._spec.options import Tensors, Variant
from heedful._spec.problem import wide_dtype

_TYPES = {Tensor: "Tensor", int: "SymInt", float: "float", bool: "bool", str: "str"}
_TYPES |= {kind | None: f"{name}?" for kind, name in _TYPES.items()}  # type: ignore[misc]
# AOTInductor passes None for an empty list.
_TYPES |= {Sequence[int]: "SymInt[]?", Sequence[float]: "float[]?"}
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)

library = torch.library.Library("heedful", "DEF")


def schema_of(*records: Any, mutated: Collection[str] = ()) -> str:
    """Records' fields as an operator's parameters. A record may also be a dict of types."""
    fields = [x for r in records for x in getattr(r, "__annotations__", r).items()]
    marks = {name: f"Tensor(x{place}!)" for place, name in enumerate(mutated)}
    return ", ".join(
        f"{_TYPES[kind].replace('Tensor', marks.get(name, 'Tensor'))} {name}"
        for name, kind in fields
    )


CALL = schema_of(Tensors, Variant)


def define(schema: str, body: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Returns the operator. Its body runs where autograd records nothing."""
    name = library.define(schema, tags=_TAGS)
    library.impl(name, torch.no_grad()(body), "CompositeExplicitAutograd")
    torch.library.register_fake(f"heedful::{name}", fake, lib=library)
    return getattr(torch.ops.heedful, name).default


def is_watched() -> bool:
    """Whether anything needs to see a call as an operator. If not, skipping it saves host time."""
    return bool(
        torch.compiler.is_compiling()
        or private.count_dispatch_modes()
        or private.is_function_mode_enabled()
        or private.is_transformed()
        or private.is_jit_tracing()
        or private.is_forward_mode()
    )


def unflatten(arguments: Sequence[Any], *records: Any) -> list[Any]:
    """The records that an operator's arguments start with, and then each further argument."""
    rest = iter(arguments)
    found = [x._make(itertools.islice(rest, len(x._fields))) for x in records]
    return [*(_hashable(x) if type(x) is Variant else x for x in found), *rest]


def _hashable(variant: Variant) -> Variant:
    """An operator's body gets lists, or None, for sequences."""
    *others, integers, floats = variant
    return Variant._make((*others, tuple(integers or ()), tuple(floats or ())))


def as_pair(result: Result) -> tuple[Tensor, Tensor]:
    """An operator always returns `lse`: an empty one if it was not asked for."""
    out, lse = result
    return out, out.new_empty(0, dtype=wide_dtype(out.dtype)) if lse is None else lse
