"""Whole models under "heedful" and under "sdpa": decoding, batching, a prefill, and an encoder.

The architectures are Llama-3.2-1B's, whisper-large-v3-turbo's, and DeepSeek-V2-Lite's attention
with small dense MLPs, all with random weights. Each result is first held to twice sdpa's error
against the same model in float32, or for batching, to the tokens of `generate` in float32.
"""

import argparse
import copy
import functools
import itertools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from heedful._tools.bench import timing
from heedful.integrations.transformers import HeedfulCache, register

DEVICE, DTYPE = torch.device("cuda" if torch.cuda.is_available() else "cpu"), torch.bfloat16
ROUNDS, FORWARD_ROUNDS, CHECKED_STEPS = 3, 15, 4
DEEPSEEK_LAYERS = 9  # of 27: at full depth, sdpa's two caches alone would fill 80 GB
# cuDNN would make a new plan for each step of a batch, whose keys are never as many as before.
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
PAGE = 256  # transformers' default, in tokens


@dataclass(frozen=True)
class Sizes:
    llama: dict[str, int]
    whisper: dict[str, int]
    deepseek: dict[str, int]
    requests: int
    batch: int
    context: int
    new_tokens: int


def sizes_of(tiny: bool) -> Sizes:
    def llama(*sizes: int) -> dict[str, int]:
        names = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
        return dict(zip((*names, "num_key_value_heads", "vocab_size"), sizes, strict=True))

    def whisper(*sizes: int) -> dict[str, int]:
        names = "d_model", "encoder_ffn_dim", "encoder_layers", "encoder_attention_heads"
        return dict(zip((*names, "max_source_positions"), sizes, strict=True))

    def deepseek(*sizes: int) -> dict[str, int]:
        names = "kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"
        return llama(*sizes[4:]) | dict(zip(names, sizes[:4], strict=True))

    if tiny:
        return Sizes(
            llama(128, 64, 1, 2, 1, 99), whisper(64, 64, 1, 2, 40),
            deepseek(32, 16, 16, 16, 64, 64, 1, 2, 2, 99), 6, 4, 40, 8,
        )  # fmt: skip
    return Sizes(
        llama(2048, 8192, 16, 32, 8, 128256), whisper(1280, 5120, 32, 20, 1500),
        deepseek(512, 64, 128, 128, 2048, 1408, DEEPSEEK_LAYERS, 16, 16, 102400),
        128, 16, 8192, 200,
    )  # fmt: skip


class Script(transformers.LogitsProcessor):
    """Feeds every contender the same tokens, and notes the steps' times and first logits."""

    def __init__(self) -> None:
        self.logits: list[Tensor] = []
        self.times: list[float] = []

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self.times.append(time.perf_counter())  # `generate` waits for the device at each step
        if len(self.logits) < CHECKED_STEPS:
            self.logits.append(scores[0].clone())
        scores[:, 3 + len(self.times) % 90] = torch.inf
        return scores


def build_llama(sizes: Sizes) -> Any:
    config = transformers.LlamaConfig(
        **sizes.llama, tie_word_embeddings=True, max_position_embeddings=131072, pad_token_id=0,
        eos_token_id=None,
    )  # fmt: skip
    with DEVICE:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPE).eval()


def left_padded(batch: int, length: int) -> Tensor:
    """The first row has the most padding, a quarter of its length, and the last row none."""
    padding = torch.linspace(length // 4, 0, batch)[:, None] if batch > 1 else 0
    return (torch.randint(3, 90, (batch, length)) * (torch.arange(length) >= padding)).to(DEVICE)


def check(name: str, ours: Tensor, sdpa: Tensor, truth: Tensor, exact: bool = True) -> str:
    error, plain = (float((x.float() - truth).norm() / truth.norm()) for x in (ours, sdpa))
    if not error <= (2 * plain if exact else 1):
        raise SystemExit(f"{name} is wrong: its error is {error:.3g}, and sdpa's {plain:.3g}")
    return f"error {error:.4f}"


def in_float32(model: Any) -> Any:
    wide = copy.deepcopy(model).float()
    wide.set_attn_implementation("sdpa")
    return wide


def generate(model: Any, tokens: Tensor, new: int, attention: str, cache: Any = None) -> Script:
    model.set_attn_implementation(attention)
    if cache is not None:
        cache.reset()
    model.generate(
        tokens, attention_mask=tokens != 0, past_key_values=cache, max_new_tokens=new,
        do_sample=False, logits_processor=[script := Script()],
    )  # fmt: skip
    return script


def step_times(runs: dict[str, Callable[[], Script]]) -> dict[str, float]:
    steps: dict[str, list[float]] = {name: [] for name in runs}
    for _, (name, run) in itertools.product(range(ROUNDS), runs.items()):
        steps[name] += [b - a for a, b in itertools.pairwise(run().times[CHECKED_STEPS:])]
    return {name: statistics.median(x) for name, x in steps.items()}


def race_decoding(
    model: Any, tokens: Tensor, new: int, contenders: dict[str, tuple[str, Any]]
) -> None:
    """The first contender is sdpa with its default cache. `generate` compiles for fixed ones."""
    truth = torch.stack(generate(in_float32(model), tokens[:1], CHECKED_STEPS, "sdpa").logits)
    runs = {
        name: functools.partial(generate, model, tokens, new, *x) for name, x in contenders.items()
    }
    logits = {name: torch.stack(run().logits) for name, run in runs.items()}
    sdpa = next(iter(logits.values()))
    errors = {name: check(name, x, sdpa, truth, "int4" not in name) for name, x in logits.items()}
    rates = {name: len(tokens) / seconds for name, seconds in step_times(runs).items()}
    best = max(rate for name, rate in rates.items() if contenders[name][0] == "sdpa")
    for name, rate in rates.items():
        cache = contenders[name][1]
        memory = f", {cache.nbytes / 2**20:,.1f} MiB" if isinstance(cache, HeedfulCache) else ""
        print(
            f"  {name}: {rate:,.0f} tokens/s, {rate / best:.2f} of sdpa's, {errors[name]}{memory}"
        )


def race_forward(model: Any, call: Callable[[Any], Tensor]) -> None:
    def run(attention: str) -> Tensor:
        model.set_attn_implementation(attention)
        return call(model)

    def timer(attention: str, repetitions: int) -> float:
        model.set_attn_implementation(attention)
        return timing.wall_timer(functools.partial(call, model), DEVICE)(repetitions)

    error = check("heedful", run("heedful"), run("sdpa"), call(in_float32(model)))
    timers = {x: functools.partial(timer, x) for x in ("heedful", "sdpa")}
    ours, sdpa = map(statistics.median, timing.race(timers, FORWARD_ROUNDS).values())
    print(f"  heedful: {ours * 1e3:,.1f} ms, {sdpa / ours:.2f} times as fast as sdpa, {error}")


def long_decode(sizes: Sizes) -> None:
    model, new = build_llama(sizes), sizes.new_tokens // 4 + CHECKED_STEPS
    capacity = sizes.context + new
    contenders = {
        "sdpa, dynamic": ("sdpa", None),
        "sdpa, static": ("sdpa", transformers.StaticCache(model.config, capacity)),
        "heedful, dynamic": ("heedful", None),
        "HeedfulCache": ("heedful", HeedfulCache(model.config, capacity)),
        "HeedfulCache, int4": ("heedful", HeedfulCache(model.config, capacity, "int4")),
    }
    race_decoding(model, left_padded(sizes.batch, sizes.context), new, contenders)


def short_decode(sizes: Sizes) -> None:
    contenders = {"sdpa": ("sdpa", None), "heedful": ("heedful", None)}
    race_decoding(build_llama(sizes), left_padded(1, 20), sizes.new_tokens, contenders)


def latent_decode(sizes: Sizes) -> None:
    config = transformers.DeepseekV2Config(
        **sizes.deepseek, q_lora_rank=None, first_k_dense_replace=99, pad_token_id=0,
        eos_token_id=None, max_position_embeddings=163840,
    )  # fmt: skip
    with DEVICE:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPE).eval()
    new = sizes.new_tokens // 4 + CHECKED_STEPS
    capacity = sizes.context + new
    contenders = {
        "sdpa, dynamic": ("sdpa", None),
        "sdpa, static": ("sdpa", transformers.StaticCache(config, capacity)),
        "heedful, dynamic": ("heedful", None),
        "HeedfulCache": ("heedful", cache := HeedfulCache(config, capacity)),
    }
    race_decoding(model, left_padded(sizes.batch, sizes.context), new, contenders)
    slots = sizes.batch * capacity * config.num_hidden_layers
    print(f"  {cache.nbytes / slots / DTYPE.itemsize:g} cached values for each token and layer")


def serve(model: Any, attention: str, prompts: list[list[int]], new: int) -> list[list[int]]:
    """By continuous batching, with pages for all requests at once."""
    model.set_attn_implementation(attention)
    pages = sum((len(x) + new) // PAGE + 2 for x in prompts)
    results = model.generate_batch(
        prompts,
        generation_config=transformers.GenerationConfig(
            max_new_tokens=new, do_sample=False, eos_token_id=-1
        ),
        continuous_batching_config=transformers.ContinuousBatchingConfig(
            num_blocks=pages, max_batch_tokens=min(2048, sum(map(len, prompts)))
        ),
        progress_bar=False,
    )
    found = {tuple(x.prompt_ids): x.generated_tokens for x in results.values()}
    if any(len(found.get(tuple(x), ())) != new for x in prompts):
        raise SystemExit(f"generate_batch has failed under {attention}")
    return [found[tuple(x)] for x in prompts]


def batching(sizes: Sizes) -> None:
    model, new = build_llama(sizes), sizes.new_tokens
    lengths = torch.randint(4, sizes.context // 8, (sizes.requests,))
    prompts = [torch.randint(3, 90, (x,)).tolist() for x in lengths]
    wide = in_float32(model)
    answers = serve(wide, "heedful", prompts, CHECKED_STEPS)
    wide.set_attn_implementation("sdpa")
    for place, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
        tokens = torch.tensor([prompt], device=DEVICE)
        alone = wide.generate(tokens, max_new_tokens=CHECKED_STEPS, do_sample=False)
        if alone[0, len(prompt) :].tolist() != answer:
            raise SystemExit(f"generate_batch is wrong: request {place} differs from generate's")
    del wide
    times: dict[str, list[float]] = {"sdpa": [], "heedful": []}
    for _, name in itertools.product(range(ROUNDS + 1), times):  # the first round warms up
        start = time.perf_counter()
        with sdpa_kernel(WITHOUT_CUDNN):
            serve(model, name, prompts, new)
        times[name].append(time.perf_counter() - start)
    rates = {name: len(prompts) * new / statistics.median(x[1:]) for name, x in times.items()}
    for name, rate in rates.items():
        print(f"  {name}: {rate:,.0f} tokens/s, {rate / rates['sdpa']:.2f} of sdpa's")


def prefill(sizes: Sizes) -> None:
    tokens = left_padded(4, sizes.context)
    race_forward(build_llama(sizes), lambda x: x(tokens, tokens != 0, logits_to_keep=1).logits)


def encoder(sizes: Sizes) -> None:
    config = transformers.WhisperConfig(**sizes.whisper, num_mel_bins=128)
    with DEVICE:
        model = transformers.models.whisper.modeling_whisper.WhisperEncoder(config).to(DTYPE).eval()
    features = torch.randn(1, 128, 2 * config.max_source_positions, device=DEVICE)
    race_forward(model, lambda x: x(features.to(x.dtype)).last_hidden_state)


def main() -> None:
    every = long_decode, short_decode, latent_decode, batching, prefill, encoder
    races = {x.__name__: x for x in every}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=races, help="may be repeated")
    parser.add_argument("--tiny", action="store_true", help="small sizes, to try it on a CPU")
    arguments = parser.parse_args()
    if DEVICE.type != "cuda" and not arguments.tiny:
        parser.error("the real sizes need a GPU: pass --tiny")
    register()
    torch.set_grad_enabled(False)
    for name in arguments.only or races:
        print(name, flush=True)
        torch.manual_seed(0)
        races[name](sizes_of(arguments.tiny))


if __name__ == "__main__":
    main()
