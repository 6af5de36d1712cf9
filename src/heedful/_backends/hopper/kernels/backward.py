"""A backward pass on Hopper, with the warp roles of the forward kernel and up to two more.

Two warpgroups each hold 64 tokens of a tile; `common.kernels.gradients` explains the passes. By
keys, the rows' statistics change with every block, and a warp of their own brings them to shared
memory. Another adds to the sums of dQ, in a pass that has them.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from heedful._backends.common.kernels.scores import Scoring
from heedful._backends.common.kernels.visibility import Mask
from heedful._backends.hopper.kernels.d_queries import add_shares, make_exchange
from heedful._backends.hopper.kernels.differentiate import Feed, Given, Outputs, differentiate_tiles
from heedful._backends.hopper.kernels.functions import prefetch_mask_bits
from heedful._backends.hopper.kernels.gradient_step import releases_once
from heedful._backends.hopper.kernels.handoff import Handoff, schedule_steps
from heedful._backends.hopper.kernels.mask_feed import load_bias
from heedful._backends.hopper.kernels.relay import make_relay, role
from heedful._backends.hopper.kernels.ring import (
    Ring,
    allocate_blocks,
    keys_at,
    make_barriers,
    make_ring,
    rows_at,
)
from heedful._backends.hopper.kernels.row_feed import feed_rows, make_row_buffers
from heedful._backends.hopper.kernels.schedule import (
    NO_MORE_TILES,
    Queue,
    block_at,
    make_mailbox,
)
from heedful._backends.hopper.kernels.versions import tma_load
from heedful._backends.hopper.kernels.warpgroup import ROWS


@gluon.jit
def hopper_backward(
    held, held_v, walked, walked_v, d_q_sums, bias, d_held, d_held_v, d_tables, counter, handed,
    terms, extras, tiling, strides, counting, deal, sees_all, group_heads, scale,
    CONFIG: gl.constexpr,
):  # fmt: skip
    BY_KEYS: gl.constexpr = CONFIG.by_keys
    N: gl.constexpr = CONFIG.block_n
    FEEDERS: gl.constexpr = 2 if BY_KEYS else 1
    READERS: gl.constexpr = 2 + FEEDERS + CONFIG.adds_d_queries

    mailbox = make_mailbox(READERS, READERS)
    walked_ring = make_ring(walked, CONFIG.stages, 2, 2, FEEDERS)
    stepped = walked_ring.emptied  # an item's phase ends when both warpgroups have taken its step
    feed = Feed(
        mailbox,
        _make_ring(held, CONFIG.held_stages, stepped if CONFIG.held_stages > 1 else None),
        walked_ring,
        _make_ring(walked_v, CONFIG.v_stages, stepped if releases_once(CONFIG) else None),
        make_ring(held_v, 1, 1 if CONFIG.relays else 2, 2) if CONFIG.needs_d_scores else None,
        make_row_buffers(CONFIG.stages, N),
        group_heads,
        None if bias is None else make_ring(bias, 2, 1, 1),
        make_relay(N) if CONFIG.relays else None,
    )
    exchange = None if d_q_sums is None else make_exchange(walked.dtype, d_q_sums, N, stepped)
    fence_async_shared()  # TMA must see the barriers initialised

    mask, scoring = Mask(*extras.mask, *tiling.mask), Scoring(*extras.scoring, *tiling.scoring)
    boundaries = extras.cu_seqlens_q, extras.cu_seqlens_k
    queue = Queue(counter, counting, tiling.sizes, tiling.order, *boundaries, None, None)
    given = Given(mask, terms, tiling.lse_strides, scoring, d_tables, sees_all)
    handoff = None if deal is None else Handoff(handed, counter)
    outputs = Outputs(d_held, d_held_v, strides, scale, exchange, handoff)
    group = tiling.sizes.group
    if CONFIG.adds_d_queries:
        gl.warp_specialize(
            [
                (differentiate_tiles, (feed, given, outputs, 0, role(CONFIG, 0))),
                (differentiate_tiles, (feed, given, outputs, 1, role(CONFIG, 1))),
                (_load_tiles, (feed, mask, held, walked, walked_v, held_v, bias, group, CONFIG)),
                (schedule_steps, (mailbox, queue, mask, deal, N, True)),
                (feed_rows, (feed, mask, terms, tiling.lse_strides, scoring.softmax_scale, N)),
                (add_shares, (feed, exchange, d_q_sums, mask, N)),
            ],
            [4, 1, 1, 1, 1],
            [240, 24, 24, 24, 24],
        )
    elif BY_KEYS:
        gl.warp_specialize(
            [
                (differentiate_tiles, (feed, given, outputs, 0, role(CONFIG, 0))),
                (differentiate_tiles, (feed, given, outputs, 1, role(CONFIG, 1))),
                (_load_tiles, (feed, mask, held, walked, walked_v, held_v, bias, group, CONFIG)),
                (schedule_steps, (mailbox, queue, mask, deal, N, True)),
                (feed_rows, (feed, mask, terms, tiling.lse_strides, scoring.softmax_scale, N)),
            ],
            [4, 1, 1, 1],
            [240, 24, 24, 24],
        )
    else:
        gl.warp_specialize(
            [
                (differentiate_tiles, (feed, given, outputs, 0, role(CONFIG, 0))),
                (differentiate_tiles, (feed, given, outputs, 1, role(CONFIG, 1))),
                (_load_tiles, (feed, mask, held, walked, walked_v, held_v, bias, group, CONFIG)),
                (schedule_steps, (mailbox, queue, mask, deal, N, False)),
            ],
            [4, 1, 1],
            [240, 24, 24],
        )


@gluon.jit
def _make_ring(descriptor, SLOTS: gl.constexpr, emptied):
    """With barriers of its own, unless it goes by another's `emptied`.

    It must have none that is unused: Triton would lay that over a buffer, and the GPU would write
    it back there when the kernel is preempted.
    """
    if emptied is None:
        return make_ring(descriptor, SLOTS, 2, 2)
    else:
        return Ring(allocate_blocks(descriptor, SLOTS), make_barriers(SLOTS, 1, 1), emptied)


@gluon.jit
def _load_tiles(feed, mask, held, walked, walked_v, held_v, bias, group, CONFIG: gl.constexpr):
    mailbox, group_heads = feed.mailbox, feed.group_heads
    done = 0
    held_item = 0
    item = 0
    previous_first = -CONFIG.stages
    work = mailbox.read(done)
    while work.head != NO_MORE_TILES:
        first_item = item
        # Asking for the next tile late balances the SMs; the last blocks hide the delay.
        asking_item = item + gl.maximum(work.walk.steps * group_heads - 2, 0)
        mailbox.release(work.walk.steps <= 0)
        for head in range(work.head * group_heads, (work.head + 1) * group_heads):
            walked_head = head if CONFIG.by_keys else head // group
            for step in range(work.walk.steps):
                mailbox.release(item == asking_item)
                block = block_at(step, work, mask, CONFIG.block_n)
                at = keys_at(walked, work.sequence, walked_head, block.start)
                feed.walked.load(item, walked, at)
                feed.walked_v.load(item, walked_v, at)
                # After the first block, whose slots are free sooner.
                if item == first_item:
                    held_head = work.head // group if CONFIG.by_keys else work.head
                    held_at = rows_at(held, work.sequence, held_head, work.first_row)
                    if CONFIG.held_stages > 1:
                        # This slot's keys were needed until the first step of the last tile.
                        if item < previous_first + CONFIG.stages:
                            feed.walked.claim(previous_first + CONFIG.stages)
                        previous_first = item
                        _load_at_once(feed.held, held_item, held, held_at)
                    if CONFIG.needs_d_scores:
                        feed.held_v.load(held_item, held_v, held_at)
                    if CONFIG.held_stages == 1:
                        feed.held.load(held_item, held, held_at)
                    held_item += 1
                if bias is not None:
                    for part in gl.static_range(2):
                        first = work.first_row + part * ROWS
                        corner = work.sequence.batch, head, block.start, first
                        load_bias(feed.bias, item * 2 + part, bias, corner, block)
                prefetch_mask_bits(mask, work, block, CONFIG.block_n)
                item += 1
        done += 1
        work = mailbox.read(done)


@gluon.jit
def _load_at_once(ring, item, descriptor, at):
    slot = ring.slot(item)
    mbarrier.expect(ring.filled.index(slot), descriptor.block_type.nbytes)
    tma_load(descriptor, at, ring.filled.index(slot), ring.buffers.index(slot))
