"""The backward pass for wide heads, as five plain matrix products.

The registers cannot hold a wide head's sums, so a fused pass would repeat its products for each
slice of them. It is cheaper to write a chunk's weights and score gradients to memory, and to
multiply those by dO, Q and K. Only the tiles that a walk visits are written or read.
"""

import triton
import triton.language as tl

from heedful._backends.common.kernels.dense_mask import load_mask
from heedful._backends.common.kernels.dropout import drop, keeps, start_dropout
from heedful._backends.common.kernels.gradients import (
    held_intervals,
    score_gradients,
    zero_unseeing,
)
from heedful._backends.common.kernels.operands import point_at, round_for
from heedful._backends.common.kernels.scores import Scoring, load_slope, through_cap
from heedful._backends.common.kernels.statistics import load_terms
from heedful._backends.common.kernels.tiles import Sequence
from heedful._backends.common.kernels.visibility import (
    Block,
    Mask,
    plan_key_walk,
    plan_walk,
)
from heedful._backends.triton.kernels.backward import Held, add_products, weigh


@triton.jit
def write_scores(
    q, d_out, k, v, weights_out, d_scores_out, terms, extras, tiling, strides, chunk,
    DIM: tl.constexpr, V_DIM: tl.constexpr, ALIGN: tl.constexpr, TILE: tl.constexpr,
    STEP: tl.constexpr, PRECISION: tl.constexpr, FAST_TANH: tl.constexpr,
):  # fmt: skip
    """One tile of the weights and of the products' gradients. Both are [planes, rows, keys]."""
    mask, scoring = Mask(*extras.mask, *tiling.mask), Scoring(*extras.scoring, *tiling.scoring)
    sizes, number = tiling.sizes, tl.program_id(0)
    key_tile, number = number % chunk.key_tiles, number // chunk.key_tiles
    row_tile, plane = number % chunk.row_tiles, number // chunk.row_tiles
    batch = (chunk.first_plane + plane) // sizes.heads
    head = (chunk.first_plane + plane) % sizes.heads
    sequence = Sequence(batch, 0, sizes.q_len, 0, sizes.k_len)
    first_row, key = (chunk.first_row_tile + row_tile) * TILE, key_tile * TILE
    walk = plan_walk(first_row, first_row + TILE - 1, sequence, mask, None, TILE)
    if (key_tile < walk.first_block) | (key_tile >= walk.first_block + walk.steps):
        return

    columns = tl.arange(0, TILE)
    rows, kv_head = first_row + columns, head // sizes.group
    # Tokens past the end repeat the last one. Such keys are hidden, and such rows meet zeros.
    own_rows = tl.minimum(rows, sizes.q_len - 1)
    own_keys = tl.minimum(key + columns, sizes.k_len - 1)
    products = _dots(
        point_at(q, strides.q, batch, head, own_rows, STEP, ALIGN), strides.q,
        point_at(k, strides.k, batch, kv_head, own_keys, STEP, ALIGN), strides.k, DIM, PRECISION,
    )  # fmt: skip
    d_weights = _dots(
        point_at(d_out, strides.d_out, batch, head, own_rows, STEP, ALIGN), strides.d_out,
        point_at(v, strides.v, batch, kv_head, own_keys, STEP, ALIGN), strides.v, V_DIM, PRECISION,
    )  # fmt: skip
    bias = None
    if mask.dense is not None:
        bias = load_mask(mask, sequence, head, rows, key, columns)
    by_row = load_terms(terms, tiling.lse_strides, sequence, head, own_rows)
    positions, intervals = held_intervals(rows, sequence, mask, False)
    held = Held(positions, intervals, load_slope(scoring, batch, head))
    block = Block(key, key < walk.full_start, key + TILE > walk.full_stop, True)
    weights, capped = weigh(
        products, block, bias, by_row, held, None, mask, scoring, FAST_TANH, False, None
    )
    kept = keeps(scoring, start_dropout(scoring, batch, head, rows, 0), key, columns)
    d_scores = score_gradients(weights, d_weights, by_row.delta[:, None], kept, scoring)

    places = _tile_at(chunk, plane, row_tile, key_tile, TILE) + columns[:, None] * TILE + columns
    tl.store(weights_out + places, drop(weights, kept, scoring))
    tl.store(d_scores_out + places, through_cap(d_scores, capped, scoring))


@triton.jit
def multiply_scores(
    scores, factors, result, terms, extras, tiling, strides, chunk, group_heads, scale,
    DIM: tl.constexpr, ALIGN: tl.constexpr, TILE: tl.constexpr, WIDTH: tl.constexpr,
    STEP: tl.constexpr, PRECISION: tl.constexpr, BY_KEYS: tl.constexpr,
):  # fmt: skip
    """`WIDTH` dims of one tile of dQ, or `BY_KEYS` of dK or dV. The longest sums go first."""
    mask, sizes = Mask(*extras.mask, *tiling.mask), tiling.sizes
    SLICES: tl.constexpr = (DIM + WIDTH - 1) // WIDTH
    STEPS: tl.constexpr = TILE // STEP
    first_dim, number = tl.program_id(0) % SLICES * WIDTH, tl.program_id(0) // SLICES
    groups = chunk.planes // group_heads
    first_plane, tile = number % groups * group_heads, number // groups
    batch = (chunk.first_plane + first_plane) // sizes.heads
    first_head = (chunk.first_plane + first_plane) % sizes.heads
    sequence = Sequence(batch, 0, sizes.q_len, 0, sizes.k_len)
    own, some = tl.arange(0, TILE), tl.arange(0, STEP)
    if BY_KEYS:
        tokens, length, walked_length = tile * TILE + own, sizes.k_len, sizes.q_len
        walk = plan_key_walk(tokens, sequence, mask, None, TILE)
        first = tl.maximum(walk.first_block, chunk.first_row_tile)
        stop = tl.minimum(walk.first_block + walk.steps, chunk.first_row_tile + chunk.row_tiles)
    else:
        tile = chunk.row_tiles - 1 - tile
        first_row = (chunk.first_row_tile + tile) * TILE
        tokens, length, walked_length = first_row + own, sizes.q_len, sizes.k_len
        walk = plan_walk(first_row, first_row + TILE - 1, sequence, mask, None, TILE)
        first, stop = walk.first_block, walk.first_block + walk.steps

    in_dims = (tl.arange(0, WIDTH) < (DIM - first_dim if DIM % WIDTH else WIDTH))[None, :]
    factors += first_dim if strides.factors.dim is None else first_dim * strides.factors.dim
    sums = (tl.zeros([TILE, WIDTH], tl.float32),)
    for member in range(group_heads):
        plane, head = first_plane + member, first_head + member
        source = head if BY_KEYS else head // sizes.group
        for step in range(first * STEPS, stop * STEPS):
            within, walked = step % STEPS * STEP + some, step * STEP + some
            if BY_KEYS:
                at = _tile_at(chunk, plane, step // STEPS - chunk.first_row_tile, tile, TILE)
                left = tl.load(scores + at + within[:, None] * TILE + own[None, :]).T
            else:
                at = _tile_at(chunk, plane, tile, step // STEPS, TILE)
                left = tl.load(scores + at + own[:, None] * TILE + within[None, :])
            places = point_at(factors, strides.factors, batch, source, walked, WIDTH, ALIGN)
            right = tl.load(places, (walked < walked_length)[:, None] & in_dims, other=0.0)
            sums = add_products(sums, left, (round_for(right, PRECISION),), PRECISION)

    total = sums[0] * scale
    if not BY_KEYS:
        total = zero_unseeing(
            total, load_terms(terms, tiling.lse_strides, sequence, first_head, tokens).log_sum
        )
    head = first_head // group_heads
    places = point_at(result + first_dim, strides.result, batch, head, tokens, WIDTH, ALIGN)
    tl.store(places, total, (tokens < length)[:, None] & in_dims)


@triton.jit
def _tile_at(chunk, plane, row_tile, key_tile, TILE: tl.constexpr):
    """Each tile is contiguous."""
    number = (plane * chunk.row_tiles + row_tile) * chunk.key_tiles + key_tile
    return number.to(tl.int64) * (TILE * TILE)


@triton.jit
def _dots(rows, row_strides, keys, key_strides, DIM: tl.constexpr, PRECISION: tl.constexpr):
    STEP: tl.constexpr = rows.shape[1]
    sums = (tl.zeros([rows.shape[0], keys.shape[0]], tl.float32),)
    for first in range(0, DIM, STEP):
        left = _load_dims(rows, row_strides, first, DIM)
        right = round_for(_load_dims(keys, key_strides, first, DIM), PRECISION)
        sums = add_products(sums, left, (right.T,), PRECISION)
    return sums[0]


@triton.jit
def _load_dims(tile, strides, first, DIM: tl.constexpr):
    STEP: tl.constexpr = tile.shape[1]
    places = tile + (first if strides.dim is None else first * strides.dim)
    if DIM // STEP * STEP == DIM:
        return tl.load(places)
    else:
        return tl.load(places, (first + tl.arange(0, STEP) < DIM)[None, :], other=0.0)
