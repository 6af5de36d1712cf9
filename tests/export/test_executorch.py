"""Programs lowered for ExecuTorch, and run by its runtime."""

import copy
import importlib
import sys
import warnings
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from conftest import HAS_GPU, download, import_executorch, require_module, unavailable
from export_cases import CASES, Function, cached_case

import heedful
from heedful.export import CacheBuffers, to_executorch

ROOT = Path(__file__).parents[2]
SPEECH = ROOT / "tests" / "data" / "speech.flac"


@pytest.fixture(autouse=True)
def runtime():
    with warnings.catch_warnings(action="ignore"):
        yield import_executorch("runtime").Runtime.get()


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
    with pytest.raises(heedful.UnsupportedError, match=r"a CUDA device, found \w+ on meta"):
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


@pytest.fixture
def script(monkeypatch):
    import_executorch("backends.cuda.cuda_partitioner")
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("executorch_cuda")


@pytest.fixture
def delegated(script, monkeypatch):
    """Takes a GPU's way on the CPU, as far as the module that AOTInductor would be given."""
    from executorch.backends.aoti.aoti_backend import AotiBackend
    from executorch.backends.cuda.cuda_backend import CudaBackend
    from executorch.exir.backend.backend_details import PreprocessResult

    class ReachedError(Exception):
        pass

    modules = []

    def stop(module, inputs, options):
        modules.append(module)
        raise ReachedError

    def leave_uncompiled(programs, specs):
        for name, (program,) in programs.items():
            with pytest.raises(ReachedError):
                AotiBackend.preprocess.__func__(CudaBackend, program, *specs[name])
        return {name: [PreprocessResult(b"")] for name in programs}

    monkeypatch.setattr(torch._inductor, "aot_compile", stop)
    monkeypatch.setattr(CudaBackend, "preprocess_multimethod", leave_uncompiled)
    monkeypatch.setattr(CudaBackend, "get_device_name", lambda: "cpu")
    monkeypatch.setattr(CudaBackend, "get_extra_aoti_compile_context_manager", nullcontext)
    monkeypatch.setattr("heedful.export.is_on_gpu", lambda program: True)
    return modules


def test_each_method_gives_our_node_to_the_cuda_delegate(script, delegated, tmp_path):
    script.write_pte(tmp_path, torch.device("cpu"))
    assert b"CudaBackend" in (tmp_path / "attention.pte").read_bytes()
    assert [x.code.count("heedful_standalone_attention_default(") for x in delegated] == [1, 1]


def test_the_cuda_delegate_is_given_the_cache_to_keep(script, delegated):
    def run(program, steps):
        assert not to_executorch(program).exported_program().graph_signature.buffers
        (module,) = delegated
        assert "auto_functionalized" not in module.code, "Inductor cannot expand those"
        return [module(*x)[0] for x in steps]

    script.check_cache(torch.device("cpu"), run)


def test_the_check_notices_a_runtime_that_forgets(script):
    def run(program, steps):
        return [copy.deepcopy(program.module())(*x) for x in steps]

    with pytest.raises(SystemExit, match="more than 2 times"):
        script.check_cache(torch.device("cpu"), run)


def test_a_pte_with_a_cache_matches_eager_on_a_gpu(script):
    if not HAS_GPU:
        unavailable("executorch-gpu", "it needs a GPU")
    script.check_cache(script.DEVICE)


def test_a_pte_for_a_gpu_holds_our_kernels(script, tmp_path):
    if not HAS_GPU:
        unavailable("executorch-gpu", "it needs a GPU")
    script.write_pte(tmp_path, script.DEVICE)
    assert b"portable_forward_entry" in (tmp_path / "attention.pte").read_bytes()
