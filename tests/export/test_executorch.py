"""Programs lowered for ExecuTorch, and run by its runtime."""

import importlib
import sys
import warnings
from pathlib import Path

import pytest
import torch
from conftest import download, require_module, unavailable
from export_cases import CASES, Function, cached_case

import heedful
from heedful.export import CacheBuffers, to_executorch

ROOT = Path(__file__).parents[2]
SPEECH = ROOT / "tests" / "data" / "speech.flac"


@pytest.fixture(autouse=True)
def runtime(monkeypatch):
    """`make test` puts the wheel in a folder of its own."""
    monkeypatch.setattr(sys, "path", [*sys.path, str(Path(sys.prefix, "executorch"))])
    with warnings.catch_warnings(action="ignore"):
        try:
            yield importlib.import_module("executorch.runtime").Runtime.get()
        except ImportError as error:
            unavailable("executorch", f"its runtime does not load: {error}")


def load(runtime, program):
    method = runtime.load_program(to_executorch(program).buffer).load_method("forward")
    return lambda *inputs: method.execute(inputs)


class Step(torch.nn.Module):
    def __init__(self, cache):
        super().__init__()
        self.state, self.project = CacheBuffers(cache), torch.nn.Linear(16, 16)

    def forward(self, q, k, v):
        return self.project(heedful.cached_attention(q, self.state.cache, k, v))


@torch.no_grad()
def test_a_cache_starts_as_it_was_and_keeps_its_state_until_it_is_full(runtime):
    (q, k, v), cache = torch.randn(3, 1, 2, 36, 16), heedful.KVCache(1, 2, 35, 16)
    cache.append(k[:, :, :3], v[:, :, :3])
    steps = [tuple(x[:, :, [i]] for x in (q, k, v)) for i in range(3, 36)]
    module = Step(cache)
    run = load(runtime, torch.export.export(module, steps[0]))
    exact = torch.nn.functional.scaled_dot_product_attention(
        q.double(), k.double(), v.double(), is_causal=True
    )
    found = torch.cat([run(*x)[0] for x in steps[:-1]], 2)
    torch.testing.assert_close(found, module.project(exact[:, :, 3:35].float()))
    assert run(*steps[-1])[0].isnan().all()
    for wrong in (q[:, :, :2].contiguous(), q[:, :, [0]].double()):
        with pytest.raises((RuntimeError, ValueError)):
            run(wrong, wrong, wrong)


@pytest.mark.parametrize("form", [{"quant": "int8"}, {"page_size": 16}])
def test_caches_that_the_runtime_cannot_serve_are_refused(form):
    program = cached_case(True, [(0, 1)], dynamic=False, **form).export("cpu", torch.float32)
    with pytest.raises(heedful.UnsupportedError, match="quantized or paged cache"):
        to_executorch(program)


def test_other_devices_are_refused():
    program = torch.export.export(Function(torch.neg), (torch.empty(2, device="meta"),))
    with pytest.raises(heedful.UnsupportedError, match=r"on the CPU, found \w+ on meta"):
        to_executorch(program)


def test_attention_without_a_cache(runtime):
    case = CASES["static"]
    case.check(load(runtime, case.export("cpu", torch.float32)), "cpu", torch.float32)


def test_whisper_gives_the_tokens_of_the_eager_model(monkeypatch, capsys, tmp_path):
    for needed in ("transformers", "soundfile", "scipy"):
        require_module(needed)
    import soundfile
    import transformers

    name, folder = download("openai/whisper-tiny"), tmp_path / "whisper"
    monkeypatch.syspath_prepend(ROOT / "examples")
    example = importlib.import_module("export_whisper")
    arguments = ["export_whisper.py", SPEECH, folder, "--model", name, "--format", "pte"]
    monkeypatch.setattr(sys, "argv", list(map(str, arguments)))
    example.main()
    assert "cold-hearted and rather selfish" in capsys.readouterr().out

    transcriber = example.Transcriber(folder, example.FORMATS["pte"])
    samples, rate = soundfile.read(SPEECH, dtype="float32")
    extracted = transcriber.processor(samples, sampling_rate=rate, return_tensors="pt")
    features = extracted.input_features.contiguous()
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    (eager,) = model.generate(features, return_dict_in_generate=True).sequences.tolist()
    for _ in range(2):  # the second time, the caches hold the first one's tokens
        tokens = transcriber.decode(transcriber.encoder(features))
        assert [*tokens, model.generation_config.eos_token_id] == eager
