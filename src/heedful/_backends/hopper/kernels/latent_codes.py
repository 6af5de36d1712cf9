"""The latent kernel's loader for 8-bit keys, which dequantizes them in shared memory.

A block's codes take as much room as half of its keys. They are copied to the buffer of the left
half, and each 16 of them become 8 entries there and 8 in the right half.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from heedful._backends.common.kernels.centres import EXACT_KEYS
from heedful._backends.common.kernels.dequantize import dequantize
from heedful._backends.common.kernels.stored import row_pointers
from heedful._backends.hopper.kernels.latent_feed import (
    FEW_ROWS,
    KEYS,
    LOADERS,
    Counts,
    copy_rows,
    dims_of,
    find_keys,
    left_half,
    load_queries,
    load_tails,
    look_up,
)
from heedful._backends.hopper.kernels.versions import barrier
from heedful._runtime.records import record

# The loader has few registers, so a thread takes a single key, and a few of its words at a time.
BY_KEY = gl.constexpr(gl.BlockedLayout([1, 8], [16, 2], [4, 1], [0, 1]))
# Puts the first 8 of 16 codes in the words' low bytes, and the others in their high ones.
INTERLEAVE = gl.constexpr(
    "{.reg .b32 a, b, c; prmt.b32 a, $4, $6, 0x5140; prmt.b32 b, $4, $6, 0x7362;"
    "prmt.b32 c, $5, $7, 0x5140; prmt.b32 $3, $5, $7, 0x7362;"
    "mov.b32 $0, a; mov.b32 $1, b; mov.b32 $2, c;}"
)


@record
class Pending(NamedTuple):
    """Of a block whose codes are on their way."""

    pairs: Any  # each key's scale and shift, in an int32
    slots: Any


@gluon.jit
def load_quantized_tile(feed, call, work, counts, CONFIG: gl.constexpr):
    keys, tiles, block = work.keys, counts.tiles + 1, counts.blocks
    first = look_up(call, work, keys.low, CONFIG)
    load_queries(feed, call, work, counts, CONFIG)
    pending, ahead = _start_block(feed, call, work, keys.low, first, tiles, block, CONFIG)
    for key in range(keys.low + KEYS, gl.maximum(keys.high, keys.low + 1) + KEYS, KEYS):
        following = pending
        if key < keys.high:
            following, ahead = _start_block(feed, call, work, key, ahead, tiles, block + 1, CONFIG)
        else:
            async_copy.commit_group()
        async_copy.wait_group(1)
        barrier()
        _expand(feed, call.source, work.tile, left_half(tiles, block), pending, CONFIG)
        pending = following
        block += 1
    return Counts(tiles, block)


@gluon.jit
def _start_block(feed, call, work, key, looked_up, tiles, block, CONFIG: gl.constexpr):
    WORDS: gl.constexpr = CONFIG.keys.data
    SCALES: gl.constexpr = CONFIG.keys.scales
    source = call.source
    place, slots, bias = find_keys(call, work, key, looked_up, CONFIG)
    ahead = look_up(call, work, key + KEYS, CONFIG)
    scales = row_pointers(source.k_scales, source.k_strides.scales, place, SCALES)
    pairs = gl.load(scales.to(gl.pointer_type(gl.int32)), place.live[:, None], other=0)
    buffer = feed.fronts.buffers.index(feed.fronts.claim(left_half(tiles, block)))
    codes = source.k.to(gl.pointer_type(buffer.dtype))
    copy_rows(buffer, row_pointers(codes, source.k_strides.data, place, WORDS), place.live, WORDS.width)
    async_copy.commit_group()
    load_tails(feed, source, block, place, bias, CONFIG)
    return Pending(pairs, gl.convert_layout(slots, gl.SliceLayout(1, BY_KEY))), ahead


@gluon.jit
def _expand(feed, source, tile, item, pending, CONFIG: gl.constexpr):
    FORM: gl.constexpr = CONFIG.keys
    DTYPE: gl.constexpr = feed.fronts.buffers.dtype
    DIM: gl.constexpr = CONFIG.out.width
    STRIP: gl.constexpr = 128 if CONFIG.block_m <= FEW_ROWS else 32
    places = feed.fronts.slot(item), feed.fronts.claim(item + 1)
    pairs = gl.convert_layout(pending.pairs, BY_KEY)
    scale = pairs.to(gl.int16).to(DTYPE, bitcast=True)
    shift = (pairs >> 16).to(gl.int16).to(DTYPE, bitcast=True)
    if source.centres is not None:
        head = (tile.item * CONFIG.kv_heads + tile.kv_head).to(gl.int64)
        table = source.centres + head * ((EXACT_KEYS + 1) * DIM)
        entries = table + gl.minimum(pending.slots, EXACT_KEYS)[:, None] * DIM
        is_centred = (pairs & 0x8000) != 0
    for first in gl.static_range(0, gl.constexpr(FORM.data.block), STRIP):
        words = feed.fronts.buffers.index(places[0]).slice(first, STRIP, 1).load(BY_KEY)
        words = words.to(gl.int16, bitcast=True)
        words = gl.inline_asm_elementwise(INTERLEAVE, "=r,=r,=r,=r,r,r,r,r", [words], gl.int16, True, 8)
        halves = dequantize(words, scale, shift, FORM)
        for part in gl.static_range(2):
            half = halves[part]
            if source.centres is not None:
                columns = first + gl.arange(0, STRIP, gl.SliceLayout(0, BY_KEY))
                dims = dims_of(part, columns, CONFIG)[None, :]
                half += gl.load(entries + dims, is_centred & (dims < DIM), other=0.0)
            feed.fronts.buffers.index(places[part]).slice(first, STRIP, 1).store(half)
    barrier()
    for part in gl.static_range(2):
        mbarrier.arrive(feed.fronts.filled.index(places[part]), count=LOADERS)
