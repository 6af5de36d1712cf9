"""Join one segment of a very long walk to those before it. `_backends.common.segments` says why.

Packed tokens count as one long sequence here.
"""

import triton
import triton.language as tl

from heedful._backends.common.kernels.by_row import locate_rows
from heedful._backends.common.kernels.operands import inside, point_at
from heedful._backends.common.kernels.remainder import remainder_of, with_remainder
from heedful._backends.common.kernels.softmax import LOG2_E, anchor_of, normalise, softmax_finish


@triton.jit
def join_segment(
    part, part_remainder, part_statistics, joined, statistics, out, remainder, sinks,
    sizes, strides, unit,
    V_DIM: tl.constexpr, ALIGN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """`joined` is the float32 output so far, with its `statistics`. The last launch has an `out`.

    All five outputs share their strides.
    """
    batch, head, rows, flat, real = locate_rows(sizes, ROWS)
    old_top, old_log_total = _load_state(statistics, sizes, flat, real)
    new_top, new_log_total = _load_state(part_statistics, sizes, flat, real)
    top = tl.maximum(old_top, new_top)
    old_total = tl.exp2((old_top - anchor_of(top)) * (unit * LOG2_E) + old_log_total)
    new_total = tl.exp2((new_top - anchor_of(top)) * (unit * LOG2_E) + new_log_total)
    factor, lse = softmax_finish((top, 0.0), old_total + new_total, unit, sinks, head)

    # A row with no key in this segment stays as it is, which spares sparse masks most traffic.
    adds = new_top != float("-inf")
    written = real if out is not None else adds
    offsets = point_at(0, strides, batch, head, rows, COLUMNS, ALIGN)
    had = inside(offsets, written & (old_top != float("-inf")), V_DIM)
    has, places = inside(offsets, adds, V_DIM), inside(offsets, written, V_DIM)
    old = tl.load(joined + offsets, had, other=0.0)
    new = tl.load(part + offsets, has, other=0.0)
    new = with_remainder(new, tl.load(part_remainder + offsets, has, other=0))
    result = normalise(old * old_total[:, None] + new * new_total[:, None], factor[:, None])

    tl.debug_barrier()  # several threads read each entry that one of them overwrites
    if out is None:
        tl.store(joined + offsets, result, places)
    else:
        rounded = result.to(out.dtype.element_ty)
        tl.store(out + offsets, rounded, places)
        tl.store(remainder + offsets, remainder_of(result, rounded), places)
    tl.store(statistics + flat, lse, real)
    tl.store(statistics + sizes[2] + flat, anchor_of(top), real)
    tl.store(statistics + 2 * sizes[2] + flat, -tl.log2(factor), real)


@triton.jit
def _load_state(statistics, sizes, flat, real):
    """Return (top, log_total): minus infinity and zero for a row that saw no key."""
    log_total = tl.load(statistics + 2 * sizes[2] + flat, real, other=float("inf"))
    top, empty = tl.load(statistics + sizes[2] + flat, real), log_total == float("inf")
    return tl.where(empty, float("-inf"), top), tl.where(empty, 0.0, log_total)
