"""Runs the users' functions on symbols, and notes what they do.

That happens at every call, unless `guards` shows that nothing has changed. Captured tensors and
numbers become arguments, so the tape stays the same and its program is found in a cache. Dynamo
traces this file as it is.
"""

import math
import operator
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from heedful._mods import guards
from heedful._mods.symbols import BINARY, FIRST_STEP, OTHERS, Indexing, Row, Symbol
from heedful._spec import torch_private as private
from heedful._spec.errors import UnsupportedError
from heedful._spec.options import NO_MODS, Mods, tensor
from heedful._spec.problem import wide_dtype

# These take a tensor wherever they take a number. Any other operation's numbers are compiled in.
_TAKE_TENSORS = frozenset((
    *BINARY, *OTHERS, "read", "result", "div", "divide", "true_divide", "floor_divide",
    "remainder", "fmod", "multiply", "subtract", "where", "masked_fill", "clamp", "clip",
    "clamp_min", "clamp_max", "greater", "greater_equal", "less", "less_equal", "not_equal",
    "bitwise_and", "bitwise_or", "bitwise_xor",
))  # fmt: skip
_DIVIDE = ("floordiv", "mod", "floor_divide", "remainder", "fmod", "div")
_CONSTANTS = bool, str, torch.dtype, torch.device, torch.layout, torch.memory_format
MOST_KNOWN = 1024


class Captured(NamedTuple):
    tensor: Tensor
    repeats: tuple[bool, ...]  # which dimensions are expanded
    flat: Tensor


class Reads(NamedTuple):
    """From the tensors that a key covers, these make a call's `tables` and `lookups`."""

    tables: Callable[[list[Tensor]], Tensor | None] | None
    lookups: Callable[[list[Tensor]], Tensor | None] | None


_known: dict[Any, tuple[tuple[Any, ...], Reads | None]] = {}


def trace(score_mod: Any, mask_mod: Any, q: Tensor) -> Mods:
    dtype, device = tensor("q", q).dtype, q.device
    seen: list[Tensor] = []
    is_eager = not (torch.compiler.is_compiling() or private.is_jit_tracing())
    if is_eager and (key := guards.key_of((score_mod, mask_mod, dtype, device), seen)):
        key = key, *[(x.shape, x.stride(), x.dtype, x.device, x.requires_grad) for x in seen]
        if (known := _known.get(key)) is None:
            mods, reads = trace_reads(score_mod, mask_mod, q, seen)
            if len(_known) >= MOST_KNOWN:
                _known.clear()
            _known[key] = mods[2:], reads
            return mods
        if known[1] is not None:
            tables, lookups = known[1]
            return Mods(tables and tables(seen), lookups and lookups(seen), *known[0])
    return _trace(score_mod, mask_mod, Tape(wide_dtype(dtype), device))


def trace_reads(
    score_mod: Any, mask_mod: Any, q: Tensor, seen: list[Tensor]
) -> tuple[Mods, Reads | None]:
    """There are no `Reads` if the trace depends on more than the forms of the tensors in `seen`."""
    tape = _WatchedTape(wide_dtype(q.dtype), q.device)
    mods, places = _trace(score_mod, mask_mod, tape), {id(x): at for at, x in enumerate(seen)}
    groups = tape.tables, tape.lookups
    if tape.watch.has_noticed or any(id(x.tensor) not in places for xs in groups for x in xs):
        return mods, None
    return mods, Reads(*(_reader(xs, places) if xs and mods.text else None for xs in groups))


def _reader(group: list[Captured], places: dict[int, int]) -> Callable[[list[Tensor]], Any]:
    parts, first = [(places[id(x.tensor)], x.repeats) for x in group], group[0].tensor
    place, device = parts[0][0], group[0].flat.device
    is_plain = first.dim() > 0 and first.numel() > 0 and first.dtype == group[0].flat.dtype
    if len(group) == 1 and is_plain and first.is_contiguous():
        return operator.itemgetter(place) if first.dim() == 1 else lambda x: x[place].flatten()
    return lambda seen: _end_to_end([_flat(seen[at], x, device) for at, x in parts])


def _trace(score_mod: Any, mask_mod: Any, tape: "Tape") -> Mods:
    score = Symbol(tape, 0, tape.wide)
    places = [Symbol(tape, place, torch.int64) for place in range(1, FIRST_STEP)]
    if mask_mod is not None:
        tape.run("mask_mod", mask_mod, places)
    if score_mod is not None:
        tape.run("score_mod", score_mod, [score, *places])
    text = _program_of(tuple(tape.steps))
    if not text:
        return NO_MODS
    tables, lookups = (_end_to_end([x.flat for x in xs]) for xs in (tape.tables, tape.lookups))
    return Mods(tables, lookups, text, tuple(tape.integers), tuple(tape.floats))


@private.constant_under_dynamo
def _program_of(steps: tuple[Any, ...]) -> str:
    from heedful._mods import lowering

    return lowering.lower(steps)


def _flat(x: Tensor, repeats: tuple[bool, ...], device: torch.device) -> Tensor:
    if not repeats:  # it has no dimensions, and may be on any device
        x = x.to(device)
    if True in repeats:
        for axis, is_repeated in enumerate(repeats):
            x = x.narrow(axis, 0, 1) if is_repeated else x
    if x.element_size() == 1 and x.is_floating_point():
        x = x.to(torch.bfloat16)  # which holds every 8-bit float
    return x if len(repeats) == 1 else x.flatten()


def _end_to_end(parts: list[Tensor]) -> Tensor | None:
    if not parts:
        return None
    whole = parts[0].contiguous() if len(parts) == 1 else torch.cat(parts)
    return whole if whole.shape[0] > 0 else torch.cat([whole, whole.new_zeros(1)])


class Tape:
    """A step is `(function's role, operation, arguments, keywords)`, and can be hashed.

    An argument is `("symbol", place)`, `("integer", place)`, `("nonzero", place)`,
    `("real", place)`, or a constant after its type's name. A read's operation is
    `("read", dtype, which dimensions repeat, whether its indices are surely in range)`.
    """

    def __init__(self, wide: torch.dtype, device: torch.device) -> None:
        self.wide, self.device, self.role = wide, device, ""
        self.steps: list[Any] = []
        self.integers: list[int] = []
        self.floats: list[float] = []
        self.tables: list[Captured] = []
        self.lookups: list[Captured] = []

    def run(self, role: str, function: Any, arguments: list[Symbol]) -> None:
        if not callable(function):
            raise TypeError(f"{role}: expected a function or None, found {type(function).__name__}")
        self.role = role
        if torch.compiler.is_dynamo_compiling():
            with Indexing(self):
                result = function(*arguments)
        else:
            result = _call(role, function, arguments)
        if not isinstance(result, (Symbol, Tensor, bool, int, float)):
            raise TypeError(f"{role}: expected it to return a value, found {type(result).__name__}")
        self.note("result", "result", (result,))

    def note(self, name: str, operation: Any, arguments: Any, keywords: Any = None) -> Symbol:
        lifts = name in _TAKE_TENSORS
        if name == "pow" and len(arguments) == 2 and _is_small_power(arguments[1]):
            lifts = False  # it becomes products
        given = tuple([self._spell(x, name, lifts) for x in arguments])
        named: Any = ()
        if keywords:
            named = [(k, self._spell(x, name, lifts and k != "alpha")) for k, x in keywords.items()]
        self.steps.append((self.role, operation, given, tuple(named)))
        return Symbol(self, FIRST_STEP + len(self.steps) - 1, None)

    def _spell(self, x: Any, name: str, lifts: bool) -> tuple[str, Any]:
        kind = type(x)
        if kind is Symbol and x.tape is self:
            return "symbol", x.place
        if lifts and (kind is int or kind is torch.SymInt):
            self.integers.append(x)
            is_sure = name in _DIVIDE and kind is int and x != 0
            return "nonzero" if is_sure else "integer", len(self.integers) - 1
        if lifts and kind is float and -math.inf < x < math.inf:
            self.floats.append(x)
            return "real", len(self.floats) - 1
        if x is None or isinstance(x, _CONSTANTS):
            return kind.__name__, x
        if isinstance(x, Tensor):
            if x.numel() != 1:
                self.refuse(f"{name} of a whole tensor of shape {list(x.shape)}; index it first")
            return "symbol", self.index(x, (0,) * x.dim()).place
        if isinstance(x, Row):
            self.refuse(f"{name} of a row of a captured tensor; index each of its dimensions")
        if isinstance(x, Symbol):
            self.refuse("a value that was kept from an earlier call")
        if isinstance(x, (Real, torch.SymInt, torch.SymFloat)):
            if kind is int or kind is float:
                return kind.__name__, x
            is_whole = isinstance(x, (Integral, torch.SymInt))
            return self._spell(int(x) if is_whole else float(x), name, lifts)  # type: ignore[arg-type]
        if isinstance(x, (list, tuple)) and all(isinstance(item, int) for item in x):
            return "tuple", tuple(x)
        self.refuse(f"{name} of a {kind.__name__}")

    def index(self, tensor: Tensor, indices: tuple[Any, ...], is_sure: bool = False) -> Symbol:
        """Indices that are sure to be in range at every real score need not give NaN if not."""
        for x in indices:
            if not isinstance(x, (Symbol, int, Tensor, torch.SymInt, Integral)):
                self.refuse(f"indexing by {type(x).__name__}; give an integer for each dimension")
        shape, dtype = tensor.shape, tensor.dtype
        if len(indices) < len(shape):
            return Row(self, tensor, indices)
        if len(indices) > len(shape):
            raise IndexError(
                f"{self.role}: expected at most {len(shape)} indices for a tensor of shape "
                f"{list(shape)}, found {len(indices)}"
            )
        # An expanded dimension is stored once. A gradient has an entry for each of its places.
        repeats = (False,) * len(shape)
        if not (tensor.requires_grad or tensor.is_contiguous()):
            sizes = zip(shape, tensor.stride(), strict=True)
            repeats = tuple([bool(stride == 0 and size > 1) for size, stride in sizes])
        numbers = self._start_of(tensor, repeats), *shape, *indices
        symbol = self.note("read", ("read", dtype, repeats, is_sure), numbers)
        symbol.known_dtype = self.wide if dtype.is_floating_point else dtype
        return symbol

    def _start_of(self, tensor: Tensor, repeats: tuple[bool, ...]) -> int:
        captured, start = self.tables if tensor.is_floating_point() else self.lookups, 0
        for known, _, flat in captured:
            if known is tensor:
                return start
            start += flat.shape[0]
        if tensor.is_complex():
            self.refuse(f"a captured tensor of {tensor.dtype}")
        if tensor.device != self.device and tensor.dim() > 0:
            raise ValueError(
                f"{self.role}: expected captured tensors on {self.device}, found one of shape "
                f"{list(tensor.shape)} on {tensor.device}"
            )
        captured.append(Captured(tensor, repeats, _flat(tensor, repeats, self.device)))
        return start

    def refuse(self, what: str) -> NoReturn:
        raise UnsupportedError(f"{self.role}: cannot trace {what}")


class _WatchedTape(Tape):
    def __init__(self, wide: torch.dtype, device: torch.device) -> None:
        super().__init__(wide, device)
        self.watch = guards.Watch()

    def run(self, role: str, function: Any, arguments: list[Symbol]) -> None:
        with self.watch:
            super().run(role, function, arguments)

    def index(self, tensor: Tensor, indices: tuple[Any, ...], is_sure: bool = False) -> Symbol:
        was_paused, self.watch.is_paused = self.watch.is_paused, True
        try:
            return super().index(tensor, indices, is_sure)
        finally:
            self.watch.is_paused = was_paused


def _call(role: str, function: Any, arguments: list[Symbol]) -> Any:
    try:
        return function(*arguments)
    except TypeError as error:
        if error.__traceback__ is None or error.__traceback__.tb_next is not None:
            raise
        expected = "score, " * (role == "score_mod") + "b, h, q_idx, kv_idx"
        raise TypeError(f"{role}: expected a function of ({expected}), but {error}") from None


def _is_small_power(x: Any) -> bool:
    return isinstance(x, (int, float)) and x in (-2, -1, -0.5, 0, 0.5, 1, 2, 3, 4)
