"""A layer whose mask is a `BlockMask`."""

from typing import Any

import torch
from torch import Tensor

from heedful._api.flex import flex_attention
from heedful.integrations.transformers._keywords import refuse_others
from heedful.integrations.transformers._latent import Latent
from heedful.integrations.transformers._stored import Stored

_REFUSED = ("cu_seq_lens_q", "dropout", "output_attentions", "precision")


def attend_within_blocks(
    module: torch.nn.Module, query: Tensor, key: Any, value: Any, block_mask: Any,
    options: dict[str, Any], keywords: dict[str, Any],
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """The result leaves sinks to the caller, and has `lse` if there are any."""
    refuse_others(module, keywords)
    for name in _REFUSED:
        asked = options.get(name, keywords.get(name))
        if isinstance(asked, Tensor) or asked:
            raise ValueError(f"{name}: heedful cannot honour this together with a BlockMask")
    if isinstance(key.parts[0] if isinstance(key, Latent) else key, Stored):
        raise ValueError("attention_mask: a HeedfulCache cannot be read through a BlockMask")
    if isinstance(key, Latent):
        key, value = key.expand(*key.parts)
    softcap, bias = options["softcap"], keywords.get("position_bias")
    if bias is not None:
        bias = bias.expand(*query.shape[:3], key.shape[2])

    def score_mod(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        score = score if softcap is None else softcap * torch.tanh(score / softcap)
        return score if bias is None else score + bias[b, h, q_idx, kv_idx]

    found = flex_attention(
        query, key, value, None if softcap is None and bias is None else score_mod, block_mask,
        options["scale"], enable_gqa=True, return_lse=options["return_lse"],
    )  # fmt: skip
    return found if options["return_lse"] else (found, None)
