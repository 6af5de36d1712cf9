"""Rotary embedding, at positions that each sequence reads on the device."""

import triton
import triton.language as tl

from heedful._backends.common.kernels.overlap import wait_for_previous_kernel
from heedful._backends.common.kernels.stored import Place, row_tile


@triton.jit
def rotate_rows(x, out, cos, sin, firsts, scalars, CONFIG: tl.constexpr):
    """Token t of a sequence goes to position `first + t * step`. Dims past the pairs are copied."""
    X: tl.constexpr = CONFIG.source
    OUT: tl.constexpr = CONFIG.out
    PAIRS: tl.constexpr = CONFIG.pairs
    HALF: tl.constexpr = CONFIG.pair_block
    heads, tokens = scalars.heads, scalars.tokens
    rows = tl.program_id(0) * CONFIG.rows + tl.arange(0, CONFIG.rows)
    if CONFIG.tokens_adjacent:
        head, token = rows // tokens % heads, rows % tokens
    else:
        head, token = rows % heads, rows // heads % tokens
    batch = rows // heads // tokens
    real = batch < scalars.batch
    place = Place(batch, head, 0, token, real)

    pairs = tl.arange(0, HALF)
    wait_for_previous_kernel(CONFIG.overlaps)
    if CONFIG.interleaved:
        dims = tl.arange(0, 2 * HALF)
        both = _load(x, scalars.x_strides, place, dims, 2 * PAIRS, X)
        first, second = both.reshape(CONFIG.rows, HALF, 2).split()
    else:
        first = _load(x, scalars.x_strides, place, pairs, PAIRS, X)
        second = _load(x, scalars.x_strides, place, PAIRS + pairs, 2 * PAIRS, X)

    position = tl.load(firsts + batch, real, other=0) + token.to(tl.int64) * scalars.step
    nearest = tl.minimum(tl.maximum(position, 0), scalars.positions - 1)[:, None]
    cosines = _load_angles(cos + nearest * CONFIG.cos_stride, pairs, PAIRS)
    sines = _load_angles(sin + nearest * CONFIG.sin_stride, pairs, PAIRS)
    cosines = tl.where(nearest == position[:, None], cosines, float("nan"))

    first, second = first * cosines - second * sines, first * sines + second * cosines
    if CONFIG.interleaved:
        both = tl.join(first, second).reshape(CONFIG.rows, 2 * HALF)
        _store(out, scalars.out_strides, place, dims, 2 * PAIRS, both, OUT)
    else:
        _store(out, scalars.out_strides, place, pairs, PAIRS, first, OUT)
        _store(out, scalars.out_strides, place, PAIRS + pairs, 2 * PAIRS, second, OUT)

    if X.width > 2 * PAIRS:
        rest = 2 * PAIRS + tl.arange(0, X.block)
        copied = _load(x, scalars.x_strides, place, rest, X.width, X)
        _store(out, scalars.out_strides, place, rest, X.width, copied, OUT)


@triton.jit
def _load_angles(starts, pairs, PAIRS: tl.constexpr):
    """Every head reads them, so they are to stay in L2 while the rows stream through it."""
    real = (pairs < PAIRS)[None, :]
    return tl.load(starts + pairs[None, :], real, 0.0, eviction_policy="evict_last").to(tl.float32)


@triton.jit
def _load(tensor, strides, place, dims, STOP: tl.constexpr, LAYOUT: tl.constexpr):
    pointers, inside = row_tile(tensor, strides, place, dims, LAYOUT)
    return tl.load(pointers, inside & (dims < STOP)[None, :], other=0.0).to(tl.float32)


@triton.jit
def _store(tensor, strides, place, dims, STOP: tl.constexpr, tile, LAYOUT: tl.constexpr):
    pointers, inside = row_tile(tensor, strides, place, dims, LAYOUT)
    tl.store(pointers, tile, inside & (dims < STOP)[None, :])
