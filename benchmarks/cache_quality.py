"""The perplexity of SmolLM2-135M with each form of cache, on Python's own documentation."""

import functools
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import heedful

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = " ".join(" ".join(topics[x] for x in ("types", "execmodel", "specialnames")).split())
ROWS, TOKENS = 3, 1024
FORMS = [None, "fp8", "int8", ("int8", "int4"), "int4"]


def attend(
    quant: Any, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    """Every key is read from the cache, each query's own included."""
    cache = heedful.KVCache(*k.shape, dtype=k.dtype, device=k.device, quant=quant)
    return heedful.cached_attention(q, cache, k, v, scale=scaling).transpose(1, 2), None


@torch.no_grad()
def report(dtype: torch.dtype) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    ids = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
    ids = ids[0, : ROWS * TOKENS].view(ROWS, TOKENS).to(device)
    exact = None
    for quant in FORMS:
        AttentionInterface.register("through_cache", functools.partial(attend, quant))
        model = AutoModelForCausalLM.from_pretrained(
            MODEL, attn_implementation="through_cache", dtype=dtype
        ).to(device)
        perplexity = model(ids, labels=ids).loss.exp().item()
        exact = exact or perplexity
        print(f"{dtype}, quant={quant}: {perplexity:.3f} ({perplexity / exact - 1:+.2%})")


if __name__ == "__main__":
    report(torch.float32)
    report(torch.bfloat16)
