"""Run one case: check each contender against float64, then time those that are right."""

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from heedful._api import explain
from heedful._bench.contenders import CONTENDERS, Call
from heedful._bench.decode import HOLDERS, DecodeCase, Held
from heedful._bench.suites import Case
from heedful._bench.timing import race
from heedful._core.reference import error_and_limit, reference

CHECKED_ROWS = 64
CHECKED_SEQUENCES = 8
L2_MULTIPLE = 4  # calls go round copies of a cache until they have read so many times L2's size


@dataclass(frozen=True)
class Outcome:
    case: Case | DecodeCase
    backend: str
    work: int  # FLOPs, or in decode the bytes of live keys and values
    error: float
    limit: float
    seconds: dict[str, float]
    failures: dict[str, str]  # why a contender has no time


class _Entry(NamedTuple):
    calls: Sequence[Call]  # made in turn
    error: float
    limit: float
    backend: str
    work: int


def run_case(
    case: Case | DecodeCase, peers: Sequence[str], device: torch.device, dtype: torch.dtype
) -> Outcome:
    torch.manual_seed(0)
    if isinstance(case, DecodeCase):
        enter = functools.partial(_decode_entry, case, device, dtype)
        return _contest(case, enter, peers, device)
    return _contest(case, _prefill_entries(case, device, dtype), peers, device)


def _contest(
    case: Case | DecodeCase, enter: Callable[[str], _Entry], peers: Sequence[str],
    device: torch.device,
) -> Outcome:  # fmt: skip
    entries, calls, failures = {}, {}, {}
    for name in ("heedful", *peers):
        try:
            with warnings.catch_warnings(action="ignore"):
                entry = entries[name] = enter(name)
        except RuntimeError as refusal:
            if name == "heedful":
                raise
            failures[name] = str(refusal).strip().partition("\n")[0]
            continue
        if entry.error <= entry.limit:
            calls[name] = entry.calls
        else:
            failures[name] = (
                f"wrong: an error of {entry.error:.1e} against a limit of {entry.limit:.1e}"
            )
    ours, seconds = entries["heedful"], race(calls, device)
    return Outcome(case, ours.backend, ours.work, ours.error, ours.limit, seconds, failures)


def _prefill_entries(
    case: Case, device: torch.device, dtype: torch.dtype
) -> Callable[[str], _Entry]:
    q, k, v = case.inputs(device, dtype)
    options = case.options(device)
    given = {"mask": case.dense_mask(device)} if case.as_mask else options
    backend, flops = explain(q, k, v, **given).backend, case.flops(device)
    rows = torch.linspace(0, case.length - 1, CHECKED_ROWS, device=device).long()
    truth, plain = (
        reference(q, k, v, dtype=precision, rows=rows, **options)[0]
        for precision in (torch.float64, dtype)
    )

    def enter(name: str) -> _Entry:
        call = CONTENDERS[name](case, q, k, v)
        return _Entry([call], *error_and_limit(call()[:, :, rows], truth, plain), backend, flops)

    return enter


def _decode_entry(case: DecodeCase, device: torch.device, dtype: torch.dtype, name: str) -> _Entry:
    case = case if name == "heedful" else case.plain()
    q, k, v = case.inputs(device, dtype)
    held = HOLDERS[name](case, q, k, v)
    errors = _decode_errors(case, q, held)
    others = [HOLDERS[name](case, q, k, v).attend for _ in range(_copies(held, device) - 1)]
    return _Entry([held.attend, *others], *errors, held.backend, held.bytes_read)


def _decode_errors(case: DecodeCase, q: Tensor, held: Held) -> tuple[float, float]:
    k, v = held.values()
    items = torch.linspace(0, case.batch - 1, CHECKED_SEQUENCES).long().unique().tolist()

    def expected(item: int, precision: torch.dtype) -> Tensor:
        live = (x[item, None, :, : case.lengths[item]] for x in (k, v))
        return reference(q[item, None], *live, dtype=precision, causal=True)[0]

    truth, plain = (torch.cat([expected(x, p) for x in items]) for p in (torch.float64, q.dtype))
    return error_and_limit(held.attend()[items], truth, plain)


def _copies(held: Held, device: torch.device) -> int:
    if device.type != "cuda":
        return 1
    gpu = torch.cuda.get_device_properties(device)
    wanted = -(-L2_MULTIPLE * gpu.L2_cache_size // held.bytes_read)
    return int(min(wanted, gpu.total_memory // 2 // held.bytes_held))
