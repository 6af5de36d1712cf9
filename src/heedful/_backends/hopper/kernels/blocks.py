"""Attention over chosen blocks on Hopper.

One token's heads are too few rows to pay for reading its blocks. So a tile is a few tokens, and
reads each block that any of them chose. Its warpgroups skip those that none of their tokens did.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from heedful._backends.common.kernels.remainder import remainder_of, undo_max_rounding
from heedful._backends.common.kernels.scores import Scoring, change_scores, load_slope
from heedful._backends.common.kernels.softmax import (
    normalise,
    softmax_advance,
    softmax_finish,
    softmax_start,
    softmax_weights,
)
from heedful._backends.common.kernels.statistics import store_statistics
from heedful._backends.common.kernels.tiles import locate_tile, nan_if, row_offsets
from heedful._backends.common.kernels.visibility import (
    Block,
    Mask,
    hide_invisible,
    row_positions,
    visible_keys,
)
from heedful._backends.hopper.kernels.attend import Outputs
from heedful._backends.hopper.kernels.ring import as_matrix, keys_at, make_ring
from heedful._backends.hopper.kernels.versions import barrier, tma_load
from heedful._backends.hopper.kernels.warpgroup import (
    ROWS,
    by_row,
    pack,
    product_layout,
    thread_sums,
    unpack,
)
from heedful._runtime.records import record

KEYS = gl.constexpr(64)  # of a step
WARPGROUPS = gl.constexpr(3)


@record
class Feed(NamedTuple):
    k: Any  # a ring
    v: Any  # buffers, by its slots
    steps: Any  # by its slots: the first key, and the bits of the tokens that chose it


@record
class Tile(NamedTuple):
    sequence: Any
    kv_head: Any
    first_token: Any
    steps: Any
    faults: Any  # a bit for each token


@gluon.jit
def hopper_blocks(
    k, v, q, out, lists, lse, remainder, extras, tiling, q_strides, out_strides, chosen,
    CONFIG: gl.constexpr,
):  # fmt: skip
    sequence, kv_head, first_token, faulty = locate_tile(
        gl.program_id(0), tiling.sizes, tiling.order, extras.cu_seqlens_q, extras.cu_seqlens_k
    )
    entries = lists + gl.program_id(0).to(gl.int64) * (1 + tiling.order.tile_rows * chosen)
    header = gl.load(entries)
    steps = (header >> 32).to(gl.int32) * (CONFIG.index_block // KEYS)
    tile = Tile(sequence, kv_head, first_token, steps, gl.where(faulty, -1, header.to(gl.int32)))
    feed = Feed(
        make_ring(k, CONFIG.stages, WARPGROUPS, WARPGROUPS),
        gl.allocate_shared_memory(v.dtype, [CONFIG.stages] + v.block_type.shape, v.layout),
        gl.allocate_shared_memory(gl.int64, [CONFIG.stages, 1], mbarrier.MBarrierLayout()),
    )
    fence_async_shared()  # TMA must see the barriers initialised

    mask, scoring = Mask(*extras.mask, *tiling.mask), Scoring(*extras.scoring, *tiling.scoring)
    outputs = Outputs(out, remainder, out_strides, lse, tiling.lse_strides)
    gl.warp_specialize(
        [
            (_attend, (feed, tile, q, q_strides, mask, scoring, outputs, 0, CONFIG)),
            (_attend, (feed, tile, q, q_strides, mask, scoring, outputs, 1, CONFIG)),
            (_attend, (feed, tile, q, q_strides, mask, scoring, outputs, 2, CONFIG)),
            (_load, (feed, tile, k, v, entries + 1, CONFIG)),
        ],
        [4, 4, 1],
        [160, 160, 32],
    )


@gluon.jit
def _load(feed, tile, k, v, entries, CONFIG: gl.constexpr):
    PER_BLOCK: gl.constexpr = CONFIG.index_block // KEYS
    following = gl.load(entries, tile.steps > 0, other=0)
    for step in range(tile.steps):
        start = (following >> 32).to(gl.int32) * CONFIG.index_block + step % PER_BLOCK * KEYS
        note = (start.to(gl.int64) << 32) | (following & 0xFFFFFFFF)
        following = gl.load(entries + (step + 1) // PER_BLOCK, step + 1 < tile.steps, other=0)
        slot = feed.k.claim(step)
        feed.steps.index(slot).store(gl.full([1], note, gl.int64, _one_entry(1)))
        filled = feed.k.filled.index(slot)
        mbarrier.expect(filled, k.block_type.nbytes + v.block_type.nbytes)
        at = keys_at(k, tile.sequence, tile.kv_head, start)
        tma_load(k, at, filled, feed.k.buffers.index(slot))
        tma_load(v, at, filled, feed.v.index(slot))


@gluon.constexpr_function
def _one_entry(warps):
    return gl.BlockedLayout([1], [32], [warps], [0])


@gluon.jit
def _locate_rows(tile, PART: gl.constexpr, LAYOUT: gl.constexpr, CONFIG: gl.constexpr):
    """Each row's head, token, and token within the tile. Spare rows have no real token."""
    rows = PART * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    own, heads = rows // CONFIG.token_rows, rows % CONFIG.token_rows
    tokens = gl.where(heads < CONFIG.group, tile.first_token + own, tile.sequence.q_len)
    return tile.kv_head * CONFIG.group + gl.minimum(heads, CONFIG.group - 1), tokens, own


@gluon.jit
def _point_at(
    tensor,
    strides,
    tile,
    PART: gl.constexpr,
    LAYOUT: gl.constexpr,
    WIDTH: gl.constexpr,
    DIM: gl.constexpr,
    CONFIG: gl.constexpr,
):
    heads, tokens, _own = _locate_rows(tile, PART, LAYOUT, CONFIG)
    dims = gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))
    starts = row_offsets(strides, tile.sequence, heads, tokens) * 8  # strides count in vectors
    inside = (tokens < tile.sequence.q_len)[:, None] & (dims < DIM)[None, :]
    return tensor + starts[:, None] + dims[None, :], inside


@gluon.jit
def _attend(
    feed, tile, queries, q_strides, mask, scoring, outputs, PART: gl.constexpr, CONFIG: gl.constexpr
):
    SCORES: gl.constexpr = product_layout(KEYS)
    DTYPE: gl.constexpr = queries.dtype.element_ty
    TOKENS: gl.constexpr = ROWS // CONFIG.token_rows
    V: gl.constexpr = CONFIG.block_v
    sequence = tile.sequence
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, SCORES, 2)
    pointers, inside = _point_at(
        queries, q_strides, tile, PART, OPERAND, CONFIG.block_d, CONFIG.dim, CONFIG
    )
    q = gl.load(pointers, inside, other=0.0)
    heads, tokens, own = _locate_rows(tile, PART, SCORES, CONFIG)
    columns = gl.arange(0, KEYS, gl.SliceLayout(0, SCORES))
    slope = load_slope(scoring, sequence.batch, heads[:, None])
    positions, intervals = (
        row_positions(tokens, sequence, mask),
        visible_keys(tokens, sequence, mask),
    )
    full_stop = visible_keys(tile.first_token + PART * TOKENS, sequence, mask).stop
    full_start = visible_keys(tile.first_token + (PART + 1) * TOKENS - 1, sequence, mask).start

    state, zeros = softmax_start(own), gl.zeros([ROWS, KEYS], gl.float32, SCORES)
    sums = thread_sums(zeros)
    accumulator = gl.zeros([ROWS, V], gl.float32, product_layout(V))
    for step in range(tile.steps):
        k, slot = feed.k.wait(step), feed.k.slot(step)
        note = gl.sum(feed.steps.index(slot).load(_one_entry(4)), 0)
        start, choosers = (note >> 32).to(gl.int32), note.to(gl.int32)
        if (choosers >> PART * TOKENS) & (2**TOKENS - 1) != 0:
            qk = warpgroup_mma(q, k.permute((1, 0)), zeros, use_acc=False, is_async=True)
            products = warpgroup_mma_wait(0, deps=[qk])
            scores = change_scores(products, scoring, slope, positions - start, columns, True)
            block = Block(start, start < full_start, start + KEYS > full_stop, False)
            if block.cut_below | block.cut_above:
                scores = hide_invisible(scores, block, columns, intervals)
            scores = gl.where(((choosers >> own) & 1 != 0)[:, None], scores, float("-inf"))
            exponent, decay, state = softmax_advance(scores, state, scoring.softmax_scale, True)
            weights = softmax_weights(scores, exponent, True)
            accumulator *= by_row(decay, accumulator)
            operand = unpack(pack(weights, DTYPE), DTYPE, accumulator)
            pv = warpgroup_mma(operand, as_matrix(feed.v.index(slot)), accumulator, is_async=True)
            sums = sums * by_row(decay, sums) + thread_sums(weights)
            accumulator, operand = warpgroup_mma_wait(0, deps=[pv, operand])
        barrier()
        feed.k.release(step)

    row_sum = gl.convert_layout(gl.sum(sums, 1), own.type.layout, assert_trivial=True)
    row_sum = nan_if((tile.faults >> own) & 1 != 0, row_sum)
    factor, lse = softmax_finish(state, row_sum, scoring.softmax_scale, scoring.sinks, heads)
    result = normalise(accumulator, by_row(undo_max_rounding(factor, state, DTYPE), accumulator))
    _store(outputs.out, outputs.strides, tile, result.to(DTYPE), PART, CONFIG)
    if outputs.remainder is not None:
        rest = remainder_of(result, result.to(DTYPE))
        _store(outputs.remainder, outputs.strides, tile, rest, PART, CONFIG)
    if outputs.lse is not None:
        store_statistics(
            outputs.lse, outputs.lse_strides, sequence, heads, tokens, lse, state, factor
        )


@gluon.jit
def _store(tensor, strides, tile, rows, PART: gl.constexpr, CONFIG: gl.constexpr):
    LAYOUT: gl.constexpr = rows.type.layout
    pointers, inside = _point_at(
        tensor, strides, tile, PART, LAYOUT, CONFIG.block_v, CONFIG.v_dim, CONFIG
    )
    gl.store(pointers, rows, inside)
