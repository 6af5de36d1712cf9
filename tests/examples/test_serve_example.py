"""examples/serve.py gives each request the tokens that it would get alone and with no cache."""

import runpy
from pathlib import Path

import pytest
import torch
from conftest import HAS_GPU
from torch.nn.functional import scaled_dot_product_attention

import heedful

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "serve.py"))
DEVICE = "cuda" if HAS_GPU else "cpu"


def test_answers_match_plain_pytorch():
    model = EXAMPLE["Model"]().to(DEVICE)
    sizes = [(40, 9), (1, 30), (17, 1), (3, 20), (16, 17)]
    requests = [(torch.randint(1000, (length,)).tolist(), new) for length, new in sizes]
    answers = EXAMPLE["serve"](model, requests, rows=2)
    for (prompt, new), answer in zip(requests, answers, strict=True):
        heads = model.qkv(torch.tensor(prompt + answer, device=DEVICE)).unflatten(1, (-1, 64))
        q, k, v = heads.transpose(0, 1).split([8, 2, 2])
        out = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        following = model.logits(out.transpose(0, 1).flatten(1)).argmax(1).tolist()
        assert answer == following[-new - 1 : -1]


def test_a_request_that_outgrows_its_row_is_an_error():
    with pytest.raises(heedful.CacheFullError):
        EXAMPLE["serve"](EXAMPLE["Model"]().to(DEVICE), [([1] * 250, 20)], rows=2)
