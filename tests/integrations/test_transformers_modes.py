"""A `BlockMask` as a model's mask, and 8-bit products."""

import pytest
import torch
from tiny_models import DEVICE, TOKENS, assert_close, cache_for, decoders, generate
from torch.nn.attention.flex_attention import create_block_mask, create_mask

import heedful

pytestmark = pytest.mark.usefixtures("transformers")
LONG = torch.randint(1, 64, (2, 40), generator=torch.Generator().manual_seed(0)).to(DEVICE)


def in_pairs(b, h, q_idx, kv_idx):
    return q_idx // 2 >= kv_idx // 2


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss"])
def test_a_block_mask_of_ones_own(name):
    sizes, results = (2, 1, 7, 7, DEVICE), []
    dense = torch.where(create_mask(in_pairs, *sizes), 0.0, -torch.inf)
    for model, mask in zip(
        decoders(name), (create_block_mask(in_pairs, *sizes), dense), strict=True
    ):
        with torch.enable_grad():
            logits = model(TOKENS, attention_mask=mask).logits
            logits.square().mean().backward()
        results.append((logits, [x.grad for x in model.parameters()]))
    assert_close(*results)


def test_what_a_block_mask_excludes_is_refused():
    model, mask = decoders("llama")[0], create_block_mask(in_pairs, 2, 1, 7, 7, DEVICE)
    with pytest.raises(ValueError, match=r"output_attentions: .* with a BlockMask"):
        model(TOKENS, attention_mask=mask, output_attentions=True)
    with pytest.raises(ValueError, match="HeedfulCache cannot be read through a BlockMask"):
        model(TOKENS, attention_mask=mask, past_key_values=cache_for(model))


def test_models_that_are_loaded_for_flex_attention(transformers, monkeypatch):
    from heedful.integrations.transformers import register

    known = transformers.AttentionInterface._global_mapping
    monkeypatch.setitem(known, "flex_attention", known["flex_attention"])
    register(flex=True)
    ours, eager = decoders("gemma2")
    ours.set_attn_implementation("flex_attention")
    real = TOKENS != 0
    # transformers would compile the making of its masks, and PyTorch has no gradients on the CPU.
    with torch.compiler.set_stance("force_eager"), torch.enable_grad():
        found = ours(TOKENS, attention_mask=real).logits[real]
    assert found.requires_grad
    assert_close(found, eager(TOKENS, attention_mask=real).logits[real])


@pytest.mark.parametrize(("precision", "limit"), [("int8", 0.02), ("fp8", 0.1)])
def test_a_prompt_in_8_bits(precision, limit):
    from heedful.integrations.transformers import set_precision

    model = decoders("llama", head_dim=64, initializer_range=0.1)[0].half()
    tokens = LONG * (torch.arange(40, device=DEVICE) > 2)

    def states():
        found = model(tokens, attention_mask=tokens != 0, output_hidden_states=True)
        return [x.float() for x in found.hidden_states]

    exact = states()
    set_precision(model.model.layers[1], precision)
    rounded = states()
    assert torch.equal(rounded[1], exact[1])
    assert 0 < (rounded[2] - exact[2]).norm() < limit * exact[2].norm()
    for cache in (None, cache_for(model, 64)):
        found = generate(model, tokens, past_key_values=cache, prefill_chunk_size=20)
        assert torch.stack(found.logits).isfinite().all()
    with torch.enable_grad(), pytest.raises(heedful.UnsupportedError, match="is for inference"):
        model(tokens)
    set_precision(model, None)
    assert torch.equal(states()[2], exact[2])


def test_an_encoder_in_8_bits(transformers):
    from heedful.integrations.transformers import set_precision

    config = transformers.BertConfig(
        vocab_size=64, hidden_size=128, num_attention_heads=2, num_hidden_layers=1,
        intermediate_size=32, initializer_range=0.1, attn_implementation="heedful",
    )  # fmt: skip
    model = transformers.BertModel(config).to(DEVICE).half().eval()
    exact = model(LONG).last_hidden_state.float()
    set_precision(model, "int8")
    assert 0 < (model(LONG).last_hidden_state - exact).norm() < 0.02 * exact.norm()
    with pytest.raises(ValueError, match="precision: expected 'int8', 'fp8' or None"):
        set_precision(model, "int4")
