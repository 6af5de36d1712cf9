"""A call's options, in the form that gives the scores of any block of rows and keys."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from heedful._backends.torch.function_tiles import FEWEST_SCORES, FunctionTiles
from heedful._backends.torch.mods import Functions, functions_of
from heedful._mods.program import from_text
from heedful._spec import dropout
from heedful._spec import torch_private as private
from heedful._spec.host import is_free_to_read
from heedful._spec.masks import cast_mask, compact_mask, depths_in, document_bounds
from heedful._spec.options import Tensors, Variant
from heedful._spec.problem import default_scale, wide_dtype

UNBOUNDED = 2**60  # leaves int64 room to add a position

Keys = slice | Tensor
Interval = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Rules:
    """Tensors have a leading batch dimension, which may be 1."""

    variant: Variant
    scale: float
    q_len: int
    k_len: int
    keys: Tensor  # their positions: [k_len], or [batch, heads, 1, k_len] if those vary
    positions: Tensor  # [batch, q_len]
    intervals: tuple[Interval, ...]  # a row sees their union, or every key if there are none
    mask: Tensor | None
    slopes: Tensor | None
    sinks: Tensor | None
    sliding: bool  # whether the window's sides alone bound what a row sees
    hashes: tuple[Tensor, Tensor] | None  # dropout's, of the rows and of the keys
    functions: Functions | None
    lengths: Interval | None = None  # each item's real numbers of queries and keys
    allowed: Tensor | None = None  # a boolean mask beside the caller's
    indices: Tensor | None = None  # which only `chosen` applies
    function_tiles: FunctionTiles | None = None

    def reach(self, rows: slice) -> slice:
        """The keys that these rows can see, as far as is known without reading a tensor."""
        if not self.sliding:
            return slice(0, self.k_len)
        left, right = self.variant.left, self.variant.right
        offset = corner_offset(self.variant, self.q_len, self.k_len)
        start = 0 if left is None else min(max(rows.start + offset - left, 0), self.k_len)
        stop = self.k_len if right is None else min(max(rows.stop + offset + right, 0), self.k_len)
        return slice(start, stop)

    def scores(self, products: Tensor, rows: slice, keys: Keys) -> Tensor:
        """Minus infinity where a row does not see a key."""
        scores = self._capped(products)
        if self.functions is not None and self.functions.program.bias is None:
            changed = self._evaluate("score", rows, keys, score=scores)
            scores = scores if changed is None else changed.expand_as(scores)
        if (bias := self.bias(rows, keys, scores.dtype)) is not None:
            scores = torch.where(bias == -math.inf, -math.inf, scores + bias)
        if (visible := self.visible(rows, keys)) is not None:
            scores = torch.where(visible, scores, -math.inf)
        return scores

    def _capped(self, products: Tensor) -> Tensor:
        scores, softcap = products * self.scale, self.variant.softcap
        return scores if softcap is None else softcap * torch.tanh(scores / softcap)

    def _evaluate(self, result: str, rows: slice, keys: Keys, **more: Tensor) -> Tensor | None:
        """One of the results of the users' functions, by its name in `Program`."""
        if self.functions is None or (step := getattr(self.functions.program, result)) is None:
            return None
        return self.functions.evaluate(step, self.positions[:, rows], self.keys[..., keys], **more)

    def _ask_mask(self, rows: slice, keys: Keys) -> tuple[Tensor | None, Tensor | None]:
        if self.functions is None or self.functions.program.keep is None:
            return None, None
        asked = self.function_tiles or self.functions
        return asked.ask_mask(self.positions[:, rows], self.keys[..., keys])

    def backpropagate_(
        self, d_scores: Tensor, products: Tensor, rows: slice, keys: Keys, d_tables: Tensor | None
    ) -> None:
        """From the gradient of `scores` to that of the scaled products. It adds to `d_tables`."""
        if self.functions is not None and self.functions.program.score is not None:
            places = self.positions[:, rows], self.keys[..., keys]
            self.functions.backpropagate_(d_scores, self._capped(products), *places, d_tables)
        if (softcap := self.variant.softcap) is not None:
            d_scores *= 1 - (products * (self.scale / softcap)).tanh().square()

    def visible(self, rows: slice, keys: Keys) -> Tensor | None:
        """By intervals, a boolean mask and a mask function; None if they hide nothing."""
        visible = None
        at = self.keys[..., keys]
        for start, stop in self.intervals:
            inside = (at >= start[:, None, rows, None]) & (at < stop[:, None, rows, None])
            visible = inside if visible is None else visible | inside
        for mask in (self.mask, self.allowed):
            if mask is not None and mask.dtype == torch.bool:
                allowed = mask_block(mask, rows, keys)
                visible = allowed if visible is None else visible & allowed
        if (kept := self._ask_mask(rows, keys)[0]) is not None:
            visible = kept if visible is None else visible & kept
        return visible

    def bias(self, rows: slice, keys: Keys, dtype: torch.dtype) -> Tensor | None:
        """A score function that only adds, ALiBi and an additive mask; None if there is none."""
        bias = self._evaluate("bias", rows, keys)
        if self.slopes is not None:
            added = -self.slopes[:, :, None, None] * self.distances(rows, keys)
            bias = added if bias is None else bias + added
        if self.mask is not None and self.mask.dtype != torch.bool:
            added = cast_mask(mask_block(self.mask, rows, keys), dtype)
            bias = added if bias is None else bias + added
        if self.functions is None or self.functions.program.sound is None:
            return bias
        if (sound := self._ask_mask(rows, keys)[1]) is not None:
            bias = sound.new_zeros((), dtype=self.functions.wide) if bias is None else bias
            bias = bias.where(sound | (bias == -math.inf), math.nan)
        return bias

    def distances(self, rows: slice, keys: Keys) -> Tensor:
        return (self.positions[:, None, rows, None] - self.keys[..., keys]).abs()

    def drop(self, weights: Tensor, rows: slice, keys: Keys) -> Tensor:
        if self.hashes is None:
            return weights
        probability = self.variant.dropout
        kept = dropout.keeps(self.hashes[0][:, :, rows], self.hashes[1][:, :, keys], probability)
        return weights * kept * dropout.boost_of(probability)

    def differs_by_item(self) -> bool:
        """Whether the batch's items may see different keys."""
        tensors = [self.mask, *sum(self.intervals, ())]
        if self.functions and self.functions.program.uses("b", self.functions.program.keep):
            tensors.append(self.functions.items)
        return any(x is not None and len(x) > 1 for x in tensors)

    def of_items(self, items: slice) -> Self:
        return replace(
            self,
            positions=items_of(self.positions, items),
            intervals=tuple((items_of(a, items), items_of(b, items)) for a, b in self.intervals),
            mask=None if self.mask is None else items_of(self.mask, items),
            slopes=None if self.slopes is None else items_of(self.slopes, items),
            functions=self.functions and self.functions.of_items(items),
            function_tiles=self.function_tiles and self.function_tiles.of_items(items),
        )


def make_rules(
    tensors: Tensors, variant: Variant, lengths: Interval | None = None, seed: Tensor | None = None,
    first_item: int = 0,
) -> Rules:  # fmt: skip
    """`lengths` holds each item's real numbers of queries and keys, if the batch is padded.

    A part of a batch, from `with_options`, needs its `first_item` for the users' functions.
    """
    q, k = tensors.q, tensors.k
    q_len, k_len, wide = q.shape[2], k.shape[2], wide_dtype(q.dtype)
    rows = torch.arange(q_len, device=q.device)[None]
    if lengths is None:
        positions = rows + corner_offset(variant, q_len, k_len)
        ceiling = torch.full_like(positions, k_len)
    else:
        real_q, real_k = lengths[0][:, None], lengths[1][:, None]
        positions = rows + (real_k - real_q)
        ceiling = torch.where(rows < real_q, real_k, 0)
    keys, allowed, bounds = torch.arange(k_len, device=q.device), None, variant
    if tensors.tree is not None:
        positions, keys, allowed = _follow_tree(tensors.tree, positions, keys)
        bounds = variant._replace(right=None)  # a tree is causal by the tokens' order
    has_prefix = tensors.prefix is not None or variant.shared_prefix is not None
    bounded = variant.left is not None or variant.right is not None
    restricted = bounded or lengths is not None or tensors.documents is not None
    functions, tiles = functions_of(tensors, variant, first_item), None
    if functions is not None and functions.program.keep is not None and is_free_to_read(q):
        is_in_order = lengths is None and tensors.tree is None and tensors.indices is None
        if is_in_order and q_len * k_len >= FEWEST_SCORES and not private.is_transformed():
            tiles = FunctionTiles(functions, corner_offset(variant, q_len, k_len), q_len, k_len)
    return Rules(
        variant,
        default_scale(q.shape[3]) if variant.scale is None else variant.scale,
        q_len,
        k_len,
        keys,
        positions,
        _intervals(tensors, bounds, positions, ceiling) if restricted and k_len > 0 else (),
        None if tensors.mask is None else compact_mask(tensors.mask),
        None if tensors.alibi is None else torch.atleast_2d(tensors.alibi).to(wide),
        None if tensors.sinks is None else tensors.sinks.to(wide),
        sliding=lengths is None and not has_prefix and allowed is None,
        hashes=_hashes(q, k_len, seed) if variant.dropout > 0 else None,
        functions=functions,
        lengths=lengths,
        allowed=allowed,
        indices=tensors.indices,
        function_tiles=tiles,
    )


def _follow_tree(tree: Tensor, positions: Tensor, keys: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The rows' and the keys' positions, which go by depth, and which keys each row may see."""
    depths, first = depths_in(tree), positions[:, :1]
    steps = keys - first
    inside = steps.clamp(0, tree.shape[2] - 1)
    by_key = torch.where(steps < 0, keys, first + depths.take_along_dim(inside, 1))
    is_seen = tree.tril().take_along_dim(inside[:, None], 2) & (steps == inside)[:, None]
    return first + depths, by_key[:, None, None], (is_seen | (steps < 0)[:, None])[:, None]


def _hashes(q: Tensor, k_len: int, seed: Tensor | None) -> tuple[Tensor, Tensor]:
    seed = dropout.draw_seed(q.device) if seed is None else seed
    batch, heads, q_len, _ = q.shape
    return (
        dropout.token_hashes(seed, 0, batch, heads, q_len),
        dropout.token_hashes(seed, 1, batch, heads, k_len),
    )


def corner_offset(variant: Variant, q_len: int, k_len: int) -> int:
    return 0 if variant.top_left else k_len - q_len


def is_linear(variant: Variant) -> bool:
    """Whether a score is a scaled product plus a bias."""
    program = None if variant.mods is None else from_text(variant.mods)
    only_adds = program is None or program.score is None or program.bias is not None
    return variant.softcap is None and only_adds


def items_of(x: Tensor, items: slice) -> Tensor:
    return x if x.shape[0] == 1 else x[items]


def with_options(
    tensors: Tensors, items: slice, q: Tensor, k: Tensor, v: Tensor,
    like_q: Callable[[Tensor], Tensor],
) -> Tensors:  # fmt: skip
    """A batch of some sequences, with their share of each option.

    `like_q` takes from a tensor that is laid out as the call's queries what `q` is of those.
    """
    mask, prefix, documents, alibi = tensors.mask, tensors.prefix, tensors.documents, tensors.alibi
    rows, keys = slice(0, q.shape[2]), slice(0, k.shape[2])
    return Tensors(
        q,
        k,
        v,
        None if mask is None else mask_block(items_of(compact_mask(mask), items), rows, keys),
        None if prefix is None else items_of(prefix.reshape(-1), items),
        None if documents is None else items_of(documents, items)[:, keys],
        None if alibi is None else items_of(torch.atleast_2d(alibi), items),
        tensors.sinks,
        tables=tensors.tables,
        lookups=tensors.lookups,
        indices=None if tensors.indices is None else like_q(tensors.indices),
        tree=None if tensors.tree is None else items_of(tensors.tree, items)[:, rows, rows],
    )


def mask_block(mask: Tensor, rows: slice, keys: Keys) -> Tensor:
    block = mask if mask.shape[2] == 1 else mask[:, :, rows]
    return block if mask.shape[3] == 1 else block[..., keys]


def _intervals(
    tensors: Tensors, variant: Variant, positions: Tensor, ceiling: Tensor
) -> tuple[Interval, ...]:
    k_len = tensors.k.shape[2]
    floor = torch.zeros_like(positions)
    if tensors.documents is not None:
        items = torch.arange(tensors.documents.shape[0], device=positions.device)[:, None]
        tokens = positions.clamp(0, k_len - 1)
        floor, ends = (x[items, tokens] for x in document_bounds(tensors.documents))
        ceiling = torch.where(positions < 0, 0, ceiling.minimum(ends))
    left, right, prefix = (
        UNBOUNDED if x is None else min(x, UNBOUNDED)
        for x in (variant.left, variant.right, variant.shared_prefix)
    )
    intervals = [(floor.maximum(positions - left), ceiling.minimum(positions + right + 1))]
    if tensors.prefix is not None:
        intervals.append((floor, ceiling.minimum(tensors.prefix.reshape(-1, 1))))
    elif variant.shared_prefix is not None:
        intervals.append((floor, ceiling.clamp(max=prefix)))
    return tuple(intervals)
