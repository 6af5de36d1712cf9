"""Reading the table of a quantized cache's centres, which `_core/centres.py` defines.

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
def load_entries(table, slots, dims, DIM: tl.constexpr):
    pointers = entry_pointers(table, slots, dims, DIM)
    if dims.shape[0] == DIM:
        return tl.load(pointers)
    else:
        return tl.load(pointers, (dims < DIM)[None, :], other=0.0)
