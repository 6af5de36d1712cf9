"""What precision="int8" and "fp8" cost in accuracy, on random inputs and in four small models.

    python benchmarks/eight_bit_quality.py [random whisper vit smollm pythia] [--image FILE]

A GPU runs the kernels, and a CPU the `torch` back end. The exit status is 1 if a bar is missed.
"""

import argparse
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
import transformers
from cache_quality import TEXT
from PIL import Image
from torch import Tensor

import heedful
from heedful._spec.eight_bit_error import BARS, relative_error
from heedful._spec.reference import reference

ROOT = Path(__file__).parents[1]
DEVICE, DTYPE = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
LEAST_COSINE = {"int8": 0.999, "fp8": 0.995}
MOST_RISE = {"int8": 0.01, "fp8": 0.02}  # of the perplexity
ROWS, TOKENS = 2, 512
RANDOM = [(64, 4096, 0), (128, 4096, 0), (256, 4096, 0), (128, 4096, 20), (128, 2**17, 0)]


class Probe:
    """A model's attention. While exact, it also compares each layer with its rounded forms."""

    def __init__(self) -> None:
        self.precision: str | None = None
        self.outputs: dict[Any, list[Tensor]] = defaultdict(list)  # by layer

    def __call__(
        self, layer: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, scaling: float, **_: Any
    ) -> tuple[Tensor, None]:
        def attend(precision: str | None) -> Tensor:
            return heedful.attention(
                q, k, v, mask=mask, causal=layer.is_causal, scale=scaling, precision=precision
            )

        out = attend(self.precision)
        if self.precision is None:
            self.outputs[layer].append(torch.stack([out, *map(attend, BARS)]).flatten(1))
        return out.transpose(1, 2), None

    def lowest_cosines(self) -> dict[str, float]:
        by_layer = [torch.cat(calls, 1) for calls in self.outputs.values()]
        cosines = [torch.cosine_similarity(x[:1].double(), x[1:].double()) for x in by_layer]
        return dict(zip(BARS, torch.stack(cosines).amin(0).tolist(), strict=True))


def load(kind: Any, name: str) -> Any:
    return kind.from_pretrained(name, attn_implementation="probe", dtype=DTYPE).to(DEVICE)


def transcriber(arguments: argparse.Namespace) -> Callable[[], str]:
    name = "openai/whisper-tiny"
    model = load(transformers.WhisperForConditionalGeneration, name)
    processor = transformers.WhisperProcessor.from_pretrained(name)
    samples, rate = soundfile.read(ROOT / "tests" / "data" / "speech.flac")
    features = processor(samples, sampling_rate=rate, return_tensors="pt").input_features

    def transcribe() -> str:
        tokens = model.generate(features.to(DEVICE, DTYPE), language="en", max_new_tokens=40)
        return processor.decode(tokens[0], skip_special_tokens=True).strip()

    return transcribe


def classifier(arguments: argparse.Namespace) -> Callable[[], str]:
    model = load(transformers.ViTForImageClassification, "google/vit-base-patch16-224")
    image = np.array(Image.open(arguments.image).convert("RGB").resize((224, 224)))
    pixels = (torch.from_numpy(image).permute(2, 0, 1)[None] / 127.5 - 1).to(DEVICE, DTYPE)
    return lambda: model.config.id2label[int(model(pixels).logits.argmax())]


def reader(name: str) -> Callable[[], float]:
    model = load(transformers.AutoModelForCausalLM, name)
    ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT[: 8 * ROWS * TOKENS]).input_ids
    rows = torch.tensor(ids[: ROWS * TOKENS], device=DEVICE).view(ROWS, TOKENS)
    return lambda: model(rows, labels=rows, use_cache=False).loss.exp().item()


MODELS: dict[str, Callable[[argparse.Namespace], Callable[[], Any]]] = {
    "whisper": transcriber,
    "vit": classifier,
    "smollm": lambda _: reader("HuggingFaceTB/SmolLM2-135M"),
    "pythia": lambda _: reader("EleutherAI/pythia-70m"),
}


def report_model(name: str, arguments: argparse.Namespace) -> bool:
    probe, met = Probe(), True
    transformers.AttentionInterface.register("probe", probe)
    run = MODELS[name](arguments)
    exact = run()
    print(f"{name}, exact: {exact}")
    for precision, cosine in probe.lowest_cosines().items():
        probe.precision = precision
        result = run()
        if isinstance(exact, str):
            holds, text = result == exact, "the same result" if result == exact else result
        else:
            rise = result / exact - 1
            holds, text = rise <= MOST_RISE[precision], f"perplexity {rise:+.2%}"
        print(f"  {precision}: lowest cosine of a layer {cosine:.5f}, {text}", flush=True)
        met &= holds and cosine >= LEAST_COSINE[precision]
    return met or name == "pythia"  # its extreme keys are here to show a limit


def report_random() -> bool:
    met = True
    for dim, keys, offset in RANDOM:
        q, k, v = (torch.randn(1, 1, n, dim, device=DEVICE) for n in (128, keys, keys))
        q, k, v = (x.bfloat16() for x in (q, k + offset, v))
        truth = reference(q, k, v)[0]
        errors = {x: relative_error(heedful.attention(q, k, v, precision=x), truth) for x in BARS}
        print(
            f"random, head dim {dim}, {keys:,} keys with an offset of {offset}:",
            ", ".join(f"{name} {error:.2%}" for name, error in errors.items()),
        )
        met &= all(errors[x] <= BARS[x] for x in BARS)
    return met


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subjects", nargs="*", default=["random", *MODELS])
    parser.add_argument("--image", type=Path, default=ROOT / "docs" / "dashboard.png")
    arguments = parser.parse_args()
    if unknown := set(arguments.subjects) - {"random", *MODELS}:
        parser.error(f"expected random, {', '.join(MODELS)}, found {', '.join(unknown)}")
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    met = [
        report_random() if x == "random" else report_model(x, arguments) for x in arguments.subjects
    ]
    sys.exit(not all(met))
