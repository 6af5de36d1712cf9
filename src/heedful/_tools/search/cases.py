"""The calls that a benchmark's case makes."""

from typing import NamedTuple

import torch

from heedful._api.kv_cache import KVCache
from heedful._dispatch.choice import use_backend
from heedful._runtime.launcher import watching
from heedful._tools.bench.contenders import find_contender, forcing
from heedful._tools.bench.decode import FBGEMM, DecodeCase, hold
from heedful._tools.bench.sections import AnyCase
from heedful._tools.bench.workloads import Workload
from heedful._tools.search.calls import Call, Recorder


class CaseTask(NamedTuple):
    case: AnyCase
    device: str
    dtype: str
    backend: str | None


def record_case(task: CaseTask) -> list[Call]:
    """Nothing is compiled or launched for it."""
    if isinstance(task.case, Workload):
        return _record_workload(task, task.case)
    case = task.case if isinstance(task.case, DecodeCase) else task.case.as_run()
    q, k, v = case.inputs(torch.device(task.device), getattr(torch, task.dtype))
    if isinstance(case, DecodeCase):
        with use_backend("torch"):
            attend = hold("heedful", case, q, k, v).attend
    else:
        attend = find_contender("heedful")(case, q, k, v)
    with forcing(task.backend), watching(run=False), Recorder() as recorder:
        if isinstance(case, DecodeCase) and case.quant != FBGEMM:
            step = KVCache(
                case.batch, case.kv_heads, case.tokens, case.dim,
                dtype=q.dtype, device=q.device, quant=case.quant, page_size=case.page_size,
            )  # fmt: skip
            step.append(k[:, :, : case.tokens], v[:, :, : case.tokens])
        out = attend()
        if case.backward:
            torch.autograd.grad(out, (q, k, v), torch.empty_like(out))
    calls: list[Call] = recorder.calls()
    return calls


def _record_workload(task: CaseTask, case: Workload) -> list[Call]:
    with use_backend("torch"):
        trial = case.trial(torch.device(task.device), getattr(torch, task.dtype))
        leaves = [x.requires_grad_(case.backward) for x in trial.leaves]
        attend = trial.call_of("heedful")
    with forcing(task.backend), watching(run=False), Recorder() as recorder:
        out = attend()
        if case.backward:
            torch.autograd.grad(out, leaves, torch.empty_like(out))
    calls: list[Call] = recorder.calls()
    return calls
