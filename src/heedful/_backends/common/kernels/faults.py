"""Sequences of a cache that must come out as NaN. `_cache.store.find_faults` agrees."""

import triton
import triton.language as tl

from heedful._backends.common.kernels.kv_source import pages_of

PAGE_SCAN = tl.constexpr(512)


@triton.jit
def is_faulty(source, batch, q_len):
    """Whether it lost a token, or one of its own numbers is out of range."""
    faulty = batch < 0
    faulty |= _is_outside(
        source.lengths, batch, source.least_length, source.capacity - source.added
    )
    faulty |= _is_outside(source.items, batch, 0, source.item_count - 1)
    faulty |= _is_outside(source.starts, batch, 0, source.capacity)
    faulty |= _is_outside(source.counts, batch, 0, q_len)
    if source.overflowed is not None:
        faulty |= tl.load(source.overflowed + batch) != 0
    return faulty


@triton.jit
def scan_pages(source, item, low, high, scan, PAGE: tl.constexpr):
    """For `lacks_a_page`: marks the pages of tokens `low` to `high` that are not in the pool."""
    missing = scan * 0
    if source.page_table is not None:
        row = pages_of(source, item)
        stop = tl.where(low < high, (high + PAGE - 1) // PAGE, 0)
        for first in range(low // PAGE, stop, scan.shape[0]):
            page = tl.load(row + first + scan, first + scan < stop, other=0)
            missing |= ((page < 0) | (page >= source.page_count)).to(tl.int32)
    return missing


@triton.jit
def lacks_a_page(source, item, scanned):
    if source.page_table is None:
        return item < 0
    else:
        return tl.max(scanned, 0) != 0


@triton.jit
def lacks_pages(source, item, tokens, live, PAGE: tl.constexpr):
    """Which of these tokens, in any order, have no page in the pool."""
    if source.page_table is None:
        return tokens < 0
    else:
        page = tl.load(pages_of(source, item) + tokens.to(tl.uint32) // PAGE, live, other=0)
        return (page < 0) | (page >= source.page_count)


@triton.jit
def _is_outside(values, batch, least, most):
    if values is None:
        return batch < 0
    else:
        value = tl.load(values + batch)
        return (value < least) | (value > most)
