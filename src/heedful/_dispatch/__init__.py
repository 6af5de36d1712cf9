"""From a call to a plan: looked up by signature, and on a miss chosen among the back ends."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import torch

from heedful._backends import hopper, triton, vulkan
from heedful._backends import torch as torch_backend
from heedful._backends.base import Plan, Result, TrainingPlan
from heedful._backends.common import growth, split_k
from heedful._dispatch import checkpoints, choices
from heedful._runtime.gpu import is_interpreted
from heedful._spec.call import Settings, Tensors, Variant, check_are_tensors
from heedful._spec.dropout import draw_seed
from heedful._spec.errors import UnsupportedError
from heedful._spec.kv_source import Store
from heedful._spec.problem import DEBUG, Problem, check_boundaries, check_call

# Best first. `vulkan` serves only where it is forced or holds the cache.
BACKENDS = {"hopper": hopper, "triton": triton, "torch": torch_backend, "vulkan": vulkan}
MAX_PLANS = 4096

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_plans: dict[Hashable, Callable[..., Any]] = {}
forced = choices.forced


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Serve this thread's or task's calls inside the block with the back end of this name.

    That is `"hopper"`, `"triton"`, `"torch"` or `"vulkan"`. A call that it cannot serve raises
    `UnsupportedError`, with the reason.
    """
    if not isinstance(name, str) or name not in BACKENDS:
        raise ValueError(f"name: expected one of {', '.join(BACKENDS)}, found {name!r}")
    if not torch.compiler.is_dynamo_compiling():
        checkpoints.follow()
    with choices.choosing(choices.current().with_backend(name)):
        yield


@dataclass(frozen=True)
class Explanation:
    """The back end that serves a call, and for each other one the reason why it does not."""

    backend: str
    reasons: dict[str, str]

    def __str__(self) -> str:
        others = (f"  not {name}: {reason}" for name, reason in self.reasons.items())
        return "\n".join([f"back end: {self.backend}", *others])


def choose(problem: Problem, required: str | None) -> Explanation:
    required = required or ("vulkan" if problem.resident else None)
    reasons = {name: _why_not(name, problem, required) for name in BACKENDS}
    if required is None and reasons["triton"] is None and is_interpreted(problem):
        reasons["triton"] = "runs in Triton's interpreter, so it serves only when forced"
    chosen = required or next((name for name in reasons if reasons[name] is None), "torch")
    if refusal := reasons.pop(chosen):
        able = " or ".join(name for name, reason in reasons.items() if reason is None) or "no other"
        raise UnsupportedError(f"back end {chosen} {refusal}; {able} can serve this call")
    second = f"could serve, but {chosen} is {'forced' if required else 'preferred'}"
    return Explanation(chosen, {name: reason or second for name, reason in reasons.items()})


def _why_not(name: str, problem: Problem, required: str | None) -> str | None:
    if name != "vulkan" and problem.resident:
        return "cannot read a cache on a Vulkan device"
    if name == "vulkan" and required != name and not problem.resident:  # asking would start wgpu
        return "serves only when forced, or a cache on its own device"
    reason: str | None = BACKENDS[name].why_not(problem)
    return reason


def backend_for(problem: Problem, required: str | None) -> ModuleType:
    chosen = choose(problem, required).backend
    # With no scores to compute there is nothing to launch.
    return BACKENDS["torch" if problem.is_empty else chosen]


def signature_of(tensors: Sequence[torch.Tensor | None]) -> list[Hashable] | None:
    """What a plan depends on, or None if these are not plain tensors that need no gradients."""
    signature: list[Hashable] = []
    for x in tensors:
        if x is None:
            signature.append(None)
        elif (
            type(x) not in _PLAIN_TYPES
            or x.is_neg()
            or (x.requires_grad and torch.is_grad_enabled())
        ):
            return None
        else:
            try:
                signature += x.shape, x.stride(), x.dtype, x.device, x.data_ptr() & 15
            except RuntimeError:  # sparse or nested
                return None
    return signature


def plain_signature(tensors: Sequence[torch.Tensor | None]) -> list[Hashable]:
    """For an operator's own body, which has no other way to go."""
    if (signature := signature_of(tensors)) is None:
        raise TypeError(f"q, k, v: expected plain tensors, found {type(tensors[0]).__name__}")
    return signature


def find_plan(key: Hashable) -> Callable[..., Any] | None:
    try:
        return _plans[key]
    except (KeyError, TypeError):  # a setting that cannot be hashed will not parse either
        return None


def keep_plan(key: Hashable, plan: Callable[..., Any], family: Hashable = None) -> None:
    """Call this once the plan has worked, since other threads see it from then on."""
    if len(_plans) + 2 > MAX_PLANS:
        _plans.clear()
    _plans[key] = plan
    if family is not None:
        _plans[family] = plan


def forget_plans() -> None:
    _plans.clear()


def run(
    tensors: Tensors,
    signature: list[Hashable],
    parse: Callable[..., Variant],
    settings: Settings,
    backend: str | None,
    tokens_first: bool = False,
) -> Result:
    """Serve a call. It is parsed and checked only if none like it came before.

    The operator's settings are parsed already, so its `parse` is `Variant` itself.
    """
    key = (parse, settings, backend, tokens_first, uses_tf32(tensors[0]), *signature)
    plan: Plan | None = find_plan(key)
    if plan is not None:
        return plan(tensors)
    family = family_key(key[:5], tensors)
    if (plan := find_plan(family)) is None:
        variant = parse(*settings)
        check_are_tensors(tensors)
        problem = check_call(tensors, variant)
        problem = replace(problem, through_operator=parse is Variant, tokens_first=tokens_first)
        plan, serves_family = _make_plan(problem, backend)
        family = family if serves_family else None
    result = plan(tensors)
    keep_plan(key, plan, family)
    return result


def family_key(settings: Hashable, tensors: Tensors, store: Store | None = None) -> Hashable:
    """A second key, which leaves out the length of keys that may be growing. Or None."""
    if not growth.has_family(tensors, store):
        return None
    others = plain_signature((tensors.q, *tensors[3:], *(store or ())))
    return "family", settings, *map(growth.lasting_signature, tensors[1:3]), *others


def splits_keys(serving: ModuleType, problem: Problem) -> bool:
    """Whether a plan is one that serves a family."""
    return serving in (hopper, triton) and problem.variant.dropout == 0 and split_k.suits(problem)


def uses_tf32(q: torch.Tensor | None) -> bool:
    return q is not None and q.dtype is torch.float32 and q.is_cuda and triton.allows_tf32()


def run_by_formula(tensors: Tensors, variant: Variant, backend: str | None) -> Result:
    """Serve a call with operations that every transform can follow."""
    choose(replace(check_call(tensors, variant), needs_formula=True), backend)
    check_readable_boundaries(tensors, variant)
    return torch_backend.attend_by_formula(tensors, variant)


def _make_plan(problem: Problem, backend: str | None) -> tuple[Plan, bool]:
    tensors, variant = problem.tensors, problem.variant
    serving = backend_for(problem, backend)
    plan: Plan
    if variant.dropout > 0:
        plan = functools.partial(_run_with_dropout, serving.plan_training(problem), variant)
    else:
        plan = serving.plan(problem)
    if DEBUG or (problem.packed and tensors.q.is_cpu):
        plan = functools.partial(_run_with_checks, plan, variant)
    return plan, splits_keys(serving, problem)


def _run_with_dropout(plan: TrainingPlan, variant: Variant, tensors: Tensors) -> Result:
    out, statistics, _ = plan(tensors, draw_seed(tensors.q.device))
    return out, statistics[0].clone() if variant.return_lse else None


def _run_with_checks(plan: Plan, variant: Variant, tensors: Tensors) -> Result:
    check_readable_boundaries(tensors, variant)
    out, lse = plan(tensors)
    check_for_nan(out, tensors)
    return out, lse


def check_for_nan(out: torch.Tensor, tensors: Tensors) -> None:
    if DEBUG and is_readable(out) and out.isnan().any():
        named = zip(tensors._fields, tensors, strict=True)
        sources = [name for name, x in named if x is not None and x.isnan().any()]
        raise FloatingPointError(f"the output holds NaN; inputs that do: {sources or 'none'}")


def check_readable_boundaries(tensors: Tensors, variant: Variant) -> None:
    if tensors.cu_seqlens_q is not None and is_readable(tensors.cu_seqlens_q):
        check_boundaries(tensors, variant)


def is_readable(x: torch.Tensor) -> bool:
    """Whether reading the values is possible, and either free or asked for."""
    if type(x) is not torch.Tensor:
        return False
    return x.is_cpu or (DEBUG and x.is_cuda and not torch.cuda.is_current_stream_capturing())
