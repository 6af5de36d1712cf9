"""examples/serve.py gives each request the tokens that `generate` gives it alone."""

import runpy
from pathlib import Path

import pytest
import torch
from conftest import HAS_GPU, download, require_module

DEVICE = "cuda" if HAS_GPU else "cpu"


@pytest.fixture(scope="module")
def example():
    require_module("transformers")
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / "serve.py"))


def test_requests_that_come_and_go(example):
    name = download("HuggingFaceTB/SmolLM2-135M-Instruct")
    model = example["AutoModelForCausalLM"].from_pretrained(name, dtype=torch.float32).to(DEVICE)
    text = (
        "The river rises in the hills, runs north through three towns, and meets the sea at a port"
    )
    words = example["AutoTokenizer"].from_pretrained(name)(text).input_ids
    requests = [example["Request"](words[:n], new) for n, new in ((20, 3), (1, 6), (17, 1), (9, 4))]
    expected = [
        model.generate(torch.tensor([x.prompt], device=DEVICE), max_new_tokens=x.most_new_tokens)
        for x in requests
    ]
    engine = example["Engine"](model, rows=3, step_tokens=12, capacity=32, pages=4)
    for request in requests[:3]:
        engine.add(request)
    engine.step()
    engine.add(requests[3])
    assert len(list(engine.run())) == 4
    assert [x.prompt + x.answer for x in requests] == [x[0].tolist() for x in expected]
    assert engine.caches[0].free_pages == 4
    with pytest.raises(ValueError, match="at most 32 tokens"):
        engine.add(example["Request"](words, 20))
