"""Join one segment of a very long walk to those before it. `_backends.common.segments` says why.

Packed tokens count as one long sequence here.
"""

import triton
import triton.language as tl

from heedful._backends.common.kernels.by_row import locate_rows
from heedful._backends.common.kernels.operands import inside, point_at
from heedful._backends.common.kernels.remainder import remainder_of, with_remainder
from heedful._backends.common.kernels.softmax import (
    LOG2_E,
    SoftmaxState,
    anchor_of,
    normalise,
    softmax_finish,
)


@triton.jit
def join_segment(
    part, part_remainder, part_statistics, joined, statistics, out, remainder, sinks,
    sizes, strides, softmax_scale,
    V_DIM: tl.constexpr, ALIGN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """`joined` is the float32 output so far, with its `statistics`. The last launch has an `out`.

    All five outputs share their strides.
    """
    batch, head, rows, flat, real = locate_rows(sizes, ROWS)
    old_max, old_log_sum = _load_state(statistics, sizes, flat, real)
    new_max, new_log_sum = _load_state(part_statistics, sizes, flat, real)
    row_max, gain = tl.maximum(old_max, new_max), softmax_scale * LOG2_E
    old_sum = tl.exp2((old_max - anchor_of(row_max)) * gain + old_log_sum)
    new_sum = tl.exp2((new_max - anchor_of(row_max)) * gain + new_log_sum)
    state = SoftmaxState(row_max, 0.0)
    factor, lse = softmax_finish(state, old_sum + new_sum, softmax_scale, sinks, head)

    # A row with no key in this segment stays as it is, which spares sparse masks most traffic.
    adds = new_max != float("-inf")
    written = real if out is not None else adds
    offsets = point_at(0, strides, batch, head, rows, COLUMNS, ALIGN)
    had = inside(offsets, written & (old_max != float("-inf")), V_DIM)
    has, places = inside(offsets, adds, V_DIM), inside(offsets, written, V_DIM)
    old = tl.load(joined + offsets, had, other=0.0)
    new = tl.load(part + offsets, has, other=0.0)
    if part_remainder is not None:
        new = with_remainder(new, tl.load(part_remainder + offsets, has, other=0))
    result = normalise(old * old_sum[:, None] + new * new_sum[:, None], factor[:, None])

    tl.debug_barrier()  # several threads read each entry that one of them overwrites
    if out is None:
        tl.store(joined + offsets, result, places)
    else:
        rounded = result.to(out.dtype.element_ty)
        tl.store(out + offsets, rounded, places)
        if remainder is not None:
            tl.store(remainder + offsets, remainder_of(result, rounded), places)
    tl.store(statistics + flat, lse, real)
    tl.store(statistics + sizes.all_rows + flat, anchor_of(row_max), real)
    tl.store(statistics + 2 * sizes.all_rows + flat, -tl.log2(factor), real)


@triton.jit
def _load_state(statistics, sizes, flat, real):
    """Return (row_max, log_sum): minus infinity and zero for a row that saw no key."""
    log_sum = tl.load(statistics + 2 * sizes.all_rows + flat, real, other=float("inf"))
    row_max = tl.load(statistics + sizes.all_rows + flat, real)
    empty = log_sum == float("inf")
    return tl.where(empty, float("-inf"), row_max), tl.where(empty, 0.0, log_sum)
