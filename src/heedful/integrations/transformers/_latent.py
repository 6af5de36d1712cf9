"""Latent attention (MLA), where one vector a token is expanded to every head's key and value.

The expansion is linear, so it can be applied to the queries and the output in place of the keys.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from heedful._spec import torch_private as private
from heedful._spec.kv_source import Reading
from heedful.integrations.transformers._stored import Opaque

# At DeepSeek's widths, expanding the keys takes fewer operations from 171 queries on.
MOST_ABSORBED = 128


class Latent(Opaque):
    """Stands for a layer's keys and values, which its `expand_kv` would have computed."""

    def __init__(self, module: Any, expand: Callable[..., Any], front: Any, tail: Any) -> None:
        """The front and the tail of the vectors are tensors, or both the same `Stored`."""
        (batch, _, length, _), rank = front.shape, module.kv_lora_rank
        dim = module.qk_nope_head_dim + module.qk_rope_head_dim
        super().__init__((batch, module.num_heads, length, dim))
        self.module, self._expand, self.parts = module, expand, (front, tail)
        self.reading = Reading(length, rank + module.qk_rope_head_dim, rank, latent=True)

    def is_worth_absorbing(self, q_len: int, k_len: int, has_indices: bool = False) -> bool:
        """Chosen keys are gathered for each query, so it pays that all heads share them."""
        is_cheaper = has_indices or (q_len <= MOST_ABSORBED and q_len < k_len)
        return is_cheaper and _is_plain(self.module.kv_b_proj)

    def expand(self, front: Tensor, tail: Tensor) -> tuple[Tensor, Tensor]:
        tail = tail[..., : self.module.qk_rope_head_dim]  # a cache has a spare in place of none
        k, v = self._expand(self.module, front, tail)
        return k, v

    def absorb(self, query: Tensor) -> Tensor:
        """Its products with the latent vectors are the scores."""
        split = self.module.qk_nope_head_dim
        front = torch.einsum("bhqd,hdr->bhqr", query[..., :split], self._weights()[:, :split])
        return torch.cat([front, query[..., split:].to(front.dtype)], 3)

    def to_values(self, out: Tensor) -> Tensor:
        """From averages of the latent vectors' fronts, `[batch, heads, queries, rank]`."""
        weights = self._weights()[:, self.module.qk_nope_head_dim :]
        return torch.einsum("bhqr,hdr->bhqd", out, weights)

    def _weights(self) -> Tensor:
        module = self.module
        weight: Tensor = module.kv_b_proj.weight
        return weight.view(-1, module.qk_nope_head_dim + module.v_head_dim, weight.shape[1])


def _is_plain(layer: Any) -> bool:
    """A layer that is quantized, adapted, offloaded or hooked is more than its weight."""
    if type(layer) is not torch.nn.Linear or layer.bias is not None or "forward" in layer.__dict__:
        return False
    return type(layer.weight) in (torch.nn.Parameter, Tensor) and not private.has_hooks(layer)
