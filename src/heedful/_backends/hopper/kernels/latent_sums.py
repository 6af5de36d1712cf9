"""The latent kernel's two warpgroups that each sum half of the values.

They know nothing of tiles but what the weighing warpgroup tells them.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from heedful._backends.common.kernels.softmax import normalise
from heedful._backends.hopper.kernels.latent_feed import (
    COPY,
    ENDS_PROGRAM,
    IS_SPLIT,
    ONE,
    left_half,
)
from heedful._backends.hopper.kernels.ring import place
from heedful._backends.hopper.kernels.versions import barrier
from heedful._backends.hopper.kernels.warpgroup import ROWS, product_layout


@gluon.jit
def sum_values(feed, PART: gl.constexpr, CONFIG: gl.constexpr):
    HEIGHT: gl.constexpr = CONFIG.height
    IS_TALL: gl.constexpr = HEIGHT == ROWS
    # ptxas refuses one product of 256 columns in a program of four warpgroups.
    WIDTH: gl.constexpr = CONFIG.out.block // 4
    SUMS: gl.constexpr = product_layout(WIDTH if IS_TALL else HEIGHT)
    AXIS: gl.constexpr = 1 if IS_TALL else 0
    tiles = 0
    block = 0
    sequel = 0
    while sequel < ENDS_PROGRAM:
        tiles += 1
        first = gl.zeros([HEIGHT, WIDTH] if IS_TALL else [WIDTH, HEIGHT], gl.float32, SUMS)
        second = first
        sequel = 0
        while sequel == 0:
            slot, lap = place(block, CONFIG.stages)
            mbarrier.wait(feed.weighed.index(slot), lap)
            sequel = gl.sum(feed.sequels.index(slot).load(ONE), 0)
            decay = feed.notes.index(slot).slice(0, HEIGHT).load(gl.SliceLayout(AXIS, SUMS))
            first, second = first * decay.expand_dims(AXIS), second * decay.expand_dims(AXIS)
            fence_async_shared()  # for the weights: their writers have no time to spare
            if IS_TALL and PART == 1:
                mbarrier.wait(feed.keys.turns.index(slot), lap)
            half = feed.keys.fronts.slot(left_half(tiles, block, CONFIG) + PART)
            weights = feed.tails.buffers.index(slot).slice(0, HEIGHT)
            values = feed.keys.fronts.buffers.index(half)
            one = _start_product(weights, values.slice(0, WIDTH, 1), first)
            other = _start_product(weights, values.slice(WIDTH, WIDTH, 1), second)
            first, second = warpgroup_mma_wait(0, deps=[one, other])
            barrier()
            mbarrier.arrive(feed.keys.fronts.emptied.index(half), pred=sequel == 0)
            mbarrier.arrive(feed.tails.emptied.index(slot))
            block += 1
        sums = (first, second) if IS_TALL else (first.permute(1, 0), second.permute(1, 0))
        last = left_half(tiles, block - 1, CONFIG) + PART
        _store_sums(feed, sums, sequel, tiles - 1, last, PART, CONFIG)


@gluon.jit
def _start_product(weights, values, sums):
    if weights.shape[0] < ROWS:
        return warpgroup_mma(values.permute((1, 0)), weights.permute((1, 0)), sums, is_async=True)
    else:
        return warpgroup_mma(weights, values, sums, is_async=True)


@gluon.jit
def _store_sums(feed, sums, sequel, tile, half, PART: gl.constexpr, CONFIG: gl.constexpr):
    """A result is regrouped for wide stores in the buffer of its last values."""
    DTYPE: gl.constexpr = feed.tails.buffers.dtype
    FIRST: gl.constexpr = PART * (CONFIG.out.block // 2)
    DIM: gl.constexpr = CONFIG.out.width
    mbarrier.wait(feed.factors.filled.index(0), tile & 1)
    WIDTH: gl.constexpr = sums[0].shape[1]
    factors = feed.factors.buffers.index(0).load(gl.SliceLayout(1, sums[0].type.layout))[:, None]
    if (sequel & IS_SPLIT) != 0:
        for index in gl.static_range(2):
            store_rows(feed, sums[index] * factors, FIRST + index * WIDTH, CONFIG.out.block)
    else:
        buffer = feed.keys.fronts.buffers.index(feed.keys.fronts.slot(half)).slice(0, CONFIG.height)
        for index in gl.static_range(2):
            buffer.slice(index * WIDTH, WIDTH, 1).store(normalise(sums[index], factors).to(DTYPE))
        barrier()
        store_rows(feed, buffer.load(COPY), FIRST, DIM)
    barrier()
    feed.keys.fronts.release(half)
    feed.factors.release(tile)


@gluon.jit
def store_rows(feed, tile, FIRST: gl.constexpr, DIM: gl.constexpr):
    LAYOUT: gl.constexpr = tile.type.layout
    addresses = feed.targets.load(gl.SliceLayout(1, LAYOUT))
    starts = gl.multiple_of(addresses.to(gl.pointer_type(tile.dtype)), 16)
    dims = FIRST + gl.arange(0, tile.shape[1], gl.SliceLayout(0, LAYOUT))
    gl.store(
        starts[:, None] + dims[None, :], tile, (addresses != 0)[:, None] & (dims < DIM)[None, :]
    )
