"""Attention over a cache on Hopper, for any mix of prompts, chunks and single tokens.

It has the forward kernel's warpgroups and their walk. But a tile's rows hold all heads of a GQA
group, its keys come from pages, and its walk may be split among programs. `agenda` has the order.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from heedful._backends.common.kernels.dense_mask import apply_mask, load_mask
from heedful._backends.common.kernels.kv_source import KVSource
from heedful._backends.common.kernels.scores import Scoring
from heedful._backends.common.kernels.softmax import (
    softmax_start,
)
from heedful._backends.common.kernels.tile_scores import Tile, locate_rows
from heedful._backends.common.kernels.tiles import nan_if
from heedful._backends.common.kernels.visibility import Mask, row_positions
from heedful._backends.hopper.kernels.agenda import semaphores_of
from heedful._backends.hopper.kernels.page_feed import (
    Split,
    announce_tiles,
    load_pages,
    load_queries,
)
from heedful._backends.hopper.kernels.ring import Ring, make_barriers
from heedful._backends.hopper.kernels.schedule import FAULTY, NO_MORE_TILES, WorkTile, make_mailbox
from heedful._backends.hopper.kernels.staged_feed import stage_blocks
from heedful._backends.hopper.kernels.staging import make_buffers
from heedful._backends.hopper.kernels.tile_results import Results, store_tile
from heedful._backends.hopper.kernels.tree_bits import hide_other_branches
from heedful._backends.hopper.kernels.walk import Feed, walk_keys
from heedful._backends.hopper.kernels.warpgroup import (
    ROWS,
    await_turn,
    pass_turn,
    product_layout,
)


@gluon.jit
def hopper_cached(
    k, v, out_tiles, q, store, masks, scores, out, lse, partials, agenda, scalars,
    distances, CONFIG: gl.constexpr,
):  # fmt: skip
    N: gl.constexpr = CONFIG.block_n
    DTYPE: gl.constexpr = q.dtype.element_ty
    IS_STAGED: gl.constexpr = CONFIG.staged_runs > 0
    orders = make_mailbox(3, 3)
    feed = Feed(
        make_mailbox(2, 2),
        _make_ring(DTYPE, 2, ROWS, CONFIG.q.block, 1),
        _make_ring(DTYPE, CONFIG.stages, N, CONFIG.q.block, 2),
        _make_ring(DTYPE, 2, N, CONFIG.out.block, 2),
        gl.to_tensor(2),
    )
    fence_async_shared()  # TMA must see the barriers initialised

    source = KVSource(k if IS_STAGED else None, v if IS_STAGED else None, *store, *scalars.source)
    mask, scoring = Mask(*masks, *scalars.mask), Scoring(*scores, *scalars.scoring)
    semaphores, out_buffers = semaphores_of(agenda, scalars.batch), None
    if out_tiles is not None:
        out_buffers = _allocate(DTYPE, 2, ROWS, CONFIG.out.block)
    results = Results(out, out_tiles, out_buffers, distances.out, lse, partials, semaphores)
    # The last list shares out the registers. The first partition gets what is left.
    if not IS_STAGED:
        gl.warp_specialize(
            [
                (_attend_tiles, (feed, mask, scoring, results, scalars, 0, CONFIG)),
                (_attend_tiles, (feed, mask, scoring, results, scalars, 1, CONFIG)),
                (load_pages, (orders, feed.k, k, distances.k, source, mask, True, CONFIG)),
                (load_pages, (orders, feed.v, v, distances.v, source, mask, False, CONFIG)),
                (load_queries, (orders, feed.q, q, scalars.q_strides, CONFIG)),
                (announce_tiles, (orders, feed.mailbox, agenda, mask, scalars.batch, CONFIG)),
            ],
            [4, 1, 1, 1, 1],
            [232, 40, 40, 40, 40],
        )
    else:
        buffers = make_buffers(source, CONFIG.staged_runs, CONFIG.run, CONFIG)
        gl.warp_specialize(
            [
                (_attend_tiles, (feed, mask, scoring, results, scalars, 0, CONFIG)),
                (_attend_tiles, (feed, mask, scoring, results, scalars, 1, CONFIG)),
                (stage_blocks, (orders, feed.k, buffers.k, source, mask, True, CONFIG)),
                (stage_blocks, (orders, feed.v, buffers.v, source, mask, False, CONFIG)),
                (load_queries, (orders, feed.q, q, scalars.q_strides, CONFIG)),
                (announce_tiles, (orders, feed.mailbox, agenda, mask, scalars.batch, CONFIG)),
            ],
            [4, 4, 2, 1, 1],
            [200, 56, 56, 56, 56],
        )


@gluon.jit
def _allocate(DTYPE: gl.constexpr, SLOTS: gl.constexpr, HEIGHT: gl.constexpr, WIDTH: gl.constexpr):
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, 16, rank=2)
    return gl.allocate_shared_memory(DTYPE, [SLOTS, HEIGHT, WIDTH], LAYOUT)


@gluon.jit
def _make_ring(
    DTYPE: gl.constexpr, SLOTS: gl.constexpr, HEIGHT: gl.constexpr, WIDTH: gl.constexpr,
    READERS: gl.constexpr,
):  # fmt: skip
    buffers = _allocate(DTYPE, SLOTS, HEIGHT, WIDTH)
    return Ring(buffers, make_barriers(SLOTS, 1, 1), make_barriers(SLOTS, READERS, READERS))


@gluon.jit
def _attend_tiles(feed, mask, scoring, results, scalars, PART: gl.constexpr, CONFIG: gl.constexpr):
    V: gl.constexpr = CONFIG.out.block
    BY_ROW: gl.constexpr = gl.SliceLayout(1, product_layout(CONFIG.block_n))
    mailbox = feed.mailbox
    if PART == 1:
        pass_turn(PART, feed.active)
    done = 0
    query_item = PART
    item = 0
    work = mailbox.read(done)
    while work.head != NO_MORE_TILES:
        split = Split(*mailbox.extras(3))
        mailbox.release()
        sequence, steps = work.sequence, work.walk.steps
        tile = Tile(sequence, sequence.batch, work.head, work.first_row + PART * ROWS)
        heads, tokens = locate_rows(tile, gl.arange(0, ROWS, BY_ROW), CONFIG.group)
        state = softmax_start(tokens)
        row_sum = gl.full([ROWS], nan_if(steps == FAULTY, 0.0), gl.float32, BY_ROW)
        accumulator = gl.zeros([ROWS, V], gl.float32, product_layout(V))
        if steps > 0:
            if PART == 0 or tile.first_row < sequence.q_len * CONFIG.group:
                packed = WorkTile(sequence, heads[:, None], work.first_row, work.walk)
                accumulator, row_sum, state = walk_keys(
                    feed, mask, scoring, packed, tokens, query_item, item, accumulator,
                    PART, CONFIG, _hide,
                )  # fmt: skip
            else:
                _keep_pace(feed, steps, query_item, item, PART)
            query_item += 2
            item += steps
        store_tile(
            results, scalars, scoring, tile, split, accumulator, row_sum, state, PART, CONFIG
        )
        done += 1
        work = mailbox.read(done)
    if PART == 0:
        await_turn(PART)  # leaves no arrival pending
    if results.tiles is not None:
        tma.store_wait(0)


@gluon.jit
def _hide(scores, block, columns, held, mask):
    """By a dense mask or a tree, where each row has a head and a token of its own."""
    sequence = held.sequence
    tokens = held.positions - row_positions(sequence.batch * 0, sequence, mask)
    if mask.dense is not None:
        heads = gl.sum(held.head, 1)
        scores = apply_mask(scores, load_mask(mask, sequence, heads, tokens, block.start, columns))
    if mask.tree is not None:
        scores = hide_other_branches(
            scores, mask.tree, mask.tree_size, sequence, tokens, block.start, columns
        )
    return scores


@gluon.jit
def _keep_pace(feed, steps, query_item, item, PART: gl.constexpr):
    """A warpgroup without rows still takes its turns, and hands every buffer back."""
    feed.q.wait(query_item)
    feed.q.release(query_item)
    for step in range(steps):
        feed.k.wait(item + step)
        feed.k.release(item + step)
        if step > 0:
            await_turn(PART)
            pass_turn(PART, feed.active)
        feed.v.wait(item + step)
        feed.v.release(item + step)
