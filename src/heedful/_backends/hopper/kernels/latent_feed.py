"""The latent kernel's shared memory, and the warps that fill it.

A block of keys lies in three pieces: the two halves of its front, and its tail. A tile's queries
are cut likewise. Their left half passes through the ring of fronts into registers, which leaves
room for a fifth half of keys.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from heedful._backends.common.kernels.indices import choose, indices_of, is_seen_by, load_indices
from heedful._backends.common.kernels.kv_source import pages_of
from heedful._backends.common.kernels.stored import Place, row_pointers
from heedful._backends.common.kernels.tile_scores import locate_rows
from heedful._backends.hopper.kernels.ring import Ring
from heedful._backends.hopper.kernels.versions import async_load, barrier
from heedful._backends.hopper.kernels.warpgroup import ROWS
from heedful._runtime.records import record

KEYS = gl.constexpr(64)  # of a block
TAIL = gl.constexpr(64)
HALVES = gl.constexpr(5)
BLOCKS = gl.constexpr(3)
FEW_ROWS = gl.constexpr(32)
LOADERS = gl.constexpr(128)  # threads
COPY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
# What follows a block, as bits.
ENDS_TILE = gl.constexpr(1)
IS_SPLIT = gl.constexpr(2)
ENDS_PROGRAM = gl.constexpr(4)
ONE = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


@record
class Feed(NamedTuple):
    fronts: Ring
    tails: Ring  # a block's weights then take the place of its tail
    queries: Ring  # their right half
    query_tails: Any
    notes: Any  # by block: a bias for each key, and then a decay for each row
    sequels: Any  # by block: what follows it
    weighed: Any  # by block, barriers
    turns: Any  # likewise
    factors: Ring  # at a tile's end, by row
    targets: Any


@record
class Counts(NamedTuple):
    """Of what a warp has passed."""

    tiles: gl.tensor
    blocks: gl.tensor


@gluon.jit
def make_feed(DTYPE: gl.constexpr, HALF: gl.constexpr):
    TILED: gl.constexpr = gl.NVMMASharedLayout(128, 16, rank=2)
    return Feed(
        _make_ring(DTYPE, HALVES, [KEYS, HALF], TILED, LOADERS, 1),
        _make_ring(DTYPE, BLOCKS, [KEYS, TAIL], TILED, LOADERS + 1, 2),
        _make_ring(DTYPE, 1, [ROWS, HALF], TILED, LOADERS, 1),
        gl.allocate_shared_memory(DTYPE, [1, ROWS, TAIL], TILED),
        gl.allocate_shared_memory(gl.float32, [BLOCKS, KEYS], PLAIN),
        gl.allocate_shared_memory(gl.int32, [BLOCKS, 1], PLAIN),
        _make_barriers(BLOCKS, 1),
        _make_barriers(BLOCKS, 1),
        _make_ring(gl.float32, 1, [ROWS], PLAIN, 1, 2),
        gl.allocate_shared_memory(gl.int64, [ROWS], PLAIN),
    )


@gluon.jit
def _make_ring(
    DTYPE: gl.constexpr, SLOTS: gl.constexpr, shape, LAYOUT: gl.constexpr,
    WRITERS: gl.constexpr, READERS: gl.constexpr,
):  # fmt: skip
    buffers = gl.allocate_shared_memory(DTYPE, [SLOTS] + shape, LAYOUT)
    return Ring(buffers, _make_barriers(SLOTS, WRITERS), _make_barriers(SLOTS, READERS))


@gluon.jit
def _make_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers


@gluon.jit
def opaque(number):
    """Hidden from LLVM, which would keep a register for every address that follows from it."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [number], gl.int32, False, 1)


@gluon.jit
def left_half(tiles_begun, block):
    """Its item in the ring of fronts. The right half is the next."""
    return tiles_begun + 2 * block


@gluon.jit
def _query_place(work, CONFIG: gl.constexpr):
    tile, rows = work.tile, work.first_row + gl.arange(0, ROWS, gl.SliceLayout(1, COPY))
    heads, tokens = locate_rows(tile, rows, CONFIG.group)
    live = (tokens < tile.sequence.q_len) & (rows < CONFIG.block_m)
    return Place(tile.sequence.batch, heads, tile.sequence.q_start, tokens, live)


@gluon.jit
def dims_of(PART: gl.constexpr, columns, CONFIG: gl.constexpr):
    """What some columns of a half hold."""
    return PART * (CONFIG.out.block // 2) + columns


@gluon.jit
def load_tile(feed, call, work, counts, CONFIG: gl.constexpr):
    keys, tiles, block = work.keys, counts.tiles + 1, counts.blocks
    ahead = look_up(call, work, keys.low, CONFIG)
    load_left_queries(feed, call, work, counts, CONFIG)
    ahead = _load_block(feed, call, work, keys.low, ahead, tiles, block, True, CONFIG)
    for key in range(keys.low + KEYS, keys.high, KEYS):
        block = opaque(block + 1)
        ahead = _load_block(feed, call, work, key, ahead, tiles, block, False, CONFIG)
    return Counts(tiles, block + 1)


@gluon.jit
def _load_block(
    feed, call, work, key, looked_up, tiles, block, IS_FIRST: gl.constexpr, CONFIG: gl.constexpr
):
    """Return what it has looked up for the next."""
    FRONT: gl.constexpr = CONFIG.keys.data
    place, _slots, bias = find_keys(call, work, key, looked_up, CONFIG)
    ahead = look_up(call, work, key + KEYS, CONFIG)
    load_tails(feed, call.source, block, place, bias, CONFIG)
    rows = row_pointers(call.source.k, call.source.k_strides.data, place, FRONT)
    _fill(feed.fronts, left_half(tiles, block), rows, place.live, 0, CONFIG)
    if IS_FIRST:  # the previous tile needs their buffer for longer than it does those
        load_right_queries(feed, call, work, tiles - 1, CONFIG)
    _fill(feed.fronts, left_half(tiles, block) + 1, rows, place.live, 1, CONFIG)
    return ahead


@gluon.jit
def load_left_queries(feed, call, work, counts, CONFIG: gl.constexpr):
    Q: gl.constexpr = CONFIG.q
    place = _query_place(work, CONFIG)
    rows = row_pointers(call.q, call.q_strides, place, Q)
    lines = gl.arange(0, 8, gl.SliceLayout(0, COPY)) * 64 + Q.block // 4  # of 128 bytes
    last = Q.width - 1 + (0 if CONFIG.q_tail is None else CONFIG.q_tail.width)
    _prefetch(rows + lines[None, :], place.live[:, None] & (lines <= last)[None, :])
    if call.mask.indices is not None:  # copies would queue behind each load that missed L2
        tile, places = (
            work.tile,
            work.keys.low // CONFIG.index_block + 32 * gl.arange(0, LOADERS, ONE),
        )
        own = indices_of(call.mask, tile.sequence, tile.kv_head, tile.first_row // CONFIG.group)
        _prefetch(own + places, places * CONFIG.index_block < work.keys.high)
    _fill(feed.fronts, left_half(counts.tiles, counts.blocks), rows, place.live, 0, CONFIG)


@gluon.jit
def _prefetch(pointers, wanted):
    PTX: gl.constexpr = "{.reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1];}"
    gl.inline_asm_elementwise(PTX, "=r,l,r", [pointers, wanted.to(gl.int32)], gl.int32, False, 1)


@gluon.jit
def load_right_queries(feed, call, work, tile, CONFIG: gl.constexpr):
    """With their tails."""
    Q: gl.constexpr = CONFIG.q
    place = _query_place(work, CONFIG)
    rows = row_pointers(call.q, call.q_strides, place, Q)
    slot = feed.queries.claim(tile)
    if CONFIG.q_tail is not None:
        copy_rows(feed.query_tails.index(slot), rows + Q.width, place.live, CONFIG.q_tail.width)
    _copy_half(feed.queries, slot, rows, place.live, 1, CONFIG)


@gluon.jit
def load_tails(feed, source, block, place, bias, CONFIG: gl.constexpr):
    TAILS: gl.constexpr = CONFIG.values.data
    slot = feed.tails.claim(block)
    if CONFIG.q_tail is not None:
        rows = row_pointers(source.v, source.v_strides.data, place, TAILS)
        copy_rows(feed.tails.buffers.index(slot), rows, place.live, TAILS.width)
    async_copy.mbarrier_arrive(feed.tails.filled.index(slot), increment_count=False)
    feed.notes.index(slot).store(bias)
    barrier()
    feed.tails.publish(slot)


@gluon.jit
def look_up(call, work, key, CONFIG: gl.constexpr):
    """A block's indices or pages. They are read a block early, and not touched until then."""
    tile, high = work.tile, work.keys.high
    places = key + gl.arange(0, KEYS, gl.SliceLayout(1, COPY))
    if call.mask.indices is not None:
        token = tile.first_row // CONFIG.group
        sequence, head = tile.sequence, tile.kv_head
        return load_indices(call.mask, sequence, head, token, places, high, CONFIG.index_block)
    else:
        return _load_pages(call.source, tile, places, places < high, CONFIG.page)


@gluon.jit
def _load_pages(source, tile, slots, live, PAGE: gl.constexpr):
    if source.page_table is None:
        return tile.item
    else:
        return gl.load(pages_of(source, tile.item) + slots.to(gl.uint32) // PAGE, live, other=0)


@gluon.jit
def find_keys(call, work, key, looked_up, CONFIG: gl.constexpr):
    """A block's `Place` and slots, and its scores' bias: -inf for no key, NaN for a wrong one."""
    source, tile = call.source, work.tile
    places = key + gl.arange(0, KEYS, gl.SliceLayout(1, COPY))
    if call.mask.indices is None:
        slots, live, wrong, pages = places, places < work.keys.high, places < 0, looked_up
    else:
        slots, live, wrong = choose(looked_up, tile.sequence, places, CONFIG.index_block)
        # The tile is one token, so what that does not see need not be read.
        live &= is_seen_by(tile.first_row // CONFIG.group, slots, tile.sequence, call.mask)
        pages = _load_pages(source, tile, slots, live, CONFIG.page)
    if source.page_table is None:
        place = Place(pages, tile.kv_head, tile.sequence.k_start, slots, live)
    else:
        is_missing = (pages < 0) | (pages >= source.page_count)
        wrong |= is_missing
        within = (slots.to(gl.uint32) % CONFIG.page).to(gl.int32)
        place = Place(pages.to(gl.int32), tile.kv_head, 0, within, live & ~is_missing)
    return place, slots, gl.where(wrong, float("nan"), gl.where(live, 0.0, float("-inf")))


@gluon.jit
def _fill(ring, item, rows, live, PART: gl.constexpr, CONFIG: gl.constexpr):
    _copy_half(ring, ring.claim(item), rows, live, PART, CONFIG)


@gluon.jit
def _copy_half(ring, slot, rows, live, PART: gl.constexpr, CONFIG: gl.constexpr):
    HALF: gl.constexpr = CONFIG.out.block // 2
    dims = dims_of(PART, gl.arange(0, HALF, gl.SliceLayout(0, COPY)), CONFIG)
    inside = live[:, None]
    if CONFIG.out.width < 2 * HALF:
        inside &= (dims < CONFIG.out.width)[None, :]
    async_load(ring.buffers.index(slot), rows + dims[None, :], inside)
    async_copy.mbarrier_arrive(ring.filled.index(slot), increment_count=False)


@gluon.jit
def copy_rows(buffer, rows, live, WIDTH: gl.constexpr):
    """What is not live, or lies past `WIDTH`, becomes zeros."""
    columns = gl.arange(0, buffer.shape[1], gl.SliceLayout(0, COPY))
    inside = live[:, None]
    if buffer.shape[1] > WIDTH:
        inside &= (columns < WIDTH)[None, :]
    async_load(buffer, rows + columns[None, :], inside)
