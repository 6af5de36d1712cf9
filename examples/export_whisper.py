"""Export Whisper for AOTInductor or ExecuTorch, and transcribe with the result, without heedful.

The folder gets an `encoder`, which gives the keys and values for cross attention, and a `step`,
which turns a token into logits. The CPU uses float32. A GPU uses bfloat16 for a .pte, and float16
for packages, which have run there only with random weights. Decoding is greedy and detects the
language.

Audio is cut every 30 seconds and each piece is transcribed alone, so a word on a cut may be lost.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import soundfile
import torch
from scipy.signal import resample_poly
from torch import Tensor, nn
from torch.export import ExportedProgram
from transformers import (
    AutoConfig,
    GenerationConfig,
    WhisperForConditionalGeneration,
    WhisperProcessor,
    logging,
)

import heedful
from heedful.export import CacheBuffers, replace_sdpa, standalone, to_executorch

DEFAULT_MODEL = "openai/whisper-tiny"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PARTS = "encoder", "step"


def as_input(x: Tensor, device: str, dtype: torch.dtype) -> Tensor:
    """A package takes the strides that it was traced with on trust."""
    return x.to(device, dtype if x.is_floating_point() else x.dtype).contiguous()


def save_package(program: ExportedProgram, path: Path) -> None:
    torch._inductor.aoti_compile_and_package(standalone(program), package_path=str(path))


def load_package(path: Path) -> Callable[..., Tensor]:
    package = torch._inductor.aoti_load_package(str(path))
    return lambda *inputs: package(*(as_input(x, DEVICE, FORMATS["pt2"].dtype) for x in inputs))


def save_pte(program: ExportedProgram, path: Path) -> None:
    lowered = to_executorch(program)
    path.write_bytes(lowered.buffer)
    # The CUDA delegate keeps the weights in a second file, under the same name for every program.
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        lowered.write_tensor_data_to_file(scratch)
        for weights in Path(scratch).iterdir():
            weights.rename(path.with_suffix(".ptd"))


def load_pte(path: Path) -> Callable[..., Tensor]:
    from executorch.runtime import Runtime

    weights = path.with_suffix(".ptd") if path.with_suffix(".ptd").exists() else None
    method = Runtime.get().load_program(path, data_path=weights).load_method("forward")
    dtype = FORMATS["pte"].gpu_dtype if weights else torch.float32
    # The runtime takes and returns the host's tensors, also for a GPU's program.
    return lambda *inputs: method.execute([as_input(x, "cpu", dtype) for x in inputs])[0]


class Format(NamedTuple):
    suffix: str
    gpu_dtype: torch.dtype
    save: Callable[[ExportedProgram, Path], None]
    load: Callable[[Path], Callable[..., Tensor]]

    @property
    def dtype(self) -> torch.dtype:
        return self.gpu_dtype if DEVICE == "cuda" else torch.float32

    def paths(self, folder: Path) -> list[Path]:
        return [folder / f"{part}.{self.suffix}" for part in PARTS]


FORMATS = {
    "pt2": Format("pt2", torch.float16, save_package, load_package),
    "pte": Format("pte", torch.bfloat16, save_pte, load_pte),
}


def project(attention: nn.Module, x: Tensor, names: str) -> list[Tensor]:
    """Some of q, k and v, each as [batch, heads, tokens, dim]."""
    flat = (getattr(attention, f"{name}_proj")(x) for name in names)
    return [y.unflatten(2, (attention.num_heads, -1)).transpose(1, 2) for y in flat]


class Encoder(nn.Module):
    """From features to the keys and values of each decoder layer's cross attention."""

    def __init__(self, model: WhisperForConditionalGeneration) -> None:
        super().__init__()
        self.encoder = model.model.encoder
        self.cross = nn.ModuleList(x.encoder_attn for x in model.model.decoder.layers)

    def forward(self, features: Tensor) -> Tensor:
        states = self.encoder(features).last_hidden_state
        return torch.stack([torch.stack(project(x, states, "kv")) for x in self.cross])


class Step(nn.Module):
    """The logits after one more token. Position 0 begins a new sequence."""

    def __init__(self, model: WhisperForConditionalGeneration) -> None:
        super().__init__()
        self.decoder, self.head = model.model.decoder, model.proj_out
        heads, capacity = model.config.decoder_attention_heads, model.config.max_target_positions
        sizes = 1, heads, capacity, model.config.d_model // heads
        self.states = nn.ModuleList(
            CacheBuffers(heedful.KVCache(*sizes, dtype=model.dtype, device=model.device))
            for _ in self.decoder.layers
        )

    def forward(self, token: Tensor, position: Tensor, audio: Tensor) -> Tensor:
        x = self.decoder.embed_tokens(token) + self.decoder.embed_positions.weight[position]
        for layer, state, (audio_k, audio_v) in zip(
            self.decoder.layers, self.states, audio, strict=True
        ):
            cache = state.cache
            cache.truncate(position)
            q, k, v = project(layer.self_attn, layer.self_attn_layer_norm(x), "qkv")
            out = heedful.cached_attention(q, cache, k, v)
            x = x + layer.self_attn.out_proj(out.transpose(1, 2).flatten(2))

            (q,) = project(layer.encoder_attn, layer.encoder_attn_layer_norm(x), "q")
            out = heedful.attention(q, audio_k, audio_v)
            x = x + layer.encoder_attn.out_proj(out.transpose(1, 2).flatten(2))
            x = x + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(x))))
        return self.head(self.decoder.layer_norm(x))[0, 0]


def step_inputs(token: int, position: int, device: str = "cpu") -> tuple[Tensor, Tensor]:
    return torch.tensor([[token]], device=device), torch.tensor([position], device=device)


@torch.no_grad()
def export(model_name: str, folder: Path, form: Format) -> None:
    if (kind := AutoConfig.from_pretrained(model_name).model_type) != "whisper":
        raise ValueError(f"it is a {kind} model, not Whisper")
    processor = WhisperProcessor.from_pretrained(model_name)
    model = WhisperForConditionalGeneration.from_pretrained(
        model_name, attn_implementation="sdpa", dtype=form.dtype
    ).to(DEVICE)
    encoder, extractor = Encoder(model), processor.feature_extractor
    features = torch.zeros(1, extractor.feature_size, extractor.nb_max_frames)
    features = features.to(DEVICE, form.dtype)
    programs = (
        replace_sdpa(torch.export.export(encoder, (features,))).program,
        torch.export.export(Step(model), (*step_inputs(0, 0, DEVICE), encoder(features))),
    )
    # The folder appears whole or not at all.
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = Path(scratch, "draft")
        processor.save_pretrained(draft)
        model.generation_config.max_length = model.config.max_target_positions
        model.generation_config.save_pretrained(draft)
        for program, path in zip(programs, form.paths(draft), strict=True):
            form.save(program, path)
        draft.rename(folder)


class Transcriber:
    """Uses nothing of heedful's."""

    def __init__(self, folder: Path, form: Format) -> None:
        self.processor = WhisperProcessor.from_pretrained(folder)
        self.settings = GenerationConfig.from_pretrained(folder)
        self.encoder, self.step = map(form.load, form.paths(folder))

    def transcribe(self, samples: Tensor, rate: int) -> str:
        extractor, tokens = self.processor.feature_extractor, []
        sound = resample_poly(samples.numpy(), extractor.sampling_rate, rate)
        for start in range(0, len(sound), extractor.n_samples):
            piece = sound[start : start + extractor.n_samples]
            inputs = extractor(piece, sampling_rate=extractor.sampling_rate, return_tensors="pt")
            tokens += self.decode(self.encoder(inputs.input_features))
        return self.processor.decode(tokens, skip_special_tokens=True).strip()

    def decode(self, audio: Tensor) -> list[int]:
        """Greedy, without timestamps. It stops when the caches are full."""
        settings, tokens = self.settings, []

        def feed(token: int) -> Tensor:
            tokens.append(token)
            logits = self.step(*step_inputs(token, len(tokens) - 1), audio)
            if logits.isnan().any():  # `argmax` would still pick a token
                raise FloatingPointError(f"the model gave NaN at token {len(tokens)}")
            return logits

        logits = feed(settings.decoder_start_token_id)
        if getattr(settings, "is_multilingual", False):
            languages = list(settings.lang_to_id.values())
            feed(languages[logits[languages].argmax()])
            feed(settings.task_to_id["transcribe"])
        logits = feed(settings.no_timestamps_token_id)
        logits[settings.begin_suppress_tokens or []] = -torch.inf
        while len(tokens) < settings.max_length:
            logits[settings.suppress_tokens or []] = -torch.inf
            token = int(logits[: settings.eos_token_id + 1].argmax())  # later ones are not text
            if token == settings.eos_token_id:
                break
            logits = feed(token)
        return tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("audio", type=Path, help="WAV, FLAC, Ogg or MP3")
    parser.add_argument("folder", type=Path, help="for the packages; later runs load them from it")
    parser.add_argument("--model", help=f"a hub name or a folder (default: {DEFAULT_MODEL})")
    parser.add_argument(
        "--format", type=str.lower, choices=FORMATS, help="AOTInductor's (default) or ExecuTorch's"
    )
    arguments = parser.parse_args()
    folder, model = arguments.folder, arguments.model or DEFAULT_MODEL
    logging.set_verbosity_error()  # Whisper's own settings draw several warnings
    if not arguments.audio.is_file():
        parser.error(f"there is no file {arguments.audio}")
    try:
        channels, rate = soundfile.read(arguments.audio, dtype="float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        parser.error(f"cannot read {arguments.audio} as audio: {error.error_string}")
    if len(channels) == 0:
        parser.error(f"{arguments.audio} holds no samples")

    if not folder.parent.is_dir():
        parser.error(f"there is no folder {folder.parent}")
    held = [x for x in FORMATS.values() if all(path.is_file() for path in x.paths(folder))]
    form = FORMATS[arguments.format or (held[0].suffix if held else "pt2")]
    if not folder.exists():
        try:
            export(model, folder, form)
        except (ImportError, OSError, ValueError) as error:
            parser.error(f"cannot export {model} to {folder}: {error}")
    elif form not in held:
        parser.error(f"{folder} exists and holds no packages as .{form.suffix}: name a new folder")
    elif arguments.model:
        parser.error(f"{folder} already holds a model: leave out --model, or name a new folder")
    try:
        transcriber = Transcriber(folder, form)
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        parser.error(f"cannot load the packages in {folder}: {error}")
    try:
        print(transcriber.transcribe(torch.from_numpy(channels).mean(1), rate))
    except (FloatingPointError, RuntimeError) as error:
        parser.error(f"cannot transcribe {arguments.audio}: {error}")


if __name__ == "__main__":
    main()
