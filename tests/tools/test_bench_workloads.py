"""The suites whose cases bring their own calls, at a tiny size. No assertion depends on a time."""

import json
import sys
from collections import Counter
from dataclasses import replace
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace

import pytest
from conftest import HAS_GPU

import heedful
from heedful._spec.reference import reference
from heedful._tools.bench import peers, timing
from heedful._tools.bench.cases import Case
from heedful._tools.bench.eight_bit import EightBitCase
from heedful._tools.bench.everyday import EverydayCase
from heedful._tools.bench.everyday_shapes import draw_cases
from heedful._tools.bench.functions import FunctionCase
from heedful._tools.bench.latent import LatentCase, TopKCase
from heedful._tools.bench.run import CLOCK_TIME, Job, Result, run_job
from heedful._tools.bench.runner import Runner
from heedful._tools.bench.sections import Section, Target
from heedful._tools.bench.serving import ServingCase
from heedful._tools.bench.suites import BY_NAME_ONLY, SUITES
from heedful._tools.cli import main
from heedful._tools.cli.bench_targets import describe_target
from heedful._tools.results import records
from heedful.compat import flash_attn_interface

NAMES = ("everyday", "serving", "latent", "functions", "eight-bit")


@pytest.fixture(autouse=True)
def _quick(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(timing, "race", lambda timers, *_: {name: [1e-3, 2e-3] for name in timers})
    monkeypatch.setattr(timing, "peak_memory", lambda *_: 0)
    monkeypatch.setattr(timing, "COPY_BYTES", 2**20)
    monkeypatch.setattr(peers, "_loaded", {})


def tiny(case):
    """With the case's own kind of mask, cache or function."""
    case = case.reduced()
    if isinstance(case, ServingCase):
        requests = tuple((min(new, 32), min(keys, 70)) for new, keys in case.requests[:3])
        length = max(keys for _, keys in requests)
        return replace(case, batch=len(requests), length=length, requests=requests, dim=32)
    if isinstance(case, TopKCase):
        length = 128 if case.block > 1 else 40
        queries = length if case.block > 1 else 8
        return replace(case, heads=4, length=length, queries=queries, chosen=min(case.chosen, 9))
    sizes = {"batch": min(case.batch, 2), "heads": min(case.heads // case.kv_heads, 4) * 2}
    if isinstance(case, LatentCase):
        return replace(case, **sizes, length=70)
    sizes |= {"kv_heads": 2, "dim": 32, "length": 64 if isinstance(case, FunctionCase) else 40}
    if isinstance(case, EverydayCase):
        sizes |= {"queries": case.queries and min(case.queries, 9), "v_dim": case.v_dim and 16}
    return replace(case, **sizes)


def statuses(case, *providers, dtype="float32"):
    outcome = run_job(Job(case, providers, "cpu", dtype, None, 1))
    return [x.status if x.status != "failed" else x.reason for x in outcome.values()]


def first_of(suite, section=0, number=0):
    return tiny(SUITES[suite][section].cases[number])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("suite", NAMES)
def test_every_case_is_right_for_us_and_for_the_cpus_peers(suite, dtype):
    for section in SUITES[suite]:
        for case in section.cases[:: 1 if dtype == "float32" else 3]:
            found = statuses(tiny(case), "heedful", *section.cpu_peers, dtype=dtype)
            assert set(found) == {"ok"}, (section.title, case.variant, found)


@pytest.mark.parametrize(
    ("case", "function"),
    [
        (first_of("serving"), "varlen_cached_attention"),
        (first_of("latent"), "cached_attention"),
        (first_of("latent", 3), "attention"),
        (first_of("functions", 1), "flex_attention"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_result_that_is_a_little_off_gets_no_time(monkeypatch, case, function):
    right = getattr(heedful, function)
    monkeypatch.setattr(heedful, function, lambda *x, **options: right(*x, **options) * 1.001)
    assert statuses(case, "heedful") == ["wrong"]


def test_eight_bits_are_judged_by_their_own_rule(monkeypatch):
    case = EightBitCase(1, 2, 2, 128, 64, key_offset=20.0)
    assert statuses(case, "heedful") == ["ok"]
    off = lambda *x, **options: heedful.attention(*x, **options) * 1.04  # noqa: E731
    monkeypatch.setattr("heedful._tools.bench.eight_bit.attention", off)
    assert statuses(case, "heedful") == ["wrong"]


def test_the_gradient_of_a_bias_is_checked(monkeypatch):
    def halved(q, k, v, attn_mask, **options):
        bias = (attn_mask + attn_mask.detach()) / 2
        return heedful.scaled_dot_product_attention(q, k, v, bias, **options)

    monkeypatch.setitem(sys.modules, "theirs", SimpleNamespace(halved=halved))
    case = EverydayCase(3, 2, 2, 9, 16, mask="shared bias")
    assert statuses(case, "theirs:halved") == ["ok"]
    assert statuses(replace(case, passes="training"), "theirs:halved") == ["wrong"]


def install(monkeypatch, name, **functions):
    monkeypatch.setitem(
        sys.modules, name, SimpleNamespace(__spec__=ModuleSpec(name, None), **functions)
    )


def test_flash_attention_3_is_a_peer_only_where_it_is_installed(monkeypatch, capsys):
    monkeypatch.setattr(peers, "_vllm_binary", lambda provider: None)
    monkeypatch.setitem(sys.modules, "flash_attn_interface", None)
    assert peers.is_missing("fa3") and not peers.is_missing("sdpa")
    monkeypatch.setitem(sys.modules, "flash_attn_interface", flash_attn_interface)  # its interface
    assert not peers.is_missing("fa3")
    dense = Case(2, 4, 2, 40, 32, causal=True, window=9, softcap=5.0, backward=True)
    for case in (dense, first_of("serving", 0, 2)):
        assert statuses(case, "fa3", dtype="bfloat16") == ["ok"]


def test_flashmla_gets_its_own_layouts(monkeypatch):
    def with_kvcache(q, k_cache, block_table, cache_seqlens, head_dim_v, schedule, num_splits):
        k = k_cache[block_table].flatten(1, 2)[:, : cache_seqlens[0]].transpose(1, 2)
        return reference(q, k, k[..., :head_dim_v])[0].to(q.dtype), None

    def sparse_fwd(q, kv, indices, sm_scale, d_v):
        k = kv[indices[:, 0]].transpose(1, 2)
        return (
            reference(q[:, None], k, k[..., :d_v], scale=sm_scale)[0][:, 0].to(q.dtype),
            None,
            None,
        )

    install(
        monkeypatch, "flash_mla", get_mla_metadata=lambda *_: (object(), None),
        flash_mla_with_kvcache=with_kvcache, flash_mla_sparse_fwd=sparse_fwd,
    )  # fmt: skip
    assert statuses(first_of("latent"), "flashmla") == ["ok"]
    assert statuses(first_of("latent", 2), "flashmla") == ["ok"]
    assert statuses(first_of("latent", 3), "flashmla") == ["unsupported"]


def test_the_draw_is_the_same_each_time_and_has_every_kind():
    cases = BY_NAME_ONLY["everyday-random"][0].cases
    assert cases == draw_cases(200, seed=0) != draw_cases(200, seed=1)
    assert len(set(cases)) == 200 and min(Counter(x.name for x in cases).values()) >= 14


def test_a_target_counts_the_fastest_peer_and_says_what_it_left_out():
    def row(length, **times):
        job = Job(EverydayCase(1, 1, 1, length, 8), tuple(times), "cuda", "bfloat16", None, 1)
        samples = {name: {job.latency: [x], CLOCK_TIME: [x + 9]} for name, x in times.items()}
        return job, {name: Result("ok", samples=x) for name, x in samples.items()}

    rows = [row(8, heedful=1, a=4, b=9), row(9, heedful=2, a=3, b=1), row(7, heedful=1)]
    line = describe_target(Target(("a", "b"), mean=1.4, least=0.9), rows)
    assert "2 of 3 cases: geometric mean 1.41 (meets 1.4); lowest 0.50 (MISSES 0.9)" in line
    assert "lowest 0.91" in describe_target(Target(("a", "b"), least=1, by_clock=True), rows)
    assert "not judged" in describe_target(Target(("c",), least=1), rows)


def test_both_passes_are_summarised_recorded_compared_and_drawn(monkeypatch, capsys):
    cases = [replace(tiny(x), passes="training") for x in draw_cases(28, seed=0)[:4]]
    section = Section("drawn", cases, ("sdpa",), by_kind=True)
    monkeypatch.setitem(BY_NAME_ONLY, "everyday-random", [section])
    monkeypatch.setattr(Runner, "run", lambda runner, job: run_job(job))
    Path("runs").mkdir()
    assert main(["bench", "everyday-random", "--out", "runs/old.json"]) == 0
    assert "short rows" in (printed := capsys.readouterr().out) and " of 2" in printed
    metrics = {x.key.metric for x in records.read(Path("runs/old.json"))}
    kinds = ["latency", "first-call time", "peak memory", *["host time", CLOCK_TIME] * HAS_GPU]
    assert metrics == {f"training {x}" for x in kinds}
    slower = json.loads(Path("runs/old.json").read_text())
    slower[0]["metric"]["benchmark_values"] = [9000.0, 9500.0]
    Path("new.json").write_text(json.dumps(slower))
    assert main(["compare", "runs/old.json", "runs/old.json"]) == 0
    assert main(["compare", "runs/old.json", "new.json"]) == 1
    assert main(["report", "runs", "--out", "report.html"]) == 0
    assert '"pass":"both"' in Path("report.html").read_text("utf-8")


def test_jobs_compile_in_other_processes_first():
    Path("noting.py").write_text(
        "import os, torch\n"
        "def attend(*tensors, **options):\n"
        "    open(f'{os.getpid()}.seen', 'w').close()\n"
        "    return torch.nn.functional.scaled_dot_product_attention(*tensors, **options)\n"
    )
    command = ["bench", "everyday", "--filter", "forward one dec", "--provider", "noting:attend"]
    assert main([*command, "--jobs", "2", "--rounds", "1"]) == 0
    assert len(list(Path().glob("*.seen"))) == 2
