"""Copying the live tokens of any KV source into dense rows of plain keys and values."""

import triton
import triton.language as tl

from heedful._backends.common.kernels.dequantize import join_parts
from heedful._backends.common.kernels.faults import PAGE_SCAN, is_faulty, lacks_a_page, scan_pages
from heedful._backends.common.kernels.kv_source import KVSource, find_block, find_item, live_keys
from heedful._backends.common.kernels.overlap import wait_for_previous_kernel
from heedful._backends.triton.kernels.loading import load_restored, load_values

FAULTY = tl.constexpr(-1)  # as a length it is out of range, so attention gives NaN


@triton.jit
def copy_dense(k, v, store, dense_k, dense_v, lengths, scalars, CONFIG: tl.constexpr):
    """The copies are contiguous `[batch, kv_heads, capacity, dim]`, and unset past `lengths`."""
    KEYS: tl.constexpr = CONFIG.keys
    VALUES: tl.constexpr = CONFIG.values
    PAGE: tl.constexpr = CONFIG.page
    source = KVSource(k, v, *store, *scalars)
    blocks = tl.cdiv(source.capacity, CONFIG.tokens)
    plane, first = tl.program_id(0) // blocks, tl.program_id(0) % blocks * CONFIG.tokens
    batch, kv_head = plane // CONFIG.kv_heads, plane % CONFIG.kv_heads

    wait_for_previous_kernel(CONFIG.overlaps)
    k_start, k_len = live_keys(source, batch, True)
    item = find_item(source, batch)
    if (kv_head == 0) & (first == 0):
        scanned = scan_pages(source, item, 0, k_len, tl.arange(0, PAGE_SCAN), PAGE)
        faulty = is_faulty(source, batch, 0) | lacks_a_page(source, item, scanned)
        tl.store(lengths + batch, tl.where(faulty, FAULTY, k_len))
    if first < k_len:
        columns = tl.arange(0, CONFIG.tokens)
        live = columns < k_len - first
        place = find_block(source, item, kv_head, k_start + first, columns, live, PAGE)
        head, slots = item * CONFIG.kv_heads + kv_head, k_start + first + columns
        keys = load_restored(source, head, slots, place, KEYS, CONFIG.dim)
        values = load_values(source, place, VALUES)
        rows = plane.to(tl.int64) * source.capacity + first + columns
        _store(dense_k, rows, live, join_parts(keys), CONFIG.dim)
        _store(dense_v, rows, live, join_parts(values), CONFIG.v_dim)


@triton.jit
def _store(dense, rows, live, tile, DIM: tl.constexpr):
    dims = tl.arange(0, tile.shape[1])[None, :]
    tl.store(dense + rows[:, None] * DIM + dims, tile, live[:, None] & (dims < DIM))
