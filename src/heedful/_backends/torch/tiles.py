"""Attention on the CPU in tiles of whole rows, small enough to stay in the cores' caches.

The arithmetic is plain PyTorch's, and so is the error. This serves what PyTorch's fused kernel
lacks or is not exact enough for: our dropout, and gradients. A pass gives up and returns None
when it meets a number that is not finite, since only the formula keeps those from spreading.
"""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from heedful._backends.torch import cpu, formula
from heedful._backends.torch.rules import Rules, is_linear, items_of, mask_block
from heedful._backends.torch.workspace import Tile, Workspace
from heedful._runtime.shapes import is_traced
from heedful._spec import torch_private as private
from heedful._spec.gradients import Gradients, Request, Results, empty_gradient
from heedful._spec.problem import output_layout

ENTRIES_PER_THREAD = 2**19  # of a tile's scores, queries and keys together
UNDERFLOW = 750.0  # even in float64, the exponential of minus this is zero
FEWEST_SCORES = 2**17  # of a call that repays the fixed costs of tiling
FEWEST_ROWS = 128  # each tile passes over all its keys, and over their gradients


def serves(q: Tensor, k: Tensor, v: Tensor, rules: Rules) -> bool:
    if not q.is_cpu or is_traced(q) or 0 in (q.numel(), k.numel(), v.numel()):
        return False
    if rules.indices is not None or rules.keys.dim() > 1:
        return False
    if rules.functions is not None and rules.functions.program.score is not None:
        return False
    # BLAS skips a product whose factor is zero, and with it any NaN.
    multiplies = rules.scale != 0 and rules.variant.dropout < 1
    return multiplies and is_linear(rules.variant) and rules.sinks is None


def attend(q: Tensor, k: Tensor, v: Tensor, rules: Rules) -> tuple[Tensor, Tensor]:
    """The output and its log-sum-exp. Not differentiable."""
    found = _attend(q, k, v, rules) if serves(q, k, v, rules) else None
    return found or formula.attend_in_blocks(q, k, v, rules)


def _attend(q: Tensor, k: Tensor, v: Tensor, rules: Rules) -> tuple[Tensor, Tensor] | None:
    work = Workspace(q, k, rules)
    out = q.new_empty_strided(*output_layout(q, v.shape[3]))
    lse = q.new_full(q.shape[:3], -math.inf, dtype=work.dtype)
    for tile in _tiles(q, k, rules):
        if tile.keys.start >= tile.keys.stop:
            tile.of_rows(out).zero_()
            continue
        scores = work.scores(tile, work.fold("q", tile.of_rows(q)), work.fold("k", tile.of_keys(k)))
        row_max = scores.amax(2, keepdim=True)
        weights = _softmax_(scores, row_max == -math.inf)
        # The largest weight is one over the row's sum.
        row_lse = row_max - weights.amax(2, keepdim=True).log().nan_to_num(neginf=0)
        if rules.hashes is not None:
            weights.mul_(work.kept(tile).view_as(weights))
        sums = work.product("rows", weights, work.fold("v", tile.of_keys(v)), work.boost)
        if not math.isfinite(sums.sum()):
            return None
        _store(tile.of_rows(out), sums)
        _store(tile.of_rows(lse), row_lse)
    return out, lse


def differentiate(
    q: Tensor, k: Tensor, v: Tensor, rules: Rules, results: Results, request: Request,
    mask_shape: torch.Size | None,
) -> Gradients | None:  # fmt: skip
    """None if the call is not served. Those of q, k and v may have their final dtype already."""
    wanted = request.wanted
    if request.merged or wanted.alibi or not serves(q, k, v, rules):
        return None
    work = Workspace(q, k, rules)
    d_q = empty_gradient(q) if wanted.q else None
    is_summed = len(_row_blocks(q, k, rules)) > 1
    d_k, d_v = (
        x.new_empty_strided(*output_layout(x, x.shape[3]), dtype=work.dtype if is_summed else None)
        if is_wanted
        else None
        for x, is_wanted in ((k, wanted.k), (v, wanted.v))
    )
    d_mask = q.new_zeros(mask_shape, dtype=work.dtype) if mask_shape and wanted.mask else None
    unseeing = results.statistics[0] == -math.inf
    some_unseeing = bool(unseeing.any())
    for tile in _tiles(q, k, rules, _bias_floor(q, k, v, rules, results.statistics[0])):
        is_first = tile.rows.start == 0
        if is_first and tile.keys != slice(0, rules.k_len):
            for x in (d_k, d_v):
                if x is not None:
                    x[tile.items, tile.kv_heads].zero_()
        if tile.keys.start >= tile.keys.stop:
            if d_q is not None:
                tile.of_rows(d_q).zero_()
            continue
        queries, keys = work.fold("q", tile.of_rows(q)), work.fold("k", tile.of_keys(k))
        d_out = work.fold("d_out", tile.of_rows(results.d_out))
        scores = work.scores(tile, queries, keys)
        empty = tile.of_rows(unseeing).reshape(len(scores), -1, 1) if some_unseeing else None
        kept = weights = _softmax_(scores, empty)
        d_scores = work.product("d_scores", d_out, work.fold("v", tile.of_keys(v)).mT, work.boost)
        if rules.hashes is not None:
            kept = work.kept(tile).view_as(weights)
            d_scores.mul_(kept)
            kept.mul_(weights)
        private.softmax_backward(d_scores, weights, 2, work.dtype, grad_input=d_scores)
        if results.d_lse is not None:
            d_scores.addcmul_(weights, tile.of_rows(results.d_lse).reshape(len(scores), -1, 1))
        if not math.isfinite(d_scores.select(2, 0).sum()):  # a row's sum enters all its entries
            return None

        if d_mask is not None:
            block = mask_block(_planes(d_mask, tile.items, tile.heads), tile.rows, tile.keys)
            block += work.by_head(tile, d_scores).sum_to_size(block.shape)
        if d_q is not None:
            d_queries = work.product("rows", d_scores, keys, rules.scale)
            _store(
                tile.of_rows(d_q), d_queries if empty is None else d_queries.masked_fill_(empty, 0)
            )
        if d_k is not None:
            _store(tile.of_keys(d_k), work.over_rows(d_scores, queries, rules.scale), not is_first)
        if d_v is not None:
            _store(tile.of_keys(d_v), work.over_rows(kept, d_out, work.boost), not is_first)
    return Gradients(d_q, d_k, d_v, d_mask)


def _bias_floor(q: Tensor, k: Tensor, v: Tensor, rules: Rules, lse: Tensor) -> float:
    """An additive mask's entries up to this give weights of exactly zero, whatever the product."""
    mask = rules.mask
    if mask is None or mask.dtype == torch.bool or rules.slopes is not None:
        return -math.inf
    if not -math.inf < mask[:, 0, 0].min() < -UNDERFLOW:  # the first row is enough to tell
        return -math.inf
    q_size, k_size, v_size = (abs(float(x.amax())) + abs(float(x.amin())) for x in (q, k, v))
    largest_score = abs(rules.scale) * q.shape[3] * q_size * k_size
    floor = -2 * (largest_score + abs(min(float(lse.min()), 0))) - UNDERFLOW
    return floor if math.isfinite(floor + v_size) else -math.inf


def _softmax_(scores: Tensor, empty: Tensor | None) -> Tensor:
    torch.softmax(scores, 2, out=scores)
    return scores.masked_fill_(empty, 0) if empty is not None and empty.any() else scores


def _store(target: Tensor, found: Tensor, adds: bool = False) -> None:
    (target.add_ if adds else target.copy_)(found.view(target.shape))


def _planes(x: Tensor, items: slice, heads: slice) -> Tensor:
    x = items_of(x, items)
    return x if x.shape[1] == 1 else x[:, heads]


def _budget() -> int:
    return ENTRIES_PER_THREAD * torch.get_num_threads()


def _evenly(whole: slice, size: int) -> list[slice]:
    """Parts of about this size, with no small one left over."""
    length = whole.stop - whole.start
    return formula.split_rows(whole, -(-length // max(round(length / max(size, 1)), 1)))


def _row_blocks(q: Tensor, k: Tensor, rules: Rules) -> list[slice]:
    """They are low where other rows see other keys, so that more is skipped."""
    group = q.shape[1] // k.shape[1]
    varies = rules.intervals or rules.functions or _hides_by_row(rules.mask)
    fitting = 0 if varies else _budget() // (group * (rules.k_len + q.shape[3]))
    return _evenly(slice(0, rules.q_len), max(fitting, FEWEST_ROWS // min(group, 4)))


def _hides_by_row(mask: Tensor | None) -> bool:
    """Judged by its first row."""
    if mask is None or mask.shape[2] == 1:
        return False
    row = mask[0, 0, 0]
    return not row.all() if mask.dtype == torch.bool else bool(row.min() < -UNDERFLOW)


def _tiles(q: Tensor, k: Tensor, rules: Rules, floor: float = -math.inf) -> Iterator[Tile]:
    """The tiles of one head come in the order of their rows."""
    (batch, heads, _, dim), kv_heads = q.shape, k.shape[1]
    group, blocks = heads // kv_heads, _row_blocks(q, k, rules)
    height = blocks[0].stop
    hides = rules.mask is not None or len(rules.intervals) > 0 or rules.functions is not None
    looks = hides and heads * rules.q_len * rules.k_len >= cpu.SCORES_WORTH_SKIPPING
    at_once = cpu.BIAS_ENTRIES // (heads * height * rules.k_len)
    for part in _evenly(slice(0, batch), 1 if looks and rules.differs_by_item() else at_once):
        own = rules.of_items(part)
        for rows in blocks:
            keys = cpu.seen_range(own, rows, floor) if looks else own.reach(rows)
            bias = cpu.additive_mask(own, rows, keys, q.dtype)
            bias, unbiased = _without_leading_zeros(bias) if looks else (bias, 0)
            width = max(keys.stop - keys.start, 1)
            planes = _budget() // (group * height * (width + dim) + width * dim)
            for inner, some in itertools.product(
                _evenly(slice(0, part.stop - part.start), planes // kv_heads),
                _evenly(slice(0, kv_heads), planes),
            ):
                items = slice(part.start + inner.start, part.start + inner.stop)
                their = slice(some.start * group, some.stop * group)
                added = None if bias is None else _planes(bias, inner, their)
                yield Tile(items, some, their, rows, keys, added, unbiased)


def _without_leading_zeros(bias: Tensor | None) -> tuple[Tensor | None, int]:
    """Causal and padding masks change few of the keys that a tile reads. Also how many are cut."""
    if bias is None or bias.shape[1] > 1 or bias.shape[3] <= 1:
        return bias, 0
    changed = bias.abs().amax((0, 1, 2)).nonzero()
    return (bias[..., int(changed[0]) :], int(changed[0])) if len(changed) else (None, 0)
