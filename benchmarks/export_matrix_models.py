"""The speech models of export_matrix.py, each as an encoder and a decoder to export."""

import copy
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torchao import quantization
from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig
from torchao.utils import TorchAOBaseTensor

DTYPE, GROUP, RANDOM_LAYERS = torch.bfloat16, 32, 2
WEIGHTS = ("bf16", "int4-encoder", "int4-packed")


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
class Cell:
    model: str
    weights: str
    device: str
    layers: int | None = None  # at most so many in each part
    random: bool = False
    tiny: bool = False


class Part(NamedTuple):
    module: nn.Module
    inputs: list[tuple[Tensor, ...]]  # the first is traced, all are checked, the last is timed
    dynamic: tuple[Any, ...] | None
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
def build(cell: Cell) -> dict[str, Part]:
    """The same in every process, so that one may compile what another checks."""
    torch.manual_seed(0)
    sizes = MODELS[cell.model].tiny() if cell.tiny else MODELS[cell.model]
    model = None if cell.random or cell.tiny else pretrained(sizes)
    origin, most_layers = "pretrained", cell.layers
    if model is None:
        origin, most_layers = "random", cell.layers or (1 if cell.tiny else RANDOM_LAYERS)
        model = randomized(sizes, most_layers, cell.device)
    model.eval().requires_grad_(False)
    kinds = (
        (VoxtralEncoder, VoxtralDecoder)
        if sizes.language_model
        else (WhisperEncoder, WhisperDecoder)
    )
    encoder, decoder = (kind(model) for kind in kinds)
    layers = []
    for part, whole in zip((encoder, decoder), sizes.layers, strict=True):
        part.stack.layers = part.stack.layers[:most_layers]
        part.to(cell.device)
        layers.append(f"{len(part.stack.layers)} of {whole}, {origin}" + ", tiny" * cell.tiny)
    weights = quantize(encoder, decoder, cell)

    features = (torch.rand(1, sizes.mel_bins, 2 * sizes.frames) * 2 - 1).to(cell.device, DTYPE)
    audio = encoder(features)
    prompts = [torch.randint(sizes.vocabulary, (1, n)).to(cell.device) for n in (7, 1, 33, 128)]
    # With a named `Dim`, export refuses Voxtral over a true guard that it cannot prove.
    dynamic = {1: torch.export.Dim.DYNAMIC(min=1, max=447)}, None
    return {
        "encoder": Part(encoder, [(features,)], None, weights[0], layers[0]),
        "decoder": Part(decoder, [(x, audio) for x in prompts], dynamic, weights[1], layers[1]),
    }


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


def randomized(sizes: Sizes, most_layers: int, device: str) -> Any:
    with torch.device(device):
        model = model_class(sizes)._from_config(
            configuration(sizes, most_layers), attn_implementation="sdpa", dtype=DTYPE
        )
    # With the library's small weights attention is nearly a mean, and its faults would not show.
    for name, module in model.named_modules():
        if name.endswith(("q_proj", "k_proj", "v_proj")):
            module.weight.normal_(std=1.5 / module.in_features**0.5)
    return model


def configuration(sizes: Sizes, most_layers: int) -> Any:
    encoder_layers, decoder_layers = (min(x, most_layers) for x in sizes.layers)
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


def quantize(encoder: nn.Module, decoder: nn.Module, cell: Cell) -> tuple[str, str]:
    """Changes the linears, and says what each part's weights then are."""
    if cell.weights == "bf16":
        return "bf16", "bf16"
    if cell.weights == "int4-encoder":
        groups = quantization.PerGroup(GROUP)
        quantization.quantize_(encoder, quantization.IntxWeightOnlyConfig(torch.int4, groups))
        return "int4", "bf16"
    # By default torchao changes Inductor's settings, and float32's precision, for the process.
    settings = {
        "group_size": GROUP,
        "int4_choose_qparams_algorithm": "hqq",
        "set_inductor_config": False,
    }
    if cell.device == "cuda":
        words = "int4 tile-packed"
        config = quantization.Int4WeightOnlyConfig(
            int4_packing_format="tile_packed_to_4d", **settings
        )
    else:
        words, config = "int4 CPU-packed, no tiles", PrototypeInt4WeightOnlyConfig(**settings)
    # Not the head, whose weight Whisper shares with its embedding.
    for module in (encoder, decoder.stack):
        quantization.quantize_(module, config)
    return words, words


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
