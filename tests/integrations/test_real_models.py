"""Pretrained models on real input. The first run downloads 590 MB from huggingface.co."""

import copy
import functools
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from conftest import HAS_GPU, download

import heedful

SPEECH = Path(__file__).parent.with_name("data") / "speech.flac"
ROOT = Path(__file__).parents[2]
TRANSCRIBE = ROOT / "examples" / "transcribe.py"
DEVICE = "cuda" if HAS_GPU else "cpu"


def transcribe(*arguments):
    return subprocess.run([sys.executable, TRANSCRIBE, *arguments], capture_output=True, text=True)


def test_whisper_transcribes_as_eager_does():
    model = download("openai/whisper-tiny")
    ours, eager = (
        transcribe(SPEECH, "--model", model, "--attention", x) for x in ("heedful", "eager")
    )
    assert "rather selfish" in ours.stdout, ours.stderr
    assert ours.stdout == eager.stdout


def attend_through_cache(quant, module, q, k, v, mask, scaling, **_):
    cache = heedful.KVCache(*k.shape, dtype=k.dtype, device=k.device, quant=quant)
    return heedful.cached_attention(q, cache, k, v, scale=scaling).transpose(1, 2), None


def test_pythia_survives_a_quantized_cache():
    """Its keys have a large constant part."""
    name = download("EleutherAI/pythia-70m")
    from transformers import AutoModelForCausalLM, AutoTokenizer

    quality = runpy.run_path(str(ROOT / "benchmarks" / "cache_quality.py"))
    rows = AutoTokenizer.from_pretrained(name)(quality["TEXT"], return_tensors="pt").input_ids
    model = AutoModelForCausalLM.from_pretrained(
        name, attn_implementation="heedful", dtype="float32"
    )
    measure = torch.no_grad()(functools.partial(quality["perplexity"], model, rows[:, :512]))
    exact = measure(None)
    for quant, rise in (("int8", 0.04), ("fp8", 0.02), ("int4", 0.12)):
        assert measure(quant) <= (1 + rise) * exact, quant


def test_smollm_gives_the_same_greedy_tokens_on_a_left_padded_batch():
    name = download("HuggingFaceTB/SmolLM2-135M-Instruct")
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from heedful.integrations.transformers import HeedfulCache

    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    prompts = ["Name a planet.", "In two sentences, why does ice float on water?", "Hi"]
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    batch = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    ).to(DEVICE)
    assert not batch.attention_mask.all()
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE)

    def generate(attention, cache=None):
        model.set_attn_implementation(attention)
        options = {"max_new_tokens": 24, "do_sample": False, "disable_compile": True}
        return model.generate(**batch, past_key_values=cache, **options)

    expected = generate("eager")
    assert torch.equal(generate("heedful"), expected)
    assert torch.equal(generate("heedful", HeedfulCache(model.config, 128)), expected)


def test_the_generation_example_answers_from_a_quantized_cache():
    name = download("HuggingFaceTB/SmolLM2-135M-Instruct")
    command = [sys.executable, ROOT / "examples" / "generate.py", "--model", name]
    prompts = ["What is the capital of France?", "Hi"]
    options = ["--quant", "int8", "--new-tokens", "10"]
    result = subprocess.run([*command, *prompts, *options], capture_output=True, text=True)
    assert "Paris" in result.stdout, result.stderr
    result = subprocess.run(
        [*command, "Hi", "--new-tokens", "9000"], capture_output=True, text=True
    )
    assert result.returncode == 1
    assert "exceed the model's context of 8,192" in result.stderr


@torch.no_grad()
def test_quantized_caches_keep_smollm_predictions():
    name = download("HuggingFaceTB/SmolLM2-135M-Instruct")
    from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

    benchmark = runpy.run_path(str(ROOT / "benchmarks" / "cache_quality.py"))
    ids = AutoTokenizer.from_pretrained(name)(benchmark["TEXT"], return_tensors="pt").input_ids
    ids = ids[:, : benchmark["TOKENS"]].to(DEVICE)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE)
    exact = model(ids).logits[0].log_softmax(1)
    # The divergence is the expected rise in log perplexity, with less noise than a measured one.
    for quant, limit in {"fp8": 0.005, "int8": 0.005, "int4": 0.03}.items():
        AttentionInterface.register(quant, functools.partial(attend_through_cache, quant))
        model.set_attn_implementation(quant)
        rounded = model(ids).logits[0].log_softmax(1)
        assert 1e-6 < (exact.exp() * (exact - rounded)).sum(1).mean() < limit, quant


@torch.no_grad()
def encoder_errors(encoder, features, dtype):
    """The relative errors against float32 of `hopper` and of SDPA."""
    encoder.set_attn_implementation("sdpa")
    truth = encoder(features).last_hidden_state
    rounded = copy.deepcopy(encoder).to(dtype)
    errors = []
    for attention in ("heedful", "sdpa"):
        rounded.set_attn_implementation(attention)
        with heedful.use_backend("hopper"):
            out = rounded(features.to(dtype)).last_hidden_state
        errors.append(((out - truth).norm() / truth.norm()).item())
    return errors


@pytest.mark.parametrize("backend", ["hopper"], indirect=True)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_whisper_encoder_is_as_accurate_as_with_sdpa(backend, dtype):
    name = download("openai/whisper-tiny")
    import soundfile
    from transformers import WhisperFeatureExtractor, WhisperModel

    audio, rate = soundfile.read(SPEECH)
    features = WhisperFeatureExtractor.from_pretrained(name)(
        audio, sampling_rate=rate, return_tensors="pt"
    )
    encoder = WhisperModel.from_pretrained(name, dtype=torch.float32).encoder.cuda()
    ours, sdpa = encoder_errors(encoder, features.input_features.cuda(), dtype)
    assert ours <= 2 * sdpa
