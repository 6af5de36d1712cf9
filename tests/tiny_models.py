"""Tiny random models, each under attn_implementation="heedful" and under "eager"."""

import torch
from conftest import HAS_GPU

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
_MIXED = {
    "sliding_window": 4,
    "head_dim": 8,
    "layer_types": ["sliding_attention", "full_attention"],
}
DECODERS = {
    "llama": {},
    "qwen3": {"head_dim": 8},
    "mistral": {"sliding_window": 4},
    "gemma2": _MIXED | {"attn_logit_softcapping": 1.0},
    "gemma3_text": _MIXED,
    "gpt_oss": _MIXED | {"num_local_experts": 2, "num_experts_per_tok": 1},
}
LATENT = {
    "num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16, "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 8, "v_head_dim": 12, "first_k_dense_replace": 2,
}  # fmt: skip
WHISPER = {
    "vocab_size": 64,
    "d_model": 32,
    "num_mel_bins": 8,
    "max_source_positions": 10,
    "init_std": 0.3,
    **{f"{side}_{size}": x for side in ("encoder", "decoder") for size, x in
       (("layers", 2), ("attention_heads", 4), ("ffn_dim", 32))},
    **{f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")},
    "begin_suppress_tokens": None,
}  # fmt: skip
TOKENS = torch.tensor([[0, 0, 0, 0, 5, 9, 2], [3, 8, 1, 7, 4, 6, 11]], device=DEVICE)
PADDINGS = {"left": TOKENS, "right": TOKENS.flip(1), "none": TOKENS[1:]}
GREEDY = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}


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


def decoders(name, **changes):
    from transformers import AutoModelForCausalLM

    sizes = SIZES | {"num_key_value_heads": 2} | DECODERS.get(name, {}) | changes
    return pair(AutoModelForCausalLM, name, **sizes)


def generate(model, tokens, new=4, **options):
    """It compiles only when it is told how."""
    options.setdefault("disable_compile", "compile_config" not in options)
    return model.generate(
        tokens, attention_mask=tokens != 0, max_new_tokens=new, **GREEDY, **options
    )


def compiling(backend):
    from transformers import CompileConfig

    mode = "reduce-overhead" if HAS_GPU and backend == "inductor" else None
    config = CompileConfig(fullgraph=True, backend=backend, mode=mode)
    config._compile_all_devices = True
    return config


def assert_close(*results):
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def assert_same_generation(ours, eager):
    assert torch.equal(ours.sequences, eager.sequences)
    assert_close(ours.logits, eager.logits)


def cache_for(model, capacity=32, quant=None):
    from heedful.integrations.transformers import HeedfulCache

    return HeedfulCache(model.config, capacity, quant)
