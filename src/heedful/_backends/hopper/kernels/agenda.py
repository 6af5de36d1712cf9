"""The order of a cached call's tiles, which only the device can know.

A tile is 128 rows over one KV head, where row r is token r // group of the group's head r % group.
A small kernel sorts the sequences by the length of their walks, splits those that would end late,
and finds their faults. Attention's programs then draw tiles from two queues. Sequences of many
tiles are bound by the tensor cores and those of one by memory, so the two are run side by side:
emptying the long queue first is 5 to 9% slower on a mixed step.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from heedful._backends.common.kernels.faults import is_faulty, lacks_a_page, scan_pages
from heedful._backends.common.kernels.kv_source import KVSource, count_queries, find_item, live_keys
from heedful._backends.common.kernels.overlap import prefetch, wait_for_previous_kernel
from heedful._backends.common.kernels.splits import GRAIN
from heedful._backends.common.kernels.stored import Place, row_tile
from heedful._backends.common.kernels.tiles import Sequence
from heedful._backends.common.kernels.visibility import Mask, visible_keys
from heedful._backends.hopper.kernels.tree_bits import pack_tree
from heedful._runtime.records import record

# An agenda holds a header, then an entry for each sequence, then the semaphores of the splits.
# The header has, for each queue, the next tile and its end, and then the first queue's programs.
NEXT, END, LONG_PROGRAMS = tl.constexpr(0), tl.constexpr(32), tl.constexpr(34)
HEADER, ENTRY = tl.constexpr(64), tl.constexpr(16)
SCAN, PAGE_SCAN, IDLE_ROWS = tl.constexpr(128), tl.constexpr(2048), tl.constexpr(32)
EVEN = tl.constexpr(0.75)  # a batch counts as even if its mean walk is this near its longest
LEAST_BLOCKS = tl.constexpr(2)  # of a split
# A block's time for a sequence of one tile, over that for a long one. It errs on the low side,
# since short tiles fill the end of a launch better.
SHORT_COST = tl.constexpr(0.6)


@record
class Entry(NamedTuple):
    end: tl.tensor  # of its tiles' numbers, in which each split counts
    row_tiles: tl.tensor
    splits: tl.tensor
    first_slot: tl.tensor  # for the splits' sums
    band: tl.tensor  # KV heads whose tiles run together
    faulty: tl.tensor
    item: tl.tensor
    low: tl.tensor  # the keys that any of its rows sees
    high: tl.tensor
    batch: tl.tensor
    q_start: tl.tensor
    q_len: tl.tensor
    k_start: tl.tensor
    k_len: tl.tensor


@record
class Totals(NamedTuple):
    blocks: tl.tensor  # of all tiles, if each were as long as its sequence's longest
    is_even: tl.tensor


@triton.jit
def write_agenda(
    k, v, store, masks, scores, out, lse, agenda, tree_bits, scalars, plan, CONFIG: tl.constexpr
):
    """A program for each sequence. Any further ones clear the tokens outside all sequences."""
    source, mask = KVSource(k, v, *store, *scalars.source), Mask(*masks, *scalars.mask)
    batch = tl.program_id(0)
    wait_for_previous_kernel(True)
    if batch < scalars.batch:
        _write_entry(agenda, tree_bits, source, mask, batch, scalars, plan, CONFIG)
    elif CONFIG.packed:
        _clear_idle_tokens(source, out, lse, scores.sinks, scalars, CONFIG)


@triton.jit
def _write_entry(agenda, tree_bits, source, mask, batch, scalars, plan, CONFIG: tl.constexpr):
    k_start, k_len = live_keys(source, batch, True)
    q_start = tl.load(source.token_starts + batch).to(tl.int32) if CONFIG.packed else 0
    q_len, item = count_queries(source.counts, batch, scalars.q_len), find_item(source, batch)
    sequence = Sequence(batch, q_start, q_len, k_start, k_len)
    faulty = is_faulty(source, batch, scalars.q_len)
    upper, lower = visible_keys(batch * 0, sequence, mask), visible_keys(q_len, sequence, mask)
    low = tl.where(upper.lead_stop > upper.lead_start, upper.lead_start, upper.start)
    low, high = low // GRAIN * GRAIN, tl.where(q_len > 0, lower.stop, 0)
    scanned = scan_pages(source, item, low, high, tl.arange(0, PAGE_SCAN), CONFIG.page)
    if mask.tree is not None:
        pack_tree(mask.tree, tree_bits, sequence, mask.tree_size)

    totals = _add_up(source, scalars, plan, CONFIG)
    row_tiles, blocks = _measure(source, batch, scalars, CONFIG)
    splits, urgency = _count_splits(blocks, totals, plan, CONFIG), _urgency(row_tiles, blocks)
    rank = tl.zeros([SCAN], tl.int32)
    before, slots, long_tiles, all_tiles = rank, rank, rank, rank
    long_time = tl.zeros([SCAN], tl.float32)
    short_time = long_time
    for first in range(0, scalars.batch, SCAN):
        others = first + tl.arange(0, SCAN)
        their_tiles, their_blocks = _measure(source, others, scalars, CONFIG)
        their_splits = _count_splits(their_blocks, totals, plan, CONFIG)
        theirs = _urgency(their_tiles, their_blocks)
        leads = (theirs > urgency) | ((theirs == urgency) & (others < batch))
        leads &= others < scalars.batch
        tiles = their_tiles * their_splits * CONFIG.kv_heads
        rank += leads.to(tl.int32)
        before += tl.where(leads, tiles, 0)
        slots += tl.where(leads & (their_splits > 1), tiles, 0)
        long_tiles += tl.where(their_tiles > 1, tiles, 0)
        all_tiles += tiles
        # Under a causal mask, each row tile walks less than the one after it.
        saved = tl.minimum(
            their_tiles * (CONFIG.block_m / CONFIG.group / CONFIG.block_n), their_blocks
        )
        long_time += tl.where(their_tiles > 1, their_tiles * (their_blocks - saved / 2), 0.0)
        short_time += tl.where(their_tiles == 1, their_blocks * SHORT_COST, 0.0)

    share = tl.sum(long_time) / (tl.sum(long_time + short_time) + 1e-3)
    # The other queue's keys stream through L2, and leave little of it.
    room = tl.where(share < 0.8, plan.l2_blocks // 4, plan.l2_blocks)
    fitting = tl.maximum(room // tl.maximum(blocks, 1), 1)
    band = tl.where(
        row_tiles > 1, tl.cdiv(CONFIG.kv_heads, tl.cdiv(CONFIG.kv_heads, fitting)), CONFIG.kv_heads
    )
    end = tl.sum(before) + row_tiles * splits * CONFIG.kv_heads
    faulty |= lacks_a_page(source, item, scanned)
    entry = Entry(end, row_tiles, splits, tl.sum(slots), band, faulty, item, low, high, *sequence)
    place = agenda + HEADER + tl.sum(rank) * ENTRY
    for index in tl.static_range(len(entry)):
        tl.store(place + index, entry[index])

    if batch == 0:
        long_end = tl.sum(long_tiles)
        long_programs = tl.minimum(tl.ceil(share * plan.programs).to(tl.int32), plan.programs)
        tl.store(agenda + NEXT, long_programs)
        tl.store(agenda + NEXT + 1, long_end + plan.programs - long_programs)
        tl.store(agenda + END, long_end)
        tl.store(agenda + END + 1, tl.sum(all_tiles))
        tl.store(agenda + LONG_PROGRAMS, long_programs)
        for first in range(0, plan.slots, SCAN):
            some = first + tl.arange(0, SCAN)
            tl.store(semaphores_of(agenda, scalars.batch) + some, 0, some < plan.slots)


@triton.jit
def _measure(source, batch, scalars, CONFIG: tl.constexpr):
    """Of one or many sequences: their row tiles, and the most blocks that one of those walks."""
    inside = batch < scalars.batch
    _k_start, k_len = live_keys(source, batch, inside)
    if CONFIG.packed:
        tokens = tl.load(source.counts + batch, inside, other=0).to(tl.int32)
    else:
        tokens = tl.where(inside, scalars.q_len, 0)  # the padding is written too
    blocks = tl.cdiv(tl.minimum(k_len, scalars.dealing.reach), CONFIG.block_n)
    return tl.cdiv(tokens * CONFIG.group, CONFIG.block_m), tl.where(tokens > 0, blocks, 0)


@triton.jit
def _urgency(row_tiles, blocks):
    return blocks + tl.where(row_tiles > 1, 2**30, 0)


@triton.jit
def _add_up(source, scalars, plan, CONFIG: tl.constexpr):
    tiles = tl.zeros([SCAN], tl.float32)
    total, longest = tiles, tiles
    for first in range(0, scalars.batch, SCAN):
        row_tiles, blocks = _measure(source, first + tl.arange(0, SCAN), scalars, CONFIG)
        tiles += row_tiles
        total += row_tiles.to(tl.float32) * blocks
        longest = tl.maximum(longest, blocks.to(tl.float32))
    blocks = tl.sum(total)
    return Totals(blocks * CONFIG.kv_heads + 1, blocks >= EVEN * tl.sum(tiles) * tl.max(longest))


@triton.jit
def _count_splits(blocks, totals, plan, CONFIG: tl.constexpr):
    """All splits together are fewer than twice the programs, and in an even batch one wave."""
    if CONFIG.invariant:
        return blocks * 0 + 1
    else:
        rounding = tl.where(totals.is_even, 1e-3, 0.9)
        # Spelt out, so that every program rounds alike.
        splits = tl.fma(blocks.to(tl.float32), plan.programs / totals.blocks, rounding).to(tl.int32)
        return tl.maximum(tl.minimum(splits, blocks // LEAST_BLOCKS), 1)


@triton.jit
def _clear_idle_tokens(source, out, lse, sinks, scalars, CONFIG: tl.constexpr):
    OUT: tl.constexpr = CONFIG.out
    HEADS: tl.constexpr = CONFIG.kv_heads * CONFIG.group
    start = tl.load(source.token_starts).to(tl.int32)
    used = tl.load(source.token_starts + scalars.batch).to(tl.int32) - start
    count = (scalars.q_len - used) * HEADS
    own, programs = tl.program_id(0) - scalars.batch, tl.num_programs(0) - scalars.batch
    for first in range(own * IDLE_ROWS, count, programs * IDLE_ROWS):
        rows = first + tl.arange(0, IDLE_ROWS)
        heads, tokens = rows % HEADS, rows // HEADS
        tokens = tl.where(tokens < start, tokens, tokens + used)
        place = Place(own * 0, heads, 0, tokens, rows < count)
        pointers, inside = row_tile(out, scalars.out_strides, place, tl.arange(0, OUT.block), OUT)
        tl.store(pointers, 0.0, inside)
        if lse is not None:
            empty = float("-inf") if sinks is None else tl.load(sinks + heads).to(tl.float32)
            tl.store(lse + heads.to(tl.int64) * scalars.q_len + tokens, empty, place.live)


@triton.jit
def semaphores_of(agenda, batch_size):
    return agenda + HEADER + batch_size * ENTRY


@triton.jit
def first_tile(agenda, batch_size, scan):
    """A program's queue, and a tile from it that takes no draw. The queues' programs alternate."""
    prefetch(agenda + HEADER + tl.minimum(scan, batch_size - 1) * ENTRY, "L1")
    long_programs, own = tl.load(agenda + LONG_PROGRAMS), tl.program_id(0)
    long_end, end = tl.load(agenda + END), tl.load(agenda + END + 1)
    before = tl.cdiv(own * long_programs, tl.num_programs(0))
    is_long = tl.cdiv((own + 1) * long_programs, tl.num_programs(0)) > before
    tile = tl.where(is_long, before, long_end + own - before)
    return tl.where(is_long, 0, 1), tl.where(tile < tl.where(is_long, long_end, end), tile, -1)


@triton.jit
def draw(agenda, queue):
    """The number of the queue's next tile, or -1."""
    end = tl.load(agenda + END + queue)
    tile = tl.atomic_add(agenda + NEXT + queue, 1, sem="relaxed")
    return tl.where(tile < end, tile, -1)


@triton.jit
def find_entry(agenda, tile, rank, batch_size, scan):
    """The rank of a tile's sequence, which is at least `rank`, and its `Entry`."""
    passed = tile * 0 + scan.shape[0]
    while passed == scan.shape[0]:
        ranks = rank + scan
        ends = tl.load(agenda + HEADER + ranks * ENTRY, ranks < batch_size, other=2**31 - 1)
        passed = tl.sum((ends <= tile).to(tl.int32), 0)
        rank += passed
    words = ()
    for index in tl.static_range(14):
        words += (tl.load(agenda + HEADER + rank * ENTRY + index),)
    return rank, Entry(*words)
