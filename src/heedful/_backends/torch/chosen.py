"""Attention over the keys that `indices` names.

Each query becomes a batch item of its own, with a copy of its keys, and the formula serves that.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from heedful._backends.torch import formula
from heedful._backends.torch.rules import Rules, mask_block
from heedful._runtime.shapes import is_traced
from heedful._spec.indices import are_wrong
from heedful._spec.problem import wide_dtype

CPU_GATHERED_ENTRIES = 2**22
DEVICE_GATHERED_ENTRIES = 2**27

# From `[batch, 1 or kv_heads, n]` slots to `[batch, kv_heads, n, dim]` keys or values.
Gather = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Choice:
    """The keys of some rows."""

    rows: slice
    heads: int  # of the queries
    slots: Tensor  # [batch, 1 or kv_heads, rows, n], all in range
    is_named: Tensor
    faulty: Tensor  # [batch, 1 or heads, rows]

    @classmethod
    def of(cls, rules: Rules, rows: slice, heads: int) -> Self:
        assert rules.indices is not None
        indices, size = rules.indices[:, :, rows].long(), rules.variant.index_block
        k_len = rules.k_len if rules.lengths is None else rules.lengths[1][:, None, None, None]
        wrong = are_wrong(indices, size, k_len)
        within = torch.arange(size, device=indices.device)
        slots = (indices.masked_fill(wrong, -1)[..., None] * size + within).flatten(3)
        is_named, faulty = (slots >= 0) & (slots < k_len), wrong.any(3)
        if rules.lengths is not None:
            places = torch.arange(rules.q_len, device=indices.device)[rows]
            faulty = faulty & (places < rules.lengths[0][:, None, None])
        return cls(rows, heads, slots * is_named, is_named, _by_head(faulty, heads))

    def fold(self, x: Tensor) -> Tensor:
        """From `[1 or batch, heads, 1 or rows, ...]` to `[batch * rows, heads, 1, ...]`."""
        batch, _, rows, _ = self.slots.shape
        return x.expand(batch, -1, rows, *x.shape[3:]).transpose(1, 2).flatten(0, 1)[:, :, None]

    def unfold(self, x: Tensor) -> Tensor:
        """From `[batch * rows, heads, ...]` to `[batch, heads, rows, ...]`."""
        batch, _, rows, _ = self.slots.shape
        return torch.unflatten(x, 0, (batch, rows)).transpose(1, 2)

    def gather(self, read: Gather) -> Tensor:
        """`[batch * rows, kv_heads, n, dim]`, with zeros where no key is named."""
        tokens = read(self.slots.flatten(2)).unflatten(2, self.slots.shape[2:])
        return self.fold(tokens.masked_fill(~self.is_named[..., None], 0))[:, :, 0]

    def scatter_(self, sums: Tensor, gathered: Tensor) -> None:
        """The transpose of `gather`."""
        tokens = self.unfold(gathered).masked_fill(~self.is_named[..., None], 0).flatten(2, 3)
        sums.scatter_add_(2, self.slots.flatten(2)[..., None].expand_as(tokens), tokens)

    def scatter_scores_(self, sums: Tensor, scores: Tensor) -> None:
        """Add `[batch * rows, heads, 1, n]` to what broadcasts to the call's scores."""
        block = mask_block(sums, self.rows, slice(None))
        is_named, slots = (_by_head(x, self.heads) for x in (self.is_named, self.slots))
        found = self.unfold(scores[:, :, 0]).masked_fill(~is_named, 0)
        items, heads, rows = (torch.arange(n, device=sums.device) for n in block.shape[:3])
        places = items[:, None, None, None], heads[:, None, None], rows[:, None]
        block.index_put_((*places, slots.clamp(max=block.shape[3] - 1)), found, accumulate=True)

    def spoil(self, x: Tensor) -> Tensor:
        """NaN in the faulty rows of `[batch, heads, rows, ...]`."""
        return x.masked_fill(self.faulty if x.dim() == 3 else self.faulty[..., None], math.nan)

    def rules(self, rules: Rules) -> Rules:
        """For the folded batch."""
        slots, rows = _by_head(self.slots, self.heads), self.rows

        def by_key(x: Tensor) -> Tensor:
            block = mask_block(x, rows, slice(None))
            if block.shape[3] == 0:
                block = block.new_zeros(*block.shape[:3], 1)
            return self.fold(block.take_along_dim(slots.clamp(max=block.shape[3] - 1), 3))

        def by_row(x: Tensor) -> Tensor:
            return self.fold(x[:, None] if x.shape[1] == 1 else x[:, None, rows])[:, 0]

        functions = rules.functions
        allowed = self.fold(_by_head(self.is_named, self.heads))
        hashes = rules.hashes and (
            self.fold(rules.hashes[0][:, :, rows]),
            by_key(rules.hashes[1][:, :, None])[:, :, 0],
        )
        return replace(
            rules,
            q_len=1,
            k_len=slots.shape[3],
            keys=self.fold(slots) if rules.keys.dim() == 1 else by_key(rules.keys),
            positions=by_row(rules.positions),
            intervals=tuple((by_row(start), by_row(stop)) for start, stop in rules.intervals),
            mask=None if rules.mask is None else by_key(rules.mask),
            slopes=None if rules.slopes is None else self.fold(rules.slopes[..., None])[..., 0],
            sliding=False,
            hashes=hashes,
            functions=functions
            and replace(functions, items=by_row(functions.items[:, None])[:, 0]),
            lengths=None,
            allowed=allowed if rules.allowed is None else allowed & by_key(rules.allowed),
            indices=None,
        )


def choices(q: Tensor, kv_heads: int, rules: Rules) -> Iterator[Choice]:
    """In blocks of rows whose gathered keys take little memory."""
    assert rules.indices is not None
    blocks = [slice(None)]
    if not is_traced(q):
        batch, heads, q_len, dim = q.shape
        chosen = rules.indices.shape[3] * rules.variant.index_block
        budget = CPU_GATHERED_ENTRIES if q.is_cpu else DEVICE_GATHERED_ENTRIES
        height = budget // max(batch * chosen * (kv_heads * dim + heads), 1)
        blocks = formula.split_rows(slice(0, q_len), max(height, 1))
    return (Choice.of(rules, rows, q.shape[1]) for rows in blocks)


def gather_from(x: Tensor) -> Gather:
    """For keys or values that are at hand."""
    if x.shape[2] == 0:
        x = torch.nn.functional.pad(x, (0, 0, 0, 1))
    items, heads = (torch.arange(n, device=x.device) for n in x.shape[:2])
    return lambda slots: x[items[:, None, None], heads[:, None], slots].to(wide_dtype(x.dtype))


def attend(q: Tensor, k: Tensor, v: Tensor, rules: Rules) -> tuple[Tensor, Tensor]:
    """Differentiable and traceable."""
    return attend_over(q, gather_from(k), gather_from(v), k.shape[1], rules)


def attend_over(
    q: Tensor, read_keys: Gather, read_values: Gather, kv_heads: int, rules: Rules
) -> tuple[Tensor, Tensor]:
    outs, lses = [], []
    for choice in choices(q, kv_heads, rules):
        qkv = (
            choice.fold(q[:, :, choice.rows]),
            choice.gather(read_keys),
            choice.gather(read_values),
        )
        out, lse = formula.attend_at_once(*qkv, choice.rules(rules))
        outs.append(choice.spoil(choice.unfold(out[:, :, 0])))
        lses.append(choice.spoil(choice.unfold(lse[:, :, 0])))
    return torch.cat(outs, 2), torch.cat(lses, 2)


def weigh(q: Tensor, k: Tensor, rules: Rules) -> tuple[Tensor, Tensor]:
    """Every key's probability, and the log-sum-exp."""
    choice, every = Choice.of(rules, slice(None), q.shape[1]), slice(None)
    folded = choice.fold(q), choice.gather(gather_from(k)), choice.rules(rules)
    found, lse = formula.weigh(*folded, every, every)
    weights = found.new_zeros(*q.shape[:3], max(k.shape[2], 1))
    choice.scatter_scores_(weights, found)
    return choice.spoil(weights[..., : k.shape[2]]), choice.spoil(choice.unfold(lse[:, :, 0]))


def _by_head(x: Tensor, heads: int) -> Tensor:
    return x if x.shape[1] == 1 else x.repeat_interleave(heads // x.shape[1], 1)
