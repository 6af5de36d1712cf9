"""Run one case: check each contender against float64, then time those that are right."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from heedful._api import explain
from heedful._bench.contenders import CONTENDERS
from heedful._bench.suites import Case
from heedful._bench.timing import race
from heedful._core.reference import error_and_limit, reference

CHECKED_ROWS = 64


@dataclass(frozen=True)
class Outcome:
    case: Case
    backend: str
    flops: int
    error: float
    limit: float
    seconds: dict[str, float]
    failures: dict[str, str]  # why a contender has no time


def run_case(case: Case, peers: Sequence[str], device: torch.device, dtype: torch.dtype) -> Outcome:
    torch.manual_seed(0)
    q, k, v = case.inputs(device, dtype)
    options = case.options(device)
    given = {"mask": case.dense_mask(device)} if case.as_mask else options
    backend = explain(q, k, v, **given).backend

    rows = torch.linspace(0, case.length - 1, CHECKED_ROWS, device=device).long()
    truth, plain = (
        reference(q, k, v, dtype=precision, rows=rows, **options)[0]
        for precision in (torch.float64, dtype)
    )
    calls, errors, failures = {}, {}, {}
    for name in ("heedful", *peers):
        try:
            with warnings.catch_warnings(action="ignore"):
                call = CONTENDERS[name](case, q, k, v)
                out = call()
        except RuntimeError as refusal:
            if name == "heedful":
                raise
            failures[name] = str(refusal).strip().partition("\n")[0]
            continue
        error, limit = errors[name] = error_and_limit(out[:, :, rows], truth, plain)
        if error <= limit:
            calls[name] = call
        else:
            failures[name] = f"wrong: an error of {error:.1e} against a limit of {limit:.1e}"
    seconds = race(calls, device)
    return Outcome(case, backend, case.flops(device), *errors["heedful"], seconds, failures)
