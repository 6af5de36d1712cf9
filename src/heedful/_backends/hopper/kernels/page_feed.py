"""The warps that feed the cached kernel: one for its tiles, one for queries, and two for pages."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from heedful._backends.common import records
from heedful._backends.common.kernels.kv_source import pages_of
from heedful._backends.common.kernels.overlap import wait_for_previous_kernel
from heedful._backends.common.kernels.stored import row_tile
from heedful._backends.common.kernels.tile_scores import Tile, place_of_rows
from heedful._backends.common.kernels.tiles import Sequence
from heedful._backends.common.kernels.visibility import Walk, plan_walk, segment_of
from heedful._backends.hopper.kernels.agenda import draw, find_entry, first_tile
from heedful._backends.hopper.kernels.ring import coordinates, reinterpret
from heedful._backends.hopper.kernels.schedule import FAULTY, NO_MORE_TILES, block_at
from heedful._backends.hopper.kernels.versions import async_load, barrier, tma_load
from heedful._backends.hopper.kernels.warpgroup import ROWS
from heedful._runtime.records import record

Segment = record(records.Segment)
# A swizzled tile lies in shared memory as strips of so many columns, one after another.
STRIP = gl.constexpr(64)
QUERY_ROWS = gl.constexpr(16)  # of one copy
# Asking for the next tile late balances the SMs. So many last blocks hide the delay.
NOTICE = gl.constexpr(2)


@record
class Stored(NamedTuple):
    """What the loaders are told beside a tile: where its keys are, and which of them exist."""

    item: gl.tensor
    low: gl.tensor
    high: gl.tensor


@record
class Split(NamedTuple):
    """What the warpgroups are told beside a tile."""

    own: gl.tensor
    count: gl.tensor
    first_slot: gl.tensor


@gluon.jit
def announce_tiles(for_loaders, for_warpgroups, agenda, mask, batch_size, CONFIG: gl.constexpr):
    """The loaders have a mailbox of their own, so that they can be a whole tile ahead."""
    scan = gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0]))
    # No warp touches global memory until it has a tile, so this one wait covers them all.
    wait_for_previous_kernel(True)
    queue, tile = first_tile(agenda, batch_size, scan)
    posted = 0
    for turn in range(2):
        rank = 0
        if turn == 1:
            queue ^= 1
            tile = draw(agenda, queue)
        while tile >= 0:
            rank, entry = find_entry(agenda, tile, rank, batch_size, scan)
            work, split = _describe_tile(tile, entry, mask, CONFIG)
            for_loaders.post(work + (entry.item, entry.low, entry.high))
            for_warpgroups.wait_until_free(posted)
            for_warpgroups.post(work + split)
            posted += 1
            for_loaders.wait_until_free(posted)
            tile = draw(agenda, queue)
    for_loaders.post((NO_MORE_TILES,))
    for_warpgroups.wait_until_free(posted)
    for_warpgroups.post((NO_MORE_TILES,))


@gluon.jit
def _describe_tile(tile, entry, mask, CONFIG: gl.constexpr):
    """The words of a `WorkTile`, and its `Split`. The last rows see the most keys, and go first."""
    M: gl.constexpr = CONFIG.block_m
    sequence = Sequence(entry.batch, entry.q_start, entry.q_len, entry.k_start, entry.k_len)
    by_head = entry.row_tiles * entry.splits
    number = tile - entry.end + by_head * CONFIG.kv_heads
    band_start = number // (by_head * entry.band) * entry.band
    within = number - band_start * by_head
    width = gl.minimum(entry.band, CONFIG.kv_heads - band_start)
    kv_head, piece = band_start + within % width, within // width
    row_tile, split = entry.row_tiles - 1 - piece // entry.splits, piece % entry.splits

    first_token, last_token = row_tile * M // CONFIG.group, (row_tile * M + M - 1) // CONFIG.group
    walk = plan_walk(first_token, last_token, sequence, mask, None, CONFIG.block_n)
    share = (walk.steps + entry.splits - 1) // entry.splits
    walk = segment_of(walk, Segment(split * share, share))
    steps = gl.where(entry.faulty != 0, FAULTY, gl.where(first_token < entry.q_len, walk.steps, 0))
    blocks = walk.lead_first_block, walk.first_block
    walk = Walk(steps, walk.lead_steps, *blocks, walk.full_start, walk.full_stop)
    first_slot = entry.first_slot + (kv_head * entry.row_tiles + row_tile) * entry.splits
    return (kv_head, row_tile * M) + sequence + walk, Split(split, entry.splits, first_slot)


@gluon.jit
def load_queries(mailbox, ring, q, strides, CONFIG: gl.constexpr):
    """Without TMA, whose boxes could only hold groups of 2**n heads."""
    done = 0
    item = 0
    work = mailbox.read(done)
    while work.head != NO_MORE_TILES:
        mailbox.release()
        if work.walk.steps > 0:
            for part in range(2):
                slot = ring.claim(item + part)
                _copy_queries(ring, slot, q, strides, work, work.first_row + part * ROWS, CONFIG)
                if CONFIG.queries_in_registers:
                    async_copy.mbarrier_arrive(ring.filled.index(slot))
                    barrier()
                    ring.publish(slot)
            if not CONFIG.queries_in_registers:  # the tensor cores read them, which takes a fence
                async_copy.commit_group()
                async_copy.wait_group(0)
                fence_async_shared()
                barrier()  # one thread publishes what all have copied
                for part in gl.static_range(2):
                    ring.publish(ring.slot(item + part))
            item += 2
        done += 1
        work = mailbox.read(done)


@gluon.jit
def _copy_queries(ring, slot, q, strides, work, first_row, CONFIG: gl.constexpr):
    Q: gl.constexpr = CONFIG.q
    STRIPS: gl.constexpr = Q.block // STRIP
    RUNS: gl.constexpr = ROWS // QUERY_ROWS
    COPY: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [gl.num_warps(), 1], [1, 0])
    SHAPE: gl.constexpr = [ring.buffers.shape[0] * STRIPS * RUNS, QUERY_ROWS, STRIP]
    pieces = reinterpret(ring.buffers, ring.buffers.dtype, SHAPE, ring.buffers.layout)
    sequence = work.sequence
    tile = Tile(sequence, sequence.batch, work.head, first_row)
    if first_row < sequence.q_len * CONFIG.group:
        for run in range(RUNS):
            rows = run * QUERY_ROWS + gl.arange(0, QUERY_ROWS, gl.SliceLayout(1, COPY))
            place = place_of_rows(tile, rows, sequence.q_len, CONFIG)
            for strip in gl.static_range(STRIPS):
                dims = strip * STRIP + gl.arange(0, STRIP, gl.SliceLayout(0, COPY))
                pointers, inside = row_tile(q, strides, place, dims, Q)
                async_load(pieces.index((slot * STRIPS + strip) * RUNS + run), pointers, inside)


@gluon.jit
def load_pages(
    mailbox, ring, pool, distance, source, mask, PACES: gl.constexpr, CONFIG: gl.constexpr
):
    """Keys or values. `pool` describes them as packed tokens, with pages so far apart."""
    done = 0
    item = 0
    work = mailbox.read(done)
    while work.head != NO_MORE_TILES:
        stored, steps = Stored(*mailbox.extras(3)), work.walk.steps
        mailbox.release(steps <= 0 if PACES else True)
        for step in range(steps):
            if PACES:
                mailbox.release(step == gl.maximum(steps - NOTICE, 0))
            first_key = block_at(step, work, mask, CONFIG.block_n).start
            _load_block(ring, item, pool, distance, source, work, stored, first_key, CONFIG)
            item += 1
        done += 1
        work = mailbox.read(done)


@gluon.jit
def _load_block(ring, item, pool, distance, source, work, stored, first_key, CONFIG: gl.constexpr):
    """One copy for each strip of each run of keys that share a page.

    Each run is described as a sequence of its own, so TMA reads the slots past the last key as
    zeros. They may hold NaN, which a weight of 0 would not hide.
    """
    RUN: gl.constexpr = pool.block_type.shape[3]
    RUNS: gl.constexpr = CONFIG.block_n // RUN
    STRIPS: gl.constexpr = ring.buffers.shape[2] // STRIP
    SHAPE: gl.constexpr = [ring.buffers.shape[0] * STRIPS * RUNS, 1, 1, 1, RUN, STRIP]
    pieces = reinterpret(ring.buffers, pool.dtype, SHAPE, pool.layout)
    # Each lane finds one run.
    lanes = gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0]))
    keys = first_key + lanes % RUNS * RUN
    counts = gl.where(
        keys + RUN > stored.low, gl.minimum(gl.maximum(stored.high - keys, 0), RUN), 0
    )
    if source.page_table is None:
        starts = stored.item * distance + work.sequence.k_start + keys
    else:
        entries = pages_of(source, stored.item) + keys.to(gl.uint32) // CONFIG.page
        pages = gl.load(entries, counts > 0, other=0).to(gl.int32)  # the agenda has checked them
        starts = pages * distance + (keys.to(gl.uint32) % CONFIG.page).to(gl.int32)

    slot = ring.claim(item)
    filled = ring.filled.index(slot)
    mbarrier.expect(filled, STRIPS * RUNS * pool.block_type.nbytes)
    for run in gl.static_range(RUNS):
        start, count = _from_lane(starts, run), _from_lane(counts, run)
        for strip in gl.static_range(STRIPS):
            at = coordinates(pool, 0, work.head, start, count, 0, strip * STRIP)
            tma_load(pool, at, filled, pieces.index((slot * STRIPS + strip) * RUNS + run))


@gluon.jit
def _from_lane(by_lane, LANE: gl.constexpr):
    index = gl.full([1], LANE, gl.int32, by_lane.type.layout)
    return gl.sum(gl.gather(by_lane, index, 0), 0)
