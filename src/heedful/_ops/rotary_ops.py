"""The way from a rotation to a plan: through an operator if it is watched, or directly."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from heedful import _dispatch
from heedful._backends import triton
from heedful._backends.triton import rotary as kernel
from heedful._ops.library import TAGS, is_watched, library
from heedful._runtime.gpu import is_interpreted
from heedful._spec import rotary as formula
from heedful._spec.call import Tensors, Variant
from heedful._spec.problem import Problem
from heedful._spec.rotary import Rotation

library.define(
    "rotate(Tensor x, Tensor cos, Tensor sin, Tensor firsts, int step, bool interleaved, "
    "str? backend) -> Tensor",
    tags=TAGS,
)


def rotate(rotation: Rotation) -> Tensor:
    # A compiler fuses the formula itself, and a standalone package could not call the operator.
    if torch.compiler.is_compiling() or _dispatch.signature_of(rotation[:4]) is None:
        return formula.rotate(rotation)
    run = torch.ops.heedful.rotate.default if is_watched() else _rotate
    rotated: Tensor = run(*rotation, _dispatch.forced.backend)
    return rotated


def plan(rotation: Rotation, backend: str | None) -> Callable[[Rotation], Tensor]:
    x, cos, sin = rotation[:3]
    batch, heads, tokens, dim = x.shape
    problem = Problem(Tensors(x, x, x), Variant(), batch, heads, heads, tokens, tokens, dim, dim)
    readable = x.numel() > 0 and all(t.numel() > 0 and t.stride(1) == 1 for t in (cos, sin))
    if not readable or backend not in (None, "hopper", "triton") or triton.why_not(problem):
        return formula.rotate
    if backend is None and is_interpreted(problem):
        return formula.rotate
    return kernel.plan(problem, rotation)


def _rotate(*arguments: Any) -> Tensor:
    rotation = Rotation(*arguments[:-1])
    key = (Rotation, *arguments[4:], *_dispatch.plain_signature(rotation[:4]))
    known = _dispatch.find_plan(key)
    run = known or plan(rotation, arguments[-1])
    rotated: Tensor = run(rotation)
    if known is None:
        _dispatch.keep_plan(key, run)
    return rotated


library.impl("rotate", _rotate, "CompositeExplicitAutograd")
torch.library.register_fake("heedful::rotate", lambda x, *_: torch.empty_like(x), lib=library)
