"""Decode cases, and each contender's way to hold their keys and attend to them."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from heedful._api.functions import cached_attention, explain
from heedful._api.kv_cache import KVCache
from heedful._dispatch.choice import use_backend
from heedful._dispatch.scope import forced
from heedful._tools.bench.cases import Case, Sizes
from heedful._tools.bench.contenders import backend_of, find_contender, within
from heedful.compat.fbgemm import gqa_attn_splitk

FBGEMM = "FBGEMM's int4"


@dataclass(frozen=True)
class DecodeCase(Sizes):
    quant: str | None = None
    page_size: int | None = None
    tokens: int = 1
    capacity: int | None = None
    first_length: int | None = None  # of the first row, if it is longer than the others
    decoding: ClassVar[bool] = True
    backward: ClassVar[bool] = False

    @property
    def q_len(self) -> int:
        return self.tokens

    @property
    def flops(self) -> int:
        hidden = self.batch * self.tokens * (self.tokens - 1) // 2
        return 4 * self.heads * self.dim * (self.tokens * sum(self.lengths) - hidden)

    @property
    def variant(self) -> str:
        names = (
            self.quant,
            self.first_length and f"one row of {self.first_length}",
            self.page_size and f"pages of {self.page_size}",
            self.tokens > 1 and f"{self.tokens} query tokens",
            self.capacity and f"capacity {self.capacity}",
        )
        return ", ".join(name for name in names if name) or "plain"

    @property
    def lengths(self) -> list[int]:
        return [self.first_length or self.length] + [self.length] * (self.batch - 1)

    def reduced(self) -> "DecodeCase":
        return replace(self, batch=max(self.batch // 32, 1))

    def plain(self) -> "DecodeCase":
        """One query token over as many keys, in full, dense and equal rows."""
        mean = sum(self.lengths) // self.batch
        return DecodeCase(self.batch, self.heads, self.kv_heads, mean, self.dim)

    def inputs(self, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        q = torch.randn(self.batch, self.heads, self.tokens, self.dim, device=device, dtype=dtype)
        rows = 1 if self.first_length else self.batch  # padding them all would fill a small GPU
        k, v = (
            q.new_empty(rows, self.kv_heads, self.lengths[0], self.dim).normal_() for _ in range(2)
        )
        return q, k.expand(self.batch, -1, -1, -1), v.expand(self.batch, -1, -1, -1)


class Held(NamedTuple):
    """One copy of a case's keys and values, in a contender's own form."""

    attend: Callable[[], Tensor]
    values: Callable[[], tuple[Tensor, Tensor]]  # what that form stands for
    bytes_read: int
    bytes_held: int
    backend: str = ""


def scatter_pages(cache: KVCache) -> None:
    """An empty cache then hands out its pages as in a server that has run for a while."""
    if (pool := cache._calls.contents.pages) is not None:
        pool.free.copy_(torch.randperm(len(pool.free)))


def _heedful(case: DecodeCase, q: Tensor, k: Tensor, v: Tensor) -> Held:
    if case.quant == FBGEMM:
        return _fbgemm_rows(case, q, k, v)
    page, capacity = case.page_size, case.capacity or case.lengths[0]
    pages = page and sum(-(-length // page) for length in case.lengths)
    device = "vulkan" if forced.backend == "vulkan" and q.is_cpu else q.device
    cache = KVCache(
        case.batch, case.kv_heads, capacity, case.dim,
        dtype=q.dtype, device=device, quant=case.quant, page_size=page, pages=pages,
    )  # fmt: skip
    scatter_pages(cache)
    cache.append(k, v, case.lengths)
    centres = cache._calls.contents.store.centres
    slots = pages * page if pages and page else case.batch * capacity
    return Held(
        functools.partial(cached_attention, q, cache),
        cache.dequantize if case.quant else lambda: (k, v),
        (cache.nbytes - (0 if centres is None else centres.nbytes)) // slots * sum(case.lengths),
        cache.nbytes,
        explain(q, cache).backend,
    )


def _fbgemm_rows(case: DecodeCase, q: Tensor, k: Tensor, v: Tensor) -> Held:
    """Rows of one group, each with the same scale and shift."""
    scale, shift = 0.375, -2.8125
    header = torch.tensor([scale, shift], dtype=torch.float16, device=q.device).view(torch.uint8)

    def codes(x: Tensor) -> Tensor:
        return ((x - shift) / scale).round().clamp(0, 15)

    def rows(x: Tensor) -> Tensor:
        nibbles = codes(x).to(torch.uint8).transpose(1, 2)
        pairs = nibbles[..., ::2] | nibbles[..., 1::2] << 4
        return torch.cat([header.expand(*pairs.shape[:3], -1), pairs], 3)

    caches = rows(k), rows(v)
    positions = torch.full((case.batch,), case.length - 1, dtype=torch.int32, device=q.device)
    splits = min(max(512 // case.batch, 1), 8)
    call = functools.partial(
        gqa_attn_splitk, q.transpose(1, 2), *caches, positions, case.dim**-0.5, splits
    )
    size = 2 * caches[0].nbytes
    return Held(
        lambda: call()[0].transpose(1, 2),
        lambda: (codes(k) * scale + shift, codes(v) * scale + shift),
        size,
        size,
        explain(q, k, v).backend,
    )


def case_for(provider: str, case: DecodeCase) -> DecodeCase:
    """Only we have these caches, so the others get the plain case. `plain` is ours on that."""
    return case if provider == "heedful" or backend_of(provider) else case.plain()


def hold(provider: str, case: DecodeCase, q: Tensor, k: Tensor, v: Tensor) -> Held:
    if provider in ("heedful", "plain"):
        return _heedful(case, q, k, v)
    if backend := backend_of(provider):
        forcing = functools.partial(use_backend, backend)
        with forcing():
            held = _heedful(case, q, k, v)
        return held._replace(attend=within(forcing, held.attend))
    own, size = (k.clone(), v.clone()), k.nbytes + v.nbytes
    alike = Case(case.batch, case.heads, case.kv_heads, case.length, case.dim, decoding=True)
    return Held(find_contender(provider)(alike, q, *own), lambda: own, size, size)
