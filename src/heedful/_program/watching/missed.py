"""Recording the attention that does not reach us."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from heedful._program import listening, routing
from heedful._program.interception import Kernels
from heedful._program.watching import layers, log
from heedful._program.watching.served import where
from heedful._spec import torch_private as private

WRITTEN_OUT = "the program computes the softmax itself"
DIRECT = "PyTorch's kernel is called directly, as by code that was compiled without heedful"


def switch(on: bool) -> None:
    listening.state.listener = _count if on else None
    _kernels.switch(on)


def _count(reason: str, q: Tensor, k: Tensor | None, call: Callable[[], Any]) -> Any:
    if q.is_nested:
        return _count_as(reason, f"{where(q)} nested", {}, q, call)
    text, sizes = f"{where(q)} {list(q.shape)}", {}
    if k is not None and not k.is_nested and q.dim() == k.dim() == 4:
        text = f"{where(q)} B={{B}} H={q.shape[1]} Lq={{Lq}} Lk={{Lk}} D={q.shape[3]}"
        sizes = {"B": q.shape[0], "Lq": q.shape[2], "Lk": k.shape[2]}
    return _count_as(reason, text, sizes, q, call)


def _count_as(reason: str, text: str, sizes: log.Sizes, x: Tensor, call: Callable[[], Any]) -> Any:
    kind = log.kind_of(False, reason, text, sizes)
    return log.count(kind, sizes, layers.current().name, x.device, call)


def _is_news(x: Tensor) -> bool:
    if listening.thread.is_counted or not log.open_logs:
        return False
    return not (x.is_meta or routing.is_traced(x))


def _fused(operator: Any, keys: Any, *arguments: Any, **options: Any) -> Any:
    if not _is_news(arguments[0]):
        return private.pass_on(operator, keys, *arguments, **options)
    call = functools.partial(private.pass_on, operator, keys, *arguments, **options)
    return _count(DIRECT, arguments[0], arguments[1], call)


def _softmax(operator: Any, keys: Any, x: Tensor, dim: int, *others: Any) -> Any:
    """Routers and logits have three dimensions too, so those count only in an attention module."""
    call = functools.partial(private.pass_on, operator, keys, x, dim, *others)
    rank = x.dim()
    if rank < 3 or dim % rank != rank - 1 or x.is_nested or not _is_news(x):
        return call()
    if rank == 3 and not layers.current().is_attention:
        return call()
    text = f"{where(x)} scores [{', '.join(map(str, x.shape[:-2]))}, {{Lq}}, {{Lk}}]"
    return _count_as(WRITTEN_OUT, text, {"Lq": x.shape[-2], "Lk": x.shape[-1]}, x, call)


def _kernel(name: str, function: Callable[..., Any]) -> tuple[str, str, Callable[..., Any]]:
    return name, "BackendSelect", functools.partial(function, getattr(torch.ops.aten, name).default)


_kernels = Kernels(
    [_kernel(private.SOFTMAX, _softmax), *(_kernel(x, _fused) for x in private.FUSED_ATTENTION)]
)
