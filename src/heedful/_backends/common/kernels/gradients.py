"""The steps that the backward kernels share.

A pass holds a tile of one side and walks the blocks of the other. By rows it holds Q and dO, and
sums dQ. By keys it holds K and V, and sums dK and dV. The second is the transpose of the first,
so one kernel makes both, and a `sequence` then names its keys first.
"""

import triton
import triton.language as tl

from heedful._backends.common.kernels.visibility import row_positions, seeing_rows, visible_keys


@triton.jit
def rows_first(sequence, BY_KEYS: tl.constexpr):
    if BY_KEYS:
        return sequence[0], sequence[3], sequence[4], sequence[1], sequence[2]
    else:
        return sequence


@triton.jit
def held_rules(tokens, sequence, rules, BY_KEYS: tl.constexpr):
    """Each held token's position among the walked ones, and those of them that it meets."""
    if BY_KEYS:
        return seeing_rows(tokens, sequence, rules)
    else:
        return row_positions(tokens, sequence, rules), visible_keys(tokens, sequence, rules)


@triton.jit
def along_rows(vector, BY_KEYS: tl.constexpr):
    """One value for each query row, shaped to broadcast over the scores."""
    if BY_KEYS:
        return vector[None, :]
    else:
        return vector[:, None]


@triton.jit
def score_gradients(weights, d_weights, delta, kept, dropout):
    if dropout is not None:
        d_weights = tl.where(kept, d_weights * dropout[1], 0.0)
    return weights * (d_weights - delta)


@triton.jit
def through_cap(gradients, capped, scoring):
    _unit, _prescale, softcap, _rescale, _alibi_stride = scoring
    if softcap is not None:
        gradients *= 1 - capped * capped
    return gradients


@triton.jit
def zero_unseeing(d_q, log_total):
    """A row that sees no key has no gradient, even beside NaN that it does not see."""
    return tl.where(log_total[:, None] == float("inf"), 0.0, d_q)


@triton.jit
def interleave_columns(sums):
    """Its own inverse. A tensor-core tile in this order goes to shared memory without conflicts."""
    ROWS: tl.constexpr = sums.shape[0]
    COLUMNS: tl.constexpr = sums.shape[1]
    fours = sums.reshape([ROWS, COLUMNS // 32, 2, 2, 2, 4])
    return fours.permute(0, 1, 4, 3, 2, 5).reshape([ROWS, COLUMNS])
