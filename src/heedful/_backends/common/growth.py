"""Families: calls that differ only in their lengths, and would each need a new plan.

Short queries over keys that grow by concatenation differ only in the length of those. A split-K
plan serves such a family as it is: it reads that length, and the strides that go with it, at each
call. Any other plan serves its family only through `resized`; see `resizing`.
"""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from heedful._spec.kv_source import Store
from heedful._spec.options import Tensors

SHORT_QUERY = 16
# Within these, the length changes none of a plan's choices.
MOST_KEYS = 2**24
MOST_ENTRIES = 2**33
VECTOR = 8  # the most elements to which an alignment matters
_ON_ROCM = torch.version.hip is not None


def family_of(tensors: Tensors, store: Store | None = None) -> Hashable:
    """What a call shares with those of other lengths, or None. It takes unchecked plain tensors.

    If one call of a family is valid, so are the others.
    """
    q, k, v, _, prefix, _, alibi, sinks, cu_seqlens_q, cu_seqlens_k, *_ = tensors
    if tensors.has_sized_options or q is None or k is None or v is None:
        return None
    q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    rank = 4 if cu_seqlens_q is None else 3
    if not len(q_shape) == len(k_shape) == len(v_shape) == rank:
        return None
    options: Hashable = None
    if not (prefix is None and alibi is None and sinks is None):
        options = _signature(prefix), _signature(alibi), _signature(sinks)
    if cu_seqlens_q is None:
        q_len, k_len, v_len = q_shape[2], k_shape[2], v_shape[2]
        if cu_seqlens_k is not None:
            return None
        if 0 < q_len <= SHORT_QUERY and q_len < k_len:
            if not has_family(tensors, store):
                return None
            others = map(_signature, (q, *(store or ())))
            return "short", lasting_signature(k), lasting_signature(v), options, *others
        boundaries = None
    else:
        q_len, k_len, v_len = q_shape[0], k_shape[0], v_shape[0]
        shape = cu_seqlens_q.shape
        if cu_seqlens_k is None or cu_seqlens_k.shape != shape or len(shape) != 1 or shape[0] < 2:
            return None
        # These two options may have an entry for each sequence.
        count = None if prefix is None and alibi is None else shape[0]
        boundaries = count, _placement(cu_seqlens_q), _placement(cu_seqlens_k)
    is_sized = 0 < q_len <= MOST_KEYS and 0 < k_len <= MOST_KEYS
    if store is not None or k_len != v_len or not is_sized:
        return None
    return (
        lasting_signature(q, q_shape), lasting_signature(k, k_shape),
        lasting_signature(v, v_shape), options, boundaries,
    )  # fmt: skip


def has_family(tensors: Tensors, store: Store | None = None) -> bool:
    """Whether a split-K plan would serve a family. It takes tensors that have not been checked."""
    q, k, v = tensors.qkv
    if tensors.has_sized_options or tensors.cu_seqlens_q is not None:
        return False
    if store is not None and any(x is not None and x is not store.starts for x in store):
        return False
    if not all(isinstance(x, Tensor) and x.dim() == 4 for x in (q, k, v)):
        return False
    q_len, k_len = q.shape[2], k.shape[2]
    short = q_len <= SHORT_QUERY and q_len < k_len == v.shape[2]
    return short and k_len <= MOST_KEYS and k.numel() <= MOST_ENTRIES


def lasting_signature(x: Tensor, shape: Sequence[int] | None = None) -> Hashable:
    """What the queries, keys or values of a family have in common. `shape` spares asking for it."""
    if len(shape := shape or x.shape) == 4:
        batch, heads, _, dim = shape
        batch_stride, head_stride, token_stride, dim_stride = x.stride()
    else:
        _, heads, dim = shape
        token_stride, head_stride, dim_stride = x.stride()
        batch = batch_stride = -1
    return (
        batch, heads, dim, batch_stride % VECTOR, head_stride % VECTOR, token_stride, dim_stride,
        x.dtype, x.device, x.data_ptr() & 15,
        # Triton compiles 32-bit offsets for AMD if the storage is smaller than this.
        _ON_ROCM and x.untyped_storage().nbytes() >= 2**31,
    )  # fmt: skip


def _placement(x: Tensor) -> Hashable:
    return x.stride(), x.dtype, x.device, x.data_ptr() & 15


def _signature(x: Tensor | None) -> Hashable:
    return None if x is None else (x.shape, _placement(x))
