"""Recording our own calls. While a watch is open, the back ends hand out plans that do so."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from heedful._backends.base import Backend
from heedful._dispatch.choice import BACKENDS
from heedful._dispatch.plans import MAX_PLANS, forget_plans
from heedful._program.watching import checking, layers, log
from heedful._program.watching.samples import Call
from heedful._runtime.shapes import is_traced
from heedful._spec.kv_source import Reading
from heedful._spec.options import Tensors, Variant
from heedful._spec.problem import Problem

AnyPlan = Callable[..., Any]
FORWARD, TRAINING, BACKWARD = "forward", "training", "backward"
# No module is on the stack of a backward pass, so it is known by the address of its statistics.
_layers_by_address: dict[int, str] = {}


def switch(on: bool) -> None:
    if on == isinstance(BACKENDS["torch"], _Recording):
        return
    for name, backend in BACKENDS.items():
        BACKENDS[name] = _Recording(name, backend) if on else backend.backend  # type: ignore[attr-defined]
    forget_plans()
    layers.forget()
    _layers_by_address.clear()


class _Family(NamedTuple):
    """What a plan shares with those that are resized from it."""

    role: str
    kernel: str
    text: str
    reading: Reading | None


class _Recording:
    def __init__(self, name: str, backend: Backend) -> None:
        self.name, self.backend = name, backend

    def __getattr__(self, name: str) -> Any:
        return getattr(self.backend, name)

    def plan(self, problem: Problem) -> AnyPlan:
        return self._wrap(self.backend.plan(problem), problem, FORWARD)

    def plan_training(self, problem: Problem) -> AnyPlan:
        return self._wrap(self.backend.plan_training(problem), problem, TRAINING)

    def plan_backward(self, problem: Problem, *others: Any) -> AnyPlan:
        return self._wrap(self.backend.plan_backward(problem, *others), problem, BACKWARD)

    def _wrap(self, plan: AnyPlan, problem: Problem, role: str) -> AnyPlan:
        if is_traced(problem.tensors.q):
            return plan
        if role == BACKWARD:
            kernel = f"{self.name}, backward"
        else:
            kernel = self.name if self.name == "torch" else self.backend.kernel_for(problem)
        reading = None if problem.cache is None else problem.reading
        family = _Family(role, kernel, _describe(problem), reading)
        return _recorded(plan, family, problem.variant, problem.tensors)


def _recorded(plan: AnyPlan, family: _Family, variant: Variant, like: Tensors) -> AnyPlan:
    role, reading, device = family.role, family.reading, like.q.device
    sizes = _sizes_of(like, variant, reading)
    kind = log.kind_of(True, family.kernel, family.text, sizes)

    def run(tensors: Tensors, *others: Any) -> Any:
        if not log.open_logs:
            return plan(tensors, *others)
        if role == BACKWARD:
            layer = _layers_by_address.pop(others[0].statistics.data_ptr(), "-")
        else:
            layer = layers.current().name
        result = log.count(kind, sizes, layer, device, plan, tensors, *others)
        if role == TRAINING:
            if len(_layers_by_address) >= MAX_PLANS:
                _layers_by_address.clear()
            _layers_by_address[result[1].data_ptr()] = layer
        if logs := [x for x in log.open_logs if x.checks]:
            if role == BACKWARD:
                checking.check_gradients(logs, layer, tensors, others[0], result)
            else:
                call = Call(tensors, variant, reading and (others[0], reading), result[0])
                checking.check(logs, kind, layer, call, lambda: plan(tensors, *others))
        return result

    def resized(variant: Variant, tensors: Tensors, *others: Any) -> AnyPlan | None:
        other = plan.resized(variant, tensors, *others)  # type: ignore[attr-defined]
        grown = reading and reading._replace(capacity=tensors.k.shape[2])
        return other and _recorded(other, family._replace(reading=grown), variant, tensors)

    if hasattr(plan, "resized"):
        run.resized = resized  # type: ignore[attr-defined]
    return run


def _sizes_of(tensors: Tensors, variant: Variant, reading: Reading | None) -> log.Sizes:
    q, boundaries = tensors.q, tensors.cu_seqlens_q
    if boundaries is None:
        sizes = {"B": q.shape[0], "Lq": q.shape[2], "Lk": tensors.k.shape[2]}
    else:
        sizes = {"B": len(boundaries) - 1, "Lq": variant.max_seqlen_q, "Lk": variant.max_seqlen_k}
    return sizes if reading is None else sizes | {"Lk": reading.capacity}


def _describe(problem: Problem) -> str:
    tensors, variant = problem.tensors, problem.variant
    is_causal = variant.right == 0
    given = {
        "packed": problem.packed,
        " ".join(filter(None, (problem.reading.k_format, "cache"))): problem.cache is not None,
        "causal": is_causal,
        "window": variant.left is not None or (variant.right is not None and not is_causal),
        "prefix": tensors.prefix is not None or variant.shared_prefix is not None,
        **{x: getattr(tensors, x) is not None for x in ("mask", "documents", "alibi", "sinks")},
        "softcap": variant.softcap is not None,
        "dropout": variant.dropout > 0,
    }
    rare = [variant.precision or x if x == "precision" else x for x in problem.rare_options]
    options = ", ".join([*(name for name, is_given in given.items() if is_given), *rare])
    heads, dims = _pair(problem.heads, problem.kv_heads), _pair(problem.dim, problem.v_dim)
    return f"{where(tensors.q)} B={{B}} H={heads} Lq={{Lq}} Lk={{Lk}} D={dims} {options}".strip()


def where(x: torch.Tensor) -> str:
    return f"{x.device} {str(x.dtype).removeprefix('torch.')}"


def _pair(first: int, second: int) -> str:
    return str(first) if first == second else f"{first}/{second}"
