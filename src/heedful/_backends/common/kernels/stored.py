"""Pointing at rows of a tensor. LAYOUT is a `_backends.common.layouts.Layout`."""

from typing import NamedTuple

import triton
import triton.language as tl

from heedful._runtime.records import record


@record
class Place(NamedTuple):
    """Some rows of `[item or page, head, slot, ...]`. They lie at the slots `first + slots`."""

    item: tl.tensor
    head: tl.tensor
    first: tl.tensor
    slots: tl.tensor
    live: tl.tensor  # which of them may be used


@triton.jit
def row_pointers(tensor, strides, place, LAYOUT: tl.constexpr):
    """A column of pointers. The outer strides count in steps that allow vector loads."""
    outer = place.item.to(tl.int64) * strides.item + place.head.to(tl.int64) * strides.head
    start = tensor + (outer * LAYOUT.align + tl.cast(place.first, tl.int64) * LAYOUT.slot_stride)
    BYTES: tl.constexpr = LAYOUT.align * tensor.dtype.element_ty.primitive_bitwidth // 8
    return tl.multiple_of(start + place.slots.to(tl.int64) * LAYOUT.slot_stride, BYTES)[:, None]


@triton.jit
def row_tile(tensor, strides, place, columns, LAYOUT: tl.constexpr):
    """Pointers to whole rows, and which of them may be used."""
    inside = place.live[:, None]
    if LAYOUT.block > LAYOUT.width:
        inside &= (columns < LAYOUT.width)[None, :]
    if strides.dim is not None:
        columns = columns.to(tl.int64) * strides.dim
    return row_pointers(tensor, strides, place, LAYOUT) + columns[None, :], inside
