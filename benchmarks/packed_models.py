"""Packed documents in every model type that can be built tiny, against `eager` on each alone.

A type is right if every way of packing that it takes gives the logits of the documents alone, and
refused if heedful raises instead for some of them. Anything else fails.
"""

import argparse
import contextlib
import copy
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto

from heedful.integrations.transformers import register

KINDS = {
    "causal": (transformers.AutoModelForCausalLM, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "masked": (transformers.AutoModelForMaskedLM, modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
    "multimodal": (
        transformers.AutoModelForImageTextToText,
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    ),
}
LENGTHS, TOLERANCE, MOST_PARAMETERS = (5, 3, 7), 1e-4, 60_000_000
# By the names that configs give them. Windows and chunks are shorter than the documents.
SIZES = {
    64: "hidden_size d_model n_embd emb_dim embed_dim embedding_size word_embed_proj_dim dim "
    "lru_width attention_hidden_size out_hidden_size embedding_dim hidden_size_global",
    32: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim n_inner d_inner d_ff dff "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "intermediate_size_mlp ffn_hidden_size expert_ffn_hidden_size dense_intermediate_size",
    16: "head_dim d_head d_kv v_head_dim kv_lora_rank q_lora_rank global_head_dim swa_head_dim "
    "qk_head_dim linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input "
    "mamba_d_head mamba_head_dim index_head_dim o_lora_rank kv_channels",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state state_size ssm_state_size "
    "mamba_n_heads mamba_num_heads mamba_chunk_size chunk_size",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads attention_heads "
    "decoder_attention_heads encoder_attention_heads num_experts num_local_experts "
    "n_routed_experts moe_num_experts linear_num_key_heads linear_num_value_heads "
    "sliding_window attention_chunk_size local_attention",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts",
    1: "n_group topk_group n_groups mamba_n_groups",
    0: "num_kv_shared_layers",
    128: "vocab_size vocab_size_per_layer_input",
}
DEPTHS = "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth"
TINY = {name: size for size, names in SIZES.items() for name in names.split()}

Way = Callable[[PreTrainedModel, Tensor, Tensor], Tensor]


# What some types need besides.
EXTRAS: dict[str, dict[str, Any]] = {
    "bailing_hybrid": {"n_group": 1, "num_experts": 8},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 4, "clip_qkv": 8.0},
             "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 32}},
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 128},
    "kimi_linear": {"num_experts_per_token": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 3},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2},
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


def build(kind: str, name: str, changes: dict[str, Any]) -> list[PreTrainedModel]:
    """Under "heedful" and under "eager", with the same weights."""

    def one(attention: str) -> Any:
        config = transformers.AutoConfig.for_model(name, **copy.deepcopy(changes))
        if kind == "causal" and hasattr(config, "is_decoder"):
            config.is_decoder = True
        torch.manual_seed(0)
        return KINDS[kind][0].from_config(config, attn_implementation=attention).float().eval()

    with torch.device("meta"):
        if one("eager").num_parameters() > MOST_PARAMETERS:
            raise ValueError("it stays large")
    eager = one("eager")
    for x in eager.parameters():  # some begin as zeros, which would hide a leak
        x += torch.randn_like(x) * 0.05
    alone(eager, *packed(LENGTHS))
    try:
        ours = one("heedful")
    except KeyError as error:
        raise NotImplementedError("it loads only under transformers' own attentions") from error
    ours.load_state_dict(eager.state_dict())
    return [ours, eager]


def tiny_pair(kind: str, name: str) -> list[PreTrainedModel]:
    config, errors = transformers.AutoConfig.for_model(name), []
    for depth, keep in ((6, ""), (6, "head_dim"), (None, ""), (None, "head_dim")):
        try:
            return build(kind, name, shrunk(config, depth, keep) | EXTRAS.get(name, {}))
        except Exception as error:
            errors.append(error)
    raise next((x for x in errors if isinstance(x, NotImplementedError)), errors[0])


def packed(lengths: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    tokens = torch.randint(5, 99, (1, sum(lengths)), generator=torch.Generator().manual_seed(0))
    return tokens, torch.cat([torch.arange(x) for x in lengths])[None]


def boundaries_of(positions: Tensor) -> Tensor:
    starts = (positions[0] == 0).nonzero()[:, 0].tolist()
    return torch.tensor([*starts, positions.shape[1]], dtype=torch.int32)


def logits(model: PreTrainedModel, tokens: Tensor, positions: Tensor | None, **more: Any) -> Tensor:
    found: Tensor = model(input_ids=tokens, position_ids=positions, **more).logits
    return found


def alone(model: PreTrainedModel, tokens: Tensor, positions: Tensor, told: bool = True) -> Tensor:
    lengths = boundaries_of(positions).diff().tolist()
    parts = zip(tokens.split(lengths, 1), positions.split(lengths, 1), strict=True)
    # Without a mask, the `eager` of some types is not causal.
    found = [
        logits(model, x, at if told else None, attention_mask=torch.ones_like(x), use_cache=False)
        for x, at in parts
    ]
    return torch.cat(found, 1)


def with_padding(model: PreTrainedModel, tokens: Tensor, positions: Tensor) -> Tensor:
    tokens, positions, real = (
        torch.nn.functional.pad(x, (0, 2)) for x in (tokens, positions, torch.ones_like(tokens))
    )
    return logits(model, tokens, positions, attention_mask=real, use_cache=False)[:, :-2]


def with_boundaries(
    model: PreTrainedModel, tokens: Tensor, positions: Tensor, told: bool = True
) -> Tensor:
    cu = boundaries_of(positions)
    longest = dict.fromkeys(("max_length_q", "max_length_k"), int(cu.diff().max()))
    more = {"cu_seq_lens_q": cu, "cu_seq_lens_k": cu, "use_cache": False, **longest}
    return logits(model, tokens, positions if told else None, **more)


def in_steps(make_cache: Callable[[PreTrainedConfig], Any]) -> Way:
    """Documents begin in the prefill and in a step of one token, and go on in later steps."""

    def way(model: PreTrainedModel, tokens: Tensor, positions: Tensor) -> Tensor:
        cache, sizes = make_cache(model.config), [7, 1, 1, 1, 4, 1]
        steps = zip(tokens.split(sizes, 1), positions.split(sizes, 1), strict=True)
        return torch.cat([logits(model, *x, past_key_values=cache) for x in steps], 1)

    return way


UNTOLD = "boundaries alone"
WAYS: dict[str, Way] = {
    "positions": lambda model, *row: logits(model, *row, use_cache=False),
    "empty cache": lambda model, *row: logits(model, *row, use_cache=True),
    "ones": lambda model, *row: logits(
        model, *row, attention_mask=torch.ones_like(row[0]), use_cache=False
    ),
    "padding": with_padding,
    "boundaries": with_boundaries,
    UNTOLD: lambda model, *row: with_boundaries(model, *row, told=False),
    "dynamic steps": in_steps(lambda config: transformers.DynamicCache(config=config)),
    "static steps": in_steps(lambda config: transformers.StaticCache(config, max_cache_len=20)),
}


def agree(found: Tensor, expected: Tensor) -> bool:
    return bool((found - expected).abs().max() <= TOLERANCE * expected.abs().max())


def takes(model: PreTrainedModel, eager: PreTrainedModel, way: Way, told: bool) -> bool:
    """Whether it serves one document in this way."""
    row = packed((sum(LENGTHS),))
    with contextlib.suppress(Exception):
        return agree(way(model, *row), alone(eager, *row, told))
    return False


def outcome(ours: PreTrainedModel, way: Way, expected: Tensor) -> str:
    tokens, positions = packed(LENGTHS)
    try:
        found = way(ours, tokens, positions)
    except Exception as error:
        if isinstance(error, ValueError) and "heedful" in str(error):
            return f"refused ({str(error).split(': ')[1].split('.')[0].split(';')[0]})"
        return f"raises {summary(error)}"
    if agree(found, expected):
        return "right"
    tokens[:, : LENGTHS[0]] += 1
    unmoved = agree(*(x[:, LENGTHS[0] :] for x in (way(ours, tokens, positions), found)))
    return "differs" if unmoved else "leaks"


def judge(kind: str, name: str) -> tuple[str, str]:
    """The verdict on a type, and its grounds."""
    try:
        ours, eager = tiny_pair(kind, name)
    except Exception as error:
        return "not built", summary(error)
    if not alone(eager, *packed(LENGTHS)).isfinite().all():
        return "not built", "its logits are not finite"
    outcomes = defaultdict(list)
    for title, way in WAYS.items():
        told = title != UNTOLD
        if any(takes(x, eager, way, told) for x in (eager, ours)):
            outcomes[outcome(ours, way, alone(eager, *packed(LENGTHS), told))].append(title)
        else:
            outcomes["not served unpacked"].append(title)
    grounds = "; ".join(f"{x}: {', '.join(ways)}" for x, ways in outcomes.items())
    found = {x.split(" (")[0] for x in outcomes} - {"not served unpacked"}
    if found - {"right", "refused"}:
        return "fails", grounds
    if not found or agree(*(alone(eager, *packed(x)) for x in (LENGTHS, (sum(LENGTHS),)))):
        return "not built", "its logits would not show a leak"
    return "refused" if "refused" in found else "right", grounds


def summary(error: Exception) -> str:
    return f"{type(error).__name__} ({' '.join(str(error).split())[:80]})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="model types; by default, all of the kind")
    parser.add_argument("--kind", choices=KINDS, default="causal")
    arguments = parser.parse_args()
    register()
    torch.set_grad_enabled(False)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    verdicts: dict[str, list[str]] = {x: [] for x in ("right", "refused", "fails", "not built")}
    for name in arguments.types or KINDS[arguments.kind][1]:
        verdict, grounds = judge(arguments.kind, name)
        verdicts[verdict].append(name)
        print(f"{name:28} {verdict:10} {grounds}", flush=True)
    print(f"\ntransformers {transformers.__version__}")
    for verdict, names in verdicts.items():
        print(f"{len(names)} {verdict}", *(() if verdict == "right" else names))
    sys.exit(bool(verdicts["fails"]))


if __name__ == "__main__":
    main()
