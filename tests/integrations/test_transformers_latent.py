"""Models with latent (MLA) and top-k attention, against "eager"."""

import pytest
import torch
from tiny_models import (
    DEVICE,
    LATENT,
    assert_close,
    assert_same_generation,
    cache_for,
    compiling,
    decoders,
    generate,
)

from heedful._ops import attention_ops, cache_ops

pytestmark = pytest.mark.usefixtures("transformers")
TOKENS = torch.randint(1, 64, (2, 11), generator=torch.Generator().manual_seed(0)).to(DEVICE)
TOKENS[0, :3] = 0
# With few heads, an indexer's scores tie at zero, and its choice follows the rounding.
INDEXER = {"index_topk": 4, "index_n_heads": 16, "index_head_dim": 16}
MODELS = {
    "deepseek_v2": LATENT,
    "deepseek_v3": LATENT,
    "deepseek_v32": LATENT | INDEXER,
    "minimax_m3_vl_text": {
        "head_dim": 16, "rotary_dim": 8, "index_n_heads": 2, "index_head_dim": 16,
        "index_block_size": 2, "index_topk_blocks": 3, "dense_intermediate_size": 32,
        "mlp_layer_types": ["dense"] * 2,
        "sparse_attention_config": {"sparse_attention_freq": [1, 1]},
    },
}  # fmt: skip


def models(name, **changes):
    return decoders(name, **MODELS[name] | changes)


def is_old(transformers):
    return hasattr(transformers.cache_utils, "DynamicIndexedLayer")


def tokens_for(transformers, name):
    """In transformers 5.17, MiniMax's indexer scores the padding, whose states mean nothing."""
    return TOKENS.clamp(min=1) if name.startswith("minimax") and is_old(transformers) else TOKENS


@pytest.mark.parametrize("name", MODELS)
def test_logits_and_gradients(transformers, name):
    tokens = tokens_for(transformers, name)
    results, real = [], tokens != 0
    for model in models(name):
        with torch.enable_grad():
            logits = model.train()(tokens, attention_mask=real).logits[real]
            logits.square().mean().backward()
        results.append((logits, {x: y.grad for x, y in model.named_parameters()}))
    assert_close(*results)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"prefill_chunk_size": 4}], ids=str)
def test_generation_with_each_cache(transformers, name, options):
    (ours, eager), tokens = models(name), tokens_for(transformers, name)
    expected = generate(eager, tokens, **options)
    caches = [{}, {"cache_implementation": "static"}]
    if not (name.startswith("minimax") and is_old(transformers)):  # its layers are its own
        caches += [{"past_key_values": cache_for(ours, x)} for x in (None, 20)]
    for cache in caches:
        assert_same_generation(generate(ours, tokens, **options, **cache), expected)


@pytest.mark.parametrize("name", ["deepseek_v32", "minimax_m3_vl_text"])
def test_chosen_keys_reach_the_kernel_without_a_dense_mask(transformers, name, monkeypatch):
    if name == "deepseek_v32" and is_old(transformers):
        pytest.skip("in this version of transformers, the indexer itself needs a dense mask")
    calls = []

    def noting(attend):
        return lambda tensors, *x, **y: calls.append(tensors) or attend(tensors, *x, **y)

    # On a GPU, a short prompt with left padding is read as a cache.
    monkeypatch.setattr(attention_ops, "attention", noting(attention_ops.attention))
    monkeypatch.setattr(cache_ops, "attend", noting(cache_ops.attend))
    models(name)[0](TOKENS, attention_mask=TOKENS != 0)
    assert len(calls) == 2
    assert all(x.indices is not None and (x.mask is None or x.mask.shape[2] == 1) for x in calls)


@pytest.mark.parametrize("local", [2, 128], ids=["some keys", "all keys"])
def test_a_layer_that_hands_over_its_choice_only_as_a_mask(transformers, local):
    if "kolibri1_1" not in transformers.CONFIG_MAPPING:
        pytest.skip("this version of transformers has no such model")
    sizes = {
        "layer_types": ["indexed_attention"] * 2, "head_dim": 16, "index_num_heads": 2,
        "index_topk": 2, "index_num_sink_tokens": 1, "index_num_local_tokens": local,
    }  # fmt: skip
    pair, real = decoders("kolibri1_1", **sizes), TOKENS != 0
    assert_close(*(x(TOKENS, attention_mask=real).logits[real] for x in pair))
    assert_same_generation(*(generate(x, TOKENS) for x in pair))


@pytest.mark.parametrize("cache", ["heedful", "dynamic", "static"])
def test_a_step_does_not_expand_the_cache(backend, cache, monkeypatch):
    if backend.name in ("hopper", "vulkan"):
        pytest.skip("it serves no latent cache in float32")
    ours, eager = (x.to(backend.device) for x in models("deepseek_v3", num_hidden_layers=1))
    tokens = TOKENS.to(backend.device)
    expected, expanded, linear = generate(eager, tokens), [], torch.nn.Linear.forward

    def noting(layer, x):
        if layer is ours.model.layers[0].self_attn.kv_b_proj:
            expanded.append(x.shape[2])
        return linear(layer, x)

    monkeypatch.setattr(torch.nn.Linear, "forward", noting)
    held = cache_for(ours, 16)
    given = {"past_key_values": held} if cache == "heedful" else {"cache_implementation": cache}
    assert_same_generation(generate(ours, tokens, **given), expected)
    assert expanded == [11]
    assert cache != "heedful" or held.nbytes == 2 * 16 * (16 + 8) * 4


def test_a_projection_that_is_more_than_its_weight_is_called():
    ours, eager = models("deepseek_v3")
    for model in (ours, eager):
        model.model.layers[0].self_attn.kv_b_proj.register_forward_hook(lambda *x: x[2].tanh())
    expected = generate(eager, TOKENS)
    for cache in (None, cache_for(ours)):
        assert_same_generation(generate(ours, TOKENS, past_key_values=cache), expected)
    found = generate(ours, TOKENS, 2, past_key_values=cache_for(ours, quant="int8"))
    assert (found.logits[1] - expected.logits[1]).norm() < 0.05 * expected.logits[1].norm()


def test_a_quantized_latent_cache_and_the_weights_of_a_step():
    ours, eager = models("deepseek_v3")
    expected = generate(eager, TOKENS, 2, output_attentions=True)
    found = generate(ours, TOKENS, 2, output_attentions=True, past_key_values=cache_for(ours, 12))
    assert_close(found.attentions[1], expected.attentions[1])
    found = generate(ours, TOKENS, 2, past_key_values=cache_for(ours, quant="int8"))
    assert 0 < (found.logits[1] - expected.logits[1]).norm() < 0.05 * expected.logits[1].norm()


def test_a_latent_step_compiles():
    ours, eager = models("deepseek_v3", num_hidden_layers=1)
    options = {"past_key_values": cache_for(ours), "compile_config": compiling("aot_eager")}
    assert_same_generation(generate(ours, TOKENS, **options), generate(eager, TOKENS))
