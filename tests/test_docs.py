"""The examples in the docs run."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/api.md",
        "docs/cache.md",
        "docs/compat.md",
        "docs/export.md",
        "docs/training.md",
    ],
)
def test_examples_give_finite_outputs(page):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert examples
    for example in examples:
        names = {}
        exec(example, names)
        assert names["out"].isfinite().all()
