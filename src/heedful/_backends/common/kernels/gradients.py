"""The steps that the backward kernels share.

A pass holds a tile of one side and walks the blocks of the other. By rows it holds Q and dO, and
sums dQ. By keys it holds K and V, and sums dK and dV. The second is the transpose of the first,
so one kernel makes both, and its `sequence` is then transposed.
"""

import triton
import triton.language as tl

from heedful._backends.common.kernels.dropout import boost, drop
from heedful._backends.common.kernels.tiles import transposed
from heedful._backends.common.kernels.visibility import row_positions, seeing_rows, visible_keys


@triton.jit
def rows_first(sequence, BY_KEYS: tl.constexpr):
    if BY_KEYS:
        return transposed(sequence)
    else:
        return sequence


@triton.jit
def held_intervals(tokens, sequence, mask, BY_KEYS: tl.constexpr):
    """Each held token's position among the walked ones, and those of them that it meets."""
    if BY_KEYS:
        return seeing_rows(tokens, transposed(sequence), mask)
    else:
        return row_positions(tokens, sequence, mask), visible_keys(tokens, sequence, mask)


@triton.jit
def along_rows(vector, BY_KEYS: tl.constexpr):
    """One value for each query row, shaped to broadcast over the scores."""
    if BY_KEYS:
        return vector[None, :]
    else:
        return vector[:, None]


@triton.jit
def score_gradients(weights, d_weights, delta, kept, scoring):
    return weights * (drop(boost(d_weights, scoring), kept, scoring) - delta)


@triton.jit
def zero_unseeing(d_q, log_sum):
    """A row that sees no key has no gradient, even beside NaN that it does not see."""
    return tl.where(log_sum[:, None] == float("inf"), 0.0, d_q)


@triton.jit
def interleave_columns(sums):
    """Its own inverse. A tensor-core tile in this order goes to shared memory without conflicts."""
    ROWS: tl.constexpr = sums.shape[0]
    COLUMNS: tl.constexpr = sums.shape[1]
    fours = sums.reshape([ROWS, COLUMNS // 32, 2, 2, 2, 4])
    return fours.permute(0, 1, 4, 3, 2, 5).reshape([ROWS, COLUMNS])
