"""`heedful run`, against Python itself."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.integration

PLAIN = """\
import os, sys, __main__
print(sys.argv, sys.path[0], __name__, __main__.__file__, sys.stdin.read(), "torch" in sys.modules)
print(os.environ.get("CUSTOMIZED"))
raise {}
"""
ATTENDING = """\
import multiprocessing
{}
import torch
from torch.nn.functional import scaled_dot_product_attention

def attend(length):
    q = torch.ones(1, 2, length, 8)
    return scaled_dot_product_attention(q, q, q)

if __name__ == "__main__":
    attend(5)
    {}
    raise SystemExit(3)
"""
CHILD = (
    "x = multiprocessing.get_context('spawn').Process(target=attend, args=(7,));x.start(); x.join()"
)


def run(folder, *command):
    paths = os.pathsep.join(filter(None, (str(folder / "site"), os.environ.get("PYTHONPATH"))))
    result = subprocess.run(
        [sys.executable, *command], cwd=folder, env=os.environ | {"PYTHONPATH": paths},
        input="typed", capture_output=True, text=True,
    )  # fmt: skip
    return result.returncode, result.stdout, result.stderr


@pytest.mark.parametrize(
    ("start", "ending"), [(["script.py"], "KeyError('x')"), (["-m", "script"], "SystemExit(7)")]
)
def test_arguments_status_and_traceback_are_untouched(start, ending, tmp_path):
    (tmp_path / "script.py").write_text(PLAIN.format(ending))
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import os; os.environ['CUSTOMIZED'] = 'yes'")
    command = *start, "--watch", "-h", "--", "-m", "a b", ""
    expected = run(tmp_path, *command)
    assert expected[0] != 0 and "yes" in expected[1]
    assert run(tmp_path, "-m", "heedful", "run", *command) == expected


def test_it_watches_the_script_and_its_children(tmp_path):
    (tmp_path / "script.py").write_text(ATTENDING.format("", CHILD))
    status, output, report = run(tmp_path, "-m", "heedful", "run", "--check", "script.py")
    child, parent = report.split("Served by heedful:")[1:]
    assert (status, output) == (3, "") and "Not served" not in report
    assert "Lq=7" in child and "Lq=5" in parent and "script.py:8" in parent and "No fault" in parent


@pytest.mark.parametrize("first", ["flash_attn", "heedful"])
def test_flash_attn_is_there_whatever_is_imported_first(first, tmp_path):
    call = "import flash_attn; flash_attn.flash_attn_func(*torch.ones(3, 1, 9, 2, 8).half())"
    (tmp_path / "script.py").write_text(ATTENDING.format(f"import {first}", call))
    command = "run", "--watch", "--precision", "int8", "script.py"
    status, _, report = run(tmp_path, "-m", "heedful", *command)
    assert status == 3 and "Lq=5 Lk=5 D=8 int8" in report and "Lq=9" in report


def test_it_needs_a_script(capsys):
    from heedful._tools.cli import main

    with pytest.raises(SystemExit, match="2"):
        main(["run", "--watch"])
    assert "expected a script" in capsys.readouterr().err
