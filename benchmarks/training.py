"""What `heedful bench backward` leaves out.

`kernels`, the default, needs a GPU: both passes together, deterministic mode and memory.
`models` times an eager training step of four models with random weights, against SDPA.
"""

import argparse
import contextlib
import copy
import dataclasses
import functools
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch

import heedful
from heedful._tools.bench import timing
from heedful._tools.bench.cases import Case
from heedful._tools.bench.contenders import CONTENDERS
from heedful._tools.bench.entries import entries_for
from heedful._tools.bench.suites import SUITES

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPE, ROUNDS = torch.bfloat16, 7
# By name: the implementation in transformers, and what a step runs inside.
WAYS = {
    "sdpa": ("sdpa", contextlib.nullcontext),
    "drop-in": ("sdpa", heedful.patch_sdpa),
    "heedful": ("heedful", contextlib.nullcontext),
}


def step(provider: str, case: Case) -> timing.Call:
    """Forward and backward."""
    tensors = case.inputs(DEVICE, DTYPE)
    forward, d_out = CONTENDERS[provider](case, *tensors), torch.randn_like(tensors[0])
    return lambda: torch.autograd.grad(forward(), tensors, d_out)


def deterministically(call: Callable[[], object]) -> object:
    torch.use_deterministic_algorithms(True)
    try:
        return call()
    finally:
        torch.use_deterministic_algorithms(False)


def compare(case: Case) -> tuple[float, float]:
    """A step's speed-up over cuDNN's, and what deterministic mode costs the backward pass."""
    enter = functools.partial(entries_for(case, DEVICE, DTYPE), "heedful")
    entries = enter(), deterministically(enter)
    if not all(x.error <= x.limit for x in entries):
        raise SystemExit(f"wrong gradients on {case.shape}, {case.variant}")
    calls = {
        "ours": step("heedful", case),
        "cudnn": step("cudnn", case),
        "backward": entries[0].calls[0],
        "deterministic": functools.partial(deterministically, entries[1].calls[0]),
    }
    for call in calls.values():
        call()
    timers = {name: timing.make_timer([x], DEVICE, in_graph=False) for name, x in calls.items()}
    times = {name: statistics.median(x) for name, x in timing.race(timers, ROUNDS).items()}
    return times["cudnn"] / times["ours"], times["deterministic"] / times["backward"]


def report_times() -> None:
    rows = []
    for case in SUITES["backward"][0].cases:
        rows.append(compare(case))
        print(f"{case.shape}, {case.variant}: step {rows[-1][0]:.2f}, cost {rows[-1][1]:.2f}")
    speed_up, cost = map(statistics.geometric_mean, zip(*rows, strict=True))
    print(f"a step is {speed_up:.2f} times as fast as cuDNN's; deterministic mode costs {cost:.2f}")


def report_overheads() -> None:
    long = Case(1, 32, 32, 32768, 128, causal=True, backward=True)
    for case in (long, dataclasses.replace(long, kv_heads=8), dataclasses.replace(long, dim=64)):
        ours, flash = (timing.peak_memory(step(x, case), DEVICE) for x in ("heedful", "flash"))
        print(f"peak memory, {case.shape}: {ours / 2**20:,.0f} MiB, {ours / flash:.2f} of flash's")
    small = Case(1, 8, 8, 128, 128, causal=True, backward=True)
    calls = [step(provider, small) for provider in ("heedful", "sdpa")]
    rounds = [
        [statistics.median(timing.host_seconds(call, 10)) for call in calls] for _ in range(25)
    ]
    ours, sdpa = (statistics.median(times) * 1e6 for times in zip(*rounds, strict=True))
    print(f"host time of a step: {ours:.0f} us, against SDPA's {sdpa:.0f} us")


def models(tiny: bool) -> Iterator[tuple[str, Any, Any, dict[str, torch.Tensor]]]:
    """Each one's name, class, config and batch. The configs' defaults are the base sizes."""
    import transformers as hf

    def images(batch: int) -> dict[str, torch.Tensor]:
        pixels = torch.randn(2, 3, 56, 56) if tiny else torch.randn(batch, 3, 224, 224)
        return {"pixel_values": pixels, "labels": torch.randint(2, pixels.shape[:1])}

    def text(batch: int, length: int, labels: int) -> dict[str, torch.Tensor]:
        batch, length = (2, 24) if tiny else (batch, length)
        mask = torch.arange(length) < torch.linspace(length // 4, length, batch)[:, None]
        targets = torch.randint(2, (batch, min(labels, length))).squeeze(1)
        ids = torch.randint(3, 99, (batch, length))
        return {"input_ids": ids, "attention_mask": mask.long(), "labels": targets}

    def small(**sizes: Any) -> dict[str, Any]:
        return sizes if tiny else {}

    layers = small(hidden_size=64, num_hidden_layers=2, num_attention_heads=2, intermediate_size=64)
    vit = hf.ViTConfig(**layers, **small(image_size=56, patch_size=14))
    yield "ViT-B/16", hf.ViTForImageClassification, vit, images(128)
    bert = hf.BertConfig(**layers, **small(vocab_size=99))
    yield "BERT-base", hf.BertForSequenceClassification, bert, text(32, 128, 1)
    yield "BERT-base, long", hf.BertForSequenceClassification, bert, text(32, 512, 1)
    t5 = {"d_model": 768, "d_ff": 3072, "num_layers": 12, "num_heads": 12}
    t5 |= small(d_model=64, d_ff=64, num_layers=2, num_heads=2, vocab_size=99)
    config = hf.T5Config(**t5, decoder_start_token_id=0)
    yield "T5-base", hf.T5ForConditionalGeneration, config, text(16, 512, 128)
    swin = hf.SwinConfig(**small(image_size=56, embed_dim=32, depths=[2, 2], num_heads=[1, 2]))
    yield "Swin-T", hf.SwinForImageClassification, swin, images(128)


def backpropagate(model: Any, batch: dict[str, Any], mixed: bool = True) -> None:
    with torch.autocast(DEVICE.type, DTYPE, enabled=mixed):
        loss = model(**batch).loss
    loss.backward()


def gradient_of(model: Any, batch: dict[str, Any], way: str, mixed: bool = True) -> torch.Tensor:
    """Of a few sequences, and with no dropout."""
    with WAYS[way][1]():
        backpropagate(model.eval(), {name: x[:4] for name, x in batch.items()}, mixed)
    found = torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None])
    model.train().zero_grad()
    return found


def step_timer(model: Any, batch: dict[str, Any], way: str) -> timing.Timer:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)

    def run() -> None:
        backpropagate(model, batch)
        optimizer.step()
        optimizer.zero_grad()

    def timer(repetitions: int) -> float:
        with WAYS[way][1]():  # a program switches once, not at each step
            return timing.wall_timer(run, DEVICE)(repetitions)

    timer(1)  # compiles what the check did not need
    return timer


def report_models(tiny: bool) -> None:
    """Each way's gradients are first held to twice SDPA's error against float32."""
    from heedful.integrations.transformers import register

    register()
    for name, kind, config, batch in models(tiny):
        batch = {key: x.to(DEVICE) for key, x in batch.items()}
        errors, timers = {}, {}
        for way, (implementation, _) in WAYS.items():
            torch.manual_seed(0)
            own = copy.deepcopy(config)
            own._attn_implementation = implementation
            with DEVICE:
                model = kind(own)
            if way == "sdpa":
                truth = gradient_of(model, batch, way, mixed=False)
            with heedful.watch() as seen:
                found = gradient_of(model, batch, way)
            errors[way] = float((found - truth).norm() / truth.norm())
            if not errors[way] <= 2 * errors["sdpa"]:
                print(f"{name}, {way}: WRONG, an error of {errors[way]:.2%}")
            elif way != "sdpa" and not seen.served:
                print(f"{name}, {way}: its attention does not reach heedful")
            else:
                timers[way] = step_timer(model, batch, way)
        samples = timing.race(timers, ROUNDS, round_seconds=0.01 if tiny else 0.2)
        times = {way: statistics.median(x) for way, x in samples.items()}
        figures = (
            f"{way} {x * 1e3:.1f} ms, speed {times['sdpa'] / x:.2f}, error {errors[way]:.2%}"
            for way, x in times.items()
        )
        print(f"{name}: {'; '.join(figures)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=("kernels", "models"), default="kernels")
    parser.add_argument("--tiny", action="store_true", help="models small enough for a CPU")
    arguments = parser.parse_args()
    if arguments.part == "models":
        report_models(arguments.tiny)
    else:
        report_times()
        report_overheads()
