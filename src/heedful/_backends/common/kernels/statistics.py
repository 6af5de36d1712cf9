"""What the forward pass records of each row's softmax. `_spec.gradients.Results` has the format.

The backward kernels read `terms`: the same three planes, with `delta` in the place of `lse`.
"""

import triton
import triton.language as tl

from heedful._backends.common.kernels.softmax import anchor_of
from heedful._backends.common.kernels.tiles import row_offsets


@triton.jit
def store_statistics(lse, strides, sequence, head, rows, row_lse, state, factor):
    """Only `lse`, unless there is a fourth stride that leads to the other planes."""
    places, inside = lse + row_offsets(strides, sequence, head, rows), rows < sequence[2]
    tl.store(places, row_lse, inside)
    if len(strides) == 4:
        top, excess = state
        tl.store(places + strides[3], anchor_of(top), inside)
        tl.store(places + 2 * strides[3], -tl.log2(factor) - excess, inside)


@triton.jit
def load_terms(by_row, sequence, head, rows):
    """Return (top, log_total, delta) of each row, and zeros past the end."""
    terms, strides = by_row
    offsets, inside = row_offsets(strides, sequence, head, rows), rows < sequence[2]
    return (
        tl.load(terms + strides[3] + offsets, inside, other=0.0),
        tl.load(terms + 2 * strides[3] + offsets, inside, other=0.0),
        tl.load(terms + offsets, inside, other=0.0),
    )
