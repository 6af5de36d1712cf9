"""Assembly over all of a thread's entries of a tile, each of which is changed in place.

ptxas uses predicates well only where it sees a row's entries together, and Triton compiles one long
text far sooner than as many operations. A thread's entries go by its two rows in pairs.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def rescale(accumulator, decay):
    """Most rows' maxima stay as they were, and lanes that skip the product spend no power on it."""
    TEST: gl.constexpr = "setp.neu.f32 p, {row}, 1.0;"
    return _apply(accumulator, decay, "f", TEST, "@p mul.f32 {entry}, {entry}, {row};")


@gluon.jit
def hide_by_bits(scores, words):
    """`words` has the scores' shape. One instruction makes predicates of seven of a word's bits."""
    TEST: gl.constexpr = "and.b32 t, {row}, {bit}; setp.ne.b32 p, t, 0;"
    HIDE: gl.constexpr = "selp.f32 {entry}, 0fFF800000, {entry}, p;"
    return _apply(scores, words, "r", "", TEST + HIDE)


@gluon.jit
def _apply(tile, by_row, KIND: gl.constexpr, FOR_ROW: gl.constexpr, FOR_ENTRY: gl.constexpr):
    COUNT: gl.constexpr = tile.shape[1] // 2
    CODE: gl.constexpr = _code(COUNT, FOR_ROW, FOR_ENTRY)
    OPERANDS: gl.constexpr = _operands(COUNT, KIND)
    return gl.inline_asm_elementwise(CODE, OPERANDS, [tile, by_row], gl.float32, True, COUNT)


@gluon.constexpr_function
def _code(count, for_row, for_entry):
    lines = []
    for first in (0, 2):
        row = f"${2 * count + first}"
        lines.append(for_row.format(row=row))
        for n in range(count // 2):
            entry = f"${first + n // 2 * 4 + n % 2}"
            lines.append(for_entry.format(row=row, entry=entry, bit=1 << n))
    return "{ .reg .pred p; .reg .b32 t; " + " ".join(lines) + " }"


@gluon.constexpr_function
def _operands(count, kind):
    return ",".join(["=f"] * count + [str(n) for n in range(count)] + [kind] * count)
