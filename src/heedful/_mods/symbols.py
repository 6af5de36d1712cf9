"""What the users' functions get for arguments: values that note on a tape what is done to them."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from heedful._spec import torch_private as private

if TYPE_CHECKING:
    from heedful._mods.tape import Tape

BINARY = (
    "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"
)  # fmt: skip
OTHERS = ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert")
FIRST_STEP = 5  # the place after score, b, h, q_idx and kv_idx


@private.constant_under_dynamo
def _dtype_of(steps: tuple[Any, ...]) -> torch.dtype:
    from heedful._mods import lowering

    return lowering.last_dtype(steps)


@private.constant_under_dynamo
def _name_of(function: Any) -> str:
    return function.__name__  # type: ignore[no-any-return]


class Symbol:
    """Stands for one value of each score. To the function it is a tensor with no dimensions."""

    shape, ndim = torch.Size(), 0
    __array_ufunc__ = None  # NumPy's numbers then leave their operators to this class

    def __init__(self, tape: "Tape", place: int, dtype: torch.dtype | None) -> None:
        self.tape, self.place, self.known_dtype = tape, place, dtype

    @property
    def device(self) -> torch.device:
        return self.tape.device

    @property
    def dtype(self) -> torch.dtype:
        steps = self.tape.steps[: self.place - FIRST_STEP + 1]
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
        return tape.note(name.strip("_"), function, arguments, keywords)

    def __getattr__(self, name: str) -> Callable[..., "Symbol"]:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"a traced value has no attribute '{name}'")

        def method(*arguments: Any, **keywords: Any) -> Symbol:
            plain = name.rstrip("_")
            result = self.tape.note(plain, plain, (self, *arguments), keywords)
            if name == plain:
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

    def __divmod__(self: Any, other: Any) -> tuple["Symbol", "Symbol"]:
        return self // other, self % other


class Row(Symbol):
    """A captured tensor that waits for the rest of its indices."""

    def __init__(self, tape: "Tape", tensor: Tensor, indices: tuple[Any, ...]) -> None:
        super().__init__(tape, -1, tensor.dtype)
        self.tensor, self.taken = tensor, indices

    def __getitem__(self, indices: Any) -> Symbol:
        return self.tape.index(self.tensor, (*self.taken, *_as_tuple(indices)))

    def __iter__(self) -> Iterator[Symbol]:
        return iter([self[place] for place in range(self.tensor.shape[len(self.taken)])])


class Indexing(TorchFunctionMode):
    """Dynamo does not look for `__torch_function__` inside a tuple of indices."""

    def __init__(self, tape: "Tape") -> None:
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
    operation = f"__{name}__"

    def method(self: Symbol, *other: Any) -> Symbol:
        return self.tape.note(name, operation, (*other, self) if reflected else (self, *other))

    return method


for _name in (*BINARY, *OTHERS):
    setattr(Symbol, f"__{_name}__", _operator(_name, False))
for _name in BINARY:
    setattr(Symbol, f"__r{_name}__", _operator(_name, True))
