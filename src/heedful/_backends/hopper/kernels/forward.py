"""Attention forward on Hopper: a persistent kernel whose warps each have one role.

A scheduler warp picks tiles, a loader warp streams Q, K and V through TMA, and two or three
warpgroups each attend for 64 of a tile's rows. How many of them are active is an argument, so
the host can fit the tile height to a shape without compiling again.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from heedful._backends.hopper.kernels.attend import attend_tiles
from heedful._backends.hopper.kernels.ring import coordinates, make_ring
from heedful._backends.hopper.kernels.schedule import (
    NO_MORE_TILES,
    make_mailbox,
    schedule_tiles,
    ticket_block,
)
from heedful._backends.hopper.kernels.warpgroup import ROWS


@gluon.jit
def hopper_forward(
    q, k, v, out, counter, overflowed, lse, remainder, extras, tiling, own, CONFIG: gl.constexpr
):
    mask, summary, prefixes, document_starts, document_stops, alibi, sinks, seed = extras[:8]
    cu_q, cu_k = extras[8:]
    sizes, order, limits, scoring, dropout, mask_strides, summary_strides, lse_strides = tiling
    out_strides, counting, cache = own
    GROUPS: gl.constexpr = CONFIG.warpgroups
    N: gl.constexpr = CONFIG.block_n

    active = order[0] // ROWS
    mailbox = make_mailbox(active + 1, GROUPS + 1)
    rings = (
        make_ring(q, GROUPS, 1, 1),
        make_ring(k, CONFIG.stages, active, GROUPS),
        make_ring(v, CONFIG.stages, active, GROUPS),
    )
    fence_async_shared()  # TMA must see the barriers initialised

    rules = (limits, prefixes, document_starts, document_stops)
    dense = (mask, mask_strides, summary, summary_strides)
    queue = (counter, counting, sizes, order, cu_q, cu_k, cache, overflowed)
    shared = (mailbox, rings, active, rules, dense)
    softmax = (scoring, alibi, sinks, seed, dropout)
    results = (out, remainder, out_strides, lse, lse_strides)
    # The last list shares out the registers. The first partition gets what is left.
    if GROUPS == 2:
        gl.warp_specialize(
            [
                (attend_tiles, (shared, softmax, results, 0, CONFIG)),
                (attend_tiles, (shared, softmax, results, 1, CONFIG)),
                (_load_tiles, (shared, (q, k, v), sizes[2], CONFIG)),
                (schedule_tiles, (mailbox, queue, rules, dense, N, False)),
            ],
            [4, 1, 1],
            [240, 24, 24],
        )
    else:
        gl.warp_specialize(
            [
                (attend_tiles, (shared, softmax, results, 0, CONFIG)),
                (attend_tiles, (shared, softmax, results, 1, CONFIG)),
                (attend_tiles, (shared, softmax, results, 2, CONFIG)),
                (_load_tiles, (shared, (q, k, v), sizes[2], CONFIG)),
                (schedule_tiles, (mailbox, queue, rules, dense, N, False)),
            ],
            [4, 4, 1, 1],
            [160, 160, 32, 32],
        )


@gluon.jit
def _load_tiles(shared, descriptors, group, CONFIG: gl.constexpr):
    mailbox, rings, active, rules, dense = shared
    queries, keys, values = rings
    q, k, v = descriptors
    tickets = 0
    query_item = 0
    item = 0
    ticket = mailbox.read(tickets)
    while ticket[1] != NO_MORE_TILES:
        sequence, head, first_row, walk = ticket
        batch, q_start, q_len, k_start, k_len = sequence
        steps = walk[0]
        kv_head = head // group
        mailbox.release(steps <= 0)
        for step in range(steps):
            # Asking for the next tile late balances the SMs; these last blocks hide the delay.
            mailbox.release(step == gl.maximum(steps - 2, 0))
            first_key = ticket_block(step, ticket, rules, dense, CONFIG.block_n)[0]
            keys_at = coordinates(k, batch, kv_head, k_start, k_len, first_key)
            keys.load(item, k, keys_at)
            # After the first keys, whose slot is free sooner.
            if step == 0:
                for part in range(active):
                    rows_at = coordinates(q, batch, head, q_start, q_len, first_row + part * ROWS)
                    queries.load(query_item + part, q, rows_at)
                query_item += CONFIG.warpgroups
            values.load(item, v, keys_at)
            item += 1
        tickets += 1
        ticket = mailbox.read(tickets)
