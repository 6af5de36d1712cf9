"""`heedful bench`, on cases small enough for a test. No assertion depends on a time."""

from dataclasses import replace

import pytest
import torch
from support import inputs

import heedful
from heedful._bench import contenders, decode
from heedful._bench.decode import DecodeCase
from heedful._bench.suites import SUITES, Case, Section
from heedful._cli import main

SMALL = Case(1, 2, 1, 96, 16, causal=True)


@pytest.fixture
def small_suite(monkeypatch):
    cases = [SMALL, replace(SMALL, window=9, as_mask=True), replace(SMALL, softcap=5.0)]
    monkeypatch.setitem(SUITES, "prefill", [Section("small", cases, ("sdpa",))])


def test_prints_a_row_for_each_case(small_suite, capsys):
    assert main(["bench", "prefill"]) == 0
    printed = capsys.readouterr().out
    assert printed.count("\n 1, 2/1, 96, 16") == 3
    assert "geometric mean" in printed
    assert "SDPA has no softcap" in printed


def test_a_wrong_result_gets_no_time_and_fails_the_run(small_suite, monkeypatch, capsys):
    monkeypatch.setitem(contenders.CONTENDERS, "heedful", lambda case, q, k, v: lambda: q)
    assert main(["bench", "prefill"]) == 1
    assert capsys.readouterr().out.count("WRONG") == 3


@pytest.fixture
def small_decode(monkeypatch):
    case = DecodeCase(64, 4, 2, 48, 64)
    forms = [{"quant": "int4"}, {"quant": decode.FBGEMM}, {"tokens": 4}, {"capacity": 99}]
    cases = [replace(case, **x) for x in (*forms, {"first_length": 208, "page_size": 16})]
    peers = ("sdpa", "plain")
    monkeypatch.setitem(SUITES, "decode", [Section("small", cases, peers, peers)])
    monkeypatch.setattr("heedful._bench.timing.ROUNDS", 1)
    monkeypatch.setattr("heedful._bench.run.L2_MULTIPLE", 0.1)


def test_decode_reports_bandwidth(small_decode, capsys):
    assert main(["bench", "decode"]) == 0
    printed = capsys.readouterr().out
    assert printed.count(", 4/2, 48, 64") == printed.count("%") == 5
    assert "GB/s" in printed and "wrong" not in printed


def test_a_wrong_decode_fails_the_run(small_decode, monkeypatch, capsys):
    monkeypatch.setattr(decode, "cached_attention", lambda q, cache: q)
    assert main(["bench", "decode"]) == 1
    assert capsys.readouterr().out.count("WRONG") == 4


def test_bytes_count_live_keys():
    case = DecodeCase(2, 2, 1, 5, 128, quant="int4", capacity=64, first_length=9, page_size=4)
    held = decode.HOLDERS["heedful"](case, *case.inputs(torch.device("cpu"), torch.bfloat16))
    assert held.bytes_read == (9 + 5) * 156


def test_a_back_end_that_cannot_serve_is_an_error(small_suite, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "prefill", "--backend", "hopper", "--dtype", "float32"])
    assert "back end hopper" in capsys.readouterr().err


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
    assert SMALL.flops(torch.device("cpu")) == 4 * 2 * 16 * (96 * 97 // 2)
