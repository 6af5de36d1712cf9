"""FlashAttention-3's call on a cache, whose queries and new tokens may each be packed."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from heedful._backends.base import Result
from heedful._ops import cache_ops
from heedful._spec.cache_problem import check_index
from heedful._spec.kv_source import Addition
from heedful._spec.options import tensor
from heedful._spec.problem import check_dtype, check_shape
from heedful.compat import _rotary
from heedful.compat._flash import caches, third
from heedful.compat._flash.arguments import size, switch
from heedful.compat._flash.caches import Source
from heedful.compat._flash.packing import check_queries, places_of
from heedful.compat._flash.third import FP8, Inputs, Maybe
from heedful.compat._layout import heads_first, tokens_first

_NAMES = caches.Names(table="page_table")
Tokens = tuple[Tensor, Tensor]


class Step(NamedTuple):
    """What only a call on a cache has."""

    k: Maybe
    v: Maybe
    boundaries: Maybe  # of the new tokens
    table: Maybe
    rows: Maybe
    starts: Maybe
    cos: Maybe
    sin: Maybe
    positions: Maybe  # of the first new tokens, if not the lengths
    interleaved: bool
    splits: int


@torch.no_grad()
def attend(inputs: Inputs, step: Step, options: dict[str, Any]) -> Result:
    if inputs.keys.boundaries is not None:
        raise ValueError("cu_seqlens_k: expected None with a cache's arguments, found a tensor")
    third.check_inputs(inputs)
    (boundaries, longest, used), batch = inputs.queries, third.count_batch(inputs)
    longest = inputs.q.shape[1] if boundaries is None else size("max_seqlen_q", longest)
    new = _new_tokens(inputs, step, batch)
    added = 0 if new is None or step.boundaries is not None else new[0].shape[1]
    source = caches.source_of(
        _NAMES, inputs.k, inputs.v, batch, inputs.keys.used, step.rows, step.starts, step.table,
        added, min(size("num_splits", step.splits), caches.MOST_SPLITS),
    )  # fmt: skip
    options, q = third.in_chunks(inputs, options, source.reading.capacity), third.widened(inputs.q)
    if step.cos is not None or step.sin is not None:
        if new is None:
            raise ValueError("rotary_cos: expected new k and v with it, found None")
        moves = _moves(options, longest, source.reading.capacity)
        q = _rotated(q, "cu_seqlens_q", boundaries, step, source, moves)
        new = _rotated(new[0], "cu_seqlens_k_new", step.boundaries, step, source, True), new[1]
    q, source = third.scaled_queries(inputs, q), _decoded(source)
    used = used if used is None else check_index("seqused_q", used, (batch,), q).contiguous()
    if inputs.qv is not None:
        q, source, new = torch.cat([inputs.qv, q], -1), _as_latent(source), new and new[::-1]

    is_one_call = all(x is None for x in (boundaries, used, step.boundaries))
    if new is not None and not (is_one_call and (step.table is None or step.starts is None)):
        # The append is a call of its own here, so attention's checks must come before it.
        caches.check(q.new_empty(batch, q.shape[-2], 0, q.shape[-1]), source, options)
        if boundaries is not None:
            check_queries(q, boundaries, longest)
        source, new = _appended(source, new, step.boundaries), None
    if boundaries is not None:
        out, lse = caches.attend_packed(q, boundaries, longest, source, options, used)
    else:
        source = source._replace(store=source.store._replace(counts=used))
        new = new and (new[0].transpose(1, 2), new[1].transpose(1, 2))
        out, lse = caches.attend(q.transpose(1, 2), source, options, new)
        out = tokens_first(out)
    return third.descaled(inputs, out), lse


def _new_tokens(inputs: Inputs, step: Step, batch: int) -> Tokens | None:
    if step.k is None and step.v is None:
        return None
    k, v = tensor("k", step.k), tensor("v", step.v)
    if step.boundaries is None:
        tokens = [batch, heads_first("k", k).shape[2]]
    else:
        tokens = list(k.shape[:1])
        check_index("cu_seqlens_k_new", step.boundaries, (batch + 1,), inputs.q)
    for name, x, cache in (("k", k, inputs.k), ("v", v, inputs.v)):
        check_shape(name, x, [(*tokens, *cache.shape[2:])])
        check_dtype(name, x, (cache.dtype,))
    return third.widened(k), third.widened(v)


def _moves(options: dict[str, Any], q_len: int, capacity: int) -> bool:
    """Queries that see every key all sit at the first new position. A wide side is no side."""
    sides = zip(options["window"], (capacity, q_len), strict=True)
    is_local = any(side is not None and side < length - 1 for side, length in sides)
    return bool(options["causal"] or is_local or "documents" in options)


def _rotated(
    x: Tensor, name: str, boundaries: Maybe, step: Step, source: Source, moves: bool
) -> Tensor:
    cos, sin = tensor("rotary_cos", step.cos), tensor("rotary_sin", step.sin)
    tables = _rotary.check_tables(third.widened(cos), third.widened(sin), x, 1)
    firsts, interleaved = source.lengths, switch("rotary_interleaved", step.interleaved)
    if step.positions is not None:
        firsts = check_index("rotary_seqlens", step.positions, firsts.shape, x).contiguous()
    if boundaries is None:
        by_head = _rotary.rotate(x.transpose(1, 2), tables, firsts, int(moves), interleaved)
        return by_head.transpose(1, 2)
    items, offsets, inside, _ = places_of(name, boundaries, x)
    positions = (firsts[items] + offsets * int(moves)) * inside
    return _rotary.rotate_each(x, tables, positions, interleaved)


def _appended(source: Source, new: Tokens, boundaries: Maybe) -> Source:
    """Write the tokens, and give the source that has them."""
    k, v, store, reading = source
    written, (new_k, new_v) = reading._replace(added=0, splits=0), new
    if boundaries is None:
        addition = Addition(new_k.transpose(1, 2), new_v.transpose(1, 2))
        cache_ops.append(k, v, (store, written), addition)
        return source
    # Nothing says how long the longest sequence is, so each token goes as a sequence of its own.
    items, offsets, inside, faulty = places_of("cu_seqlens_k_new", boundaries, new_k)
    lengths = source.lengths
    stops = lengths + boundaries.diff().to(lengths.dtype)
    caches.check_room(source._replace(store=store._replace(lengths=stops)))
    faulty = faulty | (lengths < 0) | (stops > reading.capacity)
    is_written = inside & ~faulty[items]
    tokens = store._replace(
        lengths=(lengths[items] + offsets) * is_written,
        starts=None,
        items=items if store.items is None else store.items[items],
        counts=is_written.int(),
    )
    cache_ops.append(k, v, (tokens, written), Addition(new_k[:, :, None], new_v[:, :, None]))
    return source._replace(store=store._replace(lengths=stops.masked_fill(faulty, -1)))


def _decoded(source: Source) -> Source:
    """An fp8 cache is read where it lies, with scales of 1."""
    k, v, store, reading = source
    if k.dtype != FP8:
        return source
    ones = torch.ones(1, dtype=torch.float32, device=k.device).expand(*k.shape[:3], 1)
    return Source(
        k.view(torch.int16),
        v.view(torch.int16),
        store._replace(k_scales=ones, v_scales=ones),
        reading._replace(k_format="fp8-static", v_format="fp8-static"),
    )


def _as_latent(source: Source) -> Source:
    """With `qv` the values are the front of the keys, and what is called `k` is their tail."""
    k, v, store, reading = source
    return Source(v, k, store, reading._replace(dim=reading.v_dim + reading.dim, latent=True))
