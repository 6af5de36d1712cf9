"""Tiles of q, k, v and their like, with any strides, as operands of products."""

import triton
import triton.language as tl


@triton.jit
def point_at(tensor, strides, batch, head, tokens, WIDTH: tl.constexpr, ALIGN: tl.constexpr):
    """Pointers to [tokens, WIDTH]. Strides count in ALIGN elements, which allows vector loads."""
    starts = batch.to(tl.int64) * strides.batch + head.to(tl.int64) * strides.head
    starts += tokens.to(tl.int64) * strides.token
    dims = tl.arange(0, WIDTH)
    if strides.dim is not None:
        dims = dims.to(tl.int64) * strides.dim
    return tensor + (starts * ALIGN)[:, None] + dims[None, :]


@triton.jit
def advance(tile, strides, tokens, ALIGN: tl.constexpr):
    return tile + tokens.to(tl.int64) * strides.token * ALIGN


@triton.jit
def inside(tile, token_in_range, DIM: tl.constexpr):
    result = token_in_range[:, None]
    if tile.shape[1] > DIM:
        result &= (tl.arange(0, tile.shape[1]) < DIM)[None, :]
    return result


@triton.jit
def load_tile(tile, token_in_range, DIM: tl.constexpr, PRECISION: tl.constexpr):
    return round_for(tl.load(tile, inside(tile, token_in_range, DIM), other=0.0), PRECISION)


@triton.jit
def load_slice(
    tile, strides, FIRST: tl.constexpr, token_in_range, DIM: tl.constexpr, PRECISION: tl.constexpr
):
    offset = FIRST if strides.dim is None else FIRST * strides.dim
    return load_tile(tile + offset, token_in_range, DIM - FIRST, PRECISION)


@triton.jit
def load_slices(tile, strides, token_in_range, DIM: tl.constexpr, PRECISION: tl.constexpr):
    """The whole head dim, as a tuple of slices that are each as wide as `tile`."""
    WIDTH: tl.constexpr = tile.shape[1]
    slices = ()
    for first in tl.static_range(0, DIM, WIDTH):
        slices += (load_slice(tile, strides, first, token_in_range, DIM, PRECISION),)
    return slices


@triton.jit
def multiply_slices(rows, columns, PRECISION: tl.constexpr):
    """The dot product of each row with each column, both from `load_slices`."""
    products = tl.dot(rows[0], columns[0].T, input_precision=PRECISION)
    for index in tl.static_range(1, len(rows)):
        products += tl.dot(rows[index], columns[index].T, input_precision=PRECISION)
    return products


@triton.jit
def round_for(x, PRECISION: tl.constexpr):
    if PRECISION == "tf32":
        # Tensor cores cut the extra bits off, and that bias would add up over the keys.
        x = tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,f", [x], tl.float32, True, 1)
    return x
