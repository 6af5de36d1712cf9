"""Top-k attention: the keys, or blocks of keys, that a layer's indexer chose for each query."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from heedful.integrations.transformers._keys import Keys
from heedful.integrations.transformers._pattern import Pattern


class Blocks(NamedTuple):
    """Chosen blocks, with the only record of padding that their layer has."""

    indices: Tensor
    # [batch, slots + 1]: how many real tokens precede each. Empty slots put negative ones in front.
    counts: Tensor

    def pattern(self, q_len: int, k_len: int) -> Pattern:
        counts, empty = self.counts, -self.counts[:, :1]
        places = torch.arange(k_len, device=counts.device) + empty
        kept = counts.diff(dim=1).gather(1, places.clamp(max=counts.shape[1] - 2)) > 0
        lengths = None if q_len == k_len else (counts.shape[1] - 1 - empty[:, 0]).int()
        return Pattern((None, 0), kept, lengths=lengths)


class TopK(NamedTuple):
    """In place of the mask that a layer makes of its indices, which not all pass as a keyword."""

    indices: Tensor


class Chosen(NamedTuple):
    indices: Tensor  # [batch, 1 or kv_heads, queries, n]
    block: int

    def among(self, keys: Keys) -> dict[str, Any]:
        """As options. An indexer with too few keys to choose from names empty slots too."""
        lengths = keys.pattern.lengths
        live = keys.width if lengths is None else lengths[:, None, None, None]
        indices = self.indices.masked_fill(self.indices * self.block >= live, -1)
        return {"indices": indices, "index_block": self.block}


def take_chosen(module: Any, keywords: dict[str, Any]) -> Chosen | None:
    """Takes them out of the keywords. Those that it leaves are refused."""
    indices, blocks = keywords.get("indices"), keywords.get("block_indices")
    if indices is not None and hasattr(module, "indexer"):
        del keywords["indices"]
        return Chosen(indices[:, None] if indices.dim() == 3 else indices, 1)
    if isinstance(blocks, Blocks):
        return Chosen(keywords.pop("block_indices").indices, module.indexer.block_size)
    # In transformers 5.17 the mask comes with them, as for any other layer.
    if blocks is not None and hasattr(getattr(module, "indexer", None), "build_block_mask"):
        return Chosen(keywords.pop("block_indices"), module.indexer.block_size)
    return None
