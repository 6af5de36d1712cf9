"""`HeedfulCache` in tiny random models, against "eager" with transformers' own cache."""

import copy
import itertools
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tiny_models import (
    DECODERS,
    DEVICE,
    GREEDY,
    PADDINGS,
    TOKENS,
    WHISPER,
    assert_close,
    assert_same_generation,
    cache_for,
    decoders,
    generate,
    pair,
)

import heedful
from heedful._tools.bench.timing import peak_memory

pytestmark = pytest.mark.usefixtures("transformers")


def rounding_cache(quant):
    """transformers' cache, holding what a quantized one stands for. The prompt is left exact."""
    from transformers import DynamicCache

    class Rounding(DynamicCache):
        def update(self, k, v, layer, *args, **kwargs):
            is_prompt = self.get_seq_length(layer) == 0
            k, v = super().update(k, v, layer)
            cache = heedful.KVCache(*k.shape, dtype=k.dtype, device=k.device, quant=quant)
            cache.append(k, v)
            return (k, v) if is_prompt else cache.dequantize()

    return Rounding()


@pytest.mark.parametrize("name", DECODERS)
def test_generation(name):
    ours, eager = decoders(name)
    cache = cache_for(ours, 11)
    for tokens in (TOKENS, TOKENS[1:], TOKENS[:, 3:5], TOKENS[1:, :1]):
        cache.reset()
        found = generate(ours, tokens, 5, past_key_values=cache)
        assert_same_generation(found, generate(eager, tokens, 5))
        assert cache.get_seq_length() == tokens.shape[1] + 4


@pytest.mark.parametrize("quant", [None, "fp8", "int4", ("int8", None)], ids=str)
def test_each_back_end_reads_what_was_stored(backend, quant):
    if backend.name == "hopper":
        pytest.skip("these models are in float32")
    # One layer, so that both sides round the very same keys.
    sizes = {"num_hidden_layers": 1, "layer_types": ["sliding_attention"], "head_dim": 16}
    ours, eager = (x.to(backend.device) for x in decoders("gpt_oss", **sizes))
    tokens = torch.cat([TOKENS[:, 2:], *[TOKENS[:, -3:]] * 4], 1).to(backend.device)
    assert_same_generation(
        generate(ours, tokens, 3, past_key_values=cache_for(ours, 20, quant)),
        generate(eager, tokens, 3, past_key_values=rounding_cache(quant)),
    )


@pytest.mark.parametrize("cache", ["heedful", "static", "dynamic"])
@pytest.mark.parametrize("backend", ["torch", "hopper"], indirect=True)
def test_half_precision_is_as_accurate_as_eager(backend, cache, transformers):
    """A left-padded prompt, a long continuation and single steps, each of which has its kernel."""
    sizes = {"head_dim": 64, "sliding_window": 200, "initializer_range": 0.1}
    ours, eager = (x.to(backend.device) for x in decoders("gemma2", **sizes))
    tokens = torch.randint(
        1, 64, (9 if backend.name == "hopper" else 2, 560), device=backend.device
    )
    tokens[1:, :70] = 0

    def logits(model, cache):
        parts = itertools.pairwise([0, 300, 556, 559, 560])
        found = [
            model(tokens[:, a:b], tokens[:, :b] != 0, past_key_values=cache).logits
            for a, b in parts
        ]
        return torch.cat(found, 1)[tokens != 0].float()

    caches = {
        "heedful": cache_for(ours, 700),
        "static": transformers.StaticCache(ours.config, 700),
        "dynamic": transformers.DynamicCache(config=ours.config),
    }
    truth = logits(eager, transformers.DynamicCache(config=eager.config))
    plain = logits(eager.bfloat16(), transformers.DynamicCache(config=eager.config))
    assert (logits(ours.bfloat16(), caches[cache]) - truth).norm() <= 2 * (plain - truth).norm()


@pytest.mark.parametrize("name", ["llama", "gemma2"])
@pytest.mark.parametrize("options", [{"num_beams": 3}, {"prefill_chunk_size": 3}], ids=str)
def test_beam_search_and_prefill_in_chunks(name, options):
    ours, eager = decoders(name)
    found = generate(ours, TOKENS, past_key_values=cache_for(ours), **options)
    assert_same_generation(found, generate(eager, TOKENS, **options))


def test_beam_search_moves_scales_and_centres_too():
    ours, eager = decoders("llama", num_hidden_layers=1, head_dim=16)
    assert_same_generation(
        generate(ours, TOKENS, 14, num_beams=3, past_key_values=cache_for(ours, 24, "int4")),
        generate(eager, TOKENS, 14, num_beams=3, past_key_values=rounding_cache("int4")),
    )


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_assisted_decoding(name):
    ours, eager = decoders(name)
    assistant = decoders("llama", initializer_range=0.2)[0]
    found = generate(
        ours, TOKENS[1:], 12, assistant_model=assistant, past_key_values=cache_for(ours)
    )
    assert_same_generation(found, generate(eager, TOKENS[1:], 12))


def test_a_prompt_is_copied_repeated_and_continued_after_padding():
    ours, eager = decoders("llama")
    prompt = cache_for(ours)
    ours(TOKENS[1:], past_key_values=prompt)
    tokens = torch.cat([TOKENS[1:].expand(2, -1), TOKENS], 1)
    for rows in ([0, 1], [0]):
        cache = copy.deepcopy(prompt)
        cache.batch_repeat_interleave(3)
        cache.batch_select_indices(torch.tensor(rows))
        found = generate(ours, tokens[rows], past_key_values=cache)
        assert_same_generation(found, generate(eager, tokens[rows]))


@pytest.mark.parametrize("quant", [None, "int8"])
def test_own_masks_and_output_attentions(quant):
    ours, eager = decoders("llama", num_hidden_layers=1, head_dim=16)
    mask, results = torch.randn(2, 1, 2, 7, device=DEVICE), []
    for model, cache in ((ours, cache_for(ours, 9, quant)), (eager, rounding_cache(quant))):
        model(TOKENS[:, :5], past_key_values=cache)
        out = model(TOKENS[:, 5:], mask, past_key_values=cache, output_attentions=True)
        results.append((out.logits, out.attentions[0][..., :7]))
    assert_close(*results)
    ours(TOKENS, past_key_values=(cache := cache_for(ours)))
    with pytest.raises(ValueError, match="attention_mask: expected from 9 to 32 keys, found 7"):
        ours(TOKENS[:, 5:], mask, past_key_values=cache)


def test_a_window_that_the_model_leaves_to_its_cache(transformers):
    ours, eager = decoders("llama", sliding_window=3)
    caches = cache_for(ours), transformers.DynamicCache(config=eager.config)
    for part in TOKENS.split([3, 1, 1, 1, 1], 1):
        assert_close(
            *(x(part, past_key_values=y).logits for x, y in zip((ours, eager), caches, strict=True))
        )


def test_encoder_decoder_models(transformers):
    t5 = {"vocab_size": 64, "d_model": 32, "d_kv": 8, "d_ff": 32, "decoder_start_token_id": 1}
    for name, auto_class, sizes, inputs in [
        ("t5", transformers.AutoModelForSeq2SeqLM, t5 | {"num_layers": 2}, PADDINGS["right"]),
        ("whisper", transformers.AutoModelForSpeechSeq2Seq, WHISPER, torch.randn(2, 8, 20)),
    ]:
        ours, eager = pair(auto_class, name, **sizes)
        inputs, search = inputs.to(DEVICE), transformers.GenerationMixin.generate
        options = GREEDY | {"max_new_tokens": 4, "min_new_tokens": 4, "disable_compile": True}
        both = transformers.EncoderDecoderCache(cache_for(ours), transformers.DynamicCache())
        assert_same_generation(
            search(ours, inputs, past_key_values=both, **options), search(eager, inputs, **options)
        )
        with pytest.raises(ValueError, match="serves self-attention alone"):
            search(ours, inputs, past_key_values=cache_for(ours), **options)


def test_a_step_takes_neither_the_capacitys_memory_nor_an_expanded_caches():
    model = decoders("llama", num_hidden_layers=1, head_dim=64)[0]
    caches = [cache_for(model, 2**16, quant) for quant in (None, "int4")]
    for cache in caches:
        model(TOKENS, past_key_values=cache)

        def step(cache=cache):
            model(TOKENS[:, :1], past_key_values=cache)

        assert peak_memory(step, torch.device(DEVICE)) < cache.nbytes / 10
    assert caches[0].nbytes == 2 * 2 * 2 * 2**16 * 64 * 4
    assert caches[1].nbytes < caches[0].nbytes / 3


def test_a_pass_that_failed_halfway_is_not_built_upon():
    ours, _ = decoders("llama")
    cache = cache_for(ours)
    ours(TOKENS[:, 3:], past_key_values=cache)
    failing = ours.model.layers[1].register_forward_pre_hook(lambda *_: 1 / 0)
    with failing, pytest.raises(ZeroDivisionError):
        ours(TOKENS[:, -1:], past_key_values=cache)
    with pytest.raises(RuntimeError, match="failed halfway"):
        ours(TOKENS[:, -1:], past_key_values=cache)
    cache.reset()
    assert_close(ours(TOKENS[:, 3:], past_key_values=cache).logits, ours(TOKENS[:, 3:]).logits)


def test_a_full_cache_raises_before_it_writes():
    ours, eager = decoders("llama")
    cache = cache_for(ours, 7)
    ours(TOKENS[:, :6], past_key_values=cache)
    with pytest.raises(heedful.CacheFullError, match=r"would hold 8 tokens.*capacity is 7"):
        ours(TOKENS[:, 5:], past_key_values=cache)
    assert_close(ours(TOKENS[:, 6:], past_key_values=cache).logits, eager(TOKENS).logits[:, 6:])


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("kv_heads", [2, 4])
def test_other_attention_cannot_read_it(attention, kv_heads):
    model = decoders("llama", num_key_value_heads=kv_heads)[0]
    model.set_attn_implementation(attention)
    with pytest.raises((TypeError, AttributeError), match='only by attn_implementation="heedful"'):
        model(TOKENS, past_key_values=cache_for(model))


def test_bad_arguments(transformers):
    from heedful.integrations.transformers import HeedfulCache

    config = transformers.LlamaConfig()
    for arguments, kind, message in [
        ((None, 8), TypeError, "config: expected a model's config, found NoneType"),
        ((config, 0), ValueError, "capacity: expected an integer of 1 or more"),
        ((config, 8, "int3"), ValueError, "quant: expected"),
        ((transformers.FalconH1Config(), 8), ValueError, "keep only keys and values"),
    ]:
        with pytest.raises(kind, match=message):
            HeedfulCache(*arguments)


def test_the_benchmark_of_whole_models_runs():
    script = Path(__file__).parents[2] / "benchmarks" / "models.py"
    result = subprocess.run([sys.executable, script, "--tiny"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("tokens/s") == 13
    assert "48 cached values for each token and layer" in result.stdout
    assert result.stdout.count("times as fast as sdpa") == 2
