"""Checks that read tensors: made on the CPU, where that is free, or under HEEDFUL_DEBUG."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from heedful._cache.store import check_values, real_queries
from heedful._spec.boundaries import by_token
from heedful._spec.indices import check_chosen
from heedful._spec.kv_source import Reading, Store
from heedful._spec.options import Tensors, Variant
from heedful._spec.problem import DEBUG, check_boundaries


def is_readable(x: Tensor) -> bool:
    """Whether reading the values is possible, and either free or asked for."""
    if type(x) is not Tensor:
        return False
    return x.is_cpu or (DEBUG and x.is_cuda and not torch.cuda.is_current_stream_capturing())


def with_checks(plan: Callable[..., Any], tensors: Tensors, variant: Variant) -> Callable[..., Any]:
    """For a forward plan of a call like this one."""
    has_numbers = tensors.cu_seqlens_q is not None or tensors.indices is not None
    if DEBUG or (has_numbers and tensors.q.is_cpu):
        return functools.partial(_run_with_checks, plan, variant)
    return plan


def check_readable_numbers(tensors: Tensors, variant: Variant) -> None:
    if tensors.cu_seqlens_q is not None and is_readable(tensors.cu_seqlens_q):
        check_boundaries(tensors, variant)
    if (indices := tensors.indices) is None or not is_readable(indices):
        return
    if tensors.cu_seqlens_q is None or tensors.cu_seqlens_k is None:
        check_chosen(indices, variant.index_block, tensors.k.shape[2])
        return
    rows, lengths = tensors.cu_seqlens_q.contiguous(), tensors.cu_seqlens_k.diff()
    k_lens = by_token(rows, lengths, len(indices), -1)[:, None, None]
    check_chosen(indices, variant.index_block, k_lens, k_lens >= 0)


def check_readable_cache(
    tensors: Tensors, variant: Variant, store: Store, reading: Reading
) -> None:
    if not is_readable(tensors.k):
        return
    check_values(tensors.k, store, reading, 0)
    if tensors.indices is not None:
        k_lens, is_real = (x[:, None, :, None] for x in real_queries(tensors.q, store, reading))
        check_chosen(tensors.indices, variant.index_block, k_lens, is_real)


def check_for_nan(out: Tensor, tensors: Tensors, unread: tuple[str, ...] = ()) -> None:
    if DEBUG and is_readable(out) and out.isnan().any():
        named = ((name, x) for name, x in tensors._asdict().items() if name not in unread)
        sources = [name for name, x in named if x is not None and x.isnan().any()]
        raise FloatingPointError(f"the output holds NaN; inputs that do: {sources or 'none'}")


def _run_with_checks(
    plan: Callable[..., Any], variant: Variant, tensors: Tensors, *others: Any
) -> Any:
    check_readable_numbers(tensors, variant)
    results = plan(tensors, *others)
    check_for_nan(results[0], tensors)
    return results
