"""A KV source's rows on their way to the tensor cores: into shared memory, then dequantized."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from heedful._backends.common.kernels.dequantize import dequantize, scale_and_shift
from heedful._backends.common.kernels.kv_source import find_block
from heedful._backends.common.kernels.splits import GRAIN
from heedful._backends.common.kernels.stored import Place, row_tile
from heedful._backends.hopper.kernels.lanes import (
    buffer_layout,
    pair_layout,
    relabel,
    whole_rows_layout,
)
from heedful._backends.hopper.kernels.versions import async_load
from heedful._runtime.records import record

# A side has only those of the three that its format needs, so it is a plain tuple.
DATA = gl.constexpr(0)
SCALES = gl.constexpr(1)
OFFSETS = gl.constexpr(2)


@record
class Sides(NamedTuple):
    """For the keys and for the values, one thing for each of their data, scales and offsets."""

    k: gl.tuple
    v: gl.tuple


@gluon.constexpr_function
def _layout_of(form, index):
    return (form.data, form.scales, form.offsets)[index]


@gluon.constexpr_function
def _copy_layout(layout, keys, page, warps):
    # A whole row in one warp instruction would need an address of its own for each copy.
    vector = min(layout.align, layout.block)
    across = min(layout.block // vector, 8)
    # Blocks start at multiples of GRAIN, so a thread's run of rows then shares one page's address.
    in_runs = page is not None and page % GRAIN.value == 0 and across == 8
    run = min(max(keys * across // (32 * warps), 1), GRAIN.value) if in_runs else 1
    return gl.BlockedLayout([run, vector], [32 // across, across], [warps, 1], [1, 0])


@gluon.jit
def make_buffers(source, STAGES: gl.constexpr, N: gl.constexpr, CONFIG: gl.constexpr):
    KEYS: gl.constexpr = CONFIG.keys
    VALUES: gl.constexpr = CONFIG.values
    return Sides(
        _make_side((source.k, source.k_scales, source.k_offsets), KEYS, STAGES, N),
        _make_side((source.v, source.v_scales, source.v_offsets), VALUES, STAGES, N),
    )


@gluon.jit
def _make_side(tensors, FORM: gl.constexpr, STAGES: gl.constexpr, N: gl.constexpr):
    buffers = ()
    for index in gl.static_range(3):
        if tensors[index] is not None:
            buffers += (_make_buffer(tensors[index], _layout_of(FORM, index), STAGES, N),)
    return buffers


@gluon.jit
def _make_buffer(tensor, LAYOUT: gl.constexpr, STAGES: gl.constexpr, N: gl.constexpr):
    DTYPE: gl.constexpr = tensor.dtype.element_ty
    SHAPE: gl.constexpr = [STAGES, N, LAYOUT.block]
    return gl.allocate_shared_memory(DTYPE, SHAPE, buffer_layout(LAYOUT.block, DTYPE))


@gluon.jit
def find_copies(source, tile, key, high, CONFIG: gl.constexpr):
    """The places of the block from `key`, in the copies' layouts. This reads the page table."""
    KEYS: gl.constexpr = CONFIG.keys
    VALUES: gl.constexpr = CONFIG.values
    first, live = tile.sequence.k_start + key, (0, high - key)
    return Sides(
        find_side(source, tile, first, live, KEYS, CONFIG.block_n, CONFIG.page),
        find_side(source, tile, first, live, VALUES, CONFIG.block_n, CONFIG.page),
    )


@gluon.jit
def find_side(source, tile, first, live, FORM: gl.constexpr, N: gl.constexpr, PAGE: gl.constexpr):
    """`live` is a range of the N keys, which starts at a multiple of GRAIN."""
    places = ()
    for index in gl.static_range(3):
        if _layout_of(FORM, index) is not None:
            places += (_find(source, tile, first, live, _layout_of(FORM, index), N, PAGE),)
    return places


@gluon.jit
def _find(source, tile, first, live, LAYOUT: gl.constexpr, N: gl.constexpr, PAGE: gl.constexpr):
    COPY: gl.constexpr = _copy_layout(LAYOUT, N, PAGE, gl.num_warps())
    RUN: gl.constexpr = COPY.size_per_thread[0]
    keys = gl.arange(0, N, gl.SliceLayout(1, COPY))
    is_live = (keys >= live[0]) & (keys < live[1])
    if RUN == 1:
        return find_block(source, tile.item, tile.kv_head, first, keys, is_live, PAGE)
    else:
        leaders = gl.min(keys.reshape([N // RUN, RUN]), 1)
        leads = (leaders >= live[0]) & (leaders < live[1])
        runs = find_block(source, tile.item, tile.kv_head, first, leaders, leads, PAGE)
        pages, firsts = _along_runs(runs.item, keys), _along_runs(runs.slots, keys)
        return Place(pages, tile.kv_head, firsts, keys % RUN, is_live)


@gluon.jit
def _along_runs(by_run, keys):
    runs = keys.reshape([by_run.shape[0], keys.shape[0] // by_run.shape[0]])
    KEYS: gl.constexpr = keys.type.layout
    return relabel(gl.broadcast(by_run[:, None], runs)[0].reshape(keys.shape), KEYS)


@gluon.jit
def start_copies(source, buffers, places, stage, wanted, CONFIG: gl.constexpr):
    """One group of copies, for a block's keys and values. Rows that are not live become zeros."""
    KEYS: gl.constexpr = CONFIG.keys
    VALUES: gl.constexpr = CONFIG.values
    if wanted:
        k = (source.k, source.k_scales, source.k_offsets)
        v = (source.v, source.v_scales, source.v_offsets)
        copy_side(k, source.k_strides, buffers.k, places.k, stage, KEYS)
        copy_side(v, source.v_strides, buffers.v, places.v, stage, VALUES)
    async_copy.commit_group()


@gluon.jit
def copy_side(tensors, strides, buffers, places, stage, FORM: gl.constexpr):
    for index in gl.static_range(len(buffers)):
        buffer = buffers[index].index(stage)
        place = Place(*places[index])  # `+=` drops a record's names on Triton 3.6
        _copy(buffer, tensors[index], strides[index], place, _layout_of(FORM, index))


@gluon.jit
def _copy(buffer, tensor, strides, place, LAYOUT: gl.constexpr):
    columns = gl.arange(0, LAYOUT.block, gl.SliceLayout(0, place.live.type.layout.parent))
    pointers, inside = row_tile(tensor, strides, place, columns, LAYOUT)
    async_load(buffer, pointers, inside)


@gluon.jit
def take_stage(buffers, stage):
    taken = ()
    for index in gl.static_range(len(buffers)):
        taken += (buffers[index].index(stage),)
    return taken


@gluon.jit
def take_rows(buffers, FIRST: gl.constexpr, COUNT: gl.constexpr):
    taken = ()
    for index in gl.static_range(len(buffers)):
        taken += (buffers[index].slice(FIRST, COUNT),)
    return taken


@gluon.jit
def read_block(buffers, LAYOUT: gl.constexpr):
    """The rows in LAYOUT, and each scale in the threads that hold its words."""
    rows = buffers[DATA].load(LAYOUT)
    loaded = (rows,)
    if len(buffers) > 1:
        PAIRED: gl.constexpr = len(buffers) == 2 and buffers[SCALES].shape[1] > 1
        GROUPS: gl.constexpr = buffers[SCALES].shape[1] // (2 if PAIRED else 1)
        grouped = _by_group(rows, GROUPS)
        BY_GROUP: gl.constexpr = gl.SliceLayout(2, grouped.type.layout)
        if PAIRED:
            ONE: gl.constexpr = gl.to_linear_layout(BY_GROUP, [rows.shape[0], GROUPS])
            loaded += (buffers[SCALES].load(pair_layout(ONE)),)
        else:
            for index in gl.static_range(SCALES, len(buffers)):
                loaded += (buffers[index].load(BY_GROUP),)
    return loaded


@gluon.jit
def read_first_scales(buffers, LAYOUT: gl.constexpr):
    """Each row's first scale, in the threads that hold that row of a tile in LAYOUT."""
    N: gl.constexpr = buffers[SCALES].shape[0]
    WIDTH: gl.constexpr = buffers[SCALES].shape[1]
    ROWS: gl.constexpr = gl.SliceLayout(1, LAYOUT)
    scales = buffers[SCALES].load(whole_rows_layout(gl.to_linear_layout(ROWS, [N]), WIDTH))
    for _ in gl.static_range(_halvings(WIDTH)):
        scales = scales.reshape([N, scales.shape[1] // 2, 2]).split()[0]
    return relabel(scales.reshape([N]), ROWS)


@gluon.constexpr_function
def _halvings(width):
    return width.bit_length() - 1


@gluon.jit
def expand_block(loaded, FORM: gl.constexpr, DTYPE: gl.constexpr):
    """What `read_block` gave, as values in parts."""
    if len(loaded) == 1:
        return loaded
    elif FORM.is_static:
        words, parts = loaded[DATA], ()
        for part in gl.static_range(2):
            parts += (_static_part(words, _spread(loaded[SCALES], words), part, DTYPE),)
        return parts
    else:
        words = loaded[DATA]
        scale, shift = scale_and_shift(loaded[SCALES:], FORM)
        return dequantize(words, _spread(scale, words), _spread(shift, words), FORM)


@gluon.jit
def _static_part(words, scale, PART: gl.constexpr, DTYPE: gl.constexpr):
    PTX: gl.constexpr = _static_ptx(PART, gl.bfloat16 == DTYPE)
    bits = gl.inline_asm_elementwise(PTX, "=r,r,f,f", [words, scale], gl.int16, True, 2)
    return bits.to(DTYPE, bitcast=True)


@gluon.constexpr_function
def _static_ptx(part, bfloat16):
    """An engine's codes may be NaN, which Hopper's own conversion keeps."""
    steps = [
        f"prmt.b32 x, $1, 0, {0x31 if part else 0x20}; mov.b32 {{low, high}}, x",
        "cvt.rn.f16x2.e4m3x2 x, low; mov.b32 {low, high}, x",
        "cvt.f32.f16 a, low; cvt.f32.f16 b, high; mul.f32 a, a, $2; mul.f32 b, b, $3",
        f"cvt.rn.{'bf16x2' if bfloat16 else 'f16x2'}.f32 $0, b, a",
    ]
    return f"{{.reg .b32 x; .reg .b16 low, high; .reg .f32 a, b; {'; '.join(steps)};}}"


@gluon.jit
def _by_group(words, GROUPS: gl.constexpr):
    return words.reshape([words.shape[0], GROUPS, words.shape[1] // GROUPS])


@gluon.jit
def _spread(by_group, words):
    grouped = _by_group(words, by_group.shape[1])
    column = relabel(by_group, gl.SliceLayout(2, grouped.type.layout))[:, :, None]
    WORDS: gl.constexpr = words.type.layout
    return relabel(gl.broadcast(column, grouped)[0].reshape(words.shape), WORDS)
