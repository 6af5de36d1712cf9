"""The configs of `heedful bench`, through `--dry-run`."""

import json
from pathlib import Path

import pytest

from heedful._tools.cli import main

CLEAN = 'b: [1, 2]\nnh: ["4,2"]\ns: [64]\nd: [16]\nmods: [causal]  # a comment\nkv_size: null\n'
LISTED = "forward causal (1, 4, 64, 2, 64, 16)\nforward causal (2, 4, 64, 2, 64, 16)\n2 cases\n"


@pytest.fixture
def dry_run(tmp_path, capsys):
    def run(content, *flags, name="config.yaml"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        try:
            status = main(["bench", str(tmp_path / name), "--dry-run", *flags])
        except SystemExit as refusal:
            status = refusal.code
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff\n" + CLEAN.replace("\n", "\r\n\r\n"),
        CLEAN.encode("utf-16"),
        CLEAN.upper(),
        CLEAN + "benchmark_name: pasted\u00a0name",
        'b:\n  - 1\n  - "2"\n  - 2\nnh: 4, 2\ns: 64\nd: 16\nmods: causal\nkv_size: None',
    ],
    ids=len,
)
def test_files_as_people_save_them(dry_run, content):
    assert dry_run(content) == (0, LISTED, "")


@pytest.mark.parametrize(
    ("written", "lengths"),
    [
        ("[64,128,1024]", [64, 128, 1024]),
        ("[512,768]", [512, 768]),
        ("[16, 384]", [16, 384]),
        ("[1_024, 0x10]", [1024, 16]),
    ],
)
def test_lengths_that_are_not_ambiguous(dry_run, written, lengths):
    listed = dry_run(f'{{b: 1, nh: "1,1", s: {written}, d: 8, mods: noop}}')[1].splitlines()
    assert listed[:-1] == [f"forward noop (1, 1, {x}, 1, {x}, 8)" for x in lengths]


def test_json(dry_run):
    keys = {"b": [1, 2], "nh": ["4,2"], "s": [64], "d": [16], "mods": ["causal"]}
    assert dry_run("\ufeff" + json.dumps(keys, indent="\t"), name="c.JSON") == (0, LISTED, "")


def test_defaults_backward_and_filter(dry_run):
    assert dry_run("calculate_bwd: true")[1].endswith("\n144 cases, and 144 backward\n")
    assert dry_run(CLEAN, "--filter", r"causal \(2")[1].splitlines()[:-1] == LISTED.split("\n")[1:2]


def test_kv_size_sets_the_batch_and_skips_what_does_not_fit(dry_run):
    content = 'kv_size: [1]\nnh: ["4,2"]\ns: [512, 4096]\nd: [64]\nmods: [noop]\ndecoding: true'
    assert dry_run(content)[1].splitlines()[:-1] == ["forward noop (4, 4, 1, 2, 512, 64)"]


def test_an_unknown_key_gets_a_warning(dry_run):
    status, listed, warning = dry_run(CLEAN + "calculate_bw: true")
    assert (status, listed) == (0, LISTED) and "the nearest is 'calculate_bwd'" in warning


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "expected a config"),
        ("- 1", "expected a config"),
        ("b: [1", "cannot be parsed"),
        (b"b: \xff\x00", "cannot be parsed"),
        ("b: !!python/object/apply:os.getcwd []", "cannot be parsed"),
        ("b: [1]\nB: [2]", "'b' is given twice"),
        ("b: [0]", "b: expected an integer"),
        ("b: [true]", "b: expected an integer"),
        ("s: [1.5]", "s: expected an integer"),
        ("s: [1,024]", "s: 1,024 on line 1 could be one number or two"),
        ("b: 1\nS: [512, 16,384]", "s: 16,384 on line 2 could be one number or two"),
        ("s: [1,500]", "s: 1,500 on line 1 could be one number or two"),
        ("s: [100,000]", "s: 100,000 on line 1 could be one number or two"),
        ("kv_size: [1,024]", "kv_size: expected an integer with no leading zero"),
        ("d: 064", "d: expected an integer with no leading zero"),
        ("s: 1:30", "s: expected an integer"),
        ("d: []", "d: expected at least one"),
        ("nh: [16,16]", "nh: expected query and KV heads in quotes"),
        ('nh: ["16,3"]', "nh: expected query heads that are a multiple"),
        ("mods: [casual]", "mods: expected one of noop, causal"),
        ("backend: [fa2]", "backend: expected one of"),
        ("dtype: int8", "dtype: expected"),
        ("dynamic: 3", "dynamic: expected"),
        ("decoding: true\ncalculate_bwd: true", "decoding: cannot go with"),
        ("kv_size: [1]\ns: [65536]", "kv_size: too small"),
        (f"b: {[*range(1, 999)]}\ns: {[*range(1, 999)]}", "the limit is 100,000"),
        ("#" * 2**20 + "\nb: 1", "larger than the limit"),
    ],
    ids=lambda x: repr(x[:20]),
)
def test_a_bad_config_gets_one_line(dry_run, content, cause):
    status, listed, error = dry_run(content)
    assert (status, listed, error.count("\n")) == (2, "", 1)
    assert "config.yaml: " in error and cause in error


@pytest.mark.parametrize("flags", [("--filter", "("), ("--filter", "x"), ("--provider", "a b")])
def test_bad_flags(dry_run, flags):
    status, _, error = dry_run(CLEAN, *flags)
    assert status == 2 and error.startswith(f"heedful: {flags[0]}: ")


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parents[2].glob("benchmarks/configs/*")), ids=str
)
def test_shipped_configs_are_valid(dry_run, path):
    status, _, warnings = dry_run(path.read_bytes())
    assert (status, warnings) == (0, "")
