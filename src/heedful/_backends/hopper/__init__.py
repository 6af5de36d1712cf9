"""Back end `hopper`: Gluon kernels for compute capability 9.0."""

import functools
import importlib

from heedful._backends import triton
from heedful._backends.base import Plan, TrainingPlan
from heedful._backends.common import split_k
from heedful._backends.hopper import decode, eight_bit, forward
from heedful._backends.hopper.backward import plan as plan_backward
from heedful._backends.hopper.forward import DTYPES
from heedful._backends.triton import dense_copy, plan_append, plan_step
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
    if problem.variant.precision is not None:
        if reason := eight_bit.why_not(problem):
            return reason
    elif problem.rare_options and problem.cache is None:
        return f"takes no {problem.rare_options[0]}"
    elif problem.rare_options and (reason := triton.why_not(problem)):  # whose kernel serves those
        return reason
    if problem.dtype not in DTYPES:
        return f"takes float16 and bfloat16, not {problem.dtype}"
    if any(dim > MAX_DIM or dim % VECTOR for dim in (problem.dim, problem.v_dim)):
        return f"takes head dims that are multiples of {VECTOR}, up to {MAX_DIM}"
    for name, x in zip("qkv", problem.tensors.qkv, strict=True):
        if problem.cache is None and not problem.is_empty and not is_describable(x):
            return f"needs contiguous rows that start at multiples of 16 bytes, which {name} lacks"
    return _why_no_gluon()


@functools.cache
def _why_no_gluon() -> str | None:
    try:
        importlib.import_module("triton.experimental.gluon.nvidia.hopper")
        for name in ("forward", "backward", "decode", "eight_bit"):
            importlib.import_module(f"heedful._backends.hopper.kernels.{name}")
    except (ImportError, AttributeError) as error:  # Gluon is experimental, and its names change
        return f"cannot import Gluon from this Triton ({error})"
    return None


def kernel_for(problem: Problem) -> str:
    if problem.variant.precision is not None:
        return "hopper_eight_bit"
    if problem.rare_options:
        return triton.kernel_for(problem)
    is_long = not split_k.suits(problem) or forward.suits_cache(problem)
    if problem.trains or is_long or forward.suits_copy(problem):
        return "hopper_forward"
    return "portable_decode" if decode.space_for(problem) is None else "hopper_decode"


def plan(problem: Problem) -> Plan:
    if problem.variant.precision is not None:
        return eight_bit.plan(problem)
    if problem.rare_options:
        return triton.plan(problem)
    if not split_k.suits(problem) or forward.suits_cache(problem):
        return forward.plan(problem)
    if forward.suits_copy(problem):
        return dense_copy.plan(problem, forward.plan)
    space = decode.space_for(problem)
    return triton.plan(problem) if space is None else split_k.plan(problem, space, decode.kernel())


def plan_training(problem: Problem) -> TrainingPlan:
    return forward.plan(problem, training=True)
