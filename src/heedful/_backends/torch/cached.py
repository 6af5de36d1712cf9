"""Attention over a cache. Pages and quantized rows are gathered a few keys at a time."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from heedful._backends.torch import (
    chosen,
    cpu,
    eight_bit,
    eight_bit_stored,
    formula,
    invariant,
    packed,
)
from heedful._backends.torch.rules import Rules, make_rules, with_options
from heedful._cache.store import find_faults, live_spans, mark_faults, read_tokens
from heedful._runtime.shapes import is_traced
from heedful._spec.host import is_free_to_read
from heedful._spec.kv_source import Reading, Rows, Store
from heedful._spec.options import Tensors, Variant
from heedful._spec.problem import wide_dtype

CPU_CHUNK_ENTRIES = 2**19
CPU_PROMPT_ENTRIES = 2**25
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
    out.zero_()
    lse.copy_(lse.new_full((), -math.inf) if tensors.sinks is None else tensors.sinks[:, None])
    if not out.is_cpu or is_traced(out):
        _attend_unread(tensors, store, variant, reading, out, lse)
        return
    in_place = store.page_table is None and reading.k_format is None and reading.v_format is None
    in_place &= store.items is None and not reading.latent and variant.dropout == 0
    in_place &= tensors.indices is None and tensors.tree is None and not variant.invariant
    in_place &= variant.precision is None
    for items, (start, length, count) in _runs([starts, lengths, counts], variant.invariant):
        if count == 0 or (length == 0 and tensors.indices is None):
            continue
        like_q = functools.partial(_real_rows, store, items, count)
        q, keys = like_q(tensors.q), _keys_of_length(tensors, length)
        if store.token_starts is not None and count > variant.max_seqlen_q:
            continue  # it is faulty, and longer than its options
        own = with_options(tensors, items, q, keys, tensors.v, like_q)
        rules = make_rules(own, variant, first_item=items.start)
        results = like_q(out), like_q(lse)
        if in_place:
            k, v = (x[items, :, start : start + length] for x in (tensors.k, tensors.v))
            cpu.attend(q, k, v, rules, *results)
        else:
            readers = _readers(tensors, store, reading, items, starts, lengths)
            codes = eight_bit_stored.read(tensors, (store, reading), items, starts, lengths, rules)
            _attend_by_readers(q, *readers, codes, tensors.k.shape[1], rules, *results)


def _real_rows(store: Store, items: slice, count: int, x: Tensor) -> Tensor:
    """A view of these sequences' rows in a tensor that is laid out as the queries."""
    if store.token_starts is None:
        return x[items, :, :count]
    first, sequences = int(store.token_starts[items.start]), items.stop - items.start
    rows = x[0, :, first : first + sequences * count]
    return torch.unflatten(rows, 1, (sequences, count)).transpose(0, 1)


def _attend_unread(
    tensors: Tensors, store: Store, variant: Variant, reading: Reading, out: Tensor, lse: Tensor
) -> None:
    """The lengths cannot be read without waiting, so every slot is visited."""
    starts, lengths, counts = live_spans(tensors.q, store, reading)
    boundaries, every = store.token_starts, slice(0, lengths.shape[0])

    def like_q(x: Tensor) -> Tensor:
        if boundaries is None:
            return x
        return packed.pad(x[0].transpose(0, 1), boundaries, variant.max_seqlen_q)

    q, *results = map(like_q, (tensors.q, out, lse))
    own = with_options(tensors, every, q, _keys_of_length(tensors, reading.capacity), q, like_q)
    readers = _readers(tensors, store, reading, every, starts, lengths)
    rules = make_rules(own, variant, (counts, lengths))
    codes = eight_bit_stored.read(tensors, (store, reading), every, starts, lengths, rules)
    _attend_by_readers(q, *readers, codes, tensors.k.shape[1], rules, *results)
    if boundaries is not None:
        for whole, padded in zip((out, lse), results, strict=True):
            tokens = whole[0].transpose(0, 1)
            tokens.copy_(packed.unpad(padded, boundaries, tokens.shape[0], tokens))


def _attend_by_readers(
    q: Tensor, read_keys: Reader, read_values: Reader, codes: eight_bit_stored.Stored,
    kv_heads: int, rules: Rules, out: Tensor, lse: Tensor,
) -> None:  # fmt: skip
    if rules.indices is not None:
        keys, values = (functools.partial(_read_by_head, x) for x in (read_keys, read_values))
        found = chosen.attend_over(q, keys, values, kv_heads, rules)
    elif rules.variant.invariant:
        found = invariant.attend_over(q, read_keys, read_values, out.shape[3], rules)
    elif rules.variant.precision is not None:
        slots = torch.arange(rules.k_len, device=q.device)
        found = eight_bit.attend(q, read_keys(slots), read_values(slots), rules, codes)
    elif is_traced(out):
        slots = torch.arange(rules.k_len, device=q.device)
        found = formula.attend_at_once(q, read_keys(slots), read_values(slots), rules)
    elif _is_worth_copying(q, kv_heads, rules):
        slots = torch.arange(rules.k_len, device=q.device)
        cpu.attend(q.to(wide_dtype(q.dtype)), read_keys(slots), read_values(slots), rules, out, lse)
        return
    else:
        _attend_in_chunks(q, read_keys, read_values, rules, out, lse)
        return
    out.copy_(found[0])
    lse.copy_(found[1])


def _is_worth_copying(q: Tensor, kv_heads: int, rules: Rules) -> bool:
    """Whether the CPU should read all the keys at once, and give them to the fused kernel."""
    if not q.is_cpu or rules.hashes is not None or rules.allowed is not None:
        return False
    entries, seen = len(q) * kv_heads * rules.k_len * q.shape[3], rules.reach(slice(0, rules.q_len))
    most = CPU_PROMPT_ENTRIES if rules.q_len >= cpu.ROWS_WORTH_GATHERING else CPU_CHUNK_ENTRIES
    return entries <= most and 2 * (seen.stop - seen.start) > rules.k_len


def _read_by_head(read: Reader, slots: Tensor) -> Tensor:
    if slots.shape[1] == 1:
        return read(slots[:, 0])
    return torch.stack([read(x)[:, head] for head, x in enumerate(slots.unbind(1))], 1)


def scaled_products(tensors: Tensors, store: Store, reading: Reading, scale: float) -> Tensor:
    """[batch, heads, capacity], for one query token. Keys past a length give zero."""
    q = tensors.q
    starts, lengths, _ = live_spans(q, store, reading)
    read_keys, _ = _readers(tensors, store, reading, slice(0, len(q)), starts, lengths)
    products = _products(q, read_keys, slice(0, reading.capacity)) * scale
    mark_faults(q, tensors.k, store, reading, products)
    return products[:, :, 0]


def sums_of_parts(tensors: Tensors, store: Store, reading: Reading, scale: float) -> Tensor:
    """What `Reading.keeps_parts` asks for, for one query token and no options."""
    q = tensors.q
    starts, lengths, _ = live_spans(q, store, reading)
    read_keys, read_values = _readers(tensors, store, reading, slice(0, len(q)), starts, lengths)
    size = -(-lengths[:, None] // reading.splits)
    steps = torch.arange(-(-reading.capacity // reading.splits), device=q.device)
    wide_q, parts = q.to(wide_dtype(q.dtype)), []
    for part in range(reading.splits):
        tokens = torch.where(steps < size, part * size + steps, reading.capacity)
        inside = (tokens < lengths[:, None])[:, None, None]
        products = formula.grouped_product(wide_q, read_keys(tokens).mT)
        scores = torch.where(inside, products * scale, -math.inf)
        row_max = scores.amax(3, keepdim=True)
        weights = torch.where(inside, (scores - row_max).exp(), 0)
        sums = formula.grouped_product(weights, read_values(tokens))
        parts.append(torch.cat([sums, row_max, weights.sum(3, keepdim=True)], 3))
    faulty = find_faults(tensors.k, store, reading, q)[:, None, None, None]
    return torch.cat(parts, 2).masked_fill(faulty, math.nan).transpose(1, 2)


def _runs(columns: list[Tensor], singly: bool) -> Iterator[tuple[slice, tuple[int, ...]]]:
    """Neighbouring sequences that agree in every column."""
    first = 0
    for values, run in itertools.groupby(torch.stack(columns, 1).tolist()):
        stop = first + len(list(run))
        for items in formula.split_rows(slice(first, stop), 1 if singly else stop - first):
            yield items, values
        first = stop


def _keys_of_length(tensors: Tensors, length: int) -> Tensor:
    """Rules read no more of `k` than its length."""
    return tensors.k.new_empty(0, 0, length, 0)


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

    sides = zip(
        store.sides(tensors.k, tensors.v), reading.sides, (store.centres, None), strict=True
    )
    first, second = (functools.partial(read, rows, *form, table) for rows, form, table in sides)
    if reading.latent:
        return lambda tokens: reading.join_latent(first(tokens), second(tokens)), first
    return first, second


def _attend_in_chunks(
    q: Tensor, read_keys: Reader, read_values: Reader, rules: Rules, out: Tensor, lse: Tensor
) -> None:
    for rows in formula.split_rows(slice(0, rules.q_len), formula.rows_per_block(q, rules)):
        keys = rules.reach(rows)
        products = _products(q[:, :, rows], read_keys, keys)
        weights, lse[:, :, rows] = formula.probabilities(products, rules, rows, keys)
        weights = rules.drop(weights, rows, keys)
        sums = _weighted_sum(q, weights, read_values, keys)
        out[:, :, rows] = formula.zero_unseeing(sums, weights)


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
