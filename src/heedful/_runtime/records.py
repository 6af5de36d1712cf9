"""Named records for kernels, in forms that survive Inductor's copying of a kernel's source."""

from collections import namedtuple
from dataclasses import dataclass, field
from typing import Any

import triton
import triton.language as tl


@dataclass(frozen=True)
class _Maker:
    name: str
    fields: tuple[str, ...]
    kind: Any = field(compare=False)

    def __call__(self, *values: Any, **by_name: Any) -> Any:
        return self.kind(*values, **by_name)

    def __repr__(self) -> str:
        # Inductor copies a constant as its `repr`, and Triton's cache goes by that too.
        return f"__import__('collections').namedtuple({self.name!r}, {self.fields!r})"


def record(kind: Any) -> Any:
    """Make a `NamedTuple` one that kernels can build. They can read any.

    On Triton 3.6 a function cannot return a record that holds None. Triton also tells records
    apart by their types alone, so two kinds that one function takes must agree in their order.
    """
    if taken := {"type", "values"}.intersection(kind._fields):
        raise ValueError(f"record {kind.__name__}: Triton's tuples have their own {taken}")
    return tl.constexpr(_Maker(kind.__name__, kind._fields, kind))


def joined_record(name: str, *kinds: Any) -> Any:
    """A record with the fields of all of these, since a launch keeps tensors and scalars apart."""
    return record(namedtuple(name, [x for kind in kinds for x in kind._fields]))


@triton.constexpr_function
def constants(**fields):
    import dataclasses  # here, since only this function's text is copied

    return dataclasses.make_dataclass("Constants", fields, frozen=True)(**fields)
