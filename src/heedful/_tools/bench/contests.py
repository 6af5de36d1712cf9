"""The check of a workload: one trial, one reference, and an entry for each provider."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from heedful._dispatch.choice import use_backend
from heedful._spec.reference import error_and_limit
from heedful._tools.bench.contenders import Call, backend_of, within
from heedful._tools.bench.timing import wait_for
from heedful._tools.bench.workloads import FORWARD_PASSES, Trial, Workload

OTHERS_ROOM = 4  # times our limit: a peer that is less exact must still be beaten


class Entry(NamedTuple):
    calls: Sequence[Callable[[], object]]  # made in turn
    first_seconds: float
    error: float
    limit: float
    backend: str
    flops: int
    bytes: int
    room: float = 1  # up to so many times the limit it is still timed, with a note


def workload_entries(
    case: Workload, device: torch.device, dtype: torch.dtype
) -> Callable[[str], Entry]:
    @functools.cache
    def contest(own: Workload) -> _Contest:
        return _Contest(own.trial(device, dtype), own.passes, device, dtype)

    def enter(name: str) -> Entry:
        return contest(case.plain()).enter("heedful") if name == "plain" else whole.enter(name)

    whole = contest(case)
    return enter


class _Contest:
    """A trial, and what float64 and plain PyTorch give for the part of it that is checked."""

    def __init__(self, trial: Trial, passes: str, device: torch.device, dtype: torch.dtype) -> None:
        self._trial, self._passes, self._device, self._dtype = trial, passes, device, dtype
        self._d_checked: Tensor | None = None
        self._truth, self._plain = self._expect(torch.float64), self._expect(dtype)
        for leaf in trial.leaves:
            leaf.requires_grad_(passes != "forward")

    def _expect(self, precision: torch.dtype) -> list[Tensor]:
        """The output, and then the gradients that flow back from it."""
        if self._passes == "forward":
            return [self._trial.expected(self._trial.leaves, precision)]
        own = [x.detach().to(precision).requires_grad_() for x in self._trial.leaves]
        out = self._trial.expected(own, precision)
        if self._d_checked is None:
            self._d_checked = torch.randn_like(out).to(self._dtype)
        return [out.detach(), *torch.autograd.grad(out, own, self._d_checked.to(precision))]

    def enter(self, name: str) -> Entry:
        trial, backend = self._trial, backend_of(name)
        is_ours = name == "heedful" or bool(backend)

        def bind(call_of: Callable[[str], Call]) -> Call:
            call = call_of("heedful" if is_ours else name)
            return within(functools.partial(use_backend, backend), call) if backend else call

        forward = bind(trial.call_of)
        start = time.perf_counter()
        out = forward()
        call = self._timed_call(forward, out)
        if self._passes != "forward":
            call()
        wait_for(self._device)
        first = time.perf_counter() - start
        if trial.exact_call_of is not None:
            out = bind(trial.exact_call_of)()
        errors = self._errors(out, is_ours)
        flops = int(trial.flops * FORWARD_PASSES[self._passes])
        traffic = trial.bytes * {"forward": 1, "backward": 2, "training": 3}[self._passes]
        backend = trial.backend() if name == "heedful" else backend
        return Entry([call], first, *errors, backend, flops, traffic)

    def _timed_call(self, forward: Call, out: Tensor) -> Callable[[], object]:
        if self._passes == "forward":
            return forward
        leaves, d_out = self._trial.leaves, torch.randn_like(out)
        if self._passes == "backward":
            return lambda: torch.autograd.grad(out, leaves, d_out, retain_graph=True)
        return lambda: torch.autograd.grad(forward(), leaves, d_out)

    def _errors(self, out: Tensor, is_ours: bool) -> tuple[float, float]:
        trial = self._trial
        found = [out.detach()[trial.checked]]
        if found[0].shape != self._truth[0].shape or out.dtype != self._dtype:
            raise ValueError(f"it returned {out.dtype} of shape {list(out.shape)}")
        if is_ours and trial.judge is not None:
            return trial.judge(found[0], self._truth[0])
        if self._d_checked is not None:
            d_out = torch.zeros_like(out).index_put_(trial.checked, self._d_checked)
            found += torch.autograd.grad(out, trial.leaves, d_out, retain_graph=True)
        room = 1 if is_ours else OTHERS_ROOM
        checks = map(error_and_limit, found, self._truth, self._plain)
        return max(((x, room * limit) for x, limit in checks), key=lambda x: x[0] / (x[1] or 1))
