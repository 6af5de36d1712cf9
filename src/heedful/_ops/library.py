"""What the `torch.library` operators share: their namespace, and a call's form as arguments."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from heedful._backends.base import Result
from heedful._spec.call import Tensors, Variant
from heedful._spec.problem import wide_dtype

# The fields of `Tensors`, then those of `Variant`.
CALL = (
    "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? prefix, Tensor? documents, "
    "Tensor? alibi, Tensor? sinks, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, "
    "SymInt? left, SymInt? right, bool top_left, float? scale, float dropout, "
    "SymInt? shared_prefix, float? softcap, bool return_lse, "
    "SymInt max_seqlen_q, SymInt max_seqlen_k, bool follows_tf32"
)
TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
_TENSORS = len(Tensors._fields)
_ARGUMENTS = _TENSORS + len(Variant._fields)

library = torch.library.Library("heedful", "DEF")


def is_watched() -> bool:
    """Whether anything needs to see a call as an operator. If not, skipping it saves host time."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
    )


def unflatten(arguments: tuple[Any, ...]) -> tuple[Tensors, Variant, tuple[Any, ...]]:
    """The call that an operator's arguments start with, and the rest of them."""
    tensors, variant = Tensors(*arguments[:_TENSORS]), Variant(*arguments[_TENSORS:_ARGUMENTS])
    return tensors, variant, arguments[_ARGUMENTS:]


def as_pair(result: Result) -> tuple[Tensor, Tensor]:
    """An operator always returns `lse`: an empty one if it was not asked for."""
    out, lse = result
    return out, out.new_empty(0, dtype=wide_dtype(out.dtype)) if lse is None else lse
