"""A cache's keys and values, which stay on the device. Its lengths stay on the host."""

from array import array
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from heedful._backends.vulkan.device import Device
from heedful._backends.vulkan.rows import decode, encode, own_layout
from heedful._backends.vulkan.shaders import WriteParams
from heedful._backends.vulkan.slabs import Plane, Slab, divide, ranges
from heedful._backends.vulkan.work import Dispatch, Work
from heedful._cache.centres import take_keys
from heedful._cache.formats import quantize
from heedful._runtime.shapes import cdiv
from heedful._spec.kv_source import Reading, Rows

WRITE_THREADS = 64


class Pool:
    def __init__(
        self, device: Device, storage: str, batch: int, kv_heads: int, reading: Reading,
        dtype: torch.dtype,
    ) -> None:  # fmt: skip
        self.device, self.storage = device, storage
        self._kv_heads, self._reading, self._dtype = kv_heads, reading, dtype
        self._names = reading.k_format, reading.v_format
        keys, values = (own_layout(storage, dtype, dim, name) for name, dim in reading.sides)
        self.layouts = keys, values
        shares = list(divide(self.layouts, batch, kv_heads, reading.capacity, device.limits))
        with device.lock:
            self.slabs = [Slab(device, self.layouts, reading.capacity, *x) for x in shares]
            self._write = device.pipeline(
                "write", self.slabs[0].write_kinds, keys=keys, values=values, threads=WRITE_THREADS
            )

    def __deepcopy__(self, memo: object) -> "Pool":
        batch, capacity = self.slabs[-1].items.stop, self._reading.capacity
        copy = Pool(self.device, self.storage, batch, self._kv_heads, self._reading, self._dtype)
        copy.copy_rows(self, range(batch), [capacity] * batch)
        return copy

    @property
    def nbytes(self) -> int:
        return sum(x.heads * x.head_bytes for slab in self.slabs for x in slab.planes)

    def write(
        self, work: Work, centres: Tensor | None, k: Tensor, v: Tensor, firsts: Sequence[int],
        counts: Sequence[int],
    ) -> None:  # fmt: skip
        """Put each row's first `counts` tokens at `firsts`. The last write is left in `work`."""
        token_bytes, most = self.layouts[0].nbytes + self.layouts[1].nbytes, max(counts)
        for slab in self.slabs:
            at_once = max(1, self.device.limits.piece_bytes // 4 // (slab.seq_heads * token_bytes))
            places = list(zip(firsts[slab.items], counts[slab.items], strict=True))
            own = None if centres is None else centres[slab.items, slab.heads]
            for tokens in ranges(most, at_once):
                if work.dispatches:
                    work.submit()
                new = k, v
                if len(self.slabs) > 1 or tokens.stop - tokens.start < k.shape[2]:
                    new = k[slab.items, slab.heads, tokens], v[slab.items, slab.heads, tokens]
                skip = tokens.start
                table = [x for first, count in places for x in (first + skip, count - skip)]
                self._write_slab(work, slab, own, new, table)

    def read(self, lengths: Sequence[int], centres: Tensor | None) -> tuple[Tensor, Tensor]:
        """The keys and the values that it stands for, zero past the lengths."""
        shape = len(lengths), self._kv_heads, self._reading.capacity
        k, v = (torch.zeros(*shape, x.dim, dtype=self._dtype, device="cpu") for x in self.layouts)
        with self.device.lock:
            for item, length in enumerate(lengths):
                for head, (slab, at) in enumerate(self._places_of(item) if length else ()):
                    tables = None if centres is None else centres[item, head], None
                    sides = zip((k, v), slab.planes, self._names, tables, strict=True)
                    for target, plane, name, table in sides:
                        stored = plane.download(at, length)
                        target[item, head, :length] = decode(stored, name, plane.layout, table)
        return k, v

    def save_rows(self, rows: Sequence[int], lengths: Sequence[int]) -> Callable[[], None]:
        """Copy these rows' live tokens aside, and return what puts them back."""
        copies = [
            (plane, at, Plane(self.device, plane.layout, 1, self._reading.capacity), lengths[row])
            for row in rows
            for slab, at in (self._places_of(row) if lengths[row] else ())
            for plane in slab.planes
        ]

        def copy(back: bool = True) -> None:
            with self.device.lock:
                encoder = self.device.gpu.create_command_encoder()
                for plane, at, spare, length in copies:
                    if back:
                        plane.copy(encoder, at, spare, 0, length)
                    else:
                        spare.copy(encoder, 0, plane, at, length)
                self.device.queue.submit([encoder.finish()])

        copy(back=False)
        return copy

    def copy_rows(self, origin: "Pool", sources: Sequence[int], lengths: Sequence[int]) -> None:
        """Row `i` gets the live tokens of row `sources[i]` of `origin`, which may be this pool."""
        moves = [
            (self._places_of(target), source)
            for target, source in enumerate(sources)
            if lengths[source] and (origin is not self or source != target)
        ]
        if not moves:
            return
        device, places = self.device, {source: origin._places_of(source) for _, source in moves}
        with device.lock:
            encoder = device.gpu.create_command_encoder()
            for side, layout in enumerate(self.layouts):
                # Rows may swap, and wgpu copies nothing within one buffer, so they go by spares.
                spares = {x: Plane(device, layout, 1, self._reading.capacity) for x in places}
                for head in range(self._kv_heads):
                    for source, spare in spares.items():
                        slab, at = places[source][head]
                        spare.copy(encoder, 0, slab.planes[side], at, lengths[source])
                    for targets, source in moves:
                        slab, at = targets[head]
                        slab.planes[side].copy(encoder, at, spares[source], 0, lengths[source])
            device.queue.submit([encoder.finish()])

    def _places_of(self, item: int) -> list[tuple[Slab, int]]:
        """Where each head of a row lies."""
        return [
            (slab, (item - slab.items.start) * slab.kv_heads + head)
            for slab in self.slabs
            if slab.items.start <= item < slab.items.stop
            for head in range(slab.kv_heads)
        ]

    def _write_slab(
        self, work: Work, slab: Slab, centres: Tensor | None, new: tuple[Tensor, Tensor],
        table: list[int],
    ) -> None:  # fmt: skip
        if centres is None:
            keys = Rows(new[0])
        else:
            firsts, counts = torch.tensor(table, device="cpu").view(-1, 2).T
            counts = counts.clamp(max=new[0].shape[2])
            keys = take_keys(centres, new[0], firsts, counts, self._names[0])
        stored = keys, quantize(new[1], self._names[1])
        keys_at, values_at = (
            work.add_tensor(encode(rows, name, layout))
            for rows, name, layout in zip(stored, self._names, self.layouts, strict=True)
        )
        tokens, places_at = new[0].shape[2], work.add(array("i", table))
        sizes = slab.seq_heads, slab.kv_heads, tokens, slab.capacity, slab.fold
        work.set_params(WriteParams(*sizes, places_at, keys_at, values_at))
        texels = slab.seq_heads * tokens * max(self.layouts[0].texels, self.layouts[1].texels)
        grid = self.device.grid(cdiv(texels, WRITE_THREADS))
        work.dispatches.append(Dispatch(self._write, slab.for_writing, grid))
