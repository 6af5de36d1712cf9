"""Latent attention, whose value is the front of its key, and top-k attention."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

import heedful
from heedful._spec.reference import reference
from heedful._tools.bench import peers
from heedful._tools.bench.contenders import Call
from heedful._tools.bench.decode import scatter_pages
from heedful._tools.bench.everyday import EverydayCase
from heedful._tools.bench.sections import Section, Target, with_passes
from heedful._tools.bench.serving import scattered_table
from heedful._tools.bench.workloads import (
    CHECKED_SEQUENCES,
    Trial,
    Workload,
    no_such_call,
    sample_of,
    spread,
    tokens_first,
)

VALUE_DIM = 512  # of a latent vector
PAGE_SIZE = 64


@dataclass(frozen=True)
class LatentCase(Workload):
    """One query token over scattered pages."""

    quant: str | None = None

    @property
    def decoding(self) -> bool:
        return True

    @property
    def q_len(self) -> int:
        return 1

    @property
    def variant(self) -> str:
        return f"latent, {self.quant}" if self.quant else "latent"

    def reduced(self) -> Self:
        return replace(self, batch=max(self.batch // 32, 1), length=self.length // 8)

    def plain(self) -> "LatentCase":
        return replace(self, quant=None)

    def trial(self, device: torch.device, dtype: torch.dtype) -> Trial:
        q = tokens_first(self.batch, self.heads, 1, self.dim, device, dtype)
        table = scattered_table([self.length] * self.batch, PAGE_SIZE, device)
        lengths = table.new_full((self.batch,), self.length)
        pool = q.new_empty(table.numel(), PAGE_SIZE, 1, self.dim).normal_()
        items, pages = spread(self.batch, CHECKED_SEQUENCES, device), pool.transpose(1, 2)

        def unpaged(rows: Tensor) -> Tensor:
            return pool[rows].flatten(1, 2).transpose(1, 2)[:, :, : self.length]

        cache = heedful.KVCache.wrap(pages, pages[..., :VALUE_DIM], lengths, table)
        if self.quant:
            cache = heedful.KVCache(
                self.batch, 1, self.length, self.dim, value_dim=VALUE_DIM, latent=True,
                dtype=dtype, device=device, quant=self.quant, page_size=PAGE_SIZE,
            )  # fmt: skip
            scatter_pages(cache)
            cache.append(unpaged(table))

        def call_of(provider: str) -> Call:
            if provider == "heedful":
                return functools.partial(heedful.cached_attention, q, cache)
            if provider != "flashmla" or self.quant:
                raise no_such_call(provider, "this latent cache")
            step = peers.latent_step(q.transpose(1, 2), pool, table, lengths, VALUE_DIM)
            return lambda: step().transpose(1, 2)

        def expected(_: Sequence[Tensor], precision: torch.dtype) -> Tensor:
            """The heads count as rows, so that the keys are not repeated for each."""
            k = cache.dequantize()[0][items] if self.quant else unpaged(table[items])
            out = reference(q[items].transpose(1, 2), k, k[..., :VALUE_DIM], dtype=precision)[0]
            return out.transpose(1, 2)

        flops = 2 * self.batch * self.heads * self.length * (self.dim + VALUE_DIM)
        work = flops, cache.nbytes if self.quant else pool.nbytes
        return Trial(
            [q], call_of, (items,), expected, lambda: heedful.explain(q, cache).backend, *work
        )


@dataclass(frozen=True)
class TopKCase(Workload):
    """Each query has its own random choice of keys, which the heads of a group share.

    Single keys are latent, and come from anywhere. Blocks are ordinary, and come from the past.
    """

    queries: int = 0
    chosen: int = 0  # keys or blocks
    block: int = 1
    alike: int = 1  # so many neighbouring queries choose the same

    @property
    def q_len(self) -> int:
        return self.queries

    @property
    def variant(self) -> str:
        name = f"top {self.chosen}" + f" blocks of {self.block}" * (self.block > 1)
        return name + f", shared by {self.alike}" * (self.alike > 1)

    def reduced(self) -> Self:
        queries = self.queries // 128
        length = queries if self.block > 1 else self.length // 16
        return replace(self, queries=queries, length=length, chosen=max(self.chosen // 32, 1))

    def plain(self) -> Workload:
        sizes = (self.batch, self.heads, self.kv_heads, self.length, self.dim)
        return EverydayCase(*sizes, causal=True, passes=self.passes) if self.block > 1 else self

    def trial(self, device: torch.device, dtype: torch.dtype) -> Trial:
        is_latent, indices = self.block == 1, self._choose(device)
        q = tokens_first(1, self.heads, self.queries, self.dim, device, dtype)
        draw = functools.partial(
            tokens_first, 1, self.kv_heads, self.length, self.dim, device, dtype
        )
        leaves = [q, draw()] if is_latent else [q, draw(), draw()]
        options: dict[str, Any] = {"indices": indices, "index_block": self.block}
        options["causal"] = not is_latent

        def qkv(own: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
            return own[0], own[1], own[1][..., :VALUE_DIM] if is_latent else own[2]

        def call_of(provider: str) -> Call:
            if provider == "heedful":
                return lambda: heedful.attention(*qkv(leaves), **options)
            if provider != "flashmla" or not is_latent or self.backward:
                raise no_such_call(provider, "this top-k call")
            by_token = [x[0].transpose(0, 1) for x in (*leaves, indices)]
            prefill = peers.top_k_prefill(by_token[0], by_token[1], by_token[2], VALUE_DIM)
            return lambda: prefill().transpose(0, 1)[None]

        _, rows, checked = sample_of(q)

        def expected(own: Sequence[Tensor], precision: torch.dtype) -> Tensor:
            """Each row is a sequence of its gathered keys, whose queries are a group's heads."""
            q, k, v = (x[0] for x in qkv(own))
            firsts = indices[0][:, rows, :, None].transpose(0, 1) * self.block
            keys = (firsts + torch.arange(self.block, device=device)).flatten(2)
            seen = (keys >= 0) & ((keys <= rows[:, None, None]) | is_latent)
            heads = torch.arange(self.kv_heads, device=device)[:, None]
            k, v = (x[heads, keys.clamp(0, self.length - 1)] for x in (k, v))
            grouped = q[:, rows].transpose(0, 1).unflatten(1, (self.kv_heads, -1))
            out = reference(grouped, k, v, dtype=precision, mask=seen[:, :, None])[0]
            return out.flatten(1, 2).transpose(0, 1)[None]

        v_dim = qkv(leaves)[2].shape[3]
        scores = int((indices >= 0).count_nonzero()) * self.block * self.heads // self.kv_heads
        traffic = sum(x.nbytes for x in leaves) + q.nbytes // self.dim * v_dim + indices.nbytes
        return Trial(
            leaves, call_of, checked, expected,
            lambda: heedful.explain(*qkv(leaves), **options).backend,
            2 * scores * (self.dim + v_dim), traffic,
        )  # fmt: skip

    def _choose(self, device: torch.device) -> Tensor:
        firsts = torch.arange(0, self.length, self.block, device=device)
        merits = torch.rand(1, self.queries, self.kv_heads, len(firsts), device=device)
        merits = merits[:, :: self.alike].repeat_interleave(self.alike, 1)[:, : self.queries]
        if self.block > 1:
            merits.masked_fill_(
                firsts > torch.arange(self.queries, device=device)[:, None, None], -1
            )
        best = merits.topk(self.chosen)
        return best.indices.masked_fill(best.values < 0, -1).int().transpose(1, 2)


_DECODE = [
    LatentCase(batch, heads, 1, length, 576)
    for batch, heads, length in ((128, 16, 4096), (128, 128, 4096), (1, 16, 32768), (32, 64, 8192))
]
_TOP_K = [
    TopKCase(1, heads, 1, 16384, dim, 4096, chosen)
    for heads, dim, chosen in ((128, 576, 2048), (64, 512, 512), (16, 576, 2048))
]
_BLOCKS = [TopKCase(1, 32, 2, 32768, 128, 32768, 64, block=64)]
_MLA, _PLAIN = ("flashmla",), ("plain",)
SECTIONS = [
    Section("latent decode", _DECODE, _MLA, (), [Target(_MLA, 1.05, 0.9)]),
    Section(
        "latent decode in 8 bits, against 16",
        [replace(_DECODE[0], quant=x) for x in ("fp8", "int8")],
        _PLAIN, _PLAIN, [Target(_PLAIN, least=1.5)],
    ),
    Section("top-k, forward", _TOP_K, _MLA, (), [Target(_MLA, 1.0, 0.85)]),
    Section(
        "top-k, backward", with_passes(_TOP_K[:1], "backward"), (), (), [Target((), tflops=220)]
    ),
    Section("blocks, against dense causal", _BLOCKS, _PLAIN, _PLAIN, [Target(_PLAIN, least=4)]),
    Section(
        "blocks, backward, against dense causal", with_passes(_BLOCKS, "backward"),
        _PLAIN, _PLAIN, [Target(_PLAIN, least=3)],
    ),
    Section(
        "blocks that neighbours share, against dense causal",
        [replace(_BLOCKS[0], alike=64)], _PLAIN, _PLAIN,
    ),
]  # fmt: skip
