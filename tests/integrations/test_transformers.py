"""Tiny random models under attn_implementation="heedful", against "eager"."""

import random
import re
import sys
from pathlib import Path

import pytest
import torch
from tiny_models import (
    DECODERS,
    DEVICE,
    PADDINGS,
    SIZES,
    TOKENS,
    WHISPER,
    assert_close,
    assert_same_generation,
    decoders,
    generate,
    pair,
)

from heedful._spec.reference import reference
from heedful._tools.bench.timing import peak_memory

pytestmark = pytest.mark.usefixtures("transformers")


@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.parametrize("side", PADDINGS)
def test_padded_logits(name, side):
    (ours, eager), tokens = decoders(name), PADDINGS[side]
    real = tokens != 0
    logits = ours(tokens, attention_mask=real).logits
    assert_close(logits[real], eager(tokens, attention_mask=real).logits[real])
    changed = torch.cat([tokens[:, :-1], tokens[:, -1:] + 1], 1)
    assert_close(ours(changed, attention_mask=real).logits[:, :-1], logits[:, :-1])


@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation(name, cache):
    models = decoders(name)
    for tokens in (TOKENS, TOKENS[1:], TOKENS[:, 3:5], TOKENS[1:, :1]):
        assert_same_generation(
            *(generate(x, tokens, 5, cache_implementation=cache) for x in models)
        )


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_on_each_back_end(backend, cache):
    if backend.name == "hopper":
        pytest.skip("these models are in float32")
    models = [x.to(backend.device) for x in decoders("gpt_oss")]
    tokens = TOKENS[:, 2:].to(backend.device)
    assert_same_generation(*(generate(x, tokens, 2, cache_implementation=cache) for x in models))


@pytest.mark.parametrize("name", ["llama", "gemma2"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_beam_search_and_prefill_in_chunks(name, cache):
    models = decoders(name)
    for options in ({"num_beams": 3}, {"prefill_chunk_size": 3}):
        options["cache_implementation"] = cache
        assert_same_generation(*(generate(x, TOKENS, **options) for x in models))


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_assisted_decoding(name):
    ours, eager = decoders(name)
    assistant = decoders("llama", initializer_range=0.2)[0]
    expected = generate(eager, TOKENS[1:], 12)
    for helper in ({"assistant_model": assistant}, {"prompt_lookup_num_tokens": 3}):
        assert_same_generation(generate(ours, TOKENS[1:], 12, **helper), expected)


def test_encoder_with_right_padding(transformers):
    tokens = TOKENS.flip(1)
    models = pair(transformers.AutoModel, "bert", **SIZES)
    assert_close(*(x(tokens, attention_mask=tokens != 0).last_hidden_state for x in models))


def test_position_bias_and_cross_attention(transformers):
    sizes = {
        "vocab_size": 64,
        "d_model": 32,
        "d_kv": 8,
        "d_ff": 32,
        "num_layers": 1,
        "num_heads": 4,
    }
    models = pair(transformers.AutoModel, "t5", **sizes)
    arguments = {"attention_mask": TOKENS != 0, "decoder_input_ids": TOKENS[:, 3:]}
    assert_close(*(x(TOKENS, **arguments).last_hidden_state for x in models))


@pytest.mark.parametrize(
    ("name", "sizes"),
    [("bloom", {}), ("xglm", {"ffn_dim": 32, "init_std": 0.3}), ("mpnet", {}), ("rembert", {})],
)
@pytest.mark.filterwarnings("ignore:models of .* compute attention themselves")
def test_models_that_add_their_masks_themselves(transformers, name, sizes):
    models = pair(transformers.AutoModel, name, **SIZES, **sizes)
    for tokens in PADDINGS.values():
        assert_close(*(x(tokens, attention_mask=tokens != 0).last_hidden_state for x in models))


def test_a_model_that_never_calls_heedful_says_so(transformers):
    model = pair(transformers.AutoModel, "mpt", d_model=32, n_layers=1, n_heads=4, vocab_size=64)[0]
    with pytest.warns(UserWarning, match="MptConfig compute attention themselves"):
        model(TOKENS)


@pytest.mark.parametrize("name", ["pegasus_x", "bigbird_pegasus"])
def test_decoders_whose_layers_do_not_say_that_they_are_causal(transformers, name):
    sizes = {x: WHISPER[x] for x in WHISPER if "coder_" in x or x in ("d_model", "vocab_size")}
    models = pair(
        transformers.AutoModel, name, **sizes, init_std=0.3, attention_type="original_full"
    )
    assert_close(*(x(TOKENS[1:], decoder_input_ids=TOKENS[1:]).last_hidden_state for x in models))


def test_vit(transformers):
    models = pair(transformers.AutoModel, "vit", image_size=12, patch_size=4, **SIZES)
    pixels = torch.randn(2, 3, 12, 12, device=DEVICE)
    ours, eager = (x(pixels, output_attentions=True) for x in models)
    assert_close(*((x.last_hidden_state, x.attentions) for x in (ours, eager)))


def test_bidirectional_window(transformers):
    sizes = SIZES | {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 1}
    models, tokens = pair(transformers.AutoModel, "modernbert", **sizes), PADDINGS["right"]
    assert_close(*(x(tokens, tokens != 0).last_hidden_state[tokens != 0] for x in models))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_whisper(transformers, cache):
    models = pair(transformers.AutoModelForSpeechSeq2Seq, "whisper", **WHISPER)
    features = torch.randn(2, 8, 20, device=DEVICE)
    ours, eager = (x(features, decoder_input_ids=TOKENS, output_attentions=True) for x in models)
    for name in ("logits", "encoder_attentions", "decoder_attentions", "cross_attentions"):
        assert_close(ours[name], eager[name])
    options = {"max_new_tokens": 5, "cache_implementation": cache, "disable_compile": True}
    assert torch.equal(*(x.generate(features, **options) for x in models))


def test_voxtral(transformers):
    audio = {"num_mel_bins": 8, "max_source_positions": 8, "intermediate_size": 64}
    sizes = {"audio_config": SIZES | audio, "audio_token_id": 63}
    sizes["text_config"] = SIZES | {"model_type": "llama", "num_key_value_heads": 2, "head_dim": 8}
    models = pair(transformers.AutoModelForSeq2SeqLM, "voxtral", **sizes)
    tokens = torch.tensor([[0, 0, 63, 63, 63, 63, 5], [3, 8, 63, 63, 63, 63, 2]], device=DEVICE)
    features = torch.randn(2, 8, 16, device=DEVICE)
    assert_same_generation(*(generate(x, tokens, input_features=features) for x in models))


@pytest.mark.parametrize("name", DECODERS)
def test_output_attentions(name):
    tokens = PADDINGS["right"]
    ours, eager = (x(tokens, tokens != 0, output_attentions=True) for x in decoders(name))
    assert len(ours.attentions) == 2
    for weights in zip(ours.attentions, eager.attentions, strict=True):
        assert_close(*(x.transpose(1, 2)[tokens != 0] for x in weights))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_output_attentions_while_generating(cache):
    options = {"output_attentions": True, "cache_implementation": cache}
    assert_close(*(generate(x, TOKENS, **options).attentions[1:] for x in decoders("gemma2")))


@pytest.mark.parametrize("checkpointing", [None, {"use_reentrant": True}, {"use_reentrant": False}])
@pytest.mark.parametrize("name", ["mistral", "gpt2"])
def test_training(name, checkpointing):
    tokens = PADDINGS["right"]
    models = decoders(name, attn_pdrop=0.0, resid_pdrop=0.0, embd_pdrop=0.0)
    for model in models:
        if checkpointing:
            model.gradient_checkpointing_enable(checkpointing)
        with torch.enable_grad():
            labels = tokens.masked_fill(tokens == 0, -100)
            model.train()(tokens, attention_mask=tokens != 0, labels=labels).loss.backward()
    assert_close(*([x.grad for x in model.parameters()] for model in models))


def test_padding_and_windows_take_no_quadratic_memory():
    length = 6000
    model = decoders("mistral", num_hidden_layers=1, hidden_size=8)[0]
    tokens = torch.arange(length, device=DEVICE)[None] % 60 * (torch.arange(length) > 9).to(DEVICE)
    peak = peak_memory(lambda: model.model(tokens, tokens != 0), torch.device(DEVICE))
    assert peak < length**2 / 4


def masks_of(transformers, **request):
    return [transformers.AttentionMaskInterface()[x](**request) for x in ("heedful", "sdpa")]


def test_masks_are_those_of_sdpa_to_whoever_reads_them(transformers):
    rules, pick = transformers.masking_utils, random.Random(0)
    for _ in range(300):
        q_len, past, spare, size = (pick.choice(x) for x in ((1, 2, 5), (0, 3), (0, 4), (1, 3, 20)))
        function, local_size = pick.choice(
            [
                (rules.causal_mask_function, None),
                (rules.bidirectional_mask_function, None),
                (rules.sliding_window_causal_mask_function(size), size),
                (rules.sliding_window_causal_mask_function(size + 1), size),
                (rules.sliding_window_bidirectional_mask_function(size), size),
                (rules.chunked_causal_mask_function(size, torch.zeros(2, dtype=int)), size),
            ]
        )
        dropped = pick.randint(0, past)
        ours, sdpa = masks_of(
            transformers,
            batch_size=2,
            q_length=q_len,
            kv_length=past + q_len + spare - dropped,
            q_offset=pick.choice([past, torch.tensor(past)]),
            kv_offset=dropped,
            mask_function=function,
            attention_mask=pick.choice([None, torch.rand(2, past + q_len) < pick.choice([0.6, 2])]),
            local_size=local_size,
            allow_is_causal_skip=False,
        )
        assert torch.equal(ours, sdpa)


def call_attention(transformers, *tensors, module=None, **keywords):
    attend = transformers.AttentionInterface()["heedful"]
    return attend(module or torch.nn.Identity(), *tensors, **keywords)[0].transpose(1, 2)


def test_a_mask_that_a_model_changes_in_place_is_honoured(transformers):
    request = {"batch_size": 2, "q_length": 7, "kv_length": 7, "device": DEVICE}
    masks = masks_of(transformers, attention_mask=TOKENS != 0, **request)
    q = torch.randn(2, 1, 7, 8, device=DEVICE)
    for mask in masks:
        mask[:, :, 5, 6] = True
    assert_close(*(call_attention(transformers, q, q, q, mask) for mask in masks))


def test_a_mask_for_a_caches_slots_is_refused_with_other_keys(transformers):
    """BLT's decoder has a cache of its own, and gets the mask of its encoder's."""
    request = {"batch_size": 2, "q_length": 1, "kv_length": 16, "q_offset": 6, "device": DEVICE}
    mask = transformers.AttentionMaskInterface()["heedful"](**request)
    k = torch.randn(2, 1, 7, 8, device=DEVICE)
    with pytest.raises(ValueError, match=r"16 slots .* neither a HeedfulCache"):
        call_attention(transformers, k[:, :, -1:], k, k, mask)


def test_a_mask_for_one_query_broadcasts_over_several(transformers):
    request = {"batch_size": 2, "q_length": 1, "kv_length": 7, "q_offset": 6, "device": DEVICE}
    masks = masks_of(transformers, attention_mask=TOKENS != 0, **request)
    q = torch.randn(2, 1, 7, 8, device=DEVICE)
    assert_close(*(call_attention(transformers, q, q, q, mask) for mask in masks))


@pytest.mark.parametrize(
    ("keywords", "options"),
    [
        ({"sliding_window": 3}, {"window": (2, 0)}),
        ({"sliding_window": 3, "is_causal": False}, {"window": (2, 2)}),
        ({"sliding_window": (1, -1), "is_causal": False}, {"window": (1, None)}),
        ({"softcap": 0.5, "use_cache": True, "labels": TOKENS}, {"softcap": 0.5, "causal": True}),
    ],
)
def test_keywords_are_honoured_without_a_mask(transformers, keywords, options):
    q = torch.randn(2, 2, 7, 8, device=DEVICE)
    found = call_attention(transformers, q, q, q, None, **keywords)
    assert_close(found.double(), reference(q, q, q, **options)[0])


def test_each_row_may_have_sinks_of_its_own(transformers):
    q, sinks = torch.randn(2, 2, 7, 8, device=DEVICE), torch.randn(2, 2, 7, 3, device=DEVICE)
    expected = torch.cat([q @ q.mT * 0.5, sinks], 3).softmax(3)[..., :7] @ q
    found = call_attention(transformers, q, q, q, None, is_causal=False, scaling=0.5, sinks=sinks)
    assert_close(found, expected)


@pytest.mark.parametrize("name", ["indices", "block_indices", "head_mask", "alibi_slopes"])
def test_keywords_that_cannot_be_honoured_are_refused(name):
    with pytest.raises(ValueError, match=f"{name}: heedful cannot honour .* LlamaAttention"):
        decoders("llama")[0](TOKENS, **{name: TOKENS})


def test_a_keyword_of_the_models_own_eager_attention_is_refused(transformers, monkeypatch):
    def eager_attention_forward(module, query, key, value, attention_mask, temperature): ...

    model = decoders("llama")[0]
    model(TOKENS, temperature=2.0)
    source = sys.modules[type(model).__module__]
    monkeypatch.setattr(source, "eager_attention_forward", eager_attention_forward)
    with pytest.raises(ValueError, match="temperature: heedful cannot honour"):
        model(TOKENS, temperature=2.0)


def test_every_keyword_that_a_model_passes_has_been_looked_at(transformers):
    from heedful.integrations.transformers._keywords import HARMLESS, HONOURED, REFUSED

    passed = set()
    for path in Path(transformers.__file__).parent.glob("models/*/modeling_*.py"):
        for call in re.findall(r"= attention_interface\((.*?)\)\n", path.read_text("utf-8"), re.S):
            passed |= set(re.findall(r"(\w+)=(?!=)", call))
    named = {"query", "key", "value", "attention_mask", "dropout", "scaling", "is_causal"}
    assert "softcap" in passed
    assert passed - named <= HARMLESS | HONOURED | REFUSED
