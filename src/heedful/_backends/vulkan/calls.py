"""Whole calls: over tensors, which are uploaded each time, and over a pool, which is not."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from heedful._backends.base import Result
from heedful._backends.torch import packed
from heedful._backends.vulkan import configs
from heedful._backends.vulkan.adapters import chosen, current_adapter
from heedful._backends.vulkan.attention import Attention, needs_extras
from heedful._backends.vulkan.device import Device, open_device
from heedful._backends.vulkan.pieces import whole_call
from heedful._backends.vulkan.pool import Pool
from heedful._backends.vulkan.rows import encode, layout_of, own_layout
from heedful._backends.vulkan.shaders import Layouts, RowLayout
from heedful._backends.vulkan.slabs import Slab, divide
from heedful._backends.vulkan.work import Work
from heedful._cache.centres import EXACT_KEYS, entries
from heedful._cache.store import gather, live_spans, mark_faults
from heedful._spec.kv_source import Reading, Rows, Store
from heedful._spec.options import Tensors
from heedful._spec.problem import Problem, lse_shape, output_layout

# New keys and values, with each row's first slot for them and how many it takes.
Write = tuple[Tensor, Tensor, Sequence[int], Sequence[int]]


class Call:
    """Serves one signature, on whichever adapter and storage each call finds.

    With `weights`, the results are the attention weights in place of the output.
    """

    def __init__(self, problem: Problem, weights: bool = False) -> None:
        self._reading, self._weights = problem.reading, weights
        cache = problem.cache and (Store._make(_shapes_alone(problem.store)), problem.reading)
        tensors = Tensors._make(_shapes_alone(problem.tensors))
        self._problem = replace(problem, tensors=tensors, cache=cache)
        self._layout = output_layout(problem.tensors.q, problem.v_dim)
        self._attentions: dict[tuple[Device, str, tuple[RowLayout, RowLayout]], Attention] = {}

    def __call__(self, tensors: Tensors, store: Store | None = None) -> Result:
        out, lse = self._allocate(tensors.q)
        for one, own_out, own_lse, _ in packed.batches(tensors, self._problem.variant, out, lse):
            self._attend_uploaded(one, store or Store(), own_out, own_lse)
        if store is not None:
            mark_faults(tensors.q, tensors.k, store, self._reading_for(tensors, store), out, lse)
        return out, lse

    def over_pool(
        self, pool: Pool, tensors: Tensors, centres: Tensor | None, lengths: Sequence[int],
        counts: Sequence[int] | None, starts: Sequence[int] | None, write: Write | None,
    ) -> Result:  # fmt: skip
        """A write shares the attention's submission, and happens only if the call can be served."""
        problem, (out, lse) = self._problem, self._allocate(tensors.q)
        whole = whole_call(
            tensors, problem.variant, problem.kv_heads, out, lse, lengths, counts, starts
        )._replace(centres=centres)
        with pool.device.lock:
            attention, work = self._attention(pool.device, pool.layouts), Work(pool.device)
            shares = [
                attention.pieces(whole.share_of(slab) if len(pool.slabs) > 1 else whole)
                for slab in pool.slabs
            ]
            if write is not None:
                pool.write(work, centres, *write)
            for slab, pieces in zip(pool.slabs, shares, strict=True):
                for piece in pieces:
                    attention.run(work, slab, piece)
        return out, lse

    def _attend_uploaded(
        self, tensors: Tensors, store: Store, out: Tensor, lse: Tensor | None
    ) -> None:
        device, reading = open_device(current_adapter()), self._reading_for(tensors, store)
        starts, lengths, counts = live_spans(tensors.q, store, reading)
        whole = whole_call(
            tensors, self._problem.variant, self._problem.kv_heads, out, lse, lengths.tolist(),
            counts.tolist(), None,
        )  # fmt: skip
        if store.centres is not None:  # the keys are uploaded from their starts on
            slots = starts[:, None] + torch.arange(EXACT_KEYS + 1, device="cpu")
            whole = whole._replace(centres=entries(store.centres, slots))
        sides, longest = store.sides(tensors.k, tensors.v), max(whole.longest, 1)
        layouts = (
            layout_of(chosen.storage, sides[0], reading.dim, reading.k_format),
            layout_of(chosen.storage, sides[1], reading.v_dim, reading.v_format),
        )
        in_place = all(x is None for x in (store.page_table, store.items, store.starts))

        def live_rows(rows: Rows, items: slice, heads: slice) -> Rows:
            if not in_place:
                slots = starts[items, None] + torch.arange(longest, device="cpu")
                sequences = torch.arange(items.start, items.stop, device="cpu")
                rows = gather(rows, store, sequences, slots.clamp(max=reading.capacity - 1))
                items = slice(None)
            return Rows._make(None if x is None else x[items, heads, :longest] for x in rows)

        with device.lock:
            attention = self._attention(device, layouts)
            for share in divide(layouts, len(lengths), whole.kv_heads, longest, device.limits):
                slab = Slab(device, layouts, longest, *share)
                for plane, rows, (name, _) in zip(slab.planes, sides, reading.sides, strict=True):
                    plane.upload(encode(live_rows(rows, *share), name, plane.layout))
                for piece in attention.pieces(whole.share_of(slab)):
                    attention.run(Work(device), slab, piece)

    def _reading_for(self, tensors: Tensors, store: Store) -> Reading:
        if store.page_table is None:
            return self._reading._replace(capacity=tensors.k.shape[2])
        return self._reading

    def _attention(self, device: Device, stored: tuple[RowLayout, RowLayout]) -> Attention:
        key = device, chosen.storage, stored
        if (found := self._attentions.get(key)) is None:
            problem, reading = self._problem, self._reading
            layouts = Layouts(own_layout(chosen.storage, problem.dtype, problem.dim, None), *stored)
            config = (
                configs.Weights() if self._weights else configs.choose(problem, layouts, device)
            )
            found = self._attentions[key] = Attention(
                device, layouts, config, problem.variant, problem.scale, problem.variant.invariant,
                reading.splits, needs_extras(problem), problem.store.centres is not None,
            )  # fmt: skip
        return found

    def _allocate(self, q: Tensor) -> Result:
        lse = None
        if self._problem.variant.return_lse:
            lse = q.new_empty(lse_shape(q), dtype=torch.float32)
        if self._weights:
            return q.new_zeros(*q.shape[:3], self._problem.k_len), lse
        return q.new_empty_strided(*self._layout), lse


def _shapes_alone(record: Iterable[Tensor | None]) -> list[Tensor | None]:
    meta = functools.partial(torch.empty_strided, device="meta")
    return [None if x is None else meta(x.shape, x.stride(), dtype=x.dtype) for x in record]
