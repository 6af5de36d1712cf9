"""Which back end serves a problem."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from heedful._backends import hopper, triton, vulkan
from heedful._backends import torch as torch_backend
from heedful._backends.base import Backend
from heedful._dispatch import checkpoints, scope
from heedful._runtime.gpu import is_interpreted
from heedful._spec.errors import UnsupportedError
from heedful._spec.problem import Problem

# Best first. `vulkan` serves only where it is forced or holds the cache.
BACKENDS: dict[str, Backend] = {
    "hopper": hopper,
    "triton": triton,
    "torch": torch_backend,
    "vulkan": vulkan,
}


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
    with scope.choosing(scope.current().with_backend(name)):
        yield


@dataclass(frozen=True)
class Explanation:
    """The back end and the kernel that serve a call, and why each other back end does not."""

    backend: str
    reasons: dict[str, str]
    kernel: str

    def __str__(self) -> str:
        others = (f"  not {name}: {reason}" for name, reason in self.reasons.items())
        return "\n".join([f"back end: {self.backend}", *others, f"kernel: {self.kernel}"])


def explain(problem: Problem, required: str | None) -> Explanation:
    chosen, reasons = choose(problem, required)
    return Explanation(chosen, reasons, _serving(problem, chosen).kernel_for(problem))


def backend_for(problem: Problem, required: str | None) -> Backend:
    return _serving(problem, choose(problem, required)[0])


def choose(problem: Problem, required: str | None) -> tuple[str, dict[str, str]]:
    """Raises if the required back end, or every one, refuses."""
    required = required or ("vulkan" if problem.resident else None)
    reasons = {name: _why_not(name, problem, required) for name in BACKENDS}
    if required is None and reasons["triton"] is None and is_interpreted(problem):
        reasons["triton"] = "runs in Triton's interpreter, so it serves only when forced"
    chosen = required or next((name for name in reasons if reasons[name] is None), "torch")
    if refusal := reasons.pop(chosen):
        able = " or ".join(name for name, reason in reasons.items() if reason is None) or "no other"
        raise UnsupportedError(f"back end {chosen} {refusal}; {able} can serve this call")
    second = f"could serve, but {chosen} is {'forced' if required else 'preferred'}"
    return chosen, {name: reason or second for name, reason in reasons.items()}


def _serving(problem: Problem, chosen: str) -> Backend:
    # With no scores to compute there is nothing to launch.
    return BACKENDS["torch" if problem.is_empty else chosen]


def _why_not(name: str, problem: Problem, required: str | None) -> str | None:
    if name != "vulkan" and problem.resident:
        return "cannot read a cache on a Vulkan device"
    if name == "vulkan" and required != name and not problem.resident:  # asking would start wgpu
        return "serves only when forced, or a cache on its own device"
    return BACKENDS[name].why_not(problem)
