"""One step of a serving engine: prompts, chunks and single tokens, packed, over scattered pages."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as pytorch_sdpa
from torch.nn.utils.rnn import pad_sequence

import heedful
from heedful._spec.reference import reference
from heedful._tools.bench import peers
from heedful._tools.bench.contenders import Call
from heedful._tools.bench.decode import scatter_pages
from heedful._tools.bench.sections import Section, Target
from heedful._tools.bench.workloads import (
    CHECKED_ROWS,
    CHECKED_SEQUENCES,
    Trial,
    Workload,
    no_such_call,
    spread,
)

Request = tuple[int, int]  # its new tokens, and all its keys, those tokens included


@dataclass(frozen=True)
class ServingCase(Workload):
    """The new tokens are in the cache already. `length` is the most keys of a request."""

    name: str = ""
    requests: tuple[Request, ...] = ()
    page_size: int | None = 16  # without pages there is one request, given to `attention`
    quant: str | None = None
    tree: bool = False
    invariant: bool = False

    @property
    def q_len(self) -> int:
        return max(new for new, _ in self.requests)

    @property
    def variant(self) -> str:
        names = (self.name, self.quant, self.tree and "tree", self.invariant and "invariant")
        return ", ".join(x for x in names if x)

    def reduced(self) -> Self:
        cut = [(max(new // 16, min(new, 32)), max(keys // 16, 64)) for new, keys in self.requests]
        return replace(self, heads=8, kv_heads=2, **_sizes(cut[:: -(-len(cut) // 8)]))

    def plain(self) -> "ServingCase":
        if self.tree or self.invariant:
            return replace(self, tree=False, invariant=False)
        return replace(self, quant=None, page_size=None) if self.batch == 1 else self

    def trial(self, device: torch.device, dtype: torch.dtype) -> Trial:
        counts, lengths = ([x[side] for x in self.requests] for side in (0, 1))
        starts = [0, *itertools.accumulate(counts)]
        as_ints = functools.partial(torch.tensor, device=device, dtype=torch.int32)
        cu_seqlens_q, seqlens_k = as_ints(starts), as_ints(lengths)
        q = torch.randn(starts[-1], self.heads, self.dim, device=device, dtype=dtype)
        table = scattered_table(lengths, page := self.page_size or self.length, device)
        pools = [q.new_empty(int(table.max()) + 1, page, self.kv_heads, self.dim) for _ in "kv"]
        k, v = (x.normal_().transpose(1, 2) for x in pools)

        def unpaged(x: Tensor, item: int) -> Tensor:
            return x[table[item]].transpose(0, 1).flatten(1, 2)[None, :, : lengths[item]]

        cache = heedful.KVCache.wrap(k, v, seqlens_k, table)
        if self.quant:
            cache = self._quantized(*(x[table].transpose(1, 2).flatten(2, 3) for x in (k, v)))
        options: dict[str, Any] = {"invariant": True} if self.invariant else {}
        if self.tree:
            options["tree"] = _binary_tree(self.q_len, device).repeat(self.batch, 1, 1)

        def queries(item: int) -> Tensor:
            return q[None, starts[item] : starts[item + 1]].transpose(1, 2)

        def visible(item: int) -> Tensor:
            count, length = self.requests[item]
            seen = torch.ones(count, length, dtype=torch.bool, device=device).tril(length - count)
            if self.tree:
                seen[:, length - count :] = options["tree"][item, :count, :count]
            return seen

        def call_of(provider: str) -> Call:
            if provider == "heedful" and self.page_size is None:
                dense = functools.partial(heedful.attention, queries(0), k, v, causal=True)
                return lambda: dense()[0].transpose(0, 1)
            if provider == "heedful":
                step = heedful.varlen_cached_attention
                return functools.partial(step, q, cache, cu_seqlens_q, self.q_len, **options)
            if provider == "sdpa" and not self.quant:
                calls = [
                    (queries(x), unpaged(k, x), unpaged(v, x), visible(x))
                    for x in range(self.batch)
                ]
                one = functools.partial(pytorch_sdpa, enable_gqa=True)
                return lambda: torch.cat([one(*x)[0].transpose(0, 1) for x in calls])
            if provider not in ("fa3", "fa4") or self.quant or self.tree:
                raise no_such_call(provider, "this serving step")
            paging = table, seqlens_k, cu_seqlens_q, (self.q_len, self.length)
            return peers.paged_step(provider, q, pools[0], pools[1], *paging)

        items = spread(self.batch, CHECKED_SEQUENCES, device).tolist()
        rows = {item: spread(counts[item], CHECKED_ROWS, device) for item in items}

        def expected(_: Sequence[Tensor], precision: torch.dtype) -> Tensor:
            stored, outs = cache.dequantize() if self.quant else None, []
            for item in items:
                live = [unpaged(x, item) for x in (k, v)]
                if stored is not None:
                    live = [x[item, None, :, : lengths[item]] for x in stored]
                given: dict[str, Any] = {"rows": rows[item], "mask": visible(item)}
                outs.append(reference(queries(item), *live, dtype=precision, **given)[0][0])
            return torch.cat(outs, 1).transpose(0, 1)

        def backend() -> str:
            if self.page_size is None:
                return heedful.explain(queries(0), k, v, causal=True).backend
            padded = q[:1, :, None].expand(self.batch, -1, self.q_len, -1)
            return heedful.explain(padded, cache, invariant=self.invariant).backend

        checked = (torch.cat([starts[item] + rows[item] for item in items]),)
        scores = sum(int(visible(item).count_nonzero()) for item in range(self.batch))
        stored_bytes = cache.nbytes if self.quant else 2 * k.nbytes
        work = 4 * self.heads * self.dim * scores, 2 * q.nbytes + stored_bytes
        return Trial([q], call_of, checked, expected, backend, *work)

    def _quantized(self, k: Tensor, v: Tensor) -> heedful.KVCache:
        cache = heedful.KVCache(
            self.batch, self.kv_heads, k.shape[2], self.dim,
            dtype=k.dtype, device=k.device, quant=self.quant, page_size=self.page_size,
        )  # fmt: skip
        scatter_pages(cache)
        cache.append(k, v, [keys for _, keys in self.requests])
        return cache


def scattered_table(lengths: Sequence[int], page_size: int, device: torch.device) -> Tensor:
    """A page table that uses every page of a pool once, in random order."""
    counts = [-(-length // page_size) for length in lengths]
    pages = torch.randperm(sum(counts), dtype=torch.int32).split(counts)
    return pad_sequence(list(pages), batch_first=True).to(device)


def _binary_tree(tokens: int, device: torch.device) -> Tensor:
    """Each token sees itself and its ancestors."""
    tree = torch.eye(tokens, dtype=torch.bool)
    for token in range(1, tokens):
        tree[token] |= tree[(token - 1) // 2]
    return tree.to(device)


def _sizes(requests: Sequence[Request]) -> dict[str, Any]:
    longest = max(keys for _, keys in requests)
    return {"batch": len(requests), "length": longest, "requests": tuple(requests)}


def _step(name: str, requests: Sequence[Request]) -> ServingCase:
    return ServingCase(heads=32, kv_heads=8, dim=128, name=name, **_sizes(requests))


_CHUNK = _step("one chunk", [(2048, 8192)])
_PROMPTS = _step("four prompts", [(4096, 4096)] * 4)
_STEPS = [
    _CHUNK,
    _PROMPTS,
    _step("mixed", [(1984, 6000), *((1, 1000 + 100 * n) for n in range(63))]),
    _step("speculative", [(8, 4096)] * 32),
    _step("short prompts", [(100 + 20 * n, 100 + 20 * n) for n in range(32)]),
    _step("ragged decode", [(1, 1000 + 100 * n) for n in range(64)]),
]
_OPTIONS = [
    replace(_step("32 drafted tokens", [(32, 4096)] * 8), tree=True),
    replace(_PROMPTS, invariant=True),
    replace(_step("decode", [(1, 4096)] * 32), invariant=True),
]
_FORMATS, _PLAIN = ("fp8", "int8", "int4"), ("plain",)
SECTIONS = [
    Section("serving steps", _STEPS, ("fa3",), targets=[Target(("fa3",), 1.05, 0.95)]),
    Section(
        "a chunk over pages of 16, against dense keys",
        [replace(_CHUNK, name="one chunk, paged"), *(replace(_CHUNK, quant=x) for x in _FORMATS)],
        _PLAIN, _PLAIN,
        [
            Target(_PLAIN, least=1 / 1.08, only="paged"),
            *(Target(_PLAIN, least=1 / 1.25, only=x) for x in _FORMATS),
        ],
    ),
    Section(
        "trees and invariance, against the same step without", _OPTIONS, _PLAIN, _PLAIN,
        [
            Target(_PLAIN, least=1 / cost, only=x)
            for x, cost in (("tree", 1.1), ("prompts", 1.1), ("decode", 1.3))
        ],
    ),
]  # fmt: skip
