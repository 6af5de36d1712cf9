"""Runs the users' functions on symbols, at every call, and notes what they do.

That is cheap, and it sees every change of a captured tensor or number. Those become arguments, so
the tape stays the same and its program is found in a cache. Dynamo traces this file as it is.
"""

import math
from collections.abc import Callable, Iterator
from numbers import Integral, Real
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from heedful._spec import torch_private as private
from heedful._spec.errors import UnsupportedError
from heedful._spec.options import NO_MODS, Mods, tensor
from heedful._spec.problem import wide_dtype

_BINARY = (
    "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"
)  # fmt: skip
_OTHERS = ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert")
# These take a tensor wherever they take a number. Any other operation's numbers are compiled in.
_TAKE_TENSORS = frozenset((
    *_BINARY, *_OTHERS, "read", "result", "div", "divide", "true_divide", "floor_divide",
    "remainder", "fmod", "multiply", "subtract", "where", "masked_fill", "clamp", "clip",
    "clamp_min", "clamp_max", "greater", "greater_equal", "less", "less_equal", "not_equal",
    "bitwise_and", "bitwise_or", "bitwise_xor",
))  # fmt: skip
_ARGUMENTS = 5  # score, b, h, q_idx, kv_idx


def trace(score_mod: Any, mask_mod: Any, q: Tensor) -> Mods:
    tape = Tape(wide_dtype(tensor("q", q).dtype), q.device)
    score = Symbol(tape, 0, tape.wide)
    places = [Symbol(tape, place, torch.int64) for place in range(1, _ARGUMENTS)]
    if mask_mod is not None:
        tape.run("mask_mod", mask_mod, places)
    if score_mod is not None:
        tape.run("score_mod", score_mod, [score, *places])
    text = _program_of(tuple(tape.steps))
    if not text:
        return NO_MODS
    flat = _end_to_end(tape.tables), _end_to_end(tape.lookups)
    return Mods(*flat, text, tuple(tape.integers), tuple(tape.floats))


@private.constant_under_dynamo
def _program_of(steps: tuple[Any, ...]) -> str:
    from heedful._mods import lowering

    return lowering.lower(steps)


@private.constant_under_dynamo
def _dtype_of(steps: tuple[Any, ...]) -> torch.dtype:
    from heedful._mods import lowering

    return lowering.last_dtype(steps)


@private.constant_under_dynamo
def _name_of(function: Any) -> str:
    return function.__name__  # type: ignore[no-any-return]


def _end_to_end(captured: list[tuple[Tensor, Tensor]]) -> Tensor | None:
    parts = [flat for _, flat in captured]
    if not parts:
        return None
    whole = parts[0].contiguous() if len(parts) == 1 else torch.cat(parts)
    return whole if whole.shape[0] > 0 else torch.cat([whole, whole.new_zeros(1)])


class Tape:
    """A step is `(function's role, operation, arguments, keywords)`, and can be hashed.

    An argument is `("symbol", place)`, `("integer", place)`, `("real", place)`, or a constant
    after its type's name.
    """

    def __init__(self, wide: torch.dtype, device: torch.device) -> None:
        self.wide, self.device, self.role = wide, device, ""
        self.steps: list[Any] = []
        self.integers: list[int] = []
        self.floats: list[float] = []
        self.tables: list[tuple[Tensor, Tensor]] = []  # each as it was captured, and flat
        self.lookups: list[tuple[Tensor, Tensor]] = []

    def run(self, role: str, function: Any, arguments: list["Symbol"]) -> None:
        if not callable(function):
            raise TypeError(f"{role}: expected a function or None, found {type(function).__name__}")
        self.role = role
        if torch.compiler.is_dynamo_compiling():
            with _Indexing(self):
                result = function(*arguments)
        else:
            result = function(*arguments)
        if not isinstance(result, (Symbol, Tensor, bool, int, float)):
            raise TypeError(f"{role}: expected it to return a value, found {type(result).__name__}")
        self.note("result", (result,), {})

    def note(self, operation: Any, arguments: Any, keywords: dict[str, Any]) -> "Symbol":
        name = (operation if isinstance(operation, str) else _name_of(operation)).strip("_")
        lifts = name in _TAKE_TENSORS
        if name == "pow" and len(arguments) == 2 and _is_small_power(arguments[1]):
            lifts = False  # it becomes products
        given = tuple([self._spell(x, name, lifts) for x in arguments])
        named = tuple(
            [(k, self._spell(x, name, lifts and k != "alpha")) for k, x in keywords.items()]
        )
        self.steps.append((self.role, operation, given, named))
        return Symbol(self, _ARGUMENTS + len(self.steps) - 1, None)

    def _spell(self, x: Any, name: str, lifts: bool) -> tuple[str, Any]:
        if isinstance(x, Tensor):
            if x.numel() != 1:
                self.refuse(f"{name} of a whole tensor of shape {list(x.shape)}; index it first")
            x = self.index(x, (0,) * x.dim())
        if isinstance(x, Symbol):
            if x.tape is not self:
                self.refuse("a value that was kept from an earlier call")
            if isinstance(x, Row):
                self.refuse(f"{name} of a row of a captured tensor; index each of its dimensions")
            return "symbol", x.place
        if lifts and not isinstance(x, bool):
            if isinstance(x, (int, torch.SymInt, Integral)):
                self.integers.append(x if isinstance(x, (int, torch.SymInt)) else int(x))  # type: ignore[arg-type]
                return "integer", len(self.integers) - 1
            if isinstance(x, (float, Real)) and -math.inf < x < math.inf:  # type: ignore[operator]
                self.floats.append(float(x))
                return "real", len(self.floats) - 1
        if isinstance(x, (list, tuple)):
            if any(isinstance(item, (Symbol, Tensor)) for item in x):
                self.refuse(f"{name}, which takes a list of values")
            return "tuple", tuple(x)
        return type(x).__name__, x

    def index(self, tensor: Tensor, indices: tuple[Any, ...]) -> "Symbol":
        for x in indices:
            if not isinstance(x, (Symbol, Tensor, int, torch.SymInt, Integral)):
                self.refuse(f"indexing by {type(x).__name__}; give an integer for each dimension")
        if len(indices) < tensor.dim():
            return Row(self, tensor, indices)
        if len(indices) > tensor.dim():
            raise IndexError(
                f"{self.role}: expected at most {tensor.dim()} indices for a tensor of shape "
                f"{list(tensor.shape)}, found {len(indices)}"
            )
        # An expanded dimension is stored once. A gradient has an entry for each of its places.
        repeats = tuple([
            not tensor.requires_grad and bool(tensor.stride(axis) == 0 and tensor.shape[axis] > 1)
            for axis in range(tensor.dim())
        ])  # fmt: skip
        start = self._start_of(tensor, repeats)
        layout = {"dtype": tensor.dtype, "repeats": repeats}
        symbol = self.note("read", (start, *tensor.shape, *indices), layout)
        symbol.known_dtype = self.wide if tensor.is_floating_point() else tensor.dtype
        return symbol

    def _start_of(self, tensor: Tensor, repeats: tuple[bool, ...]) -> int:
        captured, start = self.tables if tensor.is_floating_point() else self.lookups, 0
        for known, flat in captured:
            if known is tensor:
                return start
            start += flat.shape[0]
        if tensor.is_complex():
            self.refuse(f"a captured tensor of {tensor.dtype}")
        own = tensor
        if tensor.device != self.device:
            if tensor.dim() > 0:
                raise ValueError(
                    f"{self.role}: expected captured tensors on {self.device}, found one of shape "
                    f"{list(tensor.shape)} on {tensor.device}"
                )
            own = tensor.to(self.device)
        for axis, is_repeated in enumerate(repeats):
            own = own.narrow(axis, 0, 1) if is_repeated else own
        if own.is_floating_point() and own.element_size() == 1:
            own = own.to(torch.bfloat16)  # which holds every 8-bit float
        captured.append((tensor, own if own.dim() == 1 else own.reshape(-1)))
        return start

    def refuse(self, what: str) -> NoReturn:
        raise UnsupportedError(f"{self.role}: cannot trace {what}")


def _is_small_power(x: Any) -> bool:
    return isinstance(x, (int, float)) and x in (-2, -1, -0.5, 0, 0.5, 1, 2, 3, 4)


class Symbol:
    """Stands for one value of each score. To the function it is a tensor with no dimensions."""

    shape, ndim = torch.Size(), 0
    __array_ufunc__ = None  # NumPy's numbers then leave their operators to this class

    def __init__(self, tape: Tape, place: int, dtype: torch.dtype | None) -> None:
        self.tape, self.place, self.known_dtype = tape, place, dtype

    @property
    def device(self) -> torch.device:
        return self.tape.device

    @property
    def dtype(self) -> torch.dtype:
        steps = self.tape.steps[: self.place - _ARGUMENTS + 1]
        return self.known_dtype or _dtype_of(tuple(steps))

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> "Symbol":
        keywords, tape = keywords or {}, None
        for x in (*arguments, *keywords.values()):
            for item in x if isinstance(x, (list, tuple)) else (x,):
                tape = item.tape if isinstance(item, Symbol) else tape
        assert tape is not None
        name = _name_of(function)
        if name in ("__getitem__", "getitem", "index", "index.Tensor"):
            return tape.index(arguments[0], _as_tuple(arguments[1]))
        if name.endswith("_") and not name.endswith("__"):
            tape.refuse(f"{name}, which writes to a tensor")
        return tape.note(function, arguments, keywords)

    def __getattr__(self, name: str) -> Callable[..., "Symbol"]:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"a traced value has no attribute '{name}'")

        def method(*arguments: Any, **keywords: Any) -> Symbol:
            result = self.tape.note(name.rstrip("_"), (self, *arguments), keywords)
            if not name.endswith("_"):
                return result
            self.place = result.place
            return self

        return method

    def __bool__(self) -> NoReturn:
        self.tape.refuse(
            "a branch on a value (if, and, or, not, min or max); use torch.where, &, |, ~, "
            "torch.minimum or torch.maximum"
        )

    def __index__(self) -> NoReturn:
        self.tape.refuse("int(), or an index into a list; index a tensor")

    def __float__(self) -> NoReturn:
        self.tape.refuse("float(), or a function of the math module; use torch's")

    def __divmod__(self, other: Any) -> tuple["Symbol", "Symbol"]:
        operands = self, other
        return self.tape.note("__floordiv__", operands, {}), self.tape.note("__mod__", operands, {})


class Row(Symbol):
    """A captured tensor that waits for the rest of its indices."""

    def __init__(self, tape: Tape, tensor: Tensor, indices: tuple[Any, ...]) -> None:
        super().__init__(tape, -1, tensor.dtype)
        self.tensor, self.taken = tensor, indices

    def __getitem__(self, indices: Any) -> Symbol:
        return self.tape.index(self.tensor, (*self.taken, *_as_tuple(indices)))

    def __iter__(self) -> Iterator[Symbol]:
        return iter([self[place] for place in range(self.tensor.shape[len(self.taken)])])


class _Indexing(TorchFunctionMode):
    """Dynamo does not look for `__torch_function__` inside a tuple of indices."""

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.tape = tape

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if function is Tensor.__getitem__:
            indices = _as_tuple(arguments[1])
            if any(isinstance(x, Symbol) for x in indices):
                return self.tape.index(arguments[0], indices)
        return function(*arguments, **(keywords or {}))


def _as_tuple(indices: Any) -> tuple[Any, ...]:
    return tuple(indices) if isinstance(indices, (list, tuple)) else (indices,)


def _operator(name: str, reflected: bool) -> Callable[..., Symbol]:
    def method(self: Symbol, *other: Any) -> Symbol:
        return self.tape.note(name, (*other, self) if reflected else (self, *other), {})

    return method


for _name in (*_BINARY, *_OTHERS):
    setattr(Symbol, f"__{_name}__", _operator(f"__{_name}__", False))
for _name in _BINARY:
    setattr(Symbol, f"__r{_name}__", _operator(f"__{_name}__", True))
