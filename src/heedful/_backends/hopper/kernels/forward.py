"""Attention forward on Hopper: a persistent kernel whose warps each have one role.

A scheduler warp picks tiles, a loader warp streams Q, K and V through TMA, and up to three
warpgroups each attend for 64 of a tile's rows. How many of them are active is an argument, so
the host can fit the tile height to a shape without compiling again. Programs of one warpgroup
share an SM in twos.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from heedful._backends.common.kernels.scores import Scoring
from heedful._backends.common.kernels.visibility import Mask
from heedful._backends.hopper.kernels.attend import Outputs, attend_tiles
from heedful._backends.hopper.kernels.functions import prefetch_mask_bits
from heedful._backends.hopper.kernels.mask_feed import load_bias, prefetch_key_mask
from heedful._backends.hopper.kernels.ring import allocate_blocks, keys_at, make_ring, rows_at
from heedful._backends.hopper.kernels.schedule import (
    NO_MORE_TILES,
    Queue,
    block_at,
    make_mailbox,
    schedule_tiles,
)
from heedful._backends.hopper.kernels.walk import Feed
from heedful._backends.hopper.kernels.warpgroup import ROWS


@gluon.jit
def hopper_forward(
    q, k, v, bias, out_tiles, out, counter, overflowed, lse, remainder, extras,
    tiling, out_strides, counting, cache, CONFIG: gl.constexpr,
):  # fmt: skip
    GROUPS: gl.constexpr = CONFIG.warpgroups
    N: gl.constexpr = CONFIG.block_n

    active = tiling.order.tile_rows // ROWS
    mailbox = make_mailbox(active + 1, GROUPS + 1)
    feed = Feed(
        mailbox,
        make_ring(q, GROUPS * CONFIG.query_stages, 1, 1),
        make_ring(k, CONFIG.stages, active, GROUPS),
        make_ring(v, CONFIG.stages, active, GROUPS),
        active,
        None if bias is None else make_ring(bias, GROUPS * CONFIG.bias_stages, 1, 1),
    )
    fence_async_shared()  # TMA must see the barriers initialised

    mask, scoring = Mask(*extras.mask, *tiling.mask), Scoring(*extras.scoring, *tiling.scoring)
    boundaries = extras.cu_seqlens_q, extras.cu_seqlens_k
    queue = Queue(counter, counting, tiling.sizes, tiling.order, *boundaries, cache, overflowed)
    out_buffers = None if out_tiles is None else allocate_blocks(out_tiles, GROUPS)
    outputs = Outputs(out, remainder, out_strides, lse, tiling.lse_strides, out_tiles, out_buffers)
    # The last list shares out the registers. The first partition gets what is left.
    if GROUPS == 1:
        gl.warp_specialize(
            [
                (attend_tiles, (feed, mask, scoring, outputs, 0, CONFIG)),
                (_load_tiles, (feed, mask, q, k, v, bias, tiling.sizes.group, CONFIG)),
                (schedule_tiles, (mailbox, queue, mask, N, False)),
            ],
            [1, 1],
            [24, 24],
        )
    elif GROUPS == 2:
        gl.warp_specialize(
            [
                (attend_tiles, (feed, mask, scoring, outputs, 0, CONFIG)),
                (attend_tiles, (feed, mask, scoring, outputs, 1, CONFIG)),
                (_load_tiles, (feed, mask, q, k, v, bias, tiling.sizes.group, CONFIG)),
                (schedule_tiles, (mailbox, queue, mask, N, False)),
            ],
            [4, 1, 1],
            [240, 24, 24],
        )
    else:
        gl.warp_specialize(
            [
                (attend_tiles, (feed, mask, scoring, outputs, 0, CONFIG)),
                (attend_tiles, (feed, mask, scoring, outputs, 1, CONFIG)),
                (attend_tiles, (feed, mask, scoring, outputs, 2, CONFIG)),
                (_load_tiles, (feed, mask, q, k, v, bias, tiling.sizes.group, CONFIG)),
                (schedule_tiles, (mailbox, queue, mask, N, False)),
            ],
            [4, 4, 1, 1],
            [160, 160, 32, 32],
        )


@gluon.jit
def _load_tiles(feed, mask, q, k, v, bias, group, CONFIG: gl.constexpr):
    mailbox = feed.mailbox
    done = 0
    query_item = 0
    item = 0
    work = mailbox.read(done)
    while work.head != NO_MORE_TILES:
        steps = work.walk.steps
        kv_head = work.head // group
        mailbox.release(steps <= 0)
        for step in range(steps):
            # Asking for the next tile late balances the SMs; these last blocks hide the delay.
            mailbox.release(step == gl.maximum(steps - 2, 0))
            block = block_at(step, work, mask, CONFIG.block_n)
            at = keys_at(k, work.sequence, kv_head, block.start)
            feed.k.load(item, k, at)
            # After the first keys, whose slot is free sooner.
            if step == 0:
                for part in range(feed.active):
                    row = work.first_row + part * ROWS
                    feed.q.load(query_item + part, q, rows_at(q, work.sequence, work.head, row))
                query_item += CONFIG.warpgroups
            if bias is not None:
                for part in range(feed.active):
                    row = work.first_row + part * ROWS
                    corner = work.sequence.batch, work.head, row, block.start
                    load_bias(feed.bias, item * CONFIG.warpgroups + part, bias, corner, block)
            prefetch_key_mask(mask, work, block, CONFIG.block_n)
            prefetch_mask_bits(mask, work, block, CONFIG.block_n)
            feed.v.load(item, v, at)
            item += 1
        done += 1
        work = mailbox.read(done)
