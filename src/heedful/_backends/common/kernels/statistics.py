"""What the forward pass records of each row's softmax. `_spec.gradients.Results` has the format.

The backward kernels read `terms`: the same three planes, with `delta` in the place of `lse`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from heedful._backends.common.kernels.softmax import anchor_of
from heedful._backends.common.kernels.tiles import row_offsets
from heedful._runtime.records import record


@record
class RowTerms(NamedTuple):
    """A score s has the weight 2 ** ((s - row_max) * gain - log_sum)."""

    row_max: tl.tensor
    log_sum: tl.tensor
    delta: tl.tensor


@triton.jit
def store_statistics(lse, strides, sequence, head, rows, row_lse, state, factor):
    """Only `lse`, unless a stride leads to the other planes."""
    places, inside = lse + row_offsets(strides, sequence, head, rows), rows < sequence.q_len
    tl.store(places, row_lse, inside)
    if strides.plane is not None:
        tl.store(places + strides.plane, anchor_of(state.row_max), inside)
        tl.store(places + 2 * strides.plane, -tl.log2(factor) - state.excess, inside)


@triton.jit
def load_terms(terms, strides, sequence, head, rows):
    """Rows past the end have zeros."""
    offsets, inside = row_offsets(strides, sequence, head, rows), rows < sequence.q_len
    return RowTerms(
        tl.load(terms + strides.plane + offsets, inside, other=0.0),
        tl.load(terms + 2 * strides.plane + offsets, inside, other=0.0),
        tl.load(terms + offsets, inside, other=0.0),
    )
