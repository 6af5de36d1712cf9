"""A cache's keys or values on the CPU, widened a chunk at a time into one small buffer.

The buffer stays in the core's cache, so memory is read once. Where a row has one scale and nothing
is rounded after it, the chunks hold bare codes and the scale is applied to scores or weights.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from heedful._cache.centres import EXACT_KEYS
from heedful._cache.formats import FORMATS, pairs_of
from heedful._spec.kv_source import Rows
from heedful._spec.problem import wide_dtype

SERVED_FORMATS = (None, "fp8", "int8", "int4", "int4-keys")


class Span(NamedTuple):
    """Some sequences' tokens. A plane is one KV head of one of them."""

    items: slice
    tokens: slice  # starts with a page
    chunk: int  # tokens, in whole pages
    pages: Tensor | None  # [items, pages]: those that hold the tokens


class Chunks:
    def __init__(
        self, rows: Rows, name: str | None, dim: int, span: Span, dtype: torch.dtype,
        centres: Tensor | None = None,
    ) -> None:  # fmt: skip
        self._data, self._dim, self._span, self._dtype = rows.data, dim, span, dtype
        self._form = None if name is None else FORMATS[name]
        self._wide, self._length = wide_dtype(dtype), span.tokens.stop - span.tokens.start
        self._buffers: dict[str, Tensor] = {}
        self._scale = self._shift = self._signs = self._centres = None
        self._is_bare = False
        if self._form is None:
            return
        held = Rows(rows.data, *(None if x is None else self._whole(x) for x in rows[1:]))
        groups = rows.data.shape[3] * self._form.per_word // (self._form.group or 1)
        scale, shift = (x[..., :groups].to(self._wide) for x in pairs_of(held, self._form))
        if centres is not None:
            self._signs, self._centres = scale[..., 0] < 0, centres[span.items].flatten(0, 1)
        self._is_bare = dtype == self._wide and scale.shape[2] == 1
        if self._form.code == "fp8":
            scale = scale * 256  # see `_codes`
        elif self._form.code == "int4" and self._is_bare:
            scale, shift = scale / 2, torch.add(shift, scale, alpha=7.5)
        self._scale, self._shift = scale, shift if self._form.code != "fp8" or shift.any() else None

    def products(self, q: Tensor) -> Tensor:
        """Of `[planes, rows, dim]` with every key."""
        products = torch.cat([torch.bmm(q, x.mT) for x in self._widened()], 2)
        if self._is_bare and self._scale is not None:
            products *= self._scale.mT
            if self._shift is not None:
                products += q.sum(2, keepdim=True) * self._shift.mT
        if self._centres is not None and self._signs is not None and self._dtype == self._wide:
            moved, signs = torch.bmm(q, self._centres.mT), self._signs[:, None]
            first = min(self._span.tokens.start, EXACT_KEYS)
            exact = min(EXACT_KEYS - first, self._length)
            products[..., :exact] += moved[..., first : first + exact] * signs[..., :exact]
            if (later := signs[..., exact:].view(torch.uint8)).numel() and later.max():
                products[..., exact:] += moved[..., -1:] * later.to(self._wide)
        return products

    def weighted_sum(self, weights: Tensor) -> Tensor:
        """Of every value, by `[planes, rows, tokens]`."""
        sums = weights.new_zeros(*weights.shape[:2], self._dim)
        if self._is_bare and self._scale is not None:
            if self._shift is not None:
                sums += (weights * self._shift.mT).sum(2, keepdim=True)
            weights = weights * self._scale.mT
        for share, values in zip(weights.split(self._span.chunk, 2), self._widened(), strict=True):
            sums += torch.bmm(share, values)
        return sums

    def _widened(self) -> Iterator[Tensor]:
        """Each is `[planes, tokens, dim]`, and is overwritten by the next."""
        starts = range(0, self._length, self._span.chunk)
        for start, x in zip(starts, self._stored(self._data, self._span.chunk), strict=True):
            if self._form is None:
                yield x if x.dtype == self._wide else self._copy("wide", x, self._wide)
                continue
            x = self._copy("wide", self._codes(x), self._wide)
            if not self._is_bare:
                self._dequantize_(x, slice(start, start + x.shape[1]))
            yield x if x.shape[2] == self._dim else x[..., : self._dim]

    def _codes(self, words: Tensor) -> Tensor:
        assert self._form is not None
        if self._form.code == "int8":
            return words.view(torch.int8)
        if self._form.code == "fp8":
            # As float16, a 256th of the value. PyTorch's own conversion is ten times slower.
            halves = self._copy("codes", words.view(torch.int8), torch.int16)
            return halves.mul_(128).bitwise_and_(~0x4000).view(torch.float16)
        pairs = self._copy("codes", words.view(torch.uint8), torch.int16)
        codes = pairs.bitwise_or_(pairs * 16).bitwise_and_(0x0F0F).view(torch.int8)
        # Bare codes are centred, or their sum would have to cancel against that of the shifts.
        return codes.add_(codes).sub_(15) if self._is_bare else codes

    def _dequantize_(self, x: Tensor, part: slice) -> None:
        """With the roundings of `formats.dequantize` and `centres.restore_keys`."""
        assert self._scale is not None
        groups = x.view(*x.shape[:2], self._scale.shape[2], -1)
        groups.mul_(self._scale[:, part, :, None])
        if self._shift is not None:
            groups.add_(self._shift[:, part, :, None])
        if self._dtype == self._wide:
            return
        x.copy_(self._copy("narrow", x, self._dtype))
        if self._centres is None or self._signs is None or not self._signs[:, part].any():
            return
        signs, centres = self._signs[:, part, None].to(self._wide), self._centres.to(self._wide)
        first = min(self._span.tokens.start + part.start, EXACT_KEYS)
        exact = min(EXACT_KEYS - first, x.shape[1])
        x[:, :exact, : self._dim].addcmul_(signs[:, :exact], centres[:, first : first + exact])
        signs[:, :exact] = 0
        x[..., : self._dim].baddbmm_(signs, centres[:, -1:])
        x.copy_(self._copy("narrow", x, self._dtype))

    def _copy(self, name: str, x: Tensor, dtype: torch.dtype) -> Tensor:
        return self._buffer(name, x.shape, dtype).copy_(x)

    def _buffer(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Only the last chunk has another shape, and it is smaller."""
        if (held := self._buffers.get(name)) is None:
            held = self._buffers[name] = self._data.new_empty(shape, dtype=dtype)
        return (
            held if held.shape == shape else held.view(-1)[: torch.Size(shape).numel()].view(shape)
        )

    def _whole(self, x: Tensor) -> Tensor:
        (whole,) = self._stored(x, None)
        return whole

    def _stored(self, x: Tensor, chunk: int | None) -> Iterator[Tensor]:
        """The span's part of a stored tensor, as `[planes, tokens, ...]`, in chunks or whole."""
        items, tokens, _, pages = self._span
        if pages is None:
            yield from x[items, :, tokens].flatten(0, 1).split(chunk or self._length, 1)
            return
        heads, page_size, left = x.shape[1], x.shape[2], self._length
        at_once = chunk // page_size if chunk else pages.shape[1]
        by_head = torch.add(
            torch.arange(heads, device=x.device)[:, None], pages[:, None], alpha=heads
        )
        blocks = x.flatten(0, 1) if x.is_contiguous() else None
        for some, numbers in zip(pages.split(at_once, 1), by_head.split(at_once, 2), strict=True):
            if blocks is None:
                found = x[some].transpose(1, 2)
            else:
                shape = (numbers.numel(), *x.shape[2:])
                room = self._buffer("pages", shape, x.dtype) if chunk else None
                found = torch.index_select(blocks, 0, numbers.flatten(), out=room)
            found = found.reshape(pages.shape[0] * heads, -1, *x.shape[3:])
            yield found if found.shape[1] <= left else found[:, :left]
            left -= found.shape[1]
