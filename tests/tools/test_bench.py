"""`heedful bench`, on cases small enough for a test. No assertion depends on a time."""

import csv
import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from rich.console import Console
from support import inputs

import heedful
from heedful._spec.reference import reference
from heedful._tools.bench import contenders, decode
from heedful._tools.bench.config import MODS
from heedful._tools.bench.decode import DecodeCase
from heedful._tools.bench.run import Job, Result, run_job
from heedful._tools.bench.runner import Runner
from heedful._tools.bench.suites import BY_NAME_ONLY, SUITES, Case, Section
from heedful._tools.bench.timing import peak_memory
from heedful._tools.cli import main
from heedful._tools.results import records
from heedful.compat import flash_attn

SMALL = Case(1, 2, 1, 96, 16, causal=True)
CPU = torch.device("cpu")
PROVIDERS = """
import os, time, torch
from torch.nn.functional import scaled_dot_product_attention as right

def wrong(q, k, v, **options): return q * 1
def wrong_gradient(q, k, v, **options): return right(q, k.detach(), v, **options) + 0 * k.sum()
def hungry(q, k, v, **options): return torch.empty(2**50, device=q.device)
def crashes(q, k, v, **more): return os._exit(7) if q.shape[2] == 8 else right(q, k, v, **more)
def hangs(q, k, v, **options): time.sleep(999)
def forks(q, k, v, **options): os.fork() or time.sleep(30); os._exit(7)
def waits(q, k, v, **options): return right(q, k, v, **options) + 0 * q.sum().item()
def refused(q, k, v, **options):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        return right(q, k, v[..., :8], **options)

@torch.compile(backend="aot_eager", dynamic=True)
def compiled(q, k, v, **options): return (q @ k.mT / 4).softmax(3) @ v
"""


@pytest.fixture(autouse=True)
def _quick(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(PROVIDERS)
    monkeypatch.setattr("heedful._tools.bench.timing.ROUND_SECONDS", 0.001)
    monkeypatch.setattr("heedful._tools.bench.timing.COPY_BYTES", 2**20)
    monkeypatch.setattr("heedful._tools.bench.entries.L2_MULTIPLE", 0.1)


@pytest.fixture
def here(monkeypatch, tmp_path):
    """Runs jobs in this process, which sees a test's patches."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(Runner, "run", lambda runner, job: run_job(job))


@pytest.fixture
def small_suite(here, monkeypatch):
    cases = [SMALL, replace(SMALL, window=9, as_mask=True), replace(SMALL, softcap=5.0)]
    monkeypatch.setitem(SUITES, "prefill", [Section("small", cases, ("sdpa",))])


def bench(providers, *flags, status=0, **keys):
    """The latencies that a config gives, by their keys."""
    small = {"b": 2, "nh": "4,2", "s": 24, "d": 16, "mods": "causal", "dtype": "float32"}
    Path("config.json").write_text(json.dumps(small | keys))
    named = [x for name in providers for x in ("--provider", name)]
    arguments = ["bench", "config.json", "--out", "out.json", "--rounds", "2", *named, *flags]
    assert main(arguments) == status
    return {x.key: x for x in records.read(Path("out.json")) if x.key.metric.endswith("latency")}


def not_ok(found):
    return {(x.provider, x.variant): y.status for x, y in found.items() if y.status != "ok"}


def test_prints_a_row_for_each_case(small_suite, capsys):
    assert main(["bench", "prefill"]) == 0
    printed = capsys.readouterr().out
    assert printed.count("\n 1, 2/1, 96, 16") == 3
    assert "geometric mean" in printed
    assert "SDPA has no softcap" in printed


def test_the_quick_suite_shows_progress_and_one_table_that_fits_a_terminal(monkeypatch, capsys):
    def run(runner, job):
        result = Result("ok", "", {job.latency: [456789.0]}, "hopper", 0.25, 10**10, 10**6)
        return dict.fromkeys(job.providers, result)

    monkeypatch.setattr(Runner, "run", run)
    monkeypatch.setattr("heedful._tools.cli.bench.make_console", lambda: Console(width=80))
    assert main(["bench", "quick"]) == 0
    printed, progress = capsys.readouterr()
    assert re.findall(r"\[(\d)/5\]", progress) == list("12345")
    assert printed.count("geometric mean") == 1 and printed.count("456,789") == 10
    assert "…" not in printed and max(map(len, printed.splitlines())) <= 80
    assert all(x in printed.partition("geometric mean")[2] for x in SUITES)


def test_a_wrong_result_gets_no_time_and_fails_the_run(small_suite, monkeypatch, capsys):
    monkeypatch.setitem(contenders.CONTENDERS, "heedful", lambda case, q, k, v: lambda: q)
    assert main(["bench", "prefill"]) == 1
    assert capsys.readouterr().out.count("WRONG") == 3


def test_a_back_end_that_cannot_serve_is_an_error(capsys):
    with pytest.raises(SystemExit, match="2"):
        bench(["heedful"], "--backend", "hopper")
    assert "back end hopper" in capsys.readouterr().err


@pytest.mark.parametrize(
    "keys", [{"calculate_bwd": True}, {"decoding": True, "s": [600, 1300]}], ids=len
)
def test_every_mod_means_the_same_to_each_provider(here, monkeypatch, keys):
    monkeypatch.setitem(sys.modules, "flash_attn", flash_attn)  # the same interface
    mods = [x for x in MODS if x != "document_mask" or "decoding" not in keys]
    cached = ["fakv"] * ("decoding" in keys)
    found = bench(["heedful", "math", "flash-attn", *cached], mods=mods, **{"s": 530} | keys)
    assert len(found) == 2 * len(mods) * (3 + len(cached))
    refused = [(x, y) for x in ("flash-attn", *cached) for y in ("rel", "head_bias", "prefix_lm")]
    assert not_ok(found) == dict.fromkeys([("math", "softcap"), *refused], "unsupported")


def test_mods_follow_pytorchs_definitions():
    def mask(mod, **fields):
        return Case(3, 1, 1, 1400, 8, mod=mod, **MODS[mod], **fields).as_run().dense_mask(CPU)

    assert mask("rel").all()
    assert mask("sliding_window").sum(1).max() == 513
    assert mask("prefix_lm").sum(1)[[0, 600]].tolist() == [512, 601]
    assert mask("causal", decoding=True).sum() == 701
    assert mask("document_mask").shape == (4200, 4200)
    assert mask("document_mask").sum(1).eq(1).sum() == 3


def test_records_hold_each_figure_and_the_setting(here):
    bench(["heedful"], benchmark_name="mine", save_path="out.csv")
    by_metric = {x["metric"]["name"]: x for x in json.loads(Path("out.json").read_text())}
    assert {"forward latency", "first-call time", "peak memory"} <= by_metric.keys()
    record = by_metric["forward latency"]
    assert record["model"]["name"] == "heedful_causal_(2, 4, 24, 2, 24, 16)"
    assert record["benchmark"]["name"] == "mine" and "torch" in record["dependencies"]
    assert len(record["metric"]["benchmark_values"]) == 2
    assert record["metric"]["extra_info"]["flops"] == str(4 * 2 * 4 * 16 * 300)
    assert record["metric"]["extra_info"]["bytes"] == str(2 * 2 * (4 + 2) * 24 * 16 * 4)
    assert by_metric["peak memory"]["metric"]["benchmark_values"][0] >= 2 * 4 * 24 * 16 * 4
    with open("out.csv", newline="") as file:
        assert [x["metric"] for x in csv.DictReader(file)] == list(by_metric)


def test_records_hold_the_commits_place_in_history(here):
    commit = "git -c user.name=a -c user.email=a@example.com commit --allow-empty -m A"
    dated = f"GIT_COMMITTER_DATE=2020-01-01T00:00:00Z {commit}"
    subprocess.run(f"git init && {dated} && {dated}", shell=True, check=True)
    (found,) = bench(["sdpa"]).values()
    assert found.setting.commit_rank == (1577836800, 2)


def test_wrong_outputs_and_gradients_get_no_samples(here):
    found = bench(["mine:wrong", "mine:wrong_gradient"], calculate_bwd=True, status=1)
    assert [(x.status, len(x.samples)) for x in found.values() if x.status != "failed"] == [
        ("wrong", 0), ("ok", 2), ("wrong", 0),
    ]  # fmt: skip


def test_a_crash_a_hang_or_no_memory_costs_one_provider_one_case():
    names = ["mine:right", "mine:crashes", "mine:hungry", "absent:f"]
    found = list(bench(names, s=[8, 9]).values())
    assert [x.status for x in found] == [
        *("ok", "failed", "failed", "unsupported"), *("ok", "ok", "failed", "unsupported"),
    ]  # fmt: skip
    assert "code 7" in found[1].reason and "memory" in found[2].reason
    (hung,) = bench(["mine:hangs"], "--timeout", "0.5", status=1).values()
    assert hung.reason == "no answer within 0.5 s"


def test_neither_a_fork_nor_a_file_named_like_a_module_hides_a_crash():
    Path("statistics.py").write_text("raise SystemExit(1)")
    (found,) = bench(["mine:forks"], "--timeout", "20", status=1).values()
    assert found.reason == "the process crashed with code 7"


@pytest.mark.parametrize("backend", ["torch-gpu"], indirect=True)
def test_a_broken_graph_capture_costs_only_its_provider(backend):
    found = list(bench(["sdpa", "mine:waits", "math"], s=[8, 9]).values())
    assert [x.status for x in found] == ["ok", "failed", "ok"] * 2
    assert "in a CUDA graph" in found[1].reason


@pytest.mark.parametrize("backend", ["torch-gpu"], indirect=True)
def test_peak_memory_does_not_depend_on_cached_blocks(backend):
    torch.cuda.empty_cache()
    backend.randn(2**22, dtype=torch.float32)  # leaves a block that is not worth splitting
    size, device = 2**24 - 2**19, torch.device("cuda")
    assert peak_memory(lambda: torch.empty(size, dtype=torch.uint8, device=device), device) == size


def test_a_refusal_by_sdpa_gives_its_reason(here):
    (found,) = bench(["mine:refused"], dtype="float16").values()
    assert found.status == "unsupported" and "same last dimension" in found.reason


def test_a_compiled_backward_pass_can_be_repeated(here):
    assert not not_ok(bench(["mine:compiled"], mods="noop", nh="2,2", calculate_bwd=True))


def test_an_interrupted_run_resumes(here, monkeypatch, capsys):
    started = []

    def run(runner, job):
        started.append(job.case.length)
        if started == [8, 9]:
            raise KeyboardInterrupt
        return run_job(job)

    monkeypatch.setattr(Runner, "run", run)
    earlier = records.Measurement(records.Key(*"abcd", "latency"), records.Setting(), (1.0,))
    records.write(Path("out.json"), [earlier])
    assert list(bench(["sdpa"], s=[8, 9], status=130).values()) == [earlier]
    journal = Path("out.json.partial")
    kept = journal.read_text()
    journal.write_text(kept.replace("python", "another"))
    with pytest.raises(SystemExit, match="2"):
        bench(["sdpa"], s=[8, 9])
    assert "another commit, device or library" in capsys.readouterr().err
    journal.write_text(kept + '["cut off in the mid')
    assert len(bench(["sdpa"], s=[8, 9])) == 2
    assert started == [8, 9, 9] and not journal.exists()


@pytest.mark.parametrize(
    ("in_git", "edited", "lengths"),
    [
        (True, "tracked.txt", [8, 9]),
        (True, "untracked/kernel.cu", [8, 9]),
        (True, "log.txt", [9]),
        (False, "mine.py", [8, 9]),
        (False, "untracked/helper.py", [8, 9]),
    ],
)
def test_a_run_resumed_after_an_edit_measures_again(here, monkeypatch, in_git, edited, lengths):
    def run(runner, job):
        started.append(job.case.length)
        if started == [8, 9]:
            raise KeyboardInterrupt
        return {"mine:right": Result("ok", samples={job.latency: [1.0]})}

    monkeypatch.setattr(Runner, "run", run)
    started = []
    Path("untracked").mkdir()
    Path("tracked.txt").write_text("clean")
    if in_git:
        commit = "git -c user.name=a -c user.email=a@example.com commit -m A"
        subprocess.run(f"git init && git add tracked.txt && {commit}", shell=True, check=True)
    Path("tracked.txt").write_text("dirty")
    Path("c.yaml").write_text('{b: 1, nh: "1,1", s: [8, 9], d: 8, mods: noop}')
    command = ["bench", "c.yaml", "--provider", "mine:right", "--csv", "out.csv"]
    assert main(command) == 130
    Path(edited).write_text("# another")
    assert main(command) == 0 and started[2:] == lengths


@pytest.fixture
def small_decode(here, monkeypatch):
    case = DecodeCase(64, 4, 2, 48, 64)
    forms = [{"quant": "int4"}, {"quant": decode.FBGEMM}, {"tokens": 4}, {"capacity": 99}]
    cases = [replace(case, **x) for x in (*forms, {"first_length": 208, "page_size": 16})]
    peers = ("sdpa", "plain", "heedful-torch")
    monkeypatch.setitem(SUITES, "decode", [Section("small", cases, peers, peers)])


def test_decode_reports_bandwidth(small_decode, capsys):
    assert main(["bench", "decode", "--rounds", "1"]) == 0
    printed = capsys.readouterr().out
    assert printed.count(", 4/2, 48, 64") == printed.count("%") == 5
    assert "GB/s" in printed and "wrong" not in printed


def test_a_wrong_decode_fails_the_run(small_decode, monkeypatch, capsys):
    monkeypatch.setattr(decode, "cached_attention", lambda q, cache: q)
    assert main(["bench", "decode", "--rounds", "1"]) == 1
    assert capsys.readouterr().out.count("WRONG") == 4


@pytest.mark.parametrize(("units", "status"), [(20, "ok"), (200, "wrong")])
def test_only_a_rival_may_decode_a_little_outside_the_rule(units, status, monkeypatch):
    def hold(provider, case, q, k, v):
        out = reference(q, k, v)[0]
        out += units * torch.finfo(q.dtype).eps * out.abs().max()
        return decode.hold(provider, case, q, k, v)._replace(attend=out.float)

    monkeypatch.setattr("heedful._tools.bench.entries.hold", hold)
    ours = ("heedful", "plain", "heedful-torch")
    found = run_job(Job(DecodeCase(1, 4, 2, 48, 64), (*ours, "sdpa"), "cpu", "float32", None, 1))
    assert [x.status for x in found.values()] == ["wrong", "wrong", "wrong", status]
    assert found["sdpa"].reason.startswith("less exact, but timed") == (status == "ok")


def test_the_first_look_has_a_time_for_sdpas_decoding():
    case = BY_NAME_ONLY["quick"][0].cases[-1]
    found = run_job(Job(case, ("heedful", "sdpa"), "cpu", "float32", None, 1))
    assert [x.status for x in found.values()] == ["ok", "ok"]


def test_bytes_count_live_keys():
    case = DecodeCase(2, 2, 1, 5, 128, quant="int4", capacity=64, first_length=9, page_size=4)
    assert decode.hold("heedful", case, *case.inputs(CPU, torch.bfloat16)).bytes_read == 14 * 156


@pytest.mark.parametrize("backend", ["torch"], indirect=True)
def test_masks_and_options_describe_the_same_cases(backend):
    for case in SUITES["variants"][1].cases:
        case = case.reduced()
        q, k, v = inputs(backend, case.length, case.length, 4, None, (1, 1), 1, torch.float32)
        torch.testing.assert_close(
            heedful.attention(q, k, v, mask=case.dense_mask(q.device)),
            heedful.attention(q, k, v, **case.options(q.device)),
        )


def test_flops_count_visible_scores():
    assert SMALL.flops(CPU) == 4 * 2 * 16 * (96 * 97 // 2)
