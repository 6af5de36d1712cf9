"""Rewrites of a program that spare a kernel work for each score.

They add three steps:

- `gap` is `kv_idx - q_idx` times its value, as an int or a float; along a diagonal it repeats;
- `scale` times `product` is the score;
- `table_or_nan` is `table`, but NaN where it may not be read.
"""

import functools
import math
from collections.abc import Callable, Collection
from dataclasses import replace

from heedful._mods.program import BOTH, READS, SCORES, Builder, Program, Share, Step, axes_of

# Takes a step's old place, and the step with its new operands. None keeps the step.
Rule = Callable[[Builder, int, Step], int | None]
_SPREAD_NAN = ("add", "sub", "mul", "neg")


def simplified(program: Program) -> Program:
    rules = _gather_factors, _spoil_early, _read_or_nan
    return functools.reduce(_rebuilt, rules, _with_gaps(program))


def settled(program: Program, places: Collection[int], true: Collection[int] = ()) -> Program:
    """For a tile all over which these steps have one value each, and the others are `true`."""

    def own_value(builder: Builder, place: int) -> int:
        corner = {"q_idx": builder.argument("q_first"), "kv_idx": builder.argument("kv_first")}
        return builder.copy(program.steps, place, corner if place in places else {})

    def rule(builder: Builder, place: int, step: Step) -> int | None:
        if place in true:
            return builder.constant(True)
        if step.operation in READS:  # whose own test stays, whatever bounds say
            inside = own_value(builder, program.steps[place].operands[1])
            return builder.add_step(step._replace(operands=(step.operands[0], inside)))
        return own_value(builder, place) if place in places else None

    return _rebuilt(program, rule)


def _rebuilt(program: Program, rule: Rule) -> Program:
    builder, new = Builder(), list[int]()
    for place, old in enumerate(program.steps):
        step = old._replace(operands=tuple(new[x] for x in old.operands))
        found = rule(builder, place, step)
        new.append(builder.add_step(step) if found is None else found)
    results = {name: getattr(program, name) for name in ("score", "keep", "sound", "d_score")}
    return replace(
        program,
        steps=tuple(builder.steps),
        bias=None,
        shares=tuple(Share(*(new[x] for x in share)) for share in program.shares),
        **{name: x if x is None else new[x] for name, x in results.items()},
    )


def _with_gaps(program: Program) -> Program:
    axes, slopes = axes_of(program.steps), _slopes(program)

    def rule(builder: Builder, place: int, step: Step) -> int | None:
        operands = program.steps[place].operands
        if slopes.get(place) in ((-1, 1), (1, -1)) and all(axes[x] != BOTH for x in operands):
            gap = builder.add("gap", "int", value=slopes[place][1])
            if not any(program.steps[x].operands for x in operands):
                return gap
            origin = dict.fromkeys(("q_idx", "kv_idx"), builder.constant(0))
            return builder.apply("add", gap, builder.copy(program.steps, place, origin))
        if (step.operation, step.kind) == ("cast", "float"):
            return _as_float(builder, builder.steps[step.operands[0]])
        return None

    return _rebuilt(program, rule)


def _slopes(program: Program) -> dict[int, tuple[int, int]]:
    """By `q_idx` and by `kv_idx`, of the integers that are sums of those and of fixed terms."""
    slopes: dict[int, tuple[int, int]] = {}
    for place, (step, axes) in enumerate(zip(program.steps, axes_of(program.steps), strict=True)):
        signs = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}.get(step.operation)
        if step.kind == "int" and not (axes and step.operands):
            slopes[place] = int(step.operation == "q_idx"), int(step.operation == "kv_idx")
        elif signs and all(x in slopes for x in step.operands):
            terms = list(zip(signs, map(slopes.__getitem__, step.operands), strict=True))
            slopes[place] = sum(s * x[0] for s, x in terms), sum(s * x[1] for s, x in terms)
    return slopes


def _as_float(builder: Builder, step: Step) -> int | None:
    if step.operation == "gap":
        return builder.add("gap", "float", value=step.value)
    inner = _as_float(builder, builder.steps[step.operands[0]]) if step.operation == "abs" else None
    return None if inner is None else builder.apply("abs", inner)


def _gather_factors(builder: Builder, place: int, step: Step) -> int | None:
    """A product of scores takes all its fixed factors last, as one."""
    if step.operation == "score":
        return builder.apply("mul", builder.argument("product"), builder.argument("scale"))
    if step.operation not in ("mul", "div") or step.kind != "float":
        return None
    (x, y), axes = step.operands, axes_of(builder.steps)
    # A quotient of positions may go on to be rounded, so it stays exact.
    if SCORES not in (axes[x], axes[y]) or (step.operation == "div" and axes[y] == SCORES):
        return None
    if step.operation == "div":
        y = builder.apply("div", builder.constant(1.0), y)
    axes, factors = axes_of(builder.steps), list[int]()
    for operand in (x, y):
        name, _, inner, _ = builder.steps[operand]
        is_scaled = name == "mul" and axes[operand] == SCORES and not axes[inner[1]]
        factors += inner if is_scaled else [operand]
    multiply = functools.partial(builder.apply, "mul")
    groups = [x for x in factors if axes[x]], [x for x in factors if not axes[x]]
    return functools.reduce(multiply, [functools.reduce(multiply, x) for x in groups if x])


def _spoil_early(builder: Builder, place: int, step: Step) -> int | None:
    """A result that is NaN unless some conditions hold gets that from its smallest operands."""
    if step.operation != "where" or not _is_nan(builder.steps[step.operands[2]]):
        return None
    sound, result, nan = step.operands
    for condition in _conjuncts(builder, sound):
        *path, last = _way_down(builder, result, condition)
        inner = builder.steps[last]
        if inner.operation == "where" and inner.operands[2] == nan:
            result = builder.apply(
                "where", builder.all(inner.operands[0], condition), *inner.operands[1:]
            )
        else:
            result = builder.apply("where", condition, last, nan)
        for above in reversed(path):
            name, _, operands, _ = builder.steps[above]
            result, last = (
                builder.apply(name, *(result if x == last else x for x in operands)),
                above,
            )
    return result


def _read_or_nan(builder: Builder, place: int, step: Step) -> int | None:
    if step.operation != "where" or not _is_nan(builder.steps[step.operands[2]]):
        return None
    sound, read = step.operands[0], builder.steps[step.operands[1]]
    if read.operation != "table":
        return None
    if not set(_conjuncts(builder, read.operands[1])).issubset(_conjuncts(builder, sound)):
        return None
    return builder.add("table_or_nan", "float", read.operands[0], sound)


def _way_down(builder: Builder, start: int, condition: int) -> list[int]:
    """To the read that needs the condition, or else to the step with the fewest axes beside its."""

    def cost(way: list[int]) -> int:
        step = builder.steps[way[-1]]
        if step.operation == "where":
            step = builder.steps[step.operands[1]]
        is_own = step.operation == "table" and condition in _conjuncts(builder, step.operands[1])
        return -1 if is_own else axes[way[-1]].bit_count()

    axes, ways = axes_of(builder.steps), {start: [start]}
    for place in range(start, -1, -1):
        if place in ways and (step := builder.steps[place]).operation in _SPREAD_NAN:
            for x in step.operands:
                if axes[x] | axes[condition] == axes[x]:
                    ways.setdefault(x, [*ways[place], x])
    return min(ways.values(), key=cost)


def _conjuncts(builder: Builder, condition: int) -> list[int]:
    step = builder.steps[condition]
    if step.operation != "bitwise_and":
        return [condition]
    return list(dict.fromkeys(x for part in step.operands for x in _conjuncts(builder, part)))


def _is_nan(step: Step) -> bool:
    return step.operation == "constant" and math.isnan(step.value)
