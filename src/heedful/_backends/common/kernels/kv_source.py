"""The KV source: where a sequence's keys and values lie, dense or paged, plain or quantized.

A kernel finds a block here, and loads it with `triton.kernels.loading` or `hopper.kernels.staging`.
"""

import triton
import triton.language as tl

from heedful._backends.common.kernels.stored import Place
from heedful._backends.common.kv_source import SourceData, SourceScalars
from heedful._runtime.records import joined_record
from heedful._spec.kv_source import Store

# A kernel builds it as `KVSource(k, v, *store, *scalars)`.
KVSource = joined_record("KVSource", SourceData, Store, SourceScalars)


@triton.jit
def live_keys(source, batch, inside):
    """The first slot of one or many sequences, and how many keys they hold from there.

    Both are in range, even for a faulty sequence.
    """
    stop = batch * 0 + source.capacity
    if source.lengths is not None:
        length = tl.minimum(tl.load(source.lengths + batch, inside, other=0), source.capacity)
        stop = _clamp(length.to(tl.int32) + source.added, source.capacity)
    start = batch * 0
    if source.starts is not None:
        start = _clamp(tl.load(source.starts + batch, inside, other=0), stop)
    return start, stop - start


@triton.jit
def count_queries(counts, batch, q_len):
    """Without the padding. A count that is out of range makes them all real, and so NaN."""
    if counts is not None:
        count = tl.load(counts + batch)
        q_len = tl.where(count < 0, q_len, tl.minimum(count, q_len)).to(tl.int32)
    return q_len


@triton.jit
def find_item(source, batch):
    """The row of the storage, or of its page table, that holds a sequence."""
    if source.items is not None:
        batch = _clamp(tl.load(source.items + batch), source.item_count - 1)
    return batch


@triton.jit
def pages_of(source, item):
    """The start of an item's row in the page table."""
    return source.page_table + item.to(tl.int64) * source.table_stride


@triton.jit
def find_block(source, item, head, first, columns, live, PAGE: tl.constexpr):
    """The `Place` of an item's tokens `first + columns`."""
    if source.page_table is None:
        return Place(item, head, first, columns, live)
    else:
        tokens = (first + columns).to(tl.uint32)
        page = tl.load(pages_of(source, item) + tokens // PAGE, live, other=0)
        # Clamped, so that a wrong table cannot lead outside the pool.
        page = _clamp(page, source.page_count - 1)
        return Place(page, head, 0, (tokens % PAGE).to(tl.int32), live)


@triton.jit
def _clamp(index, last):
    return tl.minimum(tl.maximum(index, 0), last).to(tl.int32)
