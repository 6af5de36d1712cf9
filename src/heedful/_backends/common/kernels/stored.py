"""Finding a cache's rows, dense or paged.

A place is (item or page, head, slot). LAYOUT is a `_backends.common.layouts.Layout`.
"""

import triton
import triton.language as tl


@triton.jit
def find_item(batch, items, tables):
    """The row of the storage, or of its page table, that holds a sequence."""
    if items is not None:
        batch = _clamp(tl.load(items + batch), tables[0] - 1)
    return batch


@triton.jit
def find_slots(paging, head, first, columns, live, PAGE: tl.constexpr):
    """The place of the tokens `first + columns`. Its slot is a pair that adds up."""
    item, page_table, tables = paging
    if page_table is None:
        return item, head, (first, columns)
    else:
        _items, pages, table_stride = tables
        tokens = (first + columns).to(tl.uint32)
        page = tl.load(
            page_table + item.to(tl.int64) * table_stride + tokens // PAGE, live, other=0
        )
        # Clamped, so that a wrong table cannot lead outside the pool.
        return _clamp(page, pages - 1), head, (0, (tokens % PAGE).to(tl.int32))


@triton.jit
def row_pointers(tensor, strides, place, LAYOUT: tl.constexpr):
    """A column of pointers. The outer strides count in units that allow vector loads."""
    item, head, slot = place
    outer = item.to(tl.int64) * strides[0] + head.to(tl.int64) * strides[1]
    start = tensor + (outer * LAYOUT.align + tl.cast(slot[0], tl.int64) * LAYOUT.slot_stride)
    BYTES: tl.constexpr = LAYOUT.align * tensor.dtype.element_ty.primitive_bitwidth // 8
    return tl.multiple_of(start + slot[1].to(tl.int64) * LAYOUT.slot_stride, BYTES)[:, None]


@triton.jit
def row_tile(tensor, strides, place, live, columns, LAYOUT: tl.constexpr):
    """Pointers to whole rows, and which of them may be used."""
    inside = live[:, None]
    if LAYOUT.block > LAYOUT.width:
        inside &= (columns < LAYOUT.width)[None, :]
    if strides[2] is not None:
        columns = columns.to(tl.int64) * strides[2]
    return row_pointers(tensor, strides, place, LAYOUT) + columns[None, :], inside


@triton.jit
def _clamp(index, last):
    return tl.minimum(tl.maximum(index, 0), last).to(tl.int32)
