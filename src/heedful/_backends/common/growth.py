"""Keys and values that grow by concatenation, which would need a new plan at each step.

Calls with short queries that differ only in the length of these form a family. A split-K plan
serves its whole family: it reads that length, and the strides that go with it, at each call.
"""

from collections.abc import Hashable

import torch
from torch import Tensor

from heedful._spec.call import Tensors
from heedful._spec.kv_source import Store

SHORT_QUERY = 16
# Within these, the length changes none of a plan's choices.
MOST_KEYS = 2**24
MOST_ENTRIES = 2**33
VECTOR = 8  # the most elements to which an alignment matters
_ON_ROCM = torch.version.hip is not None


def has_family(tensors: Tensors, store: Store | None = None) -> bool:
    """It takes tensors that have not been checked."""
    q, k, v, mask, _, documents, _, _, boundaries, _ = tensors
    if mask is not None or documents is not None or boundaries is not None:
        return False
    if store is not None and any(x is not None and x is not store.starts for x in store):
        return False
    if not all(isinstance(x, Tensor) and x.dim() == 4 for x in (q, k, v)):
        return False
    q_len, k_len = q.shape[2], k.shape[2]
    short = q_len <= SHORT_QUERY and q_len < k_len == v.shape[2]
    return short and k_len <= MOST_KEYS and k.numel() <= MOST_ENTRIES


def lasting_signature(x: Tensor) -> Hashable:
    """What the keys, or the values, of a family have in common."""
    (batch, heads, _, dim), (*outer, token_stride, dim_stride) = x.shape, x.stride()
    alignment = outer[0] % VECTOR, outer[1] % VECTOR, x.data_ptr() & 15
    # Triton compiles 32-bit offsets for AMD if the storage is smaller than this.
    is_large = _ON_ROCM and x.untyped_storage().nbytes() >= 2**31
    return batch, heads, dim, token_stride, dim_stride, alignment, x.dtype, x.device, is_large


def family_of(tensors: Tensors, store: Store | None = None) -> Hashable:
    return None
