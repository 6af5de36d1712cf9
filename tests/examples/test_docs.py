"""The docs' examples run, their links lead somewhere, and their generated parts are current."""

import inspect
import re
import runpy
from pathlib import Path

import pytest
import torch
from conftest import download, require_module

import heedful
from heedful._spec.options import Options

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def examples_of(page):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert examples
    return examples


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/api.md",
        "docs/cache.md",
        "docs/compat.md",
        "docs/eight-bit.md",
        "docs/export.md",
        "docs/getting-started.md",
        "docs/latent.md",
        "docs/programs.md",
        "docs/rules.md",
        "docs/serving.md",
        "docs/training.md",
    ],
)
def test_examples_give_finite_outputs(page):
    for example in examples_of(page):
        names = {}
        exec(example, names)
        assert names["out"].isfinite().all()


def test_a_video_model_runs():
    require_module("diffusers")
    test_examples_give_finite_outputs("docs/diffusers.md")


def test_a_model_generates_and_is_tuned(cache_folder):
    download("HuggingFaceTB/SmolLM2-135M-Instruct")
    names = {"heedful": heedful, **dict(zip("qkv", torch.randn(3, 1, 2, 9, 64), strict=True))}
    for example in (*examples_of("docs/transformers.md"), *examples_of("docs/tuning.md")):
        exec(example, names)
    assert names["tokens"].shape[1] > names["prompt"].input_ids.shape[1]
    assert names["out"].isfinite().all()


@pytest.mark.parametrize("page", PAGES, ids=lambda x: x.name)
def test_links_lead_to_files_and_headings(page):
    for path, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in titles]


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
