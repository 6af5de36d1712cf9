"""Tiny random models under `torch.compile` and in CUDA graphs."""

import shutil

import pytest
import torch
from conftest import HAS_GPU, unavailable
from tiny_models import (
    TOKENS,
    assert_close,
    assert_same_generation,
    cache_for,
    compiling,
    decoders,
    generate,
)
from torch._dynamo.testing import CompileCounterWithBackend

from heedful import CacheFullError

pytestmark = pytest.mark.usefixtures("transformers")


def test_generation_compiles_with_a_static_cache():
    ours, eager = decoders("llama")
    found = generate(
        ours, TOKENS, cache_implementation="static", compile_config=compiling("aot_eager")
    )
    assert_same_generation(found, generate(eager, TOKENS))


def test_compiles_whole():
    ours, eager = decoders("llama")
    real = TOKENS != 0
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_close(*(x(TOKENS, attention_mask=real).logits[real] for x in (compiled, eager)))


def test_layers_compile_one_by_one():
    ours, eager = decoders("gemma2")
    for layer in ours.model.layers:
        layer.compile(fullgraph=True, backend="aot_eager")
    for tokens in (TOKENS, TOKENS[:, 1:], TOKENS[1:]):
        real = tokens != 0
        assert_close(*(x(tokens, real, use_cache=False).logits[real] for x in (ours, eager)))


@pytest.mark.parametrize(
    ("name", "quant", "options"),
    [("llama", "int8", {}), ("gemma2", None, {}), ("llama", None, {"prefill_chunk_size": 4})],
)
def test_generation_compiles_once(backend, name, quant, options):
    if backend.name == "hopper":
        pytest.skip("these models are in float32")
    ours = decoders(name)[0].to(backend.device)
    tokens, counter = TOKENS.to(backend.device), CompileCounterWithBackend("aot_eager")
    config = compiling(lambda *graph: counter(*graph))  # `generate` copies all but functions
    expected = generate(ours, tokens, past_key_values=cache_for(ours, quant=quant), **options)
    frames = []
    for new in (2, 4):
        cache = cache_for(ours, 10, quant)
        found = generate(ours, tokens, new, past_key_values=cache, compile_config=config, **options)
        frames.append(counter.frame_count)
    assert_same_generation(found, expected)
    assert cache.get_seq_length() == 10
    assert 0 < frames[0] <= frames[1] <= (4 if options else 1)


def test_generation_through_inductor():
    """On a GPU, with CUDA graphs."""
    if not shutil.which("g++"):
        unavailable("g++", "Inductor needs it")
    ours = decoders("llama", num_hidden_layers=1, head_dim=16)[0]
    cache = cache_for(ours, quant="int8")
    expected = generate(ours, TOKENS, 6, past_key_values=cache)
    for _ in range(2):
        cache.reset()
        found = generate(
            ours, TOKENS, 6, past_key_values=cache, compile_config=compiling("inductor")
        )
        assert_same_generation(found, expected)
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == 0


def test_a_whole_forward_pass_compiles_and_says_when_it_is_full():
    ours, eager = decoders("mistral")
    step, cache = torch.compile(ours, fullgraph=True, backend="aot_eager"), cache_for(ours, 7)
    parts = [step(x, past_key_values=cache).logits for x in TOKENS.split([4, 1, 1, 1], 1)]
    assert_close(torch.cat(parts, 1), eager(TOKENS).logits)
    assert step(TOKENS[:, :1].clone(), past_key_values=cache).logits.isnan().all()
    with pytest.raises(CacheFullError, match="gave NaN"):
        cache.get_seq_length()


def test_a_step_replays_in_a_cuda_graph_of_ones_own():
    if not HAS_GPU:
        unavailable("torch-gpu", "it needs a GPU")
    ours, eager = decoders("llama")
    cache, token, graph = cache_for(ours), TOKENS[:, 3:4].clone(), torch.cuda.CUDAGraph()
    for part in TOKENS[:, :4].split([3, 1], 1):
        ours(part, past_key_values=cache)
    with torch.cuda.graph(graph):
        logits = ours(token, past_key_values=cache).logits
    for place in range(4, 7):
        token.copy_(TOKENS[:, place : place + 1])
        graph.replay()
        assert_close(logits[:, 0], eager(TOKENS).logits[:, place])
        assert cache.get_seq_length() == place + 1
