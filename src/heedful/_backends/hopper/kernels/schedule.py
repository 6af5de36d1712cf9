"""The scheduler warp: it picks each tile, plans its walk, and tells the other warps."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from heedful._backends.common.kernels.dense_mask import summary_offset
from heedful._backends.common.kernels.overlap import wait_for_previous_kernel
from heedful._backends.common.kernels.tiles import Sequence, locate_tile, transposed
from heedful._backends.common.kernels.visibility import (
    Walk,
    plan_key_walk,
    plan_walk,
    segment_of,
    walk_step,
)
from heedful._backends.hopper.kernels.ring import make_barriers
from heedful._backends.hopper.kernels.versions import aggregate
from heedful._runtime.records import record

NO_MORE_TILES = gl.constexpr(-1)  # in place of a head
FAULTY = gl.constexpr(-1)  # in place of a walk's steps: it takes none, and the results are NaN
PAIR_ROWS = gl.constexpr(128)  # by keys, or with a dense mask, there are always two warpgroups


@record
class WorkTile(NamedTuple):
    """In a pass by keys, the sequence is transposed and the head is a head group."""

    sequence: Sequence
    head: gl.tensor
    first_row: gl.tensor
    walk: Walk


@record
class Queue(NamedTuple):
    """What the scheduler draws its tiles from."""

    counter: gl.tensor
    counting: gl.tensor  # whether to use `counter`
    sizes: Any
    order: Any
    cu_seqlens_q: Any
    cu_seqlens_k: Any  # or a cache's lengths
    cache: Any
    overflowed: Any


@aggregate
class Mailbox:
    """Holds one `WorkTile`.

    Each lane writes a word of its own, since racecheck objects when a whole warp writes one.
    """

    fields: gl.shared_memory_descriptor
    posted: gl.shared_memory_descriptor
    taken: gl.shared_memory_descriptor

    @gluon.constexpr_function
    def __init__(self, fields, posted, taken):
        self.fields = fields
        self.posted = posted
        self.taken = taken

    @gluon.jit
    def wait_until_free(self, number):
        mbarrier.wait(self.taken.index(0), (number & 1) ^ 1)

    @gluon.jit
    def post(self, values):
        lanes = gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0]))
        words = gl.zeros_like(lanes)
        for index in gl.static_range(len(values)):
            words = gl.where(lanes == index, gl.to_tensor(values[index]).to(gl.int32), words)
        self.fields.store(words)
        mbarrier.arrive(self.posted.index(0))

    @gluon.jit
    def read(self, number):
        mbarrier.wait(self.posted.index(0), number & 1)
        head, first_row = self._words(0, 2)
        return WorkTile(Sequence(*self._words(2, 7)), head, first_row, Walk(*self._words(7, 13)))

    @gluon.jit
    def extras(self, COUNT: gl.constexpr):
        """The words that were posted after the tile that has just been read."""
        return self._words(13, 13 + COUNT)

    @gluon.jit
    def _words(self, START: gl.constexpr, STOP: gl.constexpr):
        layout: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
        words = ()
        for index in gl.static_range(START, STOP):
            words += (gl.sum(self.fields.slice(index, 1).load(layout), 0),)
        return words

    @gluon.jit
    def release(self, when=True):
        mbarrier.arrive(self.taken.index(0), pred=when)


@gluon.jit
def make_mailbox(readers, MOST_READERS: gl.constexpr):
    layout: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    fields = gl.allocate_shared_memory(gl.int32, [32], layout)
    return Mailbox(fields, make_barriers(1, 1, 1), make_barriers(1, readers, MOST_READERS))


@gluon.jit
def schedule_tiles(mailbox, queue, mask, BLOCK_N: gl.constexpr, BY_KEYS: gl.constexpr):
    """Tiles of unequal cost go to the first free SM, through `counter`; equal ones go in turn."""
    order, tiles = queue.order, queue.order.tiles
    # No warp touches global memory until it has a work tile, so this warp waits for them all.
    PLANS_FROM_MEMORY: gl.constexpr = (
        queue.cu_seqlens_k is not None or mask.summary is not None
        or mask.document_starts is not None or mask.prefixes is not None
    )  # fmt: skip
    wait_for_previous_kernel(PLANS_FROM_MEMORY)
    counter = queue.counter.to(gl.pointer_type(gl.int32))
    tile = gl.program_id(0)
    posted = 0
    while tile < tiles:
        # Under a causal mask the first keys, not the last, are seen the most.
        number = tiles - 1 - tile if BY_KEYS else tile
        sequence, head, first_row, faulty = locate_tile(
            number, queue.sizes, order, queue.cu_seqlens_q, queue.cu_seqlens_k
        )
        if queue.cache is not None:
            sequence, faulty = _in_cache(sequence, queue)
        if first_row < sequence.q_len:
            walk = plan_tile(sequence, head, first_row, order.tile_rows, mask, BLOCK_N, BY_KEYS)
            walk = segment_of(walk, order.segment)
            wait_for_previous_kernel(not PLANS_FROM_MEMORY)
            mailbox.post((head, first_row) + sequence + _marked(walk, faulty))
            posted += 1
            mailbox.wait_until_free(posted)
        if queue.counting != 0:
            drawn = gl.atomic_add(counter, 1, sem="relaxed")
            if drawn == tiles - 1:
                gl.store(counter, 0)  # that was the last draw: leave it ready for another launch
            tile = gl.num_programs(0) + drawn
        else:
            tile += gl.num_programs(0)
    mailbox.post((NO_MORE_TILES,))


@gluon.jit
def plan_tile(sequence, head, first, height, mask, BLOCK_N: gl.constexpr, BY_KEYS: gl.constexpr):
    summary_at = summary_offset(mask, sequence, head, first // height)
    if BY_KEYS:
        keys = first + gl.arange(0, PAIR_ROWS, gl.BlockedLayout([1], [32], [1], [0]))
        return plan_key_walk(keys, transposed(sequence), mask, summary_at, BLOCK_N)
    else:
        return plan_walk(first, first + height - 1, sequence, mask, summary_at, BLOCK_N)


@gluon.jit
def _marked(walk, faulty):
    steps = gl.where(faulty, FAULTY, walk.steps)
    blocks = walk.lead_first_block, walk.first_block
    return Walk(steps, walk.lead_steps, *blocks, walk.full_start, walk.full_stop)


@gluon.jit
def _in_cache(sequence, queue):
    """A dense cache's rows are read as packed sequences that start at even distances."""
    batch, capacity, cache = sequence.batch, sequence.k_len, queue.cache
    length = gl.load(queue.cu_seqlens_k + batch)
    faulty = (length < 0) | (length > capacity - cache.added)
    if queue.overflowed is not None:
        faulty |= gl.load(queue.overflowed + batch) != 0
    k_len = gl.where(faulty, 0, length.to(gl.int32) + cache.added)
    return Sequence(batch, sequence.q_start, sequence.q_len, batch * cache.distance, k_len), faulty


@gluon.jit
def block_at(step, work, mask, BLOCK_N: gl.constexpr):
    """The block at one step of a work tile's walk."""
    summary_at = summary_offset(mask, work.sequence, work.head, work.first_row // PAIR_ROWS)
    return walk_step(step, work.walk, mask, summary_at, BLOCK_N)
