"""What every command promises about the files that it writes."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import require_module

from heedful._tools.bench.run import Result
from heedful._tools.bench.runner import Runner
from heedful._tools.cli import main
from heedful._tools.results import records

WRITERS = {
    "bench c.yaml --provider mine:f --out": ["c.yaml", "mine.py"],
    "bench c.yaml --provider mine:f --csv": ["c.yaml"],
    "compare runs/a.json runs/a.json --markdown": ["runs/a.json"],
    "report runs --out": ["runs/a.json"],
}
INPUTS = WRITERS | {
    "check mine:f --json": ["mine.py"],
    "compare main HEAD --bench c.yaml --markdown": ["c.yaml"],
}


@pytest.fixture(autouse=True)
def _inputs(monkeypatch, tmp_path):
    require_module("plotly")
    require_module("scipy")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("heedful._tools.bench.timing.COPY_BYTES", 2**20)
    outcome = {"mine:f": Result("ok", samples={"forward latency": [1.0]})}
    monkeypatch.setattr(Runner, "run", lambda runner, job: outcome)
    Path("c.yaml").write_text('{b: 1, nh: "1,1", s: 8, d: 8, mods: noop, dtype: float32}')
    Path("mine.py").write_text("f = print")
    Path("runs").mkdir()
    key = records.Key(*"abcd", "forward latency")
    records.write(Path("runs/a.json"), [records.Measurement(key, records.Setting(), (1.0,))])


@pytest.fixture
def refusal(capsys):
    def run(command):
        with pytest.raises(SystemExit, match="2"):
            main(command.split())
        (line,) = (x for x in capsys.readouterr().err.splitlines() if not x.startswith("[1/1] "))
        return line

    return run


@pytest.mark.parametrize(("command", "name"), [(x, y) for x in INPUTS for y in INPUTS[x]])
def test_an_input_is_not_overwritten_under_any_name(refusal, command, name):
    content = Path(name).read_bytes()
    os.symlink(name, "soft")
    os.link(name, "hard")
    for out in (name, "soft", "hard"):
        assert f"{out}: would overwrite the input" in refusal(f"{command} {out}")
    assert Path(name).read_bytes() == content


@pytest.mark.parametrize("command", WRITERS)
def test_a_link_is_written_through_and_permissions_stay(command):
    link, target = Path("link"), Path("runs/target")
    link.symlink_to(target)
    assert main([*command.split(), "link"]) == 0
    target.write_text("")
    target.chmod(0o600)
    assert main([*command.split(), "link"]) == 0
    assert link.is_symlink() and target.read_text() and target.stat().st_mode & 0o777 == 0o600


def test_what_is_not_a_file_is_not_replaced(refusal):
    os.mkfifo("pipe")
    os.symlink("loop", "loop")
    for out in ("pipe", "loop", "runs"):
        assert "a file that can be written" in refusal(f"report runs --out {out}")


def no_space(*_, **__):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("command", WRITERS)
def test_a_full_disk_leaves_the_old_file(refusal, monkeypatch, command):
    Path("out").write_text("old")
    before = sorted(os.listdir())
    monkeypatch.setattr(Path, "write_text", no_space)
    assert "No space left" in refusal(f"{command} out")
    assert Path("out").read_text() == "old" and sorted(os.listdir()) == before


def test_a_disk_that_fills_during_a_run(refusal, monkeypatch):
    monkeypatch.setattr(os, "fsync", no_space)
    assert "out.partial: No space left" in refusal("bench c.yaml --provider mine:f --out out")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_under_standard_output():
    command = [sys.executable, "-m", "heedful", "bench", "c.yaml", "--dry-run"]
    with open("/dev/full", "w") as full:
        ended = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (ended.returncode, ended.stderr) == (2, "heedful: No space left on device\n")
