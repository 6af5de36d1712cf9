"""Writes the users' traced functions in Triton. Kernels take them as constants, and call them."""

import functools
import linecache
import math
from dataclasses import dataclass
from typing import Any

import torch

from heedful._backends.common.records import ModScalars
from heedful._mods.bounds import safe_steps, settling_steps, settling_test, tile_tests
from heedful._mods.program import (
    ARGUMENTS,
    BOTH,
    DIVISIONS,
    READS,
    SCORES,
    Builder,
    Program,
    Step,
    axes_of,
    from_text,
)
from heedful._mods.simplify import settled, simplified
from heedful._runtime.gpu import gpu_of
from heedful._runtime.shapes import is_traced
from heedful._runtime.tuning.keys import digest, source_digest
from heedful._runtime.wide import Wide
from heedful._spec.problem import Problem

# Integers are exact, and take 32 bits where that surely holds them. That goes by a bound on every
# length and number, so a new one compiles nothing. Past the bound, all take 64 bits.
USUAL_BOUND = 2**26
NARROW, WIDE = 2**31, 2**63

_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "fmod": "%",
    "bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^",
}  # fmt: skip
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_SAME_NAME = ("abs", "exp", "exp2", "log", "log2", "sin", "cos", "erf", "floor")
_FORMS = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in _INFIX.items()},
    # Triton's interpreter would broadcast a bare comparison in its operands' type.
    **{name: f"tl.where({{0}} {sign} {{1}}, True, False)" for name, sign in _COMPARISONS.items()},
    **{name: f"tl.{name}({{0}})" for name in _SAME_NAME},
    "neg": "-{0}",
    "bitwise_not": "~{0}",
    "div": "tl.div_rn(*tl.broadcast({0}, {1}))",
    "sqrt": "tl.sqrt_rn({0})",
    "pow": "power({0}, {1})",
    "minimum": "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    "maximum": "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
    "where": "tl.where({0}, {1}, {2})",
    "floor_divide": "floor_divide({0}, {1})",
    "remainder": "remainder({0}, {1})",
    "bitwise_left_shift": "shift_left({0}, {1})",
    "bitwise_right_shift": "shift_right({0}, {1})",
    "least": "tl.min({0}, 1)",
    "most": "tl.max({0}, 1)",
    "int32": "{0}.to(tl.int32)",
    "float16": "{0}.to(tl.float16).to(tl.float32)",
    "bfloat16": "round_to_bfloat16({0})",
    "table": "read(scoring.tables, {0}, {1}).to(tl.float32)",
    "lookup": "read(scoring.lookups, {0}, {1}).to(tl.int64)",
}
_KNOWN = {*_FORMS, *ARGUMENTS, "constant", "number", "cast", "tanh"}
_TILE, _PLACES = "scoring, places", "scoring, places, corners"
_SCORES = f"{_PLACES}, product"
_SPELLINGS = {
    "product": "product", "scale": "scoring.mods.scale", "d_result": "d_result",
    "q_all": "q_all", "kv_all": "kv_all", "q_first": "corners.q_idx", "kv_first": "corners.kv_idx",
}  # fmt: skip


@dataclass(frozen=True)
class DeviceFunctions:
    """A kernel's `MODS`. `kernels/mods.py` calls them; those that a call lacks are None."""

    score: Any = None
    d_score: Any = None
    mask: Any = None
    bounds: Any = None  # of `mask` over whole tiles
    may_be_unsound: bool = False  # of `mask`
    # For tiles that are settled, as `_mods/bounds.py` has it.
    settles: Any = None  # whether those of `score` are
    settled_score: Any = None
    settled_d_score: Any = None
    settled_mask: Any = None


def why_not(problem: Problem) -> str | None:
    if problem.variant.mods is None:
        return None
    if is_traced(problem.tensors.q):
        return "takes no score_mod or mask_mod in a standalone program"
    program = from_text(problem.variant.mods)
    results = [program.score, program.keep, program.sound]
    if problem.request is not None:
        if program.why_no_gradient is not None:
            return f"has no derivative of this score_mod: {program.why_no_gradient}"
        if problem.deterministic and problem.request.wanted.tables and program.shares:
            return "adds up the gradients of a score_mod's tensors in no fixed order"
        results += [program.d_score, *sum(program.shares, ())]
    for place in program.needed_for(*results):
        if (name := program.steps[place].operation) not in _KNOWN:
            return f"takes no {name} in a score_mod or mask_mod"
    return None


def device_functions(problem: Problem) -> DeviceFunctions | None:
    if (text := problem.variant.mods) is None:
        return None
    fast_tanh = gpu_of(problem).vendor == "nvidia" and problem.dtype != torch.float32
    return _functions(text, _is_wide(problem), problem.request is not None, fast_tanh)


def mod_scalars(problem: Problem, scale: float) -> ModScalars:
    # Triton has no type for an empty tuple.
    integers, floats = (*problem.variant.mod_integers, 0), (*problem.variant.mod_floats, 0.0)
    floats = tuple(map(_in_float32, floats))
    if _is_wide(problem):
        return ModScalars(scale, tuple(map(Wide, integers)), floats, (_reciprocal(1),))
    assert problem.variant.mods is not None
    divisors = tuple(_reciprocal(integers[x]) for x in _divisors(from_text(problem.variant.mods)))
    return ModScalars(scale, integers, floats, divisors or (_reciprocal(1),))


def _reciprocal(divisor: int) -> tuple[int, int, int]:
    """A sign, a factor and a shift, with which one product divides 31 bits by it."""
    size = max(abs(divisor), 1)
    shift = (size - 1).bit_length()
    factor = -(-(1 << (31 + shift)) // size)
    return -1 if divisor < 0 else 1, factor - 2**32, shift


@functools.lru_cache(1024)
def _divisors(program: Program) -> tuple[int, ...]:
    return tuple(
        sorted({x for step in program.steps if (x := _divisor_of(program, step)) is not None})
    )


def _divisor_of(program: Program, step: Step) -> int | None:
    """The place of the number that a step divides an integer by."""
    if step.operation not in DIVISIONS:
        return None
    divisor = program.steps[step.operands[1]]
    return divisor.value if divisor.operation == "number" else None


def _is_wide(problem: Problem) -> bool:
    sizes = problem.batch, problem.heads, problem.q_len, problem.k_len
    captured = problem.tensors.tables, problem.tensors.lookups
    if any(x is not None and len(x) >= NARROW for x in captured):
        return True
    return max(*sizes, *map(abs, problem.variant.mod_integers)) >= USUAL_BOUND


def _in_float32(x: float) -> float:
    return x * math.inf if abs(x) > torch.finfo(torch.float32).max else x


@functools.lru_cache(1024)
def _functions(text: str, is_wide: bool, is_backward: bool, fast_tanh: bool) -> DeviceFunctions:
    program = from_text(text)
    writer = _Writer(WIDE if is_wide else USUAL_BOUND, _divisors(program), fast_tanh)
    found: dict[str, Any] = {}
    if program.score is not None:
        places = settling_steps(program, program.score)
        for prefix, variant in _variants(program, places, set()).items():
            found[f"{prefix}score"] = writer.define("score_mod", _SCORES, variant, variant.score)
            if is_backward and program.d_score is not None:
                found[f"{prefix}d_score"] = writer.gradients(variant, bool(places))
        if places:
            found["settles"] = writer.define("settles", _TILE, *settling_test(program, places))
    if program.keep is not None:
        places = settling_steps(program, program.keep)
        for prefix, variant in _variants(program, places, safe_steps(program)).items():
            results = variant.keep, variant.sound
            found[f"{prefix}mask"] = writer.define("mask_mod", _PLACES, variant, *results)
        found["bounds"] = writer.define(
            "mask_bounds", f"{_TILE}, q_all, kv_all", *tile_tests(program, True)
        )
    return DeviceFunctions(**found, may_be_unsound=program.sound is not None)


def _variants(program: Program, settling: set[int], safe: set[int]) -> dict[str, Program]:
    variants = {"": simplified(program)}
    if settling or safe:
        variants["settled_"] = simplified(settled(program, settling, safe))
    return variants


@dataclass(frozen=True)
class _Writer:
    usual: int  # the bound on lengths and numbers
    divisors: tuple[int, ...]
    fast_tanh: bool

    def define(self, role: str, parameters: str, program: Program, *results: int | None) -> Any:
        """A result that is None is true."""
        spelt = ", ".join("tl.cast(1, tl.int1)" if x is None else f"x{x}" for x in results)
        return _define(role, parameters, *self._lines(program, *results), f"return {spelt}")

    def gradients(self, program: Program, is_clamped: bool) -> Any:
        assert program.d_score is not None
        lines = self._lines(program, program.d_score, *sum(program.shares, ()))
        d_result = Builder(program.steps).argument("d_result")
        for place, inside, gradient in program.shares:
            counts = "real" if gradient == d_result else "(d_result != 0) & real"
            given = f"x{place}{self._narrowing}, x{inside}, x{gradient}, {counts}, {is_clamped}"
            lines += ["if d_tables is not None:", f"    add_to_table(d_tables, {given})"]
        if program.d_score == d_result:
            lines.append("return d_result")
        else:
            # The derivative of a hidden score may be anything.
            lines.append(f"return tl.where(d_result != 0, x{program.d_score}, 0.0)")
        return _define("score_mod_backward", f"{_SCORES}, d_result, real, d_tables", *lines)

    @property
    def _narrowing(self) -> str:
        """Of a place in a table."""
        return ".to(tl.int32)" if self.usual < WIDE else ""

    def _lines(self, program: Program, *results: int | None) -> list[str]:
        lines, bounds, axes = [], dict[int, int](), axes_of(program.steps)
        for place in program.needed_for(*results):
            step = program.steps[place]
            whole = [bounds[x] for x in step.operands if x in bounds]
            if step.kind == "int":
                bounds[place] = min(_bound(step, whole, self.usual), WIDE)
            dtype = _type_of(step.kind, bounds.get(place, 0))
            common = _type_of("int", max([bounds.get(place, 0), *whole]))
            operands = [f"x{x:d}" + f".to({common})" * (x in bounds) for x in step.operands]
            if step.operation in (*READS, "table_or_nan"):
                operands[0] += self._narrowing
            if (number := _divisor_of(program, step)) is not None and max(whole) < NARROW:
                divisor = f"scoring.mods.divisors[{self.divisors.index(number)}]"
                expression = f"{step.operation}_by_number({', '.join(operands)}, {divisor})"
            elif step.operation == "table_or_nan":
                repeats = f"len(places) > 4 and {axes[place] == BOTH and self.usual < WIDE}"
                expression = f"read_or_nan(scoring.tables, {', '.join(operands)}, {repeats})"
            elif step.operation == "tanh":
                expression = f"tanh({operands[0]}, {self.fast_tanh and axes[place] == SCORES})"
            else:
                expression = _expression(step, operands, dtype, axes[place] == SCORES)
            lines.append(f"x{place} = ({expression}).to({dtype})")
        return lines


def _type_of(kind: str, bound: int) -> str:
    whole = "tl.int32" if bound <= NARROW else "tl.int64"
    return {"bool": "tl.int1", "int": whole, "float": "tl.float32"}[kind]


def _bound(step: Step, operands: list[int], usual: int) -> int:
    """An integer step's value is at least the negative of this, and is less than it."""
    name = step.operation
    if name in ARGUMENTS or name == "number":
        return usual
    if name == "gap":
        return 2 * usual
    if name == "constant":
        return abs(int(step.value)) + 1
    if name == "int32":
        return NARROW
    if name in ("add", "sub"):
        return sum(operands)
    if name == "mul":
        return math.prod(operands) + 1
    if name in ("neg", "abs", "floor_divide"):
        return operands[0] + 1
    if name in ("remainder", "bitwise_right_shift"):
        return operands[name == "remainder"]
    if name in ("where", "minimum", "maximum", "bitwise_not"):
        return max(operands)
    if name in ("bitwise_and", "bitwise_or", "bitwise_xor"):
        return 1 << (max(operands) - 1).bit_length()
    return WIDE


def _expression(step: Step, operands: list[str], dtype: str, follows_score: bool) -> str:
    name, value = step.operation, step.value
    if name in ARGUMENTS:
        return f"tl.cast({_SPELLINGS.get(name, f'places.{name}')}, {dtype})"
    if name == "gap":
        return f"gap_between(places, {value:d}, {dtype})"
    if name == "number":
        numbers = "integers" if step.kind == "int" else "floats"
        return f"tl.cast(scoring.mods.{numbers}[{value:d}], {dtype})"
    if name == "constant":
        spelt = f"float('{_in_float32(value)}')" if step.kind == "float" else int(value)
        return f"tl.cast({spelt}, {dtype})"
    if name == "cast":
        return _FORMS["ne"].format(operands[0], 0) if step.kind == "bool" else operands[0]
    if name == "pow" and step.kind == "int":
        return "whole_power({}, {})".format(*operands)
    if name == "div" and follows_score:
        # This one is quicker, and 2 ulps off. A quotient of positions may go on to be rounded.
        return "{} / {}".format(*operands)
    return _FORMS[name].format(*operands)


def _define(role: str, parameters: str, *lines: str) -> Any:
    """Triton's caches tell functions apart by name, so the name follows from the text."""
    body = f"({parameters}):\n" + "".join(f"    {line}\n" for line in lines)
    helpers = map(source_digest, ("common.kernels.pointwise", "common.kernels.scores"))
    return _jit(f"{role}_{digest(body + ''.join(helpers))}", body)


@functools.cache
def _jit(name: str, body: str) -> Any:
    import triton

    from heedful._backends.common.kernels import pointwise, scores

    # Triton reads a function's text through `inspect`, which finds it in `linecache`.
    source, path = f"def {name}{body}", f"<heedful {name}>"
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    names = vars(pointwise) | {"tanh": scores.tanh, "__name__": __name__}
    exec(compile(source, path, "exec"), names)
    return triton.jit(names[name])
