"""Sort a mask function's tiles into empty, full and mixed, in the format of `dense_mask`."""

import triton
import triton.language as tl

from heedful._backends.common.kernels.gradients import rows_first
from heedful._backends.common.kernels.mods import places_of
from heedful._backends.common.kernels.scores import Scoring
from heedful._backends.common.kernels.summary import list_blocks
from heedful._backends.common.kernels.tiles import sequence_at
from heedful._backends.common.kernels.visibility import row_positions

UNDECIDED = tl.constexpr(-1)


@triton.jit
def summarise_function(
    summary, scores, cu_seqlens_q, cu_seqlens_k, sizes, shape, mask, scalars,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, SPAN: tl.constexpr, BY_KEYS: tl.constexpr,
    MODS: tl.constexpr,
):  # fmt: skip
    """Each program sorts `SPAN` blocks of a row of tiles. `shape` counts tiles and blocks.

    Bounds on the function settle all of them at once, and it is run only on those that are left.
    """
    scoring = Scoring(*scores, *scalars)
    parts = tl.cdiv(shape.key, SPAN)
    row, blocks = tl.program_id(0) // parts, tl.program_id(0) % parts * SPAN + tl.arange(0, SPAN)
    plane, first = row // shape.row, row % shape.row * BLOCK_M
    batch, head = plane // shape.head, plane % shape.head
    sequence, _faulty = sequence_at(batch, sizes, cu_seqlens_q, cu_seqlens_k)
    natural = rows_first(sequence, BY_KEYS)

    held = first, tl.minimum(first + BLOCK_M, sequence.q_len) - 1
    walked = blocks * BLOCK_N, tl.minimum(blocks * BLOCK_N + BLOCK_N, sequence.k_len) - 1
    if BY_KEYS:
        may, must = _bound(scoring, natural, mask, head, walked, held, MODS)
    else:
        may, must = _bound(scoring, natural, mask, head, held, walked, MODS)
    exists = (blocks < shape.key) & (walked[0] < sequence.k_len) & (first < sequence.q_len)
    # Bit 1: some key is visible. Bit 0: the function changes some score.
    kinds = tl.where(exists & may, tl.where(must, 2, UNDECIDED), 0)

    tokens = tl.minimum(first + tl.arange(0, BLOCK_M), sequence.q_len - 1)
    block = tl.min(tl.where(kinds == UNDECIDED, blocks, shape.key), 0)
    while block < shape.key:
        others = tl.minimum(block * BLOCK_N + tl.arange(0, BLOCK_N), sequence.k_len - 1)
        places = places_of(natural, mask, head, tokens, others, BY_KEYS)
        kept, sound = MODS.mask(scoring, *places)
        flags = kept.to(tl.int32) + (tl.where(kept & sound, 0, 1) << 16)
        counts = tl.sum(flags + tl.zeros([1, 1], tl.int32))
        kind = 2 * tl.minimum(counts & 0xFFFF, 1) + tl.minimum(counts >> 16, 1)
        kinds = tl.where(blocks == block, kind, kinds)
        block = tl.min(tl.where(kinds == UNDECIDED, blocks, shape.key), 0)
    pairs = summary + row.to(tl.int64) * 2 * (shape.key + 1)
    tl.store(pairs + 2 * blocks, kinds, blocks < shape.key)


@triton.jit
def _bound(scoring, sequence, mask, head, rows, keys, MODS: tl.constexpr):
    """`rows` and `keys` are pairs of a first and a last."""
    first, last = row_positions(rows[0], sequence, mask), row_positions(rows[1], sequence, mask)
    return MODS.bounds(scoring, sequence.batch, head, first, keys[0], last, keys[1])


@triton.jit
def list_summary(summary, blocks):
    list_blocks(summary + tl.program_id(0).to(tl.int64) * 2 * (blocks + 1), blocks)
