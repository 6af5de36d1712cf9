"""A `HeedfulCache` that grows, and whose sliding layers hold only their window."""

import copy
import random

import pytest
import torch
from tiny_models import (
    DEVICE,
    TOKENS,
    assert_close,
    assert_same_generation,
    cache_for,
    decoders,
    generate,
)

pytestmark = pytest.mark.usefixtures("transformers")


@pytest.fixture
def small_steps(monkeypatch):
    monkeypatch.setattr("heedful.integrations.transformers._layer.LEAST_GROWTH", 4)


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "gpt_oss"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"prefill_chunk_size": 3}], ids=str)
def test_it_needs_no_capacity(small_steps, name, options):
    ours, eager = decoders(name)
    found = generate(ours, TOKENS, 11, past_key_values=cache_for(ours, None), **options)
    assert_same_generation(found, generate(eager, TOKENS, 11, **options))


@pytest.mark.parametrize("capacity", [None, 200])
def test_any_sequence_of_steps_crops_and_copies(small_steps, capacity):
    (ours, eager), pick = decoders("gemma2", sliding_window=5), random.Random(0)
    tokens, length = torch.randint(1, 64, (2, 200), device=DEVICE), 0
    tokens[0, :2] = 0
    expected, cache = eager(tokens, tokens != 0).logits, cache_for(ours, capacity)
    for step in range(24):
        if step == 12:
            cache.activate_past_recording()
        end = length + (3 if step == 0 else pick.choice([1, 1, 2, 4, 5, 13]))
        logits = ours(tokens[:, length:end], tokens[:, :end] != 0, past_key_values=cache).logits
        real = tokens[:, length:end] != 0
        assert_close(logits[real], expected[:, length:end][real])
        if step >= 12:
            cache.crop(-(dropped := pick.randint(0, end - length)))
            end -= dropped
        cache, length = copy.deepcopy(cache), end


@pytest.mark.parametrize("quant", ["int8", "int4"])
def test_growing_keeps_what_was_quantized(small_steps, quant):
    ours = decoders("gemma2", head_dim=16)[0]
    assert_same_generation(
        *(generate(ours, TOKENS, 14, past_key_values=cache_for(ours, x, quant)) for x in (None, 32))
    )


def test_a_crop_past_the_window_is_refused_and_changes_nothing():
    ours, eager = decoders("gemma2", layer_types=["full_attention", "sliding_attention"])
    ours(TOKENS[1:, :6], past_key_values=(cache := cache_for(ours)))
    with pytest.raises(ValueError, match="sliding layers hold only their window"):
        cache.crop(-3)
    cache.crop(-1)
    found = ours(TOKENS[1:, 5:], past_key_values=cache).logits
    assert_close(found, eager(TOKENS[1:]).logits[:, 5:])


@pytest.mark.parametrize("capacity", [None, 768])
def test_for_gemma_3_it_is_no_larger_than_a_static_cache(transformers, capacity):
    kinds = ["sliding_attention"] * 5 + ["full_attention"]
    model = decoders("gemma3_text", num_hidden_layers=6, layer_types=kinds, sliding_window=128)[0]
    ours, static = cache_for(model, capacity), transformers.StaticCache(model.config, 768)
    for cache in (ours, static):
        for count in (600, 150, 1):
            model(torch.ones(1, count, dtype=int, device=DEVICE), past_key_values=cache)
    assert ours.nbytes == sum(x.keys.nbytes + x.values.nbytes for x in static.layers)
