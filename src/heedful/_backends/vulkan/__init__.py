"""Back end `vulkan`: WGSL shaders through wgpu, for CPU tensors and for caches on the device."""

from typing import NoReturn

import torch

from heedful._backends.base import Plan
from heedful._backends.torch import plan_append, plan_step  # for a cache in CPU tensors
from heedful._backends.vulkan import configs
from heedful._backends.vulkan.adapters import chosen, current_adapter, find_adapters
from heedful._backends.vulkan.attention import why_not_numbers
from heedful._backends.vulkan.calls import Call
from heedful._backends.vulkan.device import open_device
from heedful._backends.vulkan.rows import name_of, own_layout
from heedful._backends.vulkan.shaders import DTYPES
from heedful._backends.vulkan.slabs import check_head
from heedful._runtime.gpu import MAX_LENGTH
from heedful._spec.errors import UnsupportedError
from heedful._spec.problem import Problem, needs_gradients

__all__ = [
    "find_adapters",
    "kernel_for",
    "plan",
    "plan_append",
    "plan_backward",
    "plan_step",
    "plan_training",
    "why_not",
]

MAX_DIM = 512
PREFIX = "back end vulkan "
INFERENCE_ONLY = "is for inference only, and computes no gradients: use torch.no_grad()"


def why_not(problem: Problem) -> str | None:
    if problem.needs_formula or needs_gradients(problem.tensors):
        return INFERENCE_ONLY
    if problem.variant.dropout > 0:
        return "is for inference only, and has no dropout"
    for name in problem.rare_options:
        if name != "invariant":
            return f"takes no {name}"
    if problem.device.type != "cpu":
        return f"takes CPU tensors, and these are on {problem.device}"
    if reason := why_not_held(problem.dtype, max(problem.dim, problem.v_dim)):
        return reason
    if max(problem.q_len, problem.k_len) > MAX_LENGTH:
        return f"takes at most {MAX_LENGTH:,} tokens in a row"
    if reason := why_not_numbers(problem):
        return reason
    if problem.reading.keeps_parts:
        return "does not return the parts of a split"
    if problem.reading.k_format == "fp8-fnuz":
        return "does not read fp8 in the fnuz encoding"
    if not problem.resident:
        try:
            _check_adapter(problem)
        except UnsupportedError as refusal:
            return str(refusal).removeprefix(PREFIX)
    return None


def why_not_held(dtype: torch.dtype, dim: int) -> str | None:
    if name_of(dtype) not in DTYPES:
        return f"takes float16, bfloat16 and float32, not {dtype}"
    return f"takes head dims up to {MAX_DIM}" if dim > MAX_DIM else None


def _check_adapter(problem: Problem) -> None:
    """That there is one, and that it can hold a head's keys and values."""
    limits = open_device(current_adapter()).limits
    if not problem.is_empty and not problem.packed:
        for name, dim in problem.reading.sides:
            check_head(own_layout(chosen.storage, problem.dtype, dim, name), problem.k_len, limits)


def kernel_for(problem: Problem) -> str:
    rows = problem.heads // problem.kv_heads * problem.q_len
    return "vulkan_decode" if rows <= configs.MOST_DECODE_ROWS else "vulkan_prefill"


def plan(problem: Problem) -> Plan:
    return Call(problem)


def plan_training(*_: object) -> NoReturn:
    """Autograd plans with gradients switched off, where `why_not` cannot see the need for them."""
    raise UnsupportedError(PREFIX + INFERENCE_ONLY)


plan_backward = plan_training
