"""Decoding steps on the CPU, where a cache's lengths can be read and its rows need no gathering.

A step gives up on a fault and on a number that is not finite. `cached` then serves it.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from heedful._backends.base import Plan, Result
from heedful._backends.torch import cpu, formula, pools
from heedful._backends.torch.chunks import SERVED_FORMATS, Chunks, Span
from heedful._backends.torch.rules import make_rules, with_options
from heedful._runtime.shapes import is_traced
from heedful._spec.autocast import without_autocast
from heedful._spec.kv_source import HELD, Store
from heedful._spec.options import Tensors, Variant
from heedful._spec.problem import Problem, output_layout, wide_dtype

MOST_QUERIES = 16
ENTRIES_PER_THREAD = 2**19  # of a chunk
FEWEST_TOKENS = 128  # of a chunk


def quicken(problem: Problem, general: Plan) -> Plan:
    """A plan that tries the short way first, if the call has one."""
    (store, reading), q = (problem.store, problem.reading), problem.tensors.q
    if not q.is_cpu or is_traced(q) or problem.is_empty:
        return general
    if (
        set(problem.rare_options) - {"packed step"}
        or problem.variant.dropout
        or reading.keeps_parts
    ):
        return general
    if reading.k_format not in SERVED_FORMATS or reading.v_format not in SERVED_FORMATS:
        return general
    if any(x is not None and x.dtype != q.dtype for x in (store.k_scales, store.v_scales)):
        return general
    if store.token_starts is not None:
        return _quicken_packed(problem, general)
    if problem.q_len > MOST_QUERIES or any(x is not None for x in store[len(HELD) :]):
        return general
    step = _Step(problem)
    if step.is_dense and not step.sees_all:
        return general
    return lambda tensors, store: step.attend(tensors, store) or general(tensors, store)


def _quicken_packed(problem: Problem, general: Plan) -> Plan:
    """When each sequence has at most one token, the step is an ordinary one over their pages."""
    variant, longest = problem.variant, problem.variant.max_seqlen_q
    step = _Step(replace(problem, q_len=1, variant=variant._replace(max_seqlen_q=0)))
    if not step.sees_all or variant.return_lse or problem.store.page_table is None or longest < 1:
        return general

    def attend(tensors: Tensors, store: Store) -> Result | None:
        counts, items, table, lengths = store.counts, store.items, store.page_table, store.lengths
        if counts is None or items is None or table is None or lengths is None:
            return None
        if store.token_starts is None or store.starts is not None:
            return None
        if set(counts.tolist()) - {0} != {1}:
            return None
        live = counts.nonzero()[:, 0]
        rows, tokens = items[live].long(), store.token_starts[live].long()
        if not 0 <= rows.min() <= rows.max() < table.shape[0]:
            return None
        own = Store(*store[: len(HELD)])._replace(
            lengths=lengths[live],
            page_table=table[rows],
            centres=None if store.centres is None else store.centres[rows],
        )
        q = tensors.q
        if (found := step.attend(tensors._replace(q=q[:, :, tokens].transpose(0, 2)), own)) is None:
            return None
        out = q.new_empty_strided(*output_layout(q, found[0].shape[3])).zero_()
        return out.index_copy_(2, tokens, found[0].transpose(0, 2)), None

    return lambda tensors, store: attend(tensors, store) or general(tensors, store)


class _Step:
    def __init__(self, problem: Problem) -> None:
        self._variant, self._reading, self._scale = problem.variant, problem.reading, problem.scale
        reading, right = problem.reading, problem.variant.right
        unbounded = problem.variant._replace(right=None, scale=None, return_lse=False)
        self.sees_all = unbounded == Variant() and not problem.tensors.has_options
        self.sees_all &= right is None or right >= problem.q_len - 1
        is_stored_whole = reading.k_format is reading.v_format is None
        self.is_dense = is_stored_whole and problem.store.page_table is None
        # A page's queries and sums must be small beside it.
        k, v, rows = *problem.tensors.qkv[1:], problem.heads // problem.kv_heads * problem.q_len
        self._suits_pools = is_stored_whole and self.sees_all and 2 * rows <= k.shape[2]
        self._suits_pools &= (
            k.dtype == wide_dtype(k.dtype) and k.is_contiguous() and v.is_contiguous()
        )

    def attend(self, tensors: Tensors, store: Store) -> Result | None:
        q, outs, lses = tensors.q, [], []
        if (lengths := self._sound_lengths(store, q.shape[0])) is None:
            return None
        if store.page_table is not None and self._suits_pools:
            found = pools.attend(*tensors.qkv, store.page_table, lengths, self._scale)
            if found is not None:
                lse = found[1].logsumexp(3) if self._variant.return_lse else None
                return self._laid_out(found[0], q), lse
        attend = self._attend_dense if self.is_dense else self._attend_in_chunks
        for items, length in self._runs(lengths, tensors.k):
            if (found := attend(tensors, store, items, length)) is None:
                return None
            outs.append(found[0])
            lses.append(found[1])
        out = self._laid_out(outs[0] if len(outs) == 1 else torch.cat(outs), q)
        return out, torch.cat(lses).contiguous() if self._variant.return_lse else None

    def _laid_out(self, out: Tensor, q: Tensor) -> Tensor:
        shape, strides = output_layout(q, self._reading.v_dim)
        if out.dtype != q.dtype or (out.stride() != strides and shape[2] > 1):
            return q.new_empty_strided(shape, strides).copy_(out)
        return out if out.stride() == strides else out.contiguous().as_strided(shape, strides)

    def _sound_lengths(self, store: Store, batch: int) -> list[int] | None:
        reading = self._reading
        if store.overflowed is not None and any(store.overflowed.tolist()):
            return None
        if store.lengths is None:
            return [reading.capacity] * batch
        held = store.lengths.tolist()
        least, most = max(reading.least_length, 1 - reading.added), reading.capacity - reading.added
        return (
            [x + reading.added for x in held] if least <= min(held) <= max(held) <= most else None
        )

    def _runs(self, lengths: list[int], k: Tensor) -> Iterator[tuple[slice, int]]:
        """Neighbours of one length, and so few that their chunks have enough tokens."""
        fitting = max(_budget() // (k.shape[1] * self._reading.dim * FEWEST_TOKENS), 1)
        first = 0
        for length, run in itertools.groupby(lengths):
            whole = slice(first, first := first + len(list(run)))
            for items in [whole] if self.is_dense else formula.split_rows(whole, fitting):
                yield items, length

    def _attend_dense(
        self, tensors: Tensors, store: Store, items: slice, length: int
    ) -> tuple[Tensor, Tensor] | None:
        q, k, v = tensors.qkv
        if not items.stop - items.start == q.shape[0] == k.shape[0]:
            q, k, v = q[items], k[items], v[items]
        out, lse = cpu.fused(q, k.narrow(2, 0, length), v.narrow(2, 0, length), self._scale)
        return (out, lse) if cpu.doubtful_rows(lse) is None else None

    def _attend_in_chunks(
        self, tensors: Tensors, store: Store, items: slice, length: int
    ) -> tuple[Tensor, Tensor] | None:
        q, reading = tensors.q[items], self._reading
        rows, rules, keys = slice(0, q.shape[2]), None, slice(0, length)
        if not self.sees_all:
            sized = q.new_empty(0, 0, length, 0)  # rules read no more of `k` than its length
            own = with_options(tensors, items, q, sized, tensors.v, lambda x: x[items])
            rules = make_rules(own, self._variant)
            keys = rules.reach(rows)
        if (span := self._span(tensors.k, store, items, keys)) is None:
            return None
        k, v = store.sides(tensors.k, tensors.v)
        folded = q.to(wide_dtype(q.dtype)).reshape(len(q) * k.data.shape[1], -1, q.shape[3])
        with without_autocast(q):
            products = Chunks(
                k, reading.k_format, reading.dim, span, q.dtype, store.centres
            ).products(folded)
            by_head = products.view(*q.shape[:3], -1)
            if rules is not None:
                weights, lse = formula.probabilities(by_head, rules, rows, span.tokens)
            else:
                weights = by_head.mul_(self._scale).softmax(3)
                lse = by_head.logsumexp(3) if self._variant.return_lse else by_head
            values = Chunks(v, reading.v_format, reading.v_dim, span, q.dtype)
            out = values.weighted_sum(weights.reshape(products.shape))
        if not math.isfinite(products.sum().item() + out.sum().item()):
            return None
        return out.view(*q.shape[:3], -1), lse

    def _span(self, k: Tensor, store: Store, items: slice, keys: slice) -> Span | None:
        """None if it is empty, or if one of the sequences' pages does not exist."""
        if keys.start >= keys.stop:
            return None
        planes, pages, page = (items.stop - items.start) * k.shape[1], None, 1
        if store.page_table is not None:
            page = k.shape[2]
            live = store.page_table[items, : -(-keys.stop // page)].long()
            least, most = live.aminmax()
            if least.item() < 0 or most.item() >= len(k):
                return None
            pages = live[:, keys.start // page :]
        tokens = slice(keys.start // page * page, keys.stop)
        # Equal chunks, since a small last one costs as many operations as any other.
        count = max(round(planes * self._reading.dim * (tokens.stop - tokens.start) / _budget()), 1)
        return Span(items, tokens, -(-(tokens.stop - tokens.start) // (count * page)) * page, pages)


def _budget() -> int:
    return ENTRIES_PER_THREAD * torch.get_num_threads()
