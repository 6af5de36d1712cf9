"""How the 8-bit kernel's operands reach its warpgroups: the loading warp, and what it fills.

A step of these products is short, so it pays for one wait and one release. A block's keys and
values share a slot, which each warp gives back through a named barrier without stopping.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from heedful._backends.common.kernels.overlap import prefetch
from heedful._backends.hopper.kernels.ring import (
    Ring,
    as_matrix,
    keys_at,
    make_barriers,
    make_ring,
    place,
)
from heedful._backends.hopper.kernels.schedule import NO_MORE_TILES, Mailbox, block_at, make_mailbox
from heedful._backends.hopper.kernels.versions import tma_load
from heedful._backends.hopper.kernels.warpgroup import FIRST_TURN_BARRIER, ROWS
from heedful._backends.triton.kernels.eight_bit_codes import BLOCK, first_block, row_places
from heedful._runtime.records import record


@record
class CodeFeed(NamedTuple):
    mailbox: Mailbox
    q: Ring
    k: gl.shared_memory_descriptor
    v: gl.shared_memory_descriptor
    filled: gl.shared_memory_descriptor


@gluon.jit
def make_feed(q, k, v, CONFIG: gl.constexpr):
    GROUPS: gl.constexpr = CONFIG.warpgroups
    STAGES: gl.constexpr = CONFIG.stages
    return CodeFeed(
        make_mailbox(GROUPS + 1, GROUPS + 1),
        make_ring(q, GROUPS * CONFIG.query_codes, 1, 1),
        gl.allocate_shared_memory(k.dtype, [STAGES] + k.block_type.shape, k.layout),
        gl.allocate_shared_memory(v.dtype, [STAGES] + v.block_type.shape, v.layout),
        make_barriers(STAGES, 1, 1),
    )


@gluon.jit
def await_block(feed, item, when):
    slot, lap = place(item, feed.filled.shape[0])
    mbarrier.wait(feed.filled.index(slot), lap, when)


@gluon.jit
def operands_of(feed, item):
    """The keys and values of a block that has arrived."""
    slot, _lap = place(item, feed.filled.shape[0])
    return as_matrix(feed.k.index(slot)), as_matrix(feed.v.index(slot))


@gluon.jit
def release_block(item, CONFIG: gl.constexpr):
    _meet("bar.arrive", item, CONFIG)


@gluon.jit
def _meet(INSTRUCTION: gl.constexpr, item, CONFIG: gl.constexpr):
    slot, _lap = place(item, CONFIG.stages)
    operands = [FIRST_TURN_BARRIER - 1 - slot, gl.to_tensor(CONFIG.warpgroups * 128 + 32)]
    gl.inline_asm_elementwise(INSTRUCTION + " $1, $2;", "=r,r,r", operands, gl.int32, False, 1)


@gluon.jit
def load_codes(feed, codes, sizes, mask, q, k, v, CONFIG: gl.constexpr):
    PACKED: gl.constexpr = CONFIG.packed
    STAGES: gl.constexpr = CONFIG.stages
    CODES: gl.constexpr = CONFIG.query_codes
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
        _prefetch_scales(codes, sizes, work, first, CONFIG)
        for step in range(steps):
            # Asking for the next tile late balances the SMs; these last blocks hide the delay.
            mailbox.release(step == gl.maximum(steps - 2, 0))
            start = block_at(step, work, mask, BLOCK).start
            at = 0, first + start // BLOCK, 0, 0
            if item >= STAGES:
                _meet("bar.sync", item, CONFIG)
            slot, _lap = place(item, STAGES)
            filled = feed.filled.index(slot)
            mbarrier.expect(filled, k.block_type.nbytes + v.block_type.nbytes)
            tma_load(k, at, filled, feed.k.index(slot))
            if CONFIG.values_in_blocks:
                tma_load(v, at, filled, feed.v.index(slot))
            else:
                tma_load(v, keys_at(v, sequence, kv_head, start), filled, feed.v.index(slot))
            # After the first block, whose slot is free sooner.
            if step == 0:
                for tile in range(CONFIG.warpgroups * CODES):
                    at_rows = 0, tile % CODES, row + tile // CODES * ROWS, 0
                    feed.q.load(query_item + tile, q, at_rows)
                query_item += CONFIG.warpgroups * CODES
            item += 1
        done += 1
        work = mailbox.read(done)
    for last in range(gl.maximum(item - STAGES, 0), item):
        _meet("bar.sync", last, CONFIG)  # leaves no arrival pending


@gluon.jit
def _prefetch_scales(codes, sizes, work, first, CONFIG: gl.constexpr):
    """The warpgroups would wait for these at each end of a tile."""
    sequence = work.sequence
    sectors = gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0])) * 8
    rows = gl.minimum(work.first_row + sectors, sequence.q_len - 1)
    places = row_places(sequence, work.head, rows, sizes, CONFIG.packed)
    prefetch(codes.q_scales + places, "L1")
    prefetch(codes.q_offsets + places, "L1")
    blocks = first + gl.minimum(sectors, gl.maximum(sequence.k_len - 1, 0) // BLOCK)
    if codes.shared_scales is not None:
        prefetch(codes.shared_scales + blocks, "L1")
    if CONFIG.coded_values:
        prefetch(codes.shared_exponents + blocks, "L1")
