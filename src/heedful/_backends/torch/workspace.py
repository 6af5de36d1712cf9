"""A tile of a call on the CPU, and the buffers in which its products are made."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from heedful._backends.torch.rules import Rules
from heedful._spec import dropout
from heedful._spec.problem import wide_dtype


class Tile(NamedTuple):
    items: slice
    kv_heads: slice
    heads: slice
    rows: slice
    keys: slice
    bias: Tensor | None  # minus infinity where a row does not see a key
    unbiased: int  # it starts after so many of the keys

    def of_rows(self, x: Tensor) -> Tensor:
        return x[self.items, self.heads, self.rows]

    def of_keys(self, x: Tensor) -> Tensor:
        return x[self.items, self.kv_heads, self.keys]


class Workspace:
    """Buffers that every tile uses again, since fresh memory costs a fault for each page.

    A folded tensor is `[items * kv_heads, tokens, dim]`: a GQA group's heads count as more rows.
    """

    def __init__(self, q: Tensor, k: Tensor, rules: Rules) -> None:
        self.dtype, self._rules = wide_dtype(q.dtype), rules
        self.boost = dropout.boost_of(rules.variant.dropout)
        self._group = q.shape[1] // k.shape[1]
        self._buffers: dict[str, Tensor] = {}
        self._views: dict[tuple[str, tuple[int, ...]], Tensor] = {}

    def _buffer(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        if (view := self._views.get((name, shape))) is None:
            size, held = math.prod(shape), self._buffers.get(name)
            if held is None or len(held) < size:
                # Twice as much, or a causal call would allocate for each of its tiles.
                room = size if held is None else 2 * size
                held = self._buffers[name] = torch.empty(
                    room, dtype=dtype or self.dtype, device="cpu"
                )
                self._views.clear()
            view = self._views[name, shape] = held[:size].view(shape)
        return view

    def fold(self, name: str, x: Tensor) -> Tensor:
        items, heads, tokens, dim = x.shape
        group = 1 if name in ("k", "v") else self._group
        if x.dtype == self.dtype and items == group == x.stride(3) == 1 and x.stride(2) >= dim:
            return x[0]
        if x.dtype != self.dtype or not x.is_contiguous():
            x = self._buffer(name, *x.shape).copy_(x)
        return x.view(items * heads // group, group * tokens, dim)

    def by_head(self, tile: Tile, x: Tensor) -> Tensor:
        sizes = (part.stop - part.start for part in (tile.items, tile.heads, tile.rows))
        return x.view(*sizes, -1)

    def product(self, name: str, left: Tensor, right: Tensor, factor: float) -> Tensor:
        out = self._buffer(name, *left.shape[:2], right.shape[2])
        return out.baddbmm_(left, right, beta=0, alpha=factor)

    def over_rows(self, by_key: Tensor, by_dim: Tensor, factor: float) -> Tensor:
        planes, rows, keys = by_key.shape
        if self._group == 1 or keys >= rows // self._group:
            return self.product("keys", by_key.mT, by_dim, factor)
        # With few keys BLAS sums all the rows in one chain, which loses bits that float32 shows.
        by_key, by_dim = (x.view(planes * self._group, -1, x.shape[2]) for x in (by_key, by_dim))
        by_head = self.product("keys", by_key.mT, by_dim, factor)
        return torch.unflatten(by_head, 0, (planes, -1)).sum(1)

    def scores(self, tile: Tile, queries: Tensor, keys: Tensor) -> Tensor:
        scores = self.product("scores", queries, keys.mT, self._rules.scale)
        if tile.bias is not None:
            self.by_head(tile, scores)[..., tile.unbiased :].add_(tile.bias)
        return scores

    def kept(self, tile: Tile) -> Tensor:
        """One where dropout keeps a weight, and zero elsewhere."""
        assert self._rules.hashes is not None
        of_rows, of_keys = self._rules.hashes
        of_rows, of_keys = tile.of_rows(of_rows), of_keys[tile.items, tile.heads, tile.keys]
        kept = dropout.keeps(of_rows, of_keys, self._rules.variant.dropout)
        return self._buffer("kept", *kept.shape).copy_(kept.view(torch.uint8))
