"""`heedful doctor`."""

import sysconfig

import pytest
import torch
from conftest import HAS_GPU, require_module

from heedful._runtime.choosing import _versions
from heedful._runtime.tuning import store
from heedful._runtime.tuning.keys import Key
from heedful._tools.cli import main


def test_it_names_versions_and_gives_each_back_end_a_reason(cache_folder, capsys):
    assert main(["doctor"]) == 0
    text = capsys.readouterr().out
    assert f"torch {torch.__version__}" in text
    on_cpu = text.partition("Device cpu")[2]
    assert "torch: usable" in on_cpu
    assert "hopper: needs" in on_cpu
    assert f"cache: {cache_folder / 'tuning.json'}\n   no entries" in text
    assert not cache_folder.exists()


def test_it_finds_missing_build_tools(cache_folder, capsys, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(sysconfig, "get_path", lambda name: cache_folder)
    assert main(["doctor"]) == int(HAS_GPU)
    text = capsys.readouterr().out
    assert "no-such-compiler is missing" in text
    assert "Python.h is missing" in text


def test_it_counts_entries_and_marks_a_damaged_cache(cache_folder, capsys):
    require_module("triton")
    key = Key("write_rows", "Card\x1b[2J", *_versions("write_rows"), "a call")
    entries = {
        key: store.Entry({"rows": 1}, 2, 1, False),
        key._replace(source="older"): store.Entry(None, 1, 1, True),
    }
    cache_folder.mkdir()
    (cache_folder / "tuning.json").write_text(store.as_text(entries))
    assert main(["doctor"]) == 0
    assert (
        "2 in all, for Card [2J: 1 with a quicker config, 1 unfinished, 1 for another compiler"
        in capsys.readouterr().out
    )
    (cache_folder / "tuning.json").write_text("{")
    assert main(["doctor"]) == 1
    assert f" ! {cache_folder / 'tuning.json'}: cut short" in capsys.readouterr().out


def test_an_absent_adapter_gets_one_line(adapter, cache_folder, capsys, monkeypatch):
    monkeypatch.setenv("HEEDFUL_VULKAN_ADAPTER", "no such GPU")
    monkeypatch.setattr("heedful._backends.vulkan.adapters.chosen.adapter", None)
    main(["doctor"])
    assert "vulkan: cannot follow HEEDFUL_VULKAN_ADAPTER: expected" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="2"):
        main(["tune", "--backend", "vulkan"])
    assert "found 'no such GPU'" in capsys.readouterr().err
