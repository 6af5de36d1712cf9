"""The layouts of the split-K kernel, in which each warp takes its own keys of every block.

Keys are the tall side of both products and query rows the narrow one, so that eight rows fill a
tile. The second product is batched by warp, since each warp sums over its own keys.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

MMA_KEYS = 16


@gluon.constexpr_function
def _doublings(start, stop):
    return [start << step for step in range((stop // start).bit_length() - 1)]


@gluon.constexpr_function
def row_layout(width, vector, warps):
    """For copies: adjacent threads take adjacent vectors of a row."""
    across = min(max(width // vector, 1), 32)
    return gl.BlockedLayout([1, vector], [32 // across, across], [warps, 1], [1, 0])


@gluon.constexpr_function
def stacked_layout(width, warps):
    """`row_layout` for float32, with a leading axis that stays within each thread."""
    across = min(width // 4, 32)
    return gl.BlockedLayout([1, 1, 4], [1, 32 // across, across], [1, warps, 1], [2, 1, 0])


@gluon.constexpr_function
def buffer_layout(width, dtype):
    """Swizzled so that `ldmatrix` meets no bank conflicts."""
    vector = 128 // dtype.primitive_bitwidth
    vectors = max(width // vector, 1)
    return gl.SwizzledSharedLayout(vector, max(8 // vectors, 1), min(vectors, 8), [1, 0])


@gluon.constexpr_function
def score_layout(warps):
    return gl.NVMMADistributedLayout([2, 0], [warps, 1], [16, 8])


@gluon.constexpr_function
def sum_layout(warps):
    return gl.NVMMADistributedLayout([2, 0], [warps, 1, 1], [1, 16, 8])


@gluon.constexpr_function
def key_width(form):
    """Adjacent words in each thread. With many scales to a row, more of them share one."""
    grouped = form.offsets is not None or (form.scales is not None and form.scales.block > 2)
    return min(form.data.block // 8, 4) if grouped else 2


@gluon.constexpr_function
def value_layout(keys, width, warps):
    """[keys, width], such that `by_warp` and a transpose make it the second product's operand."""
    registers = [[1, 0], [0, 8], [8, 0]]
    registers += [[key, 0] for key in _doublings(MMA_KEYS * warps, keys)]
    registers += [[0, column] for column in _doublings(16, width)]
    lanes = [[2, 0], [4, 0], [0, 1], [0, 2], [0, 4]]
    by_warp = [[key, 0] for key in _doublings(MMA_KEYS, MMA_KEYS * warps)]
    return gl.DistributedLinearLayout(registers, lanes, by_warp, [], [keys, width])


@gluon.constexpr_function
def pair_layout(layout):
    """Twice as wide, with each entry and its new neighbour in one thread."""
    registers, lanes, warps = (
        [[row, 2 * column] for row, column in bases]
        for bases in (layout.reg_bases, layout.lane_bases, layout.warp_bases)
    )
    rows, columns = layout.shape
    return gl.DistributedLinearLayout([[0, 1], *registers], lanes, warps, [], [rows, 2 * columns])


@gluon.constexpr_function
def whole_rows_layout(layout, width):
    """From the layout of a column to that of a tile, each row of which stays within its threads."""
    registers, lanes, warps = (
        [[row, 0] for (row,) in bases]
        for bases in (layout.reg_bases, layout.lane_bases, layout.warp_bases)
    )
    registers = [[0, column] for column in _doublings(1, width)] + registers
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [layout.shape[0], width])


@gluon.jit
def by_warp(tile, WARPS: gl.constexpr):
    """From [keys, width] to [warp, its keys, width]. No data moves."""
    KEYS: gl.constexpr = tile.shape[0] // WARPS
    runs = tile.reshape([KEYS // 16, WARPS, 16, tile.shape[1]])
    return runs.permute(1, 0, 2, 3).reshape([WARPS, KEYS, tile.shape[1]])


@gluon.jit
def relabel(tensor, LAYOUT: gl.constexpr):
    """The same registers under another name for their layout."""
    return gl.convert_layout(tensor, LAYOUT, assert_trivial=True)
