"""The way from a rotation to a plan: through an operator if it is watched, or directly."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from heedful._backends import triton
from heedful._backends.triton import rotary as kernel
from heedful._dispatch import plans
from heedful._dispatch.scope import forced
from heedful._ops.library import define, is_watched, schema_of, unflatten
from heedful._runtime.gpu import is_interpreted
from heedful._spec import rotary as formula
from heedful._spec.options import Tensors, Variant
from heedful._spec.problem import Problem, needs_gradients
from heedful._spec.rotary import Rotation


def rotate(rotation: Rotation) -> Tensor:
    # A compiler fuses the formula itself, and a standalone package could not call the operator.
    tensors = rotation.x, rotation.cos, rotation.sin, rotation.firsts
    if torch.compiler.is_compiling() or needs_gradients(tensors) or not plans.signature_of(tensors):
        return formula.rotate(rotation)
    rotated: Tensor = (_ROTATE if is_watched() else _rotate)(*rotation, forced.backend)
    return rotated


def plan(_: plans.Keep, rotation: Rotation, backend: str | None) -> Callable[[Rotation], Tensor]:
    x, cos, sin = rotation.x, rotation.cos, rotation.sin
    batch, heads, tokens, dim = x.shape
    problem = Problem(Tensors(x, x, x), Variant(), batch, heads, heads, tokens, tokens, dim, dim)
    readable = x.numel() > 0 and all(t.numel() > 0 and t.stride(1) == 1 for t in (cos, sin))
    if not readable or backend not in (None, "hopper", "triton") or triton.why_not(problem):
        return formula.rotate
    if backend is None and is_interpreted(problem):
        return formula.rotate
    return kernel.plan(problem, rotation)


def _rotate(*arguments: Any) -> Any:
    rotation, backend = unflatten(arguments, Rotation)
    *tensors, step, interleaved = rotation
    return plans.require(plan, (step, interleaved, backend), tensors, rotation, backend)(rotation)


_ROTATE = define(
    f"rotate({schema_of(Rotation)}, str? backend) -> Tensor",
    _rotate,
    lambda x, *_: torch.empty_like(x),
)
