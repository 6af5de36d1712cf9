"""`heedful.tuning.tune` and `heedful tune`, on the portable kernels."""

import json
import os
import pickle
import random
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from compat_cases import check_rotation
from conftest import HAS_GPU, require_module
from support import check, check_cached, check_gradients, inputs

import heedful
from heedful._backends.vulkan.attention import Attention
from heedful._backends.vulkan.work import Work
from heedful._runtime.launcher import Launch, watching
from heedful._runtime.tuning.keys import Key
from heedful._runtime.tuning.store import Entry
from heedful._tools.bench.processes import FailedError, Worker
from heedful._tools.cli import main
from heedful._tools.search import measuring
from heedful._tools.search.calls import Recorder
from heedful._tools.search.descent import ROUNDS, beats
from heedful._tools.search.saving import save
from heedful.compat.fbgemm import gqa_attn_splitk
from heedful.tuning import tune

DEVICE = "cuda" if HAS_GPU else "cpu"


@pytest.fixture(autouse=True)
def _portable(cache_folder):
    require_module("triton")
    with heedful.use_backend("triton"):
        yield


@pytest.fixture
def plant(tmp_path, monkeypatch):
    (site := tmp_path / "site").mkdir()
    shutil.copy(Path(__file__).parent.with_name("planted_faults.py"), site / "sitecustomize.py")
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    monkeypatch.setenv("COLUMNS", "200")
    return lambda faults="": monkeypatch.setenv("PLANTED", faults)


def append_one_token(dim=128):
    cache = heedful.KVCache(1, 2, 4, dim, dtype=torch.float16, device=DEVICE)
    k, v = torch.randn(2, 1, 2, 1, dim, device=DEVICE).half()
    cache.append(k, v)
    return cache, k


def saved(folder):
    return json.loads((folder / "tuning.json").read_text())["entries"]


def test_descent_finds_the_best_config_and_later_calls_use_it(plant, cache_folder, capsys):
    plant()
    with tune(300):
        cache, k = append_one_token()
    assert cache.lengths.tolist() == [1], "a trial wrote to the user's cache"
    (entry,) = saved(cache_folder)
    assert entry["config"].items() >= {"rows": 8, "warps": 2}.items()
    assert (entry["default_us"], entry["tuned_us"], entry["finished"]) == (9e6, 1e6, True)
    assert re.search(r"write_rows: .* 9\.00 *\n +rows=8, warps=2", capsys.readouterr().err)

    with watching(run=True) as launches:
        cache, k = append_one_token()
    assert launches[-1][0]._values[-1].rows == 8
    assert torch.equal(cache.dequantize()[0][:, :, :1], k)

    plant("crash")
    with tune(300):
        append_one_token()
    assert "(from before)" in capsys.readouterr().err
    assert saved(cache_folder) == [entry]


@pytest.mark.parametrize(
    ("fault", "cause"), [("idle", "an error of"), ("crash", "crashed with code")]
)
def test_a_faulty_candidate_never_wins(plant, cache_folder, capsys, fault, cause):
    plant(fault)
    with tune(300):
        append_one_token()
    (entry,) = saved(cache_folder)
    assert entry["finished"]
    assert entry["config"]["rows"] != 8
    (line, *_) = (x for x in capsys.readouterr().err.splitlines() if x.startswith("Passed over"))
    assert "write_rows with rows=8" in line
    assert cause in line


def test_a_worker_that_hangs_is_replaced():
    worker = Worker(60, survives_errors=True)
    first = worker.ask(os.getpid)
    worker.patience = 0.2
    with pytest.raises(FailedError, match="no answer within"):
        worker.ask(time.sleep, 600)
    worker.patience = 60
    assert worker.ask(os.getpid) != first
    worker.close()


def test_noise_seldom_wins_and_a_real_gain_does():
    chance = random.Random(0)

    def wins(gain):
        times = ([x * chance.gauss(1, 0.01) for _ in range(ROUNDS)] for x in (1 - gain, 1))
        return beats(*times)

    assert sum(wins(0) for _ in range(1000)) == 0
    assert sum(wins(0.05) for _ in range(1000)) > 990


SCRIPT = """
import sys, heedful, heedful.tuning, test_search
with heedful.use_backend("triton"), heedful.tuning.tune(300):
    test_search.append_one_token(int(sys.argv[1]))
"""


def start(dim):
    return subprocess.Popen([sys.executable, "-c", SCRIPT, str(dim)], start_new_session=True)


def test_two_processes_both_keep_their_results(plant, cache_folder):
    plant()
    assert [x.wait() for x in [start(64), start(128)]] == [0, 0]
    assert [x["finished"] for x in saved(cache_folder)] == [True, True]


def test_a_killed_search_keeps_its_steps_and_is_taken_up_again(plant, cache_folder):
    plant("hang")  # at its second step
    process = start(64)
    while not (cache_folder / "tuning.json").exists():
        assert process.poll() is None
        time.sleep(0.1)
    os.killpg(process.pid, 9)
    process.wait()
    (entry,) = saved(cache_folder)
    assert entry["config"] and not entry["finished"]
    plant()
    with tune(300):
        append_one_token(64)
    assert saved(cache_folder)[0]["config"]["rows"] == 8


@pytest.mark.parametrize(
    ("text", "mode", "cause"),
    [
        ('{"format": "heedful tuning", "version": 1, "entries": []}', 0o444, "read-only"),
        ('{"format": "heedful tuning", "version": 2}', 0o644, "newer heedful"),
        ('{"format": "heedful tun', 0o644, "cut short"),
    ],
)
def test_a_cache_that_cannot_be_used_is_left_alone(cache_folder, text, mode, cause):
    cache_folder.mkdir()
    (path := cache_folder / "tuning.json").write_text(text)
    path.chmod(mode)
    key, entry = Key(*"abcde"), Entry(None, 1, 1, True)
    with pytest.warns(UserWarning, match=cause) as warned:
        with tune(1):
            pass
        assert not save({key: entry})
    assert len(warned) == 1
    assert path.read_text() == text
    assert os.listdir(cache_folder) == ["tuning.json"]


@pytest.mark.parametrize("backend", ["hopper", "triton"], indirect=True)
def test_every_kind_of_call_is_recorded_and_checked(backend, tmp_path):
    """Autograd's thread too. The check of a candidate passes the default, and real timers run."""
    with Recorder() as recorder:
        tensors = inputs(backend, 20, 30, 16, heads=(2, 1), batch=1)
        check(*tensors, mask=backend.tensor(torch.rand(20, 30) < 0.5))
        check_gradients(*tensors, causal=True, alibi=backend.tensor([0.1, 0.2]))
        with torch.inference_mode():
            heedful.attention(*tensors, dropout=0.5)
        form = {"dtype": torch.float16, "device": backend.device, "page_size": 16}
        cache = heedful.KVCache(1, 1, 40, 16, quant=("fp8", "int4"), **form)
        cache.append(*tensors[1:])
        check_cached(tensors[0][:, :, :1], cache)
        check_rotation(backend)
    kernels = set()
    for number, call in enumerate(recorder.calls()):
        (path := tmp_path / str(number)).write_bytes(pickle.dumps(call))
        for key in measuring.survey(path):
            if key.kernel not in kernels or key.kernel.endswith("forward"):
                seconds, fault = measuring.screen(path, key, None)
                assert fault is None and 0 < seconds < 60
            kernels.add(key.kernel)
    family = "hopper" if backend.name == "hopper" else "portable"
    expected = {f"{family}_{x}" for x in ("forward", "backward", "decode")}
    expected |= {"bias_gradient", "summarise_mask", "prepare_rows", "write_rows", "rotate_rows"}
    assert kernels >= expected


def test_scratch_tensors_share_memory_as_the_calls_did():
    """Scales inside their rows are read for free. Apart, they would take other configs."""
    rows = torch.zeros(2, 2, 70, 1, 68, dtype=torch.uint8, device=DEVICE)
    q = torch.randn(2, 1, 8, 128, device=DEVICE).half()
    with Recorder() as recorder:
        gqa_attn_splitk(q, *rows, torch.tensor([69, 5], dtype=torch.int32, device=DEVICE), 0.1, 2)
    subject = measuring.Subject(call := recorder.calls()[0])
    scratch = call.scratch()
    for side in "kv":
        assert scratch[side].data_ptr() - scratch[f"{side}_scales"].data_ptr() == 4
    assert subject.find_fault({}) is None


def test_a_kernel_that_writes_nothing_finds_no_old_answer(tmp_path, monkeypatch):
    with Recorder() as recorder:
        heedful.attention(*torch.randn(3, 1, 1, 50, 16, device=DEVICE))
    (path := tmp_path / "call").write_bytes(pickle.dumps(recorder.calls()[0]))
    (key,) = measuring.survey(path)
    assert measuring.screen(path, key, None).fault is None
    monkeypatch.setattr(Launch, "__call__", lambda *arguments: None)
    assert "an error of inf" in measuring.screen(path, key, None).fault


def test_a_cache_on_a_vulkan_device_is_tuned(adapter, plant, cache_folder, monkeypatch):
    plant()
    form = {"dtype": torch.float16, "quant": "int8", "storage": "texture"}
    cache = heedful.KVCache(1, 1, 64, 16, device="vulkan", **form)
    q, k, v = torch.randn(3, 1, 1, 50, 16).half()
    with heedful.use_backend("vulkan"):
        with tune(300):
            cache.append(k, v)
            check_cached(q[:, :, :2], cache)
        (entry,) = saved(cache_folder)
        assert (entry["kernel"], entry["config"]["workgroups"]) == ("vulkan_decode", 32)
        configs, run = [], Attention.run
        monkeypatch.setattr(Attention, "run", lambda x, *a: configs.append(x.config) or run(x, *a))
        check_cached(q[:, :, :2], cache)
    assert [x.workgroups for x in configs] == [32]


def test_a_shader_that_writes_nothing_is_caught(adapter, tmp_path, monkeypatch):
    with heedful.use_backend("vulkan"), Recorder() as recorder:
        heedful.attention(*torch.randn(3, 1, 1, 50, 16))
    (path := tmp_path / "call").write_bytes(pickle.dumps(recorder.calls()[0]))
    (key,) = measuring.survey(path)
    seconds, fault = measuring.screen(path, key, None)
    assert fault is None and 0 < seconds < 60
    submit = Work.submit
    monkeypatch.setattr(Work, "submit", lambda x, *a: x.dispatches.clear() or submit(x, *a))
    assert "an error of" in measuring.screen(path, key, None).fault


def test_a_model_with_growing_keys_records_few_calls(transformers):
    sizes = {"hidden_size": 32, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=9, num_hidden_layers=2, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="heedful")
    with heedful.use_backend("torch"), Recorder() as recorder:
        model.generate(torch.ones(1, 17, dtype=torch.long), min_new_tokens=9, max_new_tokens=9)
    lengths = [(x.arguments["q"].shape[2], x.arguments["k"].shape[2]) for x in recorder.calls()]
    assert lengths == [(1, 25), (17, 17)]


def test_the_command_tunes_a_config(plant, cache_folder, tmp_path, capsys):
    plant("noise")
    config = tmp_path / "config.yaml"
    config.write_text('b: 1\nnh: "1,1"\ns: 17\nd: 16\nmods: [causal, noop]\ndtype: float16\n')
    assert main(["tune", str(config), "--backend", "triton", "--filter", "causal"]) == 0
    (entry,) = saved(cache_folder)
    assert entry["call"] == "float16, batch 1, heads 1/1, dim 16, tokens 32, keys 32, causal"
    assert f"Kept in {cache_folder / 'tuning.json'}" in capsys.readouterr().out


def test_the_budget_stops_a_search(cache_folder, capsys):
    assert main(["tune", "whisper-small", "--backend", "triton", "--budget", "0.01"]) == 0
    assert "Stopped after 0 of 4. Run it again to go on." in capsys.readouterr().out
    assert not cache_folder.exists()


def test_there_is_nothing_to_tune_on_the_torch_back_end(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["tune", "--backend", "torch"])
    assert "nothing to tune" in capsys.readouterr().err


def test_an_error_inside_the_block_starts_no_search(cache_folder):
    with pytest.raises(ZeroDivisionError), tune():
        append_one_token()
        raise ZeroDivisionError
    with pytest.raises(ValueError, match="budget: expected seconds above 0"):
        tune(0).__enter__()
    assert not cache_folder.exists()
