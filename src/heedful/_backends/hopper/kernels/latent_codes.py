"""The latent kernel's loader for 8-bit keys, which dequantizes them in shared memory.

A block's codes take as much room as half of its keys. They are copied to the buffer of the left
half, and each 16 of them become 8 entries there and 8 in the right half.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from heedful._backends.common.kernels.centres import EXACT_KEYS, load_entries
from heedful._backends.common.kernels.dequantize import dequantize
from heedful._backends.common.kernels.stored import row_pointers
from heedful._backends.hopper.kernels.lanes import relabel
from heedful._backends.hopper.kernels.latent_feed import (
    COPY,
    KEYS,
    LOADERS,
    Counts,
    copy_rows,
    dims_of,
    find_keys,
    left_half,
    load_left_queries,
    load_right_queries,
    load_tails,
    look_up,
    opaque,
)
from heedful._backends.hopper.kernels.versions import async_load, barrier

STRIP = gl.constexpr(32)  # keys at a time: more would spill
SIGN = gl.constexpr(0x8000)  # of a scale: its key was stored less the centre
# Puts the first 8 of 16 codes in the words' low bytes, and the others in their high ones.
INTERLEAVE = gl.constexpr(
    "{.reg .b32 a, b, c; prmt.b32 a, $4, $6, 0x5140; prmt.b32 b, $4, $6, 0x7362;"
    "prmt.b32 c, $5, $7, 0x5140; prmt.b32 $3, $5, $7, 0x7362;"
    "mov.b32 $0, a; mov.b32 $1, b; mov.b32 $2, c;}"
)


@gluon.constexpr_function
def _across(words):
    """A thread keeps to the same words of every key, so it can hold their centre."""
    return gl.BlockedLayout([1, 8], [256 // words, words // 8], [4, 1], [1, 0])


@gluon.jit
def load_quantized_tile(feed, call, work, counts, CONFIG: gl.constexpr):
    """A block's codes are on their way while the previous block's are expanded."""
    keys, tiles, block = work.keys, counts.tiles + 1, counts.blocks
    ahead = look_up(call, work, keys.low, CONFIG)
    centre = _load_centre(call.source, work.tile, CONFIG)
    load_left_queries(feed, call, work, counts, CONFIG)
    ahead, lowest = _start_block(feed, call, work, keys.low, ahead, tiles, block, CONFIG)
    load_right_queries(feed, call, work, counts.tiles, CONFIG)
    for key in range(keys.low, gl.maximum(keys.high, keys.low + 1), KEYS):
        has_exact_keys = work.tile.sequence.k_start + lowest < EXACT_KEYS
        if key + KEYS < keys.high:
            ahead, lowest = _start_block(
                feed, call, work, key + KEYS, ahead, tiles, block + 1, CONFIG
            )
        else:
            async_copy.commit_group()
        async_copy.wait_group(1)
        barrier()
        item = left_half(tiles, block)
        slots = feed.fronts.slot(item), feed.fronts.claim(item + 1)
        halves = feed.fronts.buffers.index(slots[0]), feed.fronts.buffers.index(slots[1])
        _expand(halves, feed.pairs.index(block & 1), centre, CONFIG)
        if call.source.centres is not None:
            if has_exact_keys:
                _put_exact_keys(halves, call, work, key, CONFIG)
        barrier()
        for part in gl.static_range(2):
            mbarrier.arrive(feed.fronts.filled.index(slots[part]), count=LOADERS)
        block = opaque(block + 1)
    return Counts(tiles, block)


@gluon.jit
def _start_block(feed, call, work, key, looked_up, tiles, block, CONFIG: gl.constexpr):
    """Return what it has looked up for the next block, and this one's lowest slot."""
    WORDS: gl.constexpr = CONFIG.keys.data
    SCALES: gl.constexpr = CONFIG.keys.scales
    source = call.source
    place, slots, bias = find_keys(call, work, key, looked_up, CONFIG)
    ahead = look_up(call, work, key + KEYS, CONFIG)
    buffer = feed.fronts.buffers.index(feed.fronts.claim(left_half(tiles, block)))
    rows = row_pointers(
        source.k.to(gl.pointer_type(buffer.dtype)), source.k_strides.data, place, WORDS
    )
    copy_rows(buffer, rows, place.live, WORDS.width)
    pairs = row_pointers(source.k_scales, source.k_strides.scales, place, SCALES).reshape([KEYS])
    pairs = relabel(pairs.to(gl.pointer_type(gl.int32)), gl.SliceLayout(1, COPY))
    async_load(feed.pairs.index(block & 1), pairs, place.live)
    async_copy.commit_group()
    load_tails(feed, source, block, place, bias, CONFIG)
    if call.mask.indices is None:
        return ahead, key
    else:
        return ahead, gl.min(gl.where(place.live, slots, EXACT_KEYS), 0)


@gluon.jit
def _load_centre(source, tile, CONFIG: gl.constexpr):
    """In halves. No key is stored less a centre that is stale or not finite."""
    HALF: gl.constexpr = CONFIG.out.block // 2
    LAYOUT: gl.constexpr = _across(HALF)
    halves = ()
    if source.centres is not None:
        head = tile.item * CONFIG.kv_heads + tile.kv_head
        last = gl.full([1], EXACT_KEYS, gl.int32, gl.SliceLayout(1, LAYOUT))
        for part in gl.static_range(2):
            dims = dims_of(part, gl.arange(0, HALF, gl.SliceLayout(0, LAYOUT)), CONFIG)
            half = load_entries(source, head, last, None, dims, CONFIG.out.width)
            halves += (gl.where(gl.abs(half) < float("inf"), half, gl.zeros_like(half)),)
    return halves


@gluon.jit
def _expand(halves, all_pairs, centre, CONFIG: gl.constexpr):
    FORM: gl.constexpr = CONFIG.keys
    DTYPE: gl.constexpr = halves[0].dtype
    LAYOUT: gl.constexpr = _across(CONFIG.out.block // 2)
    FMA: gl.constexpr = (
        "fma.rn." + ("bf16x2" if gl.bfloat16 == DTYPE else "f16x2") + " $0, $1, $2, $3;"
    )
    for first in gl.static_range(0, KEYS, STRIP):
        pairs = all_pairs.slice(first, STRIP).load(gl.SliceLayout(1, LAYOUT))[:, None]
        scale = pairs.to(gl.int16).to(DTYPE, bitcast=True)
        shift = (pairs >> 16).to(gl.int16).to(DTYPE, bitcast=True)
        is_centred = gl.where((pairs & SIGN) != 0, 1.0, 0.0).to(DTYPE)
        words = halves[0].slice(first, STRIP).load(LAYOUT).to(gl.int16, bitcast=True)
        words = gl.inline_asm_elementwise(
            INTERLEAVE, "=r,=r,=r,=r,r,r,r,r", [words], gl.int16, True, 8
        )
        parts = dequantize(words, scale, shift, FORM)
        for part in gl.static_range(2):
            values = parts[part]
            if len(centre) > 0:
                operands = [is_centred, centre[part], values]
                values = gl.inline_asm_elementwise(FMA, "=r,r,r,r", operands, scale.dtype, True, 2)
            halves[part].slice(first, STRIP).store(values)


@gluon.jit
def _put_exact_keys(halves, call, work, key, CONFIG: gl.constexpr):
    """A sequence's first keys lie in the table of centres."""
    place, slots, _bias = find_keys(call, work, key, look_up(call, work, key, CONFIG), CONFIG)
    head = work.tile.item * CONFIG.kv_heads + work.tile.kv_head
    slots += work.tile.sequence.k_start
    is_exact = place.live & (slots < EXACT_KEYS)
    for part in gl.static_range(2):
        for first in gl.static_range(0, gl.constexpr(CONFIG.out.block // 2), 64):
            dims = dims_of(part, first + gl.arange(0, 64, gl.SliceLayout(0, COPY)), CONFIG)
            exact = load_entries(call.source, head, slots, is_exact, dims, CONFIG.out.width)
            strip = halves[part].slice(first, 64, 1)
            strip.store(gl.where(is_exact[:, None], exact, strip.load(COPY)))
