"""Writes the users' traced functions in Triton. Kernels take them as constants, and call them."""

import functools
import linecache
import math
from dataclasses import dataclass
from typing import Any

import torch

from heedful._backends.common.records import ModScalars
from heedful._mods.bounds import tile_tests
from heedful._mods.program import ARGUMENTS, READS, Program, Step, from_text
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
    "tanh": "tanh({0}, False)",
    "pow": "power({0}, {1})",
    "minimum": "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    "maximum": "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
    "where": "tl.where({0}, {1}, {2})",
    "floor_divide": "floor_divide({0}, {1})",
    "remainder": "remainder({0}, {1})",
    "bitwise_left_shift": "shift_left({0}, {1})",
    "bitwise_right_shift": "shift_right({0}, {1})",
    "int32": "{0}.to(tl.int32)",
    "float16": "{0}.to(tl.float16).to(tl.float32)",
    "bfloat16": "round_to_bfloat16({0})",
    "table": "read(scoring.tables, {0}, {1}).to(tl.float32)",
    "lookup": "read(scoring.lookups, {0}, {1}).to(tl.int64)",
}
_KNOWN = {*_FORMS, *ARGUMENTS, "constant", "number", "cast"}
_PLACES = "scoring, b, h, q_idx, kv_idx"


@dataclass(frozen=True)
class DeviceFunctions:
    """A kernel's `MODS`. `kernels/mods.py` calls them; those that a call lacks are None."""

    score: Any
    d_score: Any
    mask: Any
    bounds: Any  # of `mask` over whole tiles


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
    return _functions(text, _is_wide(problem), problem.request is not None)


def mod_scalars(problem: Problem, scale: float) -> ModScalars:
    # Triton has no type for an empty tuple.
    integers, floats = (*problem.variant.mod_integers, 0), (*problem.variant.mod_floats, 0.0)
    integers = tuple(map(Wide, integers)) if _is_wide(problem) else integers
    return ModScalars(scale, integers, tuple(map(_in_float32, floats)))


def _is_wide(problem: Problem) -> bool:
    sizes = problem.batch, problem.heads, problem.q_len, problem.k_len
    captured = problem.tensors.tables, problem.tensors.lookups
    if any(x is not None and len(x) >= NARROW for x in captured):
        return True
    return max(*sizes, *map(abs, problem.variant.mod_integers)) >= USUAL_BOUND


def _in_float32(x: float) -> float:
    return x * math.inf if abs(x) > torch.finfo(torch.float32).max else x


@functools.lru_cache(1024)
def _functions(text: str, is_wide: bool, is_backward: bool) -> DeviceFunctions:
    program, bound = from_text(text), WIDE if is_wide else USUAL_BOUND
    score = d_score = mask = bounds = None
    if program.score is not None:
        lines = _lines(program, bound, program.score)
        score = _define("score_mod", f"{_PLACES}, score", *lines, f"return x{program.score}")
    if program.d_score is not None and is_backward:
        parameters = f"{_PLACES}, score, d_result, counts, d_tables"
        d_score = _define("score_mod_backward", parameters, *_gradient_lines(program, bound))
    if program.keep is not None:
        sound = "tl.cast(1, tl.int1)" if program.sound is None else f"x{program.sound}"
        lines = _lines(program, bound, program.keep, program.sound)
        mask = _define("mask_mod", _PLACES, *lines, f"return x{program.keep}, {sound}")
        tests, may, must = tile_tests(program)
        lines = _lines(tests, bound, may, must)
        bounds = _define(
            "mask_bounds", f"{_PLACES}, q_last, kv_last", *lines, f"return x{may}, x{must}"
        )
    return DeviceFunctions(score, d_score, mask, bounds)


def _gradient_lines(program: Program, bound: int) -> list[str]:
    assert program.d_score is not None
    lines = _lines(program, bound, program.d_score, *sum(program.shares, ()))
    for place, inside, gradient in program.shares:
        lines += [
            "if d_tables is not None:",
            f"    add_to_table(d_tables, x{place}, x{inside}, x{gradient}, counts)",
        ]
    if program.steps[program.d_score].operation == "d_result":
        return [*lines, "return d_result"]
    return [*lines, f"return tl.where(counts, x{program.d_score}, 0.0)"]


def _lines(program: Program, usual: int, *results: int | None) -> list[str]:
    lines, bounds, follow_score = [], dict[int, int](), set[int]()
    for place in program.needed_for(*results):
        step = program.steps[place]
        if step.operation in ("score", "d_result") or follow_score.intersection(step.operands):
            follow_score.add(place)
        whole = [bounds[x] for x in step.operands if x in bounds]
        if step.kind == "int":
            bounds[place] = min(_bound(step, whole, usual), WIDE)
        dtype = _type_of(step.kind, bounds.get(place, 0))
        common = _type_of("int", max([bounds.get(place, 0), *whole]))
        operands = [f"x{x:d}" + f".to({common})" * (x in bounds) for x in step.operands]
        if step.operation in READS and usual < WIDE:
            operands[0] += ".to(tl.int32)"
        expression = _expression(step, operands, dtype, place in follow_score)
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
        return f"tl.cast({name}, {dtype})"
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
