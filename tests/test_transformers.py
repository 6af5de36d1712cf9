"""Tiny random models under attn_implementation="heedful", against "eager"."""

import pytest
import torch
from conftest import HAS_GPU, require_module

DEVICE = "cuda" if HAS_GPU else "cpu"
SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
DECODERS = {
    "llama": {},
    "mistral": {"sliding_window": 4},
    "gemma2": {"sliding_window": 4, "head_dim": 8, "attn_logit_softcapping": 1.0},
    "gpt_oss": {
        "sliding_window": 4,
        "head_dim": 8,
        "num_local_experts": 2,
        "num_experts_per_tok": 1,
    },
}
TOKENS = torch.tensor([[0, 0, 0, 0, 5, 9, 2], [3, 8, 1, 7, 4, 6, 11]], device=DEVICE)


@pytest.fixture(autouse=True)
def transformers():
    require_module("transformers")
    import transformers

    from heedful.integrations.transformers import register

    register()
    with torch.no_grad():
        yield transformers


def pair(auto_class, name, **sizes):
    from transformers import AutoConfig

    models = []
    for attention in ("heedful", "eager"):
        torch.manual_seed(0)
        config = AutoConfig.for_model(name, **sizes)
        models.append(
            auto_class.from_config(config, attn_implementation=attention).to(DEVICE).eval()
        )
    return models


def decoders(name):
    from transformers import AutoModelForCausalLM

    return pair(AutoModelForCausalLM, name, num_key_value_heads=2, **SIZES, **DECODERS[name])


def assert_close(*results):
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", DECODERS)
def test_left_padded_logits(name):
    ours, eager = decoders(name)
    real = TOKENS != 0
    logits = ours(TOKENS, attention_mask=real).logits
    assert_close(logits[real], eager(TOKENS, attention_mask=real).logits[real])
    changed = torch.cat([TOKENS[:, :-1], TOKENS[:, -1:] + 1], 1)
    assert_close(ours(changed, attention_mask=real).logits[:, :-1], logits[:, :-1])


@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation(name, cache):
    options = {"cache_implementation": cache, "disable_compile": True, "max_new_tokens": 4}
    options |= {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    models = decoders(name)
    for tokens in (TOKENS, TOKENS[1:]):
        assert_close(
            *(x.generate(tokens, attention_mask=tokens != 0, **options).logits for x in models)
        )


@pytest.mark.parametrize("name", ["llama", "mistral"])
@pytest.mark.parametrize("given", ["nothing", "ones", "boundaries"])
def test_packed_documents_do_not_see_each_other(name, given):
    ours, eager = decoders(name)
    tokens = TOKENS[1:]
    cu = torch.tensor([0, 3, 7], device=DEVICE)
    extra = {
        "nothing": {},
        "ones": {"attention_mask": torch.ones_like(tokens)},
        "boundaries": {"cu_seq_lens_q": cu, "cu_seq_lens_k": cu},
    }[given]
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3]], device=DEVICE)
    apart = torch.cat([eager(part).logits for part in tokens.split([3, 4], 1)], 1)
    assert_close(ours(tokens, position_ids=positions, **extra).logits, apart)


def test_padding_in_the_middle_and_own_masks_start_no_document():
    models = decoders("llama")
    real = torch.tensor([[1, 1, 0, 0, 1, 1, 1]], device=DEVICE).bool()
    positions = (real.cumsum(1) - 1) * real
    assert_close(*(x(TOKENS[1:], real, positions).logits[real] for x in models))
    causal = torch.full((1, 1, 7, 7), -torch.inf, device=DEVICE).triu(1)
    assert_close(*(x(TOKENS[1:], causal, positions).logits for x in models))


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


def test_output_attentions():
    assert_close(*(x(TOKENS[1:], output_attentions=True).attentions for x in decoders("llama")))


def test_training():
    with torch.enable_grad():
        models = decoders("llama")
        for model in models:
            model.train()(TOKENS[1:], labels=TOKENS[1:]).loss.backward()
    assert_close(*([x.grad for x in model.parameters()] for model in models))


def test_compiles_whole():
    ours, eager = decoders("llama")
    real = TOKENS != 0
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_close(*(x(TOKENS, attention_mask=real).logits[real] for x in (compiled, eager)))


def test_sparse_indices_are_refused():
    with pytest.raises(ValueError, match="indices: heedful cannot honour"):
        decoders("llama")[0](TOKENS, indices=TOKENS)
