"""Reading `indices`, whose meaning `_spec/indices.py` gives."""

from typing import NamedTuple

import triton
import triton.language as tl

from heedful._backends.common.kernels.visibility import visible_keys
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
    index = load_indices(mask, sequence, kv_head, token, places, stop, INDEX_BLOCK)
    return choose(index, sequence, places, INDEX_BLOCK)


@triton.jit
def load_indices(mask, sequence, kv_head, token, places, stop, INDEX_BLOCK: tl.constexpr):
    own = indices_of(mask, sequence, kv_head, token)
    return tl.load(own + places // INDEX_BLOCK, places < stop, other=-1)


@triton.jit
def indices_of(mask, sequence, kv_head, token):
    strides = mask.index_strides
    start = sequence.batch.to(tl.int64) * strides.batch + kv_head.to(tl.int64) * strides.head
    return mask.indices + (start + tl.cast(sequence.q_start + token, tl.int64) * strides.row)


@triton.jit
def choose(index, sequence, places, INDEX_BLOCK: tl.constexpr):
    wrong = (index < -1) | (index >= (sequence.k_len + INDEX_BLOCK - 1) // INDEX_BLOCK)
    slots = index.to(tl.int32) * INDEX_BLOCK + places % INDEX_BLOCK
    live = ~wrong & (index >= 0) & (slots < sequence.k_len)
    return Chosen(tl.where(live, slots, 0), live, wrong)


@triton.jit
def is_seen_by(token, slots, sequence, mask):
    """As far as causality, a window, a prefix and documents decide that."""
    seen = visible_keys(token, sequence, mask)
    in_lead = (slots >= seen.lead_start) & (slots < seen.lead_stop)
    return (slots < seen.stop) & ((slots >= seen.start) | in_lead)
