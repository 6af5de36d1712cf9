"""Reading the table of a quantized cache's centres, which `_cache/centres.py` defines.

A table is (the tensor, the number of an item's head in it).
"""

import triton
import triton.language as tl

EXACT_KEYS = tl.constexpr(16)


@triton.jit
def entry_pointers(table, slots, dims, DIM: tl.constexpr):
    centres, head = table
    entries = head.to(tl.int64) * (EXACT_KEYS + 1) + tl.minimum(slots, EXACT_KEYS)
    return centres + (entries * DIM)[:, None] + dims[None, :]


@triton.jit
def load_entries(table, slots, wanted, dims, DIM: tl.constexpr):
    """`wanted` may be None, for all."""
    inside = (dims < DIM)[None, :]
    if wanted is not None:
        inside &= wanted[:, None]
    return tl.load(entry_pointers(table, slots, dims, DIM), inside, other=0.0)
