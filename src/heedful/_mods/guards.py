"""A key for all that a function can see, so that tracing it again can be skipped.

A function sees its defaults, and the globals and closure cells that its bytecode names, with their
attributes. Those must be immutable values, tensors, PyTorch's operations or other such functions.
Any other function has no key, and is traced at every call.
"""

import builtins
import dis
import functools
import math
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from heedful._mods.symbols import Symbol

LONGEST_KEY = 512  # which also ends a function's calls of itself
_PLAIN = frozenset((int, bool, str, type(None), torch.dtype, torch.device, torch.Size, range))
_TENSORS = frozenset((Tensor, torch.nn.Parameter))
_BUILT_IN = (
    "abs", "all", "any", "bool", "divmod", "enumerate", "float", "int", "len", "list", "max", "min",
    "pow", "range", "reversed", "round", "sum", "tuple", "zip",
)  # fmt: skip
_WRITES = (
    "STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "STORE_SUBSCR", "IMPORT_NAME", "LOAD_BUILD_CLASS"
)  # fmt: skip
_FACTS = ("shape", "dtype", "device", "ndim", "size", "dim", "numel", "__len__")  # in the key


class _NoKeyError(Exception):
    pass


def key_of(functions: tuple[Any, ...], tensors: list[Tensor]) -> tuple[Any, ...] | None:
    """It appends the tensors that they see, whose shapes, dtypes and so on the caller must add."""
    key: list[Any] = []
    try:
        _describe(functions, key, tensors)
    except Exception:  # such as a name that is not defined yet, which the function may never reach
        return None
    return tuple(key)


def _describe(given: Any, key: list[Any], tensors: list[Tensor]) -> None:
    for x in given:
        kind = type(x)
        if kind in _PLAIN:
            key += kind, x
        elif kind is float:
            key += kind, x.hex()  # which tells 0.0 from -0.0
        elif kind in _TENSORS:
            place = 0
            for known in tensors:
                if known is x:
                    break
                place += 1
            else:
                tensors.append(x)
            key.append(place)
        elif len(key) > LONGEST_KEY:
            raise _NoKeyError
        elif kind is FunctionType and x not in _operations():
            if (read := _reader(x.__code__)) is None or x.__dict__:
                raise _NoKeyError
            key.append(read)
            if values := read(x):
                key.append(-len(values))
                _describe(values, key, tensors)
        elif kind is tuple or kind is list:
            key += kind, len(x)
            _describe(x, key, tensors)
        elif kind is functools.partial:
            key.append(kind)
            _describe((x.func, x.args, tuple(x.keywords.items())), key, tensors)
        elif kind in (FunctionType, BuiltinFunctionType, type) and x in _operations():
            key.append(x)
        else:
            raise _NoKeyError


@functools.cache
def _operations() -> frozenset[Any]:
    """What depends on its arguments alone, or else shows itself to `Watch`."""
    overridable = torch.overrides.get_overridable_functions()
    own = (*overridable[torch], *overridable[torch.nn.functional])
    others = *vars(math).values(), *(getattr(builtins, name) for name in _BUILT_IN)
    return frozenset(x for x in (*own, *others) if callable(x))


@functools.lru_cache(1024)
def _reader(code: CodeType) -> Callable[[Any], tuple[Any, ...]] | None:
    """Given a function of this code, it returns what that sees."""
    try:
        paths = dict.fromkeys(_paths(code, code.co_freevars))
    except _NoKeyError:
        return None
    seen = [f"follow({root}, {names})" if names else root for root, names in paths]
    if code.co_kwonlyargcount:
        seen.append("tuple((f.__kwdefaults__ or {}).items())")
    source = f"lambda f: ({''.join(f'{x}, ' for x in seen)}*(f.__defaults__ or ()),)"
    return eval(source, {"follow": _follow})  # type: ignore[no-any-return]


def _paths(code: CodeType, cells: tuple[str, ...]) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Expressions for the variables that it loads, with the attributes that it then takes."""
    root, names = None, list[str]()
    for instruction in dis.get_instructions(code):
        operation, name = instruction.opname, instruction.argval
        if operation in ("LOAD_ATTR", "LOAD_METHOD"):
            # Any other object is a traced value, or one that is in the key.
            if root is None and (name.startswith("_") or not hasattr(Tensor, name)):
                raise _NoKeyError
            names.append(name)
        elif operation != "EXTENDED_ARG":
            if root is not None:
                yield root, tuple(names)
            root, names, is_cell = None, [], isinstance(name, str) and name in cells
            if operation in _WRITES or (is_cell and operation in ("STORE_DEREF", "DELETE_DEREF")):
                raise _NoKeyError
            if operation == "LOAD_DEREF" and is_cell:
                root = f"f.__closure__[{cells.index(name)}].cell_contents"
            elif operation == "LOAD_GLOBAL":
                root = f"f.__globals__.get({name!r}, f.__builtins__.get({name!r}, ...))"
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _paths(inner, cells)


def _follow(x: Any, names: tuple[str, ...]) -> Any:
    for name in names:
        if type(x) in _TENSORS and name in _FACTS:
            break
        if isinstance(getattr(type(x), name, None), property):  # running it may have effects
            raise _NoKeyError
        x = getattr(x, name)
    return x


class Watch(TorchFunctionMode):
    """Notices if a function computes with its tensors while it is traced, which no key covers."""

    def __init__(self) -> None:
        super().__init__()
        self.is_paused = self.has_noticed = False

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        given = (*arguments, *(keywords or {}).values())
        items = (item for x in given for item in (x if isinstance(x, (list, tuple)) else (x,)))
        name = getattr(function, "__name__", "")
        name = function.__self__.__name__ if name == "__get__" else name
        if not (self.is_paused or name in _FACTS or any(isinstance(x, Symbol) for x in items)):
            self.has_noticed = True
        return function(*arguments, **(keywords or {}))
