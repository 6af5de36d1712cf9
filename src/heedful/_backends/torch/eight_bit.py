"""Attention with the rounding of 8-bit products, a few rows at a time.

It multiplies the codes in float32, so it shows what the rounding does and gains no speed.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from heedful._backends.torch import formula
from heedful._backends.torch.eight_bit_stored import Stored
from heedful._backends.torch.rules import Rules
from heedful._runtime.shapes import is_traced
from heedful._spec import eight_bit, eight_bit_stored
from heedful._spec.eight_bit import BLOCK, Rounded
from heedful._spec.eight_bit_stored import StoredKeys
from heedful._spec.problem import Problem

Multiply = Callable[[Tensor, slice], Tensor]  # some queries with some of the keys


def why_not(problem: Problem) -> str | None:
    if is_traced(problem.tensors.q):
        return f"cannot be lowered to other operators with precision={problem.variant.precision!r}"
    return eight_bit.why_not(problem)


def attend(
    q: Tensor, k: Tensor, v: Tensor, rules: Rules, stored: Stored = (None, None)
) -> tuple[Tensor, Tensor]:
    """A `formula.Attend`, which waits for no device."""
    if 0 in (q.numel(), k.numel(), v.numel()):
        return formula.attend_in_blocks(q, k, v, rules)
    (keys, values), v = stored, v.float()
    multiply = _round_keys(q, k, rules) if keys is None else functools.partial(_with_stored, keys)
    if values is None and rules.variant.precision == "fp8":
        values = eight_bit.round_values(v)
    out, lse = v.new_empty(*q.shape[:3], v.shape[3]), v.new_empty(q.shape[:3])
    for rows in formula.split_rows(slice(0, rules.q_len), formula.rows_per_block(q, rules)):
        reach = rules.reach(rows)
        reach = slice(reach.start // BLOCK * BLOCK, reach.stop)
        products = multiply(q[:, :, rows].float(), reach)
        weights, lse[:, :, rows] = formula.probabilities(products, rules, rows, reach)
        if values is None:
            sums = formula.grouped_product(weights, v[:, :, reach])
        else:
            rounded = eight_bit.round_weights(weights * _by_key(values, reach, q))
            sums = formula.grouped_product(rounded, values.codes[:, :, reach])
        out[:, :, rows] = formula.zero_unseeing(sums, weights)
    # Rounding may carry the dtype's largest values past its range.
    most = torch.finfo(q.dtype).max
    return out.where(out.isinf() & (values is None), out.clamp(-most, most)), lse


def _round_keys(q: Tensor, k: Tensor, rules: Rules) -> Multiply:
    k, seen = k.float(), _seen_keys(rules, q, k.shape[1])
    picks, real = eight_bit.pick_sample(seen)
    frame = eight_bit.frame_of(k.take_along_dim(picks[..., None], 2), real)
    keys = eight_bit.round_keys(k, frame, seen)
    return lambda rows, reach: _multiply(*eight_bit.round_queries(rows, frame), keys, reach)


def _with_stored(keys: StoredKeys, rows: Tensor, reach: slice) -> Tensor:
    offsets = formula.grouped_product(rows, keys.rest[:, :, reach].mT)
    return _multiply(eight_bit_stored.round_queries(rows, keys.code), offsets, keys.rounded, reach)


def _multiply(queries: Rounded, offsets: Tensor, keys: Rounded, reach: slice) -> Tensor:
    products = formula.grouped_product(queries.codes, keys.codes[:, :, reach].mT)
    return products.mul_(_by_key(keys, reach, products)).mul_(queries.scales).add_(offsets)


def _by_key(rounded: Rounded, keys: slice, by_head: Tensor) -> Tensor:
    """The scales as `[batch, query heads, 1, keys]`."""
    scales = rounded.scales[:, :, keys].mT
    return scales.repeat_interleave(by_head.shape[1] // scales.shape[1], 1)


def _seen_keys(rules: Rules, q: Tensor, kv_heads: int) -> Tensor:
    """Those that the row at their own position sees, or the last row, in a group's first head.

    Without a dense mask, these are all the keys that any row sees.
    """
    batch, heads, q_len, _ = q.shape
    last = torch.full((batch, 1), q_len - 1, device=q.device)
    if rules.intervals:  # the rows that pad a batch see nothing
        is_real = rules.intervals[0][1] > 0
        last = (torch.arange(q_len, device=q.device) * is_real).amax(1, True).expand(batch, 1)
    own = (rules.keys - rules.positions[:, :1]).clamp(min=0).minimum(last)
    own_sees, last_sees = (_sees(rules, x, heads, kv_heads) for x in (own, last.expand_as(own)))
    return (own_sees | last_sees).expand(batch, kv_heads, -1)


def _sees(rules: Rules, rows: Tensor, heads: int, kv_heads: int) -> Tensor:
    """Whether row `rows[item, j]` sees key j."""
    keys = rules.keys
    seen = torch.full_like(rows, not rules.intervals, dtype=torch.bool)
    for start, stop in rules.intervals:
        seen |= (keys >= start.take_along_dim(rows, 1)) & (keys < stop.take_along_dim(rows, 1))
    if rules.mask is None:
        return seen[:, None]
    mask = rules.mask.expand(len(rows), heads, rules.q_len, rules.k_len)[:, :: heads // kv_heads]
    entries = mask.gather(2, rows[:, None, None].expand(-1, kv_heads, 1, -1))[:, :, 0]
    allowed = entries if entries.dtype == torch.bool else entries > eight_bit.HIDING_BIAS
    return seen[:, None] & allowed
