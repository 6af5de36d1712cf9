"""Equal tiles whose last round would leave SMs idle: the last two rounds are dealt out by steps.

An SM's quota may then end inside a tile, whose walk the next SM finishes, starting from the
float32 sums that the first has left. Each SM takes the part that it hands off first and the part
that it takes over last. A quota is at least a whole walk, so those sums are ready in time.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from heedful._backends.common.kernels.overlap import wait_for_previous_kernel
from heedful._backends.common.kernels.tiles import locate_tile
from heedful._backends.common.kernels.visibility import segment_of
from heedful._backends.hopper.kernels.relay import by_thread, from_threads
from heedful._backends.hopper.kernels.schedule import NO_MORE_TILES, plan_tile, schedule_tiles
from heedful._backends.hopper.kernels.versions import barrier
from heedful._runtime.records import record


@record
class Handoff(NamedTuple):
    sums: Any  # for each SM but the last, room for a tile's
    arrivals: Any  # for each SM, how many warpgroups of the one before it have handed off


@record
class Steps(NamedTuple):
    """As `Segment`."""

    first_step: gl.tensor
    most_steps: gl.tensor


@gluon.jit
def schedule_steps(mailbox, queue, mask, deal, N: gl.constexpr, BY_KEYS: gl.constexpr):
    """After each work tile it posts whether that is taken over, and whether it is handed off."""
    if deal is None:  # noqa: SIM114 (this one is decided while compiling)
        schedule_tiles(mailbox, queue, mask, N, BY_KEYS)
    elif deal.quota == 0:
        schedule_tiles(mailbox, queue, mask, N, BY_KEYS)
    else:
        _deal_steps(mailbox, queue, mask, deal, N, BY_KEYS)


@gluon.jit
def _deal_steps(mailbox, queue, mask, deal, N: gl.constexpr, BY_KEYS: gl.constexpr):
    order, program, programs = queue.order, gl.program_id(0), gl.num_programs(0)
    wait_for_previous_kernel(True)
    whole = deal.rounds * programs
    start = program * deal.quota
    stop = gl.minimum(start + deal.quota, (order.tiles - whole) * deal.steps)
    next_whole = program
    posted = 0
    while (next_whole < whole) | (start < stop):
        tile, first, last = next_whole, gl.to_tensor(0), deal.steps
        if next_whole >= whole:
            index = (stop - 1) // deal.steps
            begins = index * deal.steps
            tile, first, last = whole + index, gl.maximum(start - begins, 0), stop - begins
            stop = begins
        else:
            next_whole += programs
        number = order.tiles - 1 - tile if BY_KEYS else tile
        sequence, head, row, _faulty = locate_tile(number, queue.sizes, order, None, None)
        walk = plan_tile(sequence, head, row, order.tile_rows, mask, N, BY_KEYS)
        walk = segment_of(walk, Steps(first, last - first))
        if first > 0:  # the SM that this waits for started sooner, and waits for none until then
            arrivals = queue.counter.to(gl.pointer_type(gl.int32)) + program
            while gl.atomic_cas(arrivals, 2, 0, sem="acquire") != 2:  # and left at zero
                pass
        mailbox.post((head, row) + sequence + walk + (first > 0, last < deal.steps))
        posted += 1
        mailbox.wait_until_free(posted)
    mailbox.post((NO_MORE_TILES,))


@gluon.jit
def take_over(handoff, sums, v_sums, PART: gl.constexpr, CONFIG: gl.constexpr):
    room, v_room = _rooms(handoff, gl.program_id(0) - 1, sums, v_sums, PART, CONFIG)
    if CONFIG.needs_d_scores:
        sums = from_threads(gl.load(room, cache_modifier=".cg"), sums)
    if CONFIG.sums_v:
        v_sums = from_threads(gl.load(v_room, cache_modifier=".cg"), v_sums)
    return sums, v_sums


@gluon.jit
def hand_off(handoff, sums, v_sums, PART: gl.constexpr, CONFIG: gl.constexpr):
    room, v_room = _rooms(handoff, gl.program_id(0), sums, v_sums, PART, CONFIG)
    if CONFIG.needs_d_scores:
        gl.store(room, by_thread(sums))
    if CONFIG.sums_v:
        gl.store(v_room, by_thread(v_sums))
    barrier()  # one thread arrives for the warpgroup
    arrivals = handoff.arrivals.to(gl.pointer_type(gl.int32)) + gl.program_id(0) + 1
    gl.atomic_add(arrivals, 1, sem="release")


@gluon.jit
def _rooms(handoff, program, sums, v_sums, PART: gl.constexpr, CONFIG: gl.constexpr):
    """Where a warpgroup of this program leaves its two accumulators."""
    SIZE: gl.constexpr = sums.numel + (v_sums.numel if CONFIG.by_keys else 0)
    start = handoff.sums + (program if CONFIG.relays else 2 * program + PART) * SIZE
    return (
        start + gl.arange(0, sums.numel, by_thread(sums).type.layout),
        start + sums.numel + gl.arange(0, v_sums.numel, by_thread(v_sums).type.layout),
    )
