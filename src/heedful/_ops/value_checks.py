"""Checks that read tensors: made on the CPU, where that is free, or under HEEDFUL_DEBUG."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from heedful._spec.options import Tensors, Variant
from heedful._spec.problem import DEBUG, check_boundaries


def is_readable(x: Tensor) -> bool:
    """Whether reading the values is possible, and either free or asked for."""
    if type(x) is not Tensor:
        return False
    return x.is_cpu or (DEBUG and x.is_cuda and not torch.cuda.is_current_stream_capturing())


def with_checks(plan: Callable[..., Any], tensors: Tensors, variant: Variant) -> Callable[..., Any]:
    """For a forward plan of a call like this one."""
    if DEBUG or (tensors.cu_seqlens_q is not None and tensors.q.is_cpu):
        return functools.partial(_run_with_checks, plan, variant)
    return plan


def check_readable_boundaries(tensors: Tensors, variant: Variant) -> None:
    if tensors.cu_seqlens_q is not None and is_readable(tensors.cu_seqlens_q):
        check_boundaries(tensors, variant)


def check_for_nan(out: Tensor, tensors: Tensors, unread: tuple[str, ...] = ()) -> None:
    if DEBUG and is_readable(out) and out.isnan().any():
        named = ((name, x) for name, x in tensors._asdict().items() if name not in unread)
        sources = [name for name, x in named if x is not None and x.isnan().any()]
        raise FloatingPointError(f"the output holds NaN; inputs that do: {sources or 'none'}")


def _run_with_checks(
    plan: Callable[..., Any], variant: Variant, tensors: Tensors, *others: Any
) -> Any:
    check_readable_boundaries(tensors, variant)
    results = plan(tensors, *others)
    check_for_nan(results[0], tensors)
    return results
