"""Timing a real call beside PyTorch's attention on the same tensors."""

import functools
import math
import time
from collections.abc import Callable

import torch
from torch import Tensor

from heedful._program.watching.samples import Call
from heedful._spec import torch_private as private
from heedful._spec.masks import cast_mask

ROUNDS = 5
SECONDS = 0.2  # after which no further round starts
MASK_ENTRIES = 2**28
CPU_SCORES = 2**28  # that PyTorch may hold at once; a CPU has no error to catch when it runs out


def speedup(call: Call, ours: Callable[[], object]) -> float | None:
    """PyTorch's time over ours, or None if it has no such call."""
    try:
        if (theirs := _counterpart(call)) is None:
            return None
        return _best_time(theirs, call.out) / _best_time(ours, call.out)
    except RuntimeError:  # it lacks the memory, or the program has ruled out the kernel
        return None


def _counterpart(call: Call) -> Callable[[], Tensor] | None:
    (q, k, v, mask, *others), variant = call.tensors, call.variant
    unusual = variant.shared_prefix, variant.softcap, variant.mods, call.cache, *others
    if variant.dropout > 0 or any(x is not None for x in unusual):
        return None
    q_len, k_len = q.shape[2], k.shape[2]
    offset = 0 if variant.top_left else k_len - q_len
    left, right = variant.left, variant.right
    if right is not None and right + offset >= k_len - 1:
        right = None
    if mask is not None and mask.is_floating_point():
        mask = cast_mask(mask, q.dtype)
    causal = mask is None and left is None and right is not None and right + offset == 0
    if not causal and (left is not None or right is not None):
        if q_len * k_len * (1 if mask is None else mask.shape[:-2].numel()) > MASK_ENTRIES:
            return None
        band = torch.ones(q_len, k_len, dtype=torch.bool, device=q.device)
        band = band if left is None else band.triu(offset - left)
        band = band if right is None else band.tril(offset + right)
        if mask is None or mask.dtype == torch.bool:
            mask = band if mask is None else mask & band
        else:
            mask = mask.where(band, -math.inf)
    arguments = *(x if x is None else x.detach() for x in (q, k, v, mask)), 0.0, causal
    options = {"scale": variant.scale, "enable_gqa": q.shape[1] != k.shape[1]}
    if q.is_cpu and q.shape[:3].numel() * k_len > CPU_SCORES and q.shape[3] != v.shape[3]:
        return None
    return functools.partial(private.pytorchs_sdpa, *arguments, **options)


def _best_time(run: Callable[[], object], x: Tensor) -> float:
    def once() -> float:
        start = time.perf_counter()
        run()
        if x.is_cuda:
            torch.cuda.synchronize(x.device)
        return time.perf_counter() - start

    once()
    times = [once()]
    while len(times) < ROUNDS and sum(times) < SECONDS:
        times.append(once())
    return min(times)
