"""Write the pages' generated parts: support.md from the back ends, and the README's chart."""

import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from html import escape
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from heedful import KVCache
from heedful._backends import vulkan
from heedful._dispatch.choice import BACKENDS
from heedful._mods.tape import trace
from heedful._runtime import gpu
from heedful._spec.options import parse_variant, split_options
from heedful._spec.problem import Problem, check_call

DOCS = Path(__file__).parent
sys.path.insert(0, str(DOCS.parent / "tests"))

from compile_offline import GPUS  # noqa: E402

SUPPORT_HEAD = """# Support

These tables show which calls each [back end](backends.md) accepts, and `heedful.explain` gives the
reason for a refusal. `python docs/generate.py` writes them by asking the back ends, so a "yes" does
not mean that the call [has run](backends.md#what-has-run-where) on that GPU.

## By call

Calls are in float16 with head dim 64, unless the row says otherwise. `hopper` and `triton` answer
for an H100, and the others for the CPU.
"""
# Each bar of the chart: its label, then the section, table and column of performance.md.
BARS = [
    ("prefill, against cuDNN", "Prefill", 0, "against cuDNN"),
    ("backward, against cuDNN", "Backward", 0, "against cuDNN"),
    ("decode, against cuDNN", "Decode", 0, "against cuDNN"),
    ("decode from int8, against cuDNN in bfloat16", "Decode", 0, "int8"),
    ("decode from int4, against cuDNN in bfloat16", "Decode", 0, "int4"),
    ("variants, against FlexAttention", "Variants", 0, "against FlexAttention"),
    ("their backward, against FlexAttention", "Backward", 1, "against FlexAttention"),
]
TITLE = "Speed-up on an H200. Bars are geometric means, and dots are single cases."
LEFT, UNIT, TOP, PITCH = 310, 130, 44, 30  # pixels


def call(dim: int = 64, dtype: Any = torch.float16, **options: Any) -> Problem:
    x = torch.zeros(1, 2, 32, dim, dtype=dtype, requires_grad=options.pop("gradients", False))
    if options.pop("strided", False):
        x = x.mT.contiguous().mT
    tensors, settings = split_options(x, x, x, **options)
    return check_call(tensors, parse_variant(*settings))


def cached(**form: Any) -> Problem:
    cache = KVCache(1, 2, 32, 64, dtype=torch.float16, **form)
    held = cache._calls.contents
    tensors, settings = split_options(torch.zeros(1, 2, 1, 64).half(), held.k, held.v)
    return cache._calls.problem_of(tensors, parse_variant(*settings))


def calls() -> dict[str, Problem]:
    options = {
        "mask": torch.zeros(32, 32), "causal": True, "window": (8, 0), "prefix": 2,
        "documents": torch.zeros(1, 32).long(), "alibi": torch.ones(2), "softcap": 5.0,
        "sinks": torch.ones(2), "return_lse": True,
    }  # fmt: skip
    dtypes = torch.float16, torch.bfloat16, torch.float32, torch.float64
    return {
        **{str(x).removeprefix("torch."): call(dtype=x) for x in dtypes},
        **{f"head dim {x}": call(x) for x in (5, 256, 512, 1024)},
        "a strided head dim": call(strided=True),
        "a dense mask and every option but dropout": call(**options),
        "dropout": call(dropout=0.1),
        "8-bit attention": call(precision="int8"),
        "your own functions": call(mods=trace(lambda score, *_: 2 * score, None, torch.ones(1))),
        "`indices`": call(indices=torch.zeros(1, 1, 32, 4).int()),
        "`invariant`": call(invariant=True),
        "gradients": call(gradients=True),
        "forward-mode derivatives": replace(call(), needs_formula=True),
        **{f"a cache in {x}": cached(quant=x) for x in ("fp8", "int8", "int4")},
        "a paged cache, in PyTorch's memory": cached(page_size=16),
        "a latent cache": cached(latent=True, value_dim=48),
    }


def answer(backend: str, target: str, problem: Problem) -> str:
    with (
        mock.patch.object(gpu, "describe", lambda device: GPUS[target]),
        mock.patch.object(gpu, "has_triton", lambda: True),
        mock.patch.object(vulkan, "_check_adapter"),
    ):
        return "no" if BACKENDS[backend].why_not(problem) else "yes"


def table(header: list[str], rows: list[list[str]]) -> str:
    """Rows that have the same answers are joined into one."""
    names: dict[tuple[str, ...], list[str]] = {}
    for name, *answers in rows:
        names.setdefault(tuple(answers), []).append(name)
    joined = [["; ".join(alike), *answers] for answers, alike in names.items()]
    return "".join(f"| {' | '.join(x)} |\n" for x in (header, ["---"] * len(header), *joined))


def support_page() -> str:
    by_call = table(
        ["call", *(f"`{x}`" for x in BACKENDS)],
        [
            [name, *(answer(x, "sm90", problem) for x in BACKENDS)]
            for name, problem in calls().items()
        ],
    )
    asked = {
        "`hopper`": ("hopper", call()),
        "`triton`": ("triton", call()),
        "`triton`, bfloat16": ("triton", call(dtype=torch.bfloat16)),
        "`triton`, float32 gradients at head dim 512": (
            "triton", call(512, torch.float32, gradients=True),
        ),
    }  # fmt: skip
    by_gpu = table(
        ["GPU", *asked],
        [[x, *(answer(name, x, problem) for name, problem in asked.values())] for x in GPUS],
    )
    return f"{SUPPORT_HEAD}\n{by_call}\n## By GPU\n\n{by_gpu}"


def figures(section: str, place: int, column: str) -> list[float]:
    """Each case's figure, and last their geometric mean."""
    page = (DOCS / "performance.md").read_text("utf-8")
    text = page.split(f"\n## {section}\n")[1].split("\n## ")[0]
    lines = re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE)[place].splitlines()
    header, _, *rows = ([cell.strip(" *") for cell in x.split("|")] for x in lines)
    return [float(row[header.index(column)]) for row in rows]


def chart_parts() -> Iterator[str]:
    bottom = TOP + PITCH * len(BARS)
    yield (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="760" height="{bottom + 28}" '
        'font-family="sans-serif" font-size="14" fill="#1f2328">'
    )
    yield '<rect width="100%" height="100%" fill="#fff"/>'
    yield f'<text x="12" y="24">{TITLE}</text>'
    for place, (label, *source) in enumerate(BARS):
        *cases, mean = figures(*source)
        y = TOP + PITCH * place + PITCH // 2
        yield f'<text x="{LEFT - 10}" y="{y + 5}" text-anchor="end">{escape(label)}</text>'
        yield f'<rect x="{LEFT}" y="{y - 10}" width="{mean * UNIT:.0f}" height="20" fill="#9cf"/>'
        yield f'<text x="{LEFT + 6}" y="{y + 5}" font-weight="bold">{mean:.2f}</text>'
        for x in cases:
            yield f'<circle cx="{LEFT + x * UNIT:.0f}" cy="{y}" r="3" fill="#0b3d75" opacity=".7"/>'
    for times in (1, 2, 3):
        x, colour = LEFT + times * UNIT, "#1f2328" if times == 1 else "#c8ced4"
        yield f'<path d="M{x} {TOP}V{bottom}" stroke="{colour}" stroke-dasharray="3 3"/>'
        yield f'<text x="{x}" y="{bottom + 18}" text-anchor="middle">{times}&#215;</text>'
    yield "</svg>\n"


def generated() -> dict[Path, str]:
    return {DOCS / "support.md": support_page(), DOCS / "speed.svg": "\n".join(chart_parts())}


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text, "utf-8")
