"""The cache of plans. A call is parsed and checked only if none like it came before."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from heedful._backends import triton
from heedful._backends.common import growth
from heedful._spec.kv_source import Store
from heedful._spec.options import Tensors, Variant

MAX_PLANS = 4096

AnyPlan = Callable[..., Any]
# Plans by key, to be kept once the first call has worked, since other threads then see them.
Keep = dict[Hashable, AnyPlan]

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_plans: Keep = {}


def find(
    planner: Callable[..., AnyPlan], settings: Hashable, signed: Sequence[Tensor | None],
    *arguments: Any,
) -> AnyPlan | None:  # fmt: skip
    """The plan for these settings and tensors, or None if one of those is not a plain tensor.

    On a miss it is `planner(keep, *arguments)`.
    """
    if (signature := signature_of(signed)) is None:
        return None
    tf32 = signed[0].dtype is torch.float32 and _uses_tf32(signed[0])  # type: ignore[union-attr,arg-type]
    key = (planner, settings, tf32, torch.is_grad_enabled(), *signature)
    try:
        return _plans[key]
    except (KeyError, TypeError):  # a setting that cannot be hashed will not parse either
        keep: Keep = {}
    plan = planner(keep, *arguments)

    def first_call(*call: Any) -> Any:
        result = plan(*call)
        if len(_plans) + len(keep) >= MAX_PLANS:
            _plans.clear()
        _plans.update(keep)
        _plans[key] = plan
        return result

    return first_call


def require(planner: Callable[..., AnyPlan], settings: Hashable, *given: Any) -> AnyPlan:
    """`find` for an operator's own body, which has no other way to go."""
    if (plan := find(planner, settings, *given)) is None:
        raise TypeError(f"q, k, v: expected plain tensors, found {type(given[0][0]).__name__}")
    return plan


def of_family(
    keep: Keep, settings: Hashable, plan_anew: Callable[[], AnyPlan], variant: Variant,
    tensors: Tensors, *others: Any, store: Store | None = None,
) -> AnyPlan:  # fmt: skip
    """A back end's plan, resized from that of a call at other lengths if there was one."""
    if (family := growth.family_of(tensors, store)) is None:
        return plan_anew()
    q = tensors.q
    lasting = variant._replace(max_seqlen_q=0, max_seqlen_k=0) if q.dim() == 3 else variant
    key = (settings, lasting, q.dtype is torch.float32 and _uses_tf32(q), family)
    relative: Any = _plans.get(key)
    plan: AnyPlan | None = relative and relative.resized(variant, tensors, *others)
    if plan is None:
        plan = plan_anew()
        if hasattr(plan, "resized"):
            keep[key] = plan
    return plan


def signature_of(tensors: Sequence[Tensor | None]) -> list[Hashable] | None:
    """What a plan depends on, or None if these are not plain tensors."""
    signature: list[Hashable] = []
    address = 0
    try:
        for x in tensors:
            if x is None:
                signature.append(None)
            elif type(x) not in _PLAIN_TYPES or x.is_neg():
                return None
            else:
                # Values that lie where the keys do may be read with them.
                before, address = address, x.data_ptr()
                place = address & 15 if address != before else 16 + (address & 15)
                signature += x.shape, x.stride(), x.dtype, x.device, x.requires_grad, place
    except RuntimeError:  # sparse or nested
        return None
    return signature


def forget_plans() -> None:
    _plans.clear()


def _uses_tf32(q: Tensor) -> bool:
    return q.is_cuda and triton.allows_tf32()
