"""One pass that rounds queries, keys and values to 8 bits.

With `STAGES` above 1, a program takes a run of blocks. It then builds its matrices once, and loads
each block while it rounds the one before.
"""

import triton
import triton.language as tl

from heedful._backends.common.kernels.operands import load_slices, load_tile, point_at
from heedful._backends.common.kernels.overlap import prefetch, wait_for_previous_kernel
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
    BLOCK_D: tl.constexpr, BLOCK_V: tl.constexpr, STAGES: tl.constexpr, OVERLAPS: tl.constexpr,
    AHEAD: tl.constexpr, APART: tl.constexpr,
):  # fmt: skip
    """The first programs take values, the next keys, and the last queries.

    The frames are the previous kernel's only results, so all else may be read while that runs.
    """
    tile = tl.program_id(0) - (0 if codes.v is None or APART else by_blocks.order.tiles)
    if tile >= by_keys.order.tiles:
        round_query_tile(
            tile - by_keys.order.tiles, q, strides.q, codes, by_rows,
            rows_first.held, rows_first.walked, DIM, ALIGN, BLOCK_D, STAGES, OVERLAPS, AHEAD,
        )  # fmt: skip
    elif tile >= 0:
        _round_key_tile(
            tile, k, strides.k, codes, by_keys, keys_first, by_rows.sizes,
            Mask(*mask_tensors, *mask_scalars), DIM, ALIGN, BLOCK_D, STAGES, OVERLAPS, AHEAD,
        )  # fmt: skip
    elif codes.v is not None and not APART:
        _round_value_tile(
            tl.program_id(0), v, strides.v, codes, by_blocks, keys_first, by_rows.sizes,
            V_DIM, ALIGN, BLOCK_V,
        )  # fmt: skip


@triton.jit
def round_value_tokens(
    v, codes, keys_first, by_rows, by_blocks, strides,
    V_DIM: tl.constexpr, ALIGN: tl.constexpr, BLOCK_V: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    """Values need no frames. One program waits for those, so that the next kernel need not."""
    if OVERLAPS:
        tl.inline_asm_elementwise("griddepcontrol.launch_dependents;", "=r", [], tl.int32, False, 1)
    _round_value_tile(
        tl.program_id(0), v, strides.v, codes, by_blocks, keys_first, by_rows.sizes,
        V_DIM, ALIGN, BLOCK_V,
    )  # fmt: skip
    if tl.program_id(0) == tl.num_programs(0) - 1:
        wait_for_previous_kernel(OVERLAPS)


@triton.jit
def round_query_tile(
    tile, q, strides, codes, tiles, cu_seqlens_q, cu_seqlens_k, DIM: tl.constexpr,
    ALIGN: tl.constexpr, BLOCK_D: tl.constexpr, STAGES: tl.constexpr, OVERLAPS: tl.constexpr,
    AHEAD: tl.constexpr,
):  # fmt: skip
    SIZE: tl.constexpr = min(BLOCK_D, WIDEST_ROTATION)
    sizes = tiles.sizes
    sequence, head, first, _faulty = locate_tile(
        tile, sizes, tiles.order, cu_seqlens_q, cu_seqlens_k
    )
    batch = sequence.batch
    stop = tl.minimum(first + tiles.order.tile_rows, sequence.q_len)
    for step in tl.static_range(AHEAD):  # memory is idle until the frames come
        _ask_for(q, strides, sequence, head, first + step * BLOCK, stop, DIM, ALIGN)
    wait_for_previous_kernel(OVERLAPS)
    frame = frame_at(codes.frames, batch, head // sizes.group, sizes.heads // sizes.group, BLOCK_D)
    matrices, centres = load_frame(frame, q.dtype.element_ty, BLOCK_D, False)
    for number in tl.range(tl.cdiv(stop - first, BLOCK) if STAGES > 0 else 1, num_stages=STAGES):
        if STAGES > 0 and AHEAD > 0:
            _ask_for(q, strides, sequence, head, first + (number + AHEAD) * BLOCK, stop, DIM, ALIGN)
        rows = first + number * BLOCK + tl.arange(0, BLOCK)
        inside = rows < sequence.q_len
        q_tile = point_at(q, strides, batch, head, sequence.q_start + rows, SIZE, ALIGN)
        queries = load_slices(q_tile, strides, inside, DIM, "ieee")
        places = row_places(sequence, head, rows, sizes, cu_seqlens_q is not None)
        round_queries(queries, matrices, centres, codes, places, inside)


@triton.jit
def _round_key_tile(
    tile, k, strides, codes, tiles, boundaries, sizes, mask, DIM: tl.constexpr,
    ALIGN: tl.constexpr, BLOCK_D: tl.constexpr, STAGES: tl.constexpr, OVERLAPS: tl.constexpr,
    AHEAD: tl.constexpr,
):  # fmt: skip
    SIZE: tl.constexpr = min(BLOCK_D, WIDEST_ROTATION)
    sequence, head, first, block = _locate_keys(tile, tiles, boundaries, sizes)
    if (first < sequence.q_len) & (sequence.k_len > 0):
        batch = sequence.batch
        stop = tl.minimum(first + tiles.order.tile_rows, sequence.q_len)
        for step in tl.static_range(AHEAD):  # memory is idle until the frames come
            _ask_for(k, strides, sequence, head, first + step * BLOCK, stop, DIM, ALIGN)
        wait_for_previous_kernel(OVERLAPS)
        frame = frame_at(codes.frames, batch, head, tiles.sizes.heads, BLOCK_D)
        matrices, centres = load_frame(frame, k.dtype.element_ty, BLOCK_D, True)
        for number in tl.range(tl.cdiv(stop - first, BLOCK) if STAGES > 0 else 1, num_stages=STAGES):
            if STAGES > 0 and AHEAD > 0:
                _ask_for(k, strides, sequence, head, first + (number + AHEAD) * BLOCK, stop, DIM, ALIGN)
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
def _ask_for(x, strides, sequence, head, first, stop, DIM: tl.constexpr, ALIGN: tl.constexpr):
    """Start bringing a block to L2, unless it lies past `stop`."""
    if strides.dim is None:
        if first < stop:
            pieces = tl.arange(0, 4 * BLOCK)
            tokens = sequence.q_start + tl.minimum(first + pieces // 4, stop - 1)
            starts = point_at(x, strides, sequence.batch, head, tokens, 1, ALIGN)
            prefetch(starts + tl.minimum(pieces % 4 * 32, DIM - 1)[:, None], "L2")
