"""The speech models of export_matrix.py, each as an encoder and a decoder to export."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import transformers
from export_matrix_steps import VoxtralStep, WhisperStep, cross_keys_and_values
from torch import Tensor, nn
from torchao import quantization
from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig
from torchao.utils import TorchAOBaseTensor

DTYPE, GROUP, STEPS = torch.bfloat16, 32, 32
PARTS = "encoder", "decoder"
# By cell, the weights of each part.
WEIGHTS = {
    "bf16": ("bf16", "bf16"),
    "int4-encoder": ("int4", "bf16"),
    "int4-packed": ("int4-packed", "int4-packed"),
}


class Sizes(NamedTuple):
    name: str  # on the hub
    mel_bins: int
    width: int
    heads: int
    vocabulary: int
    layers: tuple[int, int]  # of the encoder and the decoder
    frames: int = 1500
    language_model: dict[str, int] | None = None  # Voxtral's decoder is a Llama

    def tiny(self) -> "Sizes":
        llama = self.language_model and llama_sizes(64, 64, 4, 1, 16)
        return self._replace(width=64, heads=2, vocabulary=128, frames=48, language_model=llama)


def llama_sizes(width: int, inner: int, heads: int, kv_heads: int, dim: int) -> dict[str, int]:
    return {
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": dim,
    }


MODELS = {
    "whisper-small": Sizes("openai/whisper-small", 80, 768, 12, 51865, (12, 12)),
    "whisper-large-v3-turbo": Sizes("openai/whisper-large-v3-turbo", 128, 1280, 20, 51866, (32, 4)),
    "Voxtral-Mini-3B": Sizes(
        "mistralai/Voxtral-Mini-3B-2507", 128, 1280, 20, 131072, (32, 30),
        language_model=llama_sizes(3072, 8192, 32, 8, 128),
    ),
}  # fmt: skip


@dataclass(frozen=True)
class Recipe:
    model: str
    part: str
    weights: str
    device: str
    layers: int | None = None  # at most so many
    random: bool = False
    tiny: bool = False


class Part(NamedTuple):
    whole: nn.Module  # as transformers runs it, without a cache
    inputs: tuple[Tensor, ...]
    # What is exported, for "heedful" or "sdpa". Its calls' results, joined, are those of `whole`.
    module_for: Callable[[str], nn.Module]
    calls: list[tuple[Tensor, ...]]
    weights: str  # in words
    layers: str


class WhisperEncoder(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.stack = model.model.encoder

    def forward(self, features: Tensor) -> Tensor:
        return self.stack(features).last_hidden_state


class WhisperDecoder(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.stack, self.head = model.model.decoder, model.proj_out

    def forward(self, tokens: Tensor, audio: Tensor) -> Tensor:
        return self.head(self.stack(tokens, encoder_hidden_states=audio, use_cache=False)[0])


class VoxtralEncoder(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.stack, self.projector = model.model.audio_tower, model.model.multi_modal_projector

    def forward(self, features: Tensor) -> Tensor:
        frames = self.stack(features).last_hidden_state
        return self.projector(frames.reshape(1, -1, self.stack.config.intermediate_size))


class VoxtralDecoder(nn.Module):
    """It has no cross attention: the audio comes first in its sequence."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.stack, self.head = model.model.language_model, model.lm_head

    def forward(self, tokens: Tensor, audio: Tensor) -> Tensor:
        sequence = torch.cat([audio, self.stack.embed_tokens(tokens)], 1)
        return self.head(
            self.stack(inputs_embeds=sequence, use_cache=False)[0][:, audio.shape[1] :]
        )


@torch.no_grad()
def build(recipe: Recipe) -> Part:
    """The same in every process, so that one may compile what another checks."""
    torch.manual_seed(0)
    sizes = MODELS[recipe.model].tiny() if recipe.tiny else MODELS[recipe.model]
    place, device = PARTS.index(recipe.part), recipe.device
    full_depth = sizes.layers[place]
    depth = min(recipe.layers or (1 if recipe.tiny else full_depth), full_depth)
    model = None if recipe.random or recipe.tiny else pretrained(sizes)
    origin = "random" if model is None else "pretrained"
    if model is None:
        model = randomized(sizes._replace(layers=((depth, 1), (1, depth))[place]), device)
    kinds = (
        (VoxtralEncoder, VoxtralDecoder)
        if sizes.language_model
        else (WhisperEncoder, WhisperDecoder)
    )
    whole = kinds[place](model.eval().requires_grad_(False))
    whole.stack.layers = whole.stack.layers[:depth]
    whole.to(device)
    # Not the decoder's head, whose weight Whisper shares with its embedding.
    weights = quantize(whole if recipe.part == "encoder" else whole.stack, recipe)
    labels = weights, f"{depth} of {full_depth}, {origin}" + ", tiny" * recipe.tiny
    if recipe.part == "encoder":
        features = (torch.rand(1, sizes.mel_bins, 2 * sizes.frames) * 2 - 1).to(device, DTYPE)
        return Part(whole, (features,), lambda _: whole, [(features,)], *labels)

    tokens = torch.randint(sizes.vocabulary, (1, STEPS)).to(device)
    if sizes.language_model:
        embedding = whole.stack.embed_tokens.weight
        audio = torch.randn(1, sizes.frames // 4, embedding.shape[1]).to(embedding)
        audio, first, heard = audio * embedding.std(), audio.shape[1], ()
        step_for = functools.partial(VoxtralStep, whole, audio=audio)
    else:
        audio = torch.randn(1, sizes.frames, sizes.width).to(device, DTYPE)
        first, heard = 0, (cross_keys_and_values(whole, audio),)
        step_for = functools.partial(WhisperStep, whole)
    calls = [(tokens[:, [i]], tokens.new_tensor([first + i]), *heard) for i in range(STEPS)]
    return Part(whole, (tokens, audio), step_for, calls, *labels)


def model_class(sizes: Sizes) -> Any:
    if sizes.language_model:
        return transformers.VoxtralForConditionalGeneration
    return transformers.WhisperForConditionalGeneration


def pretrained(sizes: Sizes) -> Any:
    try:
        return model_class(sizes).from_pretrained(
            sizes.name, attn_implementation="sdpa", dtype=DTYPE
        )
    except OSError:
        return None


def randomized(sizes: Sizes, device: str) -> Any:
    with torch.device(device):
        model = model_class(sizes)._from_config(
            configuration(sizes), attn_implementation="sdpa", dtype=DTYPE
        )
    # With the library's small weights attention is nearly a mean, and its faults would not show.
    for name, module in model.named_modules():
        if name.endswith(("q_proj", "k_proj", "v_proj")):
            module.weight.normal_(std=1.5 / module.in_features**0.5)
    return model


def configuration(sizes: Sizes) -> Any:
    encoder_layers, decoder_layers = sizes.layers
    audio = {"num_mel_bins": sizes.mel_bins, "max_source_positions": sizes.frames}
    if sizes.language_model:
        audio |= {
            "hidden_size": sizes.width,
            "intermediate_size": 4 * sizes.width,
            "num_attention_heads": sizes.heads,
            "num_hidden_layers": encoder_layers,
        }
        text = {"vocab_size": sizes.vocabulary, "num_hidden_layers": decoder_layers}
        return transformers.VoxtralConfig(
            audio_config=audio, text_config=text | sizes.language_model
        )
    return transformers.WhisperConfig(
        **audio,
        **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), sizes.heads),
        **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), 4 * sizes.width),
        d_model=sizes.width,
        encoder_layers=encoder_layers,
        decoder_layers=decoder_layers,
        vocab_size=sizes.vocabulary,
        **{f"{x}_token_id": 0 for x in ("pad", "bos", "eos", "decoder_start")},
    )


def quantize(module: nn.Module, recipe: Recipe) -> str:
    """Changes the linears, and says what they then are."""
    if recipe.weights == "int4":
        groups = quantization.PerGroup(GROUP)
        quantization.quantize_(module, quantization.IntxWeightOnlyConfig(torch.int4, groups))
    if recipe.weights != "int4-packed":
        return recipe.weights
    # By default torchao changes Inductor's settings, and float32's precision, for the process.
    settings = {
        "group_size": GROUP,
        "int4_choose_qparams_algorithm": "hqq",
        "set_inductor_config": False,
    }
    if recipe.device == "cuda":
        words = "int4 tile-packed"
        config = quantization.Int4WeightOnlyConfig(
            int4_packing_format="tile_packed_to_4d", **settings
        )
    else:
        words, config = "int4 CPU-packed, no tiles", PrototypeInt4WeightOnlyConfig(**settings)
    quantization.quantize_(module, config)
    return words


@torch.no_grad()
def in_float32(module: nn.Module) -> nn.Module:
    """A copy with the same weights, the quantized ones spelt out."""
    spelt_out = {}
    for weight in module.parameters():
        values = weight
        if isinstance(weight, TorchAOBaseTensor):
            # Packed formats have no `dequantize`.
            identity = torch.eye(weight.shape[1], dtype=weight.dtype, device=weight.device)
            values = nn.functional.linear(identity, weight).T
        spelt_out[id(weight)] = nn.Parameter(values.float(), requires_grad=False)
    return copy.deepcopy(module, spelt_out)
