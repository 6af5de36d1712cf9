"""Launches that Inductor can compile into a package.

Its tracer follows only flat tensors and integers, and our kernels take tuples and records. So a
launch is traced through a small kernel, written here, that puts them together and calls the real
one. Inductor copies that kernel's source, with all that it calls.
"""

import dataclasses
import functools
import hashlib
import linecache
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from heedful._runtime.shapes import is_symbol
from heedful._runtime.wide import Wide, WideSymbol
from heedful._spec.errors import UnsupportedError
from heedful._spec.torch_private import mend_wrapper_arrays, remember_analyses_of


def trace_launch(
    function: Any, programs: int, arguments: Sequence[Any], options: Mapping[str, Any], folds: bool
) -> None:
    flat: list[Any] = []
    kinds: dict[Any, str] = {}
    spelt = [
        _spell_constant(value) if name.isupper() else _spell(value, flat, kinds, folds)
        for name, value in zip(function.arg_names, arguments, strict=True)
    ]
    parameters = ", ".join(f"x{place}" for place in range(len(flat)))
    name = function.fn.__name__
    source = f"def {name}_entry({parameters}):\n    {name}({', '.join(spelt)})\n"
    passed_on = {key: options[key] for key in ("num_warps", "num_stages") if key in options}
    entry = _define(source, function, tuple(kinds.items()))
    torch.library.wrap_triton(entry)[(programs,)](*flat, **passed_on)


def _spell(value: Any, flat: list[Any], kinds: dict[Any, str], folds: bool) -> str:
    """The expression that rebuilds an argument, whose tensors and integers move to `flat`.

    `kinds` collects the names that it gives to records.
    """
    if value is None:
        return "None"
    if isinstance(value, tuple):
        items = "".join(_spell(item, flat, kinds, folds) + ", " for item in value)
        if not hasattr(value, "_fields"):
            return f"({items})"
        # Numbered, since the copy has one namespace for all modules.
        return f"{kinds.setdefault(type(value), f'{type(value).__name__}_{len(kinds)}')}({items})"
    if isinstance(value, float):
        return f"tl.full((), {value!r}, tl.float32)"
    if isinstance(value, Tensor):
        # Inductor may take a tensor of indices to be written, and would copy one that came twice.
        if not any(x is value for x in flat):
            flat.append(value)
        name = next(f"x{place}" for place, x in enumerate(flat) if x is value)
        return f"{name}.to(tl.pointer_type(tl.uint8))" if value.dtype == torch.bool else name
    dtype = "tl.int64" if isinstance(value, (Wide, WideSymbol)) else "tl.int32"
    if folds and isinstance(value, int):
        return f"tl.full((), {+value}, {dtype})"
    flat.append(value.size if isinstance(value, WideSymbol) else +value)
    # Inductor picks an integer's width itself, and turns 1 into a constant.
    return f"tl.cast(x{len(flat) - 1}, {dtype})"


def _spell_constant(value: Any) -> str:
    if is_symbol(value):
        raise UnsupportedError(f"a kernel is compiled for a size that is dynamic here: {value}")
    if not dataclasses.is_dataclass(value):
        return repr(value)
    fields = (f"{name}={_spell_constant(item)}" for name, item in vars(value).items())
    return f"constants({', '.join(fields)})"


@functools.cache
def _define(source: str, function: Any, kinds: tuple[tuple[Any, str], ...]) -> Any:
    import triton

    from heedful._runtime.records import constants, record

    # Triton reads a function's text through `inspect`, which finds it in `linecache`.
    path = f"<heedful entry {hashlib.sha256(source.encode()).hexdigest()}>"
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    name = function.fn.__name__
    names = {"__name__": __name__, "tl": triton.language, "constants": constants, name: function}
    names |= {spelt: record(kind) for kind, spelt in kinds}
    exec(compile(source, path, "exec"), names)
    entry = triton.jit(names[f"{name}_entry"])
    remember_analyses_of(entry)
    mend_wrapper_arrays()
    return entry
