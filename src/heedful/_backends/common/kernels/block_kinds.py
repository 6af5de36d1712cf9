"""From a `BlockMask`'s lists to the kind of each of its blocks."""

import triton
import triton.language as tl

from heedful._mods import block_masks

EMPTY, PARTIAL, FULL = map(tl.constexpr, (block_masks.EMPTY, block_masks.PARTIAL, block_masks.FULL))
STEP = tl.constexpr(128)


@triton.jit
def sort_blocks(kinds, counts, indices, full_counts, full_indices, width, listed, full_listed):
    """A program has one row of blocks."""
    row = tl.program_id(0).to(tl.int64)
    own = kinds + row * width
    for first in range(0, width, STEP):
        blocks = first + tl.arange(0, STEP)
        tl.store(own + blocks, EMPTY, blocks < width)
    _mark(own, width, counts + row, indices + row * listed, listed, PARTIAL)
    if full_counts is not None:
        _mark(own, width, full_counts + row, full_indices + row * full_listed, full_listed, FULL)


@triton.jit
def _mark(kinds, width, count, indices, listed, KIND: tl.constexpr):
    listed = tl.minimum(tl.load(count), listed)
    tl.debug_barrier()  # the later store counts
    for first in range(0, listed, STEP):
        places = first + tl.arange(0, STEP)
        blocks = tl.load(indices + places, places < listed, -1)
        tl.store(kinds + blocks, KIND, (blocks >= 0) & (blocks < width))
