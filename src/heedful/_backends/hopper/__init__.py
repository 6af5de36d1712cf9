"""Back end `hopper`: Gluon kernels for compute capability 9.0."""

import functools
import importlib

from heedful._backends import triton
from heedful._backends.base import Plan, TrainingPlan
from heedful._backends.common import split_k
from heedful._backends.hopper import cached, decode, forward
from heedful._backends.hopper.backward import plan as plan_backward
from heedful._backends.hopper.forward import DTYPES
from heedful._backends.triton import as_cache, dense_copy, plan_append, plan_step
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
    is_served = problem.cache is not None or _takes_functions(problem) or _is_invariant(problem)
    if problem.rare_options and not is_served:
        return f"takes no {problem.rare_options[0]}"
    if problem.rare_options and (reason := triton.why_not(problem)):  # whose kernel serves those
        return reason
    if problem.dtype not in DTYPES:
        return f"takes float16 and bfloat16, not {problem.dtype}"
    most = forward.MOST_DIM if _suits_wide(problem) and not _is_invariant(problem) else MAX_DIM
    if any(dim > most or dim % VECTOR for dim in (problem.dim, problem.v_dim)):
        return f"takes head dims that are multiples of {VECTOR}, up to {most}"
    for name, x in zip("qkv", problem.tensors.qkv, strict=True):
        if problem.cache is None and not problem.is_empty and not is_describable(x):
            return f"needs contiguous rows that start at multiples of 16 bytes, which {name} lacks"
    if _is_invariant(problem) and problem.cache and not (problem.is_empty or cached.suits(problem)):
        return "needs a cache of contiguous rows for invariant=True"
    return _why_no_gluon()


def _is_long(problem: Problem) -> bool:
    return problem.trains or problem.request is not None or not split_k.suits(problem)


def _takes_functions(problem: Problem) -> bool:
    return len(problem.rare_options) == 1 and _is_long(problem) and forward.suits_functions(problem)


def _suits_wide(problem: Problem) -> bool:
    return _is_long(problem) and forward.suits_wide(problem) and not as_cache.is_latent(problem)


@functools.cache
def _why_no_gluon() -> str | None:
    try:
        importlib.import_module("triton.experimental.gluon.nvidia.hopper")
        for name in ("forward", "backward", "decode", "cached"):
            importlib.import_module(f"heedful._backends.hopper.kernels.{name}")
    except (ImportError, AttributeError) as error:  # Gluon is experimental, and its names change
        return f"cannot import Gluon from this Triton ({error})"
    return None


def kernel_for(problem: Problem) -> str:
    if _is_invariant(problem):
        return "hopper_cached"
    if problem.trains or _suits_forward(problem) or _suits_copy(problem):
        return forward.kernel_for(problem)
    if cached.suits(problem):
        return "hopper_cached"
    return "portable_decode" if decode.space_for(problem) is None else "hopper_decode"


def plan(problem: Problem) -> Plan:
    if _is_invariant(problem) and problem.cache is None:
        return as_cache.plan(problem, cached.plan)
    if _suits_forward(problem):
        return forward.plan(problem)
    if _suits_copy(problem):
        return dense_copy.plan(problem, forward.plan)
    if cached.suits(problem):
        return cached.plan(problem)
    space = decode.space_for(problem)
    return triton.plan(problem) if space is None else split_k.plan(problem, space, decode.kernel())


def _is_invariant(problem: Problem) -> bool:
    """One kernel must serve all such calls, with a cache or without."""
    return problem.variant.invariant and set(problem.rare_options) <= cached.OPTIONS


def _suits_forward(problem: Problem) -> bool:
    is_long = not split_k.suits(problem) or forward.suits_cache(problem)
    return is_long and (not problem.rare_options or _takes_functions(problem))


def _suits_copy(problem: Problem) -> bool:
    is_read_in_place = cached.can_serve(problem) and cached.suits_tma(problem)
    return not (problem.rare_options or is_read_in_place) and forward.suits_copy(problem)


def plan_training(problem: Problem) -> TrainingPlan:
    if _is_invariant(problem):
        return as_cache.plan_training(problem, cached.plan)
    return forward.plan(problem, training=True)
