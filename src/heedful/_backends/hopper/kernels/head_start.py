"""Fetching a program's first keys and values into L2, so that memory works while it starts up.

This runs before the wait for the previous kernel. What it reads may be stale, and steers only these
hints: every index is clamped, and L2 itself never holds a stale value.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from heedful._backends.common.kernels.kv_source import find_block, find_item, live_keys
from heedful._backends.common.kernels.splits import GRAIN
from heedful._backends.common.kernels.stored import row_pointers

FETCHED_BYTES = gl.constexpr(32 * 1024)  # the program's own first loads queue behind them
LINE_BYTES = gl.constexpr(128)
SECTOR_BYTES = gl.constexpr(32)


@gluon.jit
def fetch_first_keys(source, scalars, CONFIG: gl.constexpr):
    """It guesses that the batch is even. If not, these are still keys that some program reads."""
    dealing, program = scalars.dealing, gl.program_id(0).to(gl.uint32)
    row_tiles = gl.cdiv(scalars.q_len * CONFIG.group, CONFIG.block_m) if CONFIG.many_tiles else 1
    all_tiles = (scalars.batch * CONFIG.kv_heads * row_tiles).to(gl.uint32)
    splits = gl.maximum(gl.maximum(dealing.splits, dealing.even_splits), 1).to(gl.uint32)
    tile, split = program // splits, (program % splits).to(gl.int32)
    if dealing.splits + dealing.even_splits == 0:
        tile = program * all_tiles // gl.num_programs(0).to(gl.uint32)
    if tile < all_tiles:
        head = tile.to(gl.int32) // row_tiles
        batch, kv_head = head // CONFIG.kv_heads, head % CONFIG.kv_heads
        k_start, k_len = live_keys(source, batch, True)
        start = gl.maximum(k_len - scalars.q_len - scalars.mask.left, 0) // GRAIN * GRAIN
        grains = gl.cdiv(k_len - start, GRAIN).to(gl.uint32)
        share = ((grains + splits - 1) // splits).to(gl.int32) * GRAIN
        low = start + split * share
        count = gl.minimum(share, k_len - low)
        _fetch_keys(source, find_item(source, batch), kv_head, k_start + low, count, CONFIG)


@gluon.jit
def _fetch_keys(source, item, head, first, count, CONFIG: gl.constexpr):
    KEYS: gl.constexpr = CONFIG.keys
    VALUES: gl.constexpr = CONFIG.values
    WARPS: gl.constexpr = gl.num_warps()
    BY_THREAD: gl.constexpr = gl.BlockedLayout([1, 1], [32, 1], [WARPS, 1], [1, 0])
    MOST: gl.constexpr = FETCHED_BYTES // (2 * (KEYS.data.width + VALUES.data.width))
    keys = gl.arange(0, 32 * WARPS, gl.SliceLayout(1, BY_THREAD))
    place = find_block(source, item, head, first, keys, keys < gl.minimum(count, MOST), CONFIG.page)
    _fetch_side((source.k, source.k_scales, source.k_offsets), source.k_strides, place, KEYS)
    _fetch_side((source.v, source.v_scales, source.v_offsets), source.v_strides, place, VALUES)


@gluon.jit
def _fetch_side(tensors, strides, place, FORM: gl.constexpr):
    _fetch_rows(tensors[0], strides.data, place, gl.constexpr(FORM.data))
    if tensors[1] is not None:
        _fetch_rows(tensors[1], strides.scales, place, gl.constexpr(FORM.scales))
    if tensors[2] is not None:
        _fetch_rows(tensors[2], strides.offsets, place, gl.constexpr(FORM.offsets))


@gluon.jit
def _fetch_rows(tensor, strides, place, LAYOUT: gl.constexpr):
    PTX: gl.constexpr = "{.reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1];}"
    SIZE: gl.constexpr = tensor.dtype.element_ty.primitive_bitwidth // 8
    # Each thread's prefetch is a request of its own, so rows that share a sector make only one.
    SHARING: gl.constexpr = max(SECTOR_BYTES // (SIZE * max(LAYOUT.slot_stride, 1)), 1)
    wanted = (place.live & (place.slots % SHARING == 0)).to(gl.int32)[:, None]
    rows = row_pointers(tensor, strides, place, LAYOUT)
    for column in gl.static_range(0, gl.constexpr(LAYOUT.width), LINE_BYTES // SIZE):
        gl.inline_asm_elementwise(PTX, "=r,l,r", [rows + column, wanted], gl.int32, False, 1)
