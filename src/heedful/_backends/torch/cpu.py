"""Attention on the CPU, where reading a tensor is free: find the visible blocks, and fuse them.

A block goes to PyTorch's vectorised kernel. That kernel answers some rows wrongly (no visible
key, NaN, a scale that is not positive), but then their log-sum-exp is 0 or not finite, and the
formula serves them again.
"""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from heedful._backends.torch import formula
from heedful._backends.torch.rules import Keys, Rules, corner_offset, is_linear, mask_block
from heedful._spec import torch_private as private
from heedful._spec.gradients import Gradients, Results
from heedful._spec.masks import cast_mask
from heedful._spec.problem import Problem, wide_dtype

BLOCK_ROWS = 192  # the fewest for which PyTorch's kernel takes 64 rows at a time
BIAS_ENTRIES = 2**23
SCORES_WORTH_SKIPPING = 2**17
SHARE_WORTH_SKIPPING = 0.85  # visible; blocks cost about 15% more than one whole call
ROWS_WORTH_GATHERING = 32
ROWS_WORTH_COPYING_BIAS = 17
SAMPLED_ROWS = 8
SAMPLED_KEYS = 64
LARGEST_PRECISE_LSE = 64.0  # for a backward pass that has the weights from `lse` alone


def whole_call_is_causal(problem: Problem) -> bool | None:
    """`is_causal` if PyTorch's kernel serves the call in one piece, otherwise None."""
    variant, unmasked = problem.variant, problem.tensors._replace(mask=None)
    if unmasked.has_options or variant.shared_prefix is not None or not is_linear(variant):
        return None
    if variant.mods is not None:
        return None
    offset = corner_offset(variant, problem.q_len, problem.k_len)
    if variant.left is not None and variant.left < problem.q_len - 1 + offset:
        return None
    if variant.right is None or variant.right + offset >= problem.k_len - 1:
        return False
    return True if variant.right + offset == 0 else None


def prefers_blocks(mask: Tensor, q: Tensor, k_len: int) -> bool:
    """Whether a mask is too large to convert whole, or a sample of its rows hides many keys."""
    if mask.dtype != q.dtype and mask.numel() > BIAS_ENTRIES:
        return True
    if q.shape[2] * k_len < SCORES_WORTH_SKIPPING:
        return False
    if mask.shape[3] < SAMPLED_KEYS:
        return True
    sample = mask[:, :, :: max(1, mask.shape[2] // SAMPLED_ROWS)]
    runs = sample.unfold(3, SAMPLED_KEYS, SAMPLED_KEYS)
    return bool(_any_visible(runs, 4).float().mean() < SHARE_WORTH_SKIPPING)


def as_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """PyTorch's kernel takes an additive mask, in the query's dtype or the wide one."""
    if mask.dtype == torch.bool:
        return torch.where(mask, torch.zeros((), dtype=dtype), -math.inf)
    return mask if mask.dtype == dtype else cast_mask(mask, wide_dtype(dtype))


def _any_visible(mask: Tensor, axis: int, floor: float = -math.inf) -> Tensor:
    if mask.dtype == torch.bool:
        return mask.view(torch.uint8).amax(axis) != 0  # vectorised, unlike `any`
    largest = mask.amax(axis)
    return largest != floor if floor == -math.inf else ~(largest.double() <= floor)


def fused(
    q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool = False, bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    if q.shape[3] != (v_dim := v.shape[3]):
        # The kernel takes one head dim, and zeros change no product.
        width = max(q.shape[3], v_dim)
        q, k, v = (x if x.shape[3] == width else pad(x, (0, width - x.shape[3])) for x in (q, k, v))
        out, lse = fused(q, k, v, scale, causal, bias)
        return out[..., :v_dim], lse
    if q.stride(3) != 1 or k.stride(3) != 1 or v.stride(3) != 1:
        q, k, v = (x.clone(memory_format=torch.contiguous_format) for x in (q, k, v))
    batch, heads, rows, dim = q.shape
    kv_heads = k.shape[1]
    same_bias = bias is None or (bias.shape[1] == 1 and bias.shape[2] == 1)
    fold = (
        heads > kv_heads
        and rows < (BLOCK_ROWS if same_bias else ROWS_WORTH_COPYING_BIAS)
        and not causal
    )
    if fold:
        q = q.reshape(batch, kv_heads, -1, dim)
        if bias is not None and not same_bias:
            folded = heads // kv_heads * rows
            bias = bias.expand(-1, max(bias.shape[1], heads // kv_heads), rows, -1)
            bias = bias.reshape(len(bias), -1, folded, bias.shape[3])
    out, lse = private.cpu_attention(q, k, v, 0.0, causal, attn_mask=bias, scale=scale)
    if fold:
        return out.reshape(batch, heads, rows, dim), lse.reshape(batch, heads, rows)
    return out, lse


def fused_gradients(
    q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool, results: Results, merged: bool
) -> Gradients | None:
    """From PyTorch's kernel, for a 16-bit call with no options; None if it could be wrong.

    It runs in float32. For float32 inputs its error reaches 1.5 times the limit.
    """
    lse = results.statistics[0]
    if q.itemsize > 2 or results.d_lse is not None or q.shape[3] != v.shape[3] or scale <= 0:
        return None
    if not lse.abs().max() <= LARGEST_PRECISE_LSE:
        return None
    # In 16 bits, the kernel would add up its blocks' gradients in 16 bits.
    d_out, q, k, v = (x.to(lse.dtype).contiguous() for x in (results.d_out, q, k, v))
    # In a row that one key dominates, the output's rounding would outweigh the gradients.
    out = results.out.to(lse.dtype) if merged else fused(q, k, v, scale, causal)[0]
    kernel = private.cpu_attention_backward
    return Gradients(*kernel(d_out, q, k, v, out.contiguous(), lse, 0.0, causal, scale=scale))


def doubtful_rows(lse: Tensor) -> Tensor | None:
    """The [batch, rows] that PyTorch's kernel may have got wrong, or None if there are none."""
    ones = lse / lse
    return ones.isnan().any(1) if math.isnan(ones.sum().item()) else None


def repair(
    q: Tensor, k: Tensor, v: Tensor, rules: Rules, first_row: int, doubtful: Tensor,
    out: Tensor, lse: Tensor,
) -> None:  # fmt: skip
    """Serve the doubtful rows of `out` and `lse`, which start at `first_row`, by the formula."""
    for item in doubtful.any(1).nonzero()[:, 0].tolist():
        one = slice(item, item + 1)
        own_rules, places = rules.of_items(one), doubtful[item].nonzero()[:, 0]
        for part in formula.split_rows(slice(int(places[0]), int(places[-1]) + 1), BLOCK_ROWS):
            if doubtful[item, part].any():
                rows = slice(first_row + part.start, first_row + part.stop)
                keys = _seen_keys(own_rules, rows)
                results = formula.attend(q[one], k[one], v[one], own_rules, rows, keys)
                out[one, :, part], lse[one, :, part] = results


def attend(q: Tensor, k: Tensor, v: Tensor, rules: Rules, out: Tensor, lse: Tensor) -> None:
    """Fill `out` and `lse`."""
    blocks: Iterable[tuple[slice, Keys]]
    if rules.q_len * rules.k_len < SCORES_WORTH_SKIPPING:
        every_row = slice(0, rules.q_len)
        blocks = [(every_row, rules.reach(every_row))]
    elif rules.differs_by_item():
        for item in range(len(q)):
            one = slice(item, item + 1)
            attend(q[one], k[one], v[one], rules.of_items(one), out[one], lse[one])
        return
    else:
        blocks = _visible_blocks(rules)
    for rows, keys in blocks:
        out[:, :, rows], lse[:, :, rows] = _attend_block(q, k, v, rules, rows, keys)


def _visible_blocks(rules: Rules) -> Iterator[tuple[slice, Keys]]:
    """Blocks of rows with the keys that they see. Neighbours that see the same keys are joined."""
    sample = slice(0, 1)
    planes = max(
        x.shape[:2].numel() if x is not None else 1
        for x in (rules.visible(sample, sample), rules.bias(sample, sample, torch.float32))
    )
    first, *others = formula.split_rows(slice(0, rules.q_len), BLOCK_ROWS)
    rows, keys = first, _seen_keys(rules, first)
    for more in others:
        more_keys = _seen_keys(rules, more)
        same = isinstance(keys, slice) and isinstance(more_keys, slice) and keys == more_keys
        if same and planes * (more.stop - rows.start) * rules.k_len <= BIAS_ENTRIES:
            rows = slice(rows.start, more.stop)
        else:
            yield rows, keys
            rows, keys = more, more_keys
    yield rows, keys


def seen_range(rules: Rules, rows: slice, floor: float = -math.inf) -> slice:
    """From the first key that any of these rows sees to the last. A bias up to `floor` hides."""
    keys = _list_seen(rules, rows, floor)
    return slice(int(keys[0]), int(keys[-1]) + 1) if len(keys) else slice(0, 0)


def _list_seen(rules: Rules, rows: slice, floor: float = -math.inf) -> Tensor:
    seen = torch.full((rules.k_len,), not rules.intervals)
    for starts, stops in rules.intervals:
        seen[max(int(starts[:, rows].min()), 0) : max(int(stops[:, rows].max()), 0)] = True
    if rules.mask is not None:
        reach = rules.reach(rows)
        block = mask_block(rules.mask, rows, reach)
        # A bias hides nothing, as a rule, and its first row is enough to tell.
        if block.shape[2] == 1 or not _any_visible(block[:1, :1, :1], 2, floor).all():
            seen[reach] &= _any_visible(block, 2, floor).any((0, 1))
    keys = seen.nonzero()[:, 0]
    if rules.function_tiles is not None:
        return rules.function_tiles.seen_keys(rules.positions[:, rows], keys)
    return keys


def _seen_keys(rules: Rules, rows: slice) -> Keys:
    keys = _list_seen(rules, rows)
    if len(keys) == 0:
        return slice(0, 0)
    start, stop = int(keys[0]), int(keys[-1]) + 1
    # Gathering copies K and V, which pays only if it leaves out many keys for many rows.
    gather = 4 * len(keys) < 3 * (stop - start) and rows.stop - rows.start >= ROWS_WORTH_GATHERING
    return keys if gather else slice(start, stop)


def _attend_block(
    q: Tensor, k: Tensor, v: Tensor, rules: Rules, rows: slice, keys: Keys
) -> tuple[Tensor, Tensor]:
    no_keys = isinstance(keys, slice) and keys.start >= keys.stop
    if no_keys or not is_linear(rules.variant):
        return formula.attend(q, k, v, rules, rows, keys)
    bias = additive_mask(rules, rows, keys, q.dtype)
    out, lse = fused(q[:, :, rows], k[:, :, keys], v[:, :, keys], rules.scale, bias=bias)
    doubtful = doubtful_rows(lse)
    if rules.sinks is not None:
        out = out * torch.sigmoid(lse - rules.sinks[:, None])[..., None]
        lse = torch.logaddexp(lse, rules.sinks[:, None])
    if doubtful is not None:
        repair(q, k, v, rules, rows.start, doubtful, out, lse)
    return out, lse


def additive_mask(rules: Rules, rows: slice, keys: Keys, dtype: torch.dtype) -> Tensor | None:
    # The query's dtype saves a copy where it is exact.
    exact = rules.slopes is None and (rules.mask is None or rules.mask.dtype == dtype)
    exact &= rules.functions is None
    bias = rules.bias(rows, keys, dtype if exact else wide_dtype(dtype))
    visible = rules.visible(rows, keys)
    if visible is None:
        return bias
    return as_bias(visible, dtype) if bias is None else torch.where(visible, bias, -math.inf)
