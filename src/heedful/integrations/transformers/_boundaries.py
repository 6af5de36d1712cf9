"""`cu_seq_lens_q` and `cu_seq_lens_k`: the boundaries of documents, as flash attention has them."""

from typing import Any

import torch
from torch import Tensor

NAMES = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


def check_boundaries(keywords: dict[str, Any], tokens: int) -> Tensor | None:
    """It raises if they are faulty. Where only the device can tell, it returns whether they are."""
    of_queries, of_keys = keywords["cu_seq_lens_q"], keywords.get("cu_seq_lens_k")
    if of_queries.dim() != 1 or of_queries.is_floating_point():
        raise ValueError(
            "cu_seq_lens_q: expected integers in one dimension, "
            f"found {of_queries.dtype} {list(of_queries.shape)}"
        )
    readable = of_queries.is_cpu and not torch.compiler.is_compiling()
    faulty: Tensor = (of_queries.diff() < 0).any() | (
        of_queries.clamp(0, tokens) != of_queries
    ).any()
    if readable and faulty:
        raise ValueError(
            f"cu_seq_lens_q: expected rising boundaries from 0 to {tokens}, "
            f"found {of_queries.tolist()}"
        )
    if of_keys is not None and of_keys is not of_queries:
        alike = of_keys.shape == of_queries.shape
        if alike:
            faulty = faulty | (of_keys.to(of_queries.device) != of_queries).any()
        if not alike or (readable and faulty):
            raise ValueError(
                "cu_seq_lens_k: expected the boundaries of cu_seq_lens_q, found others"
            )
    return None if readable else faulty


def documents_between(
    keywords: dict[str, Any], query: Tensor, k_len: int
) -> tuple[Tensor, Tensor | None]:
    """For a layer that brings boundaries of its own: the documents, and whether they are faulty."""
    batch, _, length, _ = query.shape
    if k_len != length:
        raise ValueError(
            f"cu_seq_lens_q: expected as many keys as queries, {length}, found {k_len}"
        )
    faulty = check_boundaries(keywords, batch * length)
    tokens = torch.arange(batch * length, device=query.device).view(batch, length)
    return torch.bucketize(tokens, keywords["cu_seq_lens_q"].to(query.device), right=True), faulty
