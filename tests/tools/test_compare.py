"""`heedful compare`, on made-up samples whose truth is known."""

import csv
import io
import json
import random
import re
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import pytest
from rich.console import Console

from heedful._tools.cli import main
from heedful._tools.results import records, spreadsheet
from heedful._tools.results.comparison import pool
from heedful._tools.results.records import Key, Measurement, Setting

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


def pytorch_record(metric, value, unit="us"):
    naming = {"operator_name": "flash attention 2 kernel", "attn_type": "causal"}
    extra = {**naming, "shape": SHAPE, "device": "cuda", "arch": "a GPU", "max_autotune": False}
    return {
        "benchmark": {"name": "x", "mode": "inference", "dtype": "bfloat16", "extra_info": extra},
        "model": {"name": f"fav2_causal_{SHAPE}", "origins": ["pytorch"], "extra_info": naming},
        "metric": {"name": metric, "unit": unit, "benchmark_values": [value], "target_value": None},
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
        ("forward latency", [100, 101], [200, 201], "slower", 1),
        ("forward latency", [100, 101], [110, 111], "inconclusive", 0),
        ("forward latency", [100, 160], [110, 170], "inconclusive", 0),
        ("peak memory", [1000, 1000], [1100, 1100], "larger", 1),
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


@pytest.mark.parametrize("outlier", [1, 500])
@pytest.mark.parametrize("count", range(2, 8))
def test_a_gross_slowdown_fails_with_few_samples(compare, count, outlier):
    chance = random.Random(count)
    old, new = ([replace(x, samples=x.samples[:count]) for x in noisy_run(chance)] for _ in "ab")
    assert compare(old, new)[0] == 0
    old[7] = replace(old[7], samples=(100 * outlier, *old[7].samples[1:]))
    new[7] = replace(new[7], samples=tuple(100 * x for x in new[7].samples))
    status, printed = compare(old, new)
    assert status == 1 and "Regressions: 1 " in printed
    assert compare(old, new, "--threshold", "100000")[0] == 0


@pytest.mark.parametrize("place", ["extra_info", "metric"])
@pytest.mark.parametrize(
    ("metric", "value", "unit", "outcome"),
    [
        ("forward latency", 2, "ms", "(1 same)"),
        ("forward latency", 2000, "MS", "(1 slower)"),
        ("forward latency", 2000, "\u00b5s", "(1 same)"),
        ("first-call time", 2e6, "ms", "(1 same)"),
        ("peak memory", 2, "kB", "(1 same)"),
        ("forward latency", 2000, "cycles", "unit: expected one of ns, us"),
        ("peak memory", 2000, "ms", "unit: expected one of bytes"),
        ("memory bandwidth", 2000, "GB/s", "in both 'TB/s' and 'GB/s'"),
    ],
)
def test_units_are_converted_or_refused(compare, place, metric, value, unit, outcome):
    record = pytorch_record(metric, value, unit)
    if place == "extra_info":
        record["metric"]["extra_info"] = {"unit": record["metric"].pop("unit")}
    old = measured([2000], metric=metric, unit="TB/s")
    assert outcome in compare([old], json.dumps(record))[1]


def test_missing_rows_fail_unless_allowed(compare):
    metrics = ("forward latency", "peak memory")
    old = [measured([1], f"case{n}", metric) for n in range(36) for metric in metrics]
    status, printed = compare(old, old[:3])
    assert status == 1 and "Regressions: 69 " in printed and "--allow-missing" in printed
    assert compare(old, old[:3], "--allow-missing")[0] == compare(old[:3], old)[0] == 0
    broken = measured([], "case0", status="failed")
    assert "(1 newly failing, 1 removed)" in compare(old[:2], [broken])[1]
    assert compare([broken, old[2]], [old[2]])[0] == 0


def test_a_metric_that_only_one_benchmark_has_is_not_missing(compare):
    theirs = json.dumps([pytorch_record("forward latency", 1), pytorch_record("tflops", 5, "")])
    ours = [measured([1]), measured([1], metric="peak memory")]
    assert compare(theirs, ours)[0] == compare(ours, theirs)[0] == 0
    assert compare([*ours, measured([1], metric="backward latency")], theirs)[0] == 1


def test_repeated_records_take_linear_time():
    repeated, start = [measured(range(1, 16))] * 40_000, time.process_time()
    (found,) = pool(repeated).values()
    assert len(found.samples) == 600_000 and time.process_time() - start < 5  # quadratic: a minute


def test_a_narrow_terminal_cuts_nothing_short(compare, monkeypatch):
    monkeypatch.setattr("heedful._tools.cli.compare.make_console", lambda: Console(width=60))
    _, printed = compare([measured([123456])], [measured([234567])])
    assert "bfloat16" in printed and "234,567" in printed and "…" not in printed


STORED = sorted(Path(__file__).parents[1].glob("data/format-1/*.json"))


def test_stored_files_open_whole(compare):
    for path in STORED:
        records.write(Path("again.json"), records.read(path))
        again, stored = (x.read_text().replace('.0"', '"') for x in (Path("again.json"), path))
        assert again == stored  # but for counts, which are read as floats
    texts = [x.read_text() for x in STORED]
    status, printed = compare(*texts, "--threshold", "100000")
    assert status == 0 and printed.count("(1, 4, 128, 2, 128, 64)") == 24


SAVINGS = {
    "Windows": lambda text: ("\ufeff" + text.replace("\n", "\r\n\r\n")).encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
    "lines": lambda text: "\r".join(map(json.dumps, json.loads(text))).encode(),
    "capital keys": lambda text: re.sub(r'"(unit|status|metric|arch)":', capitals, text).encode(),
    "capital words": lambda text: re.sub(
        '"(ok|us|float32|.{8,9}latency)"', capitals, text
    ).encode(),
    "spaces": lambda text: text.replace("(1, ", "(1,\u00a0").replace('"ok"', '" ok "').encode(),
    "milliseconds": lambda text: re.sub(r'("timestamp": \d+)', r"\g<1>000", text).encode(),
}


def capitals(match):
    return match[0].upper()


@pytest.mark.parametrize("saving", SAVINGS)
def test_files_as_people_save_them(saving):
    Path("saved.json").write_bytes(SAVINGS[saving](STORED[0].read_text()))
    assert records.read(Path("saved.json")) == records.read(STORED[0])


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
        ("", "holds no records"),
        ("{}\n{}\n{,}", "not JSON: Expecting property name enclosed in double quotes: line 3"),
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
