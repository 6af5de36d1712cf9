"""Back end `hopper`: Gluon kernels for compute capability 9.0."""

import functools
import importlib

from heedful._backends import triton
from heedful._backends.hopper import blocks, cached, eight_bit, forward, routes
from heedful._backends.hopper.forward import DTYPES
from heedful._backends.hopper.routes import kernel_for, plan, plan_backward, plan_training
from heedful._backends.triton import plan_append, plan_step
from heedful._runtime.descriptors import VECTOR, is_describable
from heedful._runtime.gpu import gpu_of, why_no_kernel
from heedful._spec.problem import Problem

__all__ = [
    "kernel_for",
    "plan",
    "plan_append",
    "plan_backward",
    "plan_step",
    "plan_training",
    "why_not",
]

MAX_DIM = 256


def why_not(problem: Problem) -> str | None:
    if reason := why_no_kernel(problem):
        return reason
    gpu = gpu_of(problem)
    if gpu.vendor != "nvidia" or gpu.capability != (9, 0):
        return "needs an NVIDIA GPU of compute capability 9.0"
    if routes.is_latent(problem) or blocks.suits(problem):
        return triton.why_not(problem) or _why_no_gluon()
    return _why_not_options(problem) or _why_not_tensors(problem) or _why_no_gluon()


def _why_not_options(problem: Problem) -> str | None:
    if not problem.rare_options:
        return None
    if problem.variant.precision is not None:
        return eight_bit.why_not(problem)
    if problem.cache or routes.takes_functions(problem) or routes.is_invariant(problem):
        return triton.why_not(problem)  # whose kernel serves what ours leave
    return f"takes no {problem.rare_options[0]}"


def _why_not_tensors(problem: Problem) -> str | None:
    if problem.dtype not in DTYPES:
        return f"takes float16 and bfloat16, not {problem.dtype}"
    most = forward.MOST_DIM if routes.takes_wide_heads(problem) else MAX_DIM
    if any(dim > most or dim % VECTOR for dim in (problem.dim, problem.v_dim)):
        return f"takes head dims that are multiples of {VECTOR}, up to {most}"
    if problem.is_empty:
        return None
    for name, x in zip("qkv", problem.tensors.qkv, strict=True):
        if problem.cache is None and not is_describable(x):
            return f"needs contiguous rows that start at multiples of 16 bytes, which {name} lacks"
    if problem.cache and routes.is_invariant(problem) and not cached.suits(problem):
        return "needs a cache of contiguous rows for invariant=True"
    return None


@functools.cache
def _why_no_gluon() -> str | None:
    try:
        importlib.import_module("triton.experimental.gluon.nvidia.hopper")
        # It imports the names that differ between releases. The others would delay a first call.
        importlib.import_module("heedful._backends.hopper.kernels.forward")
    except (ImportError, AttributeError) as error:  # Gluon is experimental, and its names change
        return f"cannot import Gluon from this Triton ({error})"
    return None
