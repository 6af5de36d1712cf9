"""Builds any model type of transformers tiny, for the scripts that sweep over them all."""

import copy
import re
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
    "intermediate_size_mlp ffn_hidden_size expert_ffn_hidden_size dense_intermediate_size "
    "num_queries",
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
LINK = re.compile("(hidden|input|projection)_size|_dim$|channels$|groups$")
# For types that do not survive narrowing.
ALL_WIDTHS = " ".join(SIZES[x] for x in (64, 16, 8, 4))

# What some types need besides.
EXTRAS: dict[str, dict[str, Any]] = {
    **{x: {"prediction_length": 8, "num_time_features": 1, "feature_size": 10}
       for x in ("autoformer", "informer", "time_series_transformer")},
    "bailing_hybrid": {"n_group": 1, "num_experts": 8},
    "bamba": {"attn_layer_indices": [1]},
    **{x: {"image_token_index": 4} for x in ("blip-2", "instructblip")},
    "blt": {"encoder_hash_byte_group_vocab": 128, "num_hidden_layers": 6},
    "chameleon": {"vocabulary_map": {"<image>": 4}},
    "clap_audio_model": {"patch_embeds_hidden_size": 8},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {
        "rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 4, "clip_qkv": 8.0},
             "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 32}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"] * 3},
    "dia": {"delay_pattern": [0]},
    "dia_decoder": {"num_channels": 1},
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {"head_dim": 16, "per_layer_config": {}},
    "ernie4_5_vl_moe_text": {"moe_intermediate_size": [32, 32], "rope_parameters": {
        "rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}},
    "esm": {"vocab_size": 128, "pad_token_id": 1, "position_embedding_type": "rotary"},
    "falcon_h1": {"mamba_d_ssm": 128},
    "florence_vision": {"embed_dim": [32, 32, 64, 64], "depths": [1] * 4, "projection_dim": 64},
    "fun_asr_nano_encoder": {"num_stacked_frames": 1},
    "glm5_next_text": {"index_kpool": 2, "qk_rope_head_dim": 0, "head_dim": 0},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/2"},
    **{f"granite_speech{x}_encoder": {"hidden_dim": 64, "dim_head": 16} for x in ("", "_plus")},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 3},
    "hy_v4_vl_text": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4,
                                          "mrope_section": [2, 1, 1]}},
    "instructblipvideo": {"video_token_index": 4},
    "janus_vqgan": {"base_channels": 32, "latent_channels": 32},
    "kimi_linear": {"num_experts_per_token": 2},
    "kolibri1_1": {"num_key_value_heads": 2, "index_num_heads": 2},
    "kosmos-2": {"latent_query_num": 4},
    "layoutlmv3": {"coordinate_size": 8, "shape_size": 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 3},
    "lilt": {"hidden_size": 96},
    "luke": {"entity_vocab_size": 128},
    "lw_detr": {"projector_scale_factors": [2.0], "num_queries": 8},
    "lw_detr_vit": {"image_size": 128},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "minimax_m3_vl_text": {
        "layer_types": None, "sparse_attention_config": {"sparse_attention_freq": [1, 0] * 3},
        "index_block_size": 2, "index_topk_blocks": 3,
    },
    "moonshine_streaming": {"num_key_value_heads": 4},
    **{f"qwen4{x}_text": {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 16,
                          "indexer_budget": 4, "indexer_compress_ratio": 2}
       for x in ("", "_exp", "_moe")},
    "reformer": {"axial_pos_embds_dim": [32, 32]},
    **{f"{x}_vision_model": {"image_size": 64, "output_channels": 64, "num_pos_feats": 32}
       for x in ("sam", "sam_hq")},
    **{f"{x}_prompt_encoder": {"image_size": 64, "image_embedding_size": 4}
       for x in ("sam", "sam_hq", "sam2")},
    "sam2_hiera_det_model": {"embed_dim_per_stage": [64, 128, 256, 512], "image_size": [64, 64]},
    "sam2_vision_model": {"backbone_channel_list": [512, 256, 128, 64], "fpn_hidden_size": 64,
                          "backbone_feature_sizes": [[16, 16], [8, 8], [4, 4]]},
    "sam3_vision_model": {"fpn_hidden_size": 64,
                          "backbone_feature_sizes": [[16, 16], [8, 8], [4, 4]]},
    "sam3_vit_model": {"image_size": 56, "window_size": 2, "global_attn_indexes": [1]},
    "sam3_tracker_prompt_encoder": {"image_size": 56},
    "sam_hq_mask_decoder": {"vit_dim": 64},
    **{x: {"speech_encoder_layers": 2, "speech_encoder_intermediate_size": 32,
           "t2u_encoder_ffn_dim": 32, "t2u_decoder_ffn_dim": 32, "upsample_initial_channel": 32}
       for x in ("seamless_m4t", "seamless_m4t_v2")},
    "step3p5": {"sliding_window": 4},
    "step3p5_vision": {"image_size": 56},
    **{x: {"embed_dim": 24, "hidden_size": 192}
       for x in ("donut-swin", "maskformer-swin", "swin", "swinv2")},
    "swin2sr": {"embed_dim": 24, "depths": [2], "num_heads": [3]},
    **{f"vibevoice_acoustic_tokenizer{x}": {"num_filters": 2} for x in ("", "_encoder")},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "layers_block_type": None,
              "attention_hidden_size": 128, "attention_head_dim": 32},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 3, "hybrid_layer_ids": [1, 3, 5],
               "attention_hidden_size": 128, "attention_head_dim": 32, "mamba_headdim": 16},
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
        elif name in TINY and name not in keep.split() and (value is None or type(value) is int):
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
        elif name == "out_indices" and value and not depth:  # a backbone's, chosen by its parent
            changes[name] = value
        elif name == "rope_parameters" and "rope_type" in (value or ()) and has_sections(config):
            pairs = int(TINY["head_dim"] * value.get("partial_rotary_factor", 1)) // 2
            changes[name] = value | {"mrope_section": [pairs - 2, 1, 1]}
    if "qk_rope_head_dim" in changes and "head_dim" in changes:
        changes["head_dim"] = changes["qk_rope_head_dim"]
    return changes


def widths_in(settings: dict[str, Any]) -> set[int]:
    own = {x for name, x in settings.items() if TINY.get(name) == 64 and type(x) is int}
    return own.union(*(widths_in(x) for x in settings.values() if isinstance(x, dict)))


def linked(settings: dict[str, Any], changes: dict[str, Any], widths: set[int]) -> dict[str, Any]:
    """The changes, and also for each size that repeats one of the widths under another name."""
    more: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, dict) and "model_type" in changes.get(name, ()):
            more[name] = linked(value, changes[name], widths)
        elif name not in changes and type(value) is int and value in widths and LINK.search(name):
            more[name] = 64
    return changes | more


def one(kind: str, name: str, changes: dict[str, Any], attention: str | None) -> Any:
    config = transformers.AutoConfig.for_model(name, **copy.deepcopy(changes))
    if kind == "causal" and hasattr(config, "is_decoder"):
        config.is_decoder = True
    torch.manual_seed(0)
    return KINDS[kind][0].from_config(config, attn_implementation=attention).float().eval()


def attempts(name: str) -> Iterator[dict[str, Any]]:
    """Changes that may make a type tiny, the most thorough first."""
    config, tried = transformers.AutoConfig.for_model(name), []
    settings, extras = config.to_dict(), EXTRAS.get(name, {})
    narrow = [shrunk(config, x, keep) | extras for x in (6, None) for keep in ("", "head_dim")]
    alike = [linked(settings, x, widths_in(settings)) for x in narrow]
    wide = [shrunk(config, x, ALL_WIDTHS) | extras for x in (6, None)]
    for changes in (*narrow, *alike, *wide):
        if changes not in tried:
            tried.append(changes)
            yield changes


def tiny_eager(
    kind: str, name: str, run: Callable[[PreTrainedModel], T]
) -> tuple[PreTrainedModel, dict[str, Any], T]:
    """The first attempt that `run` succeeds on, with its changes and its result."""
    first = None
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
            first = first or error
    assert first is not None
    raise first


def twin_of(
    eager: PreTrainedModel,
    kind: str,
    name: str,
    changes: dict[str, Any],
    attention: str | None = "heedful",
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
