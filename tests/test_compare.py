"""`heedful compare`, on made-up samples whose truth is known."""

import csv
import io
import json
import random
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from heedful._cli import main
from heedful._results import records, spreadsheet
from heedful._results.records import Key, Measurement, Setting

SHAPE = "(2, 16, 512, 2, 512, 64)"


@pytest.fixture(autouse=True)
def _in_a_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def measured(samples, variant="causal", metric="forward latency", **fields):
    key = Key("flash", variant, SHAPE, "bfloat16", metric)
    return Measurement(key, Setting("a GPU"), tuple(samples), **fields)


def noisy_run(chance, slowed=None, cases=100):
    """Each case drifts by 0.5% from run to run, and has 1% of noise and an outlier."""
    run = []
    for case in range(cases):
        level = 100 * chance.uniform(0.995, 1.005) * (1.05 if case == slowed else 1)
        samples = [level * chance.gauss(1, 0.01) for _ in range(14)] + [level * 1.3]
        run.append(measured(samples, f"case{case}"))
    return run


def pytorch_record(metric, value):
    naming = {"operator_name": "flash attention 2 kernel", "attn_type": "causal"}
    extra = {**naming, "shape": SHAPE, "device": "cuda", "arch": "a GPU", "max_autotune": False}
    return {
        "benchmark": {"name": "x", "mode": "inference", "dtype": "bfloat16", "extra_info": extra},
        "model": {"name": f"fav2_causal_{SHAPE}", "origins": ["pytorch"], "extra_info": naming},
        "metric": {"name": metric, "unit": "us", "benchmark_values": [value], "target_value": None},
    }


@pytest.fixture
def compare(capsys):
    def run(old, new, *flags):
        for name, side in (("old.json", old), ("new.json", new)):
            if isinstance(side, str):
                Path(name).write_text(side, "utf-8", newline="")
            else:
                records.write(Path(name), side)
        try:
            status = main(["compare", "old.json", "new.json", *flags])
        except SystemExit as refusal:
            status = refusal.code
        return status, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("seed", range(5))
def test_noise_passes_and_one_case_in_a_hundred_that_is_5_percent_slower_fails(compare, seed):
    chance = random.Random(seed)
    old = noisy_run(chance)
    assert compare(old, noisy_run(chance))[0] == 0
    status, printed = compare(old, noisy_run(chance, slowed=37))
    (row,) = [x for x in printed.splitlines() if x.split()[:1] == ["slower"]]
    assert status == 1 and "case37" in row


@pytest.mark.parametrize(
    ("metric", "old", "new", "verdict", "status"),
    [
        ("forward latency", range(1000, 1010), range(900, 910), "faster", 0),
        ("forward latency", range(1000, 1010), range(1010, 1020), "same", 0),
        ("forward latency", range(100, 200, 10), range(105, 215, 11), "inconclusive", 0),
        ("forward latency", [100, 101], [200, 201], "inconclusive", 0),
        ("forward latency", [100], [110], "same", 0),
        ("forward latency", [100], [120], "slower", 1),
        ("tflops", [100], [80], "slower", 1),
        ("memory bandwidth", [1], [2], "faster", 0),
        ("peak memory", [0], [0], "same", 0),
        ("peak memory", [1000], [1100], "larger", 1),
        ("first-call time", [1], [9], "slower", 0),
        ("bananas", [1], [9], "inconclusive", 0),
    ],
)
def test_verdicts(compare, metric, old, new, verdict, status):
    found, printed = compare([measured(old, metric=metric)], [measured(new, metric=metric)])
    assert found == status and f"(1 {verdict})" in printed
    assert ("never fail" in printed) == (metric == "first-call time")


def test_ratio_and_interval(compare):
    _, printed = compare([measured([10] * 8)], [measured(range(11, 19))])
    assert "1.450" in printed and "1.200 to 1.700" in printed


@pytest.mark.parametrize(
    ("old", "new", "verdict", "status"),
    [("ok", "wrong", "newly wrong", 1), ("ok", "failed", "newly failing", 1),
     ("unsupported", "wrong", "newly wrong", 1), ("wrong", "wrong", "not run", 0),
     ("wrong", "ok", "fixed", 0)],
)  # fmt: skip
def test_changes_of_status(compare, old, new, verdict, status):
    found, printed = compare(*([measured([1] * (x == "ok"), status=x)] for x in (old, new)))
    assert found == status and verdict in printed


def test_pytorchs_files_compare_with_ours_and_each_other(compare):
    theirs = [pytorch_record("forward latency", 100.0), pytorch_record("tflops", 50.0)]
    assert compare(json.dumps(theirs, indent=2), [measured(range(130, 140))])[0] == 1
    lines = "\ufeff" + "\r\n\r\n".join(map(json.dumps, theirs))
    assert "(2 same)" in compare(json.dumps(theirs), lines)[1]


def test_other_devices_and_providers(compare):
    old = [measured([1])]
    new = [replace(old[0], setting=Setting("another"))]
    assert compare(old, new)[0] == 2
    assert compare(old, new, "--across-devices")[0] == 0
    assert compare(old, old + new, "--across-devices")[0] == 2
    slow_peer = replace(measured([9]), key=old[0].key._replace(provider="peer"))
    both = [*old, replace(slow_peer, samples=(1,))], [*old, slow_peer]
    assert compare(*both)[0] == 1 and compare(*both, "--provider", "flash")[0] == 0
    assert compare(*both, "--provider", "flush")[0] == 2


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "not JSON"),
        ("[]", "holds no records"),
        ("[3]", "record 1: it: expected an object"),
        ('{"b": [1]}', "record 1: metric.name"),
        (json.dumps(pytorch_record("latency", "fast")), "metric.benchmark_values: expected a list"),
        (json.dumps(pytorch_record("latency", -1)), "metric.benchmark_values"),
        ('{"benchmark": {"extra_info": {"heedful_format": "2"}}}', "a newer heedful"),
        (json.dumps(pytorch_record("another metric", 1)), "no case in common"),
    ],
    ids=lambda x: x[-20:],
)
def test_an_unusable_file_gets_one_line(compare, content, cause):
    status, printed = compare([measured([1])], content)
    assert status == 2 and printed.count("\n") == 1 and "new.json" in printed and cause in printed


def test_names_stay_text(compare):
    name = "=1+1 | `x` <b>@all\n[bold]\x1b[2J"
    _, printed = compare([measured([1], name)], [measured([2], name)], "--markdown", "out.md")
    assert "[bold]" in printed and "\x1b" not in printed
    row = Path("out.md").read_text().splitlines()[-1]
    assert r"| `` =1+1 \| `x` <b>@all [bold]" in row and row.startswith("| slower |")
    spreadsheet.write(Path("out.csv"), [measured([1], name)])
    with open("out.csv", newline="") as file:
        assert next(csv.DictReader(file))["variant"] == "'" + name


def test_any_name_prints_on_an_ascii_terminal(monkeypatch):
    records.write(Path("run.json"), [measured([1], "größe")])
    monkeypatch.setattr("sys.stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert main(["compare", "run.json", "run.json"]) == 0
    assert rb"gr\xf6\xdfe" in terminal.buffer.getvalue()


def test_a_long_comment_is_cut_and_says_so(compare):
    old, new = ([measured([x], f"case{case}") for case in range(900)] for x in (1, 2))
    compare(old, new, "--markdown", "out.md")
    text = Path("out.md").read_text()
    assert len(text) < 65536 and "Regressions: 900" in text and "more rows are left out" in text


def test_alternating_revisions_finds_the_one_that_broke(capsys):
    def git(*words):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        subprocess.run(["git", *identity, *words], check=True, capture_output=True)

    git("init")
    right = "from torch.nn.functional import scaled_dot_product_attention as f"
    for source in (right, "def f(q, k, v, **options): return q"):
        Path("mine.py").write_text(source)
        git("add", "mine.py")
        git("commit", "-m", "A step")
    Path("c.yaml").write_text('{b: 1, nh: "2,2", s: 8, d: 8, mods: noop, dtype: float32}')
    flags = ["--repeats", "1", "--bench", "c.yaml --provider mine:f --rounds 2"]
    assert main(["compare", "HEAD~1", "HEAD", *flags]) == 1
    assert "newly wrong" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="2"):
        main(["compare", "no-such-branch", "HEAD", *flags])
