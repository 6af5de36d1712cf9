"""A warpgroup's tools: register layouts, the weights' way to the tensor cores, and taking turns."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from heedful._backends.common.kernels.tiles import row_offsets

ROWS = gl.constexpr(64)
# Named barriers from here up are free: Triton takes two, and one for each partition.
FIRST_TURN_BARRIER = gl.constexpr(12)


@gluon.constexpr_function
def product_layout(columns):
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def vector_layout(layout, dtype):
    """The same rows in each thread, with 16 adjacent bytes of them: for global memory."""
    return gl.DotOperandLayout(0, layout, 128 // dtype.primitive_bitwidth)


@gluon.jit
def by_row(vector, matrix):
    """`vector` as a column that broadcasts over `matrix`. No data moves."""
    layout: gl.constexpr = gl.SliceLayout(1, matrix.type.layout)
    return gl.convert_layout(vector, layout, assert_trivial=True)[:, None]


@gluon.jit
def thread_sums(weights):
    """[rows, 4]: each thread's share of a row's sum. Adding up the shares can wait for the end."""
    return gl.sum(gl.sum(weights.reshape([ROWS, weights.shape[1] // 8, 4, 2]), 3), 1)


@gluon.jit
def pack(weights, DTYPE: gl.constexpr):
    """Round to 16 bits, two in an int32.

    LLVM splits 16-bit pairs that cross a loop's back edge, and rejoins them between the products.
    """
    even, odd = gl.split(weights.reshape([ROWS, weights.shape[1] // 2, 2]))
    KIND: gl.constexpr = "bf16x2" if gl.bfloat16 == DTYPE else "f16x2"
    CODE: gl.constexpr = "cvt.rn." + KIND + ".f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(CODE, "=r,f,f", [even, odd], gl.int32, True, 1)


@gluon.jit
def round_in_pairs(tile, DTYPE: gl.constexpr):
    """Where the results are also widened again, LLVM would round each alone, on a slower unit."""
    LAYOUT: gl.constexpr = tile.type.layout
    return _unpack_as(pack(tile, DTYPE), DTYPE, LAYOUT)


@gluon.jit
def unpack(pairs, DTYPE: gl.constexpr, accumulator):
    """As the left operand of a product into `accumulator`. No instruction is needed."""
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, accumulator.type.layout, 2)
    return _unpack_as(pairs, DTYPE, LAYOUT)


@gluon.jit
def _unpack_as(pairs, DTYPE: gl.constexpr, LAYOUT: gl.constexpr):
    halves = gl.join(pairs.to(gl.int16), (pairs >> 16).to(gl.int16)).to(DTYPE, bitcast=True)
    tile = halves.reshape([ROWS, pairs.shape[1] * 2])
    return gl.convert_layout(tile, LAYOUT, assert_trivial=True)


@gluon.jit
def store_rows(
    out, strides, sequence, head, first_row, result, DIM: gl.constexpr, WIDE: gl.constexpr
):
    """`WIDE` stores are of 8 entries, and take a little shared memory to regroup the registers."""
    DTYPE: gl.constexpr = out.dtype.element_ty
    LAYOUT: gl.constexpr = result.type.layout
    VECTORS: gl.constexpr = vector_layout(LAYOUT, gl.float16) if WIDE else LAYOUT
    result = result.to(DTYPE)
    rows = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, VECTORS))
    dims = gl.arange(0, result.shape[1], gl.SliceLayout(0, VECTORS))
    starts = row_offsets(strides, sequence, head, rows) * 8  # strides count in vectors
    inside = (rows < sequence.q_len)[:, None] & (dims < DIM)[None, :]
    gl.store(out + starts[:, None] + dims[None, :], gl.convert_layout(result, VECTORS), inside)


@gluon.jit
def await_turn(part):
    """Warpgroups start their products in turn, so that these overlap the others' softmax."""
    barrier = gl.to_tensor(part + FIRST_TURN_BARRIER)
    gl.inline_asm_elementwise("bar.sync $1, 256;", "=r,r", [barrier], gl.int32, False, 1)


@gluon.jit
def pass_turn(part, active):
    barrier = FIRST_TURN_BARRIER + gl.where(active > part + 1, part + 1, 0)
    gl.inline_asm_elementwise("bar.arrive $1, 256;", "=r,r", [barrier], gl.int32, False, 1)


@gluon.jit
def opaque(number, MAY_MOVE: gl.constexpr = False):
    """Hidden from LLVM, which would keep a register for every address that follows from it."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [number], gl.int32, MAY_MOVE, 1)
