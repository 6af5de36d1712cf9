"""Products that leave out the padding of a head dim.

Buffers and accumulators are as wide as a power of two. A product takes their first half, and of
the second only what the head dim needs.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from heedful._backends.hopper.kernels.warpgroup import ROWS, product_layout


@gluon.constexpr_function
def tail_of(dim, buffers):
    """The width of the second piece, or 0 for one piece."""
    half = buffers.shape[-1] // 2  # a narrow head's time goes to the softmax
    return next((x for x in (16, 32, 64) if half >= 64 and 0 < dim - half <= x < half), 0)


@gluon.jit
def cut(matrix, TAIL: gl.constexpr):
    """A matrix in shared memory, as a tuple of its pieces."""
    HALF: gl.constexpr = matrix.shape[1] // 2
    if TAIL == 0:
        return (matrix,)
    else:
        return matrix.slice(0, HALF, dim=1), matrix.slice(HALF, TAIL, dim=1)


@gluon.jit
def start_dots(rows, columns):
    """Start the dot product of each row with each column, both in pieces."""
    N: gl.constexpr = columns[0].shape[0]
    dots = gl.zeros([ROWS, N], gl.float32, product_layout(N))
    for piece in gl.static_range(len(rows)):
        right = columns[piece].permute((1, 0))
        dots = warpgroup_mma(rows[piece], right, dots, use_acc=piece > 0, is_async=True)
    return dots


@gluon.jit
def start_sums(operand, pieces, accumulator, adds=True):
    """Start `operand` times each piece, into its part of the accumulator or in place of it."""
    if len(pieces) == 1:
        return (warpgroup_mma(operand, pieces[0], accumulator, use_acc=adds, is_async=True),)
    else:
        front, tail = _halves(accumulator)
        for _ in gl.static_range(4):
            if tail.shape[1] > pieces[1].shape[1]:
                tail, _padding = _halves(tail)
        started = _start_sum(operand, pieces[0], front, adds)
        return started, _start_sum(operand, pieces[1], tail, adds)


@gluon.jit
def finish_sums(started, operand, PENDING: gl.constexpr):
    """Wait until only so many later products are pending, and return the whole accumulator."""
    if len(started) == 1:
        accumulator, operand = warpgroup_mma_wait(PENDING, deps=[started[0], operand])
    else:
        front, tail, operand = warpgroup_mma_wait(PENDING, deps=[started[0], started[1], operand])
        for _ in gl.static_range(4):
            if tail.shape[1] < front.shape[1]:
                tail = _beside(tail, gl.zeros_like(tail))
        accumulator = _beside(front, tail)
    return accumulator


@gluon.jit
def _start_sum(operand, piece, sums, adds):
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, sums.type.layout, 2)
    left = gl.convert_layout(operand, LAYOUT, assert_trivial=True)
    return warpgroup_mma(left, piece, sums, use_acc=adds, is_async=True)


@gluon.jit
def _halves(tile):
    HALF: gl.constexpr = tile.shape[1] // 2
    left, right = gl.split(tile.reshape([ROWS, 2, HALF]).permute(0, 2, 1))
    return (
        gl.convert_layout(left, product_layout(HALF), assert_trivial=True),
        gl.convert_layout(right, product_layout(HALF), assert_trivial=True),
    )


@gluon.jit
def _beside(left, right):
    WIDTH: gl.constexpr = 2 * left.shape[1]
    tile = gl.join(left, right).permute(0, 2, 1).reshape([ROWS, WIDTH])
    return gl.convert_layout(tile, product_layout(WIDTH), assert_trivial=True)
