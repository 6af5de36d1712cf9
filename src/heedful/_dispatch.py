"""From a call to a plan: looked up by signature, and on a miss chosen among the back ends."""

import contextlib
import threading
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import torch

from heedful._backends import Plan, Result, hopper, triton
from heedful._backends import torch as torch_backend
from heedful._backends.gpu import interpreting
from heedful._core.call import Tensors, Variant
from heedful._core.errors import UnsupportedError
from heedful._core.problem import DEBUG, Problem, check_boundaries, check_call

BACKENDS = {"hopper": hopper, "triton": triton, "torch": torch_backend}  # best first
MAX_PLANS = 4096

_plans: dict[Hashable, Plan] = {}


class _Choice(threading.local):
    backend: str | None = None


forced = _Choice()


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Serve this thread's calls inside the block with `"hopper"`, `"triton"` or `"torch"`.

    A call that the back end cannot serve raises `UnsupportedError`, with the reason.
    """
    if not isinstance(name, str) or name not in BACKENDS:
        raise ValueError(f"name: expected one of {', '.join(BACKENDS)}, found {name!r}")
    previous = forced.backend
    forced.backend = name
    try:
        yield
    finally:
        forced.backend = previous


@dataclass(frozen=True)
class Explanation:
    """The back end that serves a call, and for each other one the reason why it does not."""

    backend: str
    reasons: dict[str, str]

    def __str__(self) -> str:
        others = (f"  not {name}: {reason}" for name, reason in self.reasons.items())
        return "\n".join([f"back end: {self.backend}", *others])


def choose(problem: Problem, required: str | None) -> Explanation:
    reasons = {name: backend.why_not(problem) for name, backend in BACKENDS.items()}
    if required is None and reasons["triton"] is None and interpreting():
        reasons["triton"] = "runs in Triton's interpreter, so it serves only when forced"
    chosen = required or next(name for name, reason in reasons.items() if reason is None)
    if refusal := reasons.pop(chosen):
        able = " or ".join(name for name, reason in reasons.items() if reason is None)
        raise UnsupportedError(f"back end {chosen} {refusal}; {able} can serve this call")
    second = f"could serve, but {chosen} is {'forced' if required else 'preferred'}"
    return Explanation(chosen, {name: reason or second for name, reason in reasons.items()})


def run(tensors: Tensors, variant: Variant, backend: str | None) -> Result:
    """Serve a call on real tensors that needs no gradients."""
    signature = (
        variant,
        backend,
        tensors.q.dtype is torch.float32 and tensors.q.is_cuda and triton.allows_tf32(),
        *[
            None if x is None else (x.shape, x.stride(), x.dtype, x.device, x.data_ptr() & 15)
            for x in tensors
        ],
    )
    plan = _plans.get(signature)
    if plan is None:
        plan = _make_plan(tensors, variant, backend)
        if len(_plans) >= MAX_PLANS:
            _plans.clear()
        _plans[signature] = plan
    if tensors.cu_seqlens_q is not None:
        _check_readable_boundaries(tensors, variant)
    result = plan(tensors)
    if DEBUG and _is_readable(result[0]) and result[0].isnan().any():
        sources = [
            name
            for name, x in zip(tensors._fields, tensors, strict=True)
            if x is not None and x.isnan().any()
        ]
        raise FloatingPointError(f"the output holds NaN; inputs that do: {sources or 'none'}")
    return result


def run_with_gradients(tensors: Tensors, variant: Variant, backend: str | None) -> Result:
    """Serve a call with operations that autograd and tracers can follow."""
    choose(check_call(tensors, variant), backend)
    if tensors.cu_seqlens_q is not None:
        _check_readable_boundaries(tensors, variant)
    return torch_backend.attend_by_formula(tensors, variant)


def _make_plan(tensors: Tensors, variant: Variant, backend: str | None) -> Plan:
    problem = check_call(tensors, variant)
    chosen = choose(problem, backend).backend
    # With no scores to compute there is nothing to launch.
    plan: Plan = BACKENDS["torch" if problem.is_empty else chosen].plan(problem)
    return plan


def _check_readable_boundaries(tensors: Tensors, variant: Variant) -> None:
    if tensors.cu_seqlens_q is not None and _is_readable(tensors.cu_seqlens_q):
        check_boundaries(tensors, variant)


def _is_readable(x: torch.Tensor) -> bool:
    """Whether reading the values is possible, and either free or asked for."""
    if type(x) is not torch.Tensor:
        return False
    return x.is_cpu or (DEBUG and x.is_cuda and not torch.cuda.is_current_stream_capturing())
