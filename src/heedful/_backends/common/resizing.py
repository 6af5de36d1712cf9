"""Plans that serve other lengths, at a small part of the cost of planning.

A planner does once what a family of calls shares (see `growth`), and all that follows from the
lengths in a function `fit`, which returns the plan. The first plan comes from `fit` too, and keeps
it as `refit`. Sizes are tuned by the power of two above them, so one `fit` serves that far.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch

from heedful._runtime.descriptors import Descriptors
from heedful._runtime.gpu import MAX_LENGTH
from heedful._runtime.launcher import Kernel, Launch
from heedful._runtime.shapes import is_traced
from heedful._runtime.tuning.keys import bucket
from heedful._spec.options import Tensors, Variant
from heedful._spec.problem import Problem

MOST_ROWS = 2**30  # so that every count of a resized launch, which is not checked, fits 32 bits

Run = Callable[..., Any]
T = TypeVar("T")


class Extent(NamedTuple):
    """The sizes that differ within a family. Unless packed, the tokens are the lengths."""

    batch: int
    q_len: int
    k_len: int
    q_tokens: int
    k_tokens: int


def extent_of(problem: Problem) -> Extent:
    q, k, axis = problem.tensors.q, problem.tensors.k, 0 if problem.packed else 2
    return Extent(problem.batch, problem.q_len, problem.k_len, q.shape[axis], k.shape[axis])


class Launches:
    """The launches of one binary. `fixed` holds the constants, and the scalars that never vary."""

    def __init__(
        self, kernel: Kernel, device: torch.device, fixed: Mapping[str, Any],
        options: Mapping[str, Any],
    ) -> None:  # fmt: skip
        self._kernel, self._device, self._fixed, self._options = kernel, device, fixed, options
        self._first: Launch | None = None

    def sized(self, programs: int, descriptors: Descriptors, **scalars: Any) -> Launch:
        if self._first is not None:
            return self._first.resized(programs, descriptors, **scalars)
        arguments = {**self._fixed, **scalars}
        self._first = Launch(
            self._kernel, self._device, programs, arguments, self._options, descriptors
        )
        return self._first


def fitted(fit: Callable[..., T], *sizes: Any) -> T:
    """The first plan."""
    plan = fit(*sizes)
    plan.refit = fit  # type: ignore[attr-defined]
    return plan


def refitted(first: Any, *sizes: Any) -> Any:
    """The plan for other sizes, or None if there is none."""
    refit = getattr(first, "refit", None)
    return refit and refit(*sizes)


def resizable(
    problem: Problem, plan: Callable[..., Run], *results: Any,
    choices: Callable[..., Hashable] | None = None,
) -> Run:  # fmt: skip
    """Return `plan(problem, *results)`, with `resized(variant, tensors, *results)` if it can be.

    `choices(extent, *results)` gives what else, beside the tuned sizes, makes a plan of its own,
    or None for a call that needs planning afresh.
    """
    first = plan(problem, *results)
    tensors = problem.tensors
    if tensors.has_sized_options or problem.cache is not None or is_traced(tensors.q):
        return first
    if problem.variant.mods is not None:  # a function's summary is sized by the lengths
        return first
    blank = replace(problem, tensors=Tensors._make([None] * len(tensors)))
    heads, firsts = problem.heads, dict[Hashable, Run]()

    def key_of(extent: Extent, results: Sequence[Any]) -> Hashable:
        batch, q_len, k_len, q_tokens, k_tokens = extent
        others = choices(extent, *results) if choices else ()
        if others is None or q_len < 1 or k_len < 1:
            return None
        return (
            (batch - 1).bit_length(), (q_len - 1).bit_length(), (k_len - 1).bit_length(),
            (q_tokens - 1).bit_length(), (k_tokens - 1).bit_length(), others,
        )  # fmt: skip

    def is_in_range(extent: Extent) -> bool:
        batch, *lengths = map(bucket, extent)
        rows = max(lengths[2:]) + 2 * batch if packed else max(lengths) * batch
        return min(extent) > 0 and max(lengths) <= MAX_LENGTH and rows * heads <= MOST_ROWS

    def resized(variant: Variant, tensors: Tensors, *results: Any) -> Run | None:
        if (boundaries := tensors.cu_seqlens_q) is None:
            (batch, _, q_len, _), k_len = tensors.q.shape, tensors.k.shape[2]
            extent = Extent(batch, q_len, k_len, q_len, k_len)
        else:
            batch = boundaries.shape[0] - 1
            q_len, k_len = variant.max_seqlen_q, variant.max_seqlen_k
            extent = Extent(batch, q_len, k_len, tensors.q.shape[0], tensors.k.shape[0])
        if (known := firsts.get(key := key_of(extent, results))) is not None:
            if (run := refitted(known, extent, tensors, *results)) is None:
                return None
        elif key is not None and is_in_range(extent):
            other = replace(
                blank, tensors=tensors, variant=variant, batch=batch, q_len=q_len, k_len=k_len
            )
            run = plan(other, *results)
            firsts[key] = run
        else:
            return None
        run.resized = resized
        return run  # type: ignore[no-any-return]

    packed, extent = problem.packed, extent_of(problem)
    if (key := key_of(extent, results)) is not None and is_in_range(extent):
        firsts[key] = first
        first.resized = resized  # type: ignore[attr-defined]
    return first
