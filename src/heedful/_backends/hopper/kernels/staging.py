"""A cache's rows on their way to the tensor cores: copied to shared memory, then dequantized."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from heedful._backends.common.kernels.dequantize import dequantize, scale_and_shift
from heedful._backends.common.kernels.splits import GRAIN
from heedful._backends.common.kernels.stored import find_slots, row_tile
from heedful._backends.hopper.kernels.lanes import (
    buffer_layout,
    pair_layout,
    relabel,
    whole_rows_layout,
)
from heedful._backends.hopper.kernels.versions import async_load


@gluon.constexpr_function
def _layout_of(form, index):
    return (form.data, form.scales, form.offsets)[index]


@gluon.constexpr_function
def _copy_layout(layout, config, warps):
    # A whole row in one warp instruction would need an address of its own for each copy.
    vector = min(layout.align, layout.block)
    across = min(layout.block // vector, 8)
    # Blocks start at multiples of GRAIN, so a thread's run of rows then shares one page's address.
    in_runs = config.page is not None and config.page % GRAIN.value == 0 and across == 8
    run = min(max(config.block_n * across // (32 * warps), 1), GRAIN.value) if in_runs else 1
    return gl.BlockedLayout([run, vector], [32 // across, across], [warps, 1], [1, 0])


@gluon.jit
def make_buffers(tensors, FORM: gl.constexpr, CONFIG: gl.constexpr):
    buffers = ()
    for index in gl.static_range(3):
        if tensors[index] is not None:
            buffers += (_make_buffer(tensors[index], _layout_of(FORM, index), CONFIG),)
    return buffers


@gluon.jit
def _make_buffer(tensor, LAYOUT: gl.constexpr, CONFIG: gl.constexpr):
    DTYPE: gl.constexpr = tensor.dtype.element_ty
    SHAPE: gl.constexpr = [CONFIG.stages, CONFIG.block_n, LAYOUT.block]
    return gl.allocate_shared_memory(DTYPE, SHAPE, buffer_layout(LAYOUT.block, DTYPE))


@gluon.jit
def find_block(tensors, paging, head, first, count, FORM: gl.constexpr, CONFIG: gl.constexpr):
    """Where `count` rows from `first` lie, for each tensor. This reads the page table."""
    places = ()
    for index in gl.static_range(3):
        if tensors[index] is not None:
            places += (_find(paging, head, first, count, _layout_of(FORM, index), CONFIG),)
    return places


@gluon.jit
def _find(paging, head, first, count, LAYOUT: gl.constexpr, CONFIG: gl.constexpr):
    N: gl.constexpr = CONFIG.block_n
    COPY: gl.constexpr = _copy_layout(LAYOUT, CONFIG, gl.num_warps())
    RUN: gl.constexpr = COPY.size_per_thread[0]
    keys = gl.arange(0, N, gl.SliceLayout(1, COPY))
    if RUN == 1:
        place = find_slots(paging, head, first, keys, keys < count, CONFIG.page)
    else:
        leaders = gl.min(keys.reshape([N // RUN, RUN]), 1)
        page, _head, slot = find_slots(paging, head, first, leaders, leaders < count, CONFIG.page)
        place = (_along_runs(page, keys), head, (_along_runs(slot[1], keys), keys % RUN))
    return place, keys < count


@gluon.jit
def _along_runs(by_run, keys):
    runs = keys.reshape([by_run.shape[0], keys.shape[0] // by_run.shape[0]])
    KEYS: gl.constexpr = keys.type.layout
    return relabel(gl.broadcast(by_run[:, None], runs)[0].reshape(keys.shape), KEYS)


@gluon.jit
def start_copies(sides, buffers, places, stage, wanted, CONFIG: gl.constexpr):
    """One group of copies, for a block's keys and values. Rows that are not live become zeros."""
    KEYS: gl.constexpr = CONFIG.keys
    VALUES: gl.constexpr = CONFIG.values
    if wanted:
        _copy_side(sides[0], buffers[0], places[0], stage, KEYS)
        _copy_side(sides[1], buffers[1], places[1], stage, VALUES)
    async_copy.commit_group()


@gluon.jit
def _copy_side(side, buffers, places, stage, FORM: gl.constexpr):
    tensors, strides = side
    for index in gl.static_range(len(buffers)):
        buffer = buffers[index].index(stage)
        _copy(buffer, tensors[index], strides[index], *places[index], _layout_of(FORM, index))


@gluon.jit
def _copy(buffer, tensor, strides, place, live, LAYOUT: gl.constexpr):
    columns = gl.arange(0, LAYOUT.block, gl.SliceLayout(0, live.type.layout.parent))
    pointers, inside = row_tile(tensor, strides, place, live, columns, LAYOUT)
    async_load(buffer, pointers, inside)


@gluon.jit
def read_block(buffers, stage, LAYOUT: gl.constexpr):
    """The rows in LAYOUT, and each scale in the threads that hold its words."""
    rows = buffers[0].index(stage).load(LAYOUT)
    loaded = (rows,)
    if len(buffers) > 1:
        GROUPS: gl.constexpr = buffers[1].shape[2] // (2 if len(buffers) == 2 else 1)
        grouped = _by_group(rows, GROUPS)
        BY_GROUP: gl.constexpr = gl.SliceLayout(2, grouped.type.layout)
        if len(buffers) == 2:
            ONE: gl.constexpr = gl.to_linear_layout(BY_GROUP, [rows.shape[0], GROUPS])
            loaded += (buffers[1].index(stage).load(pair_layout(ONE)),)
        else:
            loaded += (
                buffers[1].index(stage).load(BY_GROUP),
                buffers[2].index(stage).load(BY_GROUP),
            )
    return loaded


@gluon.jit
def read_first_scales(buffers, stage, LAYOUT: gl.constexpr):
    """Each row's first scale, in the threads that hold that row of a tile in LAYOUT."""
    N: gl.constexpr = buffers[1].shape[1]
    WIDTH: gl.constexpr = buffers[1].shape[2]
    ROWS: gl.constexpr = gl.SliceLayout(1, LAYOUT)
    scales = buffers[1].index(stage).load(whole_rows_layout(gl.to_linear_layout(ROWS, [N]), WIDTH))
    for _ in gl.static_range(_halvings(WIDTH)):
        scales = scales.reshape([N, scales.shape[1] // 2, 2]).split()[0]
    return relabel(scales.reshape([N]), ROWS)


@gluon.constexpr_function
def _halvings(width):
    return width.bit_length() - 1


@gluon.jit
def expand_block(loaded, FORM: gl.constexpr):
    """What `read_block` gave, as values in parts."""
    if len(loaded) == 1:
        return loaded
    else:
        words = loaded[0]
        scale, shift = scale_and_shift(loaded[1:], FORM)
        return dequantize(words, _spread(scale, words), _spread(shift, words), FORM)


@gluon.jit
def _by_group(words, GROUPS: gl.constexpr):
    return words.reshape([words.shape[0], GROUPS, words.shape[1] // GROUPS])


@gluon.jit
def _spread(by_group, words):
    grouped = _by_group(words, by_group.shape[1])
    column = relabel(by_group, gl.SliceLayout(2, grouped.type.layout))[:, :, None]
    WORDS: gl.constexpr = words.type.layout
    return relabel(gl.broadcast(column, grouped)[0].reshape(words.shape), WORDS)
