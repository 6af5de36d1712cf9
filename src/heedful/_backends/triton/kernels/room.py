"""Finding room in a cache for new tokens, and entering that in its books.

A long append does so in a launch of its own, which tells `write_rows` through the receipt. In a
decoding step each program of `write_rows` finds its own room. The books then change only when every
program that reads them has done so: the last of these enters the change.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from heedful._backends.common.kernels.kv_source import KVSource, pages_of
from heedful._backends.common.kernels.overlap import wait_for_previous_kernel
from heedful._backends.common.kernels.semaphores import arrives_last
from heedful._runtime.records import record

REFUSED = tl.constexpr(-1)
# The columns of a receipt, whose first two `_spec/kv_source.py` defines with their states.
RECEIPT_COLUMNS = tl.constexpr(4)
OLD_LENGTH = tl.constexpr(1)
FIRST_SLOT = tl.constexpr(2)
FIRST_PAGE = tl.constexpr(3)
VOID = tl.constexpr(0)
WAS_SOUND = tl.constexpr(1)
PAGES_AT_ONCE = tl.constexpr(16)


@record
class Room(NamedTuple):
    """What some sequences had, and what they get."""

    length: tl.tensor
    count: tl.tensor
    had_overflowed: tl.tensor
    first_slot: tl.tensor  # of the new tokens, or REFUSED
    first_page: tl.tensor  # the place of the first new one in the stack of free pages
    pages_asked: tl.tensor  # by all of them
    pages_given: tl.tensor


@triton.jit
def reserve_slots(
    k, v, store, new, scalars, PAGE: tl.constexpr, BLOCK: tl.constexpr, OVERLAPS: tl.constexpr
):
    """Advance the lengths of the sequences that have room, and flag the others."""
    source = KVSource(k, v, *store, *scalars.source)
    wait_for_previous_kernel(OVERLAPS)
    available = 0 if new.free_count is None else tl.load(new.free_count)
    asked = 0
    given = 0
    for first in range(0, scalars.batch, BLOCK):
        batch = first + tl.arange(0, BLOCK)
        room = _find_room(source, new, batch, available, asked, scalars, PAGE)
        asked += room.pages_asked
        given += room.pages_given
        tl.debug_barrier()  # several threads may hold a sequence, and all must have read its length
        _enter(source, new, batch, room, scalars)
    if new.free_count is not None:
        tl.store(new.free_count, available - given)


@triton.jit
def reserve_own(source, new, semaphores, sequence, programs, scalars, CONFIG: tl.constexpr):
    """The first slot and page of a sequence. Each of its `programs` calls this.

    Without `semaphores`, there is only one.
    """
    batch = tl.arange(0, CONFIG.booked)
    if new.free_count is None:
        available = 0
        batch += sequence
        if semaphores is not None:
            semaphores += sequence
    else:  # its pages depend on what all earlier sequences take
        available = tl.load(new.free_count)
        programs = tl.num_programs(0)
    room = _find_room(source, new, batch, available, 0, scalars, CONFIG.page)
    is_last = programs == 1
    if is_last:
        tl.debug_barrier()  # every thread has read the books
    elif semaphores is not None:
        is_last = arrives_last(semaphores, programs)
    if is_last:
        _enter(source, new, batch, room, scalars)
        if new.free_count is not None:
            tl.store(new.free_count, available - room.pages_given)
    own = batch == sequence
    return tl.sum(tl.where(own, room.first_slot, 0)), tl.sum(tl.where(own, room.first_page, 0))


@triton.jit
def count_tokens(source, batch, inside, tokens):
    count = tl.full(batch.shape, tokens, tl.int32)  # 3.9's interpreter mistypes a scalar's tests
    if source.counts is not None:
        count = tl.load(source.counts + batch, inside, other=0)
    return count


@triton.jit
def has_room(source, length, count, tokens):
    return (length >= 0) & (count >= 0) & (count <= tokens) & (count <= source.capacity - length)


@triton.jit
def _find_room(source, new, batch, available, asked, scalars, PAGE: tl.constexpr):
    """This only reads. Earlier sequences have `asked` for so many of the `available` pages."""
    inside = batch < scalars.batch
    length = tl.load(source.lengths + batch, inside, other=0)
    count = count_tokens(source, batch, inside, scalars.tokens)
    had_overflowed = tl.load(source.overflowed + batch, inside, other=0) != 0
    fits = inside & ~had_overflowed & has_room(source, length, count, scalars.tokens)
    wants = batch * 0
    first_page = wants
    if new.free_count is not None:
        wants = tl.where(fits, tl.cdiv(length + count, PAGE) - tl.cdiv(length, PAGE), 0)
        wants = wants.to(tl.int32)
        ends = asked + tl.cumsum(wants, 0)
        fits &= (wants == 0) | (ends <= available)
        first_page = available - 1 - (ends - wants)
    elif source.page_table is not None:
        stop = tl.where(fits & (count > 0), tl.cdiv(length + count, PAGE), 0)
        for turn in range(0, tl.cdiv(scalars.tokens, PAGE) + 1, PAGES_AT_ONCE):
            places = (length // PAGE + turn)[:, None] + tl.arange(0, PAGES_AT_ONCE)[None, :]
            wanted = fits[:, None] & (places < stop[:, None])
            page = tl.load(pages_of(source, batch)[:, None] + places, wanted, other=0)
            fits &= tl.max(((page < 0) | (page >= source.page_count)).to(tl.int32), 1) == 0
    first_slot, given = tl.where(fits, length, REFUSED), tl.sum(tl.where(fits, wants, 0))
    return Room(length, count, had_overflowed, first_slot, first_page, tl.sum(wants), given)


@triton.jit
def _enter(source, new, batch, room, scalars):
    inside, entry = batch < scalars.batch, new.receipt + RECEIPT_COLUMNS * batch
    tl.store(new.next_receipt + RECEIPT_COLUMNS * batch, VOID, inside)
    tl.store(entry, room.had_overflowed.to(tl.int32) + WAS_SOUND, inside)
    tl.store(entry + OLD_LENGTH, room.length, inside)
    tl.store(entry + FIRST_SLOT, room.first_slot, inside)
    tl.store(entry + FIRST_PAGE, room.first_page, inside)
    tl.store(source.lengths + batch, room.length + room.count, room.first_slot != REFUSED)
    tl.store(source.overflowed + batch, True, inside & (room.first_slot == REFUSED))
