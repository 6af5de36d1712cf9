"""What a mask function gives over a whole tile, by interval arithmetic on its program.

The tile runs from `q_idx` to `q_last` and from `kv_idx` to `kv_last`. That settles most tiles of a
rule about positions, or of a `BlockMask`, in a few operations each. The others are left undecided.

Bounds also tell where a read is *settled*: it takes the same entry for the whole tile, as a table
of clamped distances does far from the diagonal.
"""

import functools
from typing import NamedTuple

from heedful._mods.program import (
    BOTH,
    COMPARISONS,
    DIVISIONS,
    KEYS,
    READS,
    ROWS,
    SCANS,
    Builder,
    Program,
    Step,
    axes_of,
)

# These can give one value for many.
_FLATTENING = ("minimum", "maximum", "where", "floor_divide", "bitwise_right_shift")
_BOUNDED = (
    "q_idx", "kv_idx", "add", "sub", "mul", "neg", "abs", "minimum", "maximum", "where", "int32",
    "bitwise_and", *COMPARISONS, *DIVISIONS,
)  # fmt: skip


class Bounds(NamedTuple):
    """Steps. False is below true, so a condition's `low` says that it holds everywhere."""

    low: int
    high: int
    known: int  # or else the two say nothing; a condition is always known


class TileTests(NamedTuple):
    program: Program
    may_keep: int  # false only if the tile is empty
    must_keep: int  # true only if it is full
    settled: int  # true only if the mask's `settling_steps` are, and its `safe_steps` hold


@functools.lru_cache(1024)
def tile_tests(program: Program, scans: bool = False) -> TileTests:
    """With `scans`, a lookup by row or by key is bounded by reading it for `q_all` or `kv_all`."""
    assert program.keep is not None
    builder = Builder(program.steps)
    found = _bound_all(builder, program, scans, program.keep, program.sound)
    kept = found[program.keep]
    full = kept.low if program.sound is None else builder.all(kept.low, found[program.sound].low)
    points = [found[x] for x in sorted(settling_steps(program, program.keep))]
    safe = [found[x].low for x in sorted(safe_steps(program))]
    settled = builder.all(_are_points(builder, points), *safe)
    return TileTests(Program(tuple(builder.steps)), kept.high, full, settled)


def safe_steps(program: Program) -> set[int]:
    """The tests of the mask's indices and divisors that bounds can show to hold."""
    if program.sound is None:
        return set()
    steps, axes, needed = program.steps, axes_of(program.steps), program.needed_for(program.keep)
    divisors = {steps[x].operands[1] for x in needed if steps[x].operation in DIVISIONS}
    tests = [steps[x].operands[1] for x in needed if steps[x].operation in READS]
    tests += [x for x in needed if steps[x].operation == "ne" and steps[x].operands[0] in divisors]

    def is_bounded(place: int) -> bool:
        name, kind, _, _ = steps[place]
        is_read = name == "lookup" and axes[place] != BOTH
        return not axes[place] or is_read or (kind != "float" and name in _BOUNDED)

    return {x for x in tests if all(map(is_bounded, program.needed_for(x)))}


def is_scanned(program: Program) -> bool:
    axes, needed = axes_of(program.steps), program.needed_for(program.keep)
    return any(program.steps[x].operation == "lookup" and axes[x] in (ROWS, KEYS) for x in needed)


def settling_test(program: Program, places: set[int]) -> tuple[Program, int]:
    """A step that is true only if each of these has one value all over the tile."""
    builder = Builder(program.steps)
    found = _bound_all(builder, program, False, *places)
    settled = _are_points(builder, [found[x] for x in sorted(places)])
    return Program(tuple(builder.steps)), settled


def settling_steps(program: Program, result: int | None) -> set[int]:
    """The operands of the reads that go by both row and key, and may yet be settled."""
    axes, flat, found = axes_of(program.steps), set[int](), set[int]()
    for place in program.needed_for(result):
        name, _, operands, _ = program.steps[place]
        if _wraps(program, place):
            is_flat = operands[2] in flat
        else:
            is_flat = name in _FLATTENING or (bool(operands) and flat.issuperset(operands))
        if is_flat or not axes[place]:
            flat.add(place)
        if name in READS and axes[operands[0]] == BOTH and operands[0] in flat:
            found.update(operands)
    return found


def _wraps(program: Program, place: int) -> bool:
    """Whether it is the choice by which a negative index counts from the end."""
    name, _, operands, _ = program.steps[place]
    return name == "where" and operands[2] in program.steps[operands[1]].operands


def _are_points(builder: Builder, found: list[Bounds]) -> int:
    return builder.all(*(builder.all(x.known, _is_point(builder, x)) for x in found))


def _bound_all(
    builder: Builder, program: Program, scans: bool, *results: int | None
) -> dict[int, Bounds]:
    always, found, axes = builder.constant(True), dict[int, Bounds](), axes_of(program.steps)
    for place in program.needed_for(*results):
        step = program.steps[place]
        operands = [found[x] for x in step.operands]
        if step.operation in ("q_idx", "kv_idx"):
            last = builder.argument(step.operation.replace("idx", "last"))
            found[place] = Bounds(place, last, always)
        elif all(x == (at, at, always) for x, at in zip(operands, step.operands, strict=True)):
            found[place] = Bounds(place, place, always)  # the same all over the tile
        elif scans and step.operation == "lookup" and axes[place] != BOTH:
            tokens = {f"{x}_idx": builder.argument(f"{x}_all") for x in ("q", "kv")}
            entries = builder.copy(program.steps, place, tokens)
            low, high = (builder.apply(x, entries) for x in SCANS)
            # Sums of hashes wrap round.
            limits = (builder.constant(-(2**48)), low), (high, builder.constant(2**48))
            found[place] = Bounds(
                low, high, builder.all(*(builder.apply("lt", *x) for x in limits))
            )
        else:
            low, high, known = _bound(builder, step, operands)
            if step.kind == "bool":
                low, high = builder.all(low, known), builder.any(high, builder.negate(known))
            found[place] = Bounds(low, high, always if step.kind == "bool" else known)
    return found


def _bound(builder: Builder, step: Step, operands: list[Bounds]) -> Bounds:
    apply, name = builder.apply, step.operation
    known = builder.all(*(x.known for x in operands))
    x, y, kind = operands[0], operands[-1], builder.steps[operands[-1].low].kind
    if kind == "bool" and name in ("bitwise_and", "bitwise_or"):
        return Bounds(apply(name, x.low, y.low), apply(name, x.high, y.high), known)
    if kind == "bool" and name == "bitwise_not":
        return Bounds(builder.negate(x.high), builder.negate(x.low), known)
    if name == "where" and kind != "float":
        return _choose(builder, *operands)
    if kind == "int" and (ends := _ends(builder, name, x, y)) is not None:
        return Bounds(ends.low, ends.high, builder.all(known, ends.known))
    # Anything else is known only where its operands have one value each.
    known = builder.all(known, *(_is_point(builder, x) for x in operands))
    lows = [x.low for x in operands]
    if name in READS:
        lows[1] = builder.all(lows[1], known)
    value = builder.add(name, step.kind, *lows)
    return Bounds(value, value, known)


def _ends(builder: Builder, name: str, x: Bounds, y: Bounds) -> Bounds | None:
    """For operations on integers."""
    apply, always, zero = builder.apply, builder.constant(True), builder.constant(0)
    if name in ("add", "minimum", "maximum"):
        return Bounds(apply(name, x.low, y.low), apply(name, x.high, y.high), always)
    if name == "sub":
        return Bounds(apply(name, x.low, y.high), apply(name, x.high, y.low), always)
    if name == "neg":
        return Bounds(apply(name, x.high), apply(name, x.low), always)
    if name == "abs":
        low = apply("maximum", apply("maximum", x.low, apply("neg", x.high)), zero)
        return Bounds(low, apply("maximum", x.high, apply("neg", x.low)), always)
    if name in ("lt", "le"):
        return Bounds(apply(name, x.high, y.low), apply(name, x.low, y.high), always)
    if name in ("eq", "ne"):
        same = builder.all(apply("le", x.high, y.low), apply("le", y.high, x.low))
        meet = builder.all(apply("le", x.low, y.high), apply("le", y.low, x.high))
        if name == "eq":
            return Bounds(same, meet, always)
        return Bounds(builder.negate(meet), builder.negate(same), always)
    if name == "mul":
        corners = [apply(name, a, b) for a in x[:2] for b in y[:2]]
        low, high = (functools.reduce(functools.partial(apply, f), corners) for f in _EXTREMES)
        # A hash's products wrap round, and then their corners bound nothing.
        most = builder.constant(2**30)
        small = [apply("lt", apply("abs", end), most) for end in (*x[:2], *y[:2])]
        return Bounds(low, high, builder.all(*small))
    if name in ("floor_divide", "remainder"):
        known = builder.all(_is_point(builder, y), apply("lt", zero, y.low))
        first, last = (apply("floor_divide", end, y.low) for end in x[:2])
        if name == "floor_divide":
            return Bounds(first, last, known)
        one_round, most = apply("eq", first, last), apply("sub", y.low, builder.constant(1))
        low = apply("where", one_round, apply(name, x.low, y.low), zero)
        return Bounds(low, apply("where", one_round, apply(name, x.high, y.low), most), known)
    if name == "int32":
        low, high = (apply(name, end) for end in x[:2])
        return Bounds(low, high, builder.all(apply("eq", low, x.low), apply("eq", high, x.high)))
    return None


_EXTREMES = "minimum", "maximum"


def _choose(builder: Builder, condition: Bounds, one: Bounds, other: Bounds) -> Bounds:
    def pick(first: int, second: int, joined: int) -> int:
        otherwise = builder.apply("where", condition.high, joined, second)
        return builder.apply("where", condition.low, first, otherwise)

    is_bool = builder.steps[one.low].kind == "bool"
    least, most = ("bitwise_and", "bitwise_or") if is_bool else _EXTREMES
    return Bounds(
        pick(one.low, other.low, builder.apply(least, one.low, other.low)),
        pick(one.high, other.high, builder.apply(most, one.high, other.high)),
        pick(one.known, other.known, builder.all(one.known, other.known)),
    )


def _is_point(builder: Builder, x: Bounds) -> int:
    if x.low == x.high:
        return builder.constant(True)
    if builder.steps[x.low].kind == "bool":
        return builder.any(x.low, builder.negate(x.high))
    return builder.apply("eq", x.low, x.high)
