"""The latent kernel's shared memory, and the warps that fill it.

A block of keys lies in three pieces: the two halves of its front, and its tail. A tile's queries
are cut likewise. In a tall tile their left half passes through the ring of fronts into registers,
which leaves room for a fifth half of keys. Quantized fronts stay in words, and go with their tails.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from heedful._backends.common.kernels.centres import EXACT_KEYS
from heedful._backends.common.kernels.indices import choose, indices_of, is_seen_by, load_indices
from heedful._backends.common.kernels.kv_source import pages_of
from heedful._backends.common.kernels.stored import Place, row_pointers
from heedful._backends.common.kernels.tile_scores import locate_rows
from heedful._backends.hopper.kernels.lanes import relabel
from heedful._backends.hopper.kernels.ring import Ring
from heedful._backends.hopper.kernels.versions import async_load, barrier
from heedful._backends.hopper.kernels.warpgroup import ROWS, opaque
from heedful._runtime.records import record

KEYS = gl.constexpr(64)  # of a block
TAIL = gl.constexpr(64)
HALVES = gl.constexpr(5)
WORDS = gl.constexpr(128)  # in a piece of a quantized front
LOADERS = gl.constexpr(128)  # threads
COPY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
TILED = gl.constexpr(gl.NVMMASharedLayout(128, 16, rank=2))
PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
# What follows a block, as bits.
ENDS_TILE = gl.constexpr(1)
IS_SPLIT = gl.constexpr(2)
ENDS_PROGRAM = gl.constexpr(4)
ONE = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


@record
class Floats(NamedTuple):
    """The feed's part for 16-bit keys."""

    fronts: Ring
    queries: Ring  # in a tall tile, their right half
    query_tails: Any
    turns: Any  # by block, barriers; only a tall tile has them


@record
class Codes(NamedTuple):
    """The feed's part for quantized keys."""

    fronts: Any  # by block, and then by piece
    pairs: Any  # by block: each key's scale and shift
    scales: Any  # the same apart, as the values need them
    shifts: Any
    entries: Any  # by block: the row of each exact key in the table of centres, or -1
    multiplied: Any  # by block, barriers
    centre: Any  # at a tile's end
    shares: Any  # likewise: each row's weight for the centre


@record
class Feed(NamedTuple):
    keys: Any  # `Floats` or `Codes`
    tails: Ring  # a block's weights then take the place of its tail
    notes: Any  # by block: a bias for each key, and then a decay for each row
    sequels: Any  # by block: what follows it
    weighed: Any  # by block, barriers
    factors: Ring  # at a tile's end, by row
    targets: Any


@record
class Counts(NamedTuple):
    """Of what a warp has passed."""

    tiles: gl.tensor
    blocks: gl.tensor


@gluon.jit
def make_feed(DTYPE: gl.constexpr, CONFIG: gl.constexpr):
    """Every barrier here must be used.

    The memory of one that is only initialised goes to the next buffer, and the processor may write
    the barrier's state over that at any later time.
    """
    BLOCKS: gl.constexpr = CONFIG.stages
    SUMMERS: gl.constexpr = 2 if CONFIG.keys.code is None else 1
    HEIGHT: gl.constexpr = CONFIG.height
    return Feed(
        _make_floats(DTYPE, CONFIG) if CONFIG.keys.code is None else _make_codes(DTYPE, CONFIG),
        _make_ring(DTYPE, BLOCKS, [KEYS, TAIL], TILED, LOADERS + 1, SUMMERS),
        gl.allocate_shared_memory(gl.float32, [BLOCKS, KEYS], PLAIN),
        gl.allocate_shared_memory(gl.int32, [BLOCKS, 1], PLAIN),
        _make_barriers(BLOCKS, 1),
        _make_ring(gl.float32, 1, [HEIGHT], PLAIN, 1, SUMMERS),
        gl.allocate_shared_memory(gl.int64, [HEIGHT], PLAIN),
    )


@gluon.jit
def _make_floats(DTYPE: gl.constexpr, CONFIG: gl.constexpr):
    HEIGHT: gl.constexpr = CONFIG.height
    HALF: gl.constexpr = CONFIG.out.block // 2
    TILES: gl.constexpr = 2 if HEIGHT == 16 else 1  # whose queries there is room for
    return Floats(
        _make_ring(DTYPE, HALVES, [KEYS, HALF], TILED, LOADERS, 1),
        _make_ring(DTYPE, TILES, [HEIGHT, 2 * HALF if HEIGHT < ROWS else HALF], TILED, LOADERS, 1),
        gl.allocate_shared_memory(DTYPE, [TILES, HEIGHT, TAIL], TILED),
        () if HEIGHT < ROWS else _make_barriers(CONFIG.stages, 1),
    )


@gluon.jit
def _make_codes(DTYPE: gl.constexpr, CONFIG: gl.constexpr):
    BLOCKS: gl.constexpr = CONFIG.stages
    PIECES: gl.constexpr = CONFIG.keys.data.block // WORDS
    HEIGHT: gl.constexpr = CONFIG.height
    return Codes(
        gl.allocate_shared_memory(gl.int16, [BLOCKS * PIECES, KEYS, WORDS], TILED),
        gl.allocate_shared_memory(gl.int32, [BLOCKS, KEYS], PLAIN),
        gl.allocate_shared_memory(DTYPE, [BLOCKS, KEYS], PLAIN),
        gl.allocate_shared_memory(DTYPE, [BLOCKS, KEYS], PLAIN),
        gl.allocate_shared_memory(gl.int32, [BLOCKS, KEYS], PLAIN),
        _make_barriers(BLOCKS, 1),
        gl.allocate_shared_memory(DTYPE, [CONFIG.out.block], PLAIN),
        gl.allocate_shared_memory(gl.float32, [HEIGHT], PLAIN),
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
def left_half(tiles_begun, block, CONFIG: gl.constexpr):
    """Its item in the ring of fronts. The right half is the next."""
    return 2 * block if CONFIG.height < ROWS else tiles_begun + 2 * block


@gluon.jit
def point_at_queries(call, work, CONFIG: gl.constexpr):
    tile, rows = work.tile, work.first_row + gl.arange(0, CONFIG.height, gl.SliceLayout(1, COPY))
    heads, tokens = locate_rows(tile, rows, CONFIG.group)
    live = (tokens < tile.sequence.q_len) & (rows < CONFIG.block_m)
    Q: gl.constexpr = CONFIG.q
    place = Place(tile.sequence.batch, heads, tile.sequence.q_start, tokens, live)
    return row_pointers(call.q, call.q_strides, place, Q), live


@gluon.jit
def load_tile(feed, call, work, counts, CONFIG: gl.constexpr):
    keys, tiles, block = work.keys, counts.tiles + 1, counts.blocks
    ahead = _look_up(call, work, keys.low, CONFIG)
    _prefetch_tile(call, work, CONFIG)
    if CONFIG.height == ROWS:
        rows, live = point_at_queries(call, work, CONFIG)
        item = left_half(counts.tiles, block, CONFIG)
        _fill(feed.keys.fronts, item, rows, live, 0, CONFIG.q.width)
    ahead = _load_block(feed, call, work, keys.low, ahead, tiles, block, True, CONFIG)
    for key in range(keys.low + KEYS, keys.high, KEYS):
        block = opaque(block + 1)
        own_key = key if CONFIG.keys.code is None else opaque(key)
        ahead = _load_block(feed, call, work, own_key, ahead, tiles, block, False, CONFIG)
    return Counts(tiles, block + 1)


@gluon.jit
def _load_block(
    feed, call, work, key, looked_up, tiles, block, IS_FIRST: gl.constexpr, CONFIG: gl.constexpr
):
    """Return what it has looked up for the next."""
    FRONT: gl.constexpr = CONFIG.keys.data
    TAILS: gl.constexpr = CONFIG.values.data
    source = call.source
    place, slots, bias = _find_keys(call, work, key, looked_up, CONFIG)
    ahead = _look_up(call, work, key + KEYS, CONFIG)
    slot = feed.tails.claim(block)
    if CONFIG.q_tail is not None:
        rows = _point_at_keys(source.v, source.v_strides.data, place, TAILS, CONFIG)
        copy_rows(feed.tails.buffers.index(slot), rows, place.live, TAILS.width)
    if CONFIG.keys.code is not None:
        _load_codes(feed.keys, slot, source, work.tile, place, slots, CONFIG)
    async_copy.mbarrier_arrive(feed.tails.filled.index(slot), increment_count=False)
    feed.notes.index(slot).store(bias)
    barrier()
    feed.tails.publish(slot)
    if CONFIG.keys.code is None:
        rows = row_pointers(source.k, source.k_strides.data, place, FRONT)
        item = left_half(tiles, block, CONFIG)
        _fill(feed.keys.fronts, item, rows, place.live, 0, FRONT.width)
        if IS_FIRST:  # the previous tile needs their buffer for longer than it does those
            _load_queries(feed.keys, call, work, tiles - 1, CONFIG)
        _fill(feed.keys.fronts, item + 1, rows, place.live, 1, FRONT.width)
    return ahead


@gluon.jit
def _load_codes(codes, slot, source, tile, place, slots, CONFIG: gl.constexpr):
    """An exact key gets zeros."""
    FRONT: gl.constexpr = CONFIG.keys.data
    SCALES: gl.constexpr = CONFIG.keys.scales
    PIECES: gl.constexpr = FRONT.block // WORDS
    slots += tile.sequence.k_start
    is_exact = place.live & (slots < EXACT_KEYS)
    live = place.live & ~is_exact
    codes.entries.index(slot).store(gl.where(is_exact, first_entry(tile, CONFIG) + slots, -1))
    pairs = _point_at_keys(source.k_scales, source.k_strides.scales, place, SCALES, CONFIG)
    pairs = relabel(pairs.reshape([KEYS]).to(gl.pointer_type(gl.int32)), gl.SliceLayout(1, COPY))
    async_load(codes.pairs.index(slot), pairs, live)
    rows = _point_at_keys(source.k, source.k_strides.data, place, FRONT, CONFIG)
    for piece in gl.static_range(PIECES):
        buffer = codes.fronts.index(slot * PIECES + piece)
        copy_rows(buffer, rows + piece * WORDS, live, FRONT.width - piece * WORDS)


@gluon.jit
def _point_at_keys(tensor, strides, place, LAYOUT: gl.constexpr, CONFIG: gl.constexpr):
    """Quantized keys leave few instructions to spare, and their pages are smaller than 2 GiB."""
    if CONFIG.page is None or CONFIG.keys.code is None:
        return row_pointers(tensor, strides, place, LAYOUT)
    else:
        SIZE: gl.constexpr = tensor.dtype.element_ty.primitive_bitwidth // 8
        BYTES: gl.constexpr = LAYOUT.align * SIZE
        start = (tensor + place.head.to(gl.int64) * strides.head * LAYOUT.align).to(gl.int64)
        pages = _add_product(start, place.item, (strides.item * BYTES).to(gl.int32))
        rows = _add_product(pages, place.slots, gl.to_tensor(LAYOUT.slot_stride * SIZE))
        return gl.multiple_of(rows.to(tensor.dtype), BYTES)[:, None]


@gluon.jit
def _add_product(start, count, step):
    PTX: gl.constexpr = "mad.wide.u32 $0, $1, $2, $3;"
    return gl.inline_asm_elementwise(PTX, "=l,r,r,l", [count, step, start], gl.int64, True, 1)


@gluon.jit
def first_entry(tile, CONFIG: gl.constexpr):
    """In the table of centres."""
    return (tile.item * CONFIG.kv_heads + tile.kv_head) * (EXACT_KEYS + 1)


@gluon.jit
def _prefetch_tile(call, work, CONFIG: gl.constexpr):
    Q: gl.constexpr = CONFIG.q
    FIRST: gl.constexpr = 0 if CONFIG.height < ROWS else Q.block // 4
    rows, live = point_at_queries(call, work, CONFIG)
    lines = gl.arange(0, 8, gl.SliceLayout(0, COPY)) * 64 + FIRST  # of 128 bytes
    last = Q.width - 1 + (0 if CONFIG.q_tail is None else CONFIG.q_tail.width)
    _prefetch(rows + lines[None, :], live[:, None] & (lines <= last)[None, :])
    if call.mask.indices is not None:  # copies would queue behind each load that missed L2
        tile, places = (
            work.tile,
            work.keys.low // CONFIG.index_block + 32 * gl.arange(0, LOADERS, ONE),
        )
        own = indices_of(call.mask, tile.sequence, tile.kv_head, tile.first_row // CONFIG.group)
        _prefetch(own + places, places * CONFIG.index_block < work.keys.high)
    if CONFIG.keys.code is not None:
        table = call.source.centres + first_entry(work.tile, CONFIG).to(gl.int64) * Q.width
        entries = gl.arange(0, 2 * LOADERS, ONE) * 64
        _prefetch(table + entries, entries < (EXACT_KEYS + 1) * Q.width)


@gluon.jit
def _prefetch(pointers, wanted):
    PTX: gl.constexpr = "{.reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1];}"
    gl.inline_asm_elementwise(PTX, "=r,l,r", [pointers, wanted.to(gl.int32)], gl.int32, False, 1)


@gluon.jit
def _load_queries(floats, call, work, tile, CONFIG: gl.constexpr):
    """Those that stay in shared memory."""
    Q: gl.constexpr = CONFIG.q
    rows, live = point_at_queries(call, work, CONFIG)
    slot = floats.queries.claim(tile)
    if CONFIG.q_tail is not None:
        copy_rows(floats.query_tails.index(slot), rows + Q.width, live, CONFIG.q_tail.width)
    _copy_part(floats.queries, slot, rows, live, 0 if CONFIG.height < ROWS else 1, Q.width)


@gluon.jit
def _look_up(call, work, key, CONFIG: gl.constexpr):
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
def _find_keys(call, work, key, looked_up, CONFIG: gl.constexpr):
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
def _fill(ring, item, rows, live, PART: gl.constexpr, WIDTH: gl.constexpr):
    _copy_part(ring, ring.claim(item), rows, live, PART, WIDTH)


@gluon.jit
def _copy_part(ring, slot, rows, live, PART: gl.constexpr, WIDTH: gl.constexpr):
    """Of rows that are cut to the width of the ring's buffers."""
    SIZE: gl.constexpr = ring.buffers.shape[2]
    copy_rows(ring.buffers.index(slot), rows + PART * SIZE, live, WIDTH - PART * SIZE)
    async_copy.mbarrier_arrive(ring.filled.index(slot), increment_count=False)


@gluon.jit
def copy_rows(buffer, rows, live, WIDTH: gl.constexpr):
    """What is not live, or lies past `WIDTH`, becomes zeros."""
    columns = gl.arange(0, buffer.shape[1], gl.SliceLayout(0, COPY))
    inside = live[:, None]
    if buffer.shape[1] > WIDTH:
        inside &= (columns < WIDTH)[None, :]
    async_load(buffer, rows + columns[None, :], inside)
