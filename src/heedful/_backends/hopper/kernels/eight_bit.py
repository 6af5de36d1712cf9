"""Attention forward on Hopper with 8-bit products, over the codes that `eight_bit_codes` leaves.

The warps have the roles that they have in `forward`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from heedful._backends.common.kernels.scores import Scoring
from heedful._backends.common.kernels.visibility import Mask
from heedful._backends.hopper.kernels.eight_bit_attend import CodeFeed, attend_codes
from heedful._backends.hopper.kernels.ring import keys_at, make_ring
from heedful._backends.hopper.kernels.schedule import (
    NO_MORE_TILES,
    Queue,
    block_at,
    make_mailbox,
    schedule_tiles,
)
from heedful._backends.hopper.kernels.warpgroup import ROWS
from heedful._backends.triton.kernels.eight_bit_codes import BLOCK, first_block, row_places


@gluon.jit
def hopper_eight_bit(
    q, k, v, out, counter, lse, extras, codes,
    tiling, out_strides, counting, cache, CONFIG: gl.constexpr,
):  # fmt: skip
    """`v` has codes too, or else the values as they were given."""
    GROUPS: gl.constexpr = CONFIG.warpgroups
    STAGES: gl.constexpr = CONFIG.stages

    active = tiling.order.tile_rows // ROWS
    mailbox = make_mailbox(active + 1, GROUPS + 1)
    feed = CodeFeed(
        mailbox,
        make_ring(q, GROUPS, 1, 1),
        make_ring(k, STAGES, active, GROUPS),
        make_ring(v, STAGES, active, GROUPS),
        active,
    )
    fence_async_shared()  # TMA must see the barriers initialised

    mask, scoring = Mask(*extras.mask, *tiling.mask), Scoring(*extras.scoring, *tiling.scoring)
    boundaries = extras.cu_seqlens_q, extras.cu_seqlens_k
    sizes = tiling.sizes
    queue = Queue(counter, counting, sizes, tiling.order, *boundaries, cache, None)
    outputs = out, out_strides, lse, tiling.lse_strides
    # The last list shares out the registers. The first partition gets what is left.
    if GROUPS == 2:
        gl.warp_specialize(
            [
                (attend_codes, (feed, codes, sizes, mask, scoring, outputs, 0, CONFIG)),
                (attend_codes, (feed, codes, sizes, mask, scoring, outputs, 1, CONFIG)),
                (_load_codes, (feed, sizes, mask, q, k, v, CONFIG)),
                (schedule_tiles, (mailbox, queue, mask, BLOCK, False)),
            ],
            [4, 1, 1],
            [240, 24, 24],
        )
    else:
        gl.warp_specialize(
            [
                (attend_codes, (feed, codes, sizes, mask, scoring, outputs, 0, CONFIG)),
                (attend_codes, (feed, codes, sizes, mask, scoring, outputs, 1, CONFIG)),
                (attend_codes, (feed, codes, sizes, mask, scoring, outputs, 2, CONFIG)),
                (_load_codes, (feed, sizes, mask, q, k, v, CONFIG)),
                (schedule_tiles, (mailbox, queue, mask, BLOCK, False)),
            ],
            [4, 4, 1, 1],
            [160, 160, 32, 32],
        )


@gluon.jit
def _load_codes(feed, sizes, mask, q, k, v, CONFIG: gl.constexpr):
    PACKED: gl.constexpr = CONFIG.packed
    mailbox = feed.mailbox
    done = 0
    query_item = 0
    item = 0
    work = mailbox.read(done)
    while work.head != NO_MORE_TILES:
        sequence, steps = work.sequence, work.walk.steps
        kv_head = work.head // sizes.group
        first = first_block(sequence.batch, sequence.k_start, kv_head, sizes, PACKED)
        row = row_places(sequence, work.head, work.first_row, sizes, PACKED).to(gl.int32)
        mailbox.release(steps <= 0)
        for step in range(steps):
            # Asking for the next tile late balances the SMs; these last blocks hide the delay.
            mailbox.release(step == gl.maximum(steps - 2, 0))
            start = block_at(step, work, mask, BLOCK).start
            block = first + start // BLOCK
            feed.k.load(item, k, (0, block, 0, 0))
            # After the first keys, whose slot is free sooner.
            if step == 0:
                for part in range(feed.active):
                    feed.q.load(query_item + part, q, (0, 0, row + part * ROWS, 0))
                query_item += CONFIG.warpgroups
            if CONFIG.values_in_blocks:
                feed.v.load(item, v, (0, block, 0, 0))
            else:
                feed.v.load(item, v, keys_at(v, sequence, kv_head, start))
            item += 1
        done += 1
        work = mailbox.read(done)
