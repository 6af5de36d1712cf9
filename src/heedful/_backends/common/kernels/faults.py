"""Sequences of a cache that must come out as NaN. `_cache.store.find_faults` agrees."""

import triton
import triton.language as tl

PAGE_SCAN = tl.constexpr(512)


@triton.jit
def is_faulty(batch, places, sizes, tables):
    """Whether it lost a token, or one of its own numbers is out of range."""
    lengths, _page_table, overflowed, _centres, items, starts, counts = places
    _batch_size, q_len, capacity, added, least_length = sizes
    faulty = batch < 0
    faulty |= _is_outside(lengths, batch, least_length, capacity - added)
    faulty |= _is_outside(items, batch, 0, tables[0] - 1)
    faulty |= _is_outside(starts, batch, 0, capacity)
    faulty |= _is_outside(counts, batch, 0, q_len)
    if overflowed is not None:
        faulty |= tl.load(overflowed + batch) != 0
    return faulty


@triton.jit
def scan_pages(paging, low, high, scan, PAGE: tl.constexpr):
    """For `lacks_a_page`: marks the pages of tokens `low` to `high` that are not in the pool."""
    item, page_table, tables = paging
    missing = scan * 0
    if page_table is not None:
        _items, pages, table_stride = tables
        row = page_table + item.to(tl.int64) * table_stride
        stop = tl.where(low < high, (high + PAGE - 1) // PAGE, 0)
        for first in range(low // PAGE, stop, scan.shape[0]):
            page = tl.load(row + first + scan, first + scan < stop, other=0)
            missing |= ((page < 0) | (page >= pages)).to(tl.int32)
    return missing


@triton.jit
def lacks_a_page(paging, scanned):
    if paging[1] is None:
        return paging[0] < 0
    else:
        return tl.max(scanned, 0) != 0


@triton.jit
def poison(sums, faulty):
    """A total of NaN survives every merge, and makes the row's output and `lse` NaN."""
    accumulator, top, total, lacks_page = sums
    return accumulator, top, tl.where(faulty | lacks_page, float("nan"), total)


@triton.jit
def _is_outside(values, batch, least, most):
    if values is None:
        return batch < 0
    else:
        value = tl.load(values + batch)
        return (value < least) | (value > most)
