"""The docs' code runs, their links lead somewhere, and their generated parts are current."""

import inspect
import json
import os
import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from conftest import download, require_module

import heedful
from heedful._spec.options import Options

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
# A block that follows "as `name`:" is a file, which the page's commands then use.
BLOCK = re.compile(r"(?:as `(\S+)`:\n\n)?^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
MODULES = {
    "diffusers.md": ["diffusers"],
    "results.md": ["scipy", "plotly"],
    "transformers.md": ["scipy", "soundfile"],
}
MODELS = {"transformers.md": ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai/whisper-tiny"]}
# How the commands start that this test does not run, and why.
NOT_RUN = {
    "pip install": "it downloads PyTorch; .ci/package runs it, and the extras are checked here",
    "make ": "it makes an environment and runs these tests; .ci/run does that",
    "python examples/export_whisper.py": "it compiles for minutes; test_export_models.py runs it",
    "heedful run --watch train.py": "the script is the reader's own",
}


def blocks_of(page):
    return BLOCK.findall(page.read_text("utf-8"))


def run_command(command):
    if extras := re.fullmatch(r"\.\[(.*)\]", shlex.split(command, comments=True)[-1]):
        project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
        assert set(extras[1].split(",")) <= set(project["optional-dependencies"])
    if not command.startswith(tuple(NOT_RUN)):
        result = subprocess.run(command, shell=True, capture_output=True, text=True)
        # On a shared CPU, `compare` may well find the second of two runs slower.
        allowed = (0, 1) if command.startswith("heedful compare") else (0,)
        assert result.returncode in allowed, f"{command}\n{result.stdout}{result.stderr}"
        assert "Traceback" not in result.stderr


@pytest.fixture
def clone(tmp_path, monkeypatch):
    """A working folder that looks like a clone, in which the commands may write."""
    for name in ("README.md", "benchmarks", "examples", "tests"):
        (tmp_path / name).symlink_to(ROOT / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # other tests have the other cores
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    yield
    heedful.disable()


@pytest.mark.parametrize("page", [x for x in PAGES if blocks_of(x)], ids=lambda x: x.name)
def test_a_page_works_from_top_to_bottom(page, clone, cache_folder, request):
    for name in MODULES.get(page.name, []):
        require_module(name)
    for name in MODELS.get(page.name, []):
        download(name)
    if page.name == "vulkan.md":
        request.getfixturevalue("adapter")
    names = {}
    for file, language, code in blocks_of(page):
        if file:
            Path(file).write_text(code, "utf-8")
        elif language == "python":
            # Only an example without imports goes on from the one before.
            names = {} if "import " in code else names
            exec(code, names)
            assert torch.as_tensor(names.get("out", 0)).isfinite().all()
        elif language == "sh":
            for command in code.splitlines():
                run_command(command)
        elif language == "json":
            json.loads(code)
        else:
            assert language == "text", f"nothing runs this block:\n{code}"


@pytest.mark.parametrize("page", PAGES, ids=lambda x: x.name)
def test_links_lead_to_files_and_headings(page):
    for path, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in titles]
            assert heading in anchors, f"{path}#{heading}"


def source_in(*folders):
    return "".join(x.read_text("utf-8") for y in folders for x in (ROOT / y).rglob("*.py"))


def test_the_pages_that_the_source_names_exist():
    for path in set(re.findall(r"docs/[\w-]+\.md", source_in("src", "examples", "benchmarks"))):
        assert (ROOT / path).exists(), path


def test_troubleshooting_quotes_real_messages():
    text = (ROOT / "docs/troubleshooting.md").read_text("utf-8").partition("## By symptom")[0]
    quoted = set(re.findall(r"^\| `([^`]+)`", text, re.MULTILINE))
    source = re.sub(r"[\"']\n\s*f?[\"']", "", source_in("src"))  # joins a message's lines
    assert {x for x in quoted if x not in source} == {"Failed to find C compiler"}  # Triton's


def test_generated_parts_are_current(monkeypatch):
    require_module("triton")
    monkeypatch.syspath_prepend(ROOT / "tests")
    for path, text in runpy.run_path(str(ROOT / "docs/generate.py"))["generated"]().items():
        assert path.read_text("utf-8") == text, "run `python docs/generate.py`"


def test_the_manual_and_the_signatures_list_the_same_options():
    table = (ROOT / "docs" / "api.md").read_text().partition("| option |")[2].partition("\n\n")[0]
    names = {*Options.__annotations__, "return_lse"}
    assert set(re.findall(r"^\| `(\w+)", table, re.MULTILINE)) == names
    assert set(inspect.signature(heedful.attention).parameters) == names | set("qkv")
