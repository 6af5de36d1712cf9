"""The calls that common models make, and random ones like them."""

import random
from dataclasses import replace
from typing import Any

from heedful._tools.bench.everyday import EverydayCase

MOST_FLOPS = 4e11  # of a drawn case: about a millisecond on an H100
MOST_ENTRIES = 2**26  # of any of its tensors


def _call(name: str, batch: int, heads: int, length: int, dim: int, **more: Any) -> EverydayCase:
    return EverydayCase(batch, heads, more.pop("kv_heads", heads), length, dim, name, **more)


MODELS = [
    _call("ViT-B/16", 128, 12, 197, 64),
    _call("ViT-B/16, one image", 1, 12, 197, 64),
    _call("CLIP text", 256, 8, 77, 64, causal=True, dtype="float16"),
    _call("SigLIP", 32, 16, 729, 72),
    _call("Swin windows", 4096, 3, 49, 32, mask="shared bias"),
    _call("SAM windows", 100, 16, 196, 80, mask="bias"),
    _call("BERT, padded to 128", 64, 12, 128, 64, mask="padding"),
    _call("BERT, padded to 512", 32, 12, 512, 64, mask="padding"),
    _call("BERT, additive padding", 32, 12, 512, 64, mask="additive padding"),
    _call("MiniLM, float32", 64, 12, 128, 32, mask="padding", dtype="float32"),
    _call("T5", 16, 12, 512, 64, mask="shared bias"),
    _call("GPT-2 with dropout", 12, 12, 1024, 64, causal=True, dropout=0.1),
    _call("Phi-3", 2, 32, 4096, 96, causal=True),
    _call("Llama, additive causal mask", 4, 32, 2048, 128, kv_heads=8, mask="additive causal"),
    _call("DeepSeek prefill", 1, 64, 4096, 192, v_dim=128, causal=True),
    _call("SD 1.5 self", 2, 8, 4096, 40, dtype="float16"),
    _call("SD 1.5 deep", 2, 8, 256, 160, dtype="float16"),
    _call("SDXL cross", 2, 10, 77, 64, queries=4096, dtype="float16"),
    _call("Wan cross", 1, 40, 512, 128, queries=32760),
    _call("Qwen-Image, padded text", 2, 24, 4224, 128, mask="padding"),
    _call("temporal attention", 8192, 8, 16, 64, dtype="float16"),
    _call("AlphaFold triangle", 256, 4, 256, 32, mask="shared bias"),
    _call("time series, float32", 32, 8, 512, 64, dtype="float32"),
    _call("float32, head dim 128", 4, 16, 1024, 128, causal=True, dtype="float32"),
    _call("Perceiver", 8, 8, 16384, 64, queries=64),
    _call("one decoding step", 1, 32, 1000, 128, kv_heads=8, queries=1),
]
WIDE_MODELS = [
    _call("Gemma 4 global", 1, 16, 8192, 512, kv_heads=2, causal=True),
    _call("VAE", 1, 1, 16384, 512),
]

_USUAL_DIMS, _ODD_DIMS = (32, 64, 64, 128), (40, 48, 72, 80, 96, 160, 192, 256)
# Each kind's range of keys, its head dims, and what else it fixes. A pair is a range to draw from.
_KINDS: dict[str, tuple[tuple[int, int], tuple[int, ...], dict[str, Any]]] = {
    "short rows": ((16, 256), _USUAL_DIMS, {}),
    "images": ((196, 4096), _USUAL_DIMS, {}),
    "odd head dims": ((64, 4096), _ODD_DIMS, {}),
    "causal": ((64, 4096), (64, 96, 128), {"causal": True}),
    "dropout": ((64, 2048), (64, 128), {"causal": True, "dropout": 0.1}),
    "padding": ((32, 2048), _USUAL_DIMS, {"mask": "padding"}),
    "additive padding": ((32, 2048), _USUAL_DIMS, {"mask": "additive padding"}),
    "additive causal": ((128, 2048), (64, 128), {"mask": "additive causal"}),
    "shared bias": ((36, 512), (32, 64), {"mask": "shared bias"}),
    "bias": ((49, 512), (32, 64, 80), {"mask": "bias"}),
    "few keys": ((16, 512), (40, 64, 128), {"queries": (1024, 16384)}),
    "few queries": ((1024, 16384), (64, 128), {"queries": (2, 128)}),
    "decoding": ((128, 8192), (64, 128), {"queries": (1, 1)}),
    "float32": ((32, 1024), _USUAL_DIMS, {"dtype": "float32"}),
}
_GROUPED_KINDS = ("causal", "additive causal", "decoding")


def draw_cases(count: int, seed: int) -> list[EverydayCase]:
    """The kinds take turns. Each case is different."""
    chance, kinds = random.Random(seed), list(_KINDS)
    cases: dict[EverydayCase, None] = {}
    while len(cases) < count:
        cases[_draw(chance, kinds[len(cases) % len(kinds)])] = None
    return sorted(cases, key=lambda x: kinds.index(x.name))


def _draw(chance: random.Random, kind: str) -> EverydayCase:
    def between(least: int, most: int) -> int:
        """Evenly in the logarithm. Half of the lengths are multiples of 16, as in models."""
        size: int = round(least * (most / least) ** chance.random())
        return size - size % 16 if size >= 32 and chance.random() < 0.5 else size

    keys, dims, fixed = _KINDS[kind]
    more: dict[str, Any] = {"dtype": chance.choice([None, None, None, "float16"])}
    more |= {name: between(*x) if isinstance(x, tuple) else x for name, x in fixed.items()}
    heads = chance.choice([4, 8, 12, 16, 24, 32])
    if kind in _GROUPED_KINDS:
        more["kv_heads"] = heads // chance.choice([1, 4])
    case = _call(kind, 1, heads, between(*keys), chance.choice(dims), **more)
    scores = heads * case.q_len * case.length
    entries = max(heads * max(case.q_len, case.length) * case.dim, scores * (kind == "bias"))
    most = min(MOST_FLOPS / (4 * scores * case.dim), MOST_ENTRIES / entries)
    return replace(case, batch=max(round(most / 64 ** chance.random()), 1))
