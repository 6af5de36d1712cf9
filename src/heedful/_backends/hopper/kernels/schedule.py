"""The scheduler warp: it picks each tile, plans its walk, and tells the other warps."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from heedful._backends.common.kernels.dense_mask import summary_offset
from heedful._backends.common.kernels.overlap import wait_for_previous_kernel
from heedful._backends.common.kernels.tiles import locate_tile
from heedful._backends.common.kernels.visibility import (
    plan_key_walk,
    plan_walk,
    segment_of,
    walk_step,
)
from heedful._backends.hopper.kernels.ring import make_barriers
from heedful._backends.hopper.kernels.versions import aggregate

FIELDS = gl.constexpr(13)
NO_MORE_TILES = gl.constexpr(-1)
FAULTY = gl.constexpr(-1)  # in place of a walk's steps: it takes none, and the results are NaN
PAIR_ROWS = gl.constexpr(128)  # by keys, or with a dense mask, there are always two warpgroups


@aggregate
class Mailbox:
    """Holds one tile's ticket: (sequence, head, first row, walk).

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
        layout: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
        values = ()
        for index in gl.static_range(FIELDS):
            values += (gl.sum(self.fields.slice(index, 1).load(layout), 0),)
        return values[2:7], values[0], values[1], values[7:13]

    @gluon.jit
    def release(self, when=True):
        mbarrier.arrive(self.taken.index(0), pred=when)


@gluon.jit
def make_mailbox(readers, MOST_READERS: gl.constexpr):
    layout: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    fields = gl.allocate_shared_memory(gl.int32, [32], layout)
    return Mailbox(fields, make_barriers(1, 1, 1), make_barriers(1, readers, MOST_READERS))


@gluon.jit
def schedule_tiles(mailbox, queue, rules, dense, BLOCK_N: gl.constexpr, BY_KEYS: gl.constexpr):
    """Tiles of unequal cost go to the first free SM, through `counter`; equal ones go in turn."""
    counter, counting, sizes, order, cu_seqlens_q, cu_seqlens_k, cache, overflowed = queue
    _mask, _mask_strides, summary, summary_strides = dense
    tile_rows, _row_tiles, _band, tiles = order[:4]
    # No warp touches global memory until it has a ticket, so this one wait covers them all.
    wait_for_previous_kernel(True)
    counter = counter.to(gl.pointer_type(gl.int32))
    tile = gl.program_id(0)
    posted = 0
    while tile < tiles:
        # Under a causal mask the first keys, not the last, are seen the most.
        number = tiles - 1 - tile if BY_KEYS else tile
        sequence, head, first_row, faulty = locate_tile(
            number, sizes, order, cu_seqlens_q, cu_seqlens_k
        )
        if cache is not None:
            sequence, faulty = _in_cache(sequence, cu_seqlens_k, overflowed, cache)
        if first_row < sequence[2]:
            if summary is not None:
                at = summary_offset(summary_strides, sequence, head, first_row // tile_rows)
                walk = _plan(first_row, tile_rows, sequence, rules, summary + at, BLOCK_N, BY_KEYS)
            else:
                walk = _plan(first_row, tile_rows, sequence, rules, None, BLOCK_N, BY_KEYS)
            walk = segment_of(walk, order)
            steps = gl.where(faulty, FAULTY, walk[0])
            mailbox.post((head, first_row) + sequence + (steps,) + walk[1:])
            posted += 1
            mailbox.wait_until_free(posted)
        if counting != 0:
            drawn = gl.atomic_add(counter, 1, sem="relaxed")
            if drawn == tiles - 1:
                gl.store(counter, 0)  # that was the last draw: leave it ready for another launch
            tile = gl.num_programs(0) + drawn
        else:
            tile += gl.num_programs(0)
    mailbox.post((NO_MORE_TILES,))


@gluon.jit
def _plan(first, height, sequence, rules, summary, BLOCK_N: gl.constexpr, BY_KEYS: gl.constexpr):
    if BY_KEYS:
        keys = first + gl.arange(0, PAIR_ROWS, gl.BlockedLayout([1], [32], [1], [0]))
        return plan_key_walk(keys, sequence, rules, summary, BLOCK_N)
    else:
        return plan_walk(first, first + height - 1, sequence, rules, summary, BLOCK_N)


@gluon.jit
def _in_cache(sequence, lengths, overflowed, cache):
    """A dense cache's rows are read as packed sequences that start at even distances."""
    batch, q_start, q_len, _k_start, capacity = sequence
    distance, added = cache
    length = gl.load(lengths + batch)
    faulty = (length < 0) | (length > capacity - added)
    if overflowed is not None:
        faulty |= gl.load(overflowed + batch) != 0
    k_len = gl.where(faulty, 0, length.to(gl.int32) + added)
    return (batch, q_start, q_len, batch * distance, k_len), faulty


@gluon.jit
def ticket_block(step, ticket, rules, dense, BLOCK_N: gl.constexpr):
    """The block of keys at one step of a ticket's walk."""
    sequence, head, first_row, walk = ticket
    _mask, _mask_strides, summary, summary_strides = dense
    if summary is not None:
        summary += summary_offset(summary_strides, sequence, head, first_row // PAIR_ROWS)
    return walk_step(step, walk, rules, summary, BLOCK_N)
