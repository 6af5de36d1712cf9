"""A provider's entry in a contest: its calls, checked against float64."""

import functools
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from heedful._api.functions import explain
from heedful._spec.reference import error_and_limit, reference
from heedful._tools.bench import vulkan
from heedful._tools.bench.cases import Case
from heedful._tools.bench.contenders import backend_of, find_contender
from heedful._tools.bench.contests import OTHERS_ROOM, Entry, workload_entries
from heedful._tools.bench.decode import DecodeCase, Held, case_for, hold
from heedful._tools.bench.sections import AnyCase
from heedful._tools.bench.timing import wait_for
from heedful._tools.bench.workloads import (
    CHECKED_ROWS,
    CHECKED_SEQUENCES,
    Workload,
)

OTHERS_GRADIENTS = 1.5  # times our limit: flash-attn holds its own to three times PyTorch's error
L2_MULTIPLE = 4  # calls go round copies of a cache until they have read so many times L2's size


def entries_for(case: AnyCase, device: torch.device, dtype: torch.dtype) -> Callable[[str], Entry]:
    torch.manual_seed(0)
    if isinstance(case, DecodeCase):
        return functools.partial(_decode_entry, case, device, dtype)
    if isinstance(case, Workload):
        return workload_entries(case, device, dtype)
    return _dense_entries(case.as_run(), device, dtype)


def _dense_entries(case: Case, device: torch.device, dtype: torch.dtype) -> Callable[[str], Entry]:
    q, k, v = tensors = case.inputs(device, dtype)
    options = case.options(device)
    given = {"mask": case.dense_mask(device)} if case.as_mask else options
    work = case.flops(device), case.bytes(device, dtype.itemsize)
    rows = torch.linspace(0, case.q_len - 1, CHECKED_ROWS, device=device).long().unique()
    # Gradients flow back from these rows of the last sequence alone, so the reference stays small.
    items = slice(-1, None) if case.backward else slice(None)
    if case.backward:
        d_out, d_checked = torch.randn_like(q), torch.zeros_like(q)
        d_checked[items, :, rows] = d_out[items, :, rows]

    def expected(precision: torch.dtype) -> Sequence[Tensor]:
        own = [x.detach()[items].to(precision).requires_grad_(case.backward) for x in tensors]
        live = own[0], case.live(own[1]), case.live(own[2])
        out = reference(*live, dtype=precision, rows=rows, **options)[0]
        if not case.backward:
            return [out]
        return torch.autograd.grad(out, own, d_checked[items, :, rows].to(precision))

    truth, plain = expected(torch.float64), expected(dtype)

    def enter(name: str) -> Entry:
        forward = find_contender(name)(case, q, k, v)
        start = time.perf_counter()
        out = forward()
        if out.shape != q.shape or out.dtype != dtype:
            raise ValueError(f"it returned {out.dtype} of shape {list(out.shape)}")
        call: Callable[[], object] = forward
        found = [out[:, :, rows]]
        if case.backward:
            backward = functools.partial(torch.autograd.grad, out, tensors, retain_graph=True)
            found, call = [x[items] for x in backward(d_checked)], lambda: backward(d_out)
        wait_for(device)
        first = time.perf_counter() - start
        room = OTHERS_GRADIENTS if case.backward and not name.startswith("heedful") else 1
        checks = [(x, room * limit) for x, limit in map(error_and_limit, found, truth, plain)]
        errors = max(checks, key=lambda x: x[0] - x[1])
        backend = backend_of(name)
        if name == "heedful":
            backend = explain(q, case.live(k), case.live(v), **given).backend
        return Entry([call], first, *errors, backend, *work)

    return enter


def _decode_entry(case: DecodeCase, device: torch.device, dtype: torch.dtype, name: str) -> Entry:
    case = case_for(name, case)
    q, k, v = case.inputs(device, dtype)
    held = hold(name, case, q, k, v)
    start = time.perf_counter()
    out = held.attend()
    wait_for(device)
    first = time.perf_counter() - start
    others = [hold(name, case, q, k, v).attend for _ in range(_copies(held, device) - 1)]
    for call in others:
        call()  # whatever it compiles must not wait for a graph's capture
    errors = _decode_errors(case, q, out, held)
    # For one query, BLAS may add up all the keys in a single chain. In float32 that takes SDPA on
    # the CPU outside the rule, which it keeps for the same query among 16.
    room = 1 if held.backend else OTHERS_ROOM
    calls = [held.attend, *others]
    return Entry(calls, first, *errors, held.backend, case.flops, held.bytes_read, room)


def _decode_errors(case: DecodeCase, q: Tensor, out: Tensor, held: Held) -> tuple[float, float]:
    k, v = held.values()
    items = torch.linspace(0, case.batch - 1, CHECKED_SEQUENCES).long().unique().tolist()

    def expected(item: int, precision: torch.dtype) -> Tensor:
        live = (x[item, None, :, : case.lengths[item]] for x in (k, v))
        return reference(q[item, None], *live, dtype=precision, causal=True)[0]

    truth, plain = (torch.cat([expected(x, p) for x in items]) for p in (torch.float64, q.dtype))
    return error_and_limit(out[items], truth, plain)


def _copies(held: Held, device: torch.device) -> int:
    if held.backend == "vulkan":
        return vulkan.cold_copies(held.bytes_read)
    if device.type != "cuda":
        return 1
    gpu = torch.cuda.get_device_properties(device)
    wanted = -(-L2_MULTIPLE * gpu.L2_cache_size // held.bytes_read)
    return int(min(wanted, gpu.total_memory // 2 // held.bytes_held))
