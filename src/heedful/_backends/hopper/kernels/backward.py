"""A backward pass on Hopper, with the warp roles of the forward kernel and one more.

Two warpgroups each hold 64 tokens of a tile; `shared.gradients` explains the passes. By keys, the
rows' statistics change with every block, and a warp of their own brings them to shared memory.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from heedful._backends.hopper.kernels.d_queries import make_exchange
from heedful._backends.hopper.kernels.differentiate import differentiate_tiles
from heedful._backends.hopper.kernels.ring import coordinates, make_ring
from heedful._backends.hopper.kernels.row_feed import feed_rows, make_row_buffers
from heedful._backends.hopper.kernels.schedule import (
    NO_MORE_TILES,
    make_mailbox,
    schedule_tiles,
    ticket_block,
)


@gluon.jit
def hopper_backward(
    held, held_v, walked, walked_v, d_q_sums, d_held, d_held_v, counter, terms, extras,
    tiling, own, CONFIG: gl.constexpr,
):  # fmt: skip
    mask, summary, prefixes, document_starts, document_stops, alibi, _sinks, seed = extras[:8]
    cu_held, cu_walked = extras[8:]
    sizes, order, limits, scoring, dropout, mask_strides, summary_strides, lse_strides = tiling
    strides, counting, span, scale = own
    BY_KEYS: gl.constexpr = CONFIG.by_keys
    N: gl.constexpr = CONFIG.block_n
    FEEDERS: gl.constexpr = 2 if BY_KEYS else 1

    mailbox = make_mailbox(2 + FEEDERS, 2 + FEEDERS)
    rings = (
        make_ring(held, 1, 2, 2),
        make_ring(walked, CONFIG.stages, 2, 2, FEEDERS),
        make_ring(walked_v, CONFIG.v_stages, 2, 2),
    )
    if CONFIG.needs_d_scores:
        rings += (make_ring(held_v, 1, 2, 2),)
    row_buffers = make_row_buffers(CONFIG.stages, N)
    exchange = ()
    if d_q_sums is not None:
        exchange = (make_exchange(walked.dtype, d_q_sums, N), d_q_sums)
    fence_async_shared()  # TMA must see the barriers initialised

    rules = (limits, prefixes, document_starts, document_stops)
    dense = (mask, mask_strides, summary, summary_strides)
    queue = (counter, counting, sizes, order, cu_held, cu_walked, None, None)
    shared = (mailbox, rings, span, rules, dense)
    rows = (row_buffers, (terms, lse_strides))
    softmax = (scoring, alibi, seed, dropout)
    results = (d_held, d_held_v, strides, scale)
    descriptors = (held, walked, walked_v, held_v)
    if BY_KEYS:
        gl.warp_specialize(
            [
                (differentiate_tiles, (shared, rows, softmax, results, exchange, 0, CONFIG)),
                (differentiate_tiles, (shared, rows, softmax, results, exchange, 1, CONFIG)),
                (_load_tiles, (shared, descriptors, sizes[2], CONFIG)),
                (schedule_tiles, (mailbox, queue, rules, dense, N, True)),
                (feed_rows, (shared, rows, scoring[0], N)),
            ],
            [4, 1, 1, 1],
            [240, 24, 24, 24],
        )
    else:
        gl.warp_specialize(
            [
                (differentiate_tiles, (shared, rows, softmax, results, exchange, 0, CONFIG)),
                (differentiate_tiles, (shared, rows, softmax, results, exchange, 1, CONFIG)),
                (_load_tiles, (shared, descriptors, sizes[2], CONFIG)),
                (schedule_tiles, (mailbox, queue, rules, dense, N, False)),
            ],
            [4, 1, 1],
            [240, 24, 24],
        )


@gluon.jit
def _load_tiles(shared, descriptors, group, CONFIG: gl.constexpr):
    mailbox, rings, span, rules, dense = shared
    held, walked, walked_v, held_v = descriptors
    tickets = 0
    held_item = 0
    item = 0
    ticket = mailbox.read(tickets)
    while ticket[1] != NO_MORE_TILES:
        sequence, unit, first, walk = ticket
        batch, held_start, held_len, walked_start, walked_len = sequence
        first_item = item
        # Asking for the next tile late balances the SMs; the last blocks hide the delay.
        asking_item = item + gl.maximum(walk[0] * span - 2, 0)
        mailbox.release(walk[0] <= 0)
        for head in range(unit * span, (unit + 1) * span):
            walked_head = head if CONFIG.by_keys else head // group
            for step in range(walk[0]):
                mailbox.release(item == asking_item)
                start = ticket_block(step, ticket, rules, dense, CONFIG.block_n)[0]
                at = coordinates(walked, batch, walked_head, walked_start, walked_len, start)
                rings[1].load(item, walked, at)
                rings[2].load(item, walked_v, at)
                # After the first block, whose slots are free sooner.
                if item == first_item:
                    held_head = unit // group if CONFIG.by_keys else unit
                    held_at = coordinates(held, batch, held_head, held_start, held_len, first)
                    if CONFIG.needs_d_scores:
                        rings[3].load(held_item, held_v, held_at)
                    rings[0].load(held_item, held, held_at)
                    held_item += 1
                item += 1
        tickets += 1
        ticket = mailbox.read(tickets)
