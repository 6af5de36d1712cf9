"""Vulkan in models, the example, the docs and the benchmarks."""

import copy
import runpy
import sys
from pathlib import Path

import pytest
import torch
from conftest import download
from tiny_models import TOKENS, assert_same_generation, decoders, generate

from heedful._tools.bench.cases import Case
from heedful._tools.bench.decode import DecodeCase
from heedful._tools.bench.recording import describe_setting
from heedful._tools.bench.run import Job, run_job

ROOT = Path(__file__).parents[2]

pytestmark = [pytest.mark.integration, pytest.mark.usefixtures("vulkan")]


@pytest.mark.usefixtures("transformers")
def test_a_model_keeps_its_cache_on_the_device():
    from heedful.integrations.transformers import HeedfulCache

    ours, eager = (x.cpu() for x in decoders("gemma2"))
    tokens = TOKENS.cpu()
    for options in ({}, {"num_beams": 3}, {"prefill_chunk_size": 3}):
        cache = HeedfulCache(ours.config, 32, device="vulkan")
        found = generate(ours, tokens, past_key_values=cache, **options)
        assert_same_generation(found, generate(eager, tokens, **options))
        assert cache.layers[0].held.device.type == "vulkan"

    ours(tokens[1:], past_key_values=(prompt := HeedfulCache(ours.config, 32, device="vulkan")))
    cache, longer = copy.deepcopy(prompt), torch.cat([tokens[1:].expand(2, -1), tokens], 1)
    cache.batch_repeat_interleave(2)
    assert_same_generation(generate(ours, longer, past_key_values=cache), generate(eager, longer))
    with pytest.raises(ValueError, match="device: expected 'vulkan'"):
        HeedfulCache(ours.config, 32, device="cpu")


def test_the_example_gives_smollm_the_same_greedy_tokens(vulkan, monkeypatch):
    name = download("HuggingFaceTB/SmolLM2-135M-Instruct")
    answer = runpy.run_path(str(ROOT / "examples" / "generate.py"))["answer"]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    prompts = ["What is the capital of France?", "Hi"]
    with vulkan.timed() as submissions:
        found = answer(prompts, name, 8, None, "vulkan")
    assert found == answer(prompts, name, 8, None, "torch")
    assert "Paris" in found[0] and len(submissions) >= 30 * 8


def test_bench_checks_and_times_it(vulkan, monkeypatch):
    monkeypatch.setattr("heedful._tools.bench.timing.ROUND_SECONDS", 0.001)
    monkeypatch.setattr("heedful._tools.bench.timing.COPY_BYTES", 2**20)
    monkeypatch.setattr("heedful._tools.bench.vulkan.COLD_BYTES", 1)
    for case, status in [
        (Case(1, 2, 1, 96, 64, causal=True), "ok"),
        (DecodeCase(2, 4, 2, 100, 64), "ok"),
        (DecodeCase(2, 4, 2, 100, 64, page_size=16), "unsupported"),
        (Case(1, 2, 1, 96, 64, backward=True), "unsupported"),
    ]:
        result = run_job(job := Job(case, ("heedful",), "cpu", "float16", "vulkan", 2))["heedful"]
        assert result.status == status, result.reason
        if status == "ok":
            assert result.backend == "vulkan"
            assert len(result.samples[job.latency]) == len(result.samples["host time"]) == 2
    setting = describe_setting(torch.device("cpu"), torch.float16, True, "vulkan")
    assert vulkan.adapter.name in setting.device and setting.copy_rate > 0


def test_the_benchmark_of_the_bars(adapter, monkeypatch, capsys):
    monkeypatch.setattr("heedful._tools.bench.vulkan.COLD_BYTES", 1)
    monkeypatch.setattr(sys, "argv", ["vulkan.py", "--small", "--adapter", adapter])
    with pytest.raises(SystemExit) as ended:
        runpy.run_path(str(ROOT / "benchmarks" / "vulkan.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert not ended.value.code, printed
    assert [printed.count(x) for x in ("GB/s", "TFLOP/s", "whole step")] == [4, 2, 2]
