"""Back end `triton`: portable kernels for NVIDIA and AMD GPUs."""

import torch

from heedful._backends.base import BackwardPlan, Plan, TrainingPlan
from heedful._backends.common import device_functions, split_k
from heedful._backends.common.passes import separate_passes, width_of
from heedful._backends.triton import (
    as_cache,
    backward,
    by_blocks,
    by_products,
    by_tokens,
    decode,
    dense_copy,
    eight_bit,
    forward,
    passes,
)
from heedful._backends.triton.append import plan as plan_append
from heedful._backends.triton.decode import MAX_DIM
from heedful._backends.triton.operands import DTYPES
from heedful._backends.triton.steps import plan as plan_step
from heedful._runtime.gpu import allows_tf32, gpu_of, why_no_kernel
from heedful._spec.gradients import Request, Results
from heedful._spec.problem import Problem

__all__ = [
    "allows_tf32",
    "kernel_for",
    "plan",
    "plan_append",
    "plan_backward",
    "plan_step",
    "plan_training",
    "why_not",
]


def why_not(problem: Problem) -> str | None:
    if reason := why_no_kernel(problem) or device_functions.why_not(problem):
        return reason
    if problem.variant.precision is not None and (reason := eight_bit.why_not(problem)):
        return reason
    gpu = gpu_of(problem)
    if problem.dtype not in DTYPES:
        return f"takes float16, bfloat16 and float32, not {problem.dtype}"
    if reason := _why_too_wide(problem):
        return reason
    if (
        problem.cache is None
        and by_tokens.suits(problem)
        and (reason := by_tokens.why_not(problem, by_products.suits(problem)))
    ):
        return reason
    if gpu.vendor == "nvidia" and gpu.capability < (7, 5):
        return "needs compute capability 7.5 or later"
    if problem.dtype == torch.bfloat16 and gpu.vendor == "nvidia" and gpu.capability < (8, 0):
        return "needs compute capability 8.0 or later for bfloat16"
    if gpu.vendor == "nvidia" and gpu.shared_bytes <= 2**16 and _trains_on_wide_rows(problem):
        return "lacks the shared memory for float32 gradients past head dim 256"
    if problem.dtype == torch.bfloat16 and gpu.vendor == "interpreter":
        return "runs in Triton's interpreter, whose bfloat16 products are wrong"
    return None


def _why_too_wide(problem: Problem) -> str | None:
    in_two_parts = as_cache.is_latent(problem) or problem.request is not None
    if max(problem.v_dim, problem.dim - problem.v_dim * in_two_parts) > MAX_DIM:
        return f"takes head dims up to {MAX_DIM}, or as much again if v is the front of k"
    return None


def _trains_on_wide_rows(problem: Problem) -> bool:
    is_wide = problem.dtype == torch.float32 and width_of(problem) > 256
    return is_wide and any(x.requires_grad for x in problem.tensors.qkv)


def kernel_for(problem: Problem) -> str:
    if as_cache.suits(problem, problem.trains):
        return "portable_decode"
    return "portable_forward" if problem.trains or not _splits_keys(problem) else "portable_decode"


def plan(problem: Problem) -> Plan:
    if as_cache.suits(problem):
        return as_cache.plan(problem)
    if any(name for name, _ in problem.reading.sides) and dense_copy.suits(problem):
        return dense_copy.plan(problem, decode.plan)
    return decode.plan(problem) if _splits_keys(problem) else forward.plan(problem)


def _splits_keys(problem: Problem) -> bool:
    return problem.variant.precision is None and split_k.suits(problem)


def plan_training(problem: Problem) -> TrainingPlan:
    if as_cache.suits(problem, training=True):
        return as_cache.plan_training(problem)
    return forward.plan(problem, training=True)


def plan_backward(problem: Problem, results: Results, request: Request) -> BackwardPlan:
    if by_blocks.suits(problem):
        return by_blocks.plan(problem, results, request)
    if by_products.suits(problem):
        return by_products.plan(problem, results, request)
    if by_tokens.suits(problem):
        return by_tokens.plan(problem, results, request)
    kinds = separate_passes(request.wanted, width_of(problem))
    return backward.plan(problem, results, request, kinds, passes.plan)
