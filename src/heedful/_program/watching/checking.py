"""What `check=True` does after a call: look for NaN, and judge some rows by the error rule."""

import contextlib
import math
import random
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from heedful._program import listening
from heedful._program.watching import racing, samples
from heedful._program.watching.log import Kind, Log
from heedful._program.watching.samples import Call, Sample
from heedful._spec import eight_bit_error
from heedful._spec.autocast import without_autocast
from heedful._spec.gradients import Gradients, Results
from heedful._spec.options import Tensors
from heedful._spec.problem import default_scale
from heedful._spec.reference import error_and_limit, reference

ROWS = 16
ROWS_TO_CONFIRM = 256  # the largest of a few errors is too noisy to accuse a layer by
KEY_ENTRIES = 2**22  # of a sample, which limits its heads
FLOAT64_LIMIT = 1e-10  # relative: there plain PyTorch is the truth, and has no error to go by

_random = random.Random(0)  # the program's own generators must not move


class _Verdict(NamedTuple):
    relative_error: float | None
    error: float  # as the rule measures it
    limit: float


def check(logs: list[Log], kind: Kind, layer: str, call: Call, again: Callable[[], object]) -> None:
    if call.out.numel() == 0 or call.batch == 0 or not _is_readable(call.out):
        return
    with _aside(call.out):
        error, fault, unchecked = None, None, samples.why_not(call)
        try:
            if not call.out.isfinite().all():
                fault = _explain_nan(call)
            elif unchecked is None:
                error, fault = _compare(call)
        except torch.OutOfMemoryError:  # the program must not fail because it is watched
            unchecked = "too little memory for a sample"
        if fault is not None:
            _blame(logs, f"{layer} {fault}")
        for log in logs:
            log.has_eight_bits |= call.variant.precision is not None
            if unchecked is not None:
                log.unchecked.add(unchecked)
            if error is not None and (tally := log.tallies.get((kind, layer))):
                tally.error = max(error, tally.error or 0.0)
            if kind not in log.speedups:
                log.speedups[kind] = racing.speedup(call, again)


def check_gradients(
    logs: list[Log], layer: str, tensors: Tensors, results: Results, gradients: Gradients
) -> None:
    """A NaN that comes in is not reported: scaled losses overflow now and then by design."""
    if not _is_readable(tensors.q):
        return
    with _aside(tensors.q):
        given = *tensors.qkv, results.d_out, results.d_lse
        if not _are_finite(*gradients) and _are_finite(*given):
            _blame(logs, f"{layer} makes a NaN or an infinity in its gradients, from finite inputs")


def _compare(call: Call) -> tuple[float | None, str | None]:
    tensors = call.tensors
    heads, item = tensors.q.shape[1], _random.randrange(call.batch)
    k_len = (
        call.cache[1].capacity if call.cache else call.variant.max_seqlen_k or tensors.k.shape[2]
    )
    count = min(heads, max(1, KEY_ENTRIES // max(1, k_len * tensors.q.shape[-1])))
    first = _random.randrange(heads - count + 1)
    sample = samples.take(call, item, slice(first, first + count))
    if sample.out.numel() == 0:
        return None, None
    rows = _some_rows(sample, ROWS)
    verdict = _judge(sample, rows, call.variant.precision)
    if verdict.error > verdict.limit:
        rows = sorted({*rows, *_some_rows(sample, ROWS_TO_CONFIRM)})
        verdict = _judge(sample, rows, call.variant.precision)
    if verdict.error <= verdict.limit:
        return verdict.relative_error, None
    return verdict.relative_error, (
        f"is wrong in sequence {item}: its error is {verdict.error:.2g}, and the rule allows "
        f"{verdict.limit:.2g}"
    )


def _some_rows(sample: Sample, count: int) -> list[int]:
    length = sample.q.shape[2]
    return sorted({0, length - 1, *_random.sample(range(length), min(length, count))})


def _judge(sample: Sample, rows: list[int], precision: str | None) -> _Verdict:
    q, k, v, out, options = sample
    options = options | {"rows": torch.tensor(rows, device=q.device)}
    truth, out = reference(q, k, v, **options)[0], out[:, :, rows]
    if not truth.isfinite().all():  # a hidden value is NaN, and the reference multiplies it by 0
        return _Verdict(None, 0.0, 0.0)
    relative = eight_bit_error.relative_error(out, truth)
    if precision is not None:
        plain = reference(*eight_bit_error.round_plainly(q, k, v, precision), **options)[0]
        return _Verdict(relative, *eight_bit_error.error_and_limit(out, truth, plain, precision))
    if q.dtype == torch.float64:
        return _Verdict(relative, relative, FLOAT64_LIMIT)
    plain = reference(q, k, v, dtype=q.dtype, **options)[0]
    error, limit = error_and_limit(out, truth, plain)
    return _Verdict(relative, error, limit + _rounding_of_scores(sample, rows))


def _rounding_of_scores(sample: Sample, rows: list[int]) -> float:
    """What one float32 rounding of the largest score can do to the output.

    Where scores are huge, one such rounding decides a row's error, and plain PyTorch's is often
    under half of ours by luck.
    """
    q, k, v = (x.float().nan_to_num(0, 0, 0).abs() for x in (sample.q[:, :, rows], *sample[1:3]))
    if k.numel() == 0:
        return 0.0
    scale = sample.options["scale"]
    largest = (q @ k.mT).max() * abs(default_scale(q.shape[3]) if scale is None else scale)
    return float(torch.finfo(torch.float32).eps * largest * v.max())


def _explain_nan(call: Call) -> str:
    first, head = call.find(~call.out.isfinite().all(-1, keepdim=True))
    sample = samples.take(call, first, slice(head, head + 1))
    for name, x in zip(("queries", "keys", "values"), sample[:3], strict=True):
        if not _are_finite(x):
            return f"is given a NaN or an infinity in its {name}, which an earlier step made"
    for name in ("mask", "alibi", "sinks"):
        if (x := sample.options[name]) is not None and not (x < math.inf).all():
            return f"is given a NaN or an infinity in its {name}, which an earlier step made"
    hint = "" if call.cache is None else "; its cache may have overflowed"
    return f"makes a NaN or an infinity from finite inputs, in sequence {first}{hint}"


def _blame(logs: list[Log], fault: str) -> None:
    innocent = [log for log in logs if log.fault is None]
    for log in innocent:
        log.fault = fault
    if innocent:
        warnings.warn(f"heedful: {fault}", stacklevel=1)


def _are_finite(*tensors: Tensor | None) -> bool:
    return all(x is None or bool(x.isfinite().all()) for x in tensors)


def _is_readable(x: Tensor) -> bool:
    return x.is_cpu or (x.is_cuda and not torch.cuda.is_current_stream_capturing())


@contextlib.contextmanager
def _aside(x: Tensor) -> Iterator[None]:
    """For work that is not the program's."""
    thread = listening.thread
    was_counted, thread.is_counted = thread.is_counted, True
    try:
        with torch.no_grad(), without_autocast(x):
            yield
    finally:
        thread.is_counted = was_counted
