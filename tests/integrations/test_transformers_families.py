"""Models that keep to conventions of their own, against "eager"."""

import pytest
import torch
from tiny_models import (
    DEVICE,
    PADDINGS,
    SIZES,
    TOKENS,
    assert_close,
    assert_same_generation,
    cache_for,
    decoders,
    generate,
    pair,
)

pytestmark = pytest.mark.usefixtures("transformers")
VISION = SIZES | {"image_size": 8, "patch_size": 4}


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("gpt_neo", {"attention_types": [[["global", "local"], 1]], "window_size": 3}),
        ("git", {"vision_config": VISION}),
        ("data2vec-vision", VISION),
    ],
)
@pytest.mark.filterwarnings("ignore:.* compute attention themselves")
def test_models_that_choose_a_class_of_layer_by_name(transformers, name, sizes):
    models = pair(transformers.AutoModel, name, **SIZES | sizes)
    tokens = PADDINGS["right"]
    inputs = {"input_ids": tokens, "attention_mask": (tokens != 0).long()}
    if name == "data2vec-vision":
        inputs = {"pixel_values": torch.randn(2, 3, 8, 8, device=DEVICE)}
    assert_close(*(x(**inputs).last_hidden_state for x in models))


def test_layers_that_are_causal_by_their_mask_alone(transformers):
    text = SIZES | {"eos_token_id": 2}
    models = pair(transformers.AutoModel, "aimv2", text_config=text, vision_config=VISION)
    ones = torch.ones_like(TOKENS)
    assert_close(*(x.text_model(TOKENS, ones).last_hidden_state for x in models))


def test_a_window_that_only_flash_attention_is_to_apply(transformers):
    """The canvas sees all of itself and of the cache, though its layers name a window."""
    text = SIZES | {
        "num_key_value_heads": 2, "head_dim": 8, "global_head_dim": 8, "sliding_window": 3,
        "layer_types": ["sliding_attention", "full_attention"],
        "num_experts": 2, "top_k_experts": 1, "moe_intermediate_size": 8,
    }  # fmt: skip
    vision = SIZES | {"model_type": "gemma4_vision", "num_key_value_heads": 4, "head_dim": 8}
    sizes = {"text_config": text, "vision_config": vision}
    models = pair(transformers.AutoModel, "diffusion_gemma", **sizes)
    tokens = PADDINGS["none"]
    assert_close(*(x(tokens, decoder_input_ids=tokens).last_hidden_state for x in models))


def test_mllama_keeps_an_image_beside_a_heedful_cache(transformers):
    text = SIZES | {"num_hidden_layers": 3, "num_key_value_heads": 2, "cross_attention_layers": [1]}
    text |= {"bos_token_id": 1}
    vision = {
        "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_global_layers": 1,
        "attention_heads": 4, "image_size": 8, "patch_size": 4, "intermediate_layers_indices": [0],
        "vision_output_dim": 64,
    }  # fmt: skip
    sizes = {"text_config": text, "vision_config": vision, "image_token_index": 9}
    ours, eager = pair(transformers.AutoModelForImageTextToText, "mllama", **sizes)
    for model in (ours, eager):
        model.model.language_model.layers[1].cross_attn_attn_gate.fill_(1)
    image = {
        "pixel_values": torch.randn(2, 1, 4, 3, 8, 8, device=DEVICE),
        "aspect_ratio_ids": torch.full((2, 1), 6, device=DEVICE),
        "aspect_ratio_mask": torch.ones(2, 1, 4, dtype=int, device=DEVICE),
        "cross_attention_mask": torch.ones(2, 7, 1, 4, dtype=int, device=DEVICE),
    }
    expected = generate(eager, TOKENS, **image)
    for capacity in (None, 16):
        cache = cache_for(ours, capacity)
        assert_same_generation(generate(ours, TOKENS, past_key_values=cache, **image), expected)


def test_an_offloaded_model_with_a_heedful_cache(transformers, tmp_path):
    eager = decoders("gemma2")[1]
    eager.save_pretrained(tmp_path)
    places = "model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head", "model.layers.0"
    places = dict.fromkeys(places, DEVICE) | {"model.layers.1": "disk"}
    ours = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, attn_implementation="heedful", device_map=places, offload_folder=tmp_path / "off"
    )
    for cache in (None, cache_for(ours), cache_for(ours, None)):
        found = generate(ours, TOKENS, past_key_values=cache)
        assert_same_generation(found, generate(eager, TOKENS))


@pytest.mark.parametrize("kept", [1, 3])
def test_gemma_4_drops_queries_before_the_layers_that_share_keys(transformers, kept):
    sizes = {
        "num_hidden_layers": 4, "num_kv_shared_layers": 2, "head_dim": 8, "global_head_dim": 8,
        "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 4,
        "vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 8,
    }  # fmt: skip
    ours, eager = decoders("gemma4_text", **sizes)
    for tokens in (TOKENS, TOKENS[1:]):
        expected = eager(tokens, attention_mask=tokens != 0).logits[:, -kept:]
        static = transformers.StaticCache(ours.config, 16)
        for cache in (None, static, cache_for(ours), cache_for(ours, None)):
            given = {"attention_mask": tokens != 0, "past_key_values": cache}
            assert_close(ours(tokens, logits_to_keep=kept, **given).logits, expected)
