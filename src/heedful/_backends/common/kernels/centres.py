"""Reading the table of a quantized cache's centres, which `_cache/centres.py` defines.

`head` counts through the heads of all items.
"""

import triton
import triton.language as tl

EXACT_KEYS = tl.constexpr(16)


@triton.jit
def entry_pointers(source, head, slots, dims, DIM: tl.constexpr):
    entries = head.to(tl.int64) * (EXACT_KEYS + 1) + tl.minimum(slots, EXACT_KEYS)
    return source.centres + (entries * DIM)[:, None] + dims[None, :]


@triton.jit
def load_entries(source, head, slots, wanted, dims, DIM: tl.constexpr):
    """`wanted` may be None, for all."""
    inside = (dims < DIM)[None, :]
    if wanted is not None:
        inside &= wanted[:, None]
    return tl.load(entry_pointers(source, head, slots, dims, DIM), inside, other=0.0)
