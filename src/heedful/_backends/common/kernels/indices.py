"""Reading `indices`, whose meaning `_spec/indices.py` gives."""

from typing import NamedTuple

import triton
import triton.language as tl

from heedful._runtime.records import record


@record
class Chosen(NamedTuple):
    """A block of one query's keys."""

    slots: tl.tensor  # all in range
    live: tl.tensor
    wrong: tl.tensor


@triton.jit
def find_chosen(mask, sequence, kv_head, token, places, stop, INDEX_BLOCK: tl.constexpr):
    """`places` counts through the keys that the token's indices name, and ends at `stop`."""
    strides = mask.index_strides
    start = sequence.batch.to(tl.int64) * strides.batch + kv_head.to(tl.int64) * strides.head
    start += tl.cast(sequence.q_start + token, tl.int64) * strides.row
    index = tl.load(mask.indices + start + places // INDEX_BLOCK, places < stop, other=-1)
    wrong = (index < -1) | (index >= (sequence.k_len + INDEX_BLOCK - 1) // INDEX_BLOCK)
    slots = index.to(tl.int32) * INDEX_BLOCK + places % INDEX_BLOCK
    live = ~wrong & (index >= 0) & (slots < sequence.k_len)
    return Chosen(tl.where(live, slots, 0), live, wrong)
