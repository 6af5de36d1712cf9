"""A copy of a mask whose rows start at multiples of 16 bytes, as TMA needs."""

import triton
import triton.language as tl

from heedful._backends.common.kernels.overlap import wait_for_previous_kernel


@triton.jit
def pad_rows(mask, padded, sizes, strides, VECTORS: tl.constexpr):
    """Each program writes so many vectors of 8 entries, which follow each other in one head."""
    in_row = tl.cdiv(sizes.length, 8)
    in_head = in_row * sizes.height
    parts = tl.cdiv(in_head, VECTORS)
    plane = tl.program_id(0) // parts
    vectors = (tl.program_id(0) % parts * VECTORS + tl.arange(0, VECTORS))[:, None]
    entries, real = tl.arange(0, 8)[None, :], vectors < in_head
    rows, keys = vectors // in_row, vectors % in_row * 8 + entries
    mask += (plane // sizes.heads) * strides.batch + (plane % sizes.heads) * strides.head
    places = mask + rows * strides.row + (keys if strides.key is None else keys * strides.key)
    wait_for_previous_kernel(True)
    tile = tl.load(places, real & (keys < sizes.length), other=0.0)
    tl.store(padded + (plane.to(tl.int64) * in_head + vectors) * 8 + entries, tile, real)
