"""Dropout in three instructions a score. LLVM would gather the tests into words of bits."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from heedful._backends.common.kernels.dropout import hash_factors

_DROP = gl.constexpr(
    "{ .reg .pred kept; .reg .s32 hash; mul.lo.s32 hash, $2, $3; setp.ge.s32 kept, hash, $4;"
    " selp.f32 $0, $1, 0f00000000, kept; }"
)


@gluon.jit
def drop(tile, scoring, hashes, first_column):
    if scoring.seed is not None:
        columns = gl.arange(0, tile.shape[1], gl.SliceLayout(0, tile.type.layout))
        shared, fine = hash_factors(hashes, first_column, columns)
        # With zero, which ptxas cannot know. It would regroup the product into 32 registers.
        shared ^= first_column >> 31
        operands = tile, shared, fine, scoring.dropout_threshold
        tile = gl.inline_asm_elementwise(_DROP, "=f,f,r,r,r", operands, gl.float32, True, 1)
    return tile
