"""Transcribe an audio file with Whisper, its attention served by heedful."""

import argparse
from pathlib import Path

import soundfile
import torch
from scipy.signal import resample_poly
from transformers import WhisperForConditionalGeneration, WhisperProcessor, logging

from heedful.integrations.transformers import register


def transcribe(samples: torch.Tensor, rate: int, model_name: str, attention: str) -> str:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = torch.float16 if device == "cuda" else torch.float32
    register()
    processor = WhisperProcessor.from_pretrained(model_name)
    model = WhisperForConditionalGeneration.from_pretrained(
        model_name, attn_implementation=attention, dtype=dtype
    ).to(device)

    extractor = processor.feature_extractor
    audio = resample_poly(samples.numpy(), extractor.sampling_rate, rate)
    # Whisper hears 30 seconds at a time, and finds its way through more by timestamps.
    is_long = len(audio) > extractor.n_samples
    inputs = extractor(
        audio,
        sampling_rate=extractor.sampling_rate,
        truncation=False,
        padding="longest" if is_long else "max_length",
        return_attention_mask=True,
        return_tensors="pt",
    ).to(device, dtype)
    tokens = model.generate(**inputs, return_timestamps=is_long)
    return processor.batch_decode(tokens, skip_special_tokens=True)[0].strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("audio", type=Path, help="WAV, FLAC, Ogg or MP3")
    parser.add_argument("--model", default="openai/whisper-tiny", help="a hub name or a folder")
    parser.add_argument("--attention", default="heedful", choices=("heedful", "sdpa", "eager"))
    arguments = parser.parse_args()
    logging.set_verbosity_error()  # Whisper's own settings draw several warnings
    if not arguments.audio.is_file():
        parser.error(f"there is no file {arguments.audio}")
    try:
        channels, rate = soundfile.read(arguments.audio, dtype="float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        parser.error(f"cannot read {arguments.audio} as audio: {error.error_string}")
    if len(channels) == 0:
        parser.error(f"{arguments.audio} holds no samples")
    samples = torch.from_numpy(channels).mean(1)
    print(transcribe(samples, rate, arguments.model, arguments.attention))


if __name__ == "__main__":
    main()
