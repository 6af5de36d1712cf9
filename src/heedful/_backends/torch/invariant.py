"""Attention on the CPU in which a token's bits depend on nothing but its own query and keys.

BLAS picks its order of sums by a product's shape. So every product here has one shape, a token
always has the same row of its tile, and a key the same column of its block.
"""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from heedful._backends.torch import formula
from heedful._backends.torch.rules import Rules
from heedful._spec.problem import wide_dtype

TILE_ROWS = 16
BLOCK_KEYS = 256

Reader = Callable[[Tensor], Tensor]  # from `[n]` slots to `[1, kv_heads, n, dim]`


def attend(q: Tensor, k: Tensor, v: Tensor, rules: Rules) -> tuple[Tensor, Tensor]:
    found = []
    for one in formula.split_rows(slice(0, len(q)), 1):
        keys, values = (functools.partial(x[one].index_select, 2) for x in (k, v))
        found.append(attend_over(q[one], keys, values, v.shape[3], rules.of_items(one)))
    outs, lses = zip(*found, strict=True)
    return torch.cat(outs), torch.cat(lses)


def attend_over(
    q: Tensor, read_keys: Reader, read_values: Reader, v_dim: int, rules: Rules
) -> tuple[Tensor, Tensor]:
    """For one sequence."""
    wide, first = wide_dtype(q.dtype), int(rules.positions[0, 0])

    @functools.cache
    def block_at(start: int) -> tuple[Tensor, ...]:
        slots = torch.arange(start, start + BLOCK_KEYS)
        keys = slots.clamp(max=rules.k_len - 1)
        k, v = (read(keys).to(wide).contiguous() for read in (read_keys, read_values))
        return keys, slots != keys, k, v

    outs, lses = [], []
    for top in range(-(first % TILE_ROWS), rules.q_len, TILE_ROWS):
        real = slice(max(top, 0), min(top + TILE_ROWS, rules.q_len))
        rows, reach = (
            torch.arange(top, top + TILE_ROWS).clamp(0, rules.q_len - 1),
            rules.reach(real),
        )
        tile = q.index_select(2, rows).to(wide).contiguous()
        row_max = tile.new_full((*tile.shape[:3], 1), -math.inf)
        row_sum, sums = torch.zeros_like(row_max), tile.new_zeros(*tile.shape[:3], v_dim)
        for start in range(reach.start // BLOCK_KEYS * BLOCK_KEYS, reach.stop, BLOCK_KEYS):
            keys, is_padding, k, v = block_at(start)
            scores = rules.scores(formula.grouped_product(tile, k.mT), rows, keys)  # type: ignore[arg-type]
            scores = scores.masked_fill(is_padding, -math.inf)
            old_max, row_max = row_max, row_max.maximum(scores.amax(3, keepdim=True))
            anchor = row_max.masked_fill(row_max == -math.inf, 0)
            decay, weights = (old_max - anchor).exp(), (scores - anchor).exp()
            row_sum = row_sum * decay + weights.sum(3, keepdim=True)
            sums = sums * decay + formula.grouped_product(weights, v)
        out, lse = (sums / row_sum).masked_fill(row_sum == 0, 0), row_max + row_sum.log()
        if rules.sinks is not None:
            with_sinks = torch.logaddexp(lse, rules.sinks[:, None, None])
            out, lse = out * (lse - with_sinks).exp().masked_fill(row_sum == 0, 0), with_sinks
        own = slice(real.start - top, real.stop - top)
        outs.append(out[:, :, own])
        lses.append(lse[:, :, own, 0])
    return torch.cat(outs, 2), torch.cat(lses, 2)
