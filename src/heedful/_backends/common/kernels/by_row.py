"""The passes over rows before and after the backward kernels.

Packed tokens count as one long sequence here.
"""

import triton
import triton.language as tl

from heedful._backends.common.kernels.gradients import interleave_columns, zero_unseeing
from heedful._backends.common.kernels.operands import inside, load_slice, point_at
from heedful._backends.common.kernels.overlap import wait_for_previous_kernel
from heedful._backends.common.kernels.remainder import with_remainder


@triton.jit
def prepare_rows(
    out, remainder, d_out, d_lse, statistics, terms, d_q_sums, sizes, strides,
    V_DIM: tl.constexpr, ALIGN: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, SUMS_WIDTH: tl.constexpr, PRECISION: tl.constexpr,
    OVERLAPS: tl.constexpr,
):  # fmt: skip
    """Fill `terms`, whose `delta` all of a row's score gradients share, and zero the sums."""
    batch, head, rows, flat, real = locate_rows(sizes, ROWS)
    outs = point_at(out, strides.out, batch, head, rows, COLUMNS, ALIGN)
    d_outs = point_at(d_out, strides.d_out, batch, head, rows, COLUMNS, ALIGN)
    wait_for_previous_kernel(OVERLAPS)
    row_max = tl.load(statistics + sizes.all_rows + flat, real)
    log_sum = tl.load(statistics + 2 * sizes.all_rows + flat, real)
    products = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in tl.static_range(0, V_DIM, COLUMNS):
        own = load_slice(outs, strides.out, first, real, V_DIM, "ieee")
        if remainder is not None:
            places = point_at(remainder, strides.remainder, batch, head, rows, COLUMNS, ALIGN)
            own = with_remainder(
                own, load_slice(places, strides.remainder, first, real, V_DIM, "ieee")
            )
        flowing = load_slice(d_outs, strides.d_out, first, real, V_DIM, PRECISION)
        own = own.to(tl.float32) * flowing.to(tl.float32)
        products = own if first == 0 else products + own
    # Whatever flows into a row that sees no key stops there.
    result = tl.where(log_sum == float("inf"), 0.0, tl.sum(products, 1))
    if d_lse is not None:
        result -= tl.load(d_lse + flat, real)
        result = tl.where(tl.load(statistics + flat, real) == float("-inf"), 0.0, result)
    tl.store(terms + flat, result, real)
    tl.store(terms + sizes.all_rows + flat, row_max, real)
    tl.store(terms + 2 * sizes.all_rows + flat, log_sum, real)
    if d_q_sums is not None:
        # No tile adds to the rows of a faulty sequence, whose statistics are NaN.
        start = tl.where(log_sum != log_sum, log_sum, 0.0)
        tl.store(_sums_at(d_q_sums, flat, SUMS_WIDTH), start[:, None], real[:, None])


@triton.jit
def finish_rows(
    d_q_sums, terms, d_q, sizes, strides, scale,
    DIM: tl.constexpr, ALIGN: tl.constexpr, ROWS: tl.constexpr, SUMS_WIDTH: tl.constexpr,
    INTERLEAVED: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    """Turn the float32 sums into dQ. The Hopper kernel leaves their columns `INTERLEAVED`."""
    batch, head, rows, flat, real = locate_rows(sizes, ROWS)
    wait_for_previous_kernel(OVERLAPS)
    sums = tl.load(_sums_at(d_q_sums, flat, SUMS_WIDTH), real[:, None])
    sums = zero_unseeing(sums, tl.load(terms + 2 * sizes.all_rows + flat, real))
    results = point_at(d_q, strides.d_q, batch, head, rows, SUMS_WIDTH, ALIGN)
    result = (sums * scale).to(d_q.dtype.element_ty)
    result = interleave_columns(result) if INTERLEAVED else result
    tl.store(results, result, inside(results, real, DIM))


@triton.jit
def add_span_rows(
    k_parts, v_parts, d_k, d_v, sizes, parts, strides,
    DIM: tl.constexpr, V_DIM: tl.constexpr, ALIGN: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    """Add up dK and dV over the head groups of a KV head. A batch item has a turn for each."""
    turn, head, rows, _flat, real = locate_rows(sizes, ROWS)
    place = turn // 2, head, rows, real
    wait_for_previous_kernel(OVERLAPS)
    if turn % 2 == 0:
        _add_parts(k_parts, strides.k_parts, d_k, strides.d_k, *place, parts, DIM, COLUMNS, ALIGN)
    else:
        _add_parts(v_parts, strides.v_parts, d_v, strides.d_v, *place, parts, V_DIM, COLUMNS, ALIGN)


@triton.jit
def _add_parts(
    by_group, group_strides, total, total_strides, batch, head, rows, real, parts,
    DIM: tl.constexpr, COLUMNS: tl.constexpr, ALIGN: tl.constexpr,
):  # fmt: skip
    AT_ONCE: tl.constexpr = 4  # loads that wait together
    if total is not None:
        totals = point_at(total, total_strides, batch, head, rows, COLUMNS, ALIGN)
        wanted = inside(totals, real, DIM)
        sums = tl.zeros(totals.shape, tl.float32)
        for first in range(0, parts, AT_ONCE):
            for n in tl.static_range(AT_ONCE):
                group = head * parts + first + n
                places = point_at(by_group, group_strides, batch, group, rows, COLUMNS, ALIGN)
                sums += tl.load(places, wanted & (first + n < parts), other=0.0).to(tl.float32)
        tl.store(totals, sums.to(total.dtype.element_ty), wanted)


@triton.jit
def locate_rows(sizes, ROWS: tl.constexpr):
    heads, length = sizes.heads, sizes.length
    tiles = tl.cdiv(length, ROWS)
    plane = tl.program_id(0) // tiles
    rows = tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)
    return plane // heads, plane % heads, rows, plane.to(tl.int64) * length + rows, rows < length


@triton.jit
def _sums_at(sums, flat, WIDTH: tl.constexpr):
    return sums + flat[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
