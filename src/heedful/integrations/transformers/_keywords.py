"""What a model's keywords ask of attention. One that changes the result is honoured or refused."""

import inspect
import sys
from typing import Any

import torch

from heedful._spec.options import Window

HONOURED = frozenset({
    "cu_seq_lens_k", "cu_seq_lens_q", "output_attentions", "position_bias", "position_ids",
    "s_aux", "sinks", "sliding_window", "softcap",
})  # fmt: skip
HARMLESS = frozenset({"deterministic", "max_length_k", "max_length_q", "use_cache"})
_IDLE = HARMLESS | {"position_ids"}  # where each query sees every key
# These choose keys or change scores, in transformers or in the libraries that it calls.
REFUSED = frozenset({
    "alibi", "alibi_slopes", "block_indices", "block_mask", "cache", "head_mask", "indices",
    "score_mod", "window_size",
})  # fmt: skip


def are_idle(keywords: dict[str, Any]) -> bool:
    """Whether they leave a call alone in which each query sees every key."""
    for name, value in keywords.items():
        if not (name in _IDLE or value is None or (value is False and name in HONOURED)):
            return False
    return True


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
