"""Small models' perplexity with each form of cache, on Python's own documentation.

python benchmarks/cache_quality.py [MODEL ...] [--dtype float32] [--text FILE]
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from heedful.integrations.transformers import HeedfulCache, register

MODELS = [
    "EleutherAI/pythia-70m",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "openai-community/gpt2",
    "ibm-granite/granite-4.0-350m",
]
TEXT = " ".join(" ".join(topics[x] for x in ("types", "execmodel", "specialnames")).split())
ROWS, TOKENS = 3, 1024
FORMS = ["fp8", "int8", ("int8", "int4"), "int4"]


def perplexity(model: Any, rows: Tensor, quant: Any) -> float:
    losses = []
    for ids in rows.split(1):
        cache = HeedfulCache(model.config, TOKENS, quant) if quant else DynamicCache()
        # A prompt attends to its own exact keys. After one token, all are read from the cache.
        logits = [model(x, past_key_values=cache).logits for x in (ids[:, :1], ids[:, 1:-1])]
        losses.append(
            torch.nn.functional.cross_entropy(torch.cat(logits, 1)[0].float(), ids[0, 1:])
        )
    return torch.stack(losses).mean().exp().item()


@torch.no_grad()
def report(name: str, dtype: str, text: str) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[0]
    count = min(ROWS, len(ids) // TOKENS)
    rows = ids[: count * TOKENS].view(count, TOKENS).to(device)
    model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="heedful", dtype=dtype)
    exact = perplexity(model.to(device), rows, None)
    rises = (f"{quant}: {perplexity(model, rows, quant) / exact - 1:+.2%}" for quant in FORMS)
    print(f"{name}, {dtype}, from {exact:.2f}:", *rises, sep="\n  ", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--text", type=Path)
    arguments = parser.parse_args()
    register()
    for name in arguments.models:
        text = arguments.text.read_text("utf-8") if arguments.text else TEXT
        report(name, arguments.dtype, text)
