"""Attention over a cache. Pages and quantized rows are gathered a few keys at a time."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from heedful._backends.torch import cpu, formula
from heedful._backends.torch.rules import Rules, make_rules, mask_block
from heedful._cache.store import find_faults, live_spans, mark_faults, read_tokens
from heedful._runtime.shapes import is_traced
from heedful._spec.call import Tensors, Variant
from heedful._spec.host import is_free_to_read
from heedful._spec.kv_source import Reading, Rows, Store
from heedful._spec.masks import compact_mask
from heedful._spec.problem import wide_dtype

CPU_CHUNK_ENTRIES = 2**19
DEVICE_CHUNK_ENTRIES = 2**24

Reader = Callable[[Tensor], Tensor]  # takes the numbers of tokens, [n] or [sequences, n]


def attend(
    tensors: Tensors, store: Store, variant: Variant, reading: Reading, out: Tensor, lse: Tensor
) -> None:
    """Fill `out` and `lse`."""
    _attend_live(tensors, store, variant, reading, out, lse)
    mark_faults(tensors.q, tensors.k, store, reading, out, lse)


def _attend_live(
    tensors: Tensors, store: Store, variant: Variant, reading: Reading, out: Tensor, lse: Tensor
) -> None:
    starts, lengths, counts = live_spans(tensors.q, store, reading)
    if not out.is_cpu or is_traced(out):
        # The lengths cannot be read without waiting, so every slot is visited.
        rules = make_rules(_with_keys(tensors, reading.capacity), variant, (counts, lengths))
        readers = _readers(tensors, store, reading, slice(0, out.shape[0]), starts, lengths)
        (_attend_at_once if is_traced(out) else _attend_in_chunks)(
            tensors.q, readers, rules, out, lse
        )
        return
    out.zero_()
    lse.copy_(lse.new_tensor(-math.inf) if tensors.sinks is None else tensors.sinks[:, None])
    in_place = store.page_table is None and store.items is None and variant.dropout == 0
    in_place &= reading.k_format is None and reading.v_format is None
    for items, (start, length, count) in _runs([starts, lengths, counts], reading.invariant):
        if length == 0 or count == 0:
            continue
        own = _of_items(tensors, items, count, length)
        rules, results = make_rules(own, variant), (out[items, :, :count], lse[items, :, :count])
        if in_place:
            k, v = (x[items, :, start : start + length] for x in tensors[1:3])
            cpu.attend(own.q, k, v, rules, *results)
        else:
            readers = _readers(tensors, store, reading, items, starts, lengths)
            _attend_in_chunks(own.q, readers, rules, *results)


def scaled_products(tensors: Tensors, store: Store, reading: Reading, scale: float) -> Tensor:
    """[batch, heads, capacity], for one query token. Keys past a length give zero."""
    q = tensors.q
    read_keys, _ = _readers(
        tensors, store, reading, slice(0, len(q)), *live_spans(q, store, reading)[:2]
    )
    products = _products(q, read_keys, slice(0, reading.capacity)) * scale
    mark_faults(q, tensors.k, store, reading, products)
    return products[:, :, 0]


def sums_of_parts(tensors: Tensors, store: Store, reading: Reading, scale: float) -> Tensor:
    """What `Reading.keeps_parts` asks for, for one query token and no options."""
    q = tensors.q
    starts, lengths, _ = live_spans(q, store, reading)
    read_keys, read_values = _readers(tensors, store, reading, slice(0, len(q)), starts, lengths)
    span = -(-lengths[:, None] // reading.splits)
    steps = torch.arange(-(-reading.capacity // reading.splits), device=q.device)
    wide_q, parts = q.to(wide_dtype(q.dtype)), []
    for part in range(reading.splits):
        tokens = torch.where(steps < span, part * span + steps, reading.capacity)
        inside = (tokens < lengths[:, None])[:, None, None]
        products = formula.grouped_product(wide_q, read_keys(tokens).mT)
        scores = torch.where(inside, products * scale, -math.inf)
        top = scores.amax(3, keepdim=True)
        weights = torch.where(inside, (scores - top).exp(), 0)
        sums = formula.grouped_product(weights, read_values(tokens))
        parts.append(torch.cat([sums, top, weights.sum(3, keepdim=True)], 3))
    faulty = find_faults(tensors.k, store, reading, q)[:, None, None, None]
    return torch.cat(parts, 2).masked_fill(faulty, math.nan).transpose(1, 2)


def _runs(columns: list[Tensor], singly: bool) -> Iterator[tuple[slice, tuple[int, ...]]]:
    """Neighbouring sequences with the same span."""
    first = 0
    for span, run in itertools.groupby(torch.stack(columns, 1).tolist()):
        stop = first + len(list(run))
        for items in formula.split_rows(slice(first, stop), 1 if singly else stop - first):
            yield items, span
        first = stop


def _with_keys(tensors: Tensors, length: int) -> Tensors:
    """Rules read no more of `k` than its length."""
    return tensors._replace(k=tensors.k.new_empty(0, 0, length, 0))


def _of_items(tensors: Tensors, items: slice, q_len: int, k_len: int) -> Tensors:
    def own(x: Tensor) -> Tensor:
        return x if len(x) == 1 else x[items]

    q, _, _, mask, prefix, documents, alibi = tensors[:7]
    rows, keys = slice(0, q_len), slice(0, k_len)
    return _with_keys(tensors, k_len)._replace(
        q=q[items, :, rows],
        mask=None if mask is None else mask_block(own(compact_mask(mask)), rows, keys),
        prefix=None if prefix is None else own(prefix.reshape(-1)),
        documents=None if documents is None else own(documents)[:, keys],
        alibi=None if alibi is None else own(torch.atleast_2d(alibi)),
    )


def _readers(
    tensors: Tensors, store: Store, reading: Reading, items: slice, starts: Tensor, lengths: Tensor
) -> tuple[Reader, Reader]:
    """Functions that give some keys or values of these sequences, with zeros past their lengths."""
    q = tensors.q
    sequences = torch.arange(items.start, items.stop, device=q.device)

    def read(
        rows: Rows, name: str | None, dim: int, table: Tensor | None, tokens: Tensor
    ) -> Tensor:
        slots = (starts[items, None] + tokens).clamp(max=reading.capacity - 1)
        values = read_tokens(rows, name, dim, table, store, sequences, slots, q.dtype)
        dead = (tokens >= lengths[items, None])[:, None, :, None]
        if not is_free_to_read(dead) or dead.any():
            values.masked_fill_(dead, 0)
        return values.to(wide_dtype(q.dtype))

    keys, values = store.sides(tensors.k, tensors.v)
    return (
        functools.partial(read, keys, reading.k_format, reading.dim, store.centres),
        functools.partial(read, values, reading.v_format, reading.v_dim, None),
    )


def _attend_in_chunks(
    q: Tensor, readers: tuple[Reader, Reader], rules: Rules, out: Tensor, lse: Tensor
) -> None:
    for rows in formula.split_rows(slice(0, rules.q_len), formula.rows_per_block(q, rules)):
        keys = rules.reach(rows)
        products = _products(q[:, :, rows], readers[0], keys)
        weights, lse[:, :, rows] = formula.weigh_products(products, rules, rows, keys)
        out[:, :, rows] = formula.zero_unseeing(
            _weighted_sum(q, weights, readers[1], keys), weights
        )


def _attend_at_once(
    q: Tensor, readers: tuple[Reader, Reader], rules: Rules, out: Tensor, lse: Tensor
) -> None:
    results = formula.attend_at_once(q, readers[0](rules.keys), readers[1](rules.keys), rules)
    out.copy_(results[0])
    lse.copy_(results[1])


def _chunks(q: Tensor, keys: slice) -> tuple[Tensor, ...]:
    budget = CPU_CHUNK_ENTRIES if q.is_cpu else DEVICE_CHUNK_ENTRIES
    # Sized by the query heads, which are at least as many as the cache's.
    size = max(64, 4 * budget // max(q[:, :, :1].numel(), 1))
    return torch.split(torch.arange(keys.start, keys.stop, device=q.device), size)


def _products(q: Tensor, read: Reader, keys: slice) -> Tensor:
    q = q.to(wide_dtype(q.dtype))
    return torch.cat([formula.grouped_product(q, read(chunk).mT) for chunk in _chunks(q, keys)], 3)


def _weighted_sum(q: Tensor, weights: Tensor, read: Reader, keys: slice) -> Tensor:
    chunks = _chunks(q, keys)
    shares = zip(weights.split(list(map(len, chunks)), 3), map(read, chunks), strict=True)
    return functools.reduce(torch.add, itertools.starmap(formula.grouped_product, shares))
