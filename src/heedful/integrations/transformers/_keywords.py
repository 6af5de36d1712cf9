"""What a model's keywords ask of attention. One that changes the result is honoured or refused."""

import inspect
import sys
from typing import Any

import torch
from torch import Tensor

from heedful._core.call import Window

HONOURED = frozenset({
    "cu_seq_lens_k", "cu_seq_lens_q", "output_attentions", "position_bias", "position_ids",
    "s_aux", "sinks", "sliding_window", "softcap",
})  # fmt: skip
SHAPING = HONOURED - {"position_ids"}  # those that matter to a single query
HARMLESS = frozenset({"deterministic", "max_length_k", "max_length_q", "use_cache"})
# These choose keys or change scores, in transformers or in the libraries that it calls.
REFUSED = frozenset({
    "alibi", "alibi_slopes", "block_indices", "block_mask", "cache", "head_mask", "indices",
    "score_mod", "window_size",
})  # fmt: skip


def refuse_others(module: torch.nn.Module, keywords: dict[str, Any]) -> None:
    """Models pass on all that they were called with, so most unknown keywords mean nothing here."""
    for name, value in keywords.items():
        if value is None or name in HONOURED or name in HARMLESS:
            continue
        if name in REFUSED or _eager_takes(type(module).__module__, name):
            raise ValueError(
                f"{name}: heedful cannot honour this argument of {type(module).__name__}; "
                'load the model with attn_implementation="sdpa" or "eager"'
            )


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _eager_takes(source: str, name: str) -> bool:
    eager = getattr(sys.modules.get(source), "eager_attention_forward", None)
    return eager is not None and name in inspect.signature(eager).parameters


def window_of(keywords: dict[str, Any], causal: bool) -> Window | None:
    """For a call without a mask. `sliding_window` counts the query itself, or is a pair."""
    size = keywords.get("sliding_window")
    if isinstance(size, (tuple, list)):
        left, right = (None if side < 0 else side for side in size)
    else:
        left = right = size - 1 if size else None
    return (left, 0) if causal else None if left is None and right is None else (left, right)


def documents_of(
    query: Tensor, k_len: int, kept: Tensor | None, by_position: bool, keywords: dict[str, Any]
) -> Tensor | None:
    """Packed documents. transformers overlooks them if there is a cache or any padding mask."""
    batch, _, length, _ = query.shape
    if (boundaries := keywords.get("cu_seq_lens_q")) is not None:
        _check_packing(boundaries, keywords.get("cu_seq_lens_k"), length, k_len)
        tokens = torch.arange(batch * length, device=query.device).view(batch, length)
        return torch.bucketize(tokens, boundaries.to(query.device), right=True)

    positions = keywords.get("position_ids")
    if positions is None or not by_position or length == 1 or k_len != length:
        return None
    if positions.dim() != 2 or positions.shape[1] != length:
        return None
    starts = positions == 0
    if kept is not None:
        starts = starts & kept  # padding may have position 0 too
    if starts.is_cpu and not torch.compiler.is_compiling() and not starts[:, 1:].any():
        return None
    documents: Tensor = starts.cumsum(1)
    return documents


def _check_packing(of_queries: Tensor, of_keys: Tensor | None, q_len: int, k_len: int) -> None:
    if k_len != q_len:
        raise ValueError(f"cu_seq_lens_q: expected as many keys as queries, {q_len}, found {k_len}")
    if of_keys is None or of_keys is of_queries:
        return
    complaint = "cu_seq_lens_k: expected the boundaries of cu_seq_lens_q, found others"
    readable = of_keys.is_cpu and not torch.compiler.is_compiling()
    if of_keys.shape != of_queries.shape or (readable and (of_keys != of_queries).any()):
        raise ValueError(complaint)
    torch._assert_async((of_keys == of_queries).all(), complaint)
