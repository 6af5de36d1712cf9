"""Rows on the device, in buffers or 3-D textures that each fit one binding."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from heedful._backends.vulkan.device import Device, Limits
from heedful._backends.vulkan.shaders import Params, RowLayout, WriteParams
from heedful._backends.vulkan.work import PARAMS_BYTES, PLACES, bytes_of
from heedful._runtime.shapes import cdiv
from heedful._spec.errors import UnsupportedError

READ, WRITTEN = "read-only-storage", "storage"
# A shader's inputs, results and parts, and its queries, keys and values unless they are textures.
STORAGE_BUFFERS = {"buffer": 6, "texture": 3}


def fold_for(layout: RowLayout, capacity: int, limits: Limits) -> int:
    """A texture has a line for each row, or where that is too many, for each 2^fold rows."""
    if layout.storage == "buffer":
        return 0
    return (cdiv(capacity, limits.texture_size) - 1).bit_length()


def why_too_large(layout: RowLayout, capacity: int, limits: Limits) -> str | None:
    """For one head of one sequence."""
    fold = fold_for(layout, capacity, limits)
    if layout.storage == "texture" and layout.texels << fold > limits.texture_size:
        return f"exceed the adapter's 3-D textures of {limits.texture_size:,} texels a side"
    if _padded(capacity, fold) * layout.nbytes > limits.binding_bytes:
        return f"exceed the adapter's binding limit of {limits.binding_bytes:,} bytes"
    return None


def check_head(layout: RowLayout, capacity: int, limits: Limits) -> None:
    needed = STORAGE_BUFFERS[layout.storage]
    if needed > limits.storage_buffers:
        hint = ": use storage='texture'" * (STORAGE_BUFFERS["texture"] <= limits.storage_buffers)
        raise UnsupportedError(
            f"back end vulkan binds {needed} storage buffers to a shader, and the adapter allows "
            f"{limits.storage_buffers}{hint}"
        )
    if reason := why_too_large(layout, capacity, limits):
        raise UnsupportedError(
            f"back end vulkan cannot hold the {capacity:,} tokens of one head, which {reason}"
        )


def read_kind(layout: RowLayout) -> str:
    return "texture" if layout.storage == "texture" else READ


class Plane:
    """`[heads, capacity]` rows. In a texture, a head is a layer."""

    def __init__(self, device: Device, layout: RowLayout, heads: int, capacity: int) -> None:
        self.device, self.layout, self.heads = device, layout, heads
        self.fold = fold_for(layout, capacity, device.limits)
        self.capacity = _padded(capacity, self.fold)
        self.head_bytes = self.capacity * layout.nbytes
        self._is_texture = layout.storage == "texture"
        self._layer = layout.texels << self.fold, self.capacity >> self.fold
        self._lines = {"bytes_per_row": layout.nbytes << self.fold}
        if self._is_texture:
            self.memory = device.gpu.create_texture(
                size=(*self._layer, heads), dimension="3d", format=layout.texel_format,
                usage="TEXTURE_BINDING|STORAGE_BINDING|COPY_SRC|COPY_DST",
            )  # fmt: skip
            self.resource = self.memory.create_view()
        else:
            self.memory = self.resource = device.gpu.create_buffer(
                size=heads * self.head_bytes, usage="STORAGE|COPY_SRC|COPY_DST"
            )

    def upload(self, rows: Tensor) -> None:
        """`[..., tokens, a row's bytes]`, for every head."""
        if spare := self.capacity - rows.shape[-2]:
            rows = pad(rows, (0, 0, 0, spare))
        rows = rows.resolve_neg().contiguous()
        if self._is_texture:
            size = (*self._layer, self.heads)
            self.device.queue.write_texture(self._at(0), bytes_of(rows), self._lines, size)
        else:
            self.device.queue.write_buffer(self.memory, 0, bytes_of(rows))

    def download(self, head: int, tokens: int) -> Tensor:
        """`[tokens, a row's bytes]`."""
        if self._is_texture:
            size = self._layer[0], cdiv(tokens, 1 << self.fold), 1
            found = self.device.queue.read_texture(self._at(head), self._lines, size)
        else:
            size_bytes = tokens * self.layout.nbytes
            found = self.device.queue.read_buffer(self.memory, head * self.head_bytes, size_bytes)
        return torch.frombuffer(found, dtype=torch.uint8).view(-1, self.layout.nbytes)[:tokens]

    def copy(self, encoder: Any, head: int, source: "Plane", source_head: int, tokens: int) -> None:
        """The first tokens of a head, from another plane of the same layout and capacity."""
        if self._is_texture:
            size = self._layer[0], cdiv(tokens, 1 << self.fold), 1
            encoder.copy_texture_to_texture(source._at(source_head), self._at(head), size)
        else:
            encoder.copy_buffer_to_buffer(
                source.memory, source_head * self.head_bytes, self.memory, head * self.head_bytes,
                tokens * self.layout.nbytes,
            )  # fmt: skip

    def _at(self, head: int) -> dict[str, Any]:
        return {"texture": self.memory, "origin": (0, 0, head)}


class Slab:
    """The keys and values of some sequences, or of some KV heads of one."""

    def __init__(
        self, device: Device, layouts: tuple[RowLayout, RowLayout], capacity: int, items: slice,
        heads: slice,
    ) -> None:  # fmt: skip
        self.device, self.items, self.heads = device, items, heads
        self.kv_heads = heads.stop - heads.start
        self.seq_heads = (items.stop - items.start) * self.kv_heads
        self.planes = [Plane(device, x, self.seq_heads, capacity) for x in layouts]
        self.capacity, self.fold = self.planes[0].capacity, self.planes[0].fold
        written = (x.texel_format if x.storage == "texture" else WRITTEN for x in layouts)
        self.write_kinds = ("uniform", READ, "", *written)
        self._groups: dict[bool, tuple[tuple[int, Plane | None], Any]] = {}

    def for_writing(self) -> Any:
        return self._bindings(WriteParams, self.write_kinds, None)

    def for_reading(self, kinds: tuple[str, ...], queries: Plane | None) -> Any:
        """Queries that have no plane are among the inputs."""
        return self._bindings(Params, kinds, queries)

    def _bindings(self, params: type, kinds: tuple[str, ...], queries: Plane | None) -> Any:
        state = self.device.generation, queries
        made_for, group = self._groups.get(params is Params, (None, None))
        if made_for != state:
            shared = self.device.shared
            resources = [
                {"buffer": shared["inputs"], "offset": PLACES[params], "size": PARAMS_BYTES},
                shared["inputs"],
                shared["inputs"] if queries is None else queries.resource,
                *(x.resource for x in self.planes),
                shared["results"],
                shared["parts"],
            ]
            group = self.device.bind(kinds, resources[: len(kinds)])
            self._groups[params is Params] = state, group
        return group


def divide(
    layouts: tuple[RowLayout, RowLayout], batch: int, kv_heads: int, capacity: int, limits: Limits
) -> Iterator[tuple[slice, slice]]:
    """The sequences and heads of each slab."""
    # One token of each head must leave room in a piece for the rest of a step.
    most = limits.piece_bytes // 4 // sum(x.nbytes for x in layouts)
    for layout in layouts:
        check_head(layout, capacity, limits)
        head_bytes = _padded(capacity, fold_for(layout, capacity, limits)) * layout.nbytes
        most = min(most, limits.binding_bytes // head_bytes)
        if layout.storage == "texture":
            most = min(most, limits.texture_size)
    for items in ranges(batch, max(most // kv_heads, 1)):
        for heads in ranges(kv_heads, max(most, 1)):
            yield items, heads


def ranges(total: int, size: int) -> list[slice]:
    return [slice(first, min(first + size, total)) for first in range(0, total, size)]


def _padded(capacity: int, fold: int) -> int:
    """To whole lines of a texture, and whole vectors of four keys."""
    return capacity + -capacity % max(4, 1 << fold)
