"""A traced function as steps on single values, which each back end runs on its own blocks.

Every value is a bool, an int (exact in 64 bits) or a float (of the scores' dtype). A step is one of
PyTorch's pointwise operations by its name in ATen, with operands of one kind, or else one of these:

- an argument in `ARGUMENTS`;
- `constant`, or `number`, which is an entry of the call's `mod_integers` or `mod_floats`;
- `table` and `lookup`, which take a place in that flat tensor and whether it may be read;
- `cast` to the step's kind, and the roundings in `NARROWINGS`.
"""

import functools
import json
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

ARGUMENTS = {
    "score": "float", "b": "int", "h": "int", "q_idx": "int", "kv_idx": "int",
    "d_result": "float", "q_last": "int", "kv_last": "int", "q_first": "int", "kv_first": "int",
    "product": "float", "scale": "float", "q_all": "int", "kv_all": "int",
}  # fmt: skip
READS = ("table", "lookup")
DIVISIONS = ("floor_divide", "remainder")
SCANS = ("least", "most")  # of a value for each of a tile's tokens
NARROWINGS = ("int32", "float16", "bfloat16")
COMPARISONS = ("eq", "ne", "lt", "le")
# What a step varies with inside a tile, as bits.
ROWS, KEYS, BOTH, SCORES = 1, 2, 3, 7
_AXES = {"q_idx": ROWS, "kv_idx": KEYS, "gap": BOTH}
_AXES |= dict.fromkeys(("score", "product", "d_result"), SCORES)


class Step(NamedTuple):
    operation: str
    kind: str
    operands: tuple[int, ...] = ()  # the places of earlier steps
    value: Any = None  # of a constant, or the place of a number


class Share(NamedTuple):
    """The steps of one read's part in the gradient of the tables."""

    place: int
    inside: int
    gradient: int


@dataclass(frozen=True, eq=False)
class Program:
    """The results are places among the steps, or None if there is no such function."""

    steps: tuple[Step, ...]
    score: int | None = None  # NaN where it depends on an index out of range
    bias: int | None = None  # if the function only adds this to the score
    keep: int | None = None  # true also where it is not `sound`
    sound: int | None = None  # whether the mask's indices are in range; None if it has none
    d_score: int | None = None
    shares: tuple[Share, ...] = ()
    why_no_gradient: str | None = None

    def needed_for(self, *results: int | None) -> list[int]:
        return _needed_by(self, results)

    def uses(self, operation: str, *results: int | None) -> bool:
        return any(self.steps[x].operation == operation for x in self.needed_for(*results))


def needed_for(steps: Sequence[Step], results: Iterable[int | None]) -> list[int]:
    """The places of the steps that these results take, in order."""
    needed = {x for x in results if x is not None}
    for place in range(max(needed, default=0), -1, -1):
        if place in needed:
            needed.update(steps[place].operands)
    return sorted(needed)


def axes_of(steps: Iterable[Step]) -> list[int]:
    axes: list[int] = []
    for step in steps:
        own = _AXES.get(step.operation, 0)
        axes.append(functools.reduce(operator.or_, (axes[x] for x in step.operands), own))
    return axes


@functools.lru_cache(4096)
def _needed_by(program: Program, results: tuple[int | None, ...]) -> list[int]:
    return needed_for(program.steps, results)


def to_text(program: Program) -> str:
    """Operators carry a program as text, which is also how exported programs store it."""
    return json.dumps(vars(program), separators=(",", ":"))


@functools.lru_cache(1024)
def from_text(text: str) -> Program:
    fields = json.loads(text)
    steps = tuple(Step(name, kind, tuple(of), value) for name, kind, of, value in fields["steps"])
    return Program(**fields | {"steps": steps, "shares": tuple(map(Share._make, fields["shares"]))})


class Builder:
    """Collects steps, each of them once."""

    def __init__(self, steps: Iterable[Step] = ()) -> None:
        self.steps = list(steps)
        self._places = {repr(x): place for place, x in enumerate(self.steps)}

    def add(self, operation: str, kind: str, *operands: int, value: Any = None) -> int:
        if operation in ("bitwise_and", "bitwise_or") and kind == "bool":
            neutral = operation == "bitwise_and"
            for one, other in (operands, operands[::-1]):
                if self.steps[one].operation == "constant" or one == other:
                    return other if self.steps[one].value is neutral else one
        step = Step(operation, kind, operands, value)
        place = self._places.setdefault(repr(step), len(self.steps))
        if place == len(self.steps):
            self.steps.append(step)
        return place

    def add_step(self, step: Step) -> int:
        return self.add(step.operation, step.kind, *step.operands, value=step.value)

    def copy(self, steps: Sequence[Step], result: int, arguments: Mapping[str, int]) -> int:
        """One of these steps, with others in the place of some arguments."""
        new: dict[int, int] = {}
        for place in needed_for(steps, [result]):
            step = steps[place]._replace(operands=tuple(new[x] for x in steps[place].operands))
            is_replaced = step.operation in arguments
            new[place] = arguments[step.operation] if is_replaced else self.add_step(step)
        return new[result]

    def argument(self, name: str) -> int:
        return self.add(name, ARGUMENTS[name])

    def constant(self, value: bool | int | float) -> int:
        return self.add("constant", type(value).__name__, value=value)

    def cast(self, x: int, kind: str) -> int:
        step = self.steps[x]
        if step.kind == kind:
            return x
        if step.operation == "constant" and step.kind != "float":
            return self.constant({"bool": bool, "int": int, "float": float}[kind](step.value))
        return self.add("cast", kind, x)

    def apply(self, operation: str, *operands: int) -> int:
        """For a result that is a comparison, or else of the last operand's kind."""
        kind = "bool" if operation in COMPARISONS else self.steps[operands[-1]].kind
        return self.add(operation, kind, *operands)

    def all(self, *conditions: int) -> int:
        both = functools.partial(self.apply, "bitwise_and")
        return functools.reduce(both, conditions, self.constant(True))

    def any(self, *conditions: int) -> int:
        either = functools.partial(self.apply, "bitwise_or")
        return functools.reduce(either, conditions, self.constant(False))

    def negate(self, condition: int) -> int:
        if (step := self.steps[condition]).operation == "constant":
            return self.constant(not step.value)
        return self.apply("bitwise_not", condition)
