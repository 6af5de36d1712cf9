"""One pass that rounds queries, keys and values to 8 bits.

With `RUNS`, a program takes several blocks, and builds its matrices once for them all.
"""

import triton
import triton.language as tl

from heedful._backends.common.kernels.operands import load_slices, load_tile, point_at
from heedful._backends.common.kernels.overlap import wait_for_previous_kernel
from heedful._backends.common.kernels.tiles import locate_tile, transposed
from heedful._backends.common.kernels.visibility import Mask
from heedful._backends.triton.kernels.eight_bit_codes import (
    BLOCK,
    WIDEST_ROTATION,
    first_block,
    load_frame,
    round_keys,
    round_queries,
    round_values,
    row_places,
)
from heedful._backends.triton.kernels.eight_bit_frames import are_seen, frame_at


@triton.jit
def round_tokens(
    q, k, v, codes, mask_tensors, rows_first, keys_first, by_rows, by_keys, by_blocks, strides,
    mask_scalars, DIM: tl.constexpr, V_DIM: tl.constexpr, ALIGN: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK_V: tl.constexpr, RUNS: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    """The first programs take values, the next keys, and the last queries.

    The frames are the previous kernel's only results, so all else may be read while that runs.
    """
    tile = tl.program_id(0) - (0 if codes.v is None else by_blocks.order.tiles)
    if tile >= by_keys.order.tiles:
        round_query_tile(
            tile - by_keys.order.tiles, q, strides.q, codes, by_rows,
            rows_first.held, rows_first.walked, DIM, ALIGN, BLOCK_D, RUNS, OVERLAPS,
        )  # fmt: skip
    elif tile >= 0:
        _round_key_tile(
            tile, k, strides.k, codes, by_keys, keys_first, by_rows.sizes,
            Mask(*mask_tensors, *mask_scalars), DIM, ALIGN, BLOCK_D, RUNS, OVERLAPS,
        )  # fmt: skip
    elif codes.v is not None:
        _round_value_tile(
            tl.program_id(0), v, strides.v, codes, by_blocks, keys_first, by_rows.sizes,
            V_DIM, ALIGN, BLOCK_V,
        )  # fmt: skip


@triton.jit
def round_query_tile(
    tile, q, strides, codes, tiles, cu_seqlens_q, cu_seqlens_k, DIM: tl.constexpr,
    ALIGN: tl.constexpr, BLOCK_D: tl.constexpr, RUNS: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    SIZE: tl.constexpr = min(BLOCK_D, WIDEST_ROTATION)
    sizes = tiles.sizes
    sequence, head, first, _faulty = locate_tile(
        tile, sizes, tiles.order, cu_seqlens_q, cu_seqlens_k
    )
    batch = sequence.batch
    wait_for_previous_kernel(OVERLAPS)
    frame = frame_at(codes.frames, batch, head // sizes.group, sizes.heads // sizes.group, BLOCK_D)
    matrices, centres = load_frame(frame, q.dtype.element_ty, BLOCK_D, False)
    for number in tl.range(_count_blocks(sequence, first, tiles) if RUNS else 1, num_stages=2):
        rows = first + number * BLOCK + tl.arange(0, BLOCK)
        inside = rows < sequence.q_len
        q_tile = point_at(q, strides, batch, head, sequence.q_start + rows, SIZE, ALIGN)
        queries = load_slices(q_tile, strides, inside, DIM, "ieee")
        places = row_places(sequence, head, rows, sizes, cu_seqlens_q is not None)
        round_queries(queries, matrices, centres, codes, places, inside)


@triton.jit
def _round_key_tile(
    tile, k, strides, codes, tiles, boundaries, sizes, mask, DIM: tl.constexpr,
    ALIGN: tl.constexpr, BLOCK_D: tl.constexpr, RUNS: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    SIZE: tl.constexpr = min(BLOCK_D, WIDEST_ROTATION)
    sequence, head, first, block = _locate_keys(tile, tiles, boundaries, sizes)
    if (first < sequence.q_len) & (sequence.k_len > 0):
        batch = sequence.batch
        wait_for_previous_kernel(OVERLAPS)
        frame = frame_at(codes.frames, batch, head, tiles.sizes.heads, BLOCK_D)
        matrices, centres = load_frame(frame, k.dtype.element_ty, BLOCK_D, True)
        for number in tl.range(_count_blocks(sequence, first, tiles) if RUNS else 1, num_stages=2):
            own = first + number * BLOCK + tl.arange(0, BLOCK)
            k_tile = point_at(k, strides, batch, head, sequence.q_start + own, SIZE, ALIGN)
            keys = load_slices(k_tile, strides, own < sequence.q_len, DIM, "ieee")
            seen = are_seen(own, transposed(sequence), mask, head * sizes.group)
            round_keys(keys, seen, matrices, centres, codes, block + number)


@triton.jit
def _round_value_tile(
    tile, v, strides, codes, tiles, boundaries, sizes,
    V_DIM: tl.constexpr, ALIGN: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    sequence, head, first, block = _locate_keys(tile, tiles, boundaries, sizes)
    if (first < sequence.q_len) & (sequence.k_len > 0):
        own = first + tl.arange(0, BLOCK)
        v_tile = point_at(v, strides, sequence.batch, head, sequence.q_start + own, BLOCK_V, ALIGN)
        round_values(load_tile(v_tile, own < sequence.q_len, V_DIM, "ieee"), codes, block)


@triton.jit
def _locate_keys(tile, tiles, boundaries, sizes):
    """Here keys have the place of a sequence's queries. Also return their first block of codes."""
    sequence, head, first, _faulty = locate_tile(
        tile, tiles.sizes, tiles.order, boundaries.held, boundaries.walked
    )
    block = first_block(sequence.batch, sequence.q_start, head, sizes, boundaries.held is not None)
    return sequence, head, first, (block + first // BLOCK).to(tl.int64)


@triton.jit
def _count_blocks(sequence, first, tiles):
    return tl.cdiv(tl.minimum(sequence.q_len - first, tiles.order.tile_rows), BLOCK)
