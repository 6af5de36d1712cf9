"""Back end `triton`: portable kernels for NVIDIA and AMD GPUs."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from heedful._backends import Plan, Result, split_k
from heedful._backends.gpu import gpu_of, why_no_kernel
from heedful._backends.launcher import DoesNotFitError
from heedful._backends.triton import decode, forward
from heedful._backends.triton.append import plan as plan_append
from heedful._backends.triton.forward import DTYPES, allows_tf32
from heedful._core.problem import Problem

__all__ = ["allows_tf32", "plan", "plan_append", "why_not"]

MAX_DIM = 512


def why_not(problem: Problem) -> str | None:
    if reason := why_no_kernel(problem):
        return reason
    gpu = gpu_of(problem)
    if problem.dtype not in DTYPES:
        return f"takes float16, bfloat16 and float32, not {problem.dtype}"
    if max(problem.dim, problem.v_dim) > MAX_DIM:
        return f"takes head dims up to {MAX_DIM}"
    if gpu.vendor == "nvidia" and gpu.capability < (7, 5):
        return "needs compute capability 7.5 or later"
    if problem.dtype == torch.bfloat16 and gpu.vendor == "nvidia" and gpu.capability < (8, 0):
        return "needs compute capability 8.0 or later for bfloat16"
    if problem.dtype == torch.bfloat16 and gpu.vendor == "interpreter":
        return "runs in Triton's interpreter, whose bfloat16 products are wrong"
    return None


def plan(problem: Problem) -> Plan:
    if split_k.suits(problem):
        return _first_that_fits(decode.plan_with, problem, decode.shapes(problem))
    return _first_that_fits(forward.plan_with, problem, forward.configs(problem))


def _first_that_fits(plan_with: Callable[..., Plan], problem: Problem, configs: list[Any]) -> Plan:
    """Only the compiler knows what fits in shared memory, so the first call may step down."""
    untried = [functools.partial(plan_with, problem, config) for config in configs]
    current = untried.pop(0)()

    def run(*call: Any) -> Result:
        nonlocal current
        while untried:
            try:
                result = current(*call)
            except DoesNotFitError:
                current = untried.pop(0)()
            else:
                untried.clear()  # they hold the problem's tensors
                return result
        return current(*call)

    return run
