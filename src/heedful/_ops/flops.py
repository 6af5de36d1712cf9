"""What `FlopCounterMode` counts for our operators: as for SDPA, every score, hidden or not."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from heedful._cache.store import live_spans
from heedful._ops.library import unflatten
from heedful._runtime.shapes import is_traced
from heedful._spec.after_import import after_import
from heedful._spec.kv_source import Reading, Store
from heedful._spec.options import Tensors, Variant

_COUNTER = "torch.utils.flop_counter"


def forward(*arguments: Any, **_: Any) -> int:
    return _products(arguments, over_keys=1, over_values=1)


def backward(*arguments: Any, **_: Any) -> int:
    return _products(arguments, over_keys=3, over_values=2)


def _products(arguments: Sequence[Any], over_keys: int, over_values: int) -> int:
    tensors, variant, *_ = unflatten(arguments, Tensors, Variant)
    dims: int = over_keys * tensors.q.shape[-1] + over_values * tensors.v.shape[-1]
    return 2 * _scores(tensors, variant) * dims


def cached(*arguments: Any, **_: Any) -> int:
    tensors, variant, store, reading, _backend = unflatten(
        arguments, Tensors, Variant, Store, Reading
    )
    q = tensors.q
    pairs = q.shape[0] * q.shape[2] * reading.capacity
    if _has_values(q):
        _starts, keys, queries = live_spans(q, store, reading)
        pairs = int((keys * queries).sum())
    if tensors.indices is not None:
        pairs = tensors.indices[:, 0].numel() * variant.index_block
    return 2 * q.shape[1] * pairs * (reading.dim + reading.v_dim)  # type: ignore[no-any-return]


def _scores(tensors: Tensors, variant: Variant) -> int:
    q, cu_q, cu_k = tensors.q, tensors.cu_seqlens_q, tensors.cu_seqlens_k
    if tensors.indices is not None:
        return q.shape[:-1].numel() * tensors.indices.shape[-1] * variant.index_block
    if cu_q is None or cu_k is None:
        return q.shape[0] * q.shape[1] * q.shape[2] * tensors.k.shape[2]
    if _has_values(cu_q):
        return q.shape[1] * int((cu_q.diff().long() * cu_k.diff()).sum())
    return q.shape[1] * (cu_q.shape[0] - 1) * variant.max_seqlen_q * variant.max_seqlen_k


def _has_values(x: Tensor) -> bool:
    capturing = not is_traced(x) and x.is_cuda and torch.cuda.is_current_stream_capturing()
    return not (is_traced(x) or x.is_meta or capturing)


def count(operator: Any, formula: Callable[..., int]) -> None:
    """Importing the counter takes longer than all of heedful, so this waits until someone does."""
    after_import(_COUNTER, lambda x: x.register_flop_formula(operator, get_raw=True)(formula))


def count_operators() -> None:
    ours = torch.ops.heedful
    count(ours.attention, forward)
    count(ours.attention_forward, forward)
    count(ours.attention_backward, backward)
    count(ours.cached_attention, cached)
