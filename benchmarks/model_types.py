"""Builds any model type of transformers tiny, for the scripts that sweep over them all."""

import copy
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn, TypeVar

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto

from heedful.integrations.transformers import register

T = TypeVar("T")
KINDS = {
    "causal": (transformers.AutoModelForCausalLM, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "masked": (transformers.AutoModelForMaskedLM, modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
    "multimodal": (
        transformers.AutoModelForImageTextToText,
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    ),
    "base": (transformers.AutoModel, modeling_auto.MODEL_MAPPING_NAMES),
}
TOLERANCE, MOST_PARAMETERS = 1e-4, 60_000_000
# By the names that configs give them. Windows and chunks are shorter than the documents.
SIZES = {
    64: "hidden_size d_model n_embd emb_dim embed_dim embedding_size word_embed_proj_dim dim "
    "lru_width attention_hidden_size out_hidden_size embedding_dim hidden_size_global",
    32: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim n_inner d_inner d_ff dff "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "intermediate_size_mlp ffn_hidden_size expert_ffn_hidden_size dense_intermediate_size",
    16: "head_dim d_head d_kv v_head_dim kv_lora_rank q_lora_rank global_head_dim swa_head_dim "
    "qk_head_dim linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input "
    "linear_head_dim mamba_d_head mamba_head_dim index_head_dim o_lora_rank kv_channels",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state state_size ssm_state_size "
    "mamba_n_heads mamba_num_heads mamba_chunk_size chunk_size",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads attention_heads "
    "decoder_attention_heads encoder_attention_heads num_experts num_local_experts "
    "n_routed_experts moe_num_experts linear_num_key_heads linear_num_value_heads "
    "linear_num_heads sliding_window attention_chunk_size local_attention index_topk index_n_heads",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts",
    1: "n_group topk_group n_groups mamba_n_groups",
    0: "num_kv_shared_layers",
    128: "vocab_size vocab_size_per_layer_input",
}
DEPTHS = "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth"
TINY = {name: size for size, names in SIZES.items() for name in names.split()}

# What some types need besides.
EXTRAS: dict[str, dict[str, Any]] = {
    "bailing_hybrid": {"n_group": 1, "num_experts": 8},
    "bamba": {"attn_layer_indices": [1]},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 4, "clip_qkv": 8.0},
             "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 32}},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {"head_dim": 16, "per_layer_config": {}},
    "falcon_h1": {"mamba_d_ssm": 128},
    "glm5_next_text": {"index_kpool": 2, "qk_rope_head_dim": 0, "head_dim": 0},
    "hy_v4_vl_text": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4,
                                          "mrope_section": [2, 1, 1]}},
    "kimi_linear": {"num_experts_per_token": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 3},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "minimax_m3_vl_text": {
        "layer_types": None, "sparse_attention_config": {"sparse_attention_freq": [1, 0] * 3},
        "index_block_size": 2, "index_topk_blocks": 3,
    },
    **{f"qwen4{x}_text": {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 16,
                          "indexer_budget": 4, "indexer_compress_ratio": 2}
       for x in ("", "_exp", "_moe")},
    "reformer": {"axial_pos_embds_dim": [32, 32]},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}  # fmt: skip


def has_sections(config: PreTrainedConfig) -> bool:
    """Whether it divides its rotary pairs among time, height and width."""
    return "mrope_section" in {
        *config.rope_parameters,
        *(config.ignore_keys_at_rope_validation or ()),
    }


def shrunk(config: PreTrainedConfig, depth: int | None, keep: str) -> dict[str, Any]:
    """What to change in a config. Without a depth, it keeps all its layers."""
    changes: dict[str, Any] = {}
    layers = getattr(config, "num_hidden_layers", None)
    for name, value in config.to_dict().items():
        if isinstance(part := vars(config).get(name), PreTrainedConfig):
            changes[name] = {"model_type": part.model_type} | shrunk(part, depth, keep)
            changes[name] |= EXTRAS.get(part.model_type, {})
        elif name in TINY and name != keep and (value is None or type(value) is int):
            if (
                value is not None
                or name in ("num_key_value_heads", "head_dim")
                or ("expert" in name and "size" not in name)
            ):
                changes[name] = TINY[name]
        elif name.endswith("token_id") and type(value) is int and value >= TINY["vocab_size"]:
            changes[name] = 1 if name.startswith(("pad", "bos", "eos")) else 100 + len(changes) % 28
        elif depth and name in DEPTHS.split() and type(value) is int:
            changes[name] = min(value, depth)
        elif depth and isinstance(value, list) and len(value) == layers:
            changes[name] = value[:depth]
        elif name == "rope_parameters" and "rope_type" in (value or ()) and has_sections(config):
            pairs = int(TINY["head_dim"] * value.get("partial_rotary_factor", 1)) // 2
            changes[name] = value | {"mrope_section": [pairs - 2, 1, 1]}
    if "qk_rope_head_dim" in changes and "head_dim" in changes:
        changes["head_dim"] = changes["qk_rope_head_dim"]
    return changes


def one(kind: str, name: str, changes: dict[str, Any], attention: str) -> Any:
    config = transformers.AutoConfig.for_model(name, **copy.deepcopy(changes))
    if kind == "causal" and hasattr(config, "is_decoder"):
        config.is_decoder = True
    torch.manual_seed(0)
    return KINDS[kind][0].from_config(config, attn_implementation=attention).float().eval()


def attempts(name: str) -> Iterator[dict[str, Any]]:
    """Changes that may make a type tiny, the most thorough first."""
    config, tried = transformers.AutoConfig.for_model(name), []
    for depth, keep in ((6, ""), (6, "head_dim"), (None, ""), (None, "head_dim")):
        if (changes := shrunk(config, depth, keep) | EXTRAS.get(name, {})) not in tried:
            tried.append(changes)
            yield changes


def tiny_eager(
    kind: str, name: str, run: Callable[[PreTrainedModel], T]
) -> tuple[PreTrainedModel, dict[str, Any], T]:
    """The first attempt that `run` succeeds on, with its changes and its result."""
    errors = []
    for changes in attempts(name):
        try:
            with torch.device("meta"):
                if one(kind, name, changes, "eager").num_parameters() > MOST_PARAMETERS:
                    raise ValueError("it stays large")
            eager = one(kind, name, changes, "eager")
            for x in eager.parameters():  # some begin as zeros, which would hide a fault
                x.detach().add_(torch.randn_like(x) * 0.05)
            return eager, changes, run(eager)
        except Exception as error:
            errors.append(error)
    raise errors[0]


def twin_of(
    eager: PreTrainedModel,
    kind: str,
    name: str,
    changes: dict[str, Any],
    attention: str = "heedful",
) -> Any:
    """With the same weights."""
    twin = one(kind, name, changes, attention)
    twin.load_state_dict(eager.state_dict())
    return twin


def agree(found: Tensor, expected: Tensor) -> bool:
    return bool((found - expected).abs().max() <= TOLERANCE * expected.abs().max())


def summary(error: Exception) -> str:
    return f"{type(error).__name__} ({' '.join(str(error).split())[:80]})"


def sweep(names: Iterable[str], judge: Callable[[str], tuple[str, str]]) -> NoReturn:
    """Prints each type's verdict and grounds, and then the totals."""
    register()
    torch.set_grad_enabled(False)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    verdicts: dict[str, list[str]] = {"right": [], "fails": []}
    for name in names:
        verdict, grounds = judge(name)
        verdicts.setdefault(verdict, []).append(name)
        print(f"{name:28} {verdict:10} {grounds}", flush=True)
    print(f"\ntransformers {transformers.__version__}")
    for verdict, found in verdicts.items():
        print(f"{len(found)} {verdict}", *(() if verdict == "right" else found))
    sys.exit(bool(verdicts["fails"]))
