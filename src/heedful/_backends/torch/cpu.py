"""Inference on the CPU, where reading a tensor is free: find the visible blocks, and fuse them.

A block goes to PyTorch's vectorised kernel. That kernel answers some rows wrongly (no visible
key, NaN, a scale that is not positive), but then their log-sum-exp is 0 or not finite, and the
formula serves them again.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from heedful._backends.torch import formula
from heedful._backends.torch.rules import Keys, Rules, corner_offset, mask_block
from heedful._core.problem import Problem, wide_dtype

BLOCK_ROWS = 192  # the fewest for which PyTorch's kernel takes 64 rows at a time
BIAS_ENTRIES = 2**23
SCORES_WORTH_SKIPPING = 2**17
REPAIR_ROWS = 32


def whole_call_is_causal(problem: Problem) -> bool | None:
    """`is_causal` if PyTorch's kernel serves the call in one piece with no mask, otherwise None."""
    variant = problem.variant
    if any(x is not None for x in problem.tensors[3:]) or variant.shared_prefix is not None:
        return None
    if variant.softcap is not None or problem.dim != problem.v_dim:
        return None
    offset = corner_offset(variant, problem.q_len, problem.k_len)
    if variant.left is not None and variant.left < problem.q_len - 1 + offset:
        return None
    if variant.right is None or variant.right + offset >= problem.k_len - 1:
        return False
    return True if variant.right + offset == 0 else None


def fused(
    q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool = False, bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    if q.stride(3) != 1 or k.stride(3) != 1 or v.stride(3) != 1:
        q, k, v = (x.clone(memory_format=torch.contiguous_format) for x in (q, k, v))
    batch, heads, rows, dim = q.shape
    kv_heads = k.shape[1]
    same_bias = bias is None or (bias.shape[1] == 1 and bias.shape[2] == 1)
    fold = heads > kv_heads and rows < BLOCK_ROWS and same_bias and not causal
    if fold:
        q = q.reshape(batch, kv_heads, -1, dim)
    out, lse = torch._scaled_dot_product_flash_attention_for_cpu(
        q, k, v, 0.0, causal, attn_mask=bias, scale=scale
    )
    if fold:
        return out.reshape(batch, heads, rows, dim), lse.reshape(batch, heads, rows)
    return out, lse


def is_trusted(lse: Tensor) -> bool:
    return not math.isnan((lse / lse).sum().item())


def attend(q: Tensor, k: Tensor, v: Tensor, rules: Rules, out: Tensor, lse: Tensor) -> None:
    """Fill `out` and `lse`."""
    if rules.q_len * rules.k_len < SCORES_WORTH_SKIPPING:
        every_row = slice(0, rules.q_len)
        blocks = iter([(every_row, rules.reach(every_row))])
    elif rules.differs_by_item():
        for item in range(len(q)):
            one = slice(item, item + 1)
            attend(q[one], k[one], v[one], rules.of_item(item), out[one], lse[one])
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


def _seen_keys(rules: Rules, rows: slice) -> Keys:
    seen = torch.full((rules.k_len,), not rules.intervals)
    for start, stop in rules.intervals:
        seen[max(int(start[:, rows].min()), 0) : max(int(stop[:, rows].max()), 0)] = True
    if rules.mask is not None:
        reach = rules.reach(rows)
        block = mask_block(rules.mask, rows, reach)
        if block.dtype == torch.bool:
            seen[reach] &= block.view(torch.uint8).amax((0, 1, 2)) != 0
        else:
            seen[reach] &= block.amax((0, 1, 2)) != -math.inf
    keys = seen.nonzero()[:, 0]
    if len(keys) == 0:
        return slice(0, 0)
    start, stop = int(keys[0]), int(keys[-1]) + 1
    # Gathering copies K and V, which pays only if it leaves out many keys for many rows.
    gather = 4 * len(keys) < 3 * (stop - start) and rows.stop - rows.start >= REPAIR_ROWS
    return keys if gather else slice(start, stop)


def _attend_block(
    q: Tensor, k: Tensor, v: Tensor, rules: Rules, rows: slice, keys: Keys
) -> tuple[Tensor, Tensor]:
    no_keys = isinstance(keys, slice) and keys.start >= keys.stop
    if no_keys or rules.variant.softcap is not None or q.shape[3] != v.shape[3]:
        return formula.attend(q, k, v, rules, rows, keys)
    bias = _additive_mask(rules, rows, keys, q.dtype)
    out, lse = fused(q[:, :, rows], k[:, :, keys], v[:, :, keys], rules.scale, bias=bias)
    doubtful = None if is_trusted(lse) else (lse / lse).isnan().any((0, 1))
    if rules.sinks is not None:
        out = out * torch.sigmoid(lse - rules.sinks[:, None])[..., None]
        lse = torch.logaddexp(lse, rules.sinks[:, None])
    if doubtful is not None:
        for part in formula.split_rows(slice(0, len(doubtful)), REPAIR_ROWS):
            if doubtful[part].any():
                again = slice(rows.start + part.start, rows.start + part.stop)
                out[:, :, part], lse[:, :, part] = formula.attend(q, k, v, rules, again, keys)
    return out, lse


def _additive_mask(rules: Rules, rows: slice, keys: Keys, dtype: torch.dtype) -> Tensor | None:
    # PyTorch's kernel takes the query's dtype or float32; the former saves a copy where exact.
    exact = rules.slopes is None and (rules.mask is None or rules.mask.dtype in (torch.bool, dtype))
    bias = rules.bias(rows, keys, dtype if exact else wide_dtype(dtype))
    visible = rules.visible(rows, keys)
    if visible is None:
        return bias
    return torch.where(visible, torch.zeros((), dtype=dtype) if bias is None else bias, -math.inf)
